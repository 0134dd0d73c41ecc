"""A different adapter for each request: batches, `generate`, compiled code and CUDA graphs."""

import copy
import functools
import runpy
import threading
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import moefuse
from moefuse import AdapterPool, ops
from tests.adapter_folders import (
    ATTENTION,
    STACKS,
    assert_rows_match,
    base_model,
    prompts,
    save_adapter,
)
from tests.loops import HIDDEN, Block
from tests.support import DEVICE, assert_close, error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
by_definition = pytest.mark.usefixtures("by_definition")
ADAPTERS = {
    "a": dict(target_modules=ATTENTION, r=1),
    "b": dict(target_modules="all-linear", r=8, lora_alpha=16),
    "c": dict(target_parameters=STACKS, r=3),
    "d": dict(target_modules=["lm_head", "o_proj"], r=5),
    "spare": dict(target_modules=["k_proj"], target_parameters=STACKS[1:], r=2),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(1)
    return {
        name: save_adapter(base_model(), tmp_path_factory.mktemp(name), **settings)
        for name, settings in ADAPTERS.items()
    }


@pytest.fixture(scope="module")
def references(saved):
    return {None: base_model(), **{name: each.reference for name, each in saved.items()}}


@pytest.fixture
def pool(saved):
    pool = AdapterPool(base_model(), slots=4, max_rank=8, max_tokens=64)
    for name in "abcd":
        pool.load(name, saved[name].folder)
    return pool


@pytest.fixture
def check(references):
    return lambda logits, names, tokens: assert_rows_match(
        logits, map(references.get, names), tokens
    )


class Graphs(list):
    """A backend that counts."""

    def __call__(self, graph, inputs):
        self.append(inputs)
        return graph

    def __deepcopy__(self, memo):  # `generate` copies its configuration
        return self


def pack(requests, padding=0):
    """The arguments of a call in which no request sees another."""
    lengths = [len(each) for each in requests] + [padding]
    tokens = torch.cat([*requests, requests[0].new_ones(padding)])
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
    blocks = torch.block_diag(*[torch.ones(length, length).tril() for length in lengths])
    mask = blocks.log()[None, None].to(DEVICE)
    return dict(input_ids=tokens[None], position_ids=positions[None], attention_mask=mask)


def test_every_slot_and_rows_with_no_adapter(pool, check):
    names, tokens = ["d", None, "a", "c", "b", None], prompts(6, 2)
    with pool.use(names):
        logits = pool.model(tokens).logits
    check(logits, names, tokens)
    assert torch.equal(logits[[1, 5]], pool.model(tokens).logits[[1, 5]])


@by_definition
def test_blocks_nest_and_one_name_serves_any_batch(pool, check):
    model, tokens = pool.model, prompts(2)
    pool.assign(["a", "b"])
    with pool.use("c"):
        with pool.use(["d"]):
            check(model(tokens[:1]).logits, "d", tokens[:1])
        check(model(inputs_embeds=model.model.embed_tokens(tokens)).logits, "cc", tokens)
    check(model(tokens).logits, "ab", tokens)
    pool.assign(None)
    check(model(tokens).logits, [None, None], tokens)


@by_definition
@pytest.mark.parametrize("form", ["lengths", "cumulative_lengths"])
def test_a_packed_batch_of_prefill_and_decode(form, pool, check, references):
    names, lengths = ["b", "d", "a", None, "c"], [4, 1, 0, 2, 1]
    requests = [prompts(1, length)[0] for length in lengths]
    offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    given = {form: lengths if form == "lengths" else offsets}
    kept = offsets[[2, 5, 1]].long() - 1
    with pool.use(names, **given, tokens=10):
        logits = pool.model(**pack(requests, 2)).logits[0]
        assert_close(pool.model(**pack(requests, 2), logits_to_keep=kept).logits[0], logits[kept])
        assert_close(pool.model(**pack(requests, 2), logits_to_keep=6).logits[0], logits[-6:])
    parts = zip(
        logits.split([*lengths, 2]), [*names, None], [*requests, offsets.new_ones(2)], strict=True
    )
    check(*zip(*[part for part in parts if len(part[0])], strict=True))


def generated(model, tokens, **keywords):
    """The logits of each prompt's rows, at each step."""
    output = model.generate(
        tokens, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **keywords
    )
    return torch.stack(output.logits, 1).unflatten(0, (len(tokens), -1))


def assert_generates(model, names, references, tokens, **keywords):
    for logits, name, prompt in zip(
        generated(model, tokens, **keywords), names, tokens, strict=True
    ):
        assert error(logits, generated(references[name], prompt[None], **keywords)[0]) < 1e-4


@by_definition
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        dict(cache_implementation="static", disable_compile=True),
        dict(num_beams=3, num_return_sequences=2),
        dict(do_sample=True, top_k=1, num_return_sequences=2),
    ],
    ids=["dynamic", "static", "beams", "samples"],
)
def test_generate(keywords, pool, references, check):
    names, tokens = ["b", None, "d"], prompts(3)
    with pool.use(names):
        assert_generates(pool.model, names, references, tokens, **keywords)
        check(pool.model(tokens).logits, names, tokens)


