import itertools
import json
import random
from pathlib import Path

import pytest
import torch

import moefuse
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.ir.sizes import T
from moefuse.passes.buffers import pack, required_buffers
from moefuse.passes.planner import legal_strategies, make_plan
from tests.support import Experts, assert_close, spec_of

QWEN3, MIXTRAL = spec_of(2048, 768, 128, 8), spec_of(4096, 14336, 8, 2)


def plan_of(spec, arch="sm_90", **options):
    return make_plan(spec, REFERENCE_DEVICES[arch], Options(**options))


def first_token_of(schedule, plan):
    return next(regime.first_token for regime in plan.regimes if regime.schedule == schedule)


def test_decode_batches_and_prefill_each_get_their_schedule():
    schedules = [plan_of(QWEN3).regime(tokens).schedule for tokens in (1, 64, 16384)]
    assert schedules == ["slot", "thin", "wide"]


def test_crossovers_move_with_the_shape():
    # With fewer experts, tokens share them sooner and fill their tiles sooner.
    for schedule in ("thin", "wide"):
        assert first_token_of(schedule, plan_of(MIXTRAL)) < first_token_of(schedule, plan_of(QWEN3))


def test_crossovers_move_with_the_device():
    # An L40S does far more FLOPs for each byte than an A100, so it is bound by memory for longer.
    on_a100, on_l40s = (first_token_of("wide", plan_of(QWEN3, arch)) for arch in ("sm_80", "sm_89"))
    assert on_a100 < on_l40s


def test_transposed_weights_leave_the_slot_schedule_sooner():
    plain = plan_of(QWEN3, target="triton")
    transposed = make_plan(QWEN3, plain.device, plain.options, transposed=True)
    assert first_token_of("thin", transposed) < first_token_of("thin", plain)


def test_scatter_is_legal_only_where_it_repeats_or_need_not():
    def finalizes(spec, **options):
        return {each.finalize for each in legal_strategies(spec, Options(**options))}

    assert "scatter" not in finalizes(QWEN3)
    assert "scatter" in finalizes(MIXTRAL)
    assert "scatter" in finalizes(QWEN3, deterministic=False)
    with pytest.raises(ValueError, match="at most 2 experts per token, or deterministic=False"):
        plan_of(QWEN3, finalize="scatter")
    with pytest.raises(ValueError, match="slot goes with owned"):
        Options(schedule="wide", finalize="owned")


@pytest.mark.parametrize("seed", range(6))
def test_buffers_that_live_together_never_overlap(seed):
    rng = random.Random(seed)
    spec = spec_of(*(rng.randint(1, limit) for limit in (9000, 9000, 600, 12)))
    for strategy in legal_strategies(spec, Options(deterministic=False)):
        buffers, total = pack(required_buffers(spec, 90, *strategy))
        for tokens in (1, rng.randint(2, 300), 10**6):
            spans = {
                b: (b.offset.subs(T, tokens), (b.offset + b.size).subs(T, tokens)) for b in buffers
            }
            assert all(
                start % 512 == 0 and end <= total.subs(T, tokens) for start, end in spans.values()
            )
            for a, b in itertools.combinations(buffers, 2):
                if a.live_stages & b.live_stages:
                    assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


def test_buffers_that_never_live_together_share_memory():
    plan = plan_of(QWEN3)
    apart = sum(buffer.size.subs(T, 4096) for buffer in plan.regime(4096).buffers)
    assert plan.workspace_bytes(4096) < apart


@pytest.mark.parametrize("tokens", [1, 7, 40])
@pytest.mark.parametrize("options", [{}, {"schedule": "thin"}, {"finalize": "scatter"}])
def test_the_predicted_workspace_is_what_gets_allocated(tokens, options, launched):
    def call(*given):
        return moefuse.ops.moe(*given, **options)

    arguments = Experts.random(tokens, dtype=torch.bfloat16).arguments
    plan = moefuse.explain(call, *arguments).fused[0].plan
    buffers = [launched.values[buffer.name] for buffer in plan.regime(tokens).buffers]
    allocations = {(b.untyped_storage().data_ptr(), b.untyped_storage().nbytes()) for b in buffers}
    assert [size for _, size in allocations] == [plan.workspace_bytes(tokens)]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_plan_of_an_earlier_format_still_runs(version, launched):
    text = (Path(__file__).parent / "stored" / f"plan_format_{version}.json").read_text()
    layer = Experts.random(dtype=torch.bfloat16)
    x, ids, weights, gate_up, down = layer.arguments
    out = torch.ops.moefuse.moe(x, ids, gate_up, down, weights, *[None] * 5, text)
    assert_close(out, layer.expected(torch.mul))
    assert "moe_thin_down" in launched


def test_a_plan_survives_json():
    plan = plan_of(MIXTRAL)
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"format": 5', '"format": 99', "format 99"),
        ('"offset": "0"', '"offset": ' + json.dumps("__import__('os').getpid()"), "not a size"),
        ('"result": "v0"', '"result": "print(1)"', "malformed formula"),
        ('"experts": 8', '"experts": "print(1)"', "expected a value of type"),
    ],
)
def test_text_in_a_plan_never_becomes_code(old, new, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(plan_of(MIXTRAL).to_json().replace(old, new))
