"""A round: the draft's steps, one step of the target, and verification. The host reads nothing."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moefuse import ops
from moefuse.speculation.decoder import Decoder
from moefuse.speculation.rules import Rules


class Batch(NamedTuple):
    """Updated in place. Columns are those of the result, and so count the padding."""

    tokens: Tensor  # [batch, capacity]: each request's tokens, then drafts
    padding: Tensor  # [batch], as are the rest
    lengths: Tensor
    ends: Tensor  # the length at which a request is finished
    last: Tensor  # the column of its latest draft
    rounds: Tensor  # that it has taken

    @staticmethod
    def allocate(size: int, capacity: int, device: torch.device) -> "Batch":
        shapes = [(size, capacity), *[(size,)] * (len(Batch._fields) - 1)]
        return Batch(*(torch.empty(shape, dtype=torch.int64, device=device) for shape in shapes))

    def start(self, prompts: Tensor, padding: Tensor, max_length: int) -> None:
        self.tokens.zero_()[:, : prompts.shape[1]] = prompts
        self.padding.copy_(padding)
        self.lengths.fill_(prompts.shape[1])
        self.ends.fill_(max_length)
        self.rounds.zero_()

    def columns(self, first: Tensor, count: int) -> Tensor:
        return first[:, None] + torch.arange(count, device=first.device)


class Proposal(NamedTuple):
    drafts: Tensor  # [batch, drafts]
    draft_logits: Tensor | None  # that they were sampled from
    logits: Tensor  # the target's, [batch, drafts + 1, vocabulary]


class Round(NamedTuple):
    batch: Batch
    rules: Rules
    target: tuple[Decoder, Any]  # with its model
    draft: tuple[Decoder, Any]
    drafts: int
    vocabulary: int  # the target's

    def _step(self, decoder: Decoder, model: Any) -> Tensor:
        return decoder.step(model, self.batch.tokens, self.batch.padding, self.batch.last)

    def _draft_one(self) -> Tensor:
        batch, logits = self.batch, self._step(*self.draft)[..., : self.vocabulary]
        if missing := self.vocabulary - logits.shape[-1]:
            logits = functional.pad(logits, (0, missing), value=-math.inf)
        column = batch.last.add_(1)[:, None]
        logits = self.rules.adjust(logits, batch.tokens, column)[:, 0]
        batch.tokens.scatter_(1, column, ops.sample(logits, **self.rules.settings)[:, None])
        return logits

    def propose(self) -> Proposal:
        batch = self.batch
        torch.sub(batch.lengths, 1, out=batch.last)
        draft_logits = [self._draft_one() for _ in range(self.drafts)]
        return Proposal(
            batch.tokens.gather(1, batch.columns(batch.lengths, self.drafts)),
            None if self.rules.is_greedy else torch.stack(draft_logits, 1),
            self._step(*self.target),
        )

    def advance(self) -> Tensor:
        """Propose and verify. Gives the most tokens that any request may still need."""
        batch, rules, proposal = self.batch, self.rules, self.propose()
        columns = batch.columns(batch.lengths, self.drafts + 1)
        emitted, counts = ops.rejection_sample_logits(
            draft_token_ids=proposal.drafts,
            draft_logits=proposal.draft_logits,
            target_logits=rules.adjust(proposal.logits, batch.tokens, columns),
            stop_token_ids=rules.stop_tokens,
            **rules.settings,
        )
        # A finished request goes on in place: what it writes lies past its length.
        batch.tokens.scatter_(1, columns, emitted.clamp(min=0))
        batch.rounds.add_(batch.lengths < batch.ends)
        torch.minimum(batch.lengths + counts, batch.ends, out=batch.lengths)
        if rules.stop_tokens is not None:
            latest = batch.tokens.gather(1, batch.lengths[:, None] - 1)
            has_stopped = (latest == rules.stop_tokens).any(1)
            batch.ends.copy_(torch.where(has_stopped, batch.lengths, batch.ends))
        return (batch.ends - batch.lengths).max()