@by_definition
def test_compiled_decode_is_traced_once(pool, references, saved):
    graphs, tokens = Graphs(), prompts(2)
    config = transformers.CompileConfig(backend=graphs, mode=None, fullgraph=True)
    config._compile_all_devices = True
    pool.model.generation_config.update(compile_config=config, cache_implementation="static")
    for names in (["b", "d"], [None, "c"]):
        with pool.use(names):
            assert_generates(pool.model, names, references, tokens)
    assert len(graphs) == 1


@by_definition
def test_no_change_to_the_pool_recompiles(pool, check, saved):
    graphs, tokens = Graphs(), prompts(1, 4)
    compiled = torch.compile(pool.model, backend=graphs, fullgraph=True)
    halves = tokens.view(2, 2)

    def run():
        return compiled(**pack(list(halves)), use_cache=False).logits.view(2, 2, -1)

    check(run(), [None, None], halves)
    pool.assign(["b"])
    check(run(), "bb", halves)
    pool.assign(["a", "c"])
    with pytest.raises(ValueError, match=r"assigned to a batch of 2 rows, got .* \[1, 4\]"):
        run()
    pool.assign(["c", "d"], [2, 2])
    check(run(), "cd", halves)
    pool.load("c", saved["spare"].folder)
    check(run(), ["spare", "d"], halves)
    pool.unload("b")
    with torch.inference_mode():
        pool.load("e", saved["a"].folder)
        pool.assign([None, "e", "a"], [2, 2, 0])
    check(run(), [None, "a"], halves)
    [inputs] = graphs
    assert all(isinstance(each, torch.Tensor) for each in inputs)  # a number keys CUDA graphs


@by_definition
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_one_dynamic_graph_serves_every_batch(whole, pool, check):
    graphs, model = Graphs(), pool.model
    (model if whole else model.model.layers[0]).compile(
        backend=graphs, dynamic=True, fullgraph=True
    )
    for names, length in (("abc", 5), ("db", 7), ("cdab", 3)):
        with pool.use(list(names)):
            tokens = prompts(len(names), length)
            check(model(tokens, use_cache=False).logits, names, tokens)
    assert len(graphs) == 1


@by_definition
def test_an_error_inside_traced_code_leaves_it_compiled(pool):
    graphs, x = Graphs(), torch.ones(3, 32, device=DEVICE)
    compiled = torch.compile(lambda x: pool.model.lm_head(x), backend=graphs)
    with pool.use(["d", None]), pytest.raises(RuntimeError, match="a batch of 2 rows"):
        compiled(x)
    with pool.use(["d", None, None]):
        assert_close(compiled(x), pool.model.lm_head(x))
    assert len(graphs) == 1


@by_definition
def test_the_layers_are_fused_with_the_models_options(pool):
    moefuse.prepare(pool.model, batch_invariant=True)
    report = moefuse.explain(pool.model, prompts(3, 1), use_cache=False)
    assert not report.skipped
    assert "moe" in [each.kind for each in report.fused]
    with mock.patch("moefuse.pool.layers.lora_linear") as operator:
        pool.model.lm_head(torch.ones(1, 32, device=DEVICE))
    assert operator.call_args.kwargs["batch_invariant"]


@by_definition
def test_a_loop_over_experts(tmp_path):
    model = torch.nn.Sequential(Block()).eval().to(DEVICE)
    base, x = copy.deepcopy(model), torch.randn(2, 3, HIDDEN, device=DEVICE)
    saved = save_adapter(model, tmp_path / "a", target_modules=["gate", "down"], r=2)
    router = save_adapter(model, tmp_path / "b", target_modules=["router"])
    pool = AdapterPool(model)
    pool.load("a", saved.folder)
    with pool.use([None, "a"]):
        assert_close(model(x), torch.cat([base(x[:1]), saved.reference(x[1:])]))
    with pytest.raises(ValueError, match=r"`0\.router\.weight`, which is in a layer of experts"):
        pool.load("b", router.folder)


