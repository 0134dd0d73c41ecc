"""The graphs of `moefuse.speculate`: how many there are, when they are renewed, and when freed."""

import gc
import warnings
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import moefuse
from moefuse.speculation import compiling, session
from tests.speculation import assert_same, blurred, language_model, plain, prompts, speculated
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("by_definition")

COMPILED = dict(disable_compile=False)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moefuse.speculate runs")
        yield


def compiled_anywhere(model):
    model.generation_config.compile_config = config = transformers.CompileConfig()
    config._compile_all_devices = True
    return model


@pytest.fixture
def graphs(monkeypatch):
    """How many Dynamo has made. They run as they are, without Inductor."""
    made = []
    monkeypatch.setattr(compiling, "backend", lambda graph, *_, **__: made.append(1) or graph)
    return made


def trace_in_place_of_a_capture(work, device):
    """As a CUDA graph does, it fixes tensors and numbers, and cannot read a value on the host."""
    with mock.patch.object(
        compiling.Compiled, "__call__", lambda self, *given: self._eager(*given)
    ):
        return make_fx(work, tracing_mode="fake", _allow_non_fake_inputs=True)()


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], session.capture if DEVICE == "cuda" else trace_in_place_of_a_capture
    monkeypatch.setattr(session, "capture", lambda *given: made.append(1) or capture(*given))
    return made


def test_other_lengths_and_settings_need_no_new_graph(graphs, captures):
    model = compiled_anywhere(language_model())
    draft, settings = blurred(model), dict(num_draft_tokens=1, **COMPILED)
    for length, new, penalty, end in [(5, 14, 1.2, 3), (9, 6, 3.0, 17), (2, 30, 0.5, 40)]:
        varied = dict(max_new_tokens=new, min_new_tokens=new // 2, repetition_penalty=penalty)
        assert_same(model, draft, prompts(length, 1), eos_token_id=end, **varied, **settings)
    assert (len(graphs), len(captures)) == (2, 1)
    inputs = prompts(4, 2)
    sampled = [
        speculated(model, draft, inputs, do_sample=True, temperature=heat, top_k=k, **settings)
        for heat, k in [(2.0, 50), (0.7, 1)]
    ]
    assert sampled[0].sequences.tolist() != sampled[1].sequences.tolist()
    assert sampled[1].sequences.tolist() == plain(model, inputs).tolist()
    assert (len(graphs), len(captures)) == (2, 2)


def test_a_changed_model_is_captured_again(graphs, captures):
    base, inputs = compiled_anywhere(language_model()), prompts(4, 2)
    draft, settings = blurred(base), dict(num_draft_tokens=1, **COMPILED)
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    outputs = [assert_same(model, draft, inputs, **settings)]
    base.lm_head.weight.data = base.lm_head.weight.flip(0)
    outputs.append(assert_same(model, draft, inputs, **settings))
    with model.disable_adapter():
        outputs.append(assert_same(model, draft, inputs, **settings))
    assert len({str(each.sequences.tolist()) for each in outputs}) == len(captures) == 3


def test_caches_go_when_asked_and_with_either_model(graphs):
    models = [compiled_anywhere(language_model()), language_model(), language_model()]

    def cache_after(draft, **keywords):
        speculated(models[0], draft, prompts(3), **keywords)
        stores = session._sessions[models[0]][draft].target.stores
        return weakref.ref(stores[0][0]) if stores else None

    first, second = cache_after(models[1], **COMPILED), cache_after(models[2])
    assert cache_after(models[1], **COMPILED)() is first()
    assert cache_after(models[2], keep_caches=False) is second() is None
    for index, cache in [(2, cache_after(models[2])), (0, first)]:
        assert cache() is not None
        weight = weakref.ref(models.pop(index).lm_head.weight)
        gc.collect()
        assert cache() is weight() is None


def test_a_step_that_is_not_one_graph_runs_eagerly(graphs, captures):
    model = compiled_anywhere(language_model())
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: out if out.any() else -out)
    with pytest.warns(UserWarning, match="runs LlamaForCausalLM eagerly"):
        assert_same(model, model, prompts(4, 2), **COMPILED)
    assert not captures


@pytest.mark.parametrize("prepared", [True, False])
def test_the_backend_fuses_a_targets_experts(prepared, monkeypatch):
    model, plans = language_model("qwen3_moe", **EXPERTS), []
    draft, inputs = language_model(), prompts(5, 2)
    expected = plain(model, inputs)

    def fusing(graph, example, **_):
        fused = moefuse.fuse(graph, example)
        plans.append(str(fused.graph).count("moefuse.routed_moe"))
        return fused

    monkeypatch.setattr(compiling, "backend", fusing)
    compiled_anywhere(moefuse.prepare(model) if prepared else model)
    assert speculated(model, draft, inputs, **COMPILED).sequences.tolist() == expected.tolist()
    assert plans == [0, 1]


@pytest.mark.gpu
def test_cuda_graphs_of_compiled_steps(captures):
    model = moefuse.prepare(language_model("qwen3_moe", **EXPERTS))
    draft = blurred(model)
    for lengths, new in [((5, 1, 3), 14), ((9, 9, 2), 40), ((2, 4, 1), 7)]:
        assert_same(model, draft, prompts(*lengths), max_new_tokens=new, eos_token_id=3, **COMPILED)
    assert len(captures) == 1
    assert_same(model, draft, prompts(6, 2, 4), no_repeat_ngram_size=2, **COMPILED)
    assert_same(model, draft, prompts(6, 2, 4), repetition_penalty=1.5, **COMPILED)
    # These make the batch and the cache's length dynamic.
    assert_same(model, draft, prompts(300, 7), **COMPILED)
    assert len(captures) == 4


@pytest.mark.gpu
def test_replays_follow_the_seed(graphs, captures):
    model = language_model().bfloat16()
    draft, inputs = blurred(model), prompts(5, 2)

    def sampled(seed):
        torch.manual_seed(seed)
        settings = dict(do_sample=True, temperature=3.0, top_p=0.95, max_new_tokens=60)
        return speculated(model, draft, inputs, **settings, **COMPILED).sequences.tolist()

    assert sampled(1) == sampled(1) != sampled(2)
    assert len(set(sampled(3)[0][-30:])) > 12  # each replay draws new numbers
    assert len(captures) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("more", [{}, dict(no_repeat_ngram_size=2)])
def test_inputs_on_the_cpu_give_a_result_there(more, graphs):
    model, inputs = language_model(), prompts(5, 2)
    settings = dict(eos_token_id=3, min_new_tokens=4, **more)
    on_cpu = {name: each.cpu() for name, each in inputs.items()}
    output = speculated(model, blurred(model), on_cpu, **settings, **COMPILED)
    assert torch.equal(output.sequences, plain(model, inputs, **settings).cpu())
