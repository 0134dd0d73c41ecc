"""Move what follows a fused layer into its finalize step: shared expert, scales, residual."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from moefuse.ir.formula import Formula
from moefuse.ir.plan import Plan
from moefuse.ir.spec import COMPUTE_DTYPES, Addend, MoeSpec
from moefuse.passes.arithmetic import Along, inputs_of, is_elementwise, steps_of, unrounded
from moefuse.passes.builder import Builder, aten, erase_unused, live_users, size_arguments
from moefuse.passes.growing.rows import RowReader, Rows, Source
from moefuse.passes.growing.shared import SharedExpert, match_shared, projection_of_tokens
from moefuse.passes.nodes import CAST, Refusal, count, input_of, is_reshape, shape_of, value_of
from moefuse.passes.terms import Term
from moefuse.runtime.operator import MOE, call_parts
from moefuse.torch_internals import operator_name

MAX_FOLLOWERS = 32  # a longer run of elementwise nodes stays with Inductor from there on


class Epilogue(NamedTuple):
    last: Node
    term: Term
    sources: list[Source]  # all but the layer's own result


def _followers(layer: Node) -> list[Node]:
    """The run of reshapes and elementwise nodes, each the only user of the one before."""
    chain = [layer]
    while len(users := live_users(chain[-1])) == 1 and len(chain) <= MAX_FOLLOWERS:
        user = users[0]
        if not is_reshape(user) and not is_elementwise(user):
            break
        if count(shape_of(user)) != count(shape_of(layer)):
            break
        chain.append(user)
    return chain


def _is_worth_ending_at(node: Node) -> bool:
    """A reshape is free, and a widening cast belongs with what reads it."""
    dtype = value_of(node).dtype
    if is_reshape(node) or dtype not in COMPUTE_DTYPES:
        return False
    return operator_name(node) != CAST or dtype.itemsize <= value_of(input_of(node)).dtype.itemsize


def _read(chain: list[Node], width: int) -> Epilogue | None:
    layer, last = chain[0], chain[-1]
    device = value_of(layer).device

    def may_enter(node: Node) -> bool:
        if node is last:
            return True
        # A slice is read in place of what it cuts, and arithmetic with other users stays.
        moves = is_reshape(node) or operator_name(node) == "aten::expand"
        return moves or (is_elementwise(node) and len(live_users(node)) == 1)

    try:
        term = RowReader(may_enter).read(last, Rows(width))
        size_arguments(last)
    except (Refusal, RecursionError):
        return None
    inputs = inputs_of(term, lambda part: isinstance(part, Along))
    sources = [each for each in inputs if isinstance(each, Source) and each.node not in chain]
    for value in (value_of(source.node) for source in sources):
        is_number = value.dim() == 0 and value.is_floating_point()
        if not is_number and (value.dtype not in COMPUTE_DTYPES or value.device != device):
            return None
    is_whole = set(inputs) - set(sources) == {Source(layer, Rows(width))}
    return Epilogue(last, unrounded(term, value_of(last).dtype), sources) if is_whole else None


def _longest_epilogue(layer: Node, width: int) -> Epilogue | None:
    chain = _followers(layer)
    for end in range(len(chain), 1, -1):
        if _is_worth_ending_at(chain[end - 1]) and (found := _read(chain[:end], width)):
            return found
    return None


def _is_used_once(node: Node) -> bool:
    """Itself, and each reshape on the way to its user."""
    while len(users := live_users(node)) == 1 and is_reshape(users[0]):
        node = users[0]
    return len(users) == 1


def _shared_operands(build: Builder, shared: SharedExpert) -> dict[str, Node]:
    """As stacks of one expert."""

    def stacked(node: Node, rows: range) -> Node:
        if len(rows) != shape_of(node)[0]:
            node = build.call(aten.slice.Tensor, node, 0, rows.start, rows.stop, rows.step)
        return build.call(aten.unsqueeze.default, node, 0)

    operands = {}
    for name, (linear, rows) in shared.parts.items():
        operands[name] = stacked(build.transposed(linear.weight, linear.transposed), rows)
        if linear.bias:
            operands[f"{name}_bias"] = stacked(
                build.call(aten.reshape.default, linear.bias, [-1]), rows
            )
    if shared.scalars:
        operands["scalars"] = build.gather_scalars(shared.scalars)
    return {f"shared_{name}": node for name, node in operands.items()}


def fuse_epilogue(
    layer: Node, spec: MoeSpec, plan_for: Callable[[MoeSpec], Plan], notes: list[str]
) -> Node:
    """Gives the layer's node, which is a new one if anything was moved into it."""
    epilogue = None if spec.epilogue else _longest_epilogue(layer, spec.out_features)
    if epilogue is None:
        return layer
    build, x = Builder(epilogue.last), input_of(layer)
    names: dict[Term, str] = {Source(layer, Rows(spec.out_features)): "routed"}
    operands, _, extras = call_parts(layer.args)
    addends: list[Addend] = []
    shared = None
    for source in epilogue.sources:
        is_ours = _is_used_once(source.node)
        if is_ours and shared is None:
            try:
                shared = match_shared(source, x, spec)
            except (Refusal, RecursionError) as refusal:
                notes.append(f"the shared expert stays with Inductor: {refusal}")
            if shared:
                names[source] = "shared"
                extras |= _shared_operands(build, shared)
                continue
        gate = projection_of_tokens(source, x) if is_ours and source.rows.width == 1 else None
        if gate and not gate.bias and "token_gate" not in extras:
            names[source], extras["token_gate"] = "token_gate", build.rows(gate.weight, gate.depth)
        else:
            names[source] = name = f"input{len(addends)}"
            extras[name] = build.operand(source.node, source.rows.width)
            addends.append(Addend(source.rows.per_token, source.rows.width > 1))

    steps, (result,) = steps_of([epilogue.term], names)
    spec = replace(
        spec,
        out_dtype=value_of(epilogue.last).dtype,
        epilogue=Formula(steps, result, inputs=tuple(names.values())) if steps else None,
        shared=shared.spec if shared else None,
        addends=tuple(addends),
    )
    ordered = [extras[name] for name in spec.extra_operands]
    fused = out = build.call(MOE, *operands, plan_for(spec).to_json(), ordered)
    if shape_of(fused) != shape_of(epilogue.last):
        out = build.call(aten.reshape.default, fused, size_arguments(epilogue.last))
    epilogue.last.replace_all_uses_with(out)
    erase_unused(epilogue.last)
    return fused
