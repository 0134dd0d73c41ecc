"""The kernels of each schedule, in launch order."""

import math
from collections.abc import Callable, Iterator

from moefuse.codegen.branches import lanes_on, shrink, slot_adapt, slot_expansion
from moefuse.codegen.cuda.gemm import gemm_kernel
from moefuse.codegen.cuda.sort import sort_kernels
from moefuse.codegen.inputs import activation_sink, input_kernels, multiplied, slots_per_row
from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Body, Layer, Side
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call
from moefuse.codegen.tiled import tiled_down, tiled_up
from moefuse.ir.sizes import power_of_two
from moefuse.ir.strategy import Schedule, Sharing, Target
from moefuse.ir.tactic import SORT_PROGRAMS, sort_bins

SORT_BLOCK = 64
UP = "The up projection and activation."
DOWN = "The down projection."


def generate(layer: Layer) -> list[Kernel]:
    """Kernels for the side stream come first. They must be done before the last kernel starts."""
    schedule, sharing = layer.regime.schedule, layer.regime.sharing
    up, down = (_slot_up, _slot_down) if schedule is Schedule.SLOT else (tiled_up, tiled_down)

    def kernel(name: str, summary: str, body: Callable[..., Body], *parts: Layer) -> Kernel:
        entry = Entry(name, summary)
        return layer.finish(entry, *(body(part, entry) for part in parts))

    kernels = []
    if sharing is Sharing.OVERLAP:
        kernels += [
            kernel("moe_shared_in", f"{UP[:-1]} of the shared expert.", up, layer.shared),
            kernel("moe_shared_out", f"{DOWN[:-1]} of the shared expert.", down, layer.shared),
        ]
        kernels = [each._replace(on_side_stream=True) for each in kernels]
    # A shared expert's programs are the longest, so they start first.
    parts = (layer.shared, layer) if sharing is Sharing.FOLD else (layer,)
    if schedule is Schedule.SLOT:
        kernels += input_kernels(layer, layer.up)
        entry = Entry("moe_slot_up", "The up projection." if layer.spec.branches else UP)
        shrinks = [shrink(layer, entry, layer.up)] if lanes_on(layer, layer.up) else []
        kernels.append(layer.finish(entry, *shrinks, *(up(part, entry) for part in parts)))
        if layer.spec.branches:
            summary = "The activation, with the LoRA products on either side of it."
            kernels.append(kernel("moe_slot_lora", summary, slot_adapt, layer))
        kernels += input_kernels(layer, layer.down)
        summary = "The down projection, summed over each token's slots."
        return [*kernels, kernel("moe_slot_down", summary, down, layer)]

    def projection(side: Side, summary: str, body: Callable[..., Body]) -> Iterator[Kernel]:
        yield from input_kernels(layer, side)
        if lanes_on(layer, side):
            entry = Entry(f"moe_{side.stage}_shrink", "The sorted rows times LoRA's first factors.")
            yield layer.finish(entry, shrink(layer, entry, side))
        name = f"moe_{schedule}_{side.stage}"
        yield gemm_kernel(layer, side, summary) if in_cuda else kernel(name, summary, body, *parts)

    in_cuda = layer.tactic.target is Target.CUDA
    kernels += sort_kernels(layer) if in_cuda else _sort(layer)
    kernels += [*projection(layer.up, UP, up), *projection(layer.down, DOWN, down)]
    if layer.holds("parts") or layer.holds("sums"):
        kernels.append(kernel("moe_combine", "Each token's result.", _combine, layer))
    return kernels


def _sums_kept(layer: Layer, side: Side) -> int:
    """For each row. A load along a row brings too many codes to keep a sum for each."""
    along_rows = not layer.layouts[layer.name(side.stage)].transposed
    return 1 if layer.spec.format_of(side.stage) and along_rows else side.tile.depth


