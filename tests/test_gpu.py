"""What only a real GPU can show: sizes past 32 bits, streams, CUDA graphs and the allocator."""

import dataclasses
import gc

import pytest
import torch
import transformers

import moefuse
from moefuse.cli.shapes import SHAPES
from moefuse.ir.device import REFERENCE_DEVICES, describe
from tests.support import SCHEDULES, Experts, assert_close, error, tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def release_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("schedule", ["thin", "wide"])
def test_activations_past_two_to_the_31(schedule):
    layer = Experts.random(56_000, 7168, 64, 16, 8, torch.bfloat16)
    out = layer.run(schedule=schedule)
    last = dataclasses.replace(
        layer, **{n: getattr(layer, n)[-64:] for n in ("x", "ids", "weights")}
    )
    assert_close(out[-64:], last.expected())
    assert out.isfinite().all()


def test_weights_past_two_to_the_32():
    layer = Experts.random(40, 4096, 1024, 512, 3, torch.bfloat16)
    layer.ids[:] = torch.tensor([255, 256, 511])
    arguments, expected = layer.arguments, layer.expected()
    for schedule in SCHEDULES:
        assert_close(moefuse.ops.moe(*arguments, schedule=schedule), expected)


@pytest.mark.parametrize(
    "name", [name for name in SHAPES if name != "mixtral" and "shared" not in name]
)
def test_real_shapes_at_uneven_token_counts(name):
    (hidden, width, experts, top_k, _), transposed = SHAPES[name], SHAPES[name].transposed
    for tokens in (1, 3, 37, 200, 1500):
        layer = Experts.random(tokens, hidden, width, experts, top_k, torch.bfloat16, transposed)
        out = layer.run("interleaved" if transposed else "gate_first", transposed)
        assert_close(out, layer.expected())


def test_a_cuda_graph_survives_larger_calls_and_an_emptied_cache():
    small = Experts.random(1, 512, 256, 16, 4, torch.bfloat16)
    arguments = small.arguments
    moefuse.ops.moe(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moefuse.ops.moe(*arguments)
    large = Experts.random(8192, 512, 256, 16, 4, torch.bfloat16)
    assert_close(large.run(), large.expected())
    del large
    torch.compiler.reset()
    torch.cuda.empty_cache()
    bystanders = [torch.full((2**size,), 7.0, device="cuda") for size in range(6, 24)]
    small.ids.copy_(15 - small.ids)
    graph.replay()
    assert_close(out, small.expected())
    assert all((tensor == 7).all() for tensor in bystanders)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_side_stream_and_no_host_synchronisation(schedule):
    layer, stream = Experts.random(33, 256, 128, dtype=torch.bfloat16), torch.cuda.Stream()
    x, *others = layer.arguments
    moefuse.ops.moe(x, *others, schedule=schedule)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            out = moefuse.ops.moe(late.copy_(x), *others, schedule=schedule)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_close(out, layer.expected())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_back_to_back_layers_wait_for_each_other(schedule):
    layer = Experts.random(16, 1024, 512, 8, 4, torch.bfloat16)
    x, *others = layer.arguments

    def chain(after_each):
        out = x
        for _ in range(6):
            out = moefuse.ops.moe(out, *others, activation="identity", schedule=schedule)
            after_each()
        return out

    others[2] = layer.up
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_peak_memory_is_the_planned_workspace_and_the_result(tokens):
    arguments = Experts.random(tokens, 512, 256, 16, 4, torch.bfloat16).arguments
    plan = moefuse.explain(lambda *given: moefuse.ops.moe(*given), *arguments).fused[0].plan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = moefuse.ops.moe(*arguments)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before == plan.workspace_bytes(tokens) + out.nbytes


@pytest.mark.parametrize("schedule", ["thin", "wide"])
def test_tf32_follows_the_setting_of_torch(schedule):
    layer = Experts.random(200, 512, 256)
    assert error(layer.run(schedule=schedule), layer.expected()) < 3e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert 3e-5 < error(layer.run(schedule=schedule), layer.expected()) < 5e-3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_with_cuda_graphs(family, mode, launched):
    launched.keeps_values = False
    block = tiny_model(family, "batched_mm", layers=1).model.layers[0].mlp
    compiled = torch.compile(block, backend="moefuse", mode=mode, dynamic=True)
    for _ in range(5):
        x = torch.randn(1, 4, 32, device="cuda")
        actual, expected = compiled(x), block(x)
        assert_close(*(each[0] if family == "gpt_oss" else each for each in (actual, expected)))
    assert launched.layers == 2  # one warm-up and one capture; the other calls were replays


def test_generate_with_a_static_cache(launched):
    launched.keeps_values = False
    model, prompt = tiny_model("mixtral"), torch.randint(64, (1, 6), device="cuda")
    settings = dict(max_new_tokens=8, min_new_tokens=8, do_sample=False, use_cache=True)
    expected = model.generate(prompt, **settings)
    config = transformers.CompileConfig(backend="moefuse")
    actual = model.generate(
        prompt, cache_implementation="static", compile_config=config, **settings
    )
    assert torch.equal(actual, expected)
    assert launched.layers >= 2


def test_the_card_is_described_near_its_reference():
    card = describe(torch.device("cuda"))
    reference = REFERENCE_DEVICES[f"sm_{card.arch}"]
    assert card.shared_bytes == reference.shared_bytes
    assert 0.3 < card.bytes_per_us / reference.bytes_per_us < 2
