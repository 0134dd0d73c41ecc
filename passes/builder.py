"""Adding nodes to an ATen graph, and erasing those that they replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from moefuse.passes.nodes import Refusal, reach, shape_of, value_of
from moefuse.torch_internals import fake_mode_of, operator_name, size_expression

aten = torch.ops.aten
PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack")


class Builder:
    """Adds nodes ahead of `anchor`, with the metadata that later passes expect."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor

    def call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(operator, args, kwargs)
        node.meta = {key: self.anchor.meta[key] for key in PROVENANCE if key in self.anchor.meta}
        with fake_mode_of(value_of(self.anchor)), torch.no_grad():
            node.meta["val"] = operator(*map_arg(args, value_of), **kwargs)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = value_of(node).dtype == dtype
        return (
            node if same else self.call(torch.ops.prims.convert_element_type.default, node, dtype)
        )

    def rows(self, node: Node, width: int) -> Node:
        """The node as a matrix of this width."""
        is_so = shape_of(node)[1:] == (width,)
        return node if is_so else self.call(aten.reshape.default, node, [-1, width])

    def transposed(self, matrix: Node, needed: bool) -> Node:
        return self.call(aten.permute.default, matrix, [1, 0]) if needed else matrix

    def operand(self, node: Node, width: int) -> Node:
        """The node as rows on the anchor's device."""
        value = value_of(node)
        if value.device != value_of(self.anchor).device or value.dtype is torch.float64:
            node = self.gather_scalars([node])
        return self.rows(node, width)

    def gather_scalars(self, scalars: list[Node]) -> Node:
        # Python floats arrive as 0-d CPU tensors. A product moves those with no copy to wait for.
        where = {"dtype": torch.float32, "device": value_of(self.anchor).device}
        one = self.call(aten.full.default, [1], 1.0, **where)
        numbers = [self.call(aten.reshape.default, n, []) if shape_of(n) else n for n in scalars]
        return self.call(aten.cat.default, [self.call(aten.mul.Tensor, one, n) for n in numbers])


def size_arguments(node: Node, inferred: int = 1) -> list[int | Node]:
    """The node's shape, as an argument ahead of it. So many sizes may be -1, as in a reshape."""
    known: dict[Any, int | Node] = {size: int(size) for size in shape_of(node) if size.is_number}
    if sum(size not in known for size in shape_of(node)) > inferred:
        for other in node.graph.nodes:
            if other < node and isinstance(size := other.meta.get("val"), torch.SymInt):
                known.setdefault(size_expression(size), other)
    sizes = [known.get(size, -1) for size in shape_of(node)]
    if sizes.count(-1) > inferred:
        raise Refusal("the graph holds no sizes for the layer's output: flatten the tokens", node)
    return sizes


def hoist(node: Node, user: Node) -> None:
    """Move the node ahead of `user`, with whatever it needs."""
    needed = {node, *reach([node], lambda each: each.all_input_nodes, lambda each: each < user)}
    for each in sorted(each for each in needed if each > user):
        user.prepend(each)


def live_users(node: Node) -> list[Node]:
    """A user with several results, such as a split, counts as those of them that are used."""
    users = (user for user in node.users if not _is_leftover(user))
    return [each for user in users for each in (live_users(user) if _has_results(user) else [user])]


def _has_results(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), tuple | list)


def erase_unused(*nodes: Node) -> None:
    """Erase the nodes, and all that only they needed."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        checks = [user for user in node.users if _is_leftover(user)]
        if node.op == "call_function" and len(checks) == len(node.users) and not node.is_impure():
            pending.update(node.all_input_nodes)
            for each in (*checks, node):
                node.graph.erase_node(each)


def erase_impure(node: Node) -> None:
    """Erase a random operator whose result nothing reads, and all that only it needed."""
    if all(map(_is_leftover, node.users)):
        needed = node.all_input_nodes
        for each in (*node.users, node):
            node.graph.erase_node(each)
        erase_unused(*needed)


def _is_leftover(node: Node) -> bool:
    is_check = operator_name(node) == "aten::_assert_tensor_metadata"
    return is_check or not (node.users or node.is_impure())
