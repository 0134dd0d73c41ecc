"""The kernels of `ops.eagle_decode`."""

from moefuse.codegen.decoding.call import StepCall, lower
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.decoding.summaries import survey_kernel
from moefuse.codegen.decoding.trees import bound, path_lanes, tensors, trees
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call as print_call
from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.decoding.eagle_decode import SURVEYED, StaticGrowth
from moefuse.ir.decoding.eagle_dynamic import POOL, DynamicGrowth
from moefuse.ir.sizes import power_of_two

TOKENS_AT_ONCE = 2048
USUAL_NON_LEAVES = 4  # at a depth of a static tree, below its root
DRAFTS = ("draft_tokens", "new_draft_tokens", "new_draft_lens")


def _tile(rows: Rows, most: int) -> int:
    """The groups that a program reads at once, to find the `most` best tokens at most."""
    return min(TOKENS_AT_ONCE // rows.group, power_of_two(most), rows.lanes)


def _search_lanes(rows: Rows, tile: int) -> int:
    return max(rows.lanes, tile * rows.group) // 2


def _pool(call: StepCall, entry: Entry, prefix: str, width: int) -> str:
    fields = {name: call.tensor(entry, prefix + name) for name in POOL}
    return print_call("Pool", **fields, width=width)


@lower.register
def _static(step: StaticGrowth, call: StepCall) -> list[Kernel]:
    crowding = USUAL_NON_LEAVES if step.layer else 1
    rows = Rows(call, "logits", Distribution(greedy=True), crowding=crowding)
    plan = ("row_counts", "slot_rows")

    entry = Entry("eagle_slots", "Which row of logits fills each new slot of each tree.")
    arguments = dict(
        trees=trees(call, entry, "paths"),
        **tensors(call, entry, (*DRAFTS, "draft_lens", *plan)),
        layer=step.layer,
    )
    slots = bound(call, entry, "assign_slots", arguments, path_lanes(call, 1), "slot_rows")

    entry = Entry("eagle_fill", "The tokens of a node's children.")
    tile = _tile(rows, call.size["D"] - 1)
    arguments = dict(
        trees=trees(call, entry, "paths"),
        rows=rows.record(entry),
        **tensors(call, entry, ("d2t", "num_last_token_indices", *plan, "new_draft_tokens")),
        tile=tile,
    )
    lanes, grid = _search_lanes(rows, tile), rows.count(entry)
    fill = bound(call, entry, "fill_slots", arguments, lanes, "new_draft_tokens", grid)
    return [survey_kernel(rows), slots, fill]


def _offer(step: DynamicGrowth, call: StepCall, rows: Rows) -> Kernel:
    entry, tile = Entry("eagle_offer", "Each row's best tokens."), _tile(rows, step.top_k)
    arguments = dict(
        rows=rows.record(entry),
        pool=_pool(call, entry, "new_", step.entries),
        **tensors(call, entry, ("d2t", "scores", "expand_indices")),
        widths=(call.size.get("K", 0), call.size.get("K'", 0)),
        filled=step.filled,
        top_k=step.top_k,
        tile=tile,
    )
    lanes, grid = _search_lanes(rows, tile), f"tokens * {step.rows}"
    return bound(call, entry, "offer_tokens", arguments, lanes, "new_pool_tokens", grid)


def _grow(step: DynamicGrowth, call: StepCall) -> Kernel:
    entry = Entry("eagle_grow", "The best of each pool, as a tree.")
    growth = print_call(
        "Growth",
        layer=step.layer,
        top_k=step.top_k,
        filled=step.filled,
        first=step.first_candidate,
        kept=step.kept_nodes,
        added=step.new_nodes(call.size),
        is_last=step.is_last,
    )
    made = ("new_paths", "new_scores", "new_expand_indices", "node_parents")
    arguments = dict(
        trees=trees(call, entry, "paths"),
        given=_pool(call, entry, "", call.size.get("E", 0)),
        pool=_pool(call, entry, "new_", step.entries),
        growth=growth,
        **tensors(call, entry, (*DRAFTS, *made)),
    )
    lanes = max(path_lanes(call, step.layer + 2), step.entries // 2)
    return bound(call, entry, "grow_tree", arguments, lanes, "new_paths")


@lower.register
def _dynamic(step: DynamicGrowth, call: StepCall) -> list[Kernel]:
    rows = Rows(call, "logits", SURVEYED, crowding=step.rows)
    return [survey_kernel(rows), _offer(step, call, rows), _grow(step, call)]
