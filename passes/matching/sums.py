"""The ways in which a graph adds up a token's slots: reductions, products and scatters."""

from typing import Any, NamedTuple

from torch.fx import Node

from moefuse.passes.matching.gemms import PLAIN_PRODUCTS, factors_of, leading_indices
from moefuse.passes.nodes import argument_of, input_of, shape_of, value_of
from moefuse.torch_internals import operator_name


def reduced_dim(node: Node) -> int | None:
    """The dimension of a `sum`, `mean` or `any` over one, leaving aside those of size 1."""
    if operator_name(node) not in ("aten::sum", "aten::mean", "aten::any"):
        return None
    dims, shape = argument_of(node, 1, "dim"), shape_of(input_of(node))
    if dims in (None, []) or not shape:
        return None
    dims = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims)]
    longer = [dim for dim in dims if shape[dim] != 1] or dims[:1]
    return longer[0] if len(longer) == 1 else None


def addends_of(node: Node) -> Any:
    """How many values each element sums, as an int or a SymInt, for a reduction or a product."""
    if operator_name(node) in PLAIN_PRODUCTS:
        return value_of(factors_of(node)[0]).shape[-1]
    dim = reduced_dim(node)
    return None if dim is None else value_of(input_of(node)).shape[dim]


class RowWrite(NamedTuple):
    """`base[targets] = source` or `base[targets] += source`, for whole rows of `base`."""

    base: Node
    targets: Node  # one entry for each row of the source, or one for each of its elements
    source: Node
    accumulates: bool


def row_write(node: Node) -> RowWrite | None:
    name = operator_name(node).partition("::")[2]
    if name == "index_put" and len(indices := leading_indices(node)) == 1:
        values, accumulates = input_of(node, 2), argument_of(node, 3, "accumulate", False)
        is_whole = shape_of(values) in ((), shape_of(indices[0]) + shape_of(node)[1:])
        return RowWrite(input_of(node), indices[0], values, accumulates) if is_whole else None
    if name not in ("index_add", "scatter", "scatter_add", "scatter_reduce"):
        return None
    base, dim, index, source = node.args[:4]
    assert isinstance(base, Node) and isinstance(index, Node)
    if not isinstance(source, Node) or dim not in (0, -value_of(base).dim()):
        return None
    if name == "index_add":
        return RowWrite(base, index, source, True) if node.kwargs.get("alpha", 1) == 1 else None
    reduction = "sum" if name == "scatter_add" else argument_of(node, 4, "reduce")
    fills_rows = shape_of(index) == shape_of(source) and shape_of(index)[1:] == shape_of(base)[1:]
    if fills_rows and reduction in (None, "sum", "add") and node.kwargs.get("include_self", True):
        return RowWrite(base, index, source, reduction is not None)
    return None


def accumulation(node: Node) -> RowWrite | None:
    write = row_write(node)
    return write if write and write.accumulates else None


def is_sum(node: Node) -> bool:
    return addends_of(node) is not None or accumulation(node) is not None
