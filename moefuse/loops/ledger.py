"""Replay a loop on labels in place of numbers, to learn exactly what each row of its result is.

A label names a term and one of its columns. Calls that move data are simply run on the labels, so
they need no rules. Calls that compute make a new term for each row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.loops import vocabulary as words
from moefuse.loops.trace import Call, Memory, Value, mapped

COLUMNS = 2**32  # a label is term * COLUMNS + column
MOST_SCALARS = 2**16


class Span(NamedTuple):
    """Evenly spaced labels."""

    first: int
    step: int
    width: int


class Window(NamedTuple):
    """Part of one of the module's tensors: a vector, or a matrix of [outputs, inputs]."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Product(NamedTuple):
    matrix: Window
    vector: Any


class Apply(NamedTuple):
    """A function that is taken to be elementwise. Lifting it to a formula will prove that."""

    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    keywords: tuple[str, ...] = ()  # the names of the last arguments


def is_zero(span: Any) -> bool:
    return isinstance(span, Span) and span.first == span.step == 0


def _spans(labels: Tensor) -> list[Span] | None:
    rows = labels.reshape(-1, width := labels.shape[-1])
    first, step = rows[:, :1], rows[:, 1:2] - rows[:, :1] if width > 1 else 0 * rows
    even = labels.stride(-1) == 0 or torch.equal(rows, torch.addcmul(first, step, _count(width)))
    if not even or (first // COLUMNS != rows[:, -1:] // COLUMNS).any():
        return None
    return [Span(start, gap, width) for start, gap in torch.cat([first, step], 1).tolist()]


def _count(length: int) -> Tensor:
    return torch.arange(length, device="cpu")


def _window(value: Value, tensor: Tensor, call: Call) -> Window:
    if not value.is_weight or not value.memory.source:
        raise call.refusal("a weight is computed or copied in the loop: use it as it is stored")
    offset = int(tensor.storage_offset())
    return Window(value.memory.source, offset, tuple(tensor.shape), tensor.stride())


class Ledger:
    def __init__(self, zeroed: Callable[[Memory], bool]) -> None:
        self._zeroed = zeroed
        self._terms: list[Product | Apply | None] = [None]  # None is zero, or data from outside
        self._stores: dict[Memory, Tensor] = {}
        self._before_loop: dict[Memory, Tensor] = {}

    def labels(self, value: Value, before_loop: bool = False) -> Tensor:
        tensor, memory = value.held, value.memory
        if memory not in self._stores:
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            first, step = (0, 0) if self._zeroed(memory) else (self._enter(None), 1)
            self._stores[memory] = first + step * _count(size)
        store = (self._before_loop if before_loop else {}).get(memory, self._stores[memory])
        return store.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def rows(self, labels: Tensor, call: Call) -> list[Span]:
        if (spans := _spans(labels)) is None:
            raise call.refusal("it mixes the columns of several rows: keep each token in one row")
        return spans

    def expression(self, item: Any) -> Any:
        """A span as nested terms, each cut to the columns that are asked of it."""
        if not isinstance(item, Span) or (term := self._terms[item.first // COLUMNS]) is None:
            return item
        first, step, width = item.first % COLUMNS, item.step, item.width

        def cut(part: Any) -> Any:
            if isinstance(part, Span):
                return self.expression(
                    Span(part.first + first * part.step, step * part.step, width)
                )
            if isinstance(part, Window):
                path, offset, (_, *inputs), (stride, *inner) = part
                strides = (stride * step, *inner)
                return Window(path, offset + first * stride, (width, *inputs), strides)
            return part

        if isinstance(term, Product):
            return Product(cut(term.matrix), self.expression(term.vector))
        return term._replace(args=tuple(map(cut, term.args)))

    def pass_by(self, call: Call) -> None:
        """A call outside the loop. Only a plain copy is looked through."""
        if call.written:
            self._stores.pop(call.written.memory, None)
        elif call.name in words.GATHERS and call.name not in words.CASTS and _copies(call):
            data = [each for each in call.inputs if each.memory.data]
            if data and all(each.is_float and not each.is_weight for each in data):
                self._store(call.results[0], self._move(call))

    def replay(self, call: Call) -> None:
        """A call within the loop."""
        target = call.written or (call.results[0] if _copies(call) else None)
        if target is None or not call.reads_data or target.is_weight or not target.held.numel():
            return
        if not target.memory.data:
            return  # a choice made from data, which the plumbing's check refuses
        if call.written and target.memory not in self._before_loop:
            self.labels(target)
            self._before_loop[target.memory] = self._stores[target.memory].clone()
        self._store(target, self._rule(call)(call))

    def _rule(self, call: Call) -> Callable[[Call], Tensor]:
        name = call.name
        if name in words.PRODUCTS:
            return self._multiply if any(each.is_weight for each in call.inputs) else self._combine
        if name in words.ACCUMULATIONS or (name == "index_put" and call.argument(3, "accumulate")):
            return self._accumulate
        if name in words.CASTS:
            return (lambda _: self.labels(call.args[0])) if call.args[0].is_float else self._apply
        if name in words.GATHERS or name in words.SCATTERS:
            return self._move
        if name == "sum":
            return self._sum
        return self._mask if call.indices else self._apply

    def _store(self, target: Value, labels: Tensor) -> None:
        if target.memory not in self._stores:
            size = target.held.untyped_storage().nbytes() // target.held.itemsize
            self._stores[target.memory] = torch.empty(size, dtype=torch.int64, device="cpu")
        self.labels(target).copy_(labels)

    def _enter(self, term: Product | Apply | None) -> int:
        self._terms.append(term)
        return (len(self._terms) - 1) * COLUMNS

    def _new_rows(self, terms: list[Any], shape: torch.Size) -> Tensor:
        spans = [each if isinstance(each, Span) else (self._enter(each), 1, 0) for each in terms]
        first, step, _ = torch.tensor(spans, device="cpu").split(1, dim=1)
        return torch.addcmul(first, step, _count(shape.numel() // len(terms))).view(shape)

    def _labelled(self, call: Call) -> tuple[Any, Any]:
        def label(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            if item.is_weight:
                raise call.refusal("a weight is copied among the activations: only add it to them")
            if item in call.indices or not item.is_tensor:
                return call.indices.get(item, item.held)
            return self.labels(item)

        return mapped(label, (call.args, call.kwargs))

    def _move(self, call: Call) -> Tensor:
        args, kwargs = self._labelled(call)
        source = [*args, *kwargs.values()][-1]
        writes_number = isinstance(source, int | float | str) and source != 0
        if call.name in words.SCATTERS and writes_number:
            raise call.refusal(f"`{call.name}` is given {source!r}: write only experts' outputs")
        result = call.function(*args, **kwargs)
        return args[0] if call.written else result

    def _mask(self, call: Call) -> Tensor:
        """Keep some labels and zero the rest."""
        args, kwargs = self._labelled(call)
        masks = all(((each == 0) | (each == 1)).all() for each in call.indices.values())
        zeros = all(isinstance(each, Tensor) or each == 0 for each in (*args, *kwargs.values()))
        if call.name not in ("mul", "where", "masked_fill") or not masks or not zeros:
            raise call.refusal(f"`{call.name}` mixes the routing into the experts' arithmetic")
        if call.name == "mul":
            return args[0].long() * args[1].long()
        args = [each if isinstance(each, Tensor) else 0 for each in args]
        return call.function(*args, **kwargs)

    def _apply(self, call: Call) -> Tensor:
        shape = (call.written or call.results[0]).held.shape
        function, args, kwargs = call.function, call.args, call.kwargs
        if call.name in words.CASTS:
            function, args, kwargs = Tensor.float, args[:1], {}
        given = [*args, *kwargs.values()]
        tensors = [each for each in call.inputs if each.is_tensor]
        nested = any(isinstance(each, list | tuple) for each in given)
        if nested or not shape or torch.broadcast_shapes(*(t.held.shape for t in tensors)) != shape:
            raise call.refusal(f"`{call.name}` is not elementwise: keep it out of the loop")
        spread = {each: self.labels(each).expand(shape) for each in tensors if not each.is_weight}
        rows: dict[Value, Any] = {each: _spans(labels) for each, labels in spread.items()}
        if None in rows.values():  # such as a vector of routing weights: each is a row of its own
            alone = shape.numel() <= MOST_SCALARS and len(spread) == len(tensors)
            rows = {t: self.rows(s[..., None] if alone else s, call) for t, s in spread.items()}
        count = len(next(iter(rows.values()))) if rows else shape[:-1].numel()
        for each in tensors:
            if each.is_weight:
                vector = each.held.expand(shape).reshape(-1, shape[-1])
                if each.held.shape[:-1].numel() != 1:
                    raise call.refusal("a matrix is used elementwise: only a bias may be")
                rows[each] = [_window(each, vector[0], call)] * count
        columns = [
            rows.get(each, [each.held] * count) if isinstance(each, Value) else [each] * count
            for each in given
        ]
        if call.name == "add" and len(given) == 2:
            return self._new_rows([_added(*row) for row in zip(*columns, strict=True)], shape)
        keywords = tuple(kwargs)
        terms = [Apply(call.name, function, row, keywords) for row in zip(*columns, strict=True)]
        return self._new_rows(terms, shape)

    def _multiply(self, call: Call) -> Tensor:
        vectors, weight, transposed, bias = _factors(call)
        matrix = _window(weight, weight.held.mT if transposed else weight.held, call)
        shape = call.results[0].held.shape
        terms: list[Any] = [Product(matrix, row) for row in self.rows(self.labels(vectors), call)]
        if bias is not None:
            offsets = _window(bias, bias.held.expand(1, shape[-1])[0], call)
            terms = [_added(Span(self._enter(term), 1, shape[-1]), offsets) for term in terms]
        return self._new_rows(terms, shape)

    def _combine(self, call: Call) -> Tensor:
        """A product of each token's weights with its slots' rows."""
        weights, slots = _weights_and_slots(call)
        count, width = slots.held.shape[-2:]
        factors = [Span(label, 0, width) for label in self.labels(weights).flatten().tolist()]
        pairs = zip(self.rows(self.labels(slots), call), factors, strict=True)
        parts = [Span(self._enter(Apply("mul", torch.mul, pair)), 1, width) for pair in pairs]
        return self._sums(parts, count, call.results[0].held.shape)

    def _sums(self, rows: list[Span], count: int, shape: torch.Size) -> Tensor:
        groups = [rows[start : start + count] for start in range(0, len(rows), count)]
        return self._new_rows([_added(*group) for group in groups], shape)

    def _sum(self, call: Call) -> Tensor:
        labels, dim = self.labels(call.args[0]), call.argument(1, "dim")
        shape = call.results[0].held.shape
        if isinstance(dim, int) and dim % labels.dim() < labels.dim() - 1:
            return self._sums(self.rows(labels.movedim(dim, -2), call), labels.shape[dim], shape)
        if not isinstance(dim, int) or (labels.count_nonzero(dim) > 1).any():
            raise call.refusal("it sums along a row: an expert's arithmetic must be elementwise")
        return labels.sum(dim).view(shape)

    def _accumulate(self, call: Call) -> Tensor:
        args, kwargs = self._labelled(call)
        target, rest = args[0], [*args[1:], *kwargs.values()]
        target = target if call.written else target.clone()
        places = _count(target.shape[:-1].numel()).view(target.shape[:-1])
        match call.name, rest:
            case "index_add", [0, index, source] if target.dim() == 2:
                pass
            case "index_put", [index, source, True] if len(index) == places.dim():
                index = places[tuple(index)]
            case ("scatter_add", [0, index, source]) | (
                "scatter_reduce",
                [0, index, source, "sum"],
            ) if (
                target.dim() == 2 and index.shape == source.shape and (index[:, 0] == index.T).all()
            ):
                index = index[:, 0]
            case _:
                raise call.refusal(f"`{call.name}` must add whole rows, with no other option")
        if not source.numel():
            return target
        if source.shape != (*index.shape, target.shape[-1]):
            raise call.refusal(f"`{call.name}` must add whole rows, one for each index")
        touched, inverse = index.flatten().unique(return_inverse=True)
        where = torch.unravel_index(touched, places.shape)
        sums = [[row] for row in self.rows(target[where], call)]
        for place, row in zip(inverse.tolist(), self.rows(source, call), strict=True):
            sums[place].append(row)
        shape = torch.Size([len(sums), target.shape[-1]])
        target[where] = self._new_rows([_added(*each) for each in sums], shape)
        return target


def _copies(call: Call) -> bool:
    """Whether its result is a tensor in new memory."""
    if not call.results or not call.results[0].is_tensor:
        return False
    return all(call.results[0].memory is not operand.memory for operand in call.operands)


def _added(*parts: Any) -> Any:
    kept = [part for part in parts if not is_zero(part)] or parts[:1]
    if len(kept) == 1 and isinstance(kept[0], Span):
        return kept[0]
    return Apply("add", torch.add, tuple(kept if len(kept) > 1 else parts))


def _subscripts(equation: str) -> list[str]:
    return equation.replace(" ", "").replace("->", ",").split(",")


def _weights_and_slots(call: Call) -> list[Value]:
    """[..., k], in any shape, and [..., k, features]."""
    pair = call.operands
    if call.name == "einsum" and len(pair) == 2:
        *inputs, result = _subscripts(call.args[0])
        if len(inputs) == 2 and len(inputs[0]) > len(inputs[1]):
            inputs, pair = inputs[::-1], pair[::-1]
        rows = inputs[-1]
        if [*inputs, result] == [rows[:-1], rows, rows[:-2] + rows[-1]]:
            return pair
    elif call.name in ("bmm", "matmul"):
        *tokens, count, _ = pair[1].held.shape
        if pair[0].held.shape == (*tokens, 1, count):
            return pair
    raise call.refusal("this product is not one of each token's weights with its slots' rows")


def _factors(call: Call) -> tuple[Value, Value, bool, Value | None]:
    """The rows, the matrix, whether that is [inputs, outputs], and the bias."""
    found = None
    match call.name, [*call.args, *call.kwargs.values()]:
        case "linear", [vectors, matrix, *bias]:
            found = vectors, matrix, False, next(iter(bias), None)
        case "matmul" | "mm", [vectors, matrix]:
            found = vectors, matrix, True, None
        case "addmm", [bias, vectors, matrix]:
            found = vectors, matrix, True, bias
        case "einsum", [str(equation), vectors, matrix] | [str(equation), [vectors, matrix]]:
            rows, both, *result = _subscripts(equation)
            other = both.replace(rows[-1], "")
            if len(other) == 1 and other not in rows and result == [rows[:-1] + other]:
                found = vectors, matrix, both[0] == rows[-1], None
    if not found or found[0].is_weight or not found[1].is_weight or found[1].held.dim() != 2:
        raise call.refusal("this product is not one of the tokens' rows with an expert's matrix")
    return found
