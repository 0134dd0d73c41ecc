"""`generate` gives each prompt a row for each beam or returned sequence, so the ids follow suit."""

import functools
from typing import Any

from torch.nn import Module

from moefuse.pool.assignment import Assignment


def _generate(original: Any, assignment: Assignment, *args: Any, **kwargs: Any) -> Any:
    before = assignment.batch
    try:
        return original(*args, **kwargs)
    finally:
        if assignment.batch is not before:
            assignment.set(before)


def _expand(original: Any, assignment: Assignment, *, expand_size: int = 1, **kwargs: Any) -> Any:
    prompts = kwargs.get("input_ids")
    if expand_size > 1 and prompts is not None:
        assignment.ids_for((len(prompts), 1))  # so that a mismatch is told in prompts
        assignment.set(assignment.batch.repeated(expand_size))
    return original(expand_size=expand_size, **kwargs)


def generation_methods(model: Module, assignment: Assignment) -> dict[str, Any]:
    """To set on the model, by name."""
    methods = {"generate": _generate, "_expand_inputs_for_generation": _expand}
    if not all(hasattr(model, name) for name in methods):
        return {}
    return {
        name: functools.partial(method, getattr(model, name), assignment)
        for name, method in methods.items()
    }
