"""Every kind of quantised experts, as random stacks, and what they must compute in fp64.

The reference shares no code with the product.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

import moefuse
from moefuse.ops import Quantized
from tests.support import DEVICE, error, swiglu

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
LARGEST = {"int8": 127, "fp8": 448, "nvfp4": 6}
CODE_SIZES = {"int8": 74, "int4": 4.6, "fp8": 64, "nvfp4": 2.9, "mxfp4": 2.9}  # of random ones


class Recipe(NamedTuple):
    """A dtype of "same" is that of x. A count is "one" for all experts, or one for "each"."""

    format: str
    block: tuple[int, int] = (1, -1)
    scale: torch.dtype | str = "same"
    zero: torch.dtype | str | None = None
    global_scale: bool = False  # gate and up have their own, where one stack holds both
    swizzled: bool = False
    smoothing: str | None = None
    inputs: str | None = None
    input_scale: str | None = None
    input_block: int | None = None


_TENSOR = Recipe("fp8", (-1, -1), torch.float32, inputs="fp8")
_NVFP4 = Recipe("nvfp4", (1, 16), FP8, global_scale=True)
FORMATS = {
    "int8": Recipe("int8"),
    "int4": Recipe("int4"),
    "int8-groups": Recipe("int8", (1, 64), zero=torch.int8),
    "int4-groups": Recipe("int4", (1, 128)),
    "int4-zeros": Recipe("int4", (1, 32), zero=torch.uint8),
    "int4-awq": Recipe("int4", (1, 64), zero="same", smoothing="each"),
    "w4a8": Recipe(
        "int4", (1, 128), global_scale=True, smoothing="one", inputs="fp8", input_scale="one"
    ),
    "fp8-weights": Recipe("fp8", (128, 128), torch.float32),
    "fp8-static": _TENSOR._replace(input_scale="one"),
    "fp8-static-each": _TENSOR._replace(input_scale="each"),
    "fp8-token": _TENSOR._replace(block=(1, -1)),
    "fp8-block": _TENSOR._replace(block=(128, 128), input_block=128),
    "w8a8": Recipe("int8", scale=torch.float32, smoothing="one", inputs="int8"),
    "w8a8-static": Recipe("int8", smoothing="each", inputs="int8", input_scale="one"),
    "nvfp4": _NVFP4,
    "nvfp4-swizzled": _NVFP4._replace(swizzled=True),
    "nvfp4-inputs": _NVFP4._replace(inputs="nvfp4", input_scale="one"),
    "nvfp4-swizzled-inputs": _NVFP4._replace(swizzled=True, inputs="nvfp4", input_scale="each"),
    "mxfp4": Recipe("mxfp4", (1, 32), torch.uint8),
}


def _blocks(size, block):
    return 1 if block == -1 else math.ceil(size / block)


def _swizzled_places(high, deep, device):
    """Where each of an expert's scales lies."""
    row, group = torch.arange(high, device=device)[:, None], torch.arange(deep, device=device)
    tile = row // 128 * _blocks(deep, 4) + group // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + group % 4


