"""Quantised checkpoints that other tools wrote. See docs/checkpoints.md."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moefuse
from moefuse.cli.main import main
from moefuse.quantization.stack import QuantizedStack
from tests import published
from tests.published import EXPERTS, Checkpoint
from tests.support import DEVICE, error

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
NOISE = 0.03 if DEVICE == "cuda" else 1e-5
# What rounding the experts' inputs may add. The reference model does not round them.
ROUNDING = {None: 0, "int8": 0.04, "fp8": 0.12, "nvfp4": 0.4}
EXPERT = "model.layers.0.mlp.experts"


def load(checkpoint, folder, shards=2, **keywords):
    keywords = {"dtype": DTYPE, "device_map": DEVICE, **keywords}
    return moefuse.from_pretrained(checkpoint.save(folder, shards), **keywords)


def stacks_in(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, QuantizedStack)}


def tokens():
    return torch.arange(7, device=DEVICE)[None]


def assert_matches(model, checkpoint, ran, weight_error=1e-6):
    """Each weight is the library's, the experts are packed, and the logits follow."""
    reference, stacks = checkpoint.reference(), stacks_in(model)
    for name, expected in reference.named_parameters():
        if name in stacks:
            assert stacks[name].codes.is_contiguous() and stacks[name].codes.itemsize == 1
            dense = stacks[name].quantized.dequantized()
            assert error(dense.mT if stacks[name].transposed else dense, expected) < weight_error
        else:
            assert error(model.get_parameter(name), expected) < max(weight_error, NOISE / 5), name
    allowed = NOISE + 10 * weight_error + ROUNDING[next(iter(stacks.values())).quantized.inputs]
    assert error(model(tokens()).logits, reference(tokens()).logits) < allowed
    assert 2 * len(ran) == len(stacks)


def gate_up_of(model):
    return model.get_submodule(EXPERT).gate_up_proj.quantized


@pytest.mark.parametrize(
    ("family", "width", "arguments", "halves"),
    [
        ("qwen3_moe", 128, {}, False),
        ("qwen3_moe", 192, {"scale_fmt": "ue8m0"}, True),
        ("deepseek_v3", 320, {}, True),
        ("mixtral", 208, {"activation_scheme": "static"}, True),
        ("mixtral", 128, {"activation_scheme": "static", "block": None}, True),
        ("nemotron_h", 192, {}, False),  # no gate
    ],
)
def test_fine_grained_fp8(family, width, arguments, halves, tmp_path, ran):
    checkpoint = Checkpoint.random(*published.fp8(**arguments), family=family, width=width)
    model = load(checkpoint, tmp_path)
    assert_matches(model, checkpoint, ran)
    first = next(iter(stacks_in(model).values())).quantized
    assert (first.halves, first.inputs) == (halves, "fp8")
    if "activation_scheme" in arguments:
        assert first.input_scale.tolist() == pytest.approx([0.03] * EXPERTS)
    else:
        assert first.input_block == 128


@pytest.mark.parametrize(
    ("packer", "chosen", "sizes"),
    [
        (published.mxfp4, r"experts\.\w+_proj$", {"family": "gpt_oss", "width": 96}),
        (published.fp8, r"put_linear", {"family": "granitemoe", "width": 192}),
        (published.fp4_experts, r"experts", {}),
    ],
)
def test_stacked_experts_and_fp4(packer, chosen, sizes, tmp_path, ran):
    checkpoint = Checkpoint.random(*packer(), chosen, **sizes)
    assert_matches(load(checkpoint, tmp_path, shards=0), checkpoint, ran)


CHANNELS = {"strategy": "channel", "group_size": None}


