"""What all the entry kernels of one layer share: operands, routing and projections as text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy

from moefuse.codegen.coding import coding
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import EXAMPLE_TOKENS, Entry
from moefuse.codegen.printer import call, indent, print_activation, print_epilogue, quoted, tuple_of
from moefuse.ir.layout import Layout, Layouts, is_read_in_place
from moefuse.ir.plan import Regime, Stage
from moefuse.ir.sizes import T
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


class Body(NamedTuple):
    """A call of one of the functions under `kernels/`, and the launch that it needs."""

    function: str
    arguments: Mapping[str, object]
    grid: str
    result: str  # the tensor that it writes
    warps: int = 4
    stages: int = 1
    shares_launch: bool = False  # it takes `programs`, so it can run on a part of the grid


@dataclass(frozen=True)
class Layer:
    spec: MoeSpec
    layouts: Layouts
    regime: Regime
    tactic: Tactic
    arch: int  # of the GPU that runs it, which may not be the plan's
    is_shared: bool = False

    @property
    def shared(self) -> "Layer":
        """The shared expert, as a layer with no ids and no sort."""
        assert self.spec.shared and self.tactic.shared
        return replace(self, spec=self.spec.shared, tactic=self.tactic.shared, is_shared=True)

    def name(self, tensor: str) -> str:
        if not self.is_shared or tensor == "x":
            return tensor
        return "shared_parts" if tensor == "out" else f"shared_{tensor}"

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
    def precision(self) -> str:
        return quoted("tf32" if self.tactic.tf32 else "ieee")

    def most_tiles(self, rows: int) -> str:
        """That any routing can give."""
        if self.is_shared:
            return f"((tokens - 1) // {rows} + 1)"
        return f"min({self.slots}, {self.slots} // {rows} + {self.spec.experts})"

    @property
    def tile_capacity(self) -> str:
        return self.most_tiles(self.tactic.rows)

    def _layout(self, tensor: str) -> Layout | None:
        buffers = {buffer.name: Layout(buffer.dtype, ()) for buffer in self.regime.buffers}
        known = {**self.layouts, **buffers, "out": Layout(self.spec.out_dtype, ())}
        return known.get(self.name(tensor))

    def holds(self, tensor: str) -> bool:
        return self._layout(tensor) is not None

    def tensor(self, entry: Entry, name: str) -> str | None:
        """Declare an operand, a workspace buffer or `out`. Gives None if the layer has none."""
        layout = self._layout(name)
        return layout and entry.pointer(self.name(name), layout.dtype, layout.aligned)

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
        if activates:
            entry.functions.append(print_activation(self.name("activation"), self.spec.activation))
        return call(
            "Projection",
            stacks=tuple_of([self._weights(entry, side, name) for name in side.stacks]),
            columns=side.columns,
            depth=side.depth,
            pairing=quoted(side.pairing),
            activation=self.name("activation") if activates else "no_activation",
            scalars=self.tensor(entry, "scalars") if activates else None,
            weighing=quoted(self.spec.weighing) if weighs else None,
            weights=self.tensor(entry, "weights") if weighs else None,
        )

    def output_weights(self, entry: Entry) -> str | None:
        """The routing weights, unless the up projection has applied them."""
        return self.tensor(entry, "weights") if self.spec.weighing is Weighing.OUTPUT else None

    def epilogue(self, entry: Entry) -> str:
        spec, formula, inputs = self.spec, self.spec.epilogue, {}
        for index, addend in enumerate(spec.addends):
            width = spec.out_features if addend.per_column else 1
            strides = (width * addend.per_token, int(addend.per_column))
            data = self.tensor(entry, f"input{index}")
            inputs[f"input{index}"] = call("Addend", data=data, load="load_addend", strides=strides)
        if gate := self.tensor(entry, "token_gate"):
            x = self.tensor(entry, "x")
            inputs[gate] = call(
                "TokenGate", data=gate, load="load_token_gate", x=x, hidden=spec.hidden
            )
        if formula:
            entry.functions.append(print_epilogue("epilogue_formula", formula, list(inputs)))
        return call(
            "Epilogue",
            out=self.tensor(entry, "out"),
            columns=spec.out_features,
            formula="epilogue_formula" if formula else "no_epilogue",
            inputs=tuple_of(list(inputs.values())),
            shared_parts=self.tensor(entry, "shared_parts"),
        )

    def _weights(self, entry: Entry, side: Side, name: str) -> str:
        bias = self._layout(f"{name}_bias")
        tma = side.tile.tma
        return call(
            "Weights",
            data=self._weight_descriptor(entry, side, name) if tma else self.tensor(entry, name),
            strides=self.layouts[self.name(name)].strides,
            load="load_tma" if tma else "load_strided",
            coding=self._coding(entry, side, name),
            bias=self.tensor(entry, f"{name}_bias"),
            bias_strides=bias.strides if bias else None,
        )

    def _coding(self, entry: Entry, side: Side, name: str) -> str:
        if (format := self.spec.format_of(name)) is None:
            return call("Dense", decode=None, row_factors=None, per_byte=1)

        def declare(part: str) -> tuple[str | None, Layout | None]:
            return self.tensor(entry, f"{name}_{part}"), self._layout(f"{name}_{part}")

        size = self.spec.stack_size(name)
        return coding(format, size, side.tile.depth, self.spec.dtype, self.arch, declare)

    def _weight_descriptor(self, entry: Entry, side: Side, name: str) -> str:
        """The dimensions that `load_tma` expects, each as (size, stride, block)."""
        layout = self.layouts[name := self.name(name)]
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

    def finish(self, entry: Entry, *bodies: Body, examples: dict[str, str] | None = None) -> Kernel:
        """Make `entry` a call of the body. Of several, each runs on its own part of the grid."""
        *first, last = bodies
        dependent = self.tactic.dependent_launch

        def text(body: Body, own: str, total: str) -> str:
            programs = {"programs": call("Programs", own=own, total=total)}
            arguments = {**body.arguments, **(programs if body.shares_launch else {})}
            return call(body.function, **arguments, dependent_launch=dependent)

        def from_body(number: int, own: str, total: str) -> str:
            if number == len(first):
                return text(last, own, total)
            split = entry.integer(f"split{number}", first[number].grid)
            # Triton merges branches that end alike, and then adds up their shared memory.
            head = text(first[number], own, split) + "\ntl.debug_barrier()"
            rest = from_body(number + 1, f"{own} - {split}", f"{total} - {split}")
            return f"if {own} < {split}:\n{indent(head)}\nelse:\n{indent(rest)}"

        return entry.finish(
            from_body(0, "tl.program_id(0)", "tl.num_programs(0)"),
            grid=" + ".join(body.grid for body in bodies),
            warps=last.warps,
            stages=last.stages,
            dependent_launch=dependent,
            examples=self._examples(last.result) | (examples or {}),
            result=last.result,
            contracts=self.tactic.contracts,
        )

    def _examples(self, result: str) -> dict[str, str]:
        spec, examples = self.spec, {}
        tensors = {b.name: (b.shape, b.dtype) for b in self.regime.buffers}
        tensors["out"] = ((T, spec.out_features), spec.out_dtype)
        for name, shape in spec.operand_shapes(T).items():
            tensors[name] = (shape, self.layouts[name].dtype)
        for name, (sizes, dtype) in tensors.items():
            shape = tuple(int(sympy.S(size).subs(T, EXAMPLE_TOKENS)) for size in sizes)
            if is_read_in_place(name):
                examples[name] = f"random_tensor({shape}, {self.layouts[name].strides}, {dtype})"
            elif name.endswith(("_ranks", "_scale")):
                examples[name] = f"torch.ones({shape}, dtype={dtype})"
            elif dtype.itemsize == 1 and name != result:
                examples[name] = f"torch.randint(64, {shape}, dtype=torch.uint8).view({dtype})"
            else:
                fill = "randn" if dtype.is_floating_point and name != result else "zeros"
                examples[name] = f"torch.{fill}({shape}, dtype={dtype})"
        id_dtype = self.layouts["ids"].dtype
        examples["ids"] = f"torch.randint({spec.experts}, (tokens, {spec.top_k})).to({id_dtype})"
        for name in ("order", "places", "tiles"):
            examples[name] = f'sorted_routing(ids, {spec.experts}, {self.tactic.rows})["{name}"]'
        return examples
