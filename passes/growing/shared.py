"""Recognise a shared expert: a dense MLP on the same tokens as a fused layer."""

from typing import NamedTuple

from torch.fx import Node

from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.passes.arithmetic import Along, formula_of, inputs_of, unrounded
from moefuse.passes.builder import live_users
from moefuse.passes.growing.rows import Linear, RowReader, Rows, Source, beneath_reshapes, linear_in
from moefuse.passes.nodes import CAST, Refusal, count, input_of, label, shape_of, value_of
from moefuse.passes.terms import Term
from moefuse.torch_internals import operator_name


class Part(NamedTuple):
    """Some outputs of a projection."""

    linear: Linear
    rows: range


class SharedExpert(NamedTuple):
    spec: MoeSpec
    parts: dict[str, Part]  # "up", "down", and "gate" where that is separate
    scalars: list[Node]


def _origin(x: Node) -> tuple[Node, list[object]]:
    """The tensor beneath reshapes and casts, and the dtypes that it goes through."""
    dtypes: list[object] = []
    while operator_name(x := beneath_reshapes(x)) == CAST:
        dtypes.append(value_of(x).dtype)
        x = input_of(x)
    return x, dtypes


def projection_of_tokens(term: Term, x: Node) -> Linear | None:
    """The term's projection, if it is one of the rows `x`."""
    if isinstance(term, Source) and term.rows.per_token:
        linear = linear_in(term.node, term.rows.width)
        if linear and linear.depth == shape_of(x)[1] and _origin(linear.x) == _origin(x):
            return linear
    return None


def _part(term: Term, x: Node) -> Part | None:
    match term:
        case Along("pick", (whole,), (width, start, step, 1, taken)) if width == taken:
            rows = range(start, start + step * width, step)
        case Source() as whole:
            rows = range(whole.rows.width)
        case _:
            return None
    linear = projection_of_tokens(whole, x)
    return linear and Part(linear, rows)


def _pairing(parts: list[Part], width: int) -> tuple[Pairing, dict[str, Part]]:
    if len(parts) == 1:
        return Pairing.NONE, {"up": parts[0]}
    gate, up = parts
    if gate.linear == up.linear and (pairing := Pairing.of_rows(gate.rows, up.rows)):
        return pairing, {"up": Part(up.linear, range(2 * width))}
    return Pairing.SEPARATE, {"gate": gate, "up": up}


def match_shared(source: Source, x: Node, routed: MoeSpec) -> SharedExpert | None:
    """None if the source is no MLP of `x`. A refusal if it is one, and does not fuse."""
    down = linear_in(source.node, routed.out_features) if source.rows.per_token else None
    if down is None:
        return None
    # Reading stops at the tokens, or it would walk the residual stream through every layer.
    start = _origin(x)[0]
    reader = RowReader(lambda node: node > start or count(shape_of(node)) == 1)
    activation = unrounded(reader.read(down.x, Rows(down.depth)), routed.dtype)
    inputs = inputs_of(activation, lambda term: isinstance(term, Along))
    found = {term: part for term in inputs if (part := _part(term, x))}
    if not found:
        return None
    scalars = [each for each in inputs if each not in found]
    numbers = [s.node for s in scalars if isinstance(s, Source) and count(shape_of(s.node)) == 1]
    parts = dict(sorted(found.items(), key=lambda item: item[1].rows.start))
    full_width = all(len(part.rows) == down.depth for part in parts.values())
    if len(parts) > 2 or len(numbers) < len(scalars) or not full_width:
        advice = "it may read only one or two projections, and single numbers"
        raise Refusal(f"its activation reads other tensors: {advice}", source.node)
    if value_of(source.node).dtype != routed.dtype or any(
        value_of(part.linear.weight).dtype != routed.dtype for part in parts.values()
    ):
        raise Refusal("its dtype differs from that of the routed experts", source.node)

    projections = (each for term in parts for each in inputs_of(term, lambda _: False))
    inside = {source.node, *reader.entered, *(e.node for e in projections if isinstance(e, Source))}
    for node in sorted(inside - {source.node}):
        for user in live_users(node):
            if user not in inside and count(shape_of(node)) != 1:
                raise Refusal(f"an intermediate result is also used by {label(user)}", node)

    pairing, named = _pairing(list(parts.values()), down.depth)
    named["down"] = Part(down, range(routed.out_features))
    names = dict(zip(parts, ("gate", "up")[-len(parts) :], strict=True))
    spec = MoeSpec(
        experts=1,
        top_k=1,
        hidden=routed.hidden,
        width=down.depth,
        out_features=routed.out_features,
        dtype=routed.dtype,
        out_dtype=routed.dtype,
        pairing=pairing,
        activation=formula_of(activation, names, scalars),
        weighted=False,
        biases=tuple(f"{name}_bias" for name, part in named.items() if part.linear.bias),
    )
    return SharedExpert(spec, named, numbers)