def _slot_up(layer: Layer, entry: Entry) -> Body:
    side = layer.up
    mid, result = (None, "products") if layer.spec.branches else activation_sink(layer, entry)
    arguments = dict(
        x=layer.tensor(entry, multiplied(layer, side)),
        slots_per_row=slots_per_row(layer),
        routing=layer.routing(entry),
        projection=layer.projection(entry, side),
        mid=mid,
        products=layer.tensor(entry, "products"),
        block=side.block,
        kept=_sums_kept(layer, side),
        unroll=side.tile.stages,
    )
    grid = f"{layer.slots} * {side.column_blocks}"
    return Body("slot_up", arguments, grid, layer.name(result), side.tile.warps, shares_launch=True)


def _slot_down(layer: Layer, entry: Entry) -> Body:
    def slots(part: Layer) -> str:
        return call(
            "Slots",
            mid=part.tensor(entry, multiplied(part, part.down)),
            routing=part.routing(entry),
            weights=part.output_weights(entry),
            projection=part.projection(entry, part.down),
            lora=slot_expansion(part, entry, part.down),
            block=part.down.block,
            lanes=power_of_two(part.spec.top_k),
            kept=_sums_kept(part, part.down),
            unroll=part.down.tile.stages,
        )

    folds = layer.regime.sharing is Sharing.FOLD
    arguments = dict(
        routed=slots(layer),
        shared=slots(layer.shared) if folds else None,
        folds_shared=folds,
        epilogue=layer.epilogue(entry),
    )
    grid = f"tokens * {layer.down.column_blocks}"
    return Body("slot_down", arguments, grid, layer.name("out"), layer.down.tile.warps)


def _sort(layer: Layer) -> list[Kernel]:
    bins, precount = sort_bins(layer.spec.experts), layer.tactic.precount
    table_block = max(1, min(32, 4096 // bins))
    shape = call("SortShape", bins=bins, block=SORT_BLOCK, count_block=512, table_block=table_block)
    programs = str(SORT_PROGRAMS)
    if not precount:
        by_slots = f"({layer.slots} - 1) // {SORT_BLOCK}"
        by_tiles = f"({layer.tile_capacity} - 1) // {table_block}"
        programs = f"min({SORT_PROGRAMS}, 1 + max({by_slots}, {by_tiles}))"
    examples = {"counts": f"example_counts(ids, {SORT_PROGRAMS}, {SORT_BLOCK}, {bins})"}

    def kernel(entry: Entry, function: str, result: str, **arguments: object) -> Kernel:
        common = dict(
            routing=layer.routing(entry),
            slots=entry.integer("slots", layer.slots),
            counts=layer.tensor(entry, "counts") if precount else None,
        )
        body = Body(function, {**common, **arguments, "shape": shape}, programs, result)
        inputs = examples | {result: f"torch.zeros_like({examples.get(result, 'ids.int()')})"}
        return layer.finish(entry, body, examples=inputs)

    count = Entry("moe_count", "How many slots each part of the batch sends to each expert.")
    sort = Entry("moe_sort", "The slots sorted by expert, and the table of expert tiles.")
    tables = {name: layer.tensor(sort, name) for name in ("order", "places", "tiles")}
    capacity = sort.integer("capacity", layer.tile_capacity)
    return [
        *([kernel(count, "count_slots", "counts")] if precount else []),
        kernel(sort, "sort_slots", "order", **tables, capacity=capacity, rows=layer.tactic.rows),
    ]


def _combine(layer: Layer, entry: Entry) -> Body:
    columns, gathers = layer.spec.out_features, layer.holds("parts")
    block = min(1024, power_of_two(columns))
    arguments = dict(
        parts=layer.tensor(entry, "parts" if gathers else "sums"),
        places=layer.tensor(entry, "places"),
        weights=layer.output_weights(entry) if gathers else None,
        epilogue=layer.epilogue(entry),
        top_k=layer.spec.top_k,
        block=block,
    )
    return Body("combine", arguments, f"tokens * {math.ceil(columns / block)}", "out")