def random_stack(recipe, experts, rows, depth, dtype=torch.bfloat16, pairing=None, device=DEVICE):
    """Its products with normal inputs are about normal. `pairing` is "halves" or "interleaved"."""
    recipe = FORMATS.get(recipe, recipe)

    def near_one(*shape):
        return torch.empty(shape, device=device).uniform_(0.5, 1.5)

    def cast(tensor, wanted):
        return tensor.to(dtype if wanted == "same" else wanted)

    if recipe.format == "fp8":
        codes = torch.empty(experts, rows, depth, dtype=FP8, device=device)
        for each in codes:
            each.copy_(torch.empty(rows, depth, device=device).normal_(0, 64).clamp_(-448, 448))
    else:
        length = depth if recipe.format == "int8" else depth // 2
        codes = torch.randint(256, (experts, rows, length), dtype=torch.uint8, device=device)
        codes = codes.view(torch.int8) if recipe.format == "int8" else codes

    halves = pairing == "halves" and recipe.block[0] != 1
    high = (1 + halves) * _blocks(rows // (1 + halves), recipe.block[0])
    grid = (experts, high, _blocks(depth, recipe.block[1]))
    scale, size = near_one(*grid), depth**-0.5 / CODE_SIZES[recipe.format]
    given = dict(block=recipe.block, halves=halves, swizzled=recipe.swizzled)
    if recipe.global_scale:
        unit = 200 if recipe.scale is FP8 else 1
        given["global_scale"] = near_one(experts, 2 if pairing else 1) * size / unit
        size = unit
    if recipe.scale in (torch.uint8, torch.float8_e8m0fnu):
        scale = ((scale * size).log2().round() + 127).to(torch.uint8).view(recipe.scale)
    else:
        scale = cast(scale * size, recipe.scale)
    if recipe.swizzled:
        length = 512 * _blocks(high, 128) * _blocks(grid[2], 4)
        padded = torch.full((experts, length), torch.nan, device=device)
        padded[:, _swizzled_places(*grid[1:], device)] = scale.float()
        scale = padded.to(scale.dtype)
    if recipe.zero:
        zero = (near_one(*grid) - 1) * 6 + 8 * (recipe.format == "int4")
        given["zero"] = cast(zero, recipe.zero)

    counts = {"one": (), "each": (experts,)}
    if recipe.smoothing:
        given["smoothing"] = near_one(*counts[recipe.smoothing], depth).to(dtype)
    if recipe.input_scale:
        largest = LARGEST[recipe.inputs] * (448 if recipe.inputs == "nvfp4" else 1)
        given["input_scale"] = near_one(*counts[recipe.input_scale]) * 8 / largest
    given |= dict(inputs=recipe.inputs, input_block=recipe.input_block)
    return Quantized(codes, scale, recipe.format, **given)


def exact_weights(stack, expert, interleaved=False):
    if not isinstance(stack, Quantized):
        return stack[expert].double()
    codes = stack.codes[expert]
    rows, depth = stack.shape[1:]
    row, k = torch.arange(rows, device=codes.device), torch.arange(depth, device=codes.device)
    if stack.format not in ("int8", "fp8"):
        codes = (codes[:, k // 2] >> 4 * (k % 2)) & 15
    values = codes.double()
    if stack.format.endswith("fp4"):
        values = values.new_tensor(E2M1)[codes % 8] * (1 - 2 * (codes // 8))

    part = rows // 2 if stack.halves else rows
    tall, long = (n if b == -1 else b for n, b in zip((part, depth), stack.block, strict=True))
    down, along = row // part * _blocks(part, tall) + row % part // tall, k // long
    scale = stack.scale[expert]
    is_power = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    scale = 2 ** (scale.view(torch.uint8).double() - 127) if is_power else scale.double()
    if stack.swizzled:
        scale = scale[_swizzled_places(int(down[-1]) + 1, int(along[-1]) + 1, codes.device)]
    if stack.zero is not None:
        values = values - stack.zero[expert].double()[down][:, along]
    elif stack.format == "int4":
        values = values - 8
    values = values * scale[down][:, along]
    if stack.global_scale is not None:
        own = stack.global_scale[expert].double()
        values = values * own[row % len(own) if interleaved else row * len(own) // rows, None]
    return values


def _nearest(values, inputs):
    """Of two that are as near, the one with the even code."""
    if inputs == "int8":
        return values.round().clamp(-128, 127)
    e4m3 = torch.arange(127, dtype=torch.uint8).view(FP8).float().tolist()
    sizes = values.new_tensor(e4m3 if inputs == "fp8" else E2M1)
    middles = (sizes[1:] + sizes[:-1]) / 2
    low, high = (torch.bucketize(values.abs(), middles, right=each) for each in (False, True))
    return sizes[torch.where(low % 2 == 0, low, high)] * values.sign()


def exact_inputs(stack, rows, expert, rounds=True):
    """What the weights multiply. Codes are chosen in fp32, since that is part of a format."""
    if not isinstance(stack, Quantized):
        return rows.double()
    rows = rows.float()
    if (smoothing := stack.smoothing) is not None:
        rows = rows * (smoothing[expert] if smoothing.dim() == 2 else smoothing).float()
    if stack.inputs is None:
        return rows.double()
    static, largest = stack.input_scale, LARGEST[stack.inputs]
    static = None if static is None else (static[expert] if static.dim() else static).float()

    def rounded(block):
        scale = block.abs().amax(1, keepdim=True) * (1 / largest)
        if stack.inputs == "nvfp4":
            unit = block.new_ones(()) if static is None else static
            scale = _nearest(scale * (1 / unit), "fp8") * unit
        elif static is not None:
            scale = static
        scale = scale.clamp(min=1e-30)
        codes = block * (1 / scale)
        codes = _nearest(codes, stack.inputs) if rounds else codes.clamp(-largest, largest)
        return codes.double() * scale.double()

    block = 16 if stack.inputs == "nvfp4" else stack.input_block or rows.shape[1]
    return torch.cat([rounded(each) for each in rows.split(block, 1)], 1)


def _turned(stack):
    """As `transposed=True` takes it, and laid out that way."""
    if not isinstance(stack, Quantized):
        return stack.mT.contiguous() if stack is not None and stack.dim() == 3 else stack
    return stack._replace(
        **{name: _turned(getattr(stack, name)) for name in ("codes", "scale", "zero")}
    )


@dataclass
class QuantizedExperts:
    """A layer's tensors. Besides the layouts of `ops.moe` it knows "separate" and "no_gate"."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    gate_up: tuple  # of one stack, or of two that are separate
    down: Quantized | torch.Tensor
    layout: str = "gate_first"
    gate_up_bias: tuple | None = None
    down_bias: torch.Tensor | None = None

    @staticmethod
    def random(
        recipe,
        tokens=5,
        hidden=160,
        width=96,
        experts=3,
        top_k=2,
        dtype=torch.bfloat16,
        layout="gate_first",
        biases=False,
        device=DEVICE,
    ):
        """`recipe` is a name or a `Recipe`; or a list of up's and down's, where None is dense."""

        def normal(*shape):
            return torch.randn(shape, dtype=dtype, device=device)

        def stack(recipe, rows, depth, pairing=None):
            if recipe is None:
                return normal(experts, rows, depth) * depth**-0.5
            return random_stack(recipe, experts, rows, depth, dtype, pairing, device)

        first, second = recipe if isinstance(recipe, list) else (recipe, recipe)
        pairing = dict(gate_first="halves", up_first="halves", interleaved=layout).get(layout)
        rows = 2 * width if pairing else width
        gate_up = [stack(first, rows, hidden, pairing) for _ in range(1 + (layout == "separate"))]
        if first and layout == "separate":
            shared = {name: getattr(gate_up[1], name) for name in ("smoothing", "input_scale")}
            gate_up[0] = gate_up[0]._replace(**shared)
        weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
        offsets = tuple(normal(experts, rows) for _ in gate_up), normal(experts, hidden) / 4
        given = (ids, weights, tuple(gate_up), stack(second, hidden, width), layout)
        return QuantizedExperts(normal(tokens, hidden), *given, *offsets * biases)

    @property
    def arguments(self):
        """The positional arguments of `ops.moe`."""
        gate_up = self.gate_up if self.layout == "separate" else self.gate_up[0]
        return self.x, self.ids, self.weights, gate_up, self.down

    def run(self, transposed=False, **keywords):
        layer, bias = self, self.gate_up_bias
        if transposed:
            gate_up = tuple(map(_turned, self.gate_up))
            layer = replace(self, gate_up=gate_up, down=_turned(self.down))
        return moefuse.ops.moe(
            *layer.arguments,
            layout="gate_first" if self.layout in ("separate", "no_gate") else self.layout,
            transposed=transposed,
            gate_up_bias=bias[0] if bias and len(bias) == 1 else bias,
            down_bias=self.down_bias,
            **keywords,
        )

    def _halves(self, products):
        if self.layout == "no_gate":
            return products, products
        if self.layout == "interleaved":
            return products[:, ::2], products[:, 1::2]
        return products.chunk(2, 1)[:: -1 if self.layout == "up_first" else 1]

    def expected(
        self, activation=None, lora=None, adapter_ids=None, unrounded=None, held=False, nudge=0
    ):
        """`unrounded` names a projection, "up" or "down", whose inputs are only clamped.

        With `held`, prepared inputs are held in x's dtype, as where no codes are multiplied.
        `nudge` moves the activation's columns up and down in turn, by that part.
        """
        ungated = self.layout == "no_gate"
        activation = activation or ((lambda gate, up: functional.silu(up)) if ungated else swiglu)
        experts, columns, _ = self.down.shape
        out = self.x.new_zeros(len(self.x), columns, dtype=torch.float64)
        for expert in set(self.ids.unique().tolist()) & set(range(experts)):
            tokens, choices = torch.where(self.ids == expert)

            def project(side, rows, stack, bias, expert=expert):
                inputs = exact_inputs(stack, rows, expert, rounds=side != unrounded)
                inputs = inputs.to(self.x.dtype).double() if held and side == "up" else inputs
                weights = exact_weights(stack, expert, self.layout == "interleaved")
                return inputs @ weights.T + (0 if bias is None else bias[expert])

            def branch(name, rows, expert=expert, tokens=tokens):
                own = None if adapter_ids is None else adapter_ids[tokens]
                return _low_rank(lora[name], rows, expert, own) if name in (lora or {}) else 0

            rows = self.x[tokens]
            pairs = zip(self.gate_up, self.gate_up_bias or (None, None), strict=False)
            products = torch.cat([project("up", rows, *each) for each in pairs], 1)
            gate, up = self._halves(products + branch("gate_up", rows))
            mid = activation(gate + branch("gate", rows), up + branch("up", rows))
            if getattr(self.down, "inputs", None):
                signs = 1 - 2 * (torch.arange(mid.shape[1], device=mid.device) % 2)
                mid = (mid + mid * signs * nudge).to(self.x.dtype)  # which is what gets rounded
            part = project("down", mid, self.down, self.down_bias) + branch("down", mid)
            if self.weights is not None:
                part = part * self.weights[tokens, choices, None]
            out = out.index_add(0, tokens, part)
        return out

    def check(self, actual, finish=lambda routed: routed, **keywords):
        """`keywords` are those of `expected`, and `finish` is what follows the layer.

        A last bit of the activation can tip its code. In fp16 and fp32, that costs well under what
        all the rounding does, so a result with none fails. In bf16 only up's rounding shows.
        """

        def truth(**changes):
            return finish(self.expected(**keywords | changes))

        expected, eps = truth(), torch.finfo(self.x.dtype).eps
        assert actual.shape == expected.shape
        wrong, allowed = error(actual, expected), max(1.5 * eps, 3e-6)
        if getattr(self.down, "inputs", None):
            if error(actual, held := truth(held=True)) < wrong:
                expected, wrong, keywords["held"] = held, error(actual, held), True
            tipped = math.hypot(*(error(truth(nudge=each), expected) for each in (eps, -eps)))
            allowed += max(tipped, 0.6 * error(truth(unrounded="down"), expected))
        if getattr(self.gate_up[0], "inputs", None):
            assert wrong < error(actual, truth(unrounded="up")), "up's inputs were not rounded"
        if any(getattr(each, "inputs", None) == "fp8" for each in (self.gate_up[0], self.down)):
            allowed += 1e-3  # Hopper adds up their products in fewer bits than fp32 has
        assert wrong < allowed, f"the error is {wrong:.2e}, and may be {allowed:.2e}"


def _low_rank(branch, rows, expert, adapters):
    a, b, scale, ranks = branch
    if adapters is None:
        return scale * rows.double() @ a[expert].double().T @ b[expert].double().T
    added = rows.new_zeros(len(rows), b.shape[2], dtype=torch.float64)
    for adapter in range(len(a)):
        rank = None if ranks is None else ranks[adapter]
        own = a[adapter, :, :rank], b[adapter, :, :, :rank]
        factor = scale[adapter] if torch.is_tensor(scale) else scale
        added[adapters == adapter] = _low_rank(
            (*own, factor, None), rows[adapters == adapter], expert, None
        )
    return added
