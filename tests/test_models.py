"""Unmodified transformers models."""

import copy

import pytest
import torch
import transformers

import moefuse
from moefuse.runtime import operator
from tests.families import hidden_states, without_inductor
from tests.support import DEVICE, assert_close, error, in_float64, tiny_model

FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss"]
SPELLINGS = ["grouped_mm", "batched_mm"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_whole_models_match_eager(family, spelling, launched):
    model, tokens = tiny_model(family, spelling), torch.randint(64, (2, 5), device=DEVICE)
    logits = torch.compile(model, backend="moefuse", fullgraph=True)(tokens).logits
    exact = in_float64(model)(tokens).logits
    assert launched.layers == 2
    assert error(logits, exact) < 4 * error(model(tokens).logits, exact) < 1e-4
    weights = model.model.layers[1].mlp.experts.gate_up_proj
    assert launched.values["up"].data_ptr() == weights.data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_experts_are_as_accurate_as_eager(family, spelling, dtype, launched):
    experts = tiny_model(family, spelling, dtype, layers=1).model.layers[0].mlp.experts
    weights, ids = torch.rand(7, 6, device=DEVICE).topk(2)
    x = torch.randn(7, 32, device=DEVICE).to(dtype)
    out = torch.compile(experts, backend="moefuse", options={"schedule": "thin"})(x, ids, weights)
    exact = in_float64(experts)(x.double(), ids, weights.double())
    assert "moe_thin_down" in launched
    assert out.dtype is dtype
    assert error(out, exact) < 1.5 * error(experts(x, ids, weights), exact)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_dynamic_graph_serves_every_schedule(spelling, launched):
    # Under dynamic=True, gpt-oss's alpha reaches the graph as a tensor.
    block = tiny_model("gpt_oss", spelling, layers=1).model.layers[0].mlp
    options = {"regimes": "1 slot, 16 thin"}
    compiled = torch.compile(
        block, backend="moefuse", dynamic=True, fullgraph=True, options=options
    )
    for stance, shape in (("default", (2, 3)), ("fail_on_recompile", (3, 11))):
        x = torch.randn(*shape, 32, device=DEVICE)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x)[0], block(x)[0])
        block.experts.alpha = 1.0
    assert "moe_slot_up" in launched
    assert "moe_sort" in launched


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_tokens_then_one(spelling, launched):
    experts = tiny_model("mixtral", spelling, layers=1).model.layers[0].mlp.experts
    compiled = torch.compile(experts, backend="moefuse")
    weights, ids = torch.rand(1, 6, device=DEVICE).topk(2)
    inputs = (torch.randn(1, 32, device=DEVICE), ids, weights)
    assert compiled(*(tensor[:0] for tensor in inputs)).shape == (0, 32)
    assert_close(compiled(*inputs), experts(*inputs))
    assert launched.layers == 1


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("trained", ["input", "parameters"])
def test_training_gives_eager_s_gradients_and_one_warning(trained, spelling, launched):
    block = tiny_model("mixtral", spelling, layers=1).model.layers[0].mlp
    x = torch.randn(1, 5, 32, device=DEVICE, requires_grad=trained == "input")
    leaves = [x] if trained == "input" else list(block.parameters())
    compiled = torch.compile(block.requires_grad_(trained != "input"), backend="moefuse")
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad\(\)") as warned:
        expected = torch.autograd.grad(block(x).square().sum(), leaves)
        for _ in range(2):
            actual = torch.autograd.grad(compiled(x).square().sum(), leaves)
            for pair in zip(actual, expected, strict=True):
                assert_close(*pair)
    assert sum("no_grad" in str(warning.message) for warning in warned) == 1
    assert not launched
    assert_close(compiled(x), block(x))
    assert launched.layers == 1


@pytest.fixture(scope="module")
def granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, tokenizer("The capital of France is", return_tensors="pt").input_ids


def twin(module):
    """A copy with the same weights."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in module.parameters()})


@pytest.fixture
def layers_run(monkeypatch):
    """Run fused layers by their definition, which is fast enough for a real model; list them."""
    calls, definition = [], operator.routed_definition
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    monkeypatch.setattr(operator, "routed_definition", lambda *a: calls.append(1) or definition(*a))
    return calls


@pytest.mark.checkpoint
def test_pretrained_granite_is_fused_whole(granite, layers_run):
    model, tokens = granite
    report = moefuse.explain(model, tokens, use_cache=False)
    assert (len(report.fused), report.skipped) == (24, [])
    assert all(finding.router for finding in report.fused)

    logits = moefuse.compile(twin(model))(tokens, use_cache=False).logits
    expected = model(tokens, use_cache=False).logits
    assert len(layers_run) == 24
    assert error(logits, expected) < 1e-4
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))


@pytest.mark.checkpoint
def test_pretrained_granite_generates_eager_s_text(granite, layers_run):
    model, tokens = granite
    settings = dict(do_sample=False, min_new_tokens=32, max_new_tokens=32)
    expected = model.generate(tokens, **settings)
    assert not layers_run
    assert torch.equal(moefuse.compile(twin(model)).generate(tokens, **settings), expected)
    assert len(layers_run) == 24 * 32


@pytest.mark.checkpoint
def test_a_pretrained_granite_layer_through_the_kernels(granite, launched):
    model, tokens = granite
    block, inputs = model.model.layers[11].block_sparse_moe, []
    with block.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        model(tokens, use_cache=False)
    # One token: the interpreter takes seconds for each expert that is chosen.
    exact, x = in_float64(block).to(DEVICE), inputs[0][:, -1:].to(DEVICE)
    out = without_inductor(copy.deepcopy(block).to(DEVICE))(x)
    assert launched.layers == 1
    assert "moe_route" in launched
    assert_close(hidden_states(out), hidden_states(exact(x.double())))