@pytest.mark.parametrize(
    ("preset", "weights", "format", "inputs"),
    [
        ("W4A16", {}, "int4", None),
        ("W4A16_ASYM", {"group_size": 32}, "int4", None),
        ("W4A16_ASYM", CHANNELS, "int4", None),
        ("W8A16", {"symmetric": False, "group_size": 64}, "int8", None),
        ("W8A8", {}, "int8", "int8"),
        ("W4AFP8", {"symmetric": False}, "int4", "fp8"),
        ("FP8", {}, "fp8", "fp8"),
        ("FP8_DYNAMIC", {}, "fp8", "fp8"),
        ("FP8_BLOCK", {}, "fp8", "fp8"),
        ("NVFP4A16", {}, "nvfp4", None),
        ("NVFP4", {}, "nvfp4", "nvfp4"),
        ("MXFP4A16", {}, "mxfp4", None),
    ],
)
def test_compressed_tensors(preset, weights, format, inputs, tmp_path, ran):
    layers = []
    checkpoint = Checkpoint.random(*published.compressed_tensors(preset, layers, **weights))
    model = load(checkpoint, tmp_path)
    assert (gate_up_of(model).format, gate_up_of(model).inputs) == (format, inputs)
    weight_error = 4e-3 if format == "nvfp4" else 1e-6  # the library gives those in bf16
    assert_matches(model, checkpoint, ran, weight_error)

    names = [key for key in checkpoint.dequantized if re.search(published.QUANTIZED, key)]
    own = dict(zip(names, layers, strict=True))
    gate, up, down = (own[f"{EXPERT}.1.{role}_proj.weight"] for role in ("gate", "up", "down"))
    x, ids = (2 * torch.randn(9, 128)).to(DTYPE), torch.ones(9, 1, dtype=torch.long, device=DEVICE)
    expected = down(functional.silu(gate(x.float())) * up(x.float()))
    actual = model.get_submodule(EXPERT)(x.to(DEVICE), ids, ids.to(DTYPE)).cpu()
    # The library's int8 scale is the largest size over 127.5, and ours over 127.
    allowed = {"int8": 0.03, "nvfp4": 0.05}.get(inputs, 1e-3 + 2 * weight_error)
    assert error(actual, expected) < allowed + 2 * NOISE


def test_config_groups_choose_each_layer_s_scheme(tmp_path, ran):
    (narrow, settings), (wide, others) = map(published.compressed_tensors, ("W4A16", "W8A16"))
    settings["config_groups"]["all"]["targets"] = [r"re:.*experts\.\d+\.(gate|up)_proj$"]
    settings["config_groups"]["rest"] = others["config_groups"]["all"]

    def pack(weight):
        return (narrow if len(weight) == 256 else wide)(weight)

    checkpoint = Checkpoint.random(pack, settings, r"layers\.0.*_proj\.weight", width=256, layers=2)
    model = load(checkpoint, tmp_path)
    assert [each.quantized.format for each in stacks_in(model).values()] == ["int4", "int8"]
    assert error(model(tokens()).logits, checkpoint.reference()(tokens()).logits) < NOISE
    assert len(ran) == 2  # the second layer is dense


@pytest.mark.parametrize("name", published.RECORDED)
def test_gptq_and_awq_as_their_libraries_packed_them(name, tmp_path, ran):
    checkpoint = Checkpoint.random(*published.recorded(name), hidden=64, width=192)
    model = load(checkpoint, tmp_path)
    assert_matches(model, checkpoint, ran, 3e-4)  # the libraries give weights in fp16
    zero = gate_up_of(model).zero
    assert zero is None if name == "gptq_sym" else zero.dtype in (torch.uint8, torch.int8)


@pytest.mark.parametrize(
    ("packer", "arguments"),
    [
        *(
            (published.gptq, (bits, group, sym, version))
            for bits in (4, 8)
            for group, sym in ((32, False), (-1, False), (128, True))
            for version in ("gptq", "gptq_v2")
        ),
        *((published.awq, (group,)) for group in (32, 128)),
    ],
)
def test_gptq_and_awq_with_their_libraries(packer, arguments, tmp_path, ran):
    checkpoint = Checkpoint.random(*packer(*arguments), width=256)
    assert_matches(load(checkpoint, tmp_path), checkpoint, ran, 3e-4)


