"""The pass over linear layers with low-rank branches."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import dropout, linear
from transformers.pytorch_utils import Conv1D

import moefuse
from moefuse import torch_internals
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.passes.lora.products import product_of
from moefuse.passes.nodes import value_of
from moefuse.runtime import operator
from tests.support import DEVICE, error, tiny_model

WIDTH, RANK = 24, 4  # square, so that a transposed or a swapped operand is no error


@pytest.fixture
def by_definition(monkeypatch):
    """The kernels have tests of their own."""
    monkeypatch.setattr(operator, "interpreting", lambda: False)


def tensors(*batch):
    shapes = dict(x=(*batch, WIDTH), y=(*batch, WIDTH), w=(WIDTH, WIDTH), v=(WIDTH, WIDTH), s=())
    shapes |= dict(a=(RANK, WIDTH), b=(WIDTH, RANK), c=(RANK, WIDTH), d=(WIDTH, RANK))
    shapes |= dict(bias=(WIDTH,), m=(WIDTH,), r=(RANK,))
    return {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}


def traced(spelling, given):
    def function(*values):
        return spelling(SimpleNamespace(**dict(zip(given, values, strict=True))))

    return make_fx(function, torch_internals.decompositions(), "fake")(*given.values())


def fuse_and_compare(module, given):
    """Gives the findings."""
    expected = module(*given.values())
    findings = fuse_layers(module.graph, Options())
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*given.values()), expected, rtol=1e-4, atol=2e-3)
    return findings


def products(graph):
    return [node for node in graph.nodes if product_of(node)]


def low(t):
    return linear(linear(t.x, t.a), t.b)


def dora(t):
    gain = t.m / (t.w + t.s * (t.b @ t.a)).norm(dim=1)
    return gain * (linear(t.x, t.w) + t.s * low(t)) + t.bias


def rows(t):
    return t.x.flatten(0, -2)


SPELLINGS = {
    "plain": lambda t: linear(t.x, t.w, t.bias) + low(t) * 2,
    "branch first": lambda t: low(t) / 4 + t.x @ t.v,
    "scaled input": lambda t: linear(t.x, t.w) - (t.s * t.x * 3) @ t.a.T @ t.b.T,
    "scaled middle": lambda t: torch.add(t.x @ t.w, (t.x @ t.a.T / t.s) @ t.b.T, alpha=0.5),
    "scaled both": lambda t: (lambda x: x @ t.w + -(x @ t.a.T @ t.b.T))(t.x * t.s),
    "addmm": lambda t: torch.addmm(rows(t) @ t.w, rows(t) @ t.b, t.a, beta=0.5, alpha=3),
    "into the base": lambda t: torch.addmm(rows(t) @ t.b @ t.a, rows(t), t.w),
    "two, out of order": lambda t: (lambda u: t.x @ t.w + t.x @ t.d @ t.c + u)(low(t) * t.s),
    "biases": lambda t: linear(t.x, t.w, t.bias) + 1 + linear(t.x @ t.a.T, t.b, t.m) * t.s,
    "gains": lambda t: t.x @ t.w * t.m + low(t) * t.bias * 2,
    "einsum": lambda t: t.x @ t.w + torch.einsum("btr,or->bto", t.x @ t.a.T, t.b),
    "strided input": lambda t: (lambda x: x @ t.w + x @ t.b @ t.a)(t.x.transpose(0, 1)),
    "residual after": lambda t: t.x + (t.x @ t.w + low(t)),
    "after another layer": lambda t: (lambda h: h @ t.w + h @ t.b @ t.a)(t.x @ t.v),
}


@pytest.mark.parametrize("batch", [(2, 3), (1, 1)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_operator(name, batch, by_definition):
    module = traced(SPELLINGS[name], given := tensors(*batch))
    (finding,) = fuse_and_compare(module, given)
    assert finding.kind == "lora" and finding.plan, finding.reason
    assert len(finding.plan.spec.branches) == 1 + name.startswith("two")
    assert len(products(module.graph)) == (name == "after another layer")


NEAR_MISSES = {
    "also uses the result of `aten::mm`": lambda t: (lambda h: (h + t.x @ t.b @ t.a, h))(t.x @ t.w),
    "also uses": lambda t: (lambda h: (t.x @ t.w + h @ t.a, h * 2))(t.x @ t.b),
    "the branch goes to `aten::tanh`": lambda t: t.x @ t.w + low(t).tanh(),
    "the branch goes to `output`": lambda t: (t.x @ t.w, low(t)),
    "differs from token to token": lambda t: t.x @ t.w + low(t) * t.y[:, :1],
    "add those two first": lambda t: t.y + t.x @ t.w + low(t),
    "plain linear layer of the same input": lambda t: t.y @ t.w + low(t),
    "dropout must be off": lambda t: t.x @ t.w + dropout(t.x, 1.0).abs() @ t.b @ t.a,
    "different dtypes": lambda t: t.x @ t.w + t.x.half().float() @ t.b @ t.a,
    "broadcasts": lambda t: t.x @ t.w + low(t)[:, None],
    "not finite": lambda t: t.x @ t.w + low(t) * float("inf"),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(reason):
    module = traced(NEAR_MISSES[reason], given := tensors(WIDTH))
    before = module.code
    (finding,) = fuse_and_compare(module, given)
    assert reason in finding.reason and module.code == before


@pytest.mark.parametrize(
    "spelling",
    [
        lambda t: t.x @ t.w + (t.x @ t.b).relu() @ t.a,
        lambda t: t.x @ t.w + (t.x @ t.b * t.r) @ t.a,
        lambda t: t.x @ t.b @ t.a,
        lambda t: t.x + t.x @ t.w @ t.v,
    ],
)
def test_other_products_are_not_reported(spelling):
    assert not fuse_and_compare(traced(spelling, given := tensors(5)), given)


def test_a_rank_at_which_fusing_loses_is_skipped():
    x, w, a = (torch.empty(shape, device="meta") for shape in [(4096, 512), *[(512, 512)] * 2])
    (skipped,) = moefuse.explain(lambda: x @ w + x @ a @ a).skipped
    assert "times as long" in skipped.reason
    assert moefuse.explain(lambda: x @ w + x @ a[:, :8] @ a[:8]).fused


def mutants(graph):
    """After each node: a function, a scale, a transposition or a reversal."""
    aten = torch.ops.aten
    for index, node in enumerate(graph.nodes):
        if node.op != "call_function" or not value_of(node).is_floating_point():
            continue
        shape = value_of(node).shape
        yield index, lambda node: (aten.tanh.default, (node,))
        yield index, lambda node: (aten.mul.Tensor, (node, 1.5))
        if shape == (WIDTH, WIDTH):
            yield index, lambda node: (aten.permute.default, (node, [1, 0]))
        if shape:
            yield index, lambda node: (aten.flip.default, (node, [0]))


@pytest.mark.parametrize("spelling", [SPELLINGS["biases"], dora])
def test_a_mutant_is_refused_or_keeps_its_result(spelling, by_definition):
    original, fused = traced(spelling, given := tensors(WIDTH)), []
    for index, change in mutants(original.graph):
        module = copy.deepcopy(original)
        node = list(module.graph.nodes)[index]
        with module.graph.inserting_after(node):
            mutant = module.graph.call_function(*change(node))
        mutant.meta = dict(node.meta)
        node.replace_all_uses_with(mutant, lambda user, mutant=mutant: user is not mutant)
        module.recompile()
        if module(*given.values()).isfinite().all():
            fused.append(any(finding.plan for finding in fuse_and_compare(module, given)))
    assert 10 < sum(fused) < len(fused) - 5


def adapted(base, adapters=1, dtype=torch.bfloat16, targets=("0",), **settings):
    def config(rank):
        modules = list(targets)
        return peft.LoraConfig(
            r=rank, lora_alpha=6, target_modules=modules, init_lora_weights=False, **settings
        )

    model = peft.get_peft_model(base.to(DEVICE, dtype), config(4))
    for number in range(1, adapters):
        model.add_adapter(f"more{number}", config(4 + number))
    model.base_model.set_adapter(list(model.peft_config))
    for name, parameter in model.named_parameters():
        if "magnitude" in name or "bias" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model.eval()


def run_fused(model, *inputs):
    """Through Dynamo and the pass, without Inductor's own time."""
    seen = SimpleNamespace(findings=[], graphs=[])

    def backend(graph, examples):
        module = moefuse.fuse(graph, examples)
        seen.findings += module.meta["moefuse"].fused + module.meta["moefuse"].skipped
        seen.graphs.append(module.graph)
        return module

    seen.out = torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return seen


