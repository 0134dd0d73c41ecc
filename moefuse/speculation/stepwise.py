"""Verifying on the host, for any logits processor or stopping criterion.

Those may keep state, or expect the whole batch. So they are called just as `generate` calls them:
once for each column, in order. The batch then advances as far as all of its requests agree.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from moefuse import ops
from moefuse.speculation.request import Request, SpeculativeOutput
from moefuse.speculation.rounds import Proposal, Round


def _choose(scores: Tensor, proposal: Proposal, index: int, round: Round) -> Tensor:
    """A token that follows the scores, and that is the draft as often as can be."""
    if proposal.draft_logits is None:
        return ops.sample(scores, temperature=0)
    if index == round.drafts:
        return ops.sample(scores)
    return ops.rejection_sample_logits(
        draft_token_ids=proposal.drafts[:, index, None],
        draft_logits=proposal.draft_logits[:, index, None],
        target_logits=torch.stack([scores, scores], 1),  # the bonus token is not used
        draft_settings=round.rules.settings,
    ).output_token_ids[:, 0]


def decode_stepwise(
    round: Round, proposals: Iterator[Proposal], request: Request
) -> SpeculativeOutput:
    batch, sequences, pad = round.batch, request.prompts, request.pad_token
    pads = any(hasattr(each, "eos_token_id") for each in request.criteria)
    is_live = torch.ones(len(sequences), dtype=torch.bool, device=sequences.device)
    new_tokens, rounds = (torch.zeros_like(is_live, dtype=torch.int64) for _ in range(2))
    scores: tuple[Tensor, ...] | None = () if request.returns("scores") else None
    logits: tuple[Tensor, ...] | None = () if request.returns("logits") else None
    while is_live.any():
        proposal = next(proposals)
        drafts = proposal.drafts.to(sequences.device)
        rounds += is_live
        for index in range(round.drafts + 1):
            raw = proposal.logits[:, index].to(sequences.device, torch.float32, copy=True)
            processed = request.processors(sequences, raw)
            scores = None if scores is None else (*scores, processed)
            logits = None if logits is None else (*logits, raw)
            chosen = _choose(processed.to(batch.tokens.device), proposal, index, round)
            batch.tokens[:, sequences.shape[1]] = chosen
            batch.lengths.add_(1)
            chosen = chosen.to(sequences.device)
            emitted = chosen.where(is_live, pad) if pads else chosen
            sequences = torch.cat([sequences, emitted[:, None]], 1)
            if request.streamer is not None:
                request.streamer.put(emitted.cpu())
            new_tokens += is_live
            is_live &= ~request.criteria(sequences, scores)
            if index == round.drafts or not is_live.any():
                break
            is_rejected = chosen != drafts[:, index]
            if (is_rejected & is_live if pads else is_rejected).any():
                break
    fields = dict(sequences=sequences, scores=scores, logits=logits)
    return SpeculativeOutput(**fields, new_tokens=new_tokens, rounds=rounds)  # type: ignore[arg-type]