def test_the_recordings_are_what_the_libraries_give():
    torch.testing.assert_close(published.record(), load_file(published.RECORDINGS), rtol=0, atol=0)


def test_gate_and_up_take_the_larger_of_their_input_scales(tmp_path):
    checkpoint = Checkpoint.random(*published.fp8(activation_scheme="static"))
    checkpoint.tensors[f"{EXPERT}.0.up_proj.activation_scale"] *= 2
    checkpoint.tensors[f"{EXPERT}.2.gate_proj.activation_scale"] *= 3
    with pytest.warns(UserWarning, match="different input scales .*: both use the larger"):
        model = load(checkpoint, tmp_path)
    assert gate_up_of(model).input_scale.tolist() == pytest.approx([0.06, 0.03, 0.09])


class FloatSizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if torch.is_tensor(each) and each.is_floating_point() and not each.is_meta:
                self.largest = max(self.largest, each.numel())
        return result


def test_no_expert_is_ever_dense(tmp_path):
    checkpoint = Checkpoint.random(*published.recorded("gptq_4"), hidden=64, width=1024)
    checkpoint.save(tmp_path)
    with FloatSizes() as seen:
        moefuse.from_pretrained(tmp_path)
    assert 64 * 64 <= seen.largest < 64 * 1024  # a weight of attention, and of one expert


def test_a_loaded_model_generates_and_is_explained(tmp_path, ran):
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    checkpoint = Checkpoint.random(*published.recorded("awq"), hidden=64)
    model = load(checkpoint, tmp_path, attn_implementation="eager", dtype="auto")
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.name_or_path == str(tmp_path)
    assert model.generate(tokens()).shape == (1, 10)
    x = torch.randn(1, 5, 64, dtype=model.dtype, device=DEVICE)
    report = moefuse.explain(model.model.layers[0].mlp, x)
    assert "int4 in blocks of 1 x 32, zero points" in " ".join(str(report).split())


def test_a_loaded_model_is_saved_in_our_format_only(tmp_path, ran):
    model = load(Checkpoint.random(*published.fp8(scale_fmt="ue8m0"), width=192), tmp_path)
    with pytest.raises(ValueError, match="save_quantized"):
        model.save_pretrained(tmp_path)
    again = moefuse.load_quantized(moefuse.save_quantized(model, tmp_path / "ours"), device=DEVICE)
    assert torch.equal(again(tokens()).logits, model(tokens()).logits)


def test_a_dense_checkpoint_is_loaded_and_prepared(tmp_path, ran):
    checkpoint = Checkpoint.random(None, None, chosen="nothing")
    logits = load(checkpoint, tmp_path)(tokens()).logits
    assert error(logits, checkpoint.reference()(tokens()).logits) < NOISE
    assert len(ran) == 1


def changed(part, change):
    def edit(checkpoint):
        checkpoint.tensors[f"{EXPERT}.{part}"] = change(checkpoint.tensors[f"{EXPERT}.{part}"])

    return edit


def without(pattern):
    def edit(checkpoint):
        checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if pattern not in k}

    return edit


def with_settings(**fields):
    return lambda checkpoint: checkpoint.settings.update(fields)


def in_compressed_tensors(weights=None, inputs=None, **fields):
    weights = {"type": "int", "num_bits": 4, "strategy": "channel", **(weights or {})}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return with_settings(quant_method="compressed-tensors", config_groups={"all": group}, **fields)


def with_width(width):
    return lambda checkpoint: setattr(checkpoint.config, "moe_intermediate_size", width)


def shuffled_attention(checkpoint):
    checkpoint.tensors["model.layers.0.self_attn.o_proj.g_idx"][0] = 1


