"""transformers' common logits processors and stopping criteria, as tensors on the device."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from moefuse.ir.decoding.verification import MAX_STOP_TOKENS
from moefuse.speculation.request import Request

NEVER = 2**31 - 1  # as a column

# In the order in which `Rules` applies them, which is that of `generate`.
KNOWN_PROCESSORS = (
    generation.RepetitionPenaltyLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
)
KNOWN_CRITERIA = (generation.MaxLengthCriteria, generation.EosTokenCriteria)
USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


class Rules(NamedTuple):
    """A CUDA graph holds for any values of these, so long as their shapes stay."""

    penalty: Tensor | None  # [1]
    penalised_from: Tensor | None  # [batch]: the first column whose token counts as a repetition
    banned_until: Tensor | None  # [vocabulary]: the first column in which a token may stand
    temperature: Tensor | None  # [batch], as are the next two. Without it, decoding is greedy.
    top_k: Tensor | None
    top_p: Tensor | None
    stop_tokens: Tensor | None

    @property
    def is_greedy(self) -> bool:
        return self.temperature is None

    @property
    def settings(self) -> dict[str, Any]:
        """As `ops.sample` takes them."""
        if self.is_greedy:
            return {"temperature": 0}
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    def adjust(self, logits: Tensor, tokens: Tensor, columns: Tensor) -> Tensor:
        """`logits` [batch, n, vocabulary] are for those `columns` [batch, n] of `tokens`."""
        if self.penalty is not None and self.penalised_from is not None:
            batch, _, vocabulary = logits.shape
            each = torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device)
            counted = each.where(each >= self.penalised_from[:, None], NEVER)
            first = each.new_full((batch, vocabulary + 1), NEVER)  # the last is for other ids
            first.scatter_reduce_(1, tokens.clamp(max=vocabulary), counted, "amin")
            penalised = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(first[:, None, :-1] < columns[..., None], penalised, logits)
        if self.banned_until is not None:
            logits = logits.masked_fill(columns[..., None] < self.banned_until, -math.inf)
        return logits

    @property
    def shapes(self) -> list[torch.Size | None]:
        return [None if each is None else each.shape for each in self]

    def copy_(self, other: "Rules") -> None:
        for ours, theirs in zip(self, other, strict=True):
            if ours is not None and theirs is not None:
                ours.copy_(theirs)


def _is_known(processor: Any) -> bool:
    is_usual = all(getattr(processor, name, value) == value for name, value in USUAL.items())
    return type(processor) in KNOWN_PROCESSORS and is_usual


def _stop_tokens(request: Request) -> list[int]:
    ends = [each for each in request.criteria if type(each) is generation.EosTokenCriteria]
    return [token for each in ends for token in each.eos_token_id.flatten().tolist()]


def rules_suffice(request: Request) -> bool:
    """Whether `Rules` holds all that the request asks for."""
    kinds = [type(each) for each in request.processors]
    return (
        all(map(_is_known, request.processors))
        and kinds == [kind for kind in KNOWN_PROCESSORS if kind in kinds]
        and all(type(each) in KNOWN_CRITERIA for each in request.criteria)
        and [type(each) for each in request.criteria].count(generation.MaxLengthCriteria) == 1
        and len(_stop_tokens(request)) <= MAX_STOP_TOKENS
        and not (request.returns("scores") or request.returns("logits"))
        and (request.streamer is None or len(request.prompts) == 1)
    )


def _banned_until(known: dict[type, Any], vocabulary: int, device: torch.device) -> Tensor | None:
    bans = []
    if each := known.get(generation.MinLengthLogitsProcessor):
        bans.append((each.min_length, each.eos_token_id))
    if each := known.get(generation.MinNewTokensLengthLogitsProcessor):
        bans.append((each.prompt_length_to_skip + each.min_new_tokens, each.eos_token_id))
    if each := known.get(generation.SuppressTokensLogitsProcessor):
        bans.append((NEVER, each.suppress_tokens))
    if not bans:
        return None
    every = torch.arange(vocabulary, device=device)
    return torch.stack([torch.isin(every, ids.to(device)) * until for until, ids in bans]).amax(0)


def _penalised_from(known: dict[type, Any], batch: int, device: torch.device) -> Tensor | None:
    if (each := known.get(generation.RepetitionPenaltyLogitsProcessor)) is None:
        return None
    first = 0 if each.prompt_ignore_length is None else each.prompt_ignore_length
    return torch.as_tensor(first, device=device).expand(batch).clone()


def read_rules(request: Request, vocabulary: int, device: torch.device) -> Rules:
    """It passes over what it does not know."""
    known = {type(each): each for each in request.processors if _is_known(each)}
    batch, stops = len(request.prompts), _stop_tokens(request)

    def filled(size: int, kind: type, name: str, default: float | None = None) -> Tensor | None:
        if (value := getattr(known.get(kind), name, default)) is None:
            return None
        dtype = torch.int64 if name == "top_k" else torch.float32
        return torch.full((size,), value, dtype=dtype, device=device)

    samples = request.config.do_sample
    return Rules(
        filled(1, generation.RepetitionPenaltyLogitsProcessor, "penalty"),
        _penalised_from(known, batch, device),
        _banned_until(known, vocabulary, device),
        filled(batch, generation.TemperatureLogitsWarper, "temperature", 1.0) if samples else None,
        filled(batch, generation.TopKLogitsWarper, "top_k") if samples else None,
        filled(batch, generation.TopPLogitsWarper, "top_p") if samples else None,
        torch.tensor(stops, device=device) if stops else None,
    )