PEFT_LAYERS = {
    "two adapters with biases": lambda: adapted(
        nn.Sequential(nn.Linear(32, 48)), 2, lora_bias=True
    ),
    "two of DoRA": lambda: adapted(nn.Sequential(nn.Linear(32, 48)), 2, use_dora=True),
    "DoRA on Conv1D": lambda: adapted(
        nn.Sequential(Conv1D(48, 32)), use_dora=True, fan_in_fan_out=True
    ),
}


@pytest.mark.parametrize("name", PEFT_LAYERS)
def test_peft_layers_are_as_accurate_as_eager(name, launched):
    model = PEFT_LAYERS[name]()
    x = torch.randn(2, 5, 32, device=DEVICE).to(next(model.parameters()).dtype)
    exact, seen = copy.deepcopy(model).double()(x.double()), run_fused(model, x)
    (finding,), (graph,) = seen.findings, seen.graphs
    assert len(finding.plan.spec.branches) == len(model.peft_config) and "lora_expand" in launched
    assert seen.out.dtype == x.dtype
    assert error(seen.out, exact) < max(1.1 * error(model(x), exact), 1e-6)
    assert len(finding.norms) == len(model.peft_config) * ("DoRA" in name)
    assert all(value_of(node).numel() < 32 * 48 // 4 for node in products(graph))


def test_inductor_follows_new_factors_scales_and_batches(launched):
    model = adapted(nn.Sequential(nn.Linear(32, 48)))
    compiled, layer = moefuse.compile(model, fullgraph=True), model.base_model.model[0]
    for step, tokens in enumerate([5, 9, 3]):
        layer.scaling["default"] = 1.5 + step
        layer.lora_B["default"].weight.normal_()
        x = torch.randn(tokens, 32, device=DEVICE).bfloat16()
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert error(compiled(x), model(x)) < 5e-3
    assert launched.count("lora_expand") == 3


def test_experts_fuse_beside_adapted_attention_and_shared_experts(by_definition):
    ids = torch.randint(64, (2, 5), device=DEVICE)
    base = tiny_model("qwen2_moe", layers=1)
    targets = ["o_proj", "shared_expert.up_proj", "shared_expert.down_proj"]
    model = adapted(base, dtype=torch.float32, targets=targets)
    seen = run_fused(model, ids)
    assert error(seen.out.logits, model(ids).logits) < 1e-5
    assert [f.kind for f in seen.findings if f.plan] == ["moe", *["lora"] * 3]
    assert seen.findings[0].router and len(seen.findings) == 4


def test_the_report_names_the_layer_and_its_plan():
    model = adapted(nn.Sequential(nn.Linear(32, 48)))
    x = torch.randn(5, 32, device=DEVICE).bfloat16()
    report = moefuse.explain(model, x)
    assert [(each.kind, each.module) for each in report.fused] == [("lora", "base_model.model.0")]
    assert "LoRA: rank 4 in float32, scaled by 1.5" in str(report)
    with torch.enable_grad():
        assert "gradients are needed" in moefuse.explain(model, x).skipped[0].reason
    with pytest.raises(Exception, match="no CUDA form"):
        moefuse.explain(model, x, options={"target": "cuda"})
