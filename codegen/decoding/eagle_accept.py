"""The kernels of `ops.eagle_accept`."""

from moefuse.codegen.decoding.call import StepCall, lower
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.decoding.summaries import settle_kernels, survey_kernel
from moefuse.codegen.decoding.trees import bound, path_lanes, result_names, tensors, trees
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call as print_call
from moefuse.ir.decoding.eagle_accept import LEAST_TEMPERATURE, TYPICAL, TreeAcceptance


def _settings(call: StepCall, entry: Entry, prefix: str) -> str:
    return print_call("Typical", **{name: call.tensor(entry, prefix + name) for name in TYPICAL})


def _spread(call: StepCall) -> Kernel:
    entry = Entry("eagle_spread", "The settings of typical acceptance, for each row of logits.")
    arguments = dict(
        trees=trees(call, entry, "paths"),
        given=_settings(call, entry, ""),
        by_row=_settings(call, entry, "row_"),
        draft_lens=call.tensor(entry, "draft_lens"),
        row_count=call.number(entry, "R"),
        least_temperature=LEAST_TEMPERATURE,
    )
    return bound(call, entry, "spread_settings", arguments, call.size["D"], "row_rand_data")


def _floor(call: StepCall, rows: Rows) -> Kernel:
    entry = Entry("eagle_floor", "The least logit that typical acceptance keeps in each row.")
    arguments = dict(
        rows=rows.record(entry),
        by_row=_settings(call, entry, "row_"),
        **tensors(call, entry, ("moments", "floors")),
    )
    return bound(call, entry, "find_floor", arguments, rows.lanes // 2, "floors", rows.count(entry))


def _walk(step: TreeAcceptance, call: StepCall, rows: Rows) -> Kernel:
    entry = Entry("eagle_walk", "The longest accepted path of each tree.")
    arguments = dict(
        trees=trees(call, entry, "paths"),
        rows=rows.record(entry),
        **tensors(call, entry, ("draft_tokens", "draft_lens", *result_names(call))),
        row_count=call.number(entry, "R"),
        dynamic=step.dynamic,
    )
    lanes = path_lanes(call, call.size["P"])
    return bound(call, entry, "accept_path", arguments, lanes, "accepted_tokens")


@lower.register
def _(step: TreeAcceptance, call: StepCall) -> list[Kernel]:
    if step.greedy:
        rows = Rows(call, "logits", step.distribution, crowding=call.size["D"])
        return [survey_kernel(rows), *settle_kernels(rows), _walk(step, call, rows)]
    names = dict(temperature="row_temperature", top_p="row_rand_data")
    rows = Rows(call, "logits", step.distribution, names, "floors", "moments", call.size["D"])
    summaries = [survey_kernel(rows), _floor(call, rows), *settle_kernels(rows)]
    return [_spread(call), *summaries, _walk(step, call, rows)]
