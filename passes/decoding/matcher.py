"""What one step could compute in the place of a node, and of those that lead to it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from moefuse.ir.decoding.step import INTEGERS
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.acceptance import AcceptanceReader, Test
from moefuse.passes.decoding.bounds import could_be_weights, is_exponential, is_input, is_uniform
from moefuse.passes.decoding.distributions import Form, Rows
from moefuse.passes.decoding.draws import Drawing, drawing_in
from moefuse.passes.decoding.filters import FilterReader, StartAt
from moefuse.passes.decoding.idioms import beneath_views, name_of
from moefuse.passes.decoding.recovery import picked, recovers
from moefuse.passes.nodes import Refusal, consumers_of, inputs, reach, shape_of
from moefuse.torch_internals import keeps_eager_randomness, size_expression

MAY_NOT_BE_NOISE = "the divisor may not be noise: draw it with `exponential_` in the graph"
MAY_NOT_BE_PROBABILITIES = "the rows may not be probabilities: take their softmax in the graph"


@dataclass(frozen=True)
class Match:
    root: Node
    results: dict[Node, str]  # the nodes that the step can give, by the names of its results
    rows: tuple[Rows, ...]  # the one to sample from; or the target, and then the draft
    drawing: Drawing | None = None
    test: Test | None = None

    @property
    def sources(self) -> set[Node]:
        return {rows.source for rows in self.rows}

    @property
    def operands(self) -> set[Node]:
        given: list[object] = [each for rows in self.rows for each in rows.settings.values()]
        given += [self.drawing.noise] if self.drawing else []
        given += [self.test.target.drafts, self.test.uniform] if self.test else []
        return self.sources | {each for each in given if isinstance(each, Node)}


def _cast_after(node: Node, dtypes: tuple[torch.dtype, ...]) -> Node:
    """A step writes its results in the dtype that they are wanted in."""
    users = consumers_of(node)
    return users[0] if len(users) == 1 and idioms.is_cast(users[0], dtypes) else node


def _stages(reader: FilterReader, rows: Rows) -> dict[Node, str]:
    """The nodes that hold these rows as filtered logits, or as probabilities."""
    if rows.form is Form.GIVEN:
        return {}
    names = {rows.but(form=Form.PROBABILITIES): "probabilities"}
    names |= {rows.but(form=Form.LOGITS): "filtered"} if rows.is_cut else {}
    return {node: names[held] for node, held in reader.known.items() if held in names}


def filtering(node: Node, reader: FilterReader) -> Match | None:
    if idioms.dtype_of(node) not in COMPUTE_DTYPES:
        return None
    rows = reader.read(node)
    if refusal := reader.refusals.get(node):
        raise refusal
    if rows.order and rows.top_p:
        raise Refusal(
            "the filtered rows stay sorted: scatter them back by the sort's indices", node
        )
    if not rows.is_cut or rows.order or rows.form is Form.WEIGHTS:
        return None
    root = _cast_after(node, COMPUTE_DTYPES) if rows.form is Form.PROBABILITIES else node
    reader.read(root)
    return Match(root, _stages(reader, rows), (rows,))


def _check_ranges(rows: tuple[Rows, ...], noise: Node | None, node: Node) -> None:
    """A step reads a negative probability as 0, and negative noise as the least there is."""
    if noise and not is_exponential(noise) and not is_input(noise):
        raise Refusal(MAY_NOT_BE_NOISE, node)
    if any(each.form is Form.GIVEN and not could_be_weights(each.source) for each in rows):
        raise Refusal(MAY_NOT_BE_PROBABILITIES, node)


def _sampled(node: Node, reader: FilterReader, rows: Rows, drawing: Drawing) -> Match:
    root = _cast_after(node, INTEGERS)
    return Match(root, {**_stages(reader, rows), root: "ids"}, (rows,), drawing)


def sampling(node: Node, reader: FilterReader) -> Match | None:
    if not (drawing := drawing_in(node)):
        return None
    if (rows := reader.weights(drawing.weights)).order:
        raise StartAt(next(user for user in rows.order.users if idioms.ranking_of(user, 0)))
    if noise := drawing.noise:  # `multinomial` itself takes no negative weight
        if not is_exponential(noise) and not rows.settings:
            if rows.form is Form.GIVEN:
                return None
            raise Refusal(MAY_NOT_BE_NOISE, node)
        _check_ranges((rows,), noise, node)
    return _sampled(node, reader, rows, drawing)


def sorted_sampling(node: Node, reader: FilterReader) -> Match | None:
    """It draws a place in a ranking, and looks up the token that has it."""
    ids, place = picked(node, 0) or (None, None)
    if name_of(place := beneath_views(place)) != "aten::multinomial" or keeps_eager_randomness():
        return None
    if not ids or not (ranking := idioms.ranking_of(ids, 1)) or not (drawing := drawing_in(place)):
        return None
    if (rows := reader.weights(drawing.weights)).order is not ranking:
        return None
    return _sampled(node, reader, rows.but(order=None), drawing)


def _verified(root: Node, test: Test, made: dict[Node, str], draw: Drawing | None = None) -> Match:
    results = {test.node: "verdicts", **made}
    extra = size_expression(test.target.length) - size_expression(test.target.count)
    results |= {test.best: "best"} if test.best and extra in (0, 1) else {}
    rows = tuple(lookup.rows for lookup in (test.target, test.draft) if lookup)
    _check_ranges(rows, draw.noise if draw else None, root)
    return Match(root, results, rows, draw, test)


def testing(node: Node, reader: FilterReader) -> Match | None:
    """With no count after it, a comparison must be with a random number or with a ratio."""
    tests = AcceptanceReader(reader)
    if not (test := tests.test(node, True) or tests.test(node, False)) or not test.uniform:
        return None
    has_softmaxes = test.draft and Form.GIVEN not in (test.target.rows.form, test.draft.rows.form)
    return _verified(node, test, {}) if is_uniform(test.uniform) or has_softmaxes else None


def counting(node: Node, reader: FilterReader) -> Match | None:
    if not (test := AcceptanceReader(reader).count(node)):
        return None
    is_bare = not test.draft and test.target.rows.form is Form.GIVEN
    if is_bare and test.uniform and not is_uniform(test.uniform):
        raise Refusal(MAY_NOT_BE_PROBABILITIES, node)
    return _verified(node, test, {node: "accepted"})


def greedy_recovery(node: Node, reader: FilterReader) -> Match | None:
    if idioms.dtype_of(node) not in INTEGERS or not (found := picked(node, 0)):
        return None
    tokens, counter = (beneath_views(each, INTEGERS) for each in found)
    if not (test := AcceptanceReader(reader).count(counter)) or tokens is not test.best:
        return None
    length, drafted = (size_expression(each) for each in (test.target.length, test.target.count))
    if not shape_of(found[0])[-1] == length == drafted + 1:
        return None
    return _verified(node, test, {counter: "accepted", node: "next_token"})


def recovery(node: Node, reader: FilterReader) -> Match | None:
    if not (drawing := drawing_in(node)):
        return None
    tests = AcceptanceReader(reader)

    def is_counter(each: Node) -> bool:
        return name_of(each) == "aten::sum" and idioms.dtype_of(each) in INTEGERS

    earlier = reach([drawing.weights], inputs, is_counter)
    for counter in sorted(filter(is_counter, earlier), reverse=True):
        test = tests.count(counter)
        if test and not test.best and recovers(tests, test, counter, drawing.weights):
            return _verified(node, test, {counter: "accepted", node: "next_token"}, drawing)
    return None


Rule = Callable[[Node, FilterReader], Match | None]
KINDS: dict[Rule, str] = {
    **dict.fromkeys((filtering, sampling, sorted_sampling), "sampling"),
    **dict.fromkeys((testing, counting, greedy_recovery, recovery), "verify"),
}
# By the operator that a step would end with. Those that take in more come first.
RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(("aten::multinomial", "aten::argmax"), (recovery, sampling)),
    **dict.fromkeys(("aten::div", "aten::where", "aten::scatter", "aten::index_put"), (filtering,)),
    **dict.fromkeys(("aten::lt", "aten::le", "aten::gt", "aten::ge"), (testing,)),
    "aten::gather": (sorted_sampling, greedy_recovery, filtering),
    "aten::index": (sorted_sampling, greedy_recovery),
    "aten::sum": (counting,),
}
