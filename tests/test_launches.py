"""The host's side of a call: what reaches the driver, from which thread and on which GPU."""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as cuda
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import moefuse
from moefuse.codegen.assembler import compile_entry
from moefuse.codegen.launch import CudaLaunch, TensorMap
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.options import Options
from moefuse.passes.planner import make_plan
from moefuse.runtime import driver, executor, launcher, loader, operator
from moefuse.runtime.values import Frame, Values
from moefuse.runtime.workspace import View
from tests.support import DEVICE, Experts, assert_close, error, spec_of, tiny_model

BF16 = torch.bfloat16


class RecordingDriver:
    """The driver's own types, with calls that only succeed."""

    def __init__(self):
        self.launches, self.maps = [], {}

    def __getattr__(self, name):
        is_call = re.match("cu[A-Z]", name)
        return (lambda *_: (cuda.CUresult.CUDA_SUCCESS, 1)) if is_call else getattr(cuda, name)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, *_):
        encoded = cuda.CUtensorMap()
        self.maps[encoded.getPtr()] = address
        return cuda.CUresult.CUDA_SUCCESS, encoded

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        self.launches.append((int(config.hStream), parameters))
        return (cuda.CUresult.CUDA_SUCCESS,)

    def passed(self, launch, count):
        """Each parameter as a number. A tensor map gives the address that it describes."""
        pointers = (ctypes.c_uint64 * count).from_address(self.launches[launch][1])
        return [self.maps.get(p) or ctypes.c_uint64.from_address(p).value for p in pointers]


def test_a_launch_passes_this_calls_addresses_and_each_thread_has_its_own(monkeypatch):
    monkeypatch.setattr(driver, "driver", recorder := RecordingDriver())
    monkeypatch.setattr(driver, "_context", driver._context.__wrapped__)
    frame = Frame(5, {"x": 0, "up": 1}, {"mid": View(BF16, (5, 8), 512)})
    parameters = ("tokens", "x", 7, TensorMap("up", (64, 8), (64,), (64, 8), 16), "mid")
    function = driver.CudaFunction(b"", "kernel", 0, 0)
    launch = driver.Launch(function, CudaLaunch(parameters, 1, 32), frame)
    with ThreadPoolExecutor(1) as other:
        launch(Values(frame, (), [1000, 2000, 3000]), 11)
        other.submit(launch, Values(frame, (), [4000, 2000, 6000]), 12).result()
        assert recorder.passed(0, 5) == [5, 1000, 7, 2032, 3512]
        assert recorder.passed(1, 5) == [5, 4000, 7, 2032, 6512]
    assert len(recorder.maps) == 1
    launch(Values(frame, (), [1000, 8000, 3000]), 0)
    assert recorder.passed(2, 5) == [5, 1000, 7, 8032, 3512]
    assert [stream for stream, _ in recorder.launches] == [11, 12, 0]
    driver._encoded.cache_clear()


def check_parameters_against_ptx():
    plan = make_plan(
        spec_of(256, 64, 2, 2),
        REFERENCE_DEVICES["sm_90"],
        Options(schedule="wide", finalize="separate", target="triton"),
    )
    dtypes, shapes = {"ids": torch.int64}, plan.operand_shapes(512)
    tensors = {name: torch.empty(s, dtype=dtypes.get(name, BF16)) for name, s in shapes.items()}
    with (
        mock.patch.object(loader, "Launch") as made,
        mock.patch.object(launcher, "load", wraps=loader.load) as loads,
    ):
        executor.Launcher(plan, tensors)
    maps = 0
    for launch, load in zip(made.call_args_list, loads.call_args_list, strict=True):
        ptx = compile_entry(loader.load(*load.args).module, 90).asm["ptx"]
        declared = re.findall(r"\.param (.*)_param_\d+", ptx.partition(".entry")[2].split(")")[0])
        for text, given in zip(declared, launch.args[1].parameters, strict=True):
            assert (".b8" in text) == isinstance(given, TensorMap)
            assert ".ptr" in text or not isinstance(given, str)
            assert ".u32" not in text or given < 2**31
            maps += isinstance(given, TensorMap)
    assert maps == 4


def test_compiled_triton_kernels_declare_the_parameters_that_they_are_passed():
    script = f"from {__name__} import *; check_parameters_against_ptx()"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)


def test_inductors_code_skips_the_dispatcher_even_in_a_subgraph(launched):
    layer = Experts.random(2)

    def function(flag, *given):
        return torch.cond(flag, moefuse.ops.moe, lambda *given: given[0].clone(), given)

    compiled = torch.compile(function, backend="moefuse")
    flag = torch.tensor(True, device=DEVICE)
    assert_close(compiled(flag, *layer.arguments), layer.expected())
    with mock.patch.object(torch.ops.moefuse.moe, "default", side_effect=AssertionError):
        assert_close(compiled(flag, *layer.arguments), layer.expected())
    assert launched.layers == 2


def test_an_eager_call_is_seen_by_whatever_watches_the_dispatcher():
    given = Experts.random(1).arguments
    graph = make_fx(lambda *tensors: moefuse.ops.moe(*tensors))(*given).graph
    assert graph.find_nodes(op="call_function", target=operator.MOE)
    formulas = {torch.ops.moefuse.moe: lambda *_, **__: 5}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        moefuse.ops.moe(*given)
    assert counter.get_total_flops() == 5


@pytest.mark.parametrize("change", ["module", "hook", "forward", "gate"])
def test_a_prepared_model_notices_that_its_silu_was_changed(change):
    model = tiny_model("mixtral", layers=1)
    block, x = model.model.layers[0].mlp, torch.randn(1, 1, 32, device=DEVICE)
    moefuse.prepare(model)
    experts, before = block.experts, block(x)
    if change == "module":
        experts.act_fn = torch.nn.ReLU()
    elif change == "hook":
        experts.act_fn.register_forward_hook(lambda module, given, out: 2 * out)
    elif change == "forward":
        experts.act_fn.forward = torch.tanh
    else:
        experts._apply_gate = lambda both: both.chunk(2, -1)[0].relu()
    actual = block(x)
    model.config._experts_implementation = "batched_mm"
    assert_close(actual, block(x))
    assert error(actual, before) > 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_threads_share_a_layer_on_streams_of_their_own(tokens):
    layers = [Experts.random(tokens, 256, 128, 4, 2, BF16) for _ in range(4)]
    calls = [layer.arguments for layer in layers]
    expected = [moefuse.ops.moe(*call) for call in calls]
    torch.cuda.synchronize()

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([moefuse.ops.moe(*call) for _ in range(200)]).cpu()

    with ThreadPoolExecutor(len(calls)) as pool:
        for results, wanted in zip(pool.map(repeat, calls), expected, strict=True):
            assert (results == wanted.cpu()).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
@pytest.mark.parametrize("tokens", [1, 300])
def test_tensors_on_another_gpu_than_the_current_one(tokens):
    layer = Experts.random(tokens, 256, 128, 4, 2, BF16)
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        out = moefuse.ops.moe(*(each.to(device) for each in layer.arguments))
        assert out.device == torch.device(device)
        assert torch.cuda.current_device() == 0
        assert_close(out.to("cuda:0"), layer.expected())
