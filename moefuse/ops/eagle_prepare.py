"""`ops.eagle_prepare`."""

from typing import Any, NamedTuple

from torch import Tensor

from moefuse.ir.decoding import FirstDraftInputs, LaterDraftInputs, Step
from moefuse.ir.decoding.trees import MAX_NODES
from moefuse.ir.options import Options
from moefuse.ops import eagle_checks
from moefuse.ops.steps import run


class DraftInputs(NamedTuple):
    """All are int32. Unused elements are 0, but 1 in `last_token_indices`."""

    sequence_lengths: Tensor
    context_lengths: Tensor
    spec_decoding_generation_lengths: Tensor
    spec_decoding_position_offsets: Tensor
    spec_decoding_packed_mask: Tensor
    output_ids: Tensor
    position_ids: Tensor
    hidden_states_indices: Tensor
    last_token_indices: Tensor
    num_last_token_indices: Tensor
    hidden_size_batch_level_starts: Tensor


def _step(layer: int, num_layers: int, non_leaves: int, dynamic: bool, options: Options) -> Step:
    if layer == 0:
        return FirstDraftInputs(num_layers=num_layers, non_leaves=non_leaves, options=options)
    return LaterDraftInputs(layer=layer, non_leaves=non_leaves, dynamic=dynamic, options=options)


def eagle_prepare(
    *,
    layer_idx: int,
    num_layers: int,
    max_non_leaves_per_layer: int,
    sequence_lengths: Tensor,
    context_lengths: Tensor,
    input_ids: Tensor | None = None,
    chunked_context_next_tokens: Tensor | None = None,
    accepted_tokens: Tensor | None = None,
    accepted_lens: Tensor | None = None,
    accepted_path_ids: Tensor | None = None,
    next_draft_tokens: Tensor | None = None,
    next_draft_lens: Tensor | None = None,
    next_draft_paths: Tensor | None = None,
    prev_draft_lens: Tensor | None = None,
    prev_draft_paths: Tensor | None = None,
    hidden_size_batch_level_starts: Tensor | None = None,
    input_gen_tokens: Tensor | None = None,
    input_spec_decoding_generation_lengths: Tensor | None = None,
    use_dynamic_tree: bool = False,
    check: bool = False,
    **options: Any,
) -> DraftInputs:
    """The inputs of a draft model at one layer of its tree. docs/eagle.md describes each tensor.

    Layers after 0 read only the two lengths, `next_draft_tokens`, `next_draft_paths` and
    `hidden_size_batch_level_starts`. Layer 0 reads neither those three nor `next_draft_lens`.

    Args:
        max_non_leaves_per_layer: the most nodes with children at one depth of a tree.
        use_dynamic_tree: the trees come from `eagle_decode` with that flag. Then all the nodes
            of a depth have hidden states, and not only those that have children now.
        check: raise an error for malformed trees or lengths. This waits for the GPU.
        options: those of the backend.
    """
    given = dict(
        sequence_lengths=sequence_lengths,
        context_lengths=context_lengths,
        input_ids=input_ids,
        chunked_context_next_tokens=chunked_context_next_tokens,
        accepted_tokens=accepted_tokens,
        accepted_lens=accepted_lens,
        accepted_path_ids=accepted_path_ids,
        next_draft_tokens=next_draft_tokens,
        next_draft_paths=next_draft_paths,
        prev_draft_lens=prev_draft_lens,
        prev_draft_paths=prev_draft_paths,
        hidden_size_batch_level_starts=hidden_size_batch_level_starts,
        input_gen_tokens=input_gen_tokens,
        input_spec_decoding_generation_lengths=input_spec_decoding_generation_lengths,
    )
    layer, layers = eagle_checks.layer_of(layer_idx, num_layers)
    most = eagle_checks.count("max_non_leaves_per_layer", max_non_leaves_per_layer, 1, MAX_NODES)
    made = run(_step, (layer, layers, most, bool(use_dynamic_tree)), given, options)
    if check and layer:
        eagle_checks.check_growing_trees(given, most)
    elif check:
        eagle_checks.check_verified_step(given, len(made["output_ids"]))
    return DraftInputs(*made.values())
