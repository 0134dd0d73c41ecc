"""How rows of logits become probabilities: a temperature, then top-k, then top-p."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.decoding.step import FLOATS, INTEGERS, Arguments, Input, Shapes
from moefuse.ir.serial import dtype_name
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import COMPUTE_DTYPES

MAX_VOCABULARY = 2**21
MAX_GROUPS = 2048
LEAST_GROUP = 128
SETTINGS: dict[str, type] = {"temperature": float, "top_k": int, "top_p": float}


class Given(StrEnum):
    NUMBER = "number"  # one for all rows, from the host
    TENSOR = "tensor"  # one for each request


def group_size(vocabulary: int) -> int:
    """Kernels sum a row by *groups* of neighbouring tokens, and then skip most of those."""
    return max(LEAST_GROUP, power_of_two(math.ceil(vocabulary / MAX_GROUPS)))


def group_count(vocabulary: int) -> int:
    return math.ceil(vocabulary / group_size(vocabulary))


def check_vocabulary(size: int) -> None:
    if not 1 <= size <= MAX_VOCABULARY:
        raise ValueError(f"the vocabulary must have 1 to {MAX_VOCABULARY} tokens, got {size}")


def setting_name(tensor: str, setting: str) -> str:
    return f"draft_{setting}" if tensor.startswith("draft") else setting


@dataclass(frozen=True)
class Distribution:
    """Of the rows of one tensor. Its methods take that tensor's name.

    A temperature of 0 makes a row greedy. A top-k below 1 and a top-p from 1 up keep all tokens.
    NaN counts as minus infinity, and a row with nothing else has no probability anywhere.
    """

    temperature: Given | None = None
    top_k: Given | None = None
    top_p: Given | None = None
    greedy: bool = False  # all the probability is on the best token
    probabilities: bool = False  # the tensor holds those already, and has no settings
    rounding: torch.dtype | None = None  # of logits that were divided by the temperature
    exact_k: bool = False  # else all the tokens that tie with the k-th stay
    inclusive_p: bool = False  # a token stays if the mass ahead of it is at most p; else below p
    high_ids_first: bool = False  # among equal logits
    min_tokens: int = 1  # that top-p keeps

    @property
    def settings(self) -> dict[str, Given]:
        return {name: given for name in SETTINGS if (given := getattr(self, name))}

    @property
    def holds(self) -> str:
        return "probs" if self.probabilities else "logits"

    @property
    def is_cut(self) -> bool:
        return bool(self.top_k or self.top_p)

    def inputs(self, name: str, *rows: str) -> dict[str, Input]:
        return {name: Input((*rows, "V"), COMPUTE_DTYPES, strided=True)} | {
            setting_name(name, setting): Input(("B",), INTEGERS if setting == "top_k" else FLOATS)
            for setting, given in self.settings.items()
            if given is Given.TENSOR
        }

    def numbers(self, name: str) -> dict[str, type]:
        return {
            setting_name(name, setting): SETTINGS[setting]
            for setting, given in self.settings.items()
            if given is Given.NUMBER
        }

    def buffers(self, name: str, rows: Any, vocabulary: int) -> Shapes:
        """`Logits` in the kernels describes them."""
        by_group = (torch.float32, (rows, group_count(vocabulary)))
        made = dict.fromkeys(("maxima", "sums", "masses"), by_group)
        made["summaries"] = (torch.float32, (rows, 4))
        return {} if self.probabilities else {f"{name}_{key}": each for key, each in made.items()}

    def __str__(self) -> str:
        if self.probabilities or self.greedy:
            return "greedy" if self.greedy else "probabilities"
        rules = {
            "temperature": f", rounded to {dtype_name(self.rounding)}" if self.rounding else "",
            "top_k": " (exactly k)" if self.exact_k else " (ties stay)",
            "top_p": f" (mass ahead {'<=' if self.inclusive_p else '<'} p)",
        }
        named = [name.replace("_", "-") + rules[name] for name in self.settings]
        return ", ".join([*named, "softmax"])

    def _setting(self, given: Arguments, name: str, setting: str, default: float) -> Tensor:
        """Shaped to broadcast over the rows."""
        rows, dtype = given[name], torch.int64 if setting == "top_k" else torch.float32
        value = given[setting_name(name, setting)] if setting in self.settings else default
        return (
            torch.as_tensor(value, device=rows.device).to(dtype).view(-1, *[1] * (rows.dim() - 1))
        )

    def filtered(self, given: Arguments, name: str) -> Tensor:
        """The scaled logits in fp32, with minus infinity for the tokens that are cut."""
        temperature = self._setting(given, name, "temperature", 0.0 if self.greedy else 1.0)
        logits = given[name].float() * torch.where(temperature == 0, 1.0, 1 / temperature)
        if self.rounding:
            logits = logits.to(self.rounding).float()
        logits = logits.nan_to_num(-math.inf, None, -math.inf)
        kept = self._kept(given, name, logits.detach()) if self.is_cut else True
        if self.greedy or self.temperature:
            token = torch.arange(logits.shape[-1], device=logits.device)
            kept = torch.where(temperature == 0, token == logits.argmax(-1, keepdim=True), kept)
        return logits if kept is True else logits.masked_fill(~kept, -math.inf)

    def _kept(self, given: Arguments, name: str, logits: Tensor) -> Any:
        vocabulary, reverse = logits.shape[-1], [-1] if self.high_ids_first else []
        ranked, order = logits.flip(reverse).sort(dim=-1, descending=True, stable=True)
        rank = torch.arange(vocabulary, device=logits.device)
        k, p = self._setting(given, name, "top_k", 0), self._setting(given, name, "top_p", 1.0)
        k = torch.where(k < 1, vocabulary, k.clamp(max=vocabulary)).expand(*logits.shape[:-1], 1)
        kept = rank < k if self.exact_k else ranked >= ranked.gather(-1, k - 1)
        if self.top_p:
            mass = ranked.masked_fill(~kept, -math.inf).double().softmax(-1)
            ahead = mass.cumsum(-1) - mass
            is_past = ahead > p if self.inclusive_p else ahead >= p
            kept = kept & (~is_past | (p >= 1) | (rank < self.min_tokens))
        return torch.empty_like(kept).scatter_(-1, order, kept).flip(reverse)

    def define(self, given: Arguments, name: str) -> Tensor:
        """The probabilities, in fp32."""
        if self.probabilities:
            return given[name].float().nan_to_num(0.0).clamp(min=0)
        return self.filtered(given, name).softmax(-1).nan_to_num(0.0)
