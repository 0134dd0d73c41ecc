"""Testing a chain of draft tokens for each request, and choosing the token that follows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.decoding.distribution import Distribution, check_vocabulary, group_count
from moefuse.ir.decoding.draw import Draw, draw_by_noise, draw_uniformly
from moefuse.ir.decoding.step import FLOATS, Arguments, Input, Shapes, Sizes, Step
from moefuse.ir.spec import COMPUTE_DTYPES

MAX_DRAFTS = 255
MAX_STOP_TOKENS = 256
LEAST_SHARE = 2.0**-40  # of p, so that a residual that rounds to nothing still follows the target


@dataclass(frozen=True, kw_only=True)
class Verification(Step):
    """Draft x is accepted if u < p[x] / q[x]; the first that is not gives way to one of p - q.

    `draft_token_ids` is [B, N], and the target has N rows for each request, or N + 1 if the last is
    for the bonus token. An id outside the vocabulary ends a chain, and the next token is one of p.
    """

    kind = "verify"
    varying = ("B", "T")

    target: Distribution
    draft: Distribution | None = None  # else q is 1 at the draft token
    outputs: tuple[str, ...]  # of those in `results`
    draw: Draw | None = None  # needed for a next token, unless the target is greedy
    id_dtype: torch.dtype = torch.int64
    inclusive: bool = False  # u <= p[x] / q[x] accepts too
    doubts_draft: bool = False  # q[x] = 0 rejects, where the quotient would accept
    has_stop_tokens: bool = False  # the output ends at the first of those
    # xLLM's form, with at most so many drafts for a request: T rows in all, given bonus tokens,
    # noise for each row, and nothing emitted for a negative id.
    packed: int | None = None

    @property
    def distributions(self) -> dict[str, Distribution]:
        """By their tensors' names."""
        return {self.target_name: self.target} | (
            {self.draft_name: self.draft} if self.draft else {}
        )

    @property
    def target_name(self) -> str:
        return f"target_{self.target.holds}"

    @property
    def draft_name(self) -> str:
        return f"draft_{(self.draft or self.target).holds}"

    @property
    def noise_name(self) -> str:
        return "uniform_probs" if self.packed else "noise"

    @property
    def inputs(self) -> dict[str, Input]:
        drafts = ("T",) if self.packed else ("B", "N")
        by_request = ("num_draft_tokens", "cu_num_draft_tokens", "bonus_token_ids")
        inputs = dict.fromkeys(by_request if self.packed else (), Input(("B",)))
        inputs["draft_token_ids"] = Input(drafts, strided=not self.packed)
        inputs |= self.target.inputs(self.target_name, *(drafts if self.packed else ("B", "R")))
        if self.draft:
            inputs |= self.draft.inputs(self.draft_name, *drafts)
        if not self.target.greedy:
            inputs["uniform_rand"] = Input(drafts, FLOATS, strided=not self.packed)
        if self.draw is Draw.UNIFORM:
            inputs["draws"] = Input(("B", 2), (torch.float32,), strided=True)
        if self.draw is Draw.NOISE:
            inputs[self.noise_name] = Input((drafts[0], "V"), COMPUTE_DTYPES, strided=True)
        return inputs | ({"stop_token_ids": Input(("S",))} if self.has_stop_tokens else {})

    @property
    def numbers(self) -> dict[str, type]:
        each = [rows.numbers(name) for name, rows in self.distributions.items()]
        return {name: kind for numbers in each for name, kind in numbers.items()}

    def results(self, size: Sizes) -> Shapes:
        batch, ids = size["B"], self.id_dtype
        if self.packed:
            return {"output_token_ids": (ids, (size["T"] + batch,))}
        made: Shapes = {
            "verdicts": (torch.bool, (batch, size["N"])),  # each draft's own test
            "accepted": (ids, (batch,)),  # the length of their leading run
            "best": (ids, (batch, size["R"])),  # a greedy target's tokens
            "next_token": (ids, (batch,)),
            "output_token_ids": (ids, (batch, size["N"] + 1)),  # that run, the next token, -1s
            "output_lens": (ids, (batch,)),
        }
        return {name: made[name] for name in self.outputs}

    def buffers(self, size: Sizes) -> Shapes:
        batch, vocabulary = size["B"], size["V"]
        made: Shapes = {}
        for name, rows in self.distributions.items():
            if not rows.probabilities:
                made |= rows.buffers(
                    name, batch * size["R" if name == self.target_name else "N"], vocabulary
                )
        weights = {"weights": (torch.float32, (batch, group_count(vocabulary)))}
        return made | (weights if self.draw else {})

    def check(self, size: Sizes) -> None:
        check_vocabulary(size["V"])
        if not 1 <= (drafts := self.packed or size["N"]) <= MAX_DRAFTS:
            raise ValueError(f"a request must have 1 to {MAX_DRAFTS} draft tokens, got {drafts}")
        if size.get("S", 0) > MAX_STOP_TOKENS:
            raise ValueError(f"there can be at most {MAX_STOP_TOKENS} stop tokens, got {size['S']}")
        needs_bonus = not {"verdicts", "accepted", "best"}.issuperset(self.outputs)
        if not self.packed and size["R"] not in (drafts + 1, drafts + needs_bonus):
            raise ValueError(
                f"the target must have {drafts + 1} rows for each request, one more than its draft "
                f"tokens, got {size['R']}"
            )

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        return self._define_packed(given, size) if self.packed else self._define_padded(given)

    def _judge(self, given: Arguments, p: Tensor) -> tuple[Tensor, Tensor]:
        """Each draft's test, and the weights of the token that would take its place."""
        drafts = given["draft_token_ids"].long()
        index = drafts.clamp(0, p.shape[-1] - 1)[..., None]
        exists = index == drafts[..., None]
        q = (
            self.draft.define(given, self.draft_name)
            if self.draft
            else p.mul(0).scatter(-1, index, 1.0)
        )
        p_of_x, q_of_x = p.gather(-1, index), q.gather(-1, index)
        if self.target.greedy:
            verdicts = p_of_x > 0
        else:
            u = given["uniform_rand"].float()[..., None]
            verdicts = u <= p_of_x / q_of_x if self.inclusive else u < p_of_x / q_of_x
            verdicts &= q_of_x > 0 if self.doubts_draft else True
        return (verdicts & exists)[..., 0], torch.maximum(p - q * exists, p * LEAST_SHARE)

    def _draw(self, given: Arguments, weights: Tensor, noise_rows: Tensor) -> Tensor:
        if self.draw is Draw.NOISE:
            return draw_by_noise(weights, given[self.noise_name][noise_rows])
        return draw_uniformly(weights, given["draws"]) if self.draw else weights.argmax(-1)

    def _define_padded(self, given: Arguments) -> dict[str, Tensor]:
        drafts, p = given["draft_token_ids"], self.target.define(given, self.target_name)
        batch, count = drafts.shape
        verdicts, weights = self._judge(given, p[:, :count])
        accepted, request = verdicts.cumprod(1).sum(1), torch.arange(batch, device=p.device)
        weights = torch.cat([weights, p[:, -1:]], 1)[request, accepted]
        following = self._draw(given, weights, request)
        tokens = functional.pad(drafts.long(), (0, 1))
        tokens[request, accepted] = following
        is_emitted = torch.arange(count + 1, device=p.device) <= accepted[:, None]
        if self.has_stop_tokens:
            stops = torch.isin(tokens, given["stop_token_ids"]).long()
            is_emitted &= stops.cumsum(1) == stops
        return {
            "verdicts": verdicts,
            "accepted": accepted,
            "best": p.argmax(-1),
            "next_token": following,
            "output_token_ids": tokens.where(is_emitted, -1),
            "output_lens": is_emitted.sum(1),
        }

    def _define_packed(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        drafts, total, most = given["draft_token_ids"], size["T"], self.packed or 0
        verdicts, weights = self._judge(given, p := self.target.define(given, self.target_name))
        end = given["cu_num_draft_tokens"].long().clamp(0, total)
        first = (end - given["num_draft_tokens"].clamp(min=0)).clamp(min=0)
        place = torch.arange(most + 1, device=drafts.device)
        row = (first[:, None] + place).clamp(max=total)  # a row past the last one is padding
        passes = functional.pad(verdicts, (0, 1))[row] & (row < end[:, None]) & (place < most)
        accepted = passes.cumprod(1).sum(1)
        last, drafts = first + accepted, functional.pad(drafts.long(), (0, 1))
        following = given["bonus_token_ids"].long()
        if total:
            inside = last.clamp(max=total - 1)
            weights = weights[inside].where((accepted < most)[:, None], p[inside])
            recovered = self._draw(given, weights, inside).where(drafts[last] >= 0, -1)
            following = recovered.where(last < end, following)
        tokens = drafts[row].where(place < accepted[:, None], following[:, None])
        slots = (first + torch.arange(size["B"], device=drafts.device))[:, None] + place
        out, is_emitted = drafts.new_full((total + size["B"],), -1), place <= accepted[:, None]
        return {"output_token_ids": out.index_put((slots[is_emitted],), tokens[is_emitted])}

    def __str__(self) -> str:
        draft = f"; draft: {self.draft}" if self.draft else ""
        return f"target: {self.target}{draft} -> {', '.join(self.outputs)}"
