"""Shared experts, residuals and scales, in the finalize step."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.options import Options
from moefuse.passes.planner import make_plan
from moefuse.runtime import loader, operator
from tests import families
from tests.support import DEVICE, Experts, assert_close, error, fused, spec_of, swiglu

BF16 = torch.bfloat16
linear = functional.linear


def tensors(tokens=5, dtype=torch.float32, hidden=32, width=40):
    def normal(*shape):
        return (torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).to(dtype)

    names = ("x", "ids", "weights", "gate_up", "experts_down")
    given = dict(zip(names, Experts.random(tokens, hidden, dtype=dtype).arguments, strict=True))
    given |= {name: normal(width, hidden) for name in ("gate", "up")}
    given |= {"both": normal(2 * width, hidden), "down": normal(hidden, width)}
    given |= {
        "columns": normal(hidden),
        "mixer": normal(1, hidden),
        "residual": normal(tokens, hidden),
    }
    return given | {"bias": normal(2 * width), "scale": normal(1), "per_token": normal(tokens, 1)}


def mlp(t):
    return linear(swiglu(linear(t["x"], t["gate"]), linear(t["x"], t["up"])), t["down"])


def halves(t):
    both = linear(t["x"], t["both"], t["bias"])
    return linear(swiglu(*both.chunk(2, -1)[::-1]), t["down"], t["columns"])


def interleaved(t):
    both = t["x"] @ t["both"].T.contiguous()
    return swiglu(both[:, ::2] * t["scale"], both[:, 1::2]) @ t["down"].T.contiguous()


def ungated(t):
    return linear(linear(t["x"][None], t["up"]).relu().square(), t["down"]).squeeze(0)


def gated(y, t):
    return t["residual"] + (y + linear(t["x"], t["mixer"]).sigmoid() * mlp(t))


# name: (what follows the routed experts, the shared expert's pairing, the epilogue's inputs)
EPILOGUES = {
    "shared": (lambda y, t: y + mlp(t), "separate", {"shared"}),
    "gated, with the residual": (gated, "separate", {"shared", "token_gate", "input0"}),
    "halves with biases": (lambda y, t: (y + halves(t)) / 2, "halves", {"shared"}),
    "interleaved and transposed": (
        lambda y, t: 2.5 * y + interleaved(t),
        "interleaved",
        {"shared"},
    ),
    "no gate": (lambda y, t: (y.float() + ungated(t).float()).to(y.dtype), "none", {"shared"}),
    "residual": (lambda y, t: t["residual"] + y * 0.22, None, {"input0"}),
    "broadcasts": (
        lambda y, t: (y + t["columns"]) * t["per_token"] * t["scale"],
        None,
        {"input0", "input1", "input2"},
    ),
}


def layer(after):
    return lambda t: after(moefuse.ops.moe(*list(t.values())[:5]), t)


def exact(after, t):
    gate, up = t["gate_up"].chunk(2, 1)
    routed = Experts(t["x"], t["ids"], t["weights"], gate, up, t["experts_down"]).expected()
    return after(routed, {name: tensor.double() for name, tensor in t.items()})


def finding_of(module):
    (finding,) = module.meta["moefuse"].fused
    return finding


@pytest.mark.parametrize("schedule", ["slot", "thin"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_what_follows_the_sum_is_done_in_the_finalize_step(name, schedule, launched):
    (after, pairing, inputs), given = EPILOGUES[name], tensors()
    module = fused(layer(after), given, schedule=schedule, sharing="fold")
    spec = finding_of(module).plan.spec
    assert (spec.shared and spec.shared.pairing) == pairing
    assert set(spec.epilogue.inputs) == {"routed", *inputs}
    assert "aten.mm" not in module.code
    assert "aten.add" not in module.code
    assert_close(module(given), exact(after, given))
    assert len(launched) == (2 if schedule == "slot" else 4)


@pytest.mark.parametrize("name", EPILOGUES)
def test_the_definition_on_the_cpu(name, monkeypatch, launched):
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    after, given = EPILOGUES[name][0], tensors()
    on_cpu = {name: tensor.cpu() for name, tensor in given.items()}
    assert_close(fused(layer(after), on_cpu)(on_cpu), exact(after, given).cpu())
    assert not launched


@pytest.mark.parametrize("sharing", ["fold", "overlap"])
@pytest.mark.parametrize(
    "tokens, options",
    [
        (1, {"schedule": "slot"}),
        (37, {"schedule": "thin", "finalize": "separate"}),
        (9, {"schedule": "thin", "finalize": "scatter"}),
        (135, {"schedule": "wide", "finalize": "separate"}),
        pytest.param(3000, {"schedule": "wide", "finalize": "separate"}, marks=pytest.mark.gpu),
    ],
)
def test_every_strategy(tokens, options, sharing, launched):
    given = tensors(tokens, BF16, hidden=48, width=72)
    module = fused(layer(gated), given, sharing=sharing, **options)
    assert_close(module(given), exact(gated, given))
    assert ("moe_shared_in" in launched) == (sharing == "overlap")


def test_the_plan_folds_for_decode_and_overlaps_for_prefill():
    shared = replace(spec_of(2048, 5632, 1, 1), weighted=False)
    spec = replace(spec_of(2048, 1408, 60, 4), shared=shared)
    plan = make_plan(spec, REFERENCE_DEVICES["sm_90"], Options())
    assert [plan.regime(tokens).sharing for tokens in (1, 512)] == ["fold", "overlap"]


def reused(y, t):
    mid = swiglu(linear(t["x"], t["gate"]), linear(t["x"], t["up"]))
    return (y + linear(mid, t["down"])) * mid.sum()


@pytest.mark.parametrize(
    "after, note",
    [
        (reused, "also used by"),
        (lambda y, t: y + linear(linear(t["x"], t["up"]) * t["per_token"], t["down"]), "other"),
        (lambda y, t: y + mlp(t | {"x": t["residual"]}), None),
        (lambda y, t: y + mlp(t).roll(1, 0), None),
        (lambda y, t: y + mlp(t | {"x": t["x"].half().float()}), None),
    ],
)
def test_an_mlp_that_is_no_shared_expert_is_only_added(after, note):
    given = tensors()
    module = fused(layer(after), given)
    finding = finding_of(module)
    assert finding.plan.spec.shared is None
    assert finding.plan.spec.addends
    assert note in finding.notes[0] if note else not finding.notes
    assert_close(module(given), layer(after)(given))


@pytest.mark.parametrize(
    "after",
    [
        lambda y, t: (y + t["residual"], y),
        lambda y, t: (y + y.mean(),),
        lambda y, t: (y.T + t["residual"].T,),
        lambda y, t: (y.view(5, 4, 8) + t["columns"][:8],),
        lambda y, t: (y.view(10, 16) * t["columns"][:10, None],),
        lambda y, t: (y + t["residual"].double(),),
        lambda y, t: (y[None] + t["columns"][:3, None, None],),
    ],
)
def test_what_does_not_fit_a_row_stays_outside(after):
    given = tensors()
    module = fused(layer(after), given)
    assert finding_of(module).plan.spec.epilogue is None
    for actual, expected in zip(module(given), layer(after)(given), strict=True):
        assert_close(actual, expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("stalled", ["main", "side"])
@pytest.mark.parametrize("schedule", ["slot", "thin", "wide"])
def test_overlap_with_a_stream_stalled(schedule, stalled, captured, monkeypatch):
    given = tensors(4, BF16, hidden=256, width=512)
    module = fused(layer(gated), given, schedule=schedule, sharing="overlap")
    expected, x, launch = module(given), given["x"].clone(), loader.LoadedKernel.launch
    streams = set()

    def stalling(kernel, values, stream):
        streams.add(stream)
        if stalled == "side" and kernel.on_side_stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                torch.cuda._sleep(20_000_000)
        launch(kernel, values, stream)

    def call():
        given["x"].fill_(torch.nan)
        torch.cuda._sleep(20_000_000 if stalled == "main" else 0)
        given["x"].copy_(x)
        out = module(given)
        given["x"].fill_(torch.nan)  # which a side stream that was not joined would read
        return out

    monkeypatch.setattr(loader.LoadedKernel, "launch", stalling)
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = call()
        for _ in range(3):
            graph.replay()
    else:
        out = call()
    assert len(streams) == 2
    assert torch.equal(out, expected)
    assert error(out, exact(gated, given | {"x": x})) < 0.01


@pytest.mark.parametrize("mode", [None, pytest.param("max-autotune", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["deepseek_v3", "laguna"])
def test_whole_blocks_whose_scales_are_inputs_of_a_dynamic_graph(family, mode, launched):
    launched.keeps_values = False
    block, options = families.build(family)[0], {"mode": mode, "sharing": "overlap"}
    compiled = torch.compile(block, backend="moefuse", dynamic=True, options=options)
    for length in (1, 3, 3, 3) if mode else (3,):
        x = torch.randn(1, length, families.HIDDEN, device=DEVICE)
        assert_close(compiled(x), block(x))
    assert launched.count("moe_route") == launched.count("moe_shared_out") == launched.layers > 0
