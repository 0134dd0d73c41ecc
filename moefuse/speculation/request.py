"""One call of `generate`, and what it gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput


class Request(NamedTuple):
    prompts: Tensor  # [batch, columns], on the caller's device
    padding: Tensor  # [batch]: the columns ahead of each prompt
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    @property
    def max_length(self) -> int:
        """`generate` tests its criteria only after the first token."""
        return max(self.criteria.max_length, self.prompts.shape[1] + 1)

    @property
    def pad_token(self) -> int:
        token = self.config._pad_token_tensor
        return 0 if token is None else int(token)

    def returns(self, name: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{name}"))


@dataclass
class SpeculativeOutput(GenerateDecoderOnlyOutput):
    """With two counts for each sequence. Their quotient is its mean accepted length."""

    new_tokens: Tensor | None = None  # without padding
    rounds: Tensor | None = None  # the steps of the target that it took
