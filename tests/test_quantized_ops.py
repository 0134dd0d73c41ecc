"""`ops.moe` with quantised weights: its errors, its plans, and the tools around it."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import moefuse
from moefuse import Plan
from moefuse.codegen.assembler import assemble
from moefuse.ir.device import REFERENCE_DEVICES, describe
from moefuse.ops import experts
from moefuse.passes.planner import make_plan
from moefuse.runtime.candidates import families
from moefuse.runtime.case import Case
from moefuse.runtime.executor import Launcher, choose_kernels
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.operator import read_plan
from moefuse.tuning.samples import Samples
from moefuse.tuning.trials import agrees
from tests.cases import candidates
from tests.quantized import FORMATS, FP8, QuantizedExperts
from tests.support import DEVICE, error

FP16 = torch.float16


def case_of(layer, gpu=None, **options):
    """With its operands. Nothing runs."""
    calls = []

    def record(operands, plan, extras):
        plan = read_plan(plan)
        calls.append((plan, operands.present() | dict(zip(plan.spec.extra_operands, extras))))  # noqa: B905
        return operands.x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "call_moe", record)
        layer.run(target="triton", **options)
    ((plan, tensors),), gpu = calls, gpu or describe(torch.device(DEVICE))
    return Case(
        make_plan(plan.spec, gpu, plan.options), layouts_of(tensors), gpu, len(layer.x)
    ), tensors


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


# gate_up is [3, 192, 160] here.
BAD_STACKS = [
    (
        "int4-zeros",
        dict(block=64),
        r"gate_up.scale must have shape \[3, 192, 3\] .* got \[3, 192, 5\]",
    ),
    ("int4-zeros", dict(block=24), "a group size must be -1 or a multiple of 16, got 24"),
    ("int4-zeros", dict(block=32.0), "block must be an int or a pair .* got 32.0"),
    ("int4-zeros", dict(zero=ones(3, 192)), r"zero must have shape \[3, 192, 5\] .* \[3, 192, 1\]"),
    ("int4-zeros", dict(zero=ones(3, 192, 5).int()), "zero must be torch.uint8 .* got torch.int32"),
    ("int4", dict(format="int8"), "gate_up.codes must be torch.int8, got torch.uint8"),
    ("int4", dict(format="int3"), "gate_up.format must be one of .* got 'int3'"),
    ("int4", dict(codes=ones(3, 192, 160).byte()), r"rows, 80\] for int4, got \[3, 192, 160\]"),
    ("int8", dict(scale=0.1), "gate_up.scale must be a tensor, got float"),
    ("int8", dict(scale=ones(3, 192).double()), "scale must be torch.float32 .* got torch.float64"),
    ("int8", dict(input_scale=ones()), "input_scale and input_block need `inputs`"),
    ("w8a8", dict(smoothing=ones(96)), r"smoothing must have shape \[1, 160\] .* got \[1, 96\]"),
    ("w8a8", dict(smoothing=ones()), r"smoothing must have shape \[1, 160\] .* got \[1, 1\]"),
    ("fp8-block", dict(input_block=64), "take a block of -1 or 128, got 64"),
    ("fp8-block", dict(input_block="128"), "input_block must be an int, got '128'"),
    ("fp8-block", dict(block=(64, 128)), r"must have shape \[3, 4, 2\] .* got \[3, 2, 2\]"),
    ("fp8-static", dict(input_scale=ones(2)), "input scales must be 1 or 3, got 2"),
    ("fp8-static", dict(input_scale=ones(0)), r"input_scale must be \[\] or \[E\], got \[0\]"),
    ("fp8-static", dict(zero=ones(3)), "zero points go with int8 or int4 weights, got fp8"),
    ("nvfp4", dict(swizzled=True), r"scale must have shape \[3, 3072\] .* got \[3, 1920\]"),
    ("nvfp4", dict(global_scale=ones(3, 3)), "global scales for each expert must be 1 or 2, got 3"),
    ("nvfp4", dict(scale=ones(3, 192, 10).byte()), "must be a float for nvfp4, got torch.uint8"),
]


@pytest.mark.parametrize("name, changes, message", BAD_STACKS)
def test_a_bad_stack_is_refused_before_any_launch(name, changes, message, launched):
    layer = QuantizedExperts.random(name)
    layer.gate_up = (layer.gate_up[0]._replace(**changes),)
    with pytest.raises((TypeError, ValueError), match=message):
        layer.run()
    assert not launched


@pytest.mark.parametrize(
    "name, keywords, message",
    [
        (
            "fp8-token",
            dict(out_dtype=None),
            "x in torch.float8_e4m3fn needs an out_dtype, got None",
        ),
        ("fp8-token", {}, "x_scale must be given just if x is FP8"),
        ("fp8-block", dict(x_scale=ones(5, 1)), r"shape \[..., 2\].* got \[..., 1\]"),
        ("int8", {}, "x in FP8 needs gate_up to be quantised with inputs='fp8'"),
        ("w4a8", {}, "x in FP8 cannot go with smoothing"),
    ],
)
def test_x_in_fp8_needs_what_gives_it_a_value(name, keywords, message):
    layer = QuantizedExperts.random(name)
    with pytest.raises((TypeError, ValueError), match=message):
        replace(layer, x=layer.x.to(FP8)).run(**{"out_dtype": FP16} | keywords)


def test_a_separate_gate_shares_the_format_and_the_inputs_of_up(by_definition):
    layer = QuantizedExperts.random("w8a8", layout="separate")
    gate, up = layer.gate_up
    layer.run()
    with pytest.raises(ValueError, match="give both the same smoothing"):
        replace(layer, gate_up=(gate._replace(smoothing=gate.smoothing * 2), up)).run()
    with pytest.raises(ValueError, match=r"one format, got dense weights and Format\(code="):
        replace(layer, gate_up=(gate.codes.bfloat16(), up)).run()


@pytest.mark.parametrize("name", FORMATS)
def test_the_definition_and_a_plan_that_survives_json(name, by_definition):
    layer = QuantizedExperts.random(name, dtype=torch.float32, biases=True, device="cpu")
    layer.check(layer.run(schedule="wide"))
    plan = case_of(layer, schedule="wide")[0].plan
    assert plan.spec.is_quantized and Plan.from_json(plan.to_json()) == plan


def overwrite(stack, other):
    for mine, theirs in zip(stack, other, strict=True):
        if torch.is_tensor(mine):
            mine.copy_(theirs)


@pytest.mark.parametrize("name", ["w4a8", pytest.param("fp8-block", marks=pytest.mark.gpu)])
def test_a_compiled_call_sees_codes_and_scales_that_were_overwritten(name, launched):
    layer, other = (QuantizedExperts.random(name, 3, 64, 32, 2, dtype=FP16) for _ in range(2))
    compiled = torch.compile(moefuse.ops.moe, backend="moefuse", fullgraph=True)
    layer.check(compiled(*layer.arguments))
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = compiled(*layer.arguments)
    for stacks in zip(layer.arguments[3:], other.arguments[3:], strict=True):
        overwrite(*stacks)
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.check(compiled(*layer.arguments))
    if DEVICE == "cuda":
        graph.replay()
        layer.check(replayed)
    assert launched.layers >= 2


@pytest.mark.parametrize("name", ["int4-awq", "fp8-token"])
def test_gradients_pass_through_the_definition(name, launched):
    """Rounding counts as the identity, so they are near those of the dense layer."""
    layer = QuantizedExperts.random(name, dtype=torch.float32)

    def dense(stack):
        smoothing = 1 if stack.smoothing is None else stack.smoothing[:, None]
        return stack.dequantized() * smoothing

    def gradient(*stacks):
        x = layer.x.clone().requires_grad_()
        moefuse.ops.moe(x, layer.ids, layer.weights, *stacks).sum().backward()
        return x.grad

    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are needed"):
        stacks = layer.arguments[3:]
        wrong = error(gradient(*stacks), gradient(*map(dense, stacks)))
    assert wrong < (0.06 if FORMATS[name].inputs else 1e-5) and not launched


@pytest.mark.parametrize(
    "name, schedule", [("int4-awq", "slot"), ("mxfp4", "thin"), ("fp8-block", "wide")]
)
def test_a_seeded_mix_of_choices_agrees_on_the_samples_of_the_profiler(name, schedule):
    layer = QuantizedExperts.random(name, 1 if schedule == "slot" else 5, 160, 32, 2, dtype=FP16)
    case, tensors = case_of(layer, schedule=schedule)
    chooser = random.Random(name)
    family = chooser.choice(families(case))
    tactic = replace(family.base, **{f: chooser.choice(each) for f, each in family.choices.items()})
    candidate = Launcher(case.plan, tensors, tactic)
    layer.check(candidate(tensors))
    first, second, *_ = Samples(case.plan, case.layouts, layer.x.device).calls(case.tokens)
    expected = Launcher(case.plan, first)(first)
    assert 0.01 < expected.float().std() < 100
    assert agrees(case, candidate(first), expected)
    assert not agrees(case, candidate(first | {"up_scale": second["up_scale"]}), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name, schedule", [("int4-zeros", "slot"), ("fp8-block", "wide")])
def test_every_candidate_is_right(name, schedule):
    layer = QuantizedExperts.random(name, 8 if schedule == "slot" else 243, 416, 192, dtype=FP16)
    case, tensors = case_of(layer, schedule=schedule)
    for tactic in candidates(case):
        layer.check(Launcher(case.plan, tensors, tactic)(tensors))


def test_dumped_kernels_run_by_themselves(tmp_path):
    paths = []
    for name, schedule in [("fp8-block", "thin"), (["nvfp4-swizzled-inputs", "int4-awq"], "slot")]:
        case, _ = case_of(QuantizedExperts.random(name, 4, 32, 16, 2), schedule=schedule)
        for kernel in choose_kernels(*case):
            paths.append(tmp_path / f"{len(paths)}_{kernel.file_name}")
            paths[-1].write_text(kernel.source)
    script = (
        "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *paths], text=True, cwd=tmp_path
    )
    assert printed.count("tensor(") == len(paths) == 8
    assert "nan" not in printed and "inf" not in printed


@pytest.mark.parametrize(
    "arch, name, calls, instruction",
    [
        ("sm_80", ["fp8-weights", "w8a8"], {"thin": 2}, "s32.s8.s8"),
        ("sm_89", "fp8-block", {"slot": 1, "wide": 4096}, "e4m3.e4m3"),
        ("sm_100", "nvfp4-inputs", {"thin": 2}, "kind::mxf4nvf4"),
    ],
)
def test_default_tiles_compile_and_fit(arch, name, calls, instruction, tmp_path):
    """sm_89 has 101,376 bytes of shared memory."""
    gpu, paths = REFERENCE_DEVICES[arch], []
    for schedule, tokens in calls.items():
        layer = QuantizedExperts.random(name, 1, 1024, 512, 8, 8)
        case, _ = case_of(layer, gpu, schedule=schedule)
        for kernel in choose_kernels(*case._replace(tokens=tokens)):
            if kernel.name.endswith(("up", "down", "up_inputs")):
                paths.append(tmp_path / schedule / kernel.file_name)
                paths[-1].parent.mkdir(exist_ok=True)
                paths[-1].write_text(kernel.source)
    assemble(paths, gpu.arch)
    for path in paths:
        used = json.loads(path.with_suffix(".json").read_text())
        assert used["shared_bytes"] <= gpu.shared_bytes, path
        assert used["stack_bytes"] <= 32, path
    assert instruction in paths[-1].with_suffix(".ptx").read_text()
