"""What the adapter pool reads from a folder, and what it refuses."""

import copy
import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from moefuse import AdapterPool
from tests.adapter_folders import (
    ATTENTION,
    STACKS,
    Saved,
    assert_rows_match,
    base_model,
    edit_config,
    edit_tensors,
    prompts,
    randomise,
    save_adapter,
)
from tests.support import error

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.usefixtures("by_definition"),
]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
WEIGHTS = "adapter_model.safetensors"


def assert_serves(model, saved, **keywords):
    base, pool = copy.deepcopy(model), AdapterPool(model, **keywords)
    pool.load("tuned", saved.folder)
    tokens = prompts(1).expand(2, -1)
    with pool.use([None, "tuned"]):
        logits = model(tokens).logits
    assert_rows_match(logits, [base, saved.reference], tokens)
    assert error(logits[1], logits[0]) > 1e-3


PATTERNS = dict(rank_pattern={"v_proj": 2, "down_proj": 3}, alpha_pattern={r"0\..*q_proj": 30})
SHARED = dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1, head_dim=8)
LATENT = dict(q_lora_rank=8, kv_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
CONFIGS = {
    "all-linear": ("qwen3_moe", {}, dict(target_modules="all-linear", r=16)),
    "patterns": (
        "qwen3_moe",
        {},
        dict(target_modules=ATTENTION, target_parameters=STACKS, use_rslora=True, **PATTERNS),
    ),
    "one layer": ("mixtral", dict(layers=2), dict(target_modules=ATTENTION, layers_to_transform=1)),
    "only down": ("mixtral", {}, dict(target_parameters=STACKS[1:])),
    "only gate_up": ("mixtral", {}, dict(target_parameters=STACKS[:1])),
    "transposed": ("gpt_oss", {}, dict(target_parameters=[*STACKS, "router.weight"])),
    "shared expert": ("qwen2_moe", {}, dict(target_modules="all-linear")),
    "router in fp32": (
        "deepseek_v3",
        dict(layers=2, **SHARED, **LATENT),
        dict(target_modules="all-linear"),
    ),
    "head": ("llama", dict(tie_word_embeddings=True), dict(target_modules=["lm_head"])),
    "linear's parameter": ("llama", {}, dict(target_parameters=["k_proj.weight"])),
    "fan_in_fan_out": ("gpt2", {}, dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
    "conv1d's parameter": ("gpt2", {}, dict(target_parameters=["c_proj.weight"])),
    "mica": ("llama", {}, dict(target_modules=ATTENTION, init_lora_weights="mica")),
}


@pytest.mark.parametrize("family, sizes, settings", CONFIGS.values(), ids=CONFIGS)
def test_an_adapter_matches_peft(family, sizes, settings, tmp_path):
    model = base_model(family, **sizes)
    assert_serves(model, save_adapter(model, tmp_path, **settings))


def test_an_adapter_that_transformers_saved(tmp_path):
    model = base_model()
    tuned = copy.deepcopy(model)
    tuned.add_adapter(
        peft.LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    )
    randomise(tuned).save_pretrained(tmp_path)
    assert_serves(model, Saved(tmp_path, tuned))


def test_a_named_adapter_in_a_pickle(tmp_path):
    model, config = base_model(), peft.LoraConfig(target_modules=ATTENTION)
    tuned = randomise(peft.get_peft_model(copy.deepcopy(model), config, adapter_name="tuned"))
    tuned.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(FileNotFoundError, match="sub-folders, tuned"):
        AdapterPool(copy.deepcopy(model)).load("other", tmp_path)
    save_adapter(model, tmp_path, target_modules=ATTENTION)  # "default" goes beside the sub-folder
    assert_serves(model, Saved(tmp_path, tuned))


@pytest.mark.parametrize(
    "old, new",
    [
        ("base_model.model.", ""),
        ("model.model.", "model."),
        ("model.model.", "model._orig_mod.model."),
        (".weight", ".default.weight"),
    ],
)
def test_other_spellings_of_the_keys(old, new, tmp_path):
    model = base_model()
    saved = save_adapter(model, tmp_path, target_modules=ATTENTION, target_parameters=STACKS)
    edit_tensors(tmp_path, lambda each: {key.replace(old, new): each[key] for key in each})
    assert_serves(model, saved)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.float8_e4m3fn])
