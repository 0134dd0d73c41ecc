"""Quantised weights in the CUDA slot kernel and in Hopper's grouped GEMM."""

from dataclasses import replace

import pytest
import torch

from moefuse.codegen.cuda.compiler import compile_cuda
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.plan import Stage
from moefuse.ops import LowRank, Quantized
from moefuse.runtime import executor, hopper, operator
from moefuse.runtime.case import Case
from moefuse.runtime.operands import layouts_of
from tests.quantized import FORMATS, QuantizedExperts, Recipe
from tests.support import DEVICE, error
from tests.test_hopper import on_hopper

RECIPES = FORMATS | {
    "int4-awq": FORMATS["int4-awq"]._replace(zero=torch.uint8),  # Triton takes those of floats
    "int4-row-zeros": Recipe("int4", zero=torch.uint8),
    "int4-groups-48": Recipe("int4", (1, 48), torch.float32),
    "int8-blocks": Recipe("int8", (1, 128), torch.float32, inputs="int8"),
    "fp8-rows-blocks": Recipe("fp8", scale=torch.float32, inputs="fp8", input_block=128),
    "dense-up": [None, FORMATS["fp8-block"]],
    "dense-down": [FORMATS["mxfp4"], None],
}
LAYOUTS = ["gate_first", "interleaved", "separate", "up_first", "no_gate"]
KINDS = ["int8", "int4-zeros", "mxfp4", "fp8-static", "fp8-block"]  # of stage


@pytest.fixture
def in_cuda(chosen):
    operator.reload_tactics()
    yield
    products = [k for each in chosen for k in each if k.name.endswith(("_up", "_down", "_slot"))]
    assert products and all(kernel.cuda for kernel in products)


