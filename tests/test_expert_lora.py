"""LoRA inside the expert kernels, through `ops.moe`."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import moefuse
from moefuse.ir.definition import routed_definition
from moefuse.ir.spec import Weighing
from moefuse.ops import LowRank
from moefuse.runtime import operator, shrinking
from moefuse.runtime.executor import Launcher
from tests.adapters import STORAGES, adapted_case, expected_with, random_lora
from tests.cases import candidates
from tests.support import DEVICE, SCHEDULES, Experts, assert_close, error, fused, swiglu

gpu = pytest.mark.gpu
RANKS = {
    "gate_first": dict(gate_up=[4, 0, 20], down=(3, [17, 1, 0])),
    "up_first": dict(gate=8, gate_up=2),
    "interleaved": dict(up=[1, 24, 5], gate_up=3),
    "separate": dict(gate=1, up=[3, 18, 0], down=4),
    "no_gate": dict(down=5),
}


def some_ids(tokens, adapters):
    """All the adapters, and ids below and above them."""
    return (torch.randperm(tokens, device=DEVICE) + 1) % (adapters + 2) - 1


def assert_rows_close(actual, expected):
    """Factors add roundings, and one wrong row among many must show."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < max(4 * torch.finfo(actual.dtype).eps, 1e-5)


@pytest.mark.parametrize("schedule", [*SCHEDULES, "definition"])
@pytest.mark.parametrize("layout", RANKS)
def test_each_layout_with_several_adapters(layout, schedule, launched, monkeypatch):
    tokens, dtype = (40 if schedule == "wide" else 5), torch.bfloat16
    layer = Experts.random(tokens, 24, 8, 3, 2, dtype, biases=layout == "interleaved")
    lora, ids = random_lora(layer, RANKS[layout], adapters=3), some_ids(tokens, 3)
    transposed = layout in ("interleaved", "up_first")
    if schedule == "definition":
        monkeypatch.setattr(operator, "needs_gradients", lambda *_: True)
        monkeypatch.setattr(operator, "warn_of_gradients", lambda: None)
    options = {} if schedule == "definition" else {"schedule": schedule}
    out = layer.run(layout, transposed, lora=lora, adapter_ids=ids, **options)
    activation = (lambda _, up: torch.nn.functional.silu(up)) if layout == "no_gate" else swiglu
    assert_rows_close(out, expected_with(layer, lora, ids, layout, activation))
    assert any(name.endswith(("_shrink", "_lora")) for name in launched) == bool(options)


@pytest.mark.parametrize("schedule", ["slot", "thin"])
@pytest.mark.parametrize("rank", [1, 8, 24, 256])
def test_ranks_in_pefts_layout(rank, schedule):
    layer = Experts.random(2, 32, 16, 2, 1, torch.bfloat16)
    lora = random_lora(layer, dict(gate_up=rank, down=rank), None, torch.float32, "peft")
    out = layer.run(lora=lora, schedule=schedule)
    assert_rows_close(out, expected_with(layer, lora))
    assert error(out, layer.expected()) > 0.3


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rows_without_an_adapter_are_the_base_layers(schedule):
    layer = Experts.random(6, 16, 264, 2, 2)
    layer.ids[:3, 0] = torch.tensor([-1, 2, 1_000_000])
    lora = random_lora(layer, dict(gate_up=4, down=4), adapters=4)
    ids = torch.tensor([0, 1, 2, 3, -1, 2**32], device=DEVICE)
    out = layer.run(lora=lora, adapter_ids=ids, schedule=schedule)
    assert_rows_close(out, expected_with(layer, lora, ids))
    assert_close(out[4:], layer.run(schedule=schedule)[4:])


@pytest.mark.parametrize("schedule", ["slot", "thin"])
@pytest.mark.parametrize("weighing", [Weighing.INPUT, Weighing.ACTIVATION])
def test_routing_weights_ahead_of_the_down_projection(weighing, schedule):
    layer = Experts.random(3, 16, 16, 3, 2, torch.bfloat16, biases=True)
    case, tensors = adapted_case(layer, dict(gate_up=4, down=4), 2, schedule=schedule)
    plan = replace(case.plan, spec=replace(case.plan.spec, weighing=weighing))
    assert_rows_close(Launcher(plan, tensors)(tensors), routed_definition(plan, tensors)[0])


def test_scatter_chunks_and_no_tokens(launched):
    layer = Experts.random(17, 16, 16, 2, 2)
    lora, ids = random_lora(layer, dict(up=2, down=2), adapters=2), some_ids(17, 2)
    expected = expected_with(layer, lora, ids)
    assert_rows_close(layer.run(lora=lora, adapter_ids=ids, finalize="scatter"), expected)
    assert "moe_combine" not in launched
    (plan,) = moefuse.explain(lambda: layer.run(lora=lora, adapter_ids=ids, schedule="thin")).plans
    small = dict(schedule="thin", max_workspace_bytes=plan.workspace_bytes(16))
    launched.clear()
    assert_rows_close(layer.run(lora=lora, adapter_ids=ids, **small), expected)
    assert launched.count("moe_combine") == 2
    empty = replace(layer, x=layer.x[:0], ids=layer.ids[:0], weights=layer.weights[:0])
    assert empty.run(lora=lora, adapter_ids=ids[:0]).shape == (0, 16)


