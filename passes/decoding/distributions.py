"""What a tensor of rows over the vocabulary holds, in terms of the logits that it came from."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.decoding.distribution import Distribution, Given
from moefuse.passes.decoding.idioms import beneath_views, unexpanded
from moefuse.passes.nodes import is_tensor, shape_of

# A node is a symbolic number, or a tensor whose numbers each serve a run of neighbouring rows.
Setting = float | Node


class Form(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()  # their softmax
    WEIGHTS = auto()  # in proportion to that
    GIVEN = auto()  # the source holds probabilities itself


@dataclass(frozen=True)
class TopK:
    k: Setting
    exact: bool  # then the low ids come first among equal logits


@dataclass(frozen=True)
class TopP:
    p: Setting
    inclusive: bool
    high_ids_first: bool
    min_tokens: int = 0


@dataclass(frozen=True)
class Rows:
    """Equal ones hold the same numbers, whatever their leading dimensions."""

    source: Node
    form: Form = Form.LOGITS
    temperature: Setting | None = None
    rounding: torch.dtype | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    order: Node | None = None  # the sort or top-k in whose order the tokens lie

    def but(self, **changes: Any) -> "Rows":
        return dataclasses.replace(self, **changes)

    @property
    def is_cut(self) -> bool:
        return bool(self.top_k or self.top_p)

    @property
    def settings(self) -> dict[str, Setting]:
        named = {
            "temperature": self.temperature,
            "top_k": self.top_k.k if self.top_k else None,
            "top_p": self.top_p.p if self.top_p else None,
        }
        return {name: setting for name, setting in named.items() if setting is not None}

    def cut_by(self, cut: TopK | TopP) -> "Rows | None":
        """A step takes top-k ahead of top-p, each once, and with one order among equal logits."""
        if isinstance(cut, TopK):
            return None if self.is_cut else self.but(top_k=cut)
        clashes = self.top_k and self.top_k.exact and cut.high_ids_first
        return None if self.top_p or clashes else self.but(top_p=cut)

    @property
    def distribution(self) -> Distribution:
        k, p = self.top_k, self.top_p
        ways: Any = {name: _given(setting) for name, setting in self.settings.items()}
        return Distribution(
            **ways,
            probabilities=self.form is Form.GIVEN,
            rounding=self.rounding,
            exact_k=bool(k and k.exact),
            inclusive_p=bool(p and p.inclusive),
            high_ids_first=bool(p and p.high_ids_first),
            min_tokens=max(1, p.min_tokens) if p else 1,
        )


def _given(setting: Setting) -> Given:
    value = setting.meta["val"] if isinstance(setting, Node) else setting
    return Given.TENSOR if isinstance(value, torch.Tensor | torch.SymFloat) else Given.NUMBER


def setting_in(argument: Any, node: Node) -> Setting | None:
    """An argument of the elementwise `node`, if it varies only with the outermost dimensions."""
    if not is_tensor(argument := unexpanded(argument)):
        return argument
    shape, own = shape_of(node), shape_of(argument)
    own = (1,) * (len(shape) - len(own)) + own
    varying = max((dim + 1 for dim, size in enumerate(own) if size != 1), default=0)
    if varying == len(shape) or own[:varying] != shape[:varying]:
        return None
    return bare(argument)


def bare(setting: Any) -> Any:
    """Without the views and casts that a step has no need of."""
    return beneath_views(setting, (torch.float32, torch.float64))