def test_factors_of_any_dtype(dtype, tmp_path):
    model = base_model()
    saved = save_adapter(model, tmp_path, target_modules=ATTENTION)
    edit_tensors(tmp_path, lambda each: {key: each[key].to(dtype) for key in each})
    for name, factor in saved.reference.named_parameters():
        if "lora_" in name:
            factor.copy_(factor.to(dtype))
    assert_serves(model, saved)


@pytest.mark.parametrize(
    "family, release, backwards",
    [
        ("qwen3_moe", None, True),
        ("qwen3_moe", "0.19.0", True),
        ("qwen3_moe", "0.19.1", False),
        ("gpt_oss", "0.18.1", False),
        ("gpt_oss", "0.19.0", True),
        ("gpt_oss", "0.22.1.dev0@abc", False),
    ],
)
def test_the_release_and_not_the_shape_tells_the_orientation(family, release, backwards, tmp_path):
    model = base_model(family)
    saved = save_adapter(model, tmp_path, target_parameters=STACKS[:1], r=3)

    def turned(tensors):
        (a_key, a), (b_key, b) = sorted(tensors.items())
        assert a.shape == b.T.shape
        new_a, new_b = b.view(-1, 3, 4).permute(2, 1, 0), a.view(4, 3, -1).permute(2, 1, 0)
        return {a_key: new_a.flatten(0, 1), b_key: new_b.flatten(1)}

    if backwards:
        edit_tensors(tmp_path, turned)
    edit_config(tmp_path, peft_version=release)
    assert_serves(model, saved)


def save_for_each_expert(model, folder, block, roles, experts=4, **settings):
    """As on transformers 4, with the router. `roles` name gate, up and down, or are None."""
    merged, tensors = copy.deepcopy(model), {}
    layer = merged.model.layers[0].mlp
    stacks = (*layer.experts.gate_up_proj.chunk(2, 1), layer.experts.down_proj)
    weights = {
        f"experts.{expert}.{role}": stack[expert % 4]
        for role, stack in zip(roles, stacks, strict=True)
        for expert in range(experts if role else 0)
    }
    for name, weight in {"gate": layer.gate.weight, **weights}.items():
        rank, alpha = (
            next((v for k, v in settings.get(key, {}).items() if name.endswith(k)), 4)
            for key in ("rank_pattern", "alpha_pattern")
        )
        a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
        weight += (alpha / rank * b @ a).to(weight)
        prefix = f"base_model.model.model.layers.0.{block}.{name}"
        tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    save_file(tensors, folder / WEIGHTS)
    targets = ["gate", *filter(None, roles)]
    config = dict(peft_type="LORA", r=4, lora_alpha=4, target_modules=targets, **settings)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return Saved(folder, merged)


UNEVEN = dict(rank_pattern={"w3": 2, "1.w1": 7}, alpha_pattern={"2.w2": 16, "w1": 1})


@pytest.mark.parametrize(
    "family, block, roles, settings",
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"), UNEVEN),
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"), {}),
        ("qwen3_moe", "mlp", (None, "up_proj", None), {}),
    ],
)
def test_an_adapter_for_each_expert_goes_onto_the_stacks(family, block, roles, settings, tmp_path):
    model = base_model(family)
    assert_serves(model, save_for_each_expert(model, tmp_path, block, roles, **settings))


@pytest.mark.parametrize("experts, lacking", [(3, "no factors"), (5, "the model has no")])
def test_an_adapter_for_another_number_of_experts(experts, lacking, tmp_path):
    model = base_model()
    save_for_each_expert(model, tmp_path, "mlp", (None, None, "down_proj"), experts)
    with pytest.raises(ValueError, match=f"{lacking}.*another model"):
        AdapterPool(model).load("tuned", tmp_path)


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    model, folder = base_model(layers=2, dtype=torch.float16), tmp_path_factory.mktemp("good")
    save_adapter(model, folder, target_modules=ATTENTION, target_parameters=STACKS, r=4)
    pool = AdapterPool(model, slots=2, max_rank=4, targets=[*ATTENTION, "experts"])
    pool.load("kept", folder)
    return pool, folder


def configured(**fields):
    return lambda folder: edit_config(folder, **fields)


def with_tensors(tensors):
    return lambda folder: edit_tensors(folder, lambda each: each | tensors)


def without(word):
    return lambda folder: edit_tensors(folder, lambda t: {k: t[k] for k in t if word not in k})


