"""Sparing Triton's interpreter two jobs that take most of its time and change no result.

The tests that start a process of their own run it as it comes.
"""

import dataclasses

from triton.runtime import interpreter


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