FAULTS = [
    (changed("2.up_proj.g_idx", lambda t: t.flip(0)), "activation order .* group 0, got 1"),
    (shuffled_attention, "activation order .*o_proj.g_idx"),
    (changed("1.up_proj.scales", lambda t: t[:1]), r"scales must have shape \[2, 128\], got \[1, "),
    (changed("1.up_proj.scales", torch.Tensor.float), "of torch.float16, got .* of torch.float32"),
    (changed("0.up_proj.qweight", torch.Tensor.short), "must be torch.int32, got torch.int16"),
    (without("1.down_proj.qzeros"), r"must have .*down_proj.qzeros of shape \[4, 8\], got only"),
    (without("1.up_proj.qweight"), "up weights for 3 experts, got 2: see expert 1"),
    (without("down_proj"), "down_proj must have quantised weights for 3 experts, got 0"),
    (without("q_proj.qweight"), r"weights for .*q_proj.weight of shape \[64, 64\], got none"),
    (without("experts"), "must have quantised experts .* Qwen3MoeForCausalLM with none"),
    (with_width(64), r"must stand for weights \[64, 64\] .* got \[128, 64\]"),
    (with_settings(sym=True, checkpoint_format="gptq_v2"), "hold the zero point 8, got"),
    (with_settings(dynamic={r"+:.*2\.up_proj": {"bits": 8}}), "must have one scheme, got"),
    (with_settings(bits=3), "gptq checkpoints are supported with bits 4 or 8, got 3"),
    (with_settings(checkpoint_format="marlin"), "'gptq' or 'gptq_v2', got 'marlin'"),
    (with_settings(quant_method="awq", version="GEMV"), "version 'gemm', got 'gemv'"),
    (with_settings(quant_method="bitsandbytes"), "must be one of fp8, .* got 'bitsandbytes'"),
    (in_compressed_tensors({"num_bits": 3}), "weights of 'int4' or .* got 'int3'"),
    (
        in_compressed_tensors(inputs={"symmetric": False, "strategy": "tensor"}),
        "inputs of .* got 'asymmetric int8 static per tensor'",
    ),
    (in_compressed_tensors(transform_config={"config_groups": {"R4": {}}}), "transforms.*'R4'"),
]


@pytest.fixture(scope="module")
def sound():
    return Checkpoint.random(*published.recorded("gptq_4"), hidden=64)


@pytest.mark.parametrize(("edit", "message"), FAULTS)
def test_faults_are_named(edit, message, sound, tmp_path):
    checkpoint = copy.deepcopy(sound)
    edit(checkpoint)
    with pytest.raises(ValueError, match=message):
        load(checkpoint, tmp_path)


def test_transposed_stacks_are_refused(tmp_path):
    checkpoint = Checkpoint.random(*published.fp8(), r"experts\.\w+_proj$", family="gpt_oss")
    with pytest.raises(ValueError, match=r"must be \[E, rows, depth\], got a transposed stack"):
        load(checkpoint, tmp_path)


def test_bad_files_and_keywords_are_named(sound, tmp_path):
    with pytest.raises(ValueError, match="offload_buffers is not supported"):
        load(sound, tmp_path, offload_buffers=True)
    shard = tmp_path / "part1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"part1\.safetensors of .* is damaged"):
        moefuse.from_pretrained(tmp_path)