@pytest.mark.parametrize("schedule", ["slot", "thin"])
@pytest.mark.parametrize("sharing", ["fold", "overlap"])
def test_the_router_shared_expert_and_residual_still_fuse(schedule, sharing):
    layer = Experts.random(4, 16, 16, 3, 2)
    lora, ids = random_lora(layer, dict(gate_up=4, down=4), adapters=2), some_ids(4, 2)
    router, first, second = (torch.randn(n, 16, device=DEVICE) / 4 for n in (3, 32, 16))

    def shared(x, first, second):
        return x + swiglu(*(x @ first.T).chunk(2, 1)) @ second.T

    def block(x, router, first, second, gate_up, down, lora, ids):
        weights, chosen = (x @ router.T).softmax(1).topk(2)
        lora = {name: LowRank(a, b, 0.75) for name, (a, b) in lora.items()}
        routed = moefuse.ops.moe(x, chosen, weights, gate_up, down, lora=lora, adapter_ids=ids)
        return routed + shared(x, first, second)

    factors = {name: tuple(each[:2]) for name, each in lora.items()}
    given = (layer.x, router, first, second, *layer.arguments[3:], factors, ids)
    module = fused(block, *given, schedule=schedule, sharing=sharing)
    (plan,) = module.meta["moefuse"].plans
    assert plan.wiring and plan.spec.shared and len(plan.spec.branches) == 2
    assert "LoRA: gate_up of rank 4; down of rank 4" in str(module.meta["moefuse"])
    assert moefuse.Plan.from_json(plan.to_json()) == plan
    layer.weights, layer.ids = (layer.x @ router.T).softmax(1).topk(2)
    expected = expected_with(layer, lora, ids) + shared(layer.x, first, second)
    assert_rows_close(module(*given), expected)


def test_gradients_reach_the_factors():
    layer = Experts.random(5, 16, 8, 3, 2)
    lora, ids = random_lora(layer, dict(gate=2, down=3), adapters=2), some_ids(5, 2)
    factors = [factor.requires_grad_() for branch in lora.values() for factor in branch[:2]]
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        ours = torch.autograd.grad(layer.run(lora=lora, adapter_ids=ids).square().sum(), factors)
        exact = torch.autograd.grad(expected_with(layer, lora, ids).square().sum(), factors)
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("tokens", [7, pytest.param(64, marks=gpu), pytest.param(4097, marks=gpu)])
def test_a_row_keeps_its_bits_among_other_adapters(tokens):
    sizes = (24, 16, 2) if DEVICE == "cpu" else (1024, 520, 16)
    layer = Experts.random(tokens, *sizes, 2, torch.bfloat16)
    lora = random_lora(layer, dict(gate_up=[16, 40, 4], down=8), adapters=3)
    ids = some_ids(tokens, 3)
    out = layer.run(lora=lora, adapter_ids=ids, batch_invariant=True)
    for row in (slice(each, each + 1) for each in range(5)):
        alone = replace(layer, x=layer.x[row], ids=layer.ids[row], weights=layer.weights[row])
        assert torch.equal(
            alone.run(lora=lora, adapter_ids=ids[row], batch_invariant=True), out[row]
        )


@pytest.mark.parametrize("schedule", ["slot", "thin"])
def test_a_dump_holds_kernels_that_run_alone(schedule, tmp_path):
    layer = Experts.random(4, 16, 16, 3, 2)
    lora, ids = random_lora(layer, dict(down=[4, 2]), adapters=2), some_ids(4, 2)

    def adapted(*given):
        return moefuse.ops.moe(*given, lora=lora, adapter_ids=ids, schedule=schedule)

    moefuse.dump(adapted, layer.arguments, tmp_path)
    path = next(tmp_path.rglob("moe_slot_lora.py" if schedule == "slot" else "moe_down_shrink.py"))
    printed = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert any(digit in printed.stdout for digit in "123456789") and "nan" not in printed.stdout


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda f: dict(lora=f), "lora must map projections to LowRank"),
        (lambda f: dict(lora={"fc1": f}), "a key of lora must be one of gate_up, gate, up, down"),
        (lambda f: dict(lora={"up": f[:2]}), r"lora\['up'\] must be a LowRank .* got tuple"),
        (lambda f: dict(lora={"down": f}), r"\['down'\].a must have shape \[6, rank, 48\]"),
        (lambda f: dict(lora={"up": f._replace(b=f.b.mT)}), r"b must have shape \[6, 48, 4\]"),
        (lambda f: dict(lora={"up": f._replace(a=f.a.double())}), "a must be torch.bfloat16 or"),
        (lambda f: dict(lora={"up": f._replace(scale="2")}), "scale must be a number or a tensor"),
        (lambda f: dict(lora={"up": f._replace(scale=torch.inf)}), "scale must be finite"),
        (lambda f: dict(lora={"up": LowRank(f.a[:, :0], f.b[..., :0])}), "rank must be from 1 to"),
        (lambda f: dict(lora={"up": [f] * 25}), "LoRA branches must be from 1 to 24"),
        (lambda f: dict(lora={"gate": f}, layout="no_gate"), "has no projection here"),
        (lambda f: dict(lora={"up": f}, adapter_ids=some_ids(5, 1)), r"\[adapters, 6, rank, 32\]"),
        (lambda f: dict(lora={"up": f}, adapter_ids=some_ids(4, 1)), r"_ids must have shape \[5\]"),
        (lambda f: dict(lora={"up": f}, target="cuda", schedule="slot"), "cuda' cannot go .* LoRA"),
    ],
)
def test_bad_arguments_are_named(change, message):
    layer = Experts.random()
    with pytest.raises((TypeError, ValueError), match=message):
        layer.run(**change(random_lora(layer, dict(up=4))["up"]))