def with_pair(module, a=(4, 32), b=(32, 4), value=1.0, **fields):
    def spoil(folder):
        pair = {
            f"{module}.lora_A.weight": torch.ones(a),
            f"{module}.lora_B.weight": torch.full(b, value),
        }
        with_tensors(pair)(folder)
        edit_config(folder, **fields)

    return spoil


def pickled(content):
    def spoil(folder):
        (folder / WEIGHTS).unlink()
        torch.save(content, folder / "adapter_model.bin")

    return spoil


def truncated(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


KEY = QUERY.replace("q_proj", "k_proj")
FAULTS = {
    "peft_type='IA3'": configured(peft_type="IA3"),
    "DoRA": configured(use_dora=True),
    "modules_to_save": configured(modules_to_save=["lm_head"]),
    "lora_bias": configured(lora_bias=True),
    "bias='all'": configured(bias="all"),
    "aLoRA": configured(alora_invocation_tokens=[0]),
    "'pissa_niter_4' is not supported: it changes": configured(init_lora_weights="pissa_niter_4"),
    "'olora'": configured(init_lora_weights="olora"),
    "'loftq'": configured(init_lora_weights="loftq"),
    "use_next_years_idea=True": configured(use_next_years_idea=True),
    "positive integer, got '4'": configured(r="4"),
    "finite number, got nan": configured(lora_alpha=float("nan")),
    "bad value: missing ), unterminated": configured(rank_pattern={"(": 2}),
    "at the config's rank": configured(r=2),
    "config targets no weight": configured(target_modules=["q_proj"]),
    "not by PEFT 0.18.1": configured(peft_version="0.18.1"),
    "which way round": configured(peft_version="0.18.2.dev0@abc"),
    "rank 5 on `model.layers.0.self_attn.q_proj`, where max_rank=4": with_pair(
        QUERY, (5, 32), (32, 5), rank_pattern={"0.self_attn.q_proj": 5}
    ),
    "got [4, 48] and [32, 4]: it was made for another model": with_pair(QUERY, a=(4, 48)),
    "the model has no `model.layers.2": with_pair(QUERY.replace(".0.", ".2.")),
    "targets `model.layers.1.self_attn.q_proj`, but it has no factors": without("layers.1"),
    "not among the pool's targets": with_pair(KEY, target_modules=[*ATTENTION, "k_proj"]),
    "q_proj` are not finite": with_pair(QUERY, value=float("nan")),
    "not finite in torch.float16": with_pair(QUERY, value=-1e6),
    "matrix of floats, got torch.float32 [0]": with_pair(QUERY, b=(0,)),
    "has no lora_B": without("v_proj.lora_B"),
    "holds no LoRA factors": without("lora"),
    "adapts an embedding": with_tensors({"model.embed_tokens.lora_embedding_A": torch.ones(4, 64)}),
    "lora_magnitude_vector` is neither": with_tensors(
        {f"{QUERY}.lora_magnitude_vector": torch.ones(32)}
    ),
    "`lm_head.weight` differs": with_tensors({"lm_head.weight": torch.ones(65, 32)}),
    "adapter_config.json is not a JSON object": truncated("adapter_config.json"),
    "adapter_model.safetensors is damaged": truncated(WEIGHTS),
    "holds more than tensors": pickled({"step": re.compile("")}),
    "does not hold a dictionary": pickled([torch.ones(1)]),
    "has neither adapter_model": lambda folder: (folder / WEIGHTS).unlink(),
    "has no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "is not a folder": shutil.rmtree,
}


def contents(pool):
    layers = [f"model.layers.{number}" for number in range(2)]
    factors = [pool.lora(f"{layer}.self_attn.{name}") for layer in layers for name in ATTENTION]
    factors += [each for layer in layers for each in pool.lora(f"{layer}.mlp.experts").values()]
    return pool.names, [tensor.tolist() for each in factors for tensor in each]


@pytest.mark.parametrize("message, spoil", FAULTS.items(), ids=range(len(FAULTS)))
def test_a_bad_folder_is_named_and_changes_nothing(message, spoil, serving, tmp_path):
    pool, good = serving
    folder, before = shutil.copytree(good, tmp_path / "bad"), contents(pool)
    edit_tensors(folder, lambda each: {key: -each[key] for key in each})
    spoil(folder)
    for name in ("kept", "new"):
        with pytest.raises((ValueError, FileNotFoundError), match=re.escape(message)):
            pool.load(name, folder)
    assert contents(pool) == before
