"""How a router joins the layer that it feeds, when the two run as one operator."""

import functools
from dataclasses import dataclass

import torch

from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.router import Router


@dataclass(frozen=True)
class Wiring:
    """The numbers are positions among the router's outputs."""

    router: Router
    ids: int
    weights: int | None  # None if the layer has none, or takes them as an operand
    results: tuple[int, ...]  # what the graph reads too. The other outputs are workspace.
    shares_x: bool  # the router projects the layer's own input

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """What the call names each of the router's operands and outputs."""
        outputs = [f"output{index}" for index in range(len(self.router.outputs))]
        names = {name: f"router_{name}" for name in (*self.router.operand_shapes(0), *outputs)}
        names[outputs[self.ids]] = "ids"
        if self.weights is not None:
            names[outputs[self.weights]] = "weights"
        return names | ({"x": "x"} if self.shares_x else {})

    @property
    def result_names(self) -> list[str]:
        return [self.names[f"output{index}"] for index in self.results]

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {self.names[name]: each for name, each in self.router.operand_shapes(tokens).items()}

    def outputs(self, tokens: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        shapes = self.router.output_shapes(tokens)
        return {self.names[f"output{index}"]: each for index, each in enumerate(shapes)}

    def output_layouts(self) -> Layouts:
        return {name: Layout(dtype, ()) for name, (_, dtype) in self.outputs(0).items()}

    def router_layouts(self, layouts: Layouts) -> Layouts:
        """Those of its operands, under the router's own names."""
        return {name: layouts[self.names[name]] for name in self.router.operand_shapes(0)}
