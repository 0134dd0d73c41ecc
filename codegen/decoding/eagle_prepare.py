"""The kernels of `ops.eagle_prepare`."""

from moefuse.codegen.decoding.call import StepCall, lower
from moefuse.codegen.decoding.trees import bound, path_lanes, result_names, tensors, trees
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call as print_call
from moefuse.ir.decoding.eagle_prepare import FirstDraftInputs, LaterDraftInputs

SIZES = ("selection_sizes", "frontier_sizes")
PROMPT_LANES = 512


def _results(call: StepCall, entry: Entry) -> str:
    return print_call("DraftInputs", **tensors(call, entry, result_names(call)))


@lower.register
def _first_layer(step: FirstDraftInputs, call: StepCall) -> list[Kernel]:
    entry = Entry("eagle_prepare_first", "The draft model's inputs at layer 0.")
    apart = ("prev_draft_paths", "input_gen_tokens", "input_spec_decoding_generation_lengths")
    length, generated, requests = (call.number(entry, name) for name in ("N", "Ng", "G"))
    arguments = dict(
        out=_results(call, entry),
        trees=trees(call, entry, "prev_draft_paths"),
        **tensors(call, entry, (name for name in step.inputs if name not in apart)),
        input_length=length,
        capacity=f"tl.maximum({length} - {generated} + {requests} * {step.num_layers + 1}, 1)",
        non_leaves=step.non_leaves,
    )
    return [bound(call, entry, "prepare_first_layer", arguments, PROMPT_LANES, "output_ids")]


@lower.register
def _later_layer(step: LaterDraftInputs, call: StepCall) -> list[Kernel]:
    lanes = path_lanes(call, step.layer)
    constants = dict(layer=step.layer, non_leaves=step.non_leaves)

    entry = Entry("eagle_count", "How many nodes of each tree the draft model reads.")
    arguments = dict(
        trees=trees(call, entry, "next_draft_paths"), **tensors(call, entry, SIZES), **constants
    )
    count = bound(call, entry, "count_selections", arguments, lanes, SIZES[0])

    entry = Entry("eagle_prepare_later", f"The draft model's inputs at layer {step.layer}.")
    arguments = dict(
        out=_results(call, entry),
        trees=trees(call, entry, "next_draft_paths"),
        **tensors(call, entry, (name for name in step.inputs if name != "next_draft_paths")),
        **tensors(call, entry, SIZES),
        entries=call.number(entry, "S"),
        **constants,
        dynamic=step.dynamic,
    )
    prepare = bound(call, entry, "prepare_later_layer", arguments, lanes, "output_ids")
    return [prepare] if call.batch == 1 else [count, prepare]
