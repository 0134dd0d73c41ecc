"""Show that what the probes found holds at every token count.

The probes settle what a loop computes for their own sizes and routings. That carries over if the
loop has no threshold for a larger input to cross, so each integer step is checked to have none.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from moefuse.loops import vocabulary as words
from moefuse.loops.cut import Cut
from moefuse.loops.growth import Growth
from moefuse.loops.trace import Call, Trace, Value, held

ONLY_EMPTINESS = "a loop may test only whether an expert has no tokens"
_EMPTINESS_OF_LEFT = {(name, 0) for name in words.COMPARISONS} | {("lt", 1), ("ge", 1)}
_EMPTINESS_OF_RIGHT = {(name, 0) for name in words.COMPARISONS} | {("gt", 1), ("le", 1)}


def _tensor(item: Any) -> torch.Tensor:
    return torch.as_tensor(held(item), device="cpu")


def _indexed_dims(value: Value, index: Any) -> Iterator[tuple[int, Any]]:
    def span(part: Any) -> int:
        is_mask = isinstance(part, Value) and part.is_tensor and part.held.dtype is torch.bool
        return part.held.dim() if is_mask else int(part is not None and part is not ...)

    parts, dim = index if isinstance(index, tuple) else (index,), 0
    for part in parts:
        if span(part):
            yield dim, part
        dim += value.held.dim() - sum(map(span, parts)) if part is ... else span(part)


def _bounds(call: Call) -> Iterator[tuple[int, Any]]:
    """The dimensions of its first operand that a call cuts, each with a place where it does."""
    if call.name in ("getitem", "setitem"):
        for dim, part in _indexed_dims(call.args[0], call.args[1]):
            if isinstance(part, slice):
                yield from ((dim, end) for end in (part.start or None, part.stop, part.step))
            else:
                yield dim, part
    elif call.name == "narrow":
        yield call.argument(1, "dim"), call.argument(2, "start") or None
        yield call.argument(1, "dim"), call.argument(3, "length")
    elif call.name == "select":
        yield call.argument(1, "dim"), call.argument(2, "index")
    elif call.name == "unbind":
        yield call.argument(1, "dim", 0), 1
    elif call.name in words.SPLITS:
        sizes = call.argument(1, "split_size", 1)
        for size in sizes if isinstance(sizes, list | tuple) else [1]:
            yield call.argument(2, "dim", 0), size
    elif call.name in ("tolist", "numpy"):
        yield from ((dim, 1) for dim in range(call.operands[0].held.dim()))


def _check_bounds(call: Call, growth: Growth) -> None:
    for dim, bound in _bounds(call):
        tensor = call.operands[0]
        if bound is None or (isinstance(bound, Value) and bound.is_tensor and bound.held.dim()):
            continue
        # A count beyond the end is a capacity that this probe did not fill.
        if growth.is_count(bound) and bound.held <= tensor.held.shape[dim]:
            continue
        if growth.grows(tensor, dim % tensor.held.dim()):
            raise call.refusal(
                "it cuts the tokens at a fixed place, or takes them one by one: "
                "give each expert all of its tokens at once"
            )


def _check_arithmetic(call: Call, growth: Growth, top_k: int) -> None:
    """Of a call that reads a count."""
    others = [each for each in call.args[:2] if not growth.is_count(each)]
    result = call.results[0] if call.results else None
    if call.name in words.ESCAPES:
        count = call.operands[0]
        if growth.grows(count) or not count.call or count.call.name not in words.SIZES:
            raise call.refusal(
                "a number of tokens becomes a bare Python value, which cannot be followed: "
                "use it only in slices, in sizes and to test for no tokens"
            )
    elif call.name in words.COMPARISONS and others:
        allowed = _EMPTINESS_OF_LEFT if others[0] is call.args[1] else _EMPTINESS_OF_RIGHT
        for limit in _tensor(others[0]).unique().tolist():
            if (call.name, limit) not in allowed:
                raise call.refusal(f"it compares a number of tokens with {limit}: {ONLY_EMPTINESS}")
    elif (
        (call.name in words.SHIFTS and any((_tensor(each).abs() > 1).any() for each in others))
        or (call.name in words.DIVISIONS and not _divides_slots(call, top_k))
        or (call.name in ("max", "min") and len(call.operands) > 1)
        or (call.name in words.ARITHMETIC and result and (_tensor(result) < -1).any())
        or call.name == "__contains__"
    ):
        raise call.refusal(f"it derives a limit from a number of tokens: {ONLY_EMPTINESS}")
    elif result and result.is_tensor and growth.is_count(result) and result.held.itemsize < 4:
        raise call.refusal(f"it counts tokens in {result.held.dtype}, which overflows: use int64")


def _divides_slots(call: Call, top_k: int) -> bool:
    """Slots are divided into tokens, or a size by one of its factors."""
    dividend, divisor = _tensor(call.args[0]), _tensor(call.argument(1, "other"))
    if call.operands[0].is_tensor:
        return bool((divisor == top_k).all())
    return call.name == "floordiv" and bool(dividend % divisor == 0)


def check_spans(calls: Iterable[Call], growth: Growth) -> None:
    """Two counts may meet only as the ends of a span do: never crossed, and at times equal."""
    signs: dict[Hashable, set[float]] = defaultdict(set)
    examples = {}
    for call in (each for each in calls if _compares_counts(each, growth)):
        difference = _tensor(call.args[0]) - _tensor(call.args[1])
        signs[call.site].update(difference.sign().unique().tolist())
        examples[call.site] = call
    for site, call in examples.items():
        if 0 not in signs[site] or len(signs[site]) == 3:
            raise call.refusal(f"it compares two numbers of tokens: {ONLY_EMPTINESS}")


def _compares_counts(call: Call, growth: Growth) -> bool:
    return call.name in (*words.COMPARISONS, "sub") and all(map(growth.is_count, call.args[:2]))


def _on_numbers(call: Call) -> bool:
    return bool(call.operands) and not any(
        value.is_tensor for value in (*call.operands, *call.results)
    )


def check_python(traces: list[Trace], growth: Growth, top_k: int) -> None:
    """What Python itself decides, anywhere in the block."""
    calls = [call for trace in traces for call in trace.calls]
    for call in calls:
        if call.on_host and call.reads_data and not _moves_data(call):
            raise call.refusal(
                "it branches on, or selects by, the values of activations or weights: "
                "select tokens by their expert ids, and use torch.where for the rest"
            )
        if _on_numbers(call) or call.name in words.ESCAPES:
            _check_step(call, growth, top_k)
        _check_bounds(call, growth)
    check_spans(filter(_on_numbers, calls), growth)


def _moves_data(call: Call) -> bool:
    moves = call.name in words.GATHERS or call.name in words.SCATTERS
    return moves and all(each.is_float for each in call.inputs if each.memory.data)


def _check_step(call: Call, growth: Growth, top_k: int) -> None:
    if any(map(growth.is_count, call.inputs)):
        _check_arithmetic(call, growth, top_k)
    elif _on_numbers(call):
        return
    if call.name not in words.PLUMBING:
        raise call.refusal(
            f"`{call.name}` takes part in picking an expert's tokens: pick them by comparing, "
            "sorting or counting the expert ids"
        )


def _plumbing_of(dropped: Iterable[Call], operands: set[Value]) -> list[Call]:
    """The calls that lead from the operator's operands to the calls that it replaces."""
    found, pending = set(dropped), list(dropped)
    while pending:
        call = pending.pop()
        for value in () if call.name in words.SIZES else call.inputs:
            for maker in () if value in operands else value.makers(call.index):
                computed = value.memory.data and maker.name not in words.GATHERS
                if maker not in found and not computed:
                    found.add(maker)
                    pending.append(maker)
    return sorted(found, key=lambda call: call.index)


def checked_plumbing(cut: Cut, growth: Growth) -> list[Call]:
    """The steps between the ids and the loop's result."""
    calls = _plumbing_of(cut.dropped, cut.operands)
    for call in calls:
        known = [each for each in call.inputs if each.is_tensor and not each.memory.data]
        given = [each for each in known if each.call is None and each is not cut.ids]
        chooses = call.reads_data and any(
            each.is_tensor and not each.memory.data for each in call.results
        )
        if call.name not in words.SIZES and (chooses or given):
            raise call.refusal(
                "an expert's tokens depend on more than the expert ids: "
                "settle the ids ahead of the loop, with -1 for a slot that is dropped"
            )
        if not call.reads_data:
            _check_step(call, growth, cut.top_k)
    return calls
