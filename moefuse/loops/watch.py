"""Notice any change to a module that a program has taken for granted."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moefuse.integrations.peft_layers import applied_factors, base_modules, is_lora_layer, state_of
from moefuse.loops.replica import attributes, settings_within
from moefuse.torch_internals import child_table, forward_hook_tables, tensor_tables


class _Entries:
    def __init__(self, entries: list[tuple[dict[str, Any], str]]) -> None:
        self._tables, self._names = [table for table, _ in entries], [name for _, name in entries]

    def __iter__(self) -> Iterator[Any]:
        return map(operator.getitem, self._tables, self._names)


class Watch:
    """It is asked on every call, about thousands of modules, so each question is one pass in C."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = list(module.modules())
        self._hooks_ever, self._hooks = RemovableHandle.next_id, self._count_hooks()
        # Of a LoRA layer's many attributes and children, its forward reads only a few.
        parts = [part for _, part in base_modules(module) if not is_lora_layer(part)]
        layers = list(filter(is_lora_layer, self._parts))
        factors = [factor for layer in layers for factor in applied_factors(layer)]
        states = list(map(state_of, layers))

        # Whatever is added or removed changes the length of one of these.
        hooks = [table for part in self._parts[1:] for table in forward_hook_tables(part)]
        self._tables: list[Any] = [
            *map(vars, parts),
            *[container for state in states for container in state.growing],
            *filter(None, [*map(child_table, parts), *hooks]),
        ]
        self._lengths = list(map(len, self._tables))

        tensors = [(t, name) for part in parts for t in tensor_tables(part) for name in t]
        entries = [(table, name) for table, name in tensors if table[name] is None]
        for part in parts:
            entries += [(child_table(part), name) for name in child_table(part)]
            # A plain `Linear` reads only its tensors.
            names = (
                ["forward"]
                if type(part) is nn.Linear
                else ["forward", "training", *attributes(part)]
            )
            entries += [(vars(part), name) for name in names if name in vars(part)]
        entries += [(vars(part), "training") for part in parts if part.training]
        entries += [entry for state in states for entry in state.entries]
        self._entries = _Entries(entries)
        self._objects = list(self._entries)

        settings = {id(value): value for part in parts for value in attributes(part).values()}
        self._settings = [inner for each in settings.values() for inner in settings_within(each)]
        self._settings += {id(each): each for state in states for each in state.settings}.values()
        self._copies = list(map(copy.copy, self._settings))

        # Tensors go by address, which `tensor.data = ...` changes too, and which keeps none alive.
        tensors += [(tensor_tables(factor)[0], "weight") for factor in factors]
        self._tensors = _Entries([(t, name) for t, name in tensors if t.get(name) is not None])
        self._addresses = self._read_addresses()

    def _count_hooks(self) -> int:
        return sum(len(table) for part in self._parts[1:] for table in forward_hook_tables(part))

    def _read_addresses(self) -> list[int] | None:
        try:
            return list(map(Tensor.data_ptr, self._tensors))
        except (TypeError, RuntimeError):  # one is None, or has no memory of its own
            return None

    def sees_no_change(self) -> bool:
        if self._hooks_ever != RemovableHandle.next_id:
            if self._hooks != self._count_hooks():
                return False
            self._hooks_ever = RemovableHandle.next_id
        try:
            return (
                list(map(len, self._tables)) == self._lengths
                and all(map(operator.is_, self._entries, self._objects))
                and self._settings == self._copies
                and self._read_addresses() == self._addresses
            )
        except (KeyError, RuntimeError, ValueError):  # an entry is gone, or an array is new
            return False
