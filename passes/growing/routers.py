"""Replace the router ahead of a fused layer with `torch.ops.moefuse.route`."""

import operator

import torch
from torch.fx import Node

from moefuse.ir.options import Options
from moefuse.ir.router import MAX_ROW, Input, Output, Router
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.arithmetic import Along, inputs_of, steps_of
from moefuse.passes.builder import Builder, aten, erase_unused, hoist, live_users, size_arguments
from moefuse.passes.growing.rows import Rows, Source, beneath_reshapes, beneath_widening
from moefuse.passes.growing.scoring import LOGITS, RouterReader
from moefuse.passes.nodes import Refusal, input_of, label, reach, shape_of, value_of
from moefuse.passes.terms import Term
from moefuse.runtime.operator import ROUTE
from moefuse.torch_internals import operator_name

ADVICE = "a router fuses if it is arithmetic, sums, top-k and gathers along each token's own scores"


def _is_decisive(term: Term) -> bool:
    return term is LOGITS or (isinstance(term, Along) and term.operator == "largest")


def _results(reader: RouterReader) -> list[Node]:
    """The router's own values that the rest of the graph reads: ids, weights, perhaps logits.

    What leads up to them, such as the cast of a bias, can stay for its other users.
    """
    escaping = {
        beneath_reshapes(node)
        for node, (term, _) in reader.entered.items()
        if any(user not in reader.entered for user in live_users(node))
        and any(map(_is_decisive, inputs_of(term, _is_decisive)))
    }
    return sorted(escaping)


def _check_operands(operands: list[Node], results: list[Node]) -> None:
    """No operand may wait for a result."""
    last = max(operands)
    after = {*results, *reach(results, lambda node: node.users, stop=lambda node: node > last)}
    for operand in sorted(after.intersection(operands)):
        raise Refusal(f"it goes through {label(_producer(operand))}: {ADVICE}", operand)


def _producer(node: Node) -> Node:
    return input_of(node) if node.target is operator.getitem else node


def _check_source(source: Source, device: torch.device) -> None:
    value = value_of(source.node)
    is_number = value.dim() == 0 and value.is_floating_point()
    fits = value.dtype in (*COMPUTE_DTYPES, torch.bool) and value.device == device
    if source.rows.width > MAX_ROW or not (fits or is_number):
        raise Refusal(f"it reads {label(_producer(source.node))}: {ADVICE}", source.node)


def _projection_operands(reader: RouterReader) -> list[Node]:
    if (linear := reader.projection) is None:
        return []
    return [beneath_widening(beneath_reshapes(linear.x)), beneath_widening(linear.weight)]


def fuse_router(layer: Node, options: Options) -> Node | None:
    """Gives the router's new node, or None if the ids are an input of the graph."""
    ids, weights = input_of(layer, 1), layer.args[4]
    origin = _producer(beneath_reshapes(ids))
    if origin.target is ROUTE or origin.op != "call_function":
        return origin if origin.target is ROUTE else None
    reader, rows = RouterReader(), Rows(int(shape_of(ids)[1]))
    roots = [reader.read(node, rows) for node in (ids, weights) if isinstance(node, Node)]
    results = _results(reader)
    terms = [reader.widened(reader.entered[n][0], reader.entered[n][1].width) for n in results]
    read = (each for term in (*roots, *terms) for each in inputs_of(term, lambda _: False))
    sources = [each for each in dict.fromkeys(read) if isinstance(each, Source)]
    sources.sort(key=lambda source: not source.rows.per_token)
    for source in sources:
        _check_source(source, value_of(layer).device)
    projection = _projection_operands(reader)
    if beneath_reshapes(ids) not in results or not (projection or sources[0].rows.per_token):
        raise Refusal(f"its ids are not chosen by a top-k or a maximum: {ADVICE}", origin)
    _check_operands([*projection, *(source.node for source in sources)], results)
    for result in results:
        strided = any(operator_name(user) == "aten::as_strided" for user in result.users)
        if strided or not reader.entered[result][1].per_token:
            raise Refusal(f"{label(_producer(result))} is also used in another layout", result)
    sizes = [size_arguments(result) for result in results]

    names: dict[Term, str] = {source: f"input{index}" for index, source in enumerate(sources)}
    steps, values = steps_of(terms, names | {LOGITS: "logits"})
    linear = reader.projection
    router = Router(
        hidden=linear.depth if linear else 0,
        experts=reader.width(LOGITS) if linear else 0,
        inputs=tuple(Input(*source.rows) for source in sources),
        steps=steps,
        outputs=tuple(map(Output, values, (value_of(result).dtype for result in results))),
        options=options,
    )

    build, operands = Builder(layer), []
    if linear:
        x, weight = projection
        operands = [build.rows(x, linear.depth), build.transposed(weight, linear.transposed)]
    operands += [build.operand(source.node, source.rows.width) for source in sources]
    fused = build.call(ROUTE, operands, router.to_json())
    for index, (result, size) in enumerate(zip(results, sizes, strict=True)):
        output = build.call(operator.getitem, fused, index)
        if shape_of(output) != shape_of(result):
            output = build.call(aten.reshape.default, output, size)
        hoist(output, min(result.users))
        result.replace_all_uses_with(output)
    erase_unused(*results)
    return fused
