"""The slot schedule in CUDA C++. It is compiled everywhere, and run where there is a GPU."""

import functools
import json
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.codegen.assembler import assemble
from moefuse.codegen.cuda.compiler import compile_cuda
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.options import Options
from moefuse.ir.spec import IdRule, Weighing
from moefuse.passes.planner import make_plan
from moefuse.runtime import executor
from moefuse.runtime.candidates import families
from moefuse.runtime.case import Case
from moefuse.runtime.operator import MOE
from tests import routers, test_shared
from tests.routers import ROUTERS, routed, router_inputs
from tests.support import DEVICE, DTYPES, Experts, assert_close, fused, spec_of
from tests.test_ahead_of_time import LAYERS, layouts_for
from tests.test_kernels import LAYOUTS
from tests.test_routers import assert_same_routing

BF16 = torch.bfloat16
SLOT = {"target": "cuda", "schedule": "slot"}
gpu = pytest.mark.gpu


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_it_compiles_and_fits(arch, tmp_path):
    card, paths = REFERENCE_DEVICES[arch], {}
    for name, tokens in {"qwen3": 1, "gpt-oss": 2, "float32": 9, "odd": 3, "formula": 1}.items():
        spec, transposed, *_ = LAYERS[name]
        plan = make_plan(spec, card, Options(**SLOT))
        (kernel,) = executor.choose_kernels(plan, layouts_for(spec, transposed), card, tokens)
        paths[name] = tmp_path / f"{name}.cu"
        paths[name].write_text(kernel.source)
    assemble(list(paths.values()), card.arch)
    used = {name: json.loads(path.with_suffix(".json").read_text()) for name, path in paths.items()}
    assert all(0 < each["shared_bytes"] <= card.shared_bytes for each in used.values())
    assert used["qwen3"]["stack_bytes"] <= 16


@pytest.mark.parametrize(
    "name, arch",
    [("groups by three best", "sm_80"), ("two rounds", "sm_90"), ("masked", "sm_120")],
)
def test_a_dump_holds_one_file_for_the_router_and_the_experts(name, arch, tmp_path):
    def layer(x, matrix, bias, shared):
        ids, weights = ROUTERS[name](functional.linear(x, matrix), bias)
        y = moefuse.ops.moe(x, ids, weights, *experts)
        return test_shared.gated(y, shared | {"x": x})

    x, matrix, bias, *experts = router_inputs(2, 160, BF16)
    given = (x, matrix, bias, test_shared.tensors(2, BF16))
    moefuse.dump(layer, given, tmp_path, options={**SLOT, "arch": arch})
    (source,) = tmp_path.glob("plan_0/tokens_*/*.cu")
    assert not list(tmp_path.glob("**/*.py"))
    assert all(part in source.read_text() for part in ("= row_largest<", "struct Shared {"))
    assert f".target {arch}" in source.with_suffix(".ptx").read_text()
    report = json.loads(source.with_suffix(".json").read_text())
    assert (report["arch"], report["warps"]) == (arch, 8)


def test_an_empty_log_is_not_written_into_a_shared_bytes_object():
    assert compile_cuda("__global__ void kernel() {}", "kernel.cu", 90).log == ""
    assert [bytes([number])[0] for number in range(256)] == list(range(256))
    assert b"a b".split(b"a")[1][0] == ord(" ")


def test_the_target_decides_the_kernels_and_the_candidates():
    spec, card = spec_of(2048, 768, 128, 8), REFERENCE_DEVICES["sm_90"]
    layouts, sizes = layouts_for(spec, False), (1, 2, 3, 4, 5, 300, 20_000)
    for target, offered in {"cuda": {"cuda"}, "triton": {"triton"}}.items():
        plan = make_plan(spec, card, Options(target=target))
        kernels = {k for t in sizes for k in executor.choose_kernels(plan, layouts, card, t)}
        in_cuda = {bool(kernel.cuda) for kernel in kernels if kernel.name != "moe_combine"}
        assert in_cuda == {target == "cuda"}
        assert {each.base.target for each in families(Case(plan, layouts, card, 1))} == offered
    either = Case(make_plan(spec, card, Options()), layouts, card, 1)
    assert {each.base.target for each in families(either)} == {"cuda", "triton"}