@gpu
@pytest.mark.parametrize("seed", range(30))
def test_random_layers_on_the_gpu(seed):
    pick, layout = random.Random(seed).choice, [*RANKS][seed % 4]
    experts, adapters = pick([1, 3, 40]), pick([None, 1, 5, 19])
    sizes = (pick([1, 19, 333, 3000]), pick([8, 72, 520, 1096]), pick([8, 136, 328]), experts)
    dtype = pick([torch.bfloat16, torch.float16])
    layer = Experts.random(*sizes, min(experts, pick([1, 2, 5])), dtype, pick([True, False]))
    layer.ids[::2, 0] = experts - 1

    def rank():
        own = [pick([0, 3, 16, 70]) for _ in range(adapters or 0)]
        return own if any(own) and pick([True, False]) else pick([1, 16, 24, 64, 130])

    names = ["gate", "up", "down"] + ["gate_up"] * (layout != "separate")
    ranks = {name: rank() for name in names if pick([True, False])} or {"down": 16}
    storage = pick(["quick", *STORAGES])
    lora = random_lora(layer, ranks, adapters, pick([dtype, torch.float32]), storage)
    ids = adapters and some_ids(len(layer.x), adapters)
    options = {"target": "triton"} if seed >= 24 else {"schedule": "wide"}
    out = layer.run(layout, seed % 8 < 4, lora=lora, adapter_ids=ids, **options)
    expected = expected_with(layer, lora, ids, layout)
    assert error(out, expected) < 2.5 * torch.finfo(dtype).eps
    assert (out - expected).norm(dim=1).max() < 0.1 * expected.norm(dim=1).max()


@gpu
@pytest.mark.parametrize("tokens", [1, 40, 3000])
@pytest.mark.parametrize("share", range(3))
def test_every_tactic(tokens, share):
    layer = Experts.random(tokens, 520, 328, 8, 2, torch.bfloat16)
    case, tensors = adapted_case(layer, dict(gate_up=16, down=24), 3)
    tactics = [case.default, *candidates(case)]
    assert tokens == 1 or len({each.shrink for each in tactics}) > 1
    for tactic in tactics[share::3]:
        out = Launcher(case.plan, tensors, tactic)(tensors)
        assert_rows_close(out, routed_definition(case.plan, tensors)[0].double())


@gpu
@pytest.mark.parametrize("tokens", [1, 8, 2000])
def test_a_captured_graph_follows_new_ids_and_factors(tokens):
    layer = Experts.random(tokens, 2048, 768, 32, 8, torch.bfloat16)
    lora = random_lora(layer, dict(gate_up=[16, 8, 32], down=16), adapters=3)
    ids, given = some_ids(tokens, 3), layer.arguments
    moefuse.ops.moe(*given, lora=lora, adapter_ids=ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moefuse.ops.moe(*given, lora=lora, adapter_ids=ids)
    for _ in range(4):
        ids.add_(1).remainder_(4)
        lora["down"].b.normal_(0, 0.25)
        graph.replay()
        assert_rows_close(first := out.clone(), expected_with(layer, lora, ids))
        for _ in range(20):
            graph.replay()
            assert torch.equal(out, first)


@gpu
def test_tune_times_the_shrinks_too(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_TACTICS", str(tmp_path))
    layer = Experts.random(64, 128, 64, 4, 2, torch.bfloat16)
    lora, ids = random_lora(layer, dict(down=[16, 8]), adapters=2), some_ids(64, 2)

    def adapted(*given):
        return moefuse.ops.moe(*given, lora=lora, adapter_ids=ids, target="cuda")

    (entry,) = moefuse.tune(adapted, *layer.arguments).entries
    assert entry.timed > len(shrinking.TILED) and not entry.skipped
    assert_rows_close(adapted(*layer.arguments), expected_with(layer, lora, ids))
