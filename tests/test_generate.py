"""`prepare` and `compile` on transformers models, and `generate` after them."""

import copy
import inspect
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.utils import parametrize
from transformers.integrations import moe as interface

import moefuse
from moefuse.ops import planning
from tests.families import EXPERTS, HIDDEN, WIDTH, build
from tests.support import DEVICE, assert_close, error, tiny_model

STEPS = 3


def generated(model, **keywords):
    """The logits of the prefill and of each decode step, for one prompt."""
    prompt = torch.tensor([[5, 9, 33, 17]], device=DEVICE)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=transformers.GenerationConfig(
            max_new_tokens=STEPS,
            eos_token_id=[63],
            pad_token_id=0,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
            **keywords,
        ),
    )
    return torch.stack(output.logits)


def routed(family="mixtral", implementation=None, dtype=torch.float32):
    """A bare module of experts, and its inputs."""
    experts = build(family, dtype, implementation=implementation)[0].experts
    weights, ids = torch.rand(3, EXPERTS, device=DEVICE).topk(2)
    return experts, (torch.randn(3, HIDDEN, device=DEVICE).to(dtype), ids, weights.to(dtype))


def traced(module, **keywords):
    return torch.compile(module, backend="eager", **keywords)


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "running .*unfused")
        yield


@pytest.mark.parametrize(
    "family, implementation",
    [("mixtral", "eager"), ("qwen3_moe", "batched_mm"), ("gpt_oss", "grouped_mm")],
)
def test_generate_fuses_prefill_and_decode(family, implementation, launched):
    model = tiny_model(family, implementation, layers=1)
    expected = generated(model)
    assert not launched
    assert moefuse.prepare(model) is model
    assert error(generated(model), expected) < 1e-5
    assert launched.layers == STEPS


def test_compiled_decode_gets_the_backend_and_its_options(launched, monkeypatch):
    model, graphs = tiny_model("mixtral", "eager", layers=1), []
    expected = generated(model)
    rewrite = moefuse.backend.split_options
    compiled = moefuse.compile(model, fullgraph=True, options={"schedule": "thin"})
    monkeypatch.setattr(
        moefuse.backend, "split_options", lambda *given: graphs.append(given) or rewrite(*given)
    )
    model.generation_config.compile_config._compile_all_devices = True
    launched.keeps_values = False
    assert error(generated(compiled, cache_implementation="static"), expected) < 1e-5
    assert graphs == [({"mode": "reduce-overhead", "schedule": "thin"}, None)]
    assert launched.count("moe_thin_down") == launched.layers >= STEPS


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_compiled_decode_replays_cuda_graphs(family, dtype, launched):
    model = moefuse.prepare(tiny_model(family, dtype=dtype))
    expected = generated(model)
    launched.keeps_values = False
    for _ in range(3):
        launched.clear()
        logits = generated(moefuse.compile(model), cache_implementation="static")
        # In bf16 a near tie may choose another token, and later steps then differ.
        steps = STEPS if dtype is torch.float32 else 2
        assert error(logits[:steps], expected[:steps]) < (1e-4 if dtype is torch.float32 else 0.1)
    assert "moe_slot_up" in launched
    assert launched.layers < 2 * STEPS  # a replay launches nothing from Python


def test_a_users_compile_config_stays_and_ours_follows_the_last_call():
    theirs, ours = tiny_model("mixtral", layers=1), tiny_model("mixtral", layers=1)
    theirs.generation_config.compile_config = chosen = transformers.CompileConfig(dynamic=True)
    assert moefuse.compile(theirs).generation_config.compile_config is chosen
    moefuse.compile(moefuse.prepare(ours), mode="max-autotune")
    config = moefuse.prepare(ours).generation_config.compile_config
    assert (config.backend, config.mode) == ("moefuse", "max-autotune")


