"""`AdapterPool`."""

import contextlib
import math
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from moefuse.ir.branch import MAX_RANK
from moefuse.ir.linear import MOST_ADAPTERS
from moefuse.ir.spec import MAX_SLOTS
from moefuse.ops.lowrank import LowRank
from moefuse.pool import assignment
from moefuse.pool.assignment import NO_ADAPTER, Assignment, Batch
from moefuse.pool.attachment import Attachment, check_attachable
from moefuse.pool.sites import Site, Sites
from moefuse.pool.stacks import Branch, Stack, rank_of
from moefuse.preparation import prepare
from moefuse.torch_internals import uncompiled

Names = str | Sequence[str | None] | None
Lengths = Sequence[int] | Tensor | None


class _Requests(NamedTuple):
    names: Collection[str | None]
    batch: Batch


def _check_count(name: str, value: object, most: float = math.inf) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")


class AdapterPool:
    """Slots for LoRA adapters on a model, of which each request takes one or none.

    The model is prepared and changed in place, so make the pool once it has its device and dtype.

    Args:
        model: the base model, with no PEFT layers.
        slots: how many adapters can be loaded at once.
        max_rank: the highest rank of a projection. Gate and up in one stack may have twice that.
        targets: the weights to keep factors for, by kind ("linear", "router", "experts") or by
            words in their names ("q_proj", "layers.0"). By default, all that can take them.
        max_tokens: the most tokens in one call of the model.
    """

    def __init__(
        self,
        model: Module,
        slots: int = 4,
        max_rank: int = 16,
        *,
        targets: str | Collection[str] | None = None,
        max_tokens: int = 2**20,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        _check_count("slots", slots, MOST_ADAPTERS)
        _check_count("max_rank", max_rank, MAX_RANK // 2)  # gate and up may share a stack
        _check_count("max_tokens", max_tokens, MAX_SLOTS)
        self.model = model = uncompiled(model)
        self.slots, self.max_rank = slots, max_rank
        check_attachable(model)
        self._sites = Sites(prepare(model), [targets] if isinstance(targets, str) else targets)
        self._device = next(model.parameters()).device
        with torch.inference_mode(False):  # or they could be written only in that mode
            self._stacks = {site: self._allocate(site) for site in self._sites.chosen}
            self._assignment = Assignment(max_tokens, self._device)
            self._attachment = Attachment(model, self._stacks, self._assignment)
        self._slot_of: dict[str, int] = {}
        self._requests = [_Requests((), Batch())]  # then those of each open `use`
        self._lock = threading.RLock()

    def _allocate(self, site: Site) -> Stack:
        rank = self.max_rank * (2 if site.role == "gate_up" else 1)
        return Stack(site.weight_in(self.model), site.shape, self.slots, rank)

    @property
    def names(self) -> list[str]:
        """Of the loaded adapters."""
        return list(self._slot_of)

    @property
    def nbytes(self) -> int:
        """All that it holds on the model's device, however many slots are in use."""
        if not self._stacks:
            return 0
        parts: list[Any] = [*self._stacks.values(), *self._attachment.scopes, self._assignment.ids]
        return sum(part.nbytes for part in parts)

    def __repr__(self) -> str:
        return (
            f"AdapterPool({self.names} in {self.slots} slots of rank {self.max_rank}, "
            f"{len(self._stacks)} weights, {self.nbytes / 2**20:,.1f} MiB)"
        )

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "change the pool outside the capture of a CUDA graph, or each replay repeats that"
            )
        with self._lock:
            self._check_attached()
            yield

    def _check_attached(self) -> None:
        if not self._stacks:
            raise RuntimeError("the pool is detached from its model")

    def slot(self, name: str | None) -> int:
        """The id that the operators know an adapter by, and -1 for None."""
        if name is None:
            return NO_ADAPTER
        if not isinstance(name, str) or name not in self._slot_of:
            raise ValueError(f"unknown adapter {name!r}: the pool holds {self.names}")
        return self._slot_of[name]

    def load(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Read a local PEFT adapter into a free slot, or over the adapter of that name.

        Everything is checked before anything is written.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {type(name).__name__}")
        with self._changing():
            free = sorted(set(range(self.slots)) - set(self._slot_of.values()))
            if name not in self._slot_of and not free:
                raise ValueError(
                    f"cannot load {name!r}: the pool is full, so unload one of {self.names}"
                )
            try:
                adapter = self._read(name, Path(folder).expanduser())
            except ValueError as refusal:
                raise ValueError(f"cannot load {name!r} from {folder}: {refusal}") from refusal
            slot = self._slot_of.pop(name) if name in self._slot_of else free[0]
            for site, stack in self._stacks.items():
                stack.clear(slot)
                if site in adapter:
                    stack.write(slot, adapter[site])
            self._slot_of[name] = slot

    def _read(self, name: str, folder: Path) -> dict[Site, list[Branch]]:
        from moefuse.pool.folder import read_folder  # only these need PEFT
        from moefuse.pool.matching import match

        adapter = match(read_folder(folder, name), self.model, self._sites)
        for site, branches in adapter.items():
            rank, room = rank_of(branches), self._stacks[site].rank
            if rank > room:
                raise ValueError(
                    f"it has rank {rank} on `{site.name}`, where max_rank={self.max_rank} leaves "
                    f"room for {room}"
                )
        for site, branches in adapter.items():
            if not (stack := self._stacks[site]).can_hold(branches):
                raise ValueError(f"its factors of `{site.name}` are not finite in {stack.a.dtype}")
        return adapter

    def unload(self, name: str) -> None:
        with self._changing():
            if (slot := self.slot(name)) == NO_ADAPTER:
                raise TypeError("name must be a string, got None")
            if any(name in requests.names for requests in self._requests):
                raise ValueError(f"cannot unload {name!r} while requests are assigned to it")
            del self._slot_of[name]
            for stack in self._stacks.values():
                stack.clear(slot)

    def _describe(
        self, names: Names, lengths: Lengths, cumulative_lengths: Lengths, tokens: int | None
    ) -> _Requests:
        is_packed = lengths is not None or cumulative_lengths is not None
        if tokens is not None and not is_packed:
            raise ValueError("tokens= is for a packed batch: give its lengths too")
        if names is None or isinstance(names, str):
            if is_packed:
                raise ValueError(f"a packed batch needs a list of names, got {names!r}")
            return _Requests({names}, Batch(rest=self.slot(names)))
        if not isinstance(names, Sequence) or not names:
            raise ValueError(f"names must be a list with an entry for each request, got {names!r}")
        slots = [self.slot(name) for name in names]
        if not is_packed:
            return _Requests(set(names), assignment.padded(slots, self._device))
        offsets = assignment.offsets_of(len(slots), lengths, cumulative_lengths)
        tokens = assignment.count_tokens(offsets, tokens)
        _check_count("the number of tokens", tokens)
        self._assignment.check_room(tokens)
        return _Requests(set(names), assignment.packed(slots, offsets, tokens, self._device))

    @torch.compiler.disable
    def assign(
        self,
        names: Names,
        lengths: Lengths = None,
        *,
        cumulative_lengths: Lengths = None,
        tokens: int | None = None,
    ) -> None:
        """Choose the adapters of the calls that follow. It never waits for the GPU.

        Args:
            names: a name or None for each request. One name, or None, serves a batch of any shape.
            lengths: for a batch that is packed in one row, each request's number of tokens.
            cumulative_lengths: instead of those, their running sum, starting with 0.
            tokens: the size of the packed batch, if it ends in padding or its lengths are on a GPU.
        """
        with self._changing():
            requests = self._describe(names, lengths, cumulative_lengths, tokens)
            self._assignment.set(requests.batch)
            self._requests[-1] = requests

    @contextlib.contextmanager
    def use(
        self,
        names: Names,
        lengths: Lengths = None,
        *,
        cumulative_lengths: Lengths = None,
        tokens: int | None = None,
    ) -> Iterator[None]:
        """`assign` within a block. Other threads wait for its end before they change the pool."""
        with self._changing():
            self._requests.append(self._requests[-1])
            try:
                self.assign(names, lengths, cumulative_lengths=cumulative_lengths, tokens=tokens)
                yield
            finally:
                self._requests.pop()
                self._assignment.set(self._requests[-1].batch)

    def lora(self, path: str) -> LowRank | dict[str, LowRank]:
        """The `lora=` of `ops.lora_linear` or of `ops.moe`, for the module with that name."""
        self._check_attached()
        found = {
            site.role: each.factors for site, each in self._stacks.items() if site.path == path
        }
        if not found:
            raise ValueError(f"the pool has no factors for a module named {path!r}")
        return found.get("", found)

    def adapter_ids(self, shape: Sequence[int]) -> Tensor:
        """Their `adapter_ids=`, for an x of [*shape, width]: a view that follows the assignment."""
        return self._assignment.ids_for(tuple(shape))

    def detach(self) -> None:
        """Give the model its own layers back, and free the factors. It stays prepared."""
        with self._lock:
            self._attachment.close()
            self._stacks.clear()
            self._slot_of.clear()
