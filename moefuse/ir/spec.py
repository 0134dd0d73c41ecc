"""What a layer of experts computes, and the tensors that it reads."""

import functools
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch

from moefuse.ir.branch import MAX_ADAPTERS, MAX_BRANCHES, Adapted, Branch
from moefuse.ir.codes import Code
from moefuse.ir.formats import Format, blocks_in
from moefuse.ir.formula import Formula

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_EXPERTS = 4096  # the sort keeps one counter for each expert in registers
MAX_TOP_K = 256  # the finalize step is unrolled over a token's slots
MAX_SLOTS = 2**30  # positions in the sorted order are 32-bit


class Pairing(StrEnum):
    """Where the activation's two inputs lie. `gate` names the one with the lower rows."""

    NONE = "none"
    HALVES = "halves"
    INTERLEAVED = "interleaved"
    SEPARATE = "separate"

    @property
    def rows_per_column(self) -> int:
        """Rows of one weight tensor that feed one column of the activation."""
        return 2 if self in (Pairing.HALVES, Pairing.INTERLEAVED) else 1

    @property
    def projections(self) -> int:
        return 1 if self is Pairing.NONE else 2

    @staticmethod
    def of_rows(gate: range, up: range) -> "Pairing | None":
        """The pairing of one tensor, whose first rows are just these."""
        rows = range(2 * len(gate))
        if (gate, up) == (rows[: len(gate)], rows[len(gate) :]):
            return Pairing.HALVES
        return Pairing.INTERLEAVED if (gate, up) == (rows[::2], rows[1::2]) else None


class IdRule(StrEnum):
    """What becomes of a slot whose expert id is out of range."""

    DROP = "drop"
    CLAMP = "clamp"
    WRAP = "wrap"  # negative ids count from the end, as in indexing


class Weighing(StrEnum):
    """What a slot's routing weight multiplies."""

    INPUT = "input"  # the token's row, ahead of the up projection and its bias
    ACTIVATION = "activation"  # the input of the down projection, so not its bias
    OUTPUT = "output"


class Operands[Value](NamedTuple):
    """A layer's inputs, in the order that `torch.ops.moefuse.moe` takes them.

    Weights are [experts, outputs, inputs] with any strides. `up` also holds the gate unless the
    pairing is separate.
    """

    x: Value
    ids: Value
    up: Value
    down: Value
    weights: Value | None = None
    gate: Value | None = None
    up_bias: Value | None = None
    gate_bias: Value | None = None
    down_bias: Value | None = None
    scalars: Value | None = None

    def present(self) -> dict[str, Value]:
        return {name: value for name, value in self._asdict().items() if value is not None}


@dataclass(frozen=True)
class Addend:
    """An input of the epilogue. It broadcasts over tokens or columns that it does not have."""

    per_token: bool
    per_column: bool


