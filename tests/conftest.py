import functools
import gc
import os
import shutil

import pytest
import torch
from torch._export import utils as export_utils

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

from moefuse import torch_internals
from moefuse.ir.spec import MoeSpec
from moefuse.runtime import decoding, executor, launcher, loader, operator, step_operator
from tests import interpreter
from tests.emulation import Emulated

interpreter.quicken()
# Each export walks the dispatcher's table some forty times, for C++ operators that never change.
export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # or its threads spin on the cores of the other workers


def pytest_collection_finish():
    """A full collection would else walk all of torch and transformers, every few seconds."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as failure:
        if "InvalidCxxCompiler" in str(failure):
            pytest.skip("Inductor needs a C++ compiler")
        raise


@pytest.fixture(autouse=True, scope="session")
def no_tactics_of_the_user(tmp_path_factory):
    os.environ["MOEFUSE_TACTICS"] = str(tmp_path_factory.mktemp("tactics"))


def poisoning_allocator(*description):
    """Its tensors hold NaN in every float dtype."""
    allocate = torch_internals.allocator(*description)

    def poisoned():
        tensor = allocate()
        tensor.view(torch.uint8).fill_(0xFF)
        return tensor

    return poisoned


launcher.allocator = poisoning_allocator


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    operator.warn_of_gradients.cache_clear()
    with torch.no_grad():
        yield


class Launches(list):
    """The names of the kernels that ran. `values` are the tensors that the last one could see."""

    values = None
    keeps_values = True  # Inductor's CUDA graphs object to a workspace that outlives its call

    @property
    def layers(self):
        return sum(name.endswith("_down") or name == "moe_slot" for name in self)


@pytest.fixture
def launched(monkeypatch):
    launches, launch = Launches(), loader.LoadedKernel.launch

    def recording(kernel, values, stream):
        launches.append(kernel.name)
        launches.values = values if launches.keeps_values else None
        launch(kernel, values, stream)

    monkeypatch.setattr(loader.LoadedKernel, "launch", recording)
    return launches


@pytest.fixture
def chosen(monkeypatch):
    """The kernels of each kind of call that the runtime prepares from here on."""
    lists, choose = [], executor.choose_kernels

    def recording(*arguments):
        lists.append(choose(*arguments))
        return lists[-1]

    monkeypatch.setattr(executor, "choose_kernels", recording)
    operator.reload_tactics()
    yield lists
    operator.reload_tactics()


@pytest.fixture
def by_definition(monkeypatch):
    """On a CPU, operators run their PyTorch definitions, far quicker than the interpreter."""
    monkeypatch.setattr(operator, "interpreting", lambda: False)


@pytest.fixture
def ran(monkeypatch, by_definition):
    """The LoRA branches of each fused layer that ran."""
    calls, evaluate = [], operator._evaluate

    def recording(executor, operands):
        if isinstance(spec := getattr(executor.program, "spec", None), MoeSpec):
            calls.append(sorted(map(str, spec.branches)))
        return evaluate(executor, operands)

    monkeypatch.setattr(operator, "_evaluate", recording)
    return calls


@pytest.fixture(params=["definition", "triton", "cuda"])
def way(request, monkeypatch, tmp_path_factory):
    """The options of a step of decoding. Without a GPU, the CUDA kernel is emulated."""
    if request.param == "definition":
        if torch.cuda.is_available():
            pytest.skip("a GPU runs the kernels")
        monkeypatch.setattr(operator, "interpreting", lambda: False)
    elif request.param == "cuda" and not torch.cuda.is_available():
        if not shutil.which("g++"):
            pytest.skip("emulating CUDA needs g++")
        emulated = functools.partial(Emulated, folder=tmp_path_factory.getbasetemp())
        monkeypatch.setattr(decoding, "interpreting", lambda: False)
        monkeypatch.setattr(loader, "_CudaKernel", lambda kernel, *_: emulated(kernel))
    step_operator._executor.cache_clear()
    yield {"target": "triton"} if request.param == "triton" else {}
    step_operator._executor.cache_clear()