@by_definition
def test_a_model_with_images_takes_adapters_on_its_text_alone(tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(text_config=base_model().config, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config).eval().to(DEVICE)
    text = save_adapter(model, tmp_path / "text", target_modules=["o_proj"])
    both = save_adapter(model, tmp_path / "both", target_modules=["q_proj"])
    pool, tokens = AdapterPool(model), prompts(1)
    pool.load("text", text.folder)
    with pool.use(["text"]):
        assert_rows_match(model(tokens).logits, [text.reference], tokens)
    with pytest.raises(ValueError, match=r"vision_tower.*outside the language model"):
        pool.load("both", both.folder)


@by_definition
def test_a_batch_that_does_not_fit_is_an_error(saved):
    model = base_model()
    pool = AdapterPool(model, targets="experts", max_tokens=16)  # they see flattened tokens
    pool.load("c", saved["c"].folder)
    with pool.use(["c", None]):
        generate = functools.partial(model.generate, max_new_tokens=1)
        for call in (model, model.model, model.forward, generate):
            with pytest.raises(ValueError, match=r"a batch of 2 rows, got .* \[4, 3\]"):
                call(prompts(4))
        with pytest.raises(ValueError, match=r"a batch of 2 rows, got .* \[1, 1\]"):
            generate(prompts(1), num_beams=2)
        with pytest.raises(ValueError, match=r"a batch of 2 rows, got .* \[6\]"):
            model.model.layers[0].mlp(torch.ones(3, 2, 32, device=DEVICE))
        with pytest.raises(ValueError, match="18 tokens is more than the pool's max_tokens=16"):
            model(prompts(2, 9))
    with pool.use(["c", None], [4, 2]):
        for shape in ((1, 5), (2, 3)):
            with pytest.raises(ValueError, match="6 tokens that are packed in one row"):
                model(prompts(*shape))


def test_bad_requests_leave_the_assignment(pool, saved):
    pool.assign(["a", None, "b"])
    for message, names, keywords in [
        ("unknown adapter 'z': the pool holds", ["a", "z"], {}),
        ("unknown adapter 0", [0], {}),
        ("an entry for each request", [], {}),
        ("an entry for each request", {"a", "b"}, {}),
        ("needs a list of names", "a", dict(lengths=[1])),
        ("lengths must be 2 integers", ["a", "b"], dict(lengths=[1])),
        ("lengths must be 1 integers, got torch.float32", ["a"], dict(lengths=[1.5])),
        ("must start at 0", ["a"], dict(cumulative_lengths=[1, 2])),
        ("in order", ["a", "b"], dict(lengths=[3, -1])),
        ("got both", ["a"], dict(lengths=[1], cumulative_lengths=[0, 1])),
        ("more than tokens=2", ["a"], dict(lengths=[3], tokens=2)),
        ("give its lengths", ["a"], dict(tokens=2)),
        ("max_tokens=64", ["a"], dict(lengths=[10**12])),
        ("max_tokens=64", ["a"] * 65, {}),
    ]:
        with pytest.raises(ValueError, match=message):
            pool.assign(names, **keywords)
        with pytest.raises(ValueError, match=message), pool.use(names, **keywords):
            pass
        assert pool.adapter_ids([3]).tolist() == [0, -1, 1]
    with pytest.raises(ValueError, match="the pool is full"):
        pool.load("spare", saved["spare"].folder)
    with pytest.raises(ValueError, match="unknown adapter 'z'"):
        pool.unload("z")
    with pool.use("c"), pytest.raises(ValueError, match="while requests are assigned"):
        pool.unload("a")
    assert pool.names == list("abcd")


def test_another_thread_waits_for_a_block_to_end(pool):
    other = threading.Thread(target=pool.assign, args=["b"])
    with pool.use("a"):
        other.start()
        other.join(0.2)
        assert pool.adapter_ids([1]).item() == pool.slot("a")
    other.join()
    assert pool.adapter_ids([1]).item() == pool.slot("b")


def test_models_that_cannot_have_a_pool(pool):
    for message, model, keywords in [
        ("has a pool already", pool.model, {}),
        ("PEFT's layers", peft.get_peft_model(base_model(), peft.LoraConfig(**ADAPTERS["a"])), {}),
        ("on one CPU or GPU", base_model().to("meta"), {}),
        ("would adapt nothing", torch.nn.Linear(2, 2).double(), {}),
        ("target 'query' names nothing.* q_proj", base_model(), dict(targets=["query"])),
        ("slots must be a positive integer", torch.nn.Linear(2, 2), dict(slots=0)),
    ]:
        with pytest.raises(ValueError, match=message):
            AdapterPool(model, **keywords)


@by_definition
def test_the_model_stays_the_base_model(saved, check, tmp_path):
    model, tokens = moefuse.prepare(base_model()), prompts(2)

    def structure():
        return [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    compiled = torch.compile(model)
    before, pool = structure(), AdapterPool(compiled)
    pool.load("b", saved["b"].folder)
    with pool.use(["b", None]):
        model.save_pretrained(tmp_path)
        twin = copy.deepcopy(model)
    check(twin(tokens).logits, ["b", None], tokens)
    torch.testing.assert_close(model.state_dict(), base_model().state_dict(), rtol=0, atol=0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    check(loaded(tokens).logits, [None, None], tokens)
    pool.assign("b")
    pool.detach()
    assert structure() == before
    check(model(tokens).logits, [None, None], tokens)
    with pytest.raises(RuntimeError, match="detached"):
        pool.assign(None)


@by_definition
def test_the_operators_take_a_layers_factors_and_the_ids(pool, references):
    layer, x = pool.model.model.layers[0], torch.randn(2, 3, 32, device=DEVICE)
    weights, ids = torch.rand(2, 3, 4, device=DEVICE).topk(2)
    stacks = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
    adapter_ids = pool.adapter_ids(x.shape[:-1])
    lora = pool.lora("model.layers.0.self_attn.q_proj")
    pool.assign(["b", "c"])
    queries = ops.lora_linear(x, layer.self_attn.q_proj.weight, lora=lora, adapter_ids=adapter_ids)
    assert lora.a.is_contiguous() and lora.b.mT.is_contiguous()
    assert lora.ranks.tolist() == [1, 8, 0, 0]
    lora = pool.lora("model.layers.0.mlp.experts")
    mixed = ops.moe(x, ids, weights, *stacks, lora=lora, adapter_ids=adapter_ids)
    for row, name in enumerate("bc"):
        theirs = references[name].get_decoder().layers[0]
        assert_close(queries[row], theirs.self_attn.q_proj(x[row]))
        assert_close(mixed[row], theirs.mlp.experts(x[row], ids[row], weights[row]))


def test_only_the_targets_take_memory():
    pool = AdapterPool(base_model(layers=2), 3, 4, targets=["layers.1.mlp.experts"], max_tokens=1)
    factors = 3 * 4 * (8 * (32 + 32) + 4 * (16 + 32)) * 4
    assert factors < pool.nbytes < factors + 100


@by_definition
def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/many_adapters.py", run_name="__main__")
    assert "Each request matches PEFT." in capsys.readouterr().out


@pytest.mark.gpu
def test_lengths_on_the_gpu_are_never_read(pool):
    lengths = torch.tensor([2, 0, 1], device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pool.assign(["a", "b"])
        pool.assign(["a", "b"], [1, 2])
        pool.assign(["d", "a", "b"], lengths, tokens=4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pool.adapter_ids([4]).tolist() == [3, 3, 1, -1]
    with pytest.raises(ValueError, match="need tokens="):
        pool.assign(["d", "a", "b"], lengths)


def assert_follows_the_pool(run, tokens, pool, saved, check):
    for names in (["b", None, "d"], ["c", "a", "b"]):
        pool.assign(names)
        check(run(), names, tokens)
    pool.load("a", saved["spare"].folder)
    check(run(), ["c", "spare", "b"], tokens)


def causal(tokens):
    """With its mask given, the model reads nothing on the host."""
    mask = pack([tokens[0]])["attention_mask"].repeat(len(tokens), 1, 1, 1)
    return dict(input_ids=tokens, attention_mask=mask, use_cache=False)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 4])
def test_a_users_cuda_graph_follows_the_pool(length, pool, saved, check):
    tokens, graph = prompts(3, length), torch.cuda.CUDAGraph()
    inputs = causal(tokens)
    pool.model(**inputs)
    with torch.cuda.graph(graph):
        logits = pool.model(**inputs).logits
        with pytest.raises(RuntimeError, match="outside the capture"):
            pool.assign("a")
    assert_follows_the_pool(lambda: graph.replay() or logits, tokens, pool, saved, check)


@pytest.mark.gpu
def test_reduce_overhead_never_recaptures(pool, saved, check, launched):
    compiled, tokens = (
        moefuse.compile(pool.model, mode="reduce-overhead", fullgraph=True),
        prompts(3, 1),
    )
    inputs, launched.keeps_values = causal(tokens), False
    for _ in range(3):
        compiled(**inputs)
    assert launched
    launched.clear()
    assert_follows_the_pool(lambda: compiled(**inputs).logits.clone(), tokens, pool, saved, check)
    assert not launched  # a replay launches nothing from Python


@pytest.mark.gpu
def test_generate_compiles_its_decode_once_on_a_gpu(pool, references):
    tokens, stance = prompts(2), "default"
    pool.model.generation_config.cache_implementation = "static"
    for names in (["b", "d"], [None, "c"], ["a", "b"]):
        with pool.use(names), torch.compiler.set_stance(stance):
            assert_generates(pool.model, names, references, tokens)
        stance = "fail_on_recompile"


@pytest.mark.parametrize("name, most", [("slots", 1023), ("max_rank", 512), ("max_tokens", 2**30)])
def test_a_pool_past_the_kernels_limits_is_refused_before_it_allocates(name, most):
    with pytest.raises(ValueError, match=f"{name} must be at most {most}, got {most + 1}"):
        AdapterPool(torch.nn.Linear(2, 2), **{name: most + 1})
