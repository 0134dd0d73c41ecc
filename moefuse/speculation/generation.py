"""Running rounds until every request is finished."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moefuse.speculation.checks import check_length
from moefuse.speculation.request import Request, SpeculativeOutput
from moefuse.speculation.rounds import Round
from moefuse.speculation.rules import rules_suffice
from moefuse.speculation.session import session_of
from moefuse.speculation.stepwise import decode_stepwise

# The GPU idles while the host looks, but rounds after the last stop token are wasted.
ROUNDS_BETWEEN_LOOKS = 2


def _decode(round: Round, remainders: Iterator[Tensor], request: Request) -> SpeculativeOutput:
    batch, (_, width), device = round.batch, request.prompts.shape, request.prompts.device
    remaining, streamed = request.max_length - width, width
    while remaining:
        needed = math.ceil(remaining / (round.drafts + 1))
        for _ in range(min(needed, ROUNDS_BETWEEN_LOOKS)):
            remainder = next(remainders)
        remaining = int(remainder)
        if request.streamer is not None:
            new = batch.tokens[0, streamed : int(batch.lengths)].to("cpu", copy=True)
            streamed += len(new)
            for token in new.split(1):
                request.streamer.put(token)
    columns = torch.arange(int(batch.lengths.max()), device=batch.tokens.device)
    is_token = columns < batch.lengths[:, None]
    sequences: Any = batch.tokens[:, : len(columns)].where(is_token, request.pad_token)
    return SpeculativeOutput(
        sequences=sequences.to(device),
        new_tokens=(batch.lengths - width).to(device),
        rounds=batch.rounds.to(device, copy=True),
    )


def generate(target: Any, draft: Any, request: Request, drafts: int, keep_caches: bool) -> Any:
    check_length(target, request.max_length - int(request.padding.min()))
    # A cache that was made in inference mode could not be written by a later call outside it.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        session_of(target, draft, keep_caches) as session,
    ):
        round = session.start(target, draft, request, drafts)
        if rules_suffice(request):
            output = _decode(round, session.repeat(Round.advance, round), request)
        else:
            output = decode_stepwise(round, session.repeat(Round.propose, round), request)
    if request.streamer is not None:
        request.streamer.end()
    return output if request.config.return_dict_in_generate else output.sequences
