"""Find the expert GEMMs of a graph, and the region that each layer's GEMMs span."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from moefuse.passes.nodes import (
    CAST,
    Refusal,
    input_of,
    is_reshape,
    label,
    shape_of,
    swaps_last_two,
    value_of,
)
from moefuse.torch_internals import operator_name

GROUPED_FALLBACK = "transformers::grouped_mm_fallback"
GROUPED_GEMMS = ("aten::_grouped_mm", GROUPED_FALLBACK)
_MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", *GROUPED_GEMMS)
# These read a node's metadata and not its values.
METADATA_READERS = ("aten::sym_size", "aten::sym_numel", "aten::_assert_tensor_metadata")


class ExpertGemm(NamedTuple):
    """Each row of `rows` times one matrix of `stack`."""

    rows: Node
    stack: Node
    transposed: bool  # the stack is [experts, inputs, outputs]
    selector: Node  # each row's expert; where grouped, the row at which each expert ends
    grouped: bool

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs. Kernels are specialised on these, so they become guards."""
        experts, first, second = map(int, value_of(self.stack).shape)
        return (experts, second, first) if self.transposed else (experts, first, second)


def _beneath_views(matrices: Node, transposed: bool) -> tuple[Node, bool]:
    while True:
        if swaps_last_two(matrices):
            transposed = not transposed
        elif (
            not is_reshape(matrices) or shape_of(input_of(matrices))[-2:] != shape_of(matrices)[-2:]
        ):
            return matrices, transposed
        matrices = input_of(matrices)


def row_indices(node: Node) -> Node | None:
    """The index tensor of an `index` or `index_put` that addresses the first dimension alone."""
    indices: Any = node.args[1]
    by_position = len(indices) == 1 and value_of(indices[0]).dtype.itemsize >= 4  # not a mask
    return indices[0] if by_position else None


def expert_gemm(node: Node) -> ExpertGemm | None:
    name = operator_name(node)
    if name in GROUPED_GEMMS:
        rows, stack, ends = (*node.args, node.kwargs.get("offs"))[:3]
        assert isinstance(rows, Node) and isinstance(stack, Node)
        if isinstance(ends, Node) and (value_of(rows).dim(), value_of(stack).dim()) == (2, 3):
            swapped = swaps_last_two(stack)
            return ExpertGemm(rows, input_of(stack) if swapped else stack, not swapped, ends, True)
    if name == "aten::bmm":
        for side in (0, 1):
            chosen, transposed = _beneath_views(input_of(node, side), transposed=side == 1)
            if operator_name(chosen) == CAST:
                chosen, transposed = _beneath_views(input_of(chosen), transposed)
            if operator_name(chosen) == "aten::index" and (ids := row_indices(chosen)):
                if value_of(stack := input_of(chosen)).dim() == 3:
                    return ExpertGemm(input_of(node, 1 - side), stack, transposed, ids, False)
    return None


def _reach(
    starts: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    stop: Callable[[Node], bool],
) -> set[Node]:
    """The nodes that paths from `starts` lead to. A path ends at a node that meets `stop`."""
    reached: set[Node] = set()
    pending = list(starts)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in reached:
                reached.add(node)
                if not stop(node):
                    pending.append(node)
    return reached


def _consumers(node: Node) -> list[Node]:
    return [
        user
        for user in node.users
        if operator_name(user) not in METADATA_READERS
        and (user.users or user.target is not operator.getitem)
    ]


def summed_dim(node: Node) -> int | None:
    """The dimension that the node sums over, if that is a single one ahead of the last."""
    dims: Any = node.args[1] if operator_name(node) == "aten::sum" and len(node.args) > 1 else None
    if dims is None or len(dims) != 1:
        return None
    rank = value_of(input_of(node)).dim()
    return dims[0] % rank if rank > 1 and dims[0] % rank < rank - 1 else None


def _downstream(*gemms: Node) -> set[Node]:
    def stop(node: Node) -> bool:
        return operator_name(node) in _MATRIX_PRODUCTS or summed_dim(node) is not None

    return _reach(gemms, _consumers, stop)


def layers_of(graph: Graph) -> Iterator[list[Node]]:
    """The graph's expert GEMMs, a layer at a time. Each layer's down projection comes last."""
    pending = [node for node in graph.nodes if expert_gemm(node)]
    feeds = {node: _downstream(node) for node in pending}
    while pending:
        down = next((node for node in pending if node in feeds[pending[0]]), pending[0])
        layer = [*(node for node in pending if down in feeds[node]), down]
        pending = [node for node in pending if node not in layer]
        yield layer


class Region(NamedTuple):
    ups: list[ExpertGemm]
    down: ExpertGemm
    total: Node  # the sum over each token's slots
    inside: set[Node]  # the GEMMs, and all that lies between them and the sum


def region_of(gemms: list[Node]) -> Region:
    *ups, down = filter(None, map(expert_gemm, gemms))
    if not ups:
        raise Refusal(
            "this expert GEMM feeds no second one: a layer has an up and a down projection"
        )
    sums = [node for node in _downstream(gemms[-1]) if summed_dim(node) is not None]
    if not sums:
        raise Refusal(
            "the experts' outputs reach no sum over a token's slots: "
            "end the layer with `.view(tokens, top_k, -1).sum(1)`"
        )
    total, after = min(sums), _downstream(*gemms) | set(gemms)
    inside = _reach([total], lambda node: after.intersection(node.all_input_nodes), lambda _: False)
    for node in sorted(inside):
        for user in _consumers(node):
            if user not in inside and user is not total:
                raise Refusal(
                    f"an intermediate result is also used by {label(user)}, outside the layer: "
                    "a fused layer keeps only its output",
                    node,
                )
    return Region(ups, down, total, inside)
