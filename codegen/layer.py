"""What all the entry kernels of one layer share: operands, routing and projections as text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moefuse.codegen.module import Entry, Kernel
from moefuse.codegen.printer import call, print_activation, quoted, tuple_of
from moefuse.ir.layout import PER_CALL_OPERANDS, Layouts
from moefuse.ir.plan import Regime, Stage
from moefuse.ir.spec import MoeSpec, Pairing, Weighing
from moefuse.ir.tactic import Tactic, Tile


class Side(NamedTuple):
    """One of a layer's two projections."""

    stage: Stage
    stacks: tuple[str, ...]
    columns: int
    depth: int
    pairing: Pairing
    tile: Tile

    @property
    def weight_rows(self) -> int:
        return self.tile.columns * self.pairing.rows_per_column

    @property
    def column_blocks(self) -> int:
        return math.ceil(self.columns / self.tile.columns)

    @property
    def block(self) -> str:
        tile = self.tile
        return call("Block", columns=tile.columns, weight_rows=self.weight_rows, depth=tile.depth)


@dataclass(frozen=True)
class Layer:
    spec: MoeSpec
    layouts: Layouts
    regime: Regime
    tactic: Tactic

    @property
    def up(self) -> Side:
        spec = self.spec
        stacks = ("gate", "up") if spec.pairing is Pairing.SEPARATE else ("up",)
        return Side(Stage.UP, stacks, spec.width, spec.hidden, spec.pairing, self.tactic.up)

    @property
    def down(self) -> Side:
        columns, depth = self.spec.out_features, self.spec.width
        return Side(Stage.DOWN, ("down",), columns, depth, Pairing.NONE, self.tactic.down)

    @property
    def slots(self) -> str:
        return f"tokens * {self.spec.top_k}"

    @property
    def tile_capacity(self) -> str:
        """The most tiles that any routing can give."""
        return f"min({self.slots}, {self.slots} // {self.tactic.rows} + {self.spec.experts})"

    def tensor(self, entry: Entry, name: str) -> str | None:
        """Declare an operand, a workspace buffer or `out`. Gives None if the layer has none."""
        if layout := self.layouts.get(name):
            return entry.pointer(name, layout.dtype, layout.aligned)
        dtypes = {buffer.name: buffer.dtype for buffer in self.regime.buffers}
        dtypes["out"] = self.spec.out_dtype
        return entry.pointer(name, dtypes[name]) if name in dtypes else None

    def routing(self, entry: Entry) -> str:
        return call(
            "Routing",
            ids=self.tensor(entry, "ids"),
            experts=self.spec.experts,
            top_k=self.spec.top_k,
            ids_below=quoted(self.spec.ids_below),
            ids_above=quoted(self.spec.ids_above),
        )

    def projection(self, entry: Entry, side: Side) -> str:
        activates = side.stage is Stage.UP
        weighs = activates and self.spec.weighing is not Weighing.OUTPUT
        return call(
            "Projection",
            stacks=tuple_of([self._weights(entry, side, name) for name in side.stacks]),
            columns=side.columns,
            depth=side.depth,
            pairing=quoted(side.pairing),
            activation="activation" if activates else "no_activation",
            scalars=self.tensor(entry, "scalars") if activates else None,
            weighing=quoted(self.spec.weighing) if weighs else None,
            weights=self.tensor(entry, "weights") if weighs else None,
        )

    def output_weights(self, entry: Entry) -> str | None:
        """The routing weights, unless the up projection has applied them."""
        return self.tensor(entry, "weights") if self.spec.weighing is Weighing.OUTPUT else None

    def _weights(self, entry: Entry, side: Side, name: str) -> str:
        bias = self.layouts.get(f"{name}_bias")
        tma = side.tile.tma
        return call(
            "Weights",
            data=self._weight_descriptor(entry, side, name) if tma else self.tensor(entry, name),
            strides=self.layouts[name].strides,
            load="load_tma" if tma else "load_strided",
            bias=self.tensor(entry, f"{name}_bias"),
            bias_strides=bias.strides if bias else None,
        )

    def _weight_descriptor(self, entry: Entry, side: Side, name: str) -> str:
        """The dimensions that `load_tma` expects, each as (size, stride, block)."""
        layout = self.layouts[name]
        expert_stride, row_stride, depth_stride = layout.strides
        experts = (self.spec.experts, expert_stride, 1)
        rows = (side.columns * side.pairing.rows_per_column, row_stride, side.weight_rows)
        depth = (side.depth, depth_stride, side.tile.depth)
        if layout.transposed:
            dims = [experts, depth, rows]
        elif side.pairing is Pairing.HALVES:
            halves = (2, side.columns * row_stride, 2)
            dims = [experts, halves, (side.columns, row_stride, side.tile.columns), depth]
        else:
            dims = [experts, rows, depth]
        shape, strides, block = map(list, zip(*dims, strict=True))
        argument = f"TensorDescriptor({name}, {shape}, {strides}, {block})"
        return entry.descriptor(name, layout.dtype, block, argument)

    def finish(
        self,
        entry: Entry,
        function: str,
        arguments: Mapping[str, object],
        *,
        grid: str,
        result: str,
        warps: int,
        stages: int = 1,
        examples: dict[str, str] | None = None,
    ) -> Kernel:
        """Make `entry` a call of the body `function`, which writes the tensor `result`."""
        dependent = self.tactic.dependent_launch
        return entry.finish(
            call(function, **arguments, dependent_launch=dependent),
            grid=grid,
            options={"num_warps": warps, "num_stages": stages, "launch_pdl": dependent},
            examples=self._examples(result) | (examples or {}),
            result=result,
            helper=print_activation(self.spec.activation) if result == "mid" else "",
        )

    def _examples(self, result: str) -> dict[str, str]:
        spec = self.spec
        per_call = {
            "x": (f"tokens, {spec.hidden}", spec.dtype),
            "mid": (f"{self.slots}, {spec.width}", spec.dtype),
            "parts": (f"{self.slots}, {spec.out_features}", spec.dtype),
            "sums": (f"tokens, {spec.out_features}", torch.float32),
            "out": (f"tokens, {spec.out_features}", spec.out_dtype),
            "scalars": (f"{spec.activation.scalars}", torch.float32),
        }
        if spec.weighted:
            per_call["weights"] = (f"tokens, {spec.top_k}", self.layouts["weights"].dtype)
        examples = {
            name: f"torch.{'zeros' if name == result else 'randn'}({shape}, dtype={dtype})"
            for name, (shape, dtype) in per_call.items()
        }
        for name, sizes in spec.operand_shapes(0).items():
            if name not in PER_CALL_OPERANDS:
                layout = self.layouts[name]
                examples[name] = f"random_tensor({sizes}, {layout.strides}, {layout.dtype})"
        id_dtype = self.layouts["ids"].dtype
        examples["ids"] = f"torch.randint({spec.experts}, (tokens, {spec.top_k})).to({id_dtype})"
        for name in ("order", "places", "tiles"):
            examples[name] = f'sorted_routing(ids, {spec.experts}, {self.tactic.rows})["{name}"]'
        return examples