def test_options_for_which_there_is_no_cuda_kernel_are_refused():
    with pytest.raises(ValueError, match="target='cuda' cannot go with finalize='scatter'"):
        Experts.random().run(target="cuda", finalize="scatter")
    with pytest.raises(ValueError, match="target='cuda' cannot go with schedule='wide'"):
        Experts.random(dtype=torch.float32).run(target="cuda", schedule="wide")


def test_without_a_gpu_the_interpreter_runs_the_triton_kernels(launched):
    layer = Experts.random()
    assert_close(layer.run(target="cuda"), layer.expected())
    assert launched == (["moe_slot"] if DEVICE == "cuda" else ["moe_slot_up", "moe_slot_down"])


def run(layer, *arguments, **keywords):
    return layer.run(*arguments, **SLOT, **keywords)


@gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_biases(layout, transposed, launched):
    layer = Experts.random(7, 72, 40, 4, 3, BF16, biases=True)
    ungated = [lambda gate, up: functional.silu(up)] if layout == "no_gate" else []
    assert_close(run(layer, layout, transposed), layer.expected(*ungated))
    assert launched == ["moe_slot"]


@gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_in_every_dtype(seed):
    pick = random.Random(seed).choice
    experts = pick([1, 3, 8, 70])
    sizes = (pick([1, 2, 3, 19]), pick([1, 7, 64, 130, 1025]), pick([1, 24, 129, 520]), experts)
    top_k = min(experts, pick([1, 2, 5, 40]))
    layer = Experts.random(*sizes, top_k, DTYPES[seed % 3], biases=pick([True, False]))
    layer.weights = pick([layer.weights, None])
    assert_close(run(layer, pick(LAYOUTS[:4]), pick([True, False])), layer.expected())


@gpu
def test_ids_out_of_range_add_exactly_nothing_and_a_nan_stays_in_its_token():
    layer = Experts.random(6, experts=8, top_k=3, biases=True)
    layer.ids[0] = torch.tensor([-1, 8, 1_000_000])
    layer.ids[1, 1], layer.ids[2, 0] = 2**32 + 1, -(2**40)
    layer.weights[0] = layer.x[5, 3] = torch.nan
    out = run(layer)
    assert not out[0].any()
    assert out[5].isnan().all()
    assert_close(out[:5], layer.expected()[:5])


@gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"ids_below": IdRule.WRAP, "ids_above": IdRule.CLAMP, "weighing": Weighing.INPUT},
        {"ids_below": IdRule.CLAMP, "weighing": Weighing.ACTIVATION},
    ],
)
def test_id_rules_and_weighings_agree_with_triton(changes):
    layer = Experts.random(3, biases=True)
    layer.ids[:] = torch.tensor([[-1, 6], [-7, 2], [-6, 99]])
    up_bias = torch.cat([layer.gate_bias, layer.up_bias], 1)
    x, ids, weights, up, down = layer.arguments
    biases = {"gate_up_bias": up_bias, "down_bias": layer.down_bias}
    report = moefuse.explain(lambda: moefuse.ops.moe(x, ids, weights, up, down, **biases))
    spec, results = replace(report.plans[0].spec, **changes), []
    for target in ("cuda", "triton"):
        plan = make_plan(spec, report.plans[0].device, Options(target=target, schedule="slot"))
        operands = (x, ids, up, down, weights, None, up_bias, None, layer.down_bias, None)
        results.append(MOE(*operands, plan.to_json()))
    assert_close(*results)


