"""From one row of logits for each request to a token, or to the filtered row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.ir.decoding.distribution import Distribution, check_vocabulary, group_count
from moefuse.ir.decoding.draw import Draw, draw_by_noise, draw_uniformly
from moefuse.ir.decoding.step import Arguments, Input, Shapes, Sizes, Step
from moefuse.ir.serial import dtype_name
from moefuse.ir.spec import COMPUTE_DTYPES


@dataclass(frozen=True, kw_only=True)
class Sampling(Step):
    """It reads `logits` or `probs`, [B, V], and has a result for each dtype that is set."""

    kind = "sampling"

    distribution: Distribution
    draw: Draw | None = None  # a greedy distribution needs none
    id_dtype: torch.dtype | None = None
    filtered_dtype: torch.dtype | None = None
    probability_dtype: torch.dtype | None = None

    @property
    def inputs(self) -> dict[str, Input]:
        random: dict[Draw | None, dict[str, Input]] = {
            Draw.UNIFORM: {"draws": Input(("B", 2), (torch.float32,), strided=True)},
            Draw.NOISE: {"noise": Input(("B", "V"), COMPUTE_DTYPES, strided=True)},
        }
        return self.distribution.inputs(self.distribution.holds, "B") | random.get(self.draw, {})

    @property
    def numbers(self) -> dict[str, type]:
        return self.distribution.numbers(self.distribution.holds)

    @property
    def weighs(self) -> bool:
        """Whether the draw needs more than the masses of the groups."""
        return self.draw is Draw.NOISE or self.distribution.probabilities

    def results(self, size: Sizes) -> Shapes:
        row = (size["B"], size["V"])
        made = {
            "ids": (self.id_dtype, (size["B"],)),
            "filtered": (self.filtered_dtype, row),
            "probabilities": (self.probability_dtype, row),
        }
        return {name: (dtype, shape) for name, (dtype, shape) in made.items() if dtype}

    def buffers(self, size: Sizes) -> Shapes:
        weights = {"weights": (torch.float32, (size["B"], group_count(size["V"])))}
        own = self.distribution.buffers(self.distribution.holds, size["B"], size["V"])
        return own | (weights if self.weighs else {})

    def check(self, size: Sizes) -> None:
        check_vocabulary(size["V"])

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        made = {}
        if self.filtered_dtype:
            made["filtered"] = self.distribution.filtered(given, self.distribution.holds)
        if self.id_dtype or self.probability_dtype:
            made["probabilities"] = weights = self.distribution.define(
                given, self.distribution.holds
            )
            if self.draw is Draw.NOISE:
                made["ids"] = draw_by_noise(weights, given["noise"])
            else:
                made["ids"] = (
                    draw_uniformly(weights, given["draws"]) if self.draw else weights.argmax(-1)
                )
        return made

    def __str__(self) -> str:
        dtypes = {"filtered logits": self.filtered_dtype, "probabilities": self.probability_dtype}
        results = [f"{name} in {dtype_name(dtype)}" for name, dtype in dtypes.items() if dtype]
        way = {Draw.UNIFORM: " by uniform draws", Draw.NOISE: " by exponential noise", None: ""}
        results += [f"a token{way[self.draw]}"] if self.id_dtype else []
        return f"{self.distribution} -> {', '.join(results)}"
