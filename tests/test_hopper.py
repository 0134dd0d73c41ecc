"""Hopper's CUDA sort and grouped GEMM. The cases of test_kernels.py also reach them on a GPU."""

import random
from dataclasses import replace

import pytest
import torch

from moefuse.codegen.cuda.geometry import Geometry
from moefuse.ir.definition import moe_definition
from moefuse.ir.device import describe
from moefuse.ir.spec import IdRule, Operands, Weighing
from moefuse.runtime import hopper
from moefuse.runtime.executor import Launcher
from tests.cases import case_of
from tests.support import DEVICE, Experts, assert_close, error

on_hopper = pytest.mark.skipif(
    DEVICE != "cuda" or describe(torch.device(DEVICE)).arch != 90, reason="needs a Hopper GPU"
)
pytestmark = [pytest.mark.gpu, on_hopper]


@pytest.fixture(autouse=True)
def in_cuda(chosen):
    yield
    gemms = [k for kernels in chosen for k in kernels if k.name.endswith(("_up", "_down"))]
    assert gemms and all(kernel.cuda for kernel in gemms)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_with_skewed_routing(seed):
    pick = random.Random(seed).choice
    experts, dtype = pick([1, 3, 40, 300]), pick([torch.bfloat16, torch.float16])
    sizes = (pick([1, 19, 333, 5000]), pick([8, 72, 520, 1096]), pick([8, 136, 328]), experts)
    layer = Experts.random(*sizes, min(experts, pick([1, 2, 5])), dtype, pick([True, False]))
    layer.ids[::2, 0] = experts - 1
    layout = ["gate_first", "up_first", "interleaved", "separate"][seed % 4]
    assert_close(layer.run(layout, seed % 8 < 4, schedule="wide"), layer.expected())


@pytest.mark.parametrize("shape", [hopper.FEW_ROWS, hopper.MANY_TILES])
def test_every_height_of_an_expert(shape):
    heights = torch.arange(370, device=DEVICE)
    layer = Experts.random(int(heights.sum()), 136, 72, len(heights), 1, torch.bfloat16)
    layer.ids[torch.randperm(len(layer.x)), 0] = torch.repeat_interleave(heights)
    case, tensors = case_of(layer, schedule="wide")
    up, down = (hopper.tile(shape, Geometry(depth, True), case.gpu) for depth in (136, 72))
    out = Launcher(case.plan, tensors, replace(case.default, up=up, down=down))(tensors)
    expected = layer.expected(torch.mul)
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.parametrize(
    "changes",
    [
        dict(weighing=Weighing.INPUT, ids_below=IdRule.WRAP),
        dict(weighing=Weighing.ACTIVATION, ids_below=IdRule.CLAMP, ids_above=IdRule.CLAMP),
        dict(),
    ],
)
@pytest.mark.parametrize("tokens", [50, 3000])
def test_weighing_and_ids_out_of_range(changes, tokens):
    layer = Experts.random(tokens, 72, 40, 6, 3, torch.bfloat16, biases=True)
    layer.ids[:3] = torch.tensor([[-1, 6, 1_000_000], [2**32 + 1, -(2**40), -6], [-7, 0, 5]])
    case, tensors = case_of(layer, True, schedule="wide")
    plan = replace(case.plan, spec=replace(case.plan.spec, **changes))
    out, expected = Launcher(plan, tensors)(tensors), moe_definition(plan.spec, Operands(**tensors))
    assert error(out, expected) < 0.012 and error(out[:3], expected[:3]) < 0.012


def test_every_slot_dropped_and_the_most_experts():
    layer = Experts.random(600, 16, 8, 4096, 2, torch.bfloat16)
    layer.ids = layer.ids.short()
    assert_close(layer.run(schedule="wide"), layer.expected())
    layer.ids.fill_(-1)
    assert not layer.run(schedule="wide").any()


def test_many_short_jobs_give_the_same_bits_each_time():
    layer = Experts.random(20_000, 2048, 64, 16, 4, torch.bfloat16)
    first = layer.run()
    assert_close(first, layer.expected())
    assert all(torch.equal(first, layer.run()) for _ in range(20))
