"""The ids of one forward pass, found once for all the layers that it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from moefuse.pool.assignment import Assignment
from moefuse.torch_internals import traced_only_inline, with_dynamic_sizes


def _batch_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[int] | None:
    """That of a call's token ids, or of its vectors without their width."""
    named = [kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    for value in (*args[:1], *named, *args[1:], *kwargs.values()):
        if isinstance(value, Tensor):
            return value.shape[:-1] if value.is_floating_point() else value.shape
    return None


class Scope:
    """A layer that sees flattened tokens cannot tell the requests apart, but its model can."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._room = torch.empty_like(assignment.ids)
        self._ids: tuple[Tensor, ...] = ()  # in each shape that a layer may ask for

    @property
    def nbytes(self) -> int:
        return self._room.nbytes

    def span(self, module: Module) -> list[RemovableHandle]:
        return [
            module.register_forward_pre_hook(self._enter, with_kwargs=True),
            module.register_forward_hook(self._leave, always_call=True),
        ]

    def _seen_by_layers(self, ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
        return ids

    @traced_only_inline
    def _enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = _batch_shape(args, kwargs)
        if shape is None:
            return
        ids = self._seen_by_layers(self.assignment.ids_for(shape), kwargs)
        if torch.compiler.is_compiling():
            ids = ids.contiguous()
            self._ids = ids, ids.view(-1)
            return
        # Compiled code may get these as inputs, and a CUDA graph holds for one address.
        if not ids.is_contiguous() or ids.data_ptr() != self.assignment.ids.data_ptr():
            ids = self._room[: ids.numel()].view(ids.shape).copy_(ids)
        self._ids = with_dynamic_sizes(ids), with_dynamic_sizes(ids.view(-1))

    @traced_only_inline
    def _leave(self, *_: Any) -> None:
        self._ids = ()

    def ids_for(self, shape: tuple[int, ...]) -> Tensor:
        for ids in self._ids:
            if ids.dim() == len(shape) and ids.shape == shape:
                return ids
        return self.assignment.ids_for(shape)


class HeadScope(Scope):
    """The head of a transformers model sees only the positions whose logits are kept."""

    def _seen_by_layers(self, ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
        kept = kwargs.get("logits_to_keep")
        if kept is None:
            return ids
        return ids[..., kept] if isinstance(kept, Tensor) else ids[..., -kept:]
