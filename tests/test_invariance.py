"""Under `batch_invariant=True` a token's row has the same bits in any batch, at any place."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.ir.device import REFERENCE_DEVICES, describe
from moefuse.ir.invariance import tensor_cores_agree
from moefuse.ir.layout import Layout
from moefuse.ir.options import Options
from moefuse.runtime import operator
from moefuse.runtime.executor import Launcher
from moefuse.runtime.routing import router_tactic
from tests.cases import candidates, case_of, qwen3_case
from tests.support import DEVICE, Experts, assert_close, fused, swiglu

linear = functional.linear
GPU_BATCHES = (7, 64, 200, 4097)


class Block(torch.nn.Module):
    """A router, experts, a gated shared expert and a residual. It also gives its routing."""

    def __init__(self, hidden, width, experts, dtype, router_apart=False):
        super().__init__()
        self.router_apart = router_apart
        shapes = dict(router=(experts, hidden), mixer=(1, hidden), gate=(width, hidden))
        shapes |= dict(up=(width, hidden), down=(hidden, width))
        shapes |= dict(gate_ups=(experts, 2 * width, hidden), downs=(experts, hidden, width))
        for name, shape in shapes.items():
            values = torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5
            self.register_buffer(name, values.to(dtype))

    def forward(self, x):
        scores = linear(x, self.router).float().softmax(-1)
        weights, ids = scores.topk(3)
        weights = weights / weights.sum(-1, keepdim=True)
        out = moefuse.ops.moe(x, ids, weights, self.gate_ups, self.downs)
        shared = linear(swiglu(linear(x, self.gate), linear(x, self.up)), self.down)
        out = x + (out + linear(x, self.mixer).sigmoid() * shared)
        return (out * weights[:, :1] if self.router_apart else out), scores


def tiles_may_vary(dtype):
    return tensor_cores_agree(dtype, describe(torch.device("cuda")))


def exported(block, x, **options):
    sizes = [{0: torch.export.Dim.AUTO}]
    module = moefuse.fuse(torch.export.export(block, (x,), dynamic_shapes=sizes), **options)
    (finding,) = module.meta["moefuse"].fused
    assert finding.plan.spec.shared and finding.router and not finding.notes
    assert (finding.plan.wiring is None) == block.router_apart
    return module


def is_invariant(function, rows, batches):
    """`rows` are operands with a row for each token. The batches overlap, each in a new order."""

    def run(tokens):
        return torch.cat([each.double() for each in function(*(each[tokens] for each in rows))], 1)

    whole = run(torch.arange(len(rows[0])))
    assert whole.isfinite().all() and whole.any(1).all()
    picks = [torch.randperm(len(whole))[:tokens] for tokens in batches]
    return all(torch.equal(run(tokens), whole[tokens]) for tokens in picks)


@pytest.mark.parametrize("router_apart", [False, True])
def test_a_whole_block_in_kernels_and_by_its_definition(router_apart, launched, monkeypatch):
    block, x = Block(48, 16, 3, torch.float32, router_apart), torch.randn(37, 48, device=DEVICE)
    module = exported(block, x, batch_invariant=True)
    assert is_invariant(module, [x[:4]], [1])
    assert launched.count("moe_thin_down") == 2
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    block.cpu(), module.cpu()
    assert is_invariant(module, [x.cpu()], [1, 1, 2, 7])
    assert_close(module(x.cpu())[0], block(x.cpu())[0])
    assert module(x.cpu()[:0])[0].shape == (0, 48)


def test_the_definition_needs_the_option(monkeypatch):
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    x, ids, weights, *stacks = (each.cpu() for each in Experts.random(64, 200, 75, 4, 3).arguments)
    ids[::5, 1] = -1
    for invariant in (False, True):

        def layer(*rows, invariant=invariant):
            return [moefuse.ops.moe(*rows, *stacks, batch_invariant=invariant)]

        assert is_invariant(layer, [x, ids, weights], [1, 1, 7]) == invariant


def test_a_plan_for_another_gpu_does_not_change_the_order(launched, monkeypatch):
    monkeypatch.setattr("moefuse.passes.planner.tiles_agree", lambda *_: True)
    monkeypatch.setattr("moefuse.runtime.case.tiles_agree", lambda *_: False)
    x, ids, weights, *stacks = Experts.random(3, 160, 16, 2, 2, torch.float16).arguments
    options = dict(batch_invariant=True, regimes="1 thin, 2 wide", out_dtype=torch.float32)
    assert is_invariant(
        lambda *rows: [moefuse.ops.moe(*rows, *stacks, **options)], [x, ids, weights], [1]
    )
    assert launched.count("moe_thin_down") == 2


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_only_what_is_known_to_keep_the_bits_varies_with_the_batch(arch, monkeypatch):
    for module in ("case", "routing"):
        monkeypatch.setattr(f"moefuse.runtime.{module}.interpreting", lambda: False)
    first = qwen3_case(1, REFERENCE_DEVICES[arch], batch_invariant=True)
    cases = [first._replace(tokens=2**power) for power in range(16)]
    assert {case.regime.finalize for case in cases} == {"separate"}
    assert len({t.target for case in cases for t in [case.default, *candidates(case)]}) == 1
    tiles = {(c.regime.schedule, c.default.rows, c.default.up, c.default.down) for c in cases}
    may_vary = arch != "sm_80" and tensor_cores_agree(torch.bfloat16, first.gpu)
    assert (len(tiles) > 1) == any(map(candidates, cases)) == may_vary
    assert (len(first.plan.regimes) > 1) == may_vary

    block, x = Block(16, 16, 3, torch.float32), torch.randn(2, 16, device=DEVICE)
    (router,) = exported(block, x, batch_invariant=True).meta["moefuse"].routers
    router = replace(router, hidden=7168)
    layouts = {"x": Layout(torch.bfloat16, ()), "weight": Layout(torch.bfloat16, (7168, 1))}
    tactics = [router_tactic(router, layouts, case.gpu, case.tokens) for case in cases]
    assert len({(t.logits.depth, t.splits, t.tokens, t.warps, t.rows > 1) for t in tactics}) == 1


@pytest.mark.parametrize(
    "other, message",
    [
        ({"deterministic": False}, "deterministic=False"),
        ({"schedule": "slot"}, "'slot'"),
        ({"finalize": "scatter"}, "'scatter'"),
        ({"finalize": "owned"}, "'owned'"),
        ({"regimes": "1 slot, 4 thin"}, "'slot'"),
    ],
)
def test_options_in_conflict(other, message):
    with pytest.raises(ValueError, match=f"batch_invariant=True cannot go with {message}"):
        Options(batch_invariant=True, **other)


def test_a_graph_that_was_fused_without_the_option_is_an_error():
    block, x = Block(16, 16, 3, torch.float32), torch.randn(2, 16, device=DEVICE)
    with pytest.raises(ValueError, match="was fused without batch_invariant=True"):
        moefuse.fuse(exported(block, x), (x,), batch_invariant=True)


@pytest.mark.parametrize(
    "route, part",
    [
        (lambda x, w: (x[:, :2] > 0).cumsum(1), "its router"),
        (lambda x, w: linear(linear(x, w).relu(), w[:, :6]).topk(2)[1], "a product of its input"),
        (lambda x, w: linear(x * x, w).cumsum(1).topk(2)[1], "its router's scores"),
    ],
)
def test_explain_names_what_voids_the_promise(route, part):
    def layer(x, matrix, gate_up, down):
        return moefuse.ops.moe(x, route(x, matrix), None, gate_up, down, schedule="thin")

    x, _, _, *stacks = Experts.random().arguments
    matrix = torch.randn(6, 32, device=DEVICE)
    (finding,) = fused(layer, x, matrix, *stacks, batch_invariant=True).meta["moefuse"].fused
    assert finding.plan.options == Options(schedule="thin", batch_invariant=True)
    assert finding.notes[-1].startswith(f"NOT batch-invariant as a whole: Inductor computes {part}")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, router_apart, sharing",
    [
        (torch.bfloat16, False, None),
        (torch.float16, True, "overlap"),
        (torch.float32, False, None),
    ],
)
def test_a_whole_block_at_real_token_counts(dtype, router_apart, sharing, launched):
    block = Block(1096, 328, 24, dtype, router_apart)
    x = torch.randn(GPU_BATCHES[-1], 1096, device="cuda", dtype=dtype)
    module = exported(block, x, batch_invariant=True, sharing=sharing)
    assert is_invariant(module, [x], (1, 1, *GPU_BATCHES))
    assert any("wide" in name for name in launched) == tiles_may_vary(dtype)


@pytest.mark.gpu
def test_through_torch_compile():
    block = Block(512, 256, 8, torch.bfloat16)
    x = torch.randn(GPU_BATCHES[-1], 512, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(block, backend="moefuse", options={"batch_invariant": True})
    assert is_invariant(compiled, [x], (1, 7, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden, width", [(520, 264), (48, 40)])
def test_biases_and_transposed_weights_through_ops(hidden, width):
    layer = Experts.random(GPU_BATCHES[-1], hidden, width, 8, 4, torch.float16, biases=True)

    def run(x, ids, weights):
        rows = replace(layer, x=x, ids=ids, weights=weights)
        return [rows.run("interleaved", True, activation="gelu_tanh", batch_invariant=True)]

    assert is_invariant(run, [layer.x, layer.ids, layer.weights], (1, 1, *GPU_BATCHES))


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(4))
@pytest.mark.parametrize("schedule", ["thin", "wide"])
def test_whatever_the_table_may_hold_gives_the_same_bits(schedule, shard):
    layer = Experts.random(243, 328, 200, 5, 3, torch.bfloat16)
    case, tensors = case_of(layer, batch_invariant=True, schedule="thin")
    expected = Launcher(case.plan, tensors)(tensors)
    assert_close(expected, layer.expected(torch.mul))
    case, _ = case_of(layer, batch_invariant=True, schedule=schedule)
    tactics = candidates(case)
    assert bool(tactics) == tiles_may_vary(torch.bfloat16)
    for tactic in tactics[shard * len(tactics) // 4 : (shard + 1) * len(tactics) // 4]:
        assert torch.equal(Launcher(case.plan, tensors, tactic)(tensors), expected), tactic