def in_cuda_on_hopper(test):
    return pytest.mark.gpu(on_hopper(pytest.mark.usefixtures("in_cuda")(test)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "schedule, tokens", [("slot", 1), ("slot", 7), ("thin", 19), ("wide", 700)]
)
@pytest.mark.parametrize("name", RECIPES)
@in_cuda_on_hopper
def test_each_format(name, schedule, tokens, dtype):
    turn = list(RECIPES).index(name) + tokens + (dtype is torch.float16)
    sizes = [(1344, 192), (352, 320), (2880, 96)][turn % 3]
    layout, biases = LAYOUTS[turn % 5], turn % 2 == 0
    layer = QuantizedExperts.random(RECIPES[name], tokens, *sizes, 5, 2, dtype, layout, biases)
    layer.ids[1:2, 0] = 5
    layer.check(
        layer.run(schedule=schedule, finalize="owned" if schedule == "slot" else "separate")
    )


@pytest.mark.parametrize("choice", range(len(hopper.SHAPES)))
@pytest.mark.parametrize("name", KINDS)
@in_cuda_on_hopper
def test_each_tile_with_adapters(name, choice, monkeypatch):
    def tactic_for(case):
        tiles = {
            each: hopper.tiles(case.plan.spec, case.regime, each, case.gpu)
            for each in (Stage.UP, Stage.DOWN)
        }
        return replace(case.default, **{key: own[choice % len(own)] for key, own in tiles.items()})

    def branch(outputs, inputs):
        a, b = torch.randn(2, 3, 4, 24, max(inputs, outputs), device=DEVICE).half()
        return LowRank(a[..., :inputs] / inputs**0.5, b[..., :outputs].mT / 8, 0.5)

    monkeypatch.setattr(executor, "tactic_for", tactic_for)
    layer = QuantizedExperts.random(name, 430, 1088, 320, 4, 2, torch.float16, biases=True)
    lora = {"gate_up": branch(640, 1088)} | ({"down": branch(1088, 320)} if choice % 2 else {})
    given = dict(lora=lora, adapter_ids=torch.randint(-1, 3, (430,), device=DEVICE))
    layer.check(layer.run(schedule="wide", finalize="separate", **given), **given)


@pytest.mark.parametrize("schedule", ["slot", "thin"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["int8", "int4", "fp8", "mxfp4"])
@in_cuda_on_hopper
def test_every_byte_decodes_exactly(name, dtype, schedule):
    """One-hot inputs and an identity for the down projection make the result the weights."""
    stored = (torch.arange(256, device=DEVICE)[:, None] + torch.arange(32, device=DEVICE)).byte()
    if name == "fp8":
        stored = stored.masked_fill(stored % 128 == 127, 0).view(torch.float8_e4m3fn)
    stored = stored.view(torch.int8) if name == "int8" else stored
    scale = torch.full((1, 256, 2 if name == "mxfp4" else 1), 0.25, device=DEVICE)
    up = Quantized(stored[None], scale, name)
    x, down = (torch.eye(size, dtype=dtype, device=DEVICE) for size in (up.shape[2], 256))
    ids = torch.zeros(len(x), 1, dtype=torch.long, device=DEVICE)
    layer = QuantizedExperts(x, ids, None, (up,), down[None], "no_gate")
    out = layer.run(activation="identity", schedule=schedule, target="cuda")
    assert torch.equal(out.float(), up.dequantized()[0].T)


@in_cuda_on_hopper
@pytest.mark.parametrize("depth, allowed", [(4096, 0.02), (14336, 1e-3)])
def test_deep_sums_of_fp8_keep_their_precision(depth, allowed):
    """With no negative term, all that is cut off adds up."""
    layer = QuantizedExperts.random(
        ["fp8-token", None], 40, depth, 128, 2, 1, torch.float16, "no_gate"
    )
    layer.x.abs_()
    layer.gate_up[0].codes.view(torch.uint8).bitwise_and_(127)
    assert error(layer.run(schedule="thin", finalize="separate"), layer.expected()) < allowed


def case_of(layer, monkeypatch, **options):
    """On an H100, whatever runs the test."""
    calls = []
    monkeypatch.setattr(operator, "_evaluate", lambda *call: calls.append(call) or [None])
    layer.run(**{"arch": "sm_90", "finalize": "separate"} | options)
    ((runner, operands),) = calls
    return Case(runner.program, layouts_of(runner.named(operands)), REFERENCE_DEVICES["sm_90"], 1)


@pytest.mark.parametrize(
    "name, schedule, instruction",
    [
        ("mxfp4", "slot", "mma.sync"),
        ("fp8-block", "slot", "e4m3x2"),
        ("int4-zeros", "thin", "k16.f32.bf16.bf16"),
        ("fp8-block", "thin", "k32.f32.e4m3.e4m3"),
        ("w8a8-static", "thin", "k32.s32.s8.s8"),
    ],
)
def test_each_kind_of_product_compiles(name, schedule, instruction, monkeypatch):
    finalize = "owned" if schedule == "slot" else "separate"
    case = case_of(
        QuantizedExperts.random(name, 1, 1024, 512),
        monkeypatch,
        schedule=schedule,
        finalize=finalize,
    )
    (kernel,) = [k for k in executor.choose_kernels(*case) if k.name.endswith(("_up", "_slot"))]
    compiled = compile_cuda(kernel.source, kernel.file_name, 90)
    assert instruction in compiled.ptx and "serialized" not in compiled.log


@pytest.mark.parametrize(
    "name, hidden, options",
    [
        ("int4-awq", 160, {}),  # its zero points are floats
        ("int4", 176, {}),  # a row of 88 bytes
        ("int8", 160, {"transposed": True}),
        ("nvfp4-inputs", 160, {"arch": "sm_100"}),
    ],
)
def test_triton_takes_what_cuda_cannot(name, hidden, options, monkeypatch):
    layer = QuantizedExperts.random(name, hidden=hidden)
    assert case_of(layer, monkeypatch, schedule="thin", **options).default.target == "triton"
