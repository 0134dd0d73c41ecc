"""Find the tensors between which a trace computes a layer of experts."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse.loops import vocabulary as words
from moefuse.loops.experts import Layer, Slot, addends, read_slot
from moefuse.loops.growth import Growth, looped_calls
from moefuse.loops.ledger import Ledger, Span
from moefuse.loops.trace import Call, Memory, Trace, Value, values_in
from moefuse.passes.nodes import Refusal

NOT_A_SUM = (
    "the result is not each token's sum over its chosen experts: add each expert's output to its "
    "own token's row, once, times that slot's weight"
)


@dataclass(frozen=True)
class Cut:
    """`result` = `base` + the layer applied to `x`, as things stand ahead of call `index`."""

    trace: Trace
    looped: set[Call]
    index: int
    layer: Layer
    result: Value
    x: Value
    ids: Value
    top_k: int
    weights: Value | None
    weights_by_expert: bool  # [tokens, experts], and not [tokens, top_k]
    base: Value | None
    passes_on: bool  # ids beyond the experts add the token itself

    @property
    def operands(self) -> set[Value]:
        return {each for each in (self.x, self.ids, self.weights, self.base) if each}

    @property
    def dropped(self) -> list[Call]:
        return [call for call in self.looped if call.index < self.index or call.on_host]


def is_mask(ids: Value, trace: Trace) -> bool:
    """Whether it holds a row for each slot that is one-hot, or else zero."""
    if ids.call is None:
        leading = 2 if ids.held.shape[:2] == trace.leading else 1
        return ids.held.dim() == leading + 2
    if ids.call.name != "mul" or len(factors := ids.call.operands) != 2:
        return False
    one_hot = [each for each in factors if each.call and each.call.name == "one_hot"]
    masks = [each for each in factors if each.is_tensor and each.held.dtype is torch.bool]
    return bool(one_hot and masks) and not one_hot[0].memory.writes


def ids_of_mask(mask: Any) -> Any:
    """A row of zeros is a dropped slot."""
    chosen, ids = mask.long().max(-1)[0], mask.long().argmax(-1)
    return ids + chosen - 1


class Search:
    """With a `model`, which is the cut of another trace, only that cut's counterpart is sought."""

    def __init__(self, trace: Trace, growth: Growth, model: Cut | None = None) -> None:
        self.trace, self.growth, self.model = trace, growth, model
        self.tokens = math.prod(trace.leading)
        self.looped = looped_calls(trace, growth)
        self.makers: dict[Memory, Call] = {}
        for call in reversed(trace.calls):
            self.makers |= {result.memory: call for result in call.results}
        self.ledger = Ledger(self._is_zeroed)

    def _is_zeroed(self, memory: Memory) -> bool:
        zeros = not memory.source and self.makers[memory].name in words.ZEROS
        return zeros and self.looped.issuperset(memory.writes)

    def cuts(self) -> Iterator[Cut]:
        """Earliest first. It ends by raising the reason why the first attempt failed."""
        calls, refusals = self.trace.calls, []
        looping = [c for c in self.looped if c.reads_data and self.growth.repeats(c)]
        end = max((call.index for call in looping), default=len(calls))
        try:
            for index, call in enumerate([*calls, None]):
                operands = call.inputs if call else values_in(self.trace.output)
                for value in operands if index > end else ():
                    try:
                        yield from self._cuts_at(index, value)
                    except Refusal as refusal:
                        refusals.append(refusal)
                if call:
                    (self.ledger.replay if call in self.looped else self.ledger.pass_by)(call)
        except Refusal as refusal:
            refusals.append(refusal)
        raise refusals[0] if refusals else Refusal(NOT_A_SUM)

    def _cuts_at(self, index: int, result: Value) -> Iterator[Cut]:
        makers = [call for call in result.makers(index) if call in self.looped]
        if not makers or not result.is_float or result.held.shape[:-1].numel() != self.tokens:
            return
        rows = self.ledger.rows(self.ledger.labels(result), makers[-1])
        parts = [addends(self.ledger.expression(row)) for row in rows]
        starts = [[each for each in row if isinstance(each, Span)] for row in parts]
        slots = [[read_slot(each) for each in row if not isinstance(each, Span)] for row in parts]
        everyone = [slot for row in slots for slot in row]
        if self.model:
            layer, passes_on = self.model.layer, self.model.passes_on
        else:
            tensors = {path: value.held for path, value in self.trace.tensors.items()}
            layer = Layer.of({slot.expert for slot in everyone if slot.expert}, tensors)
            passes_on = any(slot.expert is None for slot in everyone)
        if not everyone or any(len(row) != len(starts[0]) or len(row) > 1 for row in starts):
            raise Refusal(NOT_A_SUM)

        x = self._holder(index, "x", [[slot.token for slot in row] for row in slots])
        base = self._holder(index, "base", starts) if starts[0] else None
        found = False
        for ids, table in self._routings(index):
            if weights := self._weights(index, table, slots, layer, passes_on):
                found, top_k = True, table.shape[1]
                where = self.trace, self.looped, index, layer, result
                yield Cut(*where, x, ids, top_k, *weights, base, passes_on)
        if not found:
            raise Refusal(NOT_A_SUM)

    def _routings(self, index: int) -> Iterator[tuple[Value, Tensor]]:
        """The tensors that may hold the ids, each as [tokens, top_k]. Masks are the last resort."""

        def settled(ids: Value) -> bool:
            made = ids.call.index if ids.call else -1
            rewritten = any(write.index > made for write in ids.memory.writes)
            return not (ids.memory.data or ids.is_float or rewritten)

        candidates = list(self._candidates(index, "ids", settled))
        masks = [ids for ids in candidates if is_mask(ids, self.trace)]
        for ids in candidates:
            if ids not in masks and ids.held.dtype is not torch.bool:
                yield ids, ids.held.reshape(self.tokens, -1)
        for mask in masks:
            if mask.held.shape[:-1].numel() % self.tokens == 0:
                yield mask, ids_of_mask(mask.held).reshape(self.tokens, -1)

    def _candidates(self, index: int, role: str, fits: Callable[[Value], bool]) -> Iterator[Value]:
        """The tensors from outside the loop that have a row for each token."""
        wanted: Hashable = self.model and getattr(getattr(self.model, role), "key", "")
        made = (call.results for call in self.trace.calls[:index] if call not in self.looped)
        for values in (self.trace.arguments.values(), *made):
            for value in values:
                size = value.held.numel() if value.is_tensor and not value.is_weight else 0
                if size and size % self.tokens == 0 and wanted in (None, value.key) and fits(value):
                    yield value

    def _table(self, value: Value) -> Tensor:
        return self.ledger.labels(value, before_loop=True).reshape(self.tokens, -1)

    def _holder(self, index: int, role: str, wanted: list[list[Span]]) -> Value:
        """The tensor whose rows are the spans that are wanted for each token."""
        pairs = list({(token, span) for token, row in enumerate(wanted) for span in row})
        tokens = [token for token, _ in pairs]
        first, step, widths = torch.tensor([span for _, span in pairs], device="cpu").split(1, 1)
        width = int(widths[0])
        labels = torch.addcmul(first, step, torch.arange(width, device="cpu"))
        for value in self._candidates(index, role, lambda each: each.is_float):
            if value.held.numel() == self.tokens * width and (widths == width).all():
                if torch.equal(self._table(value)[tokens], labels):
                    return value
        raise Refusal(NOT_A_SUM)

    def _weights(
        self, index: int, ids: Tensor, slots: list[list[Slot]], layer: Layer, passes_on: bool
    ) -> tuple[Value | None, bool] | None:
        """The weights with which these ids give these slots, and whether they go by expert."""
        experts = len(layer.ids)
        numbers: dict[Any, int] = {**layer.ids}
        numbers[None] = experts
        rows = (ids.clamp(max=experts) if passes_on else ids).tolist()

        def agree(labels: list[list[Any]] | None) -> bool:
            for token, (row, found) in enumerate(zip(rows, slots, strict=True)):
                pairs = zip(row, labels[token] if labels else [None] * len(row), strict=True)
                expected = Counter(each for each in pairs if 0 <= each[0] < experts + passes_on)
                actual = ((numbers.get(s.expert), s.weight if labels else None) for s in found)
                if expected != Counter(actual):
                    return False
            return True

        if not agree(None):
            return None
        if layer.example.weighing is None:
            return None if passes_on else (None, False)
        candidates = list(self._candidates(index, "weights", lambda each: each.is_float))
        for by_expert in (self.model.weights_by_expert,) if self.model else (False, True):
            for value in candidates:
                width = value.held.numel() // self.tokens
                if width == (experts if by_expert else ids.shape[1]):
                    table = self._table(value)
                    table = table.gather(1, ids.long().clamp(0, width - 1)) if by_expert else table
                    if agree(table.tolist()) and not (by_expert and passes_on):
                        return value, by_expert
        return None