@dataclass(frozen=True)
class MoeSpec:
    """out[t] = sum over j of weights[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))).

    Here e = ids[t, j]. A slot is one pair (t, j), numbered t * top_k + j.

    With an epilogue, that sum is its input `routed`. It may also read `shared`, the output of an
    expert that every token goes through; `token_gate`, the product of x[t] and a vector; and the
    addends `input0`, `input1`, ... .

    LoRA branches add to the projections. Their operands are named `lora0_*`, `lora1_*`, ... .

    A quantised projection's stacks hold codes, and its other operands are `up_scale` and so on.
    """

    experts: int
    top_k: int
    hidden: int
    width: int
    out_features: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    pairing: Pairing
    activation: Formula
    weighted: bool = True
    biases: tuple[str, ...] = ()  # names of operands
    ids_below: IdRule = IdRule.DROP
    ids_above: IdRule = IdRule.DROP
    weighing: Weighing = Weighing.OUTPUT
    epilogue: Formula | None = None
    shared: "MoeSpec | None" = None  # a layer of one expert; its operands are named `shared_*`
    addends: tuple[Addend, ...] = ()
    branches: tuple[Branch, ...] = ()
    adapters: int | None = None  # of which `adapter_ids` names one or none; else all take the first
    up_format: Format | None = None  # the gate's too
    down_format: Format | None = None
    x_is_rounded: bool = False  # x holds the codes of the up projection's inputs

    def __post_init__(self) -> None:
        for name, dtype in (("dtype", self.dtype), ("output dtype", self.out_dtype)):
            if dtype not in COMPUTE_DTYPES:
                raise ValueError(f"the {name} must be bfloat16, float16 or float32, got {dtype}")
        for name, size, limit in (
            ("experts", self.experts, MAX_EXPERTS),
            ("experts per token", self.top_k, MAX_TOP_K),
            ("LoRA branches", len(self.branches) or 1, MAX_BRANCHES),
            ("adapters", 1 if self.adapters is None else self.adapters, MAX_ADAPTERS),
        ):
            if not 1 <= size <= limit:
                raise ValueError(f"the number of {name} must be from 1 to {limit}, got {size}")
        sizes = (self.hidden, self.width, self.out_features)
        if min(sizes) < 1:
            raise ValueError(f"the hidden, expert and output widths must be positive, got {sizes}")
        for name in ("up", "down"):
            self._check_format(name)

    def _check_format(self, stack: str) -> None:
        format, depth = self.format_of(stack), self.stack_size(stack)[1]
        rounding = format.rounding if format else None
        if stack == "up" and self.x_is_rounded:
            if not (format and rounding and rounding.code is Code.FP8):
                raise ValueError("x in FP8 needs gate_up to be quantised with inputs='fp8'")
            if format.smoothings or format.inputs_differ_by_expert:
                raise ValueError("x in FP8 cannot go with smoothing, or a scale for each expert")
        if format is None:
            return
        if stack == "up" and rounding and self.weighing is Weighing.INPUT:
            raise ValueError("inputs cannot be rounded where the routing weights multiply them")
        if depth % format.code.per_byte:
            raise ValueError(f"{format.code} needs rows of even length, got {depth}")
        pairing = self.pairing if stack == "up" else Pairing.NONE
        if format.halves and pairing is not Pairing.HALVES:
            raise ValueError(f"halves=True needs gate and up as halves, which {stack} has not")
        for name, count, most in (
            ("global scales for each expert", format.global_scales, pairing.rows_per_column),
            ("smoothing vectors", format.smoothings, self.experts),
            ("input scales", rounding.static_scales if rounding else 0, self.experts),
        ):
            if count not in (0, 1, most):
                allowed = " or ".join(map(str, {1, most}))
                raise ValueError(f"the number of {stack}'s {name} must be {allowed}, got {count}")

    @property
    def stacks(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.pairing is Pairing.SEPARATE else ("up", "down")

    def stack_size(self, stack: str) -> tuple[int, int]:
        """The rows and the depth of one expert's weights."""
        if stack == "down":
            return self.out_features, self.width
        return self.width * self.pairing.rows_per_column, self.hidden

    def format_of(self, stack: str) -> Format | None:
        return self.down_format if stack == "down" else self.up_format

    @property
    def is_quantized(self) -> bool:
        return bool(self.up_format or self.down_format)

    @property
    def bytes_per_expert(self) -> int:
        def stored(stack: str) -> int:
            format, (rows, depth) = self.format_of(stack), self.stack_size(stack)
            return (
                format.stored_bytes(rows, depth) if format else rows * depth * self.dtype.itemsize
            )

        return sum(map(stored, self.stacks))

    @property
    def weights_per_expert(self) -> int:
        return self.width * (self.pairing.projections * self.hidden + self.out_features)

    @property
    def is_plain_fp32_sum(self) -> bool:
        """If so, atomic adds can go straight into the result."""
        return self.out_dtype is torch.float32 and self.epilogue is None

    def branches_of(self, down: bool) -> dict[str, Branch]:
        """Those that read the activation, or else x, each under the prefix of its operands."""
        named = {f"lora{index}": branch for index, branch in enumerate(self.branches)}
        return {name: b for name, b in named.items() if (b.adapted is Adapted.DOWN) == down}

    def lora_lanes(self, down: bool) -> int:
        return sum(branch.lanes for branch in self.branches_of(down).values())

    def lora_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        sizes = dict.fromkeys([Adapted.GATE, Adapted.UP], (self.width, self.hidden))
        sizes[Adapted.GATE_UP] = (2 * self.width, self.hidden)
        sizes[Adapted.DOWN] = (self.out_features, self.width)
        shapes: dict[str, tuple[int, ...]] = {"adapter_ids": (tokens,)} if self.adapters else {}
        for index, branch in enumerate(self.branches):
            own = branch.operand_shapes(self.adapters or 1, self.experts, *sizes[branch.adapted])
            shapes |= {f"lora{index}_{name}": shape for name, shape in own.items()}
        return shapes

    def format_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for stack in self.stacks:
            if format := self.format_of(stack):
                rows, depth = self.stack_size(stack)
                own = format.weight_operands(self.experts, rows, depth)
                own |= format.input_operands(depth) if stack != "gate" else {}
                shapes |= {f"{stack}_{name}": shape for name, shape in own.items()}
        rounding = self.up_format.rounding if self.up_format else None
        if self.x_is_rounded and rounding and not rounding.is_static:
            shapes["x_scale"] = (tokens, blocks_in(self.hidden, rounding.block))
        return shapes

    def _stored_shape(self, stack: str) -> tuple[int, ...]:
        format, (rows, depth) = self.format_of(stack), self.stack_size(stack)
        return self.experts, rows, depth // (format.code.per_byte if format else 1)

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """The operands that this layer takes, with their shapes."""
        shapes: dict[str, tuple[int, ...]] = {
            "x": (tokens, self.hidden),
            "ids": (tokens, self.top_k),
            "up": self._stored_shape("up"),
            "down": self._stored_shape("down"),
        }
        if self.weighted:
            shapes["weights"] = (tokens, self.top_k)
        if self.pairing is Pairing.SEPARATE:
            shapes["gate"] = shapes["up"]
        for bias in self.biases:
            shapes[bias] = shapes[bias.removesuffix("_bias")][:2]
        if self.activation.scalars:
            shapes["scalars"] = (self.activation.scalars,)
        shapes |= self.format_shapes(tokens) | self.lora_shapes(tokens)
        for name, shape in (self.shared.operand_shapes(tokens) if self.shared else {}).items():
            if name not in ("x", "ids"):
                shapes[f"shared_{name}"] = shape
        if self.epilogue and "token_gate" in self.epilogue.inputs:
            shapes["token_gate"] = (1, self.hidden)
        for index, addend in enumerate(self.addends):
            columns = self.out_features if addend.per_column else 1
            shapes[f"input{index}"] = (tokens if addend.per_token else 1, columns)
        return shapes

    @functools.cached_property
    def extra_operands(self) -> list[str]:
        """Those of the formats, LoRA and the epilogue, which the operator takes after its plan."""
        return [name for name in self.operand_shapes(0) if name not in Operands._fields]