def test_options_outlast_a_second_prepare_and_bad_ones_are_errors(launched):
    experts, inputs = routed()
    moefuse.prepare(moefuse.prepare(experts, schedule="wide"))(*inputs)
    assert "moe_wide_down" in launched
    with pytest.raises(ValueError, match="unknown option 'shedule'"):
        moefuse.compile(experts, options={"shedule": "thin"})
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got method"):
        moefuse.prepare(experts.forward)
    block, inputs = build("qwen3_moe")
    with pytest.raises(ValueError, match="scatter"):
        moefuse.prepare(block, finalize="scatter")(*inputs)


def test_a_multimodal_model_inside_a_users_module(launched):
    text = tiny_model("qwen3_moe", layers=1).config
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.LlavaConfig(
        text_config=text, vision_config=transformers.CLIPVisionConfig(image_size=32, **sizes)
    )
    model = transformers.LlavaForConditionalGeneration(config).eval().to(DEVICE)
    expected = generated(model)
    moefuse.prepare(torch.nn.ModuleDict({"inner": model}))
    assert error(generated(model), expected) < 1e-5
    assert launched.layers == STEPS
    assert model.config.text_config is model.model.language_model.config
    model.set_experts_implementation("eager")
    generated(model)
    assert launched.layers == STEPS


def test_a_model_that_shares_the_configs_is_left_alone(launched):
    model = tiny_model("mixtral", "eager", layers=1)
    other = type(model)(model.config).eval().to(DEVICE)
    other.generation_config = model.generation_config
    moefuse.prepare(model)
    generated(other)
    assert not launched
    assert other.generation_config.compile_config is None
    assert model.config is model.model.layers[0].self_attn.config is not other.config


