"""Group the expert GEMMs of a graph into layers, and find where each layer may end."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.passes.arithmetic import is_elementwise
from moefuse.passes.matching.gemms import (
    Dispatch,
    ExpertGemm,
    dense_gemm,
    is_product,
    sparse_gemm,
)
from moefuse.passes.matching.masks import mask_of, masking_ids
from moefuse.passes.matching.packing import stored_tensors
from moefuse.passes.matching.plumbing import distinct_choices, selected_ids
from moefuse.passes.matching.positions import elements_of, ratio, sizes_of
from moefuse.passes.matching.sums import accumulation, addends_of, is_sum, reduced_dim, row_write
from moefuse.passes.matching.views import LOOKUPS, size_in, viewed
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    consumers_of,
    input_of,
    inputs,
    is_reshape,
    is_tensor,
    label,
    reach,
    value_of,
)
from moefuse.torch_internals import operator_name


class Ending(NamedTuple):
    result: Node
    sums: bool  # a layer with one expert for each token needs no sum


class Region(NamedTuple):
    ups: list[ExpertGemm]
    down: ExpertGemm
    ids: Node
    endings: list[Ending]  # the best first

    def inside(self, result: Node) -> set[Node]:
        """The GEMMs, the result, and all that lies between. Only the result may escape."""
        gemms = [gemm.node for gemm in (*self.ups, self.down)]
        after = reach(gemms, consumers_of, lambda node: node >= result).union(gemms)
        between = reach([result], lambda node: after.intersection(node.all_input_nodes))
        for node in sorted(between):
            for user in consumers_of(node):
                if user not in between and user is not result:
                    raise Refusal(
                        f"an intermediate result is also used by {label(user)}, outside the "
                        "layer: a fused layer keeps only its output",
                        node,
                    )
        return between | {result}


def _downstream(gemm: Node) -> set[Node]:
    """Up to the next product or sum. One along a row, as in a norm, does not hide what follows."""

    def stop(node: Node) -> bool:
        dim = reduced_dim(node)
        along_rows = dim is not None and dim == value_of(input_of(node)).dim() - 1
        return is_product(node) or (is_sum(node) and not along_rows)

    return reach([gemm], consumers_of, stop)


def layers_of(graph: Graph) -> Iterator[list[Node]]:
    """The graph's expert GEMMs, a layer at a time. Each layer's down projection comes last."""
    products = [node for node in graph.nodes if is_product(node)]
    layers = [*_sparse_layers(products), *filter(None, map(_dense_layer, products))]
    yield from sorted(layers, key=lambda layer: layer[-1])


def _sparse_layers(products: list[Node]) -> Iterator[list[Node]]:
    pending = [node for node in products if sparse_gemm(node)]
    feeds = {node: _downstream(node) for node in pending}
    while pending:
        down = next((node for node in pending if node in feeds[pending[0]]), pending[0])
        layer = [*(node for node in pending if down in feeds[node]), down]
        pending = [node for node in pending if node not in layer]
        yield layer


def _dense_layer(node: Node) -> list[Node] | None:
    """Batched products are common. Two count as experts if they are masked, then summed."""
    if not (down := dense_gemm(node)) or not (total := _total(down)):
        return None
    summed = down.experts_summed if total is node else size_in(addends_of(total))
    if summed is None or summed != down.sizes[0]:
        return None

    def is_smaller(other: Node) -> bool:  # than the activation, as the router's tensors are
        return is_tensor(other) and not ratio(elements_of(other), elements_of(down.rows))

    fed_by = {down.rows}
    if not is_product(down.rows):
        fed_by = reach(fed_by, inputs, lambda other: is_product(other) or is_smaller(other))
    ups = [other for other in sorted(fed_by) if not is_smaller(other) and dense_gemm(other, down)]
    return [*ups, node] if ups and mask_of([*ups, node], total, summed) else None


def _total(down: ExpertGemm) -> Node | None:
    """The first sum that the experts' outputs reach."""
    if down.experts_summed not in (1, None):
        return down.node
    return min(filter(is_sum, _downstream(down.node)), default=None)


def _specialise(gemm: ExpertGemm) -> None:
    """Kernels are specialised on the sizes of a stack and of its scales, so these become guards."""
    stored = [
        size for node in stored_tensors(gemm.stack, gemm.selector) for size in value_of(node).shape
    ]
    experts, matrix = value_of(gemm.table or gemm.stack).shape[0], value_of(gemm.stack).shape[-2:]
    for size in (*stored, experts, *matrix):
        guard_scalar(size)


def region_of(gemms: list[Node]) -> Region:
    down = sparse_gemm(gemms[-1]) or dense_gemm(gemms[-1])
    assert down
    ups = [gemm for node in gemms[:-1] if (gemm := sparse_gemm(node) or dense_gemm(node, down))]
    if not ups:
        raise Refusal(
            "this expert GEMM feeds no second one: a layer has an up and a down projection"
        )
    for gemm in (down, *ups):
        _specialise(gemm)
    experts, total = down.sizes[0], _total(down)
    if down.dispatch is Dispatch.DENSE:
        assert total
        return Region(ups, down, masking_ids(gemms, total, experts), [Ending(total, True)])
    ids = selected_ids(down, experts)
    endings = [Ending(total, True)] if total else []
    may_be_one_each = value_of(ids).dim() < 2 or sizes_of(ids)[-1] == 1
    if may_be_one_each or distinct_choices(ids, experts) == 1:
        tail = _tail(down.node)
        unsummed = [Ending(node, False) for node in reversed(tail)]
        # A sum that comes later may belong to whatever follows the layer.
        follows = total is down.node or total in tail[-1].users
        endings = endings + unsummed if follows else unsummed + endings
    if not endings:
        raise Refusal(
            "the experts' outputs reach no sum over a token's slots: "
            "end the layer with `.view(tokens, top_k, -1).sum(1)`"
        )
    return Region(ups, down, ids, endings)


def _tail(down: Node) -> list[Node]:
    """The down projection, then the steps after it that may add its bias, weigh it or unsort it."""
    tail = [down]
    while len(users := consumers_of(tail[-1])) == 1 and _may_finish(users[0], tail[-1]):
        tail += users
    return tail


def _may_finish(node: Node, rows: Node) -> bool:
    name = operator_name(node)
    if name == "aten::add":  # a residual or a shared expert is not looked up by id
        others = [other for other in node.all_input_nodes if other is not rows]
        return any(operator_name(_beneath_views(other)) in LOOKUPS for other in others)
    weighs = name in ("aten::mul", "aten::div", "aten::where", CAST) and is_elementwise(node)
    unsorts = name in LOOKUPS or (row_write(node) is not None and not accumulation(node))
    return weighs or unsorts or is_reshape(node)


def _beneath_views(node: Node) -> Node:
    while source := viewed(node):
        node = source
    return node
