"""`ops.rejection_sample` and `ops.rejection_sample_logits`: verifying chains of draft tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.ir.decoding import Verification
from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.decoding.draw import Draw
from moefuse.ir.decoding.verification import MAX_DRAFTS
from moefuse.ir.options import Options
from moefuse.ops.sampling import Setting, uniform
from moefuse.ops.settings import GREEDY, Choices, distribution_of, read_settings
from moefuse.ops.steps import as_tensor, run

DRAFT_LIMITS = (15, 63, MAX_DRAFTS)  # few, since each has kernels of its own


class RejectionSample(NamedTuple):
    output_token_ids: Tensor


class Verified(NamedTuple):
    output_token_ids: Tensor
    output_lens: Tensor


def _packed(most: int, has_draft: bool, has_noise: bool, options: Options) -> Verification:
    rows = Distribution(probabilities=True)
    return Verification(
        target=rows,
        draft=rows if has_draft else None,
        outputs=RejectionSample._fields,
        draw=Draw.NOISE if has_noise else Draw.UNIFORM,
        id_dtype=torch.int32,
        packed=most,
        options=options,
    )


def rejection_sample(
    *,
    draft_token_ids: Tensor,
    num_draft_tokens: Tensor,
    cu_num_draft_tokens: Tensor,
    target_probs: Tensor,
    bonus_token_ids: Tensor,
    max_spec_len: int,
    draft_probs: Tensor | None = None,
    uniform_rand: Tensor | None = None,
    uniform_probs: Tensor | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> RejectionSample:
    """Verify T draft tokens of B requests, as xLLM does.

    Request b has one more slot than drafts in the int32 result [T + B]. Unused slots hold -1.

    Args:
        draft_token_ids: [T], request by request. A negative one ends its request's output.
        num_draft_tokens: [B], with `cu_num_draft_tokens` [B] as their inclusive sums.
        target_probs: [T, vocabulary].
        bonus_token_ids: [B], each emitted if all of its request's drafts are accepted.
        max_spec_len: the most drafts that a request has.
        draft_probs: [T, vocabulary]. Without it, the draft was sure of its tokens.
        uniform_rand: [T], in [0, 1). The default is drawn from `generator`.
        uniform_probs: [T, vocabulary] of Exponential(1) noise, despite its name. Without it, two
            numbers for each request are drawn from `generator`, which is quicker.
    """
    if not isinstance(max_spec_len, int) or not 0 <= max_spec_len <= MAX_DRAFTS:
        raise ValueError(
            f"max_spec_len must be an int from 0 to {MAX_DRAFTS}, got {max_spec_len!r}"
        )
    total = as_tensor("draft_token_ids", draft_token_ids).numel()
    batch = as_tensor("num_draft_tokens", num_draft_tokens).numel()
    given = dict(
        draft_token_ids=draft_token_ids,
        num_draft_tokens=num_draft_tokens,
        cu_num_draft_tokens=cu_num_draft_tokens,
        bonus_token_ids=bonus_token_ids,
        target_probs=target_probs,
        draft_probs=draft_probs,
        uniform_rand=uniform_rand,
        uniform_probs=uniform_probs,
    )
    if uniform_rand is None or uniform_probs is None:
        random = uniform(draft_token_ids, 2 * batch + total, generator=generator)
        given["draws"] = random[: 2 * batch].view(batch, 2)
        given["uniform_rand"] = random[2 * batch :] if uniform_rand is None else uniform_rand
    most = min([limit for limit in DRAFT_LIMITS if max_spec_len <= limit])
    choices = (most, draft_probs is not None, uniform_probs is not None)
    return RejectionSample(**run(_packed, choices, given, options))


def _padded(target: Choices, draft: Choices | None, stops: bool, options: Options) -> Verification:
    return Verification(
        target=distribution_of(target),
        draft=distribution_of(draft) if draft else None,
        outputs=Verified._fields,
        draw=None if target == GREEDY else Draw.UNIFORM,
        doubts_draft=True,
        has_stop_tokens=stops,
        options=options,
    )


def rejection_sample_logits(
    *,
    draft_token_ids: Tensor,
    target_logits: Tensor,
    draft_logits: Tensor | None = None,
    temperature: Setting = None,
    top_k: int | Tensor | None = None,
    top_p: Setting = None,
    rule: str = "transformers",
    draft_settings: Mapping[str, Setting] | None = None,
    stop_token_ids: Tensor | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> Verified:
    """Verify N draft tokens for each of B requests. What it emits follows the target.

    It gives the accepted drafts, then one token of the target, then -1s, as int64 [B, N + 1]; and
    how many tokens each request has there.

    Args:
        draft_token_ids: [B, N]. A request with fewer drafts is padded with -1.
        target_logits: [B, N + 1, vocabulary]: ahead of each draft, and after the last.
        draft_logits: [B, N, vocabulary], which the drafts were sampled from. Without them, the
            draft was sure of its tokens, as a greedy one is.
        temperature: with `top_k`, `top_p` and `rule`, the target's settings, as for `sample`.
        draft_settings: the temperature, top_k and top_p with which the drafts were sampled, if
            those are not the target's.
        stop_token_ids: [any]. A request's output ends with the first of these.
    """
    settings = dict(temperature=temperature, top_k=top_k, top_p=top_p)
    target, given = read_settings(settings, rule)
    draft, of_draft = read_settings(
        settings if draft_settings is None else draft_settings, rule, "draft_"
    )
    if as_tensor("draft_token_ids", draft_token_ids).dim() != 2:
        shape = list(draft_token_ids.shape)
        raise ValueError(f"draft_token_ids must have shape [batch, drafts], got {shape}")
    given |= of_draft | dict(
        draft_token_ids=draft_token_ids,
        target_logits=target_logits,
        draft_logits=draft_logits,
        stop_token_ids=stop_token_ids,
    )
    if target != GREEDY:
        batch, drafts = draft_token_ids.shape
        random = uniform(draft_token_ids, batch, 2 + drafts, generator=generator)
        given |= dict(draws=random[:, :2], uniform_rand=random[:, 2:])
    is_sure = draft_logits is None or GREEDY in (target, draft)
    choices = (target, None if is_sure else draft, stop_token_ids is not None)
    return Verified(**run(_padded, choices, given, options))
