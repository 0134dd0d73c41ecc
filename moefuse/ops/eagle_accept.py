"""`ops.eagle_accept`."""

from typing import Any, NamedTuple

from torch import Tensor

from moefuse.ir.decoding import TreeAcceptance
from moefuse.ir.options import Options
from moefuse.ops import eagle_checks
from moefuse.ops.steps import run


class Accepted(NamedTuple):
    """All are int32."""

    accepted_tokens: Tensor  # [B, P]: the target's tokens along the path, then -1
    accepted_lens: Tensor  # [B]: 1 to P
    accepted_path_ids: Tensor  # [B]: the row of `paths`
    next_draft_paths: Tensor  # a copy of `paths`; all -1 for a dynamic tree


def _step(greedy: bool, dynamic: bool, options: Options) -> TreeAcceptance:
    return TreeAcceptance(greedy=greedy, dynamic=dynamic, options=options)


def eagle_accept(
    *,
    logits: Tensor,
    draft_tokens: Tensor,
    draft_lens: Tensor,
    paths: Tensor,
    greedy_sampling: bool = True,
    temperature: Tensor | None = None,
    posterior_alpha: Tensor | None = None,
    posterior_threshold: Tensor | None = None,
    rand_data: Tensor | None = None,
    use_dynamic_tree: bool = False,
    check: bool = False,
    **options: Any,
) -> Accepted:
    """The longest path of each tree on which every draft is the token that the target chose.

    Args:
        logits: [rows, V]: `draft_lens[b] + 1` rows for each request, in the order of its nodes.
        draft_tokens: [B, D - 1]. Node j has the token at j - 1.
        draft_lens: [B]. It is 0 for a request that only read its prompt.
        paths: [B, D, P]: a root-to-leaf list of node ids in each row, padded with -1.
        greedy_sampling: the target takes its best token, and the next four are not read.
        temperature: [B], as are the next two. Below 1e-6 a request is greedy.
        posterior_alpha: a token is discarded if its probability is below both
            `posterior_alpha * exp(-entropy)` and `posterior_threshold`.
        rand_data: [B, D], from 0 to 1. It picks among the other tokens, the likeliest first.
        check: raise an error for malformed trees or lengths. This waits for the GPU.
        options: those of the backend.
    """
    given = dict(
        logits=logits,
        draft_tokens=draft_tokens,
        draft_lens=draft_lens,
        paths=paths,
        temperature=temperature,
        posterior_alpha=posterior_alpha,
        posterior_threshold=posterior_threshold,
        rand_data=rand_data,
    )
    made = run(_step, (bool(greedy_sampling), bool(use_dynamic_tree)), given, options)
    if check:
        eagle_checks.check_drafts(given)
    return Accepted(*made.values())
