"""`ops.moe` as an interface: its arguments, its gradients, and its use in compiled code."""

import functools

import pytest
import torch

import moefuse
from moefuse.runtime import operator
from tests.support import DEVICE, Experts, assert_close

NAMES = ["x", "expert_ids", "expert_weights", "gate_up", "down"]


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("x", lambda t: t.double(), "x must be torch.bfloat16 or .*got torch.float64"),
        ("x", lambda t: t.tolist(), "x must be a tensor, got list"),
        (
            "x",
            lambda t: t[:, :30],
            r"gate_up must have shape \[experts, rows, 30\], got \[6, 96, 32\]",
        ),
        ("expert_ids", lambda t: t.float(), "expert_ids must be torch.int64 .*got torch.float32"),
        ("expert_ids", lambda t: t[:4], r"expert_ids must have shape \[5, top_k\], got \[4, 2\]"),
        ("expert_ids", lambda t: t.to("meta"), "expert_ids must be on .* got meta"),
        ("expert_weights", lambda t: t[:, :1], r"expert_weights .* \[5, 2\].*got \[5, 1\]"),
        ("gate_up", lambda t: t.half(), "gate_up must be torch.float32, got torch.float16"),
        ("gate_up", lambda t: t[:, :90], r"gate_up must have 96 \(gated\) or 48 rows.*got 90"),
        ("gate_up", lambda t: (t, t, t), "gate_up must be a pair"),
        ("down", lambda t: t[:5], r"down must have shape \[6, outputs, width\], got \[5, 32, 48\]"),
        (
            "down_bias",
            lambda _: torch.ones(32, device=DEVICE),
            r"down_bias .*\[6, 32\], got \[32\]",
        ),
        ("layout", lambda _: "rows", "layout must be one of gate_first, .*got 'rows'"),
        ("out_dtype", lambda _: torch.int32, "output dtype must be .*got torch.int32"),
        ("schedule", lambda _: "fast", "schedule must be one of slot, thin, wide, got 'fast'"),
        ("shedule", lambda _: "slot", "must be one of deterministic, schedule, .*got 'shedule'"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    arguments = dict(zip(NAMES, Experts.random().arguments, strict=True))
    arguments[name] = change(arguments.get(name))
    with pytest.raises((ValueError, TypeError), match=message):
        moefuse.ops.moe(**arguments)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="number of experts must be from 1 to 4096, got 5000"):
        Experts.random(1, 2, 2, 5000).run()


def test_the_raw_operator_checks_its_operands_against_its_plan():
    x, ids, weights, gate_up, down = arguments = Experts.random().arguments
    plan = moefuse.explain(lambda *given: moefuse.ops.moe(*given), *arguments).fused[0].plan
    with pytest.raises(ValueError, match=r"down must have shape \(6, 32, 48\), got \(5, 32, 48\)"):
        operator.MOE(x, ids, gate_up, down[:5], weights, *[None] * 5, plan.to_json())


def test_leading_dimensions_are_kept():
    layer = Experts.random(6)
    batched = [tensor.view(2, 3, -1) for tensor in layer.arguments[:3]]
    assert_close(moefuse.ops.moe(*batched, *layer.arguments[3:]), layer.expected().view(2, 3, -1))


@pytest.mark.parametrize("layout", ["gate_first", "up_first", "interleaved", "separate"])
def test_cpu_tensors_run_the_definition(layout, monkeypatch, launched):
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    layer = Experts.random(biases=True)
    layer.ids[0] = torch.tensor([-1, 6])
    on_cpu = Experts(*(tensor.cpu() for tensor in vars(layer).values()))
    assert_close(on_cpu.run(layout), layer.expected().cpu())
    assert not launched


@pytest.mark.parametrize("backend", [None, "moefuse"])
@pytest.mark.parametrize("trained", [["x"], ["weights", "gate", "up", "down", "down_bias"]])
def test_gradients_are_the_reference_s(trained, backend):
    layer = Experts.random(biases=True)
    leaves = [getattr(layer, name).requires_grad_() for name in trained]
    run = torch.compile(layer.run, backend=backend) if backend else layer.run
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad\(\)") as warned:
        expected = torch.autograd.grad(layer.expected().square().sum(), leaves)
        for _ in range(2):
            actual = torch.autograd.grad(run().square().sum(), leaves)
            for pair in zip(actual, expected, strict=True):
                assert_close(*pair)
    assert sum("no_grad" in str(warning.message) for warning in warned) == 1


@pytest.mark.parametrize("backend", ["moefuse", "inductor"])
def test_two_different_layers_in_one_dynamic_graph(backend, launched):
    def both(first, second):
        moe = functools.partial(moefuse.ops.moe, regimes="1 slot, 100 wide")
        return moe(*first) + moe(*second, activation=lambda g, u: g * u)

    compiled = torch.compile(both, backend=backend, fullgraph=True, dynamic=True)
    for stance, tokens in (("default", 5), ("fail_on_recompile", 9), ("fail_on_recompile", 400)):
        first, second = Experts.random(tokens), Experts.random(tokens, width=16, top_k=3)
        if tokens == 9:
            first.ids.fill_(3)
        with torch.compiler.set_stance(stance):
            out = compiled(first.arguments, second.arguments)
        assert_close(out, first.expected() + second.expected(torch.mul))
    assert (launched.layers, launched.count("moe_wide_down")) == (6, 2)


def test_inference_mode_and_autocast():
    layer = Experts.random()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        out = layer.run(activation=lambda gate, up: gate.tanh() * up * 1.25)
    assert_close(out, layer.expected(lambda gate, up: gate.tanh() * up * 1.25))
