"""`ops.eagle_decode`."""

from typing import Any, NamedTuple

from torch import Tensor

from moefuse.ir.decoding import DynamicGrowth, StaticGrowth
from moefuse.ir.decoding.eagle_dynamic import MAX_TOP_K
from moefuse.ir.options import Options
from moefuse.ops import eagle_checks
from moefuse.ops.steps import run


class Drafts(NamedTuple):
    """The arguments of the next layer. Only a dynamic tree has the last five."""

    draft_tokens: Tensor  # [B, D - 1], padded with -1
    draft_lens: Tensor  # [B]
    paths: Tensor  # [B, D, P]; for a static tree, the tensor that was given
    scores: Tensor | None = None  # [B, K], of the new nodes; None at the last layer
    expand_indices: Tensor | None = None  # [B, K], their pool ids; None at the last layer
    pool_scores: Tensor | None = None  # [B, K + layer_idx * K * K], as are the next two
    pool_tokens: Tensor | None = None
    pool_parents: Tensor | None = None


def _static(layer: int, maps: bool, options: Options) -> StaticGrowth:
    return StaticGrowth(layer=layer, maps_tokens=maps, options=options)


def _dynamic(layer: int, layers: int, top_k: int, maps: bool, options: Options) -> DynamicGrowth:
    return DynamicGrowth(
        layer=layer, num_layers=layers, top_k=top_k, maps_tokens=maps, options=options
    )


def eagle_decode(
    *,
    layer_idx: int,
    num_layers: int,
    logits: Tensor,
    paths: Tensor,
    num_last_token_indices: Tensor | None = None,
    draft_tokens: Tensor | None = None,
    draft_lens: Tensor | None = None,
    use_dynamic_tree: bool = False,
    dynamic_top_k: int | None = None,
    scores: Tensor | None = None,
    expand_indices: Tensor | None = None,
    pool_scores: Tensor | None = None,
    pool_tokens: Tensor | None = None,
    pool_parents: Tensor | None = None,
    d2t: Tensor | None = None,
    check: bool = False,
    **options: Any,
) -> Drafts:
    """Give each tree its tokens at depth `layer_idx + 1`. docs/eagle.md describes each tensor.

    Layer 0 starts afresh. A later layer takes the fields of the result before it, by their names.

    Args:
        logits: [rows, V]: one row for each non-leaf at depth `layer_idx`, by request and node.
        paths: [B, D, P]. A dynamic tree takes only its shape at layer 0.
        num_last_token_indices: [1]. A static tree ignores the rows from this one on.
        use_dynamic_tree: grow the `dynamic_top_k` likeliest nodes of each depth, and at the last
            layer keep the D - 1 likeliest of all. Else a node with c children takes its c best.
        d2t: [V]. Token x of the draft model is token `x + d2t[x]` of the target.
        check: raise an error for malformed trees or lengths. This waits for the GPU.
        options: those of the backend.
    """
    given = dict(
        logits=logits,
        paths=paths,
        num_last_token_indices=num_last_token_indices,
        draft_tokens=draft_tokens,
        draft_lens=draft_lens,
        scores=scores,
        expand_indices=expand_indices,
        pool_scores=pool_scores,
        pool_tokens=pool_tokens,
        pool_parents=pool_parents,
        d2t=d2t,
    )
    layer, layers = eagle_checks.layer_of(layer_idx, num_layers)
    if not use_dynamic_tree:
        made = run(_static, (layer, d2t is not None), given, options)
        if check:
            eagle_checks.check_static_growth(given, layer)
        return Drafts(made["new_draft_tokens"], made["new_draft_lens"], paths)
    top_k = eagle_checks.count("dynamic_top_k", dynamic_top_k, 1, MAX_TOP_K)
    made = run(_dynamic, (layer, layers, top_k, d2t is not None), given, options)
    if check:
        eagle_checks.check_dynamic_growth(given, layer, layers, top_k)
    return Drafts(**{name.removeprefix("new_"): tensor for name, tensor in made.items()})
