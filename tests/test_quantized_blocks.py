"""A router, a shared expert and a residual around a quantised `ops.moe`."""

import pytest
import torch
from torch.nn.functional import linear

import moefuse
from moefuse.ir.codes import Code
from moefuse.ops import Quantized
from tests.spellings import only_finding
from tests.support import DEVICE, Experts, assert_close, fused, swiglu

pytestmark = pytest.mark.usefixtures("by_definition")
EXPERTS, HIDDEN, WIDTH = 6, 32, 48
FP8 = torch.float8_e4m3fn


def tensors(code):
    def normal(*shape):
        return torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5

    def stack(rows, depth):
        values = code.nearest(torch.randn(EXPERTS, rows, depth, device=DEVICE) * code.largest / 3)
        scale = (1 + torch.rand(EXPERTS, rows, depth // 16, device=DEVICE)) / code.largest
        return code.pack(values), scale

    given = {"x": normal(5, HIDDEN) * 5, "router": normal(EXPERTS, HIDDEN)}
    given |= {"in": normal(80, HIDDEN), "out": normal(HIDDEN, 40), "mixer": normal(1, HIDDEN)}
    return given | {"up": stack(2 * WIDTH, HIDDEN), "down": stack(HIDDEN, WIDTH)}


def block(t, experts):
    x = t["x"]
    weights, ids = linear(x, t["router"]).softmax(-1).topk(2)
    shared = linear(swiglu(*linear(x, t["in"]).chunk(2, -1)), t["out"])
    return x + (experts(x, ids, weights) + linear(x, t["mixer"]).sigmoid() * shared)


def stacks(t, format, **inputs):
    return Quantized(*t["up"], format, 16, **inputs), Quantized(*t["down"], format, 16)


def exact(t, format, rounded=lambda x: x):
    up, down = (each.dequantized() for each in stacks(t, format))

    def experts(x, ids, weights):
        return Experts(rounded(x), ids, weights, *up.chunk(2, 1), down).expected()

    return block(
        {name: each.double() for name, each in t.items() if torch.is_tensor(each)}, experts
    )


def test_a_router_and_a_dense_shared_expert_join_the_layer():
    def layer(t):
        return block(t, lambda *routed: moefuse.ops.moe(*routed, *stacks(t, "int4")))

    given = tensors(Code.INT4)
    module = fused(layer, given)
    plan = only_finding(module).plan
    assert plan.wiring.shares_x
    assert set(plan.spec.epilogue.inputs) == {"routed", "shared", "token_gate", "input0"}
    assert not plan.spec.shared.is_quantized
    assert_close(module(given), exact(given, "int4"))
    assert "down weights: int4 in blocks of 1 x 16" in str(module.meta["moefuse"])


def test_codes_in_place_of_x_reach_only_the_routed_experts():
    def codes_and_scale(x):
        scale = x.abs().amax(1, keepdim=True).log2().ceil().exp2() / 256
        return (x / scale).to(FP8), scale

    def layer(t):
        def experts(x, ids, weights):
            (codes, scale), both = codes_and_scale(x), stacks(t, "fp8", inputs="fp8")
            return moefuse.ops.moe(codes, ids, weights, *both, x_scale=scale, out_dtype=x.dtype)

        return block(t, experts)

    def rounded(x):
        codes, scale = codes_and_scale(x)
        return codes.double() * scale

    given = tensors(Code.FP8)
    module = fused(layer, given)
    plan = only_finding(module).plan
    assert plan.spec.x_is_rounded and not plan.wiring.shares_x
    assert set(plan.spec.epilogue.inputs) == {"routed", "input0", "input1", "input2"}
    assert_close(module(given), exact(given, "fp8", rounded))
    assert "fp8 inputs per token, which come rounded" in str(module.meta["moefuse"])
