"""Notice any change to a module that a program has taken for granted."""

import copy
import operator
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from moefuse.loops.replica import attributes, settings_within
from moefuse.torch_internals import child_table, forward_hook_tables, tensor_tables


class Watch:
    """It is asked on every call, so each question is one pass in C. It keeps no weight alive."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        settings = {id(value): value for part in parts for value in attributes(part).values()}
        settings.pop(id(vars(module).get("forward")), None)
        self._containers: list[Any] = [
            *map(vars, parts),
            *filter(None, map(child_table, parts)),
            *(inner for each in settings.values() for inner in settings_within(each)),
        ]
        hooks = [table for part in parts[1:] for table in forward_hook_tables(part)]
        self._containers += filter(None, hooks)
        self._no_hooks = [table for table in hooks if not table]
        self._copies = list(map(copy.copy, self._containers))

        entries = [(t, name) for part in parts for t in tensor_tables(part) for name in t]
        self._absent = _columns([(t, name) for t, name in entries if t[name] is None])
        self._present = _columns([(t, name) for t, name in entries if t[name] is not None])
        self._addresses = self._read_addresses()

    def _read_addresses(self) -> list[int] | None:
        try:
            return list(map(Tensor.data_ptr, map(operator.getitem, *self._present)))
        except (KeyError, TypeError, RuntimeError):  # removed, or with no memory of its own
            return None

    def sees_no_change(self) -> bool:
        try:
            return (
                self._containers == self._copies
                and not any(self._no_hooks)
                and self._read_addresses() == self._addresses
                and all(map(operator.is_, map(operator.getitem, *self._absent), repeat(None)))
            )
        except (KeyError, RuntimeError, ValueError):  # two arrays were compared, so one is new
            return False


def _columns(entries: list[tuple[Any, str]]) -> tuple[list[Any], list[str]]:
    return [table for table, _ in entries], [name for _, name in entries]
