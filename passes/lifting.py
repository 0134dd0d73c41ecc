"""A Python function of gate and up, as a formula."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from moefuse.ir.formula import Formula
from moefuse.passes.arithmetic import constant_in, elementwise, formula_of, inputs_of, number
from moefuse.passes.nodes import Refusal, count, is_reshape, shape_of
from moefuse.passes.terms import Symbol, Term
from moefuse.torch_internals import operator_name, trace_to_aten

_SHAPE = (2, 3)


def lift(function: Callable[..., Tensor], names: tuple[str, ...], scalars: int) -> Formula:
    """`function` takes the projections `names`, then `scalars` 0-d tensors."""
    graph = trace_to_aten(function, [_SHAPE] * len(names) + [()] * scalars)
    inputs: dict[Term, str] = {Symbol(name): name for name in names}
    numbers = [Symbol(f"scalar{index}") for index in range(scalars)]
    terms = dict(zip(graph.find_nodes(op="placeholder"), [*inputs, *numbers], strict=True))

    def read(node: Any) -> Term:
        if not isinstance(node, Node):
            return number(node)
        if node not in terms:
            if operator_name(node) == "aten::copy":  # what an in-place operator leaves behind
                terms[node] = read(node.args[1])
            elif is_reshape(node) and (shape_of(node) == _SHAPE or count(shape_of(node)) == 1):
                terms[node] = read(node.args[0])
            else:
                terms[node] = constant_in(node) or elementwise(node, read)
        return terms[node]

    try:
        result = read(graph.output_node().args[0])
    except Refusal as refusal:
        raise ValueError(f"activation must be elementwise arithmetic, but {refusal}") from None
    if not inputs.keys() & set(inputs_of(result, lambda _: False)):
        raise ValueError("activation must depend on its arguments, got one that does not")
    return formula_of(result, inputs, numbers)