@pytest.fixture
def loaded_by_transformers(monkeypatch, tmp_path):
    """With `FP8Experts`, even on a CPU. Attention stays dense, for its kernels are a download."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)

    def loaded(pack, settings, **sizes):
        settings = {**settings, "modules_to_not_convert": ["lm_head", r".*self_attn"]}
        checkpoint = Checkpoint.random(pack, settings, "experts", **sizes)
        if "expert_dtype" in settings:
            checkpoint.config.expert_dtype = settings["expert_dtype"]
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.save(tmp_path), dtype=DTYPE, device_map=DEVICE
        )
        return model, checkpoint

    return loaded


@pytest.mark.parametrize(
    "packer", [published.fp8, lambda: published.fp8(scale_fmt="ue8m0"), published.fp4_experts]
)
def test_fp8_experts_of_transformers_run_in_place(packer, loaded_by_transformers, tmp_path, ran):
    model, checkpoint = loaded_by_transformers(*packer(), width=256)
    before = {key: each.data_ptr() for key, each in model.state_dict().items()}
    logits = moefuse.prepare(model)(tokens()).logits
    assert type(model.get_submodule(EXPERT)).__name__ == "FP8Experts" and len(ran) == 1
    assert before == {key: each.data_ptr() for key, each in model.state_dict().items()}
    assert error(logits, checkpoint.reference()(tokens()).logits) < ROUNDING["fp8"]
    assert error(logits, load(checkpoint, tmp_path)(tokens()).logits) < NOISE


def test_fp8_experts_in_place_compile_and_follow_their_parameters(loaded_by_transformers, ran):
    model, _ = loaded_by_transformers(*published.fp8())
    block = moefuse.prepare(model).model.layers[0].mlp
    compiled = torch.compile(block, backend=moefuse.fuse, fullgraph=True)
    x = torch.randn(1, 5, 128, dtype=DTYPE, device=DEVICE)
    first = block(x)
    block.experts.down_proj_scale_inv *= 2
    assert error(compiled(x), 2 * first) < NOISE and len(ran) == 2
    assert "moefuse" in torch.export.export(block, (x,)).graph_module.code


def fp8_experts_of(stack_model, **keywords):
    """`FP8Experts` with the tensors that moefuse loaded, where transformers cannot load them."""
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = transformers.AutoModelForCausalLM.from_config(stack_model.config)
    config = transformers.FineGrainedFP8Config(**keywords)
    experts = replace_with_fp8_linear(model, [], config).get_submodule(EXPERT)
    for name, held in stack_model.get_submodule(EXPERT).named_children():
        if isinstance(held, QuantizedStack):
            parts = {"": held.codes, "_scale_inv": held.scale}
            parts["_activation_scale"] = held.quantized.input_scale
            for suffix, tensor in parts.items():
                if tensor is not None:
                    setattr(experts, name + suffix, torch.nn.Parameter(tensor))
    experts.config._experts_implementation = "grouped_mm"
    return experts


@pytest.mark.parametrize(("width", "block"), [(192, (128, 128)), (128, None)])
def test_fp8_experts_in_place_with_blocks_for_each_half(width, block, tmp_path, ran):
    model = load(Checkpoint.random(*published.fp8(block, "float", "static"), width=width), tmp_path)
    experts = fp8_experts_of(model, activation_scheme="static", weight_block_size=block)
    x, ids = torch.randn(3, 128, dtype=DTYPE, device=DEVICE), tokens()[:, :3].T
    expected = model.get_submodule(EXPERT)(x, ids, x[:, :1])
    assert error(moefuse.prepare(experts)(x, ids, x[:, :1]), expected) < NOISE and len(ran) == 2


def test_fp8_experts_whose_blocks_are_in_doubt_are_left(tmp_path):
    model = load(Checkpoint.random(*published.fp8(), width=208), tmp_path)
    with pytest.warns(UserWarning, match="whether a block spans gate and up.*from_pretrained"):
        experts = moefuse.prepare(fp8_experts_of(model))
    assert experts.config._experts_implementation == "grouped_mm"


def test_mxfp4_experts_of_transformers_are_left_with_advice():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    config = published.tiny_config("gpt_oss")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.set_submodule(EXPERT, Mxfp4GptOssExperts(config))
    with pytest.warns(UserWarning, match="other kernels: use moefuse.from_pretrained"):
        moefuse.prepare(model)


def explained(settings, folder, capsys, family="qwen3_moe"):
    text = {**published.tiny_config(family).to_dict(), "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(text))
    main(["explain", str(folder)])
    return " ".join(capsys.readouterr().out.split())


def test_explain_plans_the_format_from_the_config_alone(tmp_path, capsys):
    assert "fp4 in blocks of 1 x 32" in explained(published.mxfp4()[1], tmp_path, capsys, "gpt_oss")


def test_explain_plans_an_unknown_format_as_dense(tmp_path, capsys):
    with pytest.warns(UserWarning, match="planned as dense, because .* got 'hqq'"):
        assert "in blocks of" not in explained({"quant_method": "hqq"}, tmp_path, capsys)
