"""Sparing Triton's interpreter the jobs that take most of its time and change no result.

The tests that start a process of their own run it as it comes.
"""

import dataclasses

from triton import knobs, language
from triton.runtime import interpreter


def _by_type_names(function):
    """Types are made anew for each operation, and never change."""
    results = {}

    def remembering(*types):
        key = tuple([each.name for each in types])
        return results[key] if key in results else results.setdefault(key, function(*types))

    return remembering


def _remember_types():
    block, tensor, builder = language.block_type, language.tensor, interpreter.interpreter_builder
    to_ir, make = block.to_ir, tensor.__init__
    lowered = _by_type_names(lambda type: to_ir(type, builder))

    @_by_type_names
    def fields_of(type):
        make(example := object.__new__(tensor), None, type)
        return vars(example)

    def made(self, handle, type):
        vars(self).update(fields_of(type), handle=handle, type=type)

    block.to_ir = lambda self, given: lowered(self) if given is builder else to_ir(self, given)
    block.with_element_ty, tensor.__init__ = _by_type_names(block.with_element_ty), made
    interpreter._get_np_dtype = _by_type_names(interpreter._get_np_dtype)


def quicken():
    function, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    launch, patch, patched = function.run, function.__call__, set()

    def run(self, *arguments, **keywords):
        patched.clear()
        return launch(self, *arguments, **keywords)

    def call(self, *arguments, **keywords):
        """Triton patches its language anew for every call. Once for each module is enough."""
        is_first = self.fn.__module__ not in patched
        patched.add(self.fn.__module__)
        run = patch.__get__(self) if is_first else self.rewrite()
        return run(*arguments, **keywords)

    function.run, function.__call__ = run, call
    # It works out whether each sum overflows, and outside its debug mode drops the answer.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    if knobs.runtime.interpret:
        _remember_types()
