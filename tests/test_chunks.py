"""`max_workspace_bytes`: the chunk that the planner finds, and calls that run in chunks."""

import re

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.ir.chunks import GRAIN, split
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.passes.planner import make_plan
from moefuse.report import plan_text
from moefuse.runtime import operator
from tests import routers, test_shared
from tests.routers import routed, router_inputs
from tests.support import Experts, assert_close, fused, spec_of

BF16, MIB = torch.bfloat16, 2**20
QWEN3, MIXTRAL = spec_of(2048, 768, 128, 8), spec_of(4096, 14336, 8, 2)


def plan_of(spec, **options):
    return make_plan(spec, REFERENCE_DEVICES["sm_90"], Options(**options))


def plan_in(module):
    return module.meta["moefuse"].fused[0].plan


@pytest.mark.parametrize("spec, limit", [(QWEN3, 256 * MIB), (QWEN3, MIB), (MIXTRAL, 30 * MIB)])
def test_the_chunk_is_the_largest_that_fits(spec, limit):
    free, plan = plan_of(spec), plan_of(spec, max_workspace_bytes=limit)
    most = plan.chunk_tokens
    assert max(map(free.workspace_bytes, range(most + 1, most + GRAIN + 1))) > limit
    assert plan.workspace_bytes(most) == free.workspace_bytes(most)
    for tokens in (1, 17, most - 1, most, most + 1, 2 * most + 5, 16384, 100_003):
        assert 0 < plan.workspace_bytes(tokens) <= limit
    assert Plan.from_json(plan.to_json()) == plan
    assert f"chunks of at most {most:,} tokens" in plan_text(plan)
    assert "and up" not in plan_text(plan)


def test_chunks_are_balanced_and_aligned():
    assert list(map(len, split(4097, 4096))) == [2064, 2033]
    for tokens in range(1, 400):
        chunks = split(tokens, 48)
        assert [row for chunk in chunks for row in chunk] == list(range(tokens))
        assert len(chunks) == -(-tokens // 48)
        assert all(chunk.start % GRAIN == 0 and len(chunk) <= 48 for chunk in chunks)


def test_a_limit_that_is_too_small_names_the_least_that_works():
    with pytest.raises(ValueError, match="max_workspace_bytes must be at least") as refusal:
        plan_of(QWEN3, max_workspace_bytes=1000)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert plan_of(QWEN3, max_workspace_bytes=least).chunk_tokens == GRAIN
    with pytest.raises(ValueError, match=f"at least {least} "):
        plan_of(QWEN3, max_workspace_bytes=least - 1)


@pytest.mark.parametrize("limit", [0, -1, 1e9, "1GB", True])
def test_a_limit_must_be_a_positive_int(limit):
    with pytest.raises((TypeError, ValueError), match="max_workspace_bytes must be"):
        Options(max_workspace_bytes=limit)


@pytest.mark.parametrize(
    "finalize, dtype, width",
    [("separate", BF16, 64), ("scatter", BF16, 64), ("scatter", torch.float32, 288)],
)
def test_a_call_in_chunks(finalize, dtype, width, launched):
    layer, options = Experts.random(37, 27, width, 3, 1, dtype), {"finalize": finalize}
    layer.ids = layer.ids.to(torch.int8)
    limit = plan_of(spec_of(27, width, 3, 1, dtype), **options).workspace_bytes(GRAIN)
    assert_close(layer.run(**options, max_workspace_bytes=limit), layer.expected())
    assert launched.layers == 3
    assert launched.values["mid"].untyped_storage().nbytes() <= limit
    assert all(launched.values[name].data_ptr() % 16 == 0 for name in ("x", "ids", "out"))


def test_a_routers_workspace_counts_and_its_results_are_chunked(launched):
    function, given = routed(routers.biased_sigmoid), router_inputs(21)
    limit = plan_in(fused(function, *given, schedule="wide")).workspace_bytes(GRAIN)
    module = fused(function, *given, schedule="wide", max_workspace_bytes=limit)
    actual = module(*given)
    assert launched.count("moe_route") == launched.layers == 2
    assert launched.values["logits"].untyped_storage().nbytes() == limit
    for ours, theirs in zip(actual, function(*given), strict=True):
        assert_close(ours, theirs, torch.float32)


def test_a_router_that_stays_apart_keeps_to_the_limit(launched):
    given = router_inputs(40)
    options = {"max_workspace_bytes": 40_000}
    report = moefuse.explain(
        routed(routers.renormalised), *[t.to("meta") for t in given], options=options
    )
    outputs = operator.ROUTE(given[:2], report.fused[0].router.to_json())
    (ids,) = (each for each in outputs if not each.is_floating_point())
    assert torch.equal(ids, routers.renormalised(functional.linear(*given[:2]), None)[0])
    assert launched.count("moe_route") == 3


@pytest.mark.parametrize("sharing", [pytest.param("fold", marks=pytest.mark.gpu), "overlap"])
def test_shared_experts_and_addends_are_chunked(sharing, launched):
    def after(y, t):
        return (test_shared.gated(y, t) + t["residual"] * t["columns"],)

    given, options = test_shared.tensors(19), {"sharing": sharing, "schedule": "wide"}
    function = test_shared.layer(after)
    limit = plan_in(fused(function, given, **options)).workspace_bytes(GRAIN)
    module = fused(function, given, **options, max_workspace_bytes=limit)
    (actual,) = module(given)
    assert plan_in(module).spec.shared
    assert launched.layers == 2
    assert_close(actual, function(given)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 5003])
def test_peak_memory_keeps_to_the_limit(tokens):
    def function(x, matrix, gate_up, down):
        ids, weights = routers.renormalised(functional.linear(x, matrix), None)
        return moefuse.ops.moe(x, ids, weights, gate_up, down)

    layer = Experts.random(tokens, 512, 256, 16, 3, BF16)
    # With small whole numbers, logits are exact however their sums are split.
    given = [layer.x.round(), torch.randint_like(layer.x[:16], -1, 2) / 16, *layer.arguments[3:]]
    module = fused(function, *given, max_workspace_bytes=4 * MIB)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = module(*given)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    assert extra == plan_in(module).workspace_bytes(tokens) <= 4 * MIB
    assert_close(out, fused(function, *given)(*given))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = module(*given)
    for _ in range(5):
        graph.replay()
        assert torch.equal(replayed, out)