def test_copies_stay_fused_and_a_checkpoint_needs_no_moefuse(tmp_path, launched):
    model = tiny_model("mixtral", layers=1)
    keys, expected = list(model.state_dict()), generated(model)
    moefuse.compile(model, options={"schedule": "thin"}).save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    assert not any("moefuse" in path.read_text() for path in tmp_path.glob("*.json"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert error(generated(loaded), expected) < 1e-5
    assert not launched
    assert error(generated(copy.deepcopy(model)), expected) < 1e-5
    assert launched.count("moe_thin_down") == STEPS


def test_transformers_is_imported_only_for_its_models_and_a_pickle_registers_itself(tmp_path):
    experts, inputs = routed()
    torch.save((moefuse.prepare(experts), inputs, experts(*inputs)), tmp_path / "saved")
    script = (
        "import sys, torch, moefuse\n"
        "moefuse.compile(torch.nn.Linear(2, 2))\n"
        "assert 'transformers' not in sys.modules\n"
        "experts, inputs, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "with torch.no_grad(): assert torch.equal(experts(*inputs), expected)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)


@pytest.mark.parametrize("wrap", [lambda module: module, traced], ids=["eager", "traced"])
def test_changed_weights_and_activations_are_noticed(wrap, launched):
    source, inputs = routed("deepseek_v4")
    prepared = moefuse.prepare(copy.deepcopy(source))
    changes = {
        "limit": 0.25,
        "act_fn": torch.nn.GELU(),
        "down_proj": torch.nn.Parameter(torch.randn_like(source.down_proj)),
    }
    run = wrap(prepared)
    run(*inputs)
    for name, value in changes.items():
        setattr(source, name, value)
        setattr(prepared, name, value)
        assert_close(run(*inputs), source(*inputs))
    assert launched.layers == 1 + len(changes)


def sliced_up_first(packed):
    half = packed.shape[-1] // 2
    return functional.silu(packed[:, half:]) * packed[:, :half]


def clamped_then_split(packed):
    gate, up = torch.split(packed.float().clamp(-1, 1), WIDTH, dim=-1)
    return (gate.tanh() * up).to(packed.dtype)


@pytest.mark.parametrize("wrap", [lambda module: module, traced], ids=["eager", "traced"])
@pytest.mark.parametrize(
    "gate",
    [sliced_up_first, clamped_then_split, lambda packed: packed[..., 1::2].relu() * packed[:, ::2]],
)
def test_the_layout_comes_from_the_modules_own_arithmetic(gate, wrap, launched):
    experts, inputs = routed()
    experts._apply_gate = gate
    expected = experts(*inputs)
    assert_close(wrap(moefuse.prepare(experts))(*inputs), expected)
    assert launched.layers == 1


UNFUSABLE_GATES = [
    (lambda p: p[:, :WIDTH].softmax(-1) * p[:, WIDTH:], "must be elementwise"),
    (lambda p: p[:, :WIDTH] * p[:, ::2], "does both"),
    (lambda p: p[:, 1 : WIDTH + 1], "indexes it otherwise"),
    (lambda p: p[:, :WIDTH] / p.shape[0], "reads the number of rows"),
    (lambda p: p.view(-1, WIDTH, 2).prod(-1), r"first reads \.view"),
    (lambda p: functional.glu(p), "passes it whole"),
]


@pytest.mark.parametrize("gate, reason", UNFUSABLE_GATES)
def test_an_activation_that_cannot_be_lifted_keeps_its_result(gate, reason, launched):
    source, inputs = routed(implementation="batched_mm")
    late = moefuse.prepare(copy.deepcopy(source))
    source._apply_gate = late._apply_gate = gate
    expected = source(*inputs)
    for run in (lambda *given: moefuse.prepare(source)(*given), late, traced(late, fullgraph=True)):
        with pytest.warns(UserWarning, match=f"MixtralExperts unfused: .*{reason}"):
            assert torch.equal(run(*inputs), expected)
    assert source.config._experts_implementation == "batched_mm"
    assert not launched


def test_an_eager_forward_that_ignores_its_gate_keeps_its_result(launched):
    experts, inputs = routed(implementation="eager")
    experts._apply_gate = sliced_up_first
    expected = experts(*inputs)
    assert_close(moefuse.prepare(experts)(*inputs), expected)
    assert experts.config._experts_implementation == "eager"  # it is fused as a loop
    assert launched.layers == 1


def assert_one_layer_is_left_alone(model, launched, warning):
    tokens = torch.randint(64, (1, 3), device=DEVICE)
    expected = model(tokens).logits
    with pytest.warns(UserWarning, match=warning):
        moefuse.prepare(model)
    assert error(model(tokens).logits, expected) < 1e-5
    assert launched.layers == 1


def test_experts_with_an_interface_of_their_own_are_left_alone(launched):
    class OwnInterface(interface.ExpertsInterface):
        _global_mapping = {"grouped_mm": lambda module, x, ids, weights: 2 * x}  # noqa: RUF012

    @interface.use_experts_implementation(experts_interface=OwnInterface())
    class Quantised(torch.nn.Module):
        def __init__(self, config):
            super().__init__()

    model = tiny_model("mixtral")
    model.model.layers[0].mlp.experts = Quantised(model.config)
    assert_one_layer_is_left_alone(
        model, launched, "Quantised unfused: it has implementations of its own"
    )


class Halved(torch.Tensor):
    """A weight format: what is stored is not the value."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) / 2 if function is functional.linear else result


@pytest.mark.parametrize("case", ["float64", "autocast", "subclass"])
def test_other_weights_and_precisions_keep_the_sources_result(case, launched):
    dtype = torch.float64 if case == "float64" else torch.float32
    source, inputs = routed(implementation="eager", dtype=dtype)
    prepared = moefuse.prepare(copy.deepcopy(source))
    if case == "subclass":
        for experts in (source, prepared):
            stack = experts.down_proj.data.as_subclass(Halved)
            del experts.down_proj
            experts.down_proj = stack
    reason = {"float64": "float64", "autocast": "compute in torch.bfloat16", "subclass": "Halved"}
    with (
        torch.autocast(DEVICE, torch.bfloat16, enabled=case == "autocast"),
        pytest.warns(UserWarning, match=reason[case]),
    ):
        assert torch.equal(prepared(*inputs), source(*inputs))
    assert not launched


def test_autocast_to_the_weights_dtype_is_fused(launched):
    experts, (x, ids, weights) = routed(dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = experts(x.float(), ids, weights)
        out = moefuse.prepare(experts)(x.float(), ids, weights)
    assert out.dtype is expected.dtype is torch.float32
    assert_close(out, expected, torch.bfloat16)
    assert launched.layers == 1


def test_a_parametrised_weight_takes_effect(launched):
    """This is how PEFT applies LoRA to experts."""
    source, inputs = routed()
    prepared = moefuse.prepare(copy.deepcopy(source))
    for experts in (source, prepared):
        parametrize.register_parametrization(experts, "gate_up_proj", torch.nn.Hardtanh(-0.1, 0.1))
    assert_close(prepared(*inputs), source(*inputs))
    assert launched.layers == 1


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_sentinel_ids_follow_the_source(implementation, launched):
    experts, (x, ids, weights) = routed("gpt_oss", implementation)
    ids[0, 1] = ids[2, 0] = EXPERTS
    if hasattr(experts, "_is_expert_parallel"):  # without it, newer releases take no such ids
        experts._is_expert_parallel = True
    if implementation == "eager":  # its one_hot refuses them, and its loop means to skip them
        expected = experts(x, ids.clamp(max=EXPERTS - 1), weights * (ids < EXPERTS))
    else:
        expected = experts(x, ids, weights)
    assert_close(moefuse.prepare(experts)(x, ids, weights), expected)
    assert launched.layers == 1


@pytest.mark.parametrize("implementation, compiled", [("eager", False), ("batched_mm", True)])
def test_gradients_are_the_sources(implementation, compiled, launched):
    source, (x,) = build("qwen2_moe", implementation=implementation)
    prepared = moefuse.prepare(copy.deepcopy(source))
    if compiled:
        prepared = torch.compile(prepared, backend="aot_eager", fullgraph=True)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad\(\)"):
        gradients = [
            torch.autograd.grad(block(x).square().sum(), list(block.parameters()))
            for block in (prepared, source)
        ]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)
    assert not launched
    assert_close(prepared(x), source(x))
    assert launched.layers == 1


@pytest.mark.parametrize("exported", [False, True])
def test_one_traced_graph_serves_every_token_count(exported, launched):
    source, (x,) = build("gpt_oss", implementation="eager")
    block = moefuse.prepare(copy.deepcopy(source))
    if exported:
        planning._cached_plan.cache_clear()  # planning traces too, which an export must not record
        sizes = ({1: torch.export.Dim.DYNAMIC},)
        block = torch.export.export(block, (x,), dynamic_shapes=sizes).module()
    else:
        block = traced(block, fullgraph=True, dynamic=True)
        block(x)
    x = torch.randn(2, 7, HIDDEN, device=DEVICE)
    launched.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(block(x)[0], source(x)[0])
    assert launched.layers == 1


def test_llama4_whose_experts_only_a_graph_shows(launched):
    sizes = dict(hidden_size=32, intermediate_size=48, intermediate_size_mlp=48, head_dim=16)
    config = transformers.Llama4TextConfig(
        **sizes,
        **dict(num_local_experts=4, num_hidden_layers=2, vocab_size=64, pad_token_id=0),
        **dict(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2),
    )
    model = transformers.Llama4ForCausalLM(config).eval().to(DEVICE)
    expected = generated(model)
    assert error(generated(moefuse.prepare(model)), expected) < 1e-5
    assert launched.layers == launched.count("moe_route") == 2 * STEPS
    report = moefuse.explain(model, torch.tensor([[5, 9]], device=DEVICE), use_cache=False)
    assert (len(report.fused), report.skipped) == (2, [])


@pytest.mark.skipif(
    "has_post_expert_norm"
    not in inspect.signature(interface.use_experts_implementation).parameters,
    reason="this release of transformers has no such experts",
)
def test_experts_that_normalise_their_outputs_are_left_alone(launched):
    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: rows / rows.norm(dim=-1, keepdim=True)
    assert_one_layer_is_left_alone(model, launched, "unfused: it normalises each expert's output")
