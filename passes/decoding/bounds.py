"""What the graph proves of the range of weights, random numbers and settings."""

from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.decoding.step import FLOATS
from moefuse.passes.decoding.idioms import Ordering, beneath_views, name_of, ordering, scalar
from moefuse.passes.nodes import CAST, input_of, is_tensor

# By how many of their first arguments must have no negative number, for the result to have none.
_KEEPS_SIGN = {
    **dict.fromkeys(("aten::exp", "aten::relu", "aten::abs", "aten::sigmoid"), 0),
    **dict.fromkeys((CAST, "aten::slice", "aten::select", "aten::permute", "aten::expand"), 1),
    **dict.fromkeys(("aten::index", "aten::gather", "aten::cat", "aten::sum"), 1),
    **dict.fromkeys(("aten::mul", "aten::div", "aten::add"), 2),
}


def is_input(node: Node) -> bool:
    """Nothing shows what it holds, so it is taken to be what it is used as."""
    while name_of(node := beneath_views(node, FLOATS)) in ("aten::slice", "aten::select"):
        node = input_of(node)
    return node.op in ("placeholder", "get_attr")


def could_be_weights(argument: Any) -> bool:
    """Whether it has no negative number, unless an input of the graph has."""
    if isinstance(argument, list | tuple):
        return all(map(could_be_weights, argument))
    if isinstance(value := scalar(argument), int | float):
        return value >= 0
    if not is_tensor(argument):
        return False
    if is_input(node := beneath_views(argument)):
        return True
    match name_of(node):
        case "aten::clamp_min" | "aten::maximum":
            return any(map(could_be_weights, reversed(node.args)))
        case "aten::where":
            return could_be_weights(node.args[1:])
        case name:
            is_known = name in _KEEPS_SIGN and "alpha" not in node.kwargs
            return is_known and could_be_weights(node.args[: _KEEPS_SIGN[name]])


def is_uniform(node: Node) -> bool:
    """Whether the graph draws it from [0, 1)."""
    return name_of(beneath_views(node, FLOATS)) in ("aten::rand", "aten::rand_like")


def is_exponential(node: Node) -> bool:
    """Whether the graph draws it so. Inductor spells that as a negated logarithm."""
    node = beneath_views(node, FLOATS)
    match name_of(node):
        case "aten::exponential":
            return True
        case "aten::neg":
            return _is_negative(node.args[0])
        case "aten::mul":
            return all(map(_is_negative, node.args))
        case "aten::copy":
            return is_exponential(input_of(node, 1))
    return False


def _is_negative(argument: object) -> bool:
    if isinstance(value := scalar(argument), int | float):
        return value < 0
    if not isinstance(argument, Node):
        return False
    if name_of(argument) == "aten::where":
        return all(map(_is_negative, argument.args[1:]))
    if name_of(argument) == "aten::log1p" and name_of(inner := input_of(argument)) == "aten::neg":
        return is_uniform(input_of(inner))
    return name_of(argument) == "aten::log" and is_uniform(input_of(argument))


def is_positive(k: Any) -> bool:
    """Of an integer. For a symbolic one, this becomes a guard."""
    if not is_tensor(k):
        return guard_or_false((k.meta["val"] if isinstance(k, Node) else k) >= 1)
    match name_of(k):
        case "aten::clamp_min" | "aten::scalar_tensor" | "aten::full":
            return is_positive(k.args[-1])
        case "aten::clamp_max":
            return all(map(is_positive, k.args))
        case "aten::where":
            condition, *sides = k.args
            return all(
                is_positive(side) or _exceeds_zero(side, ordering(condition, truth))
                for side, truth in zip(sides, (True, False), strict=True)
            )
    return False


def _exceeds_zero(k: Any, order: Ordering | None) -> bool:
    return order is not None and order.high is k and scalar(order.low) == (0 if order.strict else 1)
