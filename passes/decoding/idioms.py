"""What single operators and short runs of them mean. Each answer is None if the node is not one."""

import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

from moefuse.ir.decoding.step import FLOATS, INTEGERS
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    argument_of,
    count,
    input_of,
    is_reshape,
    is_tensor,
    shape_of,
    value_of,
)
from moefuse.torch_internals import literal_in, operator_name, size_expression

NEGATIONS = ("aten::bitwise_not", "aten::logical_not")
_FILL_POSITIONS = {
    **dict.fromkeys(("aten::full", "aten::copy", "aten::fill"), 1),
    **dict.fromkeys(("aten::scalar_tensor", "aten::expand", CAST), 0),
}
_OPEN_END = 2**63 - 1


def name_of(argument: Any) -> str:
    return operator_name(argument) if isinstance(argument, Node) else ""


def is_view(node: Node) -> bool:
    """It has its input's elements, in their order."""
    if name_of(node) == "aten::select":
        return count(shape_of(node)) == count(shape_of(input_of(node)))
    return is_reshape(node)


def beneath_views(node: Any, casts_to: tuple[torch.dtype, ...] = ()) -> Any:
    """And beneath casts from one of those dtypes to another."""
    while is_tensor(node) and (is_view(node) or is_cast(node, casts_to)):
        node = input_of(node)
    return node


def is_cast(node: Node, dtypes: tuple[torch.dtype, ...]) -> bool:
    return name_of(node) == CAST and {value_of(node).dtype, dtype_of(node.args[0])} <= {*dtypes}


def dtype_of(argument: Any) -> torch.dtype | None:
    return value_of(argument).dtype if is_tensor(argument) else None


def unexpanded(argument: Any) -> Any:
    while name_of(argument) == "aten::expand":
        argument = argument.args[0]
    return argument


def scalar(argument: Any) -> Any:
    """The number that fills the argument. A size may be an expression."""
    if not isinstance(argument, Node):
        return argument
    if isinstance(value := argument.meta.get("val"), torch.SymInt | int):
        return size_expression(value)
    if (position := _FILL_POSITIONS.get(name_of(argument))) is not None:
        return scalar(argument.args[position])
    if not is_tensor(argument):
        return None
    if (literal := literal_in(argument)) is not None:
        return literal
    return scalar(argument.args[0]) if is_view(argument) else None


def fixed(size: Any, node: Node) -> int:
    """It becomes a guard."""
    size = size.meta["val"] if isinstance(size, Node) else size
    if isinstance(size, torch.SymInt) and has_free_unbacked_symbols(size):
        raise Refusal("a size other than the batch depends on data: make it a constant", node)
    return int(guard_scalar(size))


def is_last(node: Node, dims: Any) -> bool:
    """Whether `dims`, one or a list, is the node's last dimension."""
    dims = dims if isinstance(dims, list | tuple) else [dims]
    return (rank := value_of(node).dim()) > 0 and list(dims) in ([-1], [rank - 1])


def along_last(node: Any, name: str) -> Node | None:
    """The input of a reduction or a scan with that name, which runs along the last dimension."""
    if name_of(node) != name:
        return None
    rows = input_of(node)
    dims = argument_of(node, 1, "dim")
    covers_all = dims is None or dims == []
    is_one_row = len(shape := shape_of(rows)) > 0 and count(shape[:-1]) == 1
    return rows if (is_one_row if covers_all else is_last(rows, dims)) else None


def is_column(argument: Any, rows: Node) -> bool:
    """Whether it holds one number for each row."""
    wanted = shape_of(rows)[:-1]
    own = shape_of(argument) if is_tensor(argument) else (None,)
    return own[-1:] in ((), (1,)) and (own[:-1] == wanted or count(own) == count(wanted) == 1)


def _reduced(column: Any, name: str, rows: Node) -> bool:
    is_fit = dtype_of(column) in FLOATS and is_column(column, rows)
    return is_fit and along_last(beneath_views(column), name) is rows


def normalised(node: Node) -> Node | None:
    """The rows that the node divides by their sums."""
    is_so = is_quotient(node) and _reduced(node.args[1], "aten::sum", input_of(node))
    return input_of(node) if is_so else None


def softmax_of(node: Node) -> Node | None:
    if name_of(powers := normalised(node)) != "aten::exp" or powers is None:
        return None
    if not (sides := difference(powers.args[0])) or not is_tensor(logits := sides[0]):
        return None
    return logits if _reduced(sides[1], "aten::amax", logits) else None


def is_quotient(node: Any) -> bool:
    is_exact = name_of(node) == "aten::div" and node.kwargs.get("rounding_mode") is None
    return is_exact and is_tensor(node.args[0])


def difference(node: Any) -> tuple[Any, Any] | None:
    is_so = name_of(node) == "aten::sub" and argument_of(node, 2, "alpha", 1) == 1
    return node.args[:2] if is_so else None


class Ordering(NamedTuple):
    low: Any
    high: Any
    strict: bool


def ordering(node: Any, truth: bool = True) -> Ordering | None:
    """What holds where a comparison has this truth value, NaN apart."""
    if (name := name_of(node).removeprefix("aten::")) not in ("lt", "le", "gt", "ge"):
        return None
    low, high = node.args if name.startswith("l") == truth else reversed(node.args)
    return Ordering(low, high, name.endswith("t") == truth)


def counts_up(argument: Any, dim: int) -> bool:
    """Whether it is 0, 1, 2 and so on along that negative dimension, and has no other."""
    if not is_tensor(argument) or len(shape := shape_of(argument)) < -dim:
        return False
    iota = beneath_views(argument, INTEGERS)
    is_iota = name_of(iota) == "prims::iota" and iota.kwargs["start"] == 0
    return is_iota and iota.kwargs["step"] == 1 and count(shape) == shape[dim]


def ranking_of(node: Any, result: int) -> Node | None:
    """The sort or top-k along the last dimension whose values (0) or indices (1) the node is."""
    if not is_tensor(node) or node.target is not operator.getitem or node.args[1] != result:
        return None
    if name_of(ranking := input_of(node)) == "aten::sort":
        return ranking if is_last(node, argument_of(ranking, 1, "dim", -1)) else None
    if name_of(ranking) != "aten::topk" or not is_last(node, argument_of(ranking, 2, "dim", -1)):
        return None
    largest, is_sorted = (
        argument_of(ranking, 3, "largest", True),
        argument_of(ranking, 4, "sorted", True),
    )
    return ranking if largest and is_sorted else None


def is_descending(ranking: Node) -> bool:
    return name_of(ranking) == "aten::topk" or argument_of(ranking, 2, "descending", False)


def span(node: Node, dim: int) -> tuple[Any, Any] | None:
    """Where a slice or a select of that negative dimension, or its scatter, starts and stops."""
    name = name_of(node).removesuffix("_scatter")
    if name not in ("aten::slice", "aten::select"):
        return None
    shape = shape_of(input_of(node))
    given: list[Any] = [*node.args[1 if name == name_of(node) else 2 :]]
    own, start, stop, step = given + [0, None, None, 1][len(given) :]
    if node.kwargs or own % len(shape) != len(shape) + dim or step != 1:
        return None

    def place(bound: Any, default: Any) -> Any:
        if (index := sympy.sympify(scalar(bound))) is None or index == _OPEN_END:
            return default
        index = index + shape[dim] if index.is_negative else index
        is_known = index.is_number and shape[dim].is_number
        return min(max(index, sympy.S.Zero), shape[dim]) if is_known else index

    first = place(start, sympy.S.Zero)
    return first, first + 1 if name == "aten::select" else place(stop, shape[dim])
