"""The tensors that a call's kernels can name.

A GPU needs only their addresses, so nothing is looked up by name or made into a view on a call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moefuse.runtime.workspace import View


class Frame(NamedTuple):
    """Where each name lies among a call's tensors: operands, results, then the workspace."""

    tokens: int
    positions: Mapping[str, int]
    views: Mapping[str, View]
    numbers: Mapping[str, float] = {}  # that kernels take by name, besides `tokens`

    def locate(self, name: str) -> tuple[int, int]:
        """The position of the tensor that holds it, and how many bytes into that it starts."""
        return (-1, self.views[name].offset) if name in self.views else (self.positions[name], 0)


@dataclass(slots=True)
class Values:
    frame: Frame
    tensors: Sequence[Tensor]
    addresses: Sequence[int]  # of those tensors

    def __getitem__(self, name: str) -> Tensor:
        holder, view = self.tensors[self.frame.locate(name)[0]], self.frame.views.get(name)
        return view.of(holder) if view else holder
