"""Which of a block's sizes and integers follow the number of tokens, going by all its traces."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import torch

from moefuse.loops import vocabulary as words
from moefuse.loops.trace import Call, Trace, Value


def _values(trace: Trace) -> Iterator[Value]:
    yield from trace.arguments.values()
    for call in trace.calls:
        yield from call.results


def _peaks(trace: Trace) -> dict[Hashable, float]:
    """The greatest extent of each dimension, and the greatest contents, under the key of None."""
    peaks: dict[Hashable, float] = defaultdict(float)
    for value in _values(trace):
        seen: dict[int | None, float] = dict(enumerate(value.held.shape)) if value.is_tensor else {}
        if not value.is_tensor:
            seen[None] = abs(value.held)
        elif not value.memory.data and not value.is_weight and value.held.numel():
            seen[None] = value.held.max().item()
        key = value.key
        for dim, peak in seen.items():
            peaks[key, dim] = max(peaks[key, dim], peak)
    return dict(peaks)


class Growth:
    def __init__(self, traces: list[Trace]) -> None:
        """The first two traces reach every expert, the first with more tokens."""
        self._larger, self._smaller = map(_peaks, traces[:2])
        self._visits = Counter((call.site, call.name) for call in traces[0].calls)
        self._numbers: dict[Hashable, set[float]] = defaultdict(set)
        self._counts: set[Value] = set()
        numbers = [value for trace in traces for value in _values(trace) if not value.is_tensor]
        for value in numbers:
            self._numbers[value.key].add(value.held)
        for trace in traces:
            for call in trace.calls:
                self._counts.update([each for each in call.results if self._counts_tokens(each)])

    def repeats(self, call: Call) -> bool:
        return self._visits[call.site, call.name] > 1

    def grows(self, value: Value, dim: int | None = None) -> bool:
        """Whether a dimension, or the contents, were greater with more tokens."""
        if value.is_weight:
            return False
        key = value.key, dim
        return key not in self._smaller or self._larger.get(key) != self._smaller[key]

    def is_fixed_size(self, value: Value) -> bool:
        sized = value.call is not None and value.call.name in words.SIZES
        return sized and len(self._numbers[value.key]) == 1 and not self.grows(value)

    def is_count(self, item: object) -> bool:
        """A count or a position of tokens. Any other integer takes all its values in the probes."""
        return isinstance(item, Value) and item in self._counts

    def _counts_tokens(self, value: Value) -> bool:
        call = value.call
        assert call is not None
        if value.memory.data or call.name in words.FILLS:
            return False
        if value.is_tensor and value.held.dtype is torch.bool:
            return False
        if call.name in words.SIZES:
            return not self.is_fixed_size(value)
        if call.name in words.COUNTS or call.name in words.ACCUMULATIONS:
            return True
        if call.name in words.ARITHMETIC or call.name in ("cat", "stack", "tensor", "pad"):
            return any(map(self.is_count, call.operands))
        if call.name in words.GATHERS or call.name in words.NUMBERS:
            first = call.operands[0]
            return self.is_count(first) or (bool(first.memory.writes) and self.grows(value))
        return self.grows(value)


def looped_calls(trace: Trace, growth: Growth) -> set[Call]:
    """The calls that no graph can hold or that are made for each expert, and their sequels."""
    looped: set[Call] = set()
    for call in trace.calls:
        operands = [operand for operand in call.operands if not growth.is_fixed_size(operand)]
        if (
            call.on_host
            or (growth.repeats(call) and any(_is_routing(operand) for operand in operands))
            or any(maker in looped for each in operands for maker in each.makers(call.index))
        ):
            looped.add(call)
    return looped


def _is_routing(value: Value) -> bool:
    return value.memory.routed and not value.memory.data
