"""Which slot each request of a batch takes, held where compiled code and CUDA graphs read it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.torch_internals import with_dynamic_sizes

NO_ADAPTER = -1
_UNSPECIALISED = 2  # Dynamo compiles apart for sizes of 0 and 1


class Batch(NamedTuple):
    """Padded if it has `rows`, packed if it has `tokens`, and with neither, of any shape."""

    ids: Tensor | None = None  # of each row or token
    rest: int = NO_ADAPTER  # the id of everything after those
    rows: int = 0
    tokens: int = 0

    def repeated(self, times: int) -> "Batch":
        if self.ids is None or not self.rows:
            return self
        return self._replace(ids=self.ids.repeat_interleave(times), rows=self.rows * times)


def _sent(numbers: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the GPU."""
    tensor = numbers if isinstance(numbers, Tensor) else torch.tensor(numbers, device="cpu")
    if tensor.is_cpu and device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def padded(slots: Sequence[int], device: torch.device) -> Batch:
    # One row reads as a packed batch does: an id for each token.
    return Batch(_sent(slots, device), slots[0] if len(slots) == 1 else NO_ADAPTER, len(slots))


def _integers(name: str, values: Sequence[int] | Tensor, count: int) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    if tensor.shape != (count,) or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be {count} integers, got {tensor.dtype} of shape {list(tensor.shape)}"
        )
    return tensor


def offsets_of(
    requests: int,
    lengths: Sequence[int] | Tensor | None,
    cumulative_lengths: Sequence[int] | Tensor | None,
) -> Tensor:
    """Where each request starts, and where the last one ends."""
    if lengths is None:
        assert cumulative_lengths is not None
        return _integers("cumulative_lengths", cumulative_lengths, requests + 1)
    if cumulative_lengths is not None:
        raise ValueError("give lengths or cumulative_lengths, got both")
    return torch.nn.functional.pad(_integers("lengths", lengths, requests).cumsum(0), (1, 0))


def count_tokens(offsets: Tensor, tokens: int | None) -> int:
    """Offsets on a GPU are taken on trust, since reading them would wait for it."""
    if not offsets.is_cpu:
        if tokens is None:
            raise ValueError("lengths on the GPU need tokens=, the batch's number of tokens")
        return tokens
    if offsets[0] != 0 or (offsets.diff() < 0).any():
        raise ValueError(f"requests must start at 0 and in order, got offsets {offsets.tolist()}")
    total = int(offsets[-1])
    if tokens is not None and tokens < total:
        raise ValueError(f"the lengths add up to {total}, which is more than tokens={tokens}")
    return total if tokens is None else tokens


def packed(slots: Sequence[int], offsets: Tensor, tokens: int, device: torch.device) -> Batch:
    """Tokens past the last request are padding, and take no adapter."""
    positions = torch.arange(tokens, device=device)
    requests = torch.bucketize(positions, _sent(offsets, device)[1:].contiguous(), right=True)
    return Batch(_sent([*slots, NO_ADAPTER], device)[requests], tokens=tokens)


# Dynamo calls these as it traces. An error that it traced would make it drop the frame for good.
@torch.compiler.assume_constant_result
def _refuse_size(tokens: int, limit: int) -> None:
    raise ValueError(f"a batch of {tokens} tokens is more than the pool's max_tokens={limit}")


@torch.compiler.assume_constant_result
def _refuse_shape(rows: int, tokens: int, *shape: int) -> None:
    assigned = f"a batch of {rows} rows" if rows else f"{tokens} tokens that are packed in one row"
    raise ValueError(f"adapters are assigned to {assigned}, got a batch of shape {list(shape)}")


class Assignment:
    """Which ids a batch reads depends on its shape alone, so one graph serves every assignment."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.ids = torch.empty(max_tokens, dtype=torch.int32, device=device)
        self.set(Batch())

    def set(self, batch: Batch) -> None:
        self.check_room(max(batch.rows, batch.tokens))
        self.ids.fill_(batch.rest)
        if batch.ids is not None:
            self.ids[: len(batch.ids)] = batch.ids
        self.batch = batch
        # As sizes and not as numbers, so that compiled code checks them without specialising.
        with torch.inference_mode(False):
            sizes = (batch.rows + _UNSPECIALISED, batch.tokens + _UNSPECIALISED)
            self._expected = with_dynamic_sizes(torch.empty(sizes, dtype=torch.int8, device="meta"))

    def check_room(self, tokens: int) -> None:
        if tokens > len(self.ids):
            _refuse_size(guard_scalar(tokens), len(self.ids))

    def ids_for(self, shape: Sequence[int]) -> Tensor:
        """A view. `shape` starts with the batch, and has an element for each token."""
        rows, tokens = shape[0] if shape else 1, math.prod(shape)
        self.check_room(tokens)
        padded_rows, packed_tokens = [size - _UNSPECIALISED for size in self._expected.shape]
        is_flat = rows == 1 or all(size == 1 for size in shape[1:])
        fits = (padded_rows + packed_tokens == 0) | (padded_rows == rows)
        if not (fits | (packed_tokens == tokens) if is_flat else fits):
            _refuse_shape(*[guard_scalar(size) for size in (padded_rows, packed_tokens, *shape)])
        if is_flat:
            return self.ids[:tokens].view(shape)
        return self.ids[:rows].view(rows, *[1] * (len(shape) - 1)).expand(shape)