@gpu
def test_strided_and_misaligned_weights_and_a_float32_result():
    layer = Experts.random(dtype=BF16)
    layer.gate, layer.up, layer.down = (
        functional.pad(each, (1, 2), value=torch.nan)[..., 1:-2]
        for each in (layer.gate, layer.up, layer.down)
    )
    layer.ids = layer.ids.to(torch.int8)
    out = run(layer, "separate", out_dtype=torch.float32)
    assert out.dtype is torch.float32
    assert_close(out, layer.expected(), BF16)


@gpu
@pytest.mark.parametrize("name", ROUTERS)
def test_ids_weights_and_logits_are_those_of_the_source(name, launched):
    turn = list(ROUTERS).index(name)
    given = router_inputs([5, 1, 3][turn % 3], [20, 160][turn // 2 % 2], DTYPES[turn % 2 * 2])
    function = routed(ROUTERS[name])
    assert_same_routing(fused(function, *given, **SLOT)(*given), function(*given))
    assert launched[0] == "moe_slot"


@gpu
@pytest.mark.parametrize(
    "project",
    [
        lambda x, matrix: functional.linear(x.float(), matrix.float() / 2),
        lambda x, matrix: x @ matrix.T.contiguous(),
        lambda x, matrix: x[:, 4:28],
    ],
)
def test_ways_to_make_the_logits(project, launched):
    function, given = routed(routers.renormalised, project), router_inputs(6, 24, BF16)
    assert_same_routing(fused(function, *given, **SLOT)(*given), function(*given))
    assert launched[0] == "moe_slot"


@gpu
def test_ties_take_the_lowest_ids_and_a_row_of_nan_gets_valid_ones():
    function = routed(functools.partial(routers.renormalised, k=6))
    given = router_inputs(4, 384, BF16)
    given[0][0], given[0][1] = 0, math.nan
    ids = fused(function, *given, **SLOT)(*given)[1]
    assert ids[:2].tolist() == [[0, 1, 2, 3, 4, 5]] * 2
    assert torch.equal(ids[2:], function(*given)[1][2:])


@gpu
@pytest.mark.parametrize("name", test_shared.EPILOGUES)
def test_shared_experts_and_epilogues(name, launched):
    after, given = test_shared.EPILOGUES[name][0], test_shared.tensors()
    module = fused(test_shared.layer(after), given, **SLOT)
    assert_close(module(given), test_shared.exact(after, given))
    assert launched == ["moe_slot"]


@gpu
@pytest.mark.parametrize("tokens, transposed", [(1, False), (3, False), (9, False), (1, True)])
def test_layers_that_fill_the_gpu(tokens, transposed):
    layer = Experts.random(tokens, 2048, 768, 16, 8, BF16, biases=transposed)
    out = run(layer, "interleaved" if transposed else "gate_first", transposed)
    assert_close(out, layer.expected())


@gpu
def test_weights_past_two_to_the_32():
    layer = Experts.random(2, 4096, 1024, 512, 3, BF16)
    layer.ids[:] = torch.tensor([255, 256, 511])
    assert_close(run(layer), layer.expected())


@gpu
@pytest.mark.parametrize("captured", [False, True])
def test_chains_of_layers_on_two_streams_give_the_same_bits_each_time(captured):
    layer = Experts.random(2, 1024, 512, 16, 8, BF16)
    x, ids, weights, _, down = layer.arguments
    options = {"activation": "identity", **SLOT}

    def chain(after_each=lambda: None):
        out = x
        for _ in range(6):
            out = moefuse.ops.moe(out, ids, weights, layer.up, down, **options)
            after_each()
        return out

    def replaying():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = chain()
        return lambda: graph.replay() or out.clone()

    expected, results = chain(torch.cuda.synchronize), []
    calls = {torch.cuda.Stream(): replaying() if captured else chain for _ in range(2)}
    for _ in range(20):
        for stream, call in calls.items():
            with torch.cuda.stream(stream):
                results.append(call())
    torch.cuda.synchronize()
    assert all(torch.equal(each, expected) for each in results)
