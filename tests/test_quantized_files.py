"""`save_quantized` and `load_quantized`."""

import copy
import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import moefuse
from moefuse.quantization import archive
from tests import loops
from tests.adapter_folders import base_model, prompts
from tests.support import DEVICE, error

pytestmark = pytest.mark.usefixtures("by_definition")
STORED = Path(__file__).parent / "stored" / "quantized_format_1.safetensors"


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("qwen3_moe", "nvfp4-w4a4", torch.bfloat16),
        ("gpt_oss", "int4-awq", torch.float16),
        ("granitemoe", "fp8-block", torch.float32),
    ],
)
def test_a_model_comes_back_from_its_file_alone(family, format, dtype, tmp_path):
    model, tokens = base_model(family, dtype=dtype, tie_word_embeddings=True), prompts(2)
    model.generation_config.max_new_tokens = 3
    file = moefuse.save_quantized(moefuse.quantize(model, format, tokens), tmp_path / "é 100%")
    assert [*file.parent.iterdir()] == [file]
    loaded = moefuse.load_quantized(file.parent, device=DEVICE)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.max_new_tokens == 3
    assert loaded.generation_config.compile_config.backend == "moefuse"
    moefuse.save_quantized(loaded, file)  # over the file that it was read from
    assert torch.equal(moefuse.load_quantized(file, loaded)(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(("kind", "device"), [("biases", "meta"), ("stacked", DEVICE)])
def test_a_module_of_the_user_is_filled(kind, device, tmp_path):
    block = moefuse.quantize(loops.FUSED[kind]().to(DEVICE, torch.float16).eval(), "mxfp4")
    moefuse.save_quantized(block, tmp_path)
    with pytest.raises(ValueError, match="pass `model`"):
        moefuse.load_quantized(tmp_path)
    empty = loops.FUSED[kind]().to(device)
    assert moefuse.load_quantized(tmp_path, empty, device=DEVICE) is empty
    x = torch.randn(2, 3, loops.HIDDEN, dtype=torch.float16, device=DEVICE)
    assert torch.equal(empty(x), block(x))


def test_format_1_is_still_read():
    """The file holds a sample and its result, as buffers."""
    block = loops.Stacked()
    for name in ("sample", "result"):
        block.register_buffer(name, torch.empty(1, 4, loops.HIDDEN))
    moefuse.load_quantized(STORED, block, device=DEVICE)
    assert error(block(block.sample), block.result) < 1e-5


@pytest.fixture
def file(tmp_path):
    return moefuse.save_quantized(moefuse.quantize(base_model(), "int4"), tmp_path)


def make_newer(file):
    with safe_open(file, "pt") as opened:
        manifest = json.loads(opened.metadata()["moefuse"]) | {"format": 2}
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"moefuse": json.dumps(manifest)})


def change_a_setting(file):
    file.write_bytes(file.read_bytes().replace(b"1e-06", b"1e-07"))


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (make_newer, {}, "has format 2, and this moefuse reads up to format 1"),
        (change_a_setting, {}, "its manifest is not as it was saved"),
        (flip_a_bit, {}, "is damaged: `model.layers.0"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), {}, "is damaged"),
        (lambda file: save_file({"a": torch.ones(1)}, file), {}, "not written by moefuse"),
        (Path.unlink, {}, "does not exist"),
        (None, {"vocab_size": 65}, r"is \[65, 32\] in the model, and \[64, 32\] in the file"),
        (None, {"moe_intermediate_size": 32}, r"it needs weights of .*\(4, 64, 32\)"),
        (None, {"layers": 2}, "`model.layers.1.* absent in the file"),
    ],
)
def test_a_bad_file_is_refused_before_any_weight_changes(spoil, settings, message, file):
    model = base_model(**settings)
    before = dict(model.named_parameters())
    if spoil:
        spoil(file)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        moefuse.load_quantized(file, model)
    assert all(model.get_parameter(name) is parameter for name, parameter in before.items())


def test_saving_destroys_nothing(file, monkeypatch):
    model, before = moefuse.load_quantized(file), file.read_bytes()

    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"a part")
        raise OSError("no space left")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="no space left"):
        patched.setattr(archive, "save_file", fill_the_disk)
        moefuse.save_quantized(model, file)
    assert [each.read_bytes() for each in file.parent.iterdir()] == [before]

    (dense := base_model()).save_pretrained(file.parent)
    make_newer(file)
    for path in (file, file.with_name("model.safetensors")):
        with pytest.raises(FileExistsError, match="choose another path"):
            moefuse.save_quantized(model, path)
    with pytest.raises(ValueError, match="no quantised experts"):
        moefuse.save_quantized(dense, file)


def test_transformers_never_makes_up_experts(tmp_path):
    model = moefuse.quantize(base_model(), "int8")
    loaded = moefuse.load_quantized(moefuse.save_quantized(model, tmp_path / "model.safetensors"))
    for each in (model, model.model, copy.deepcopy(model), loaded):
        with pytest.raises(ValueError, match=r"call moefuse\.save_quantized"):
            each.save_pretrained(tmp_path / "never")
    model.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    alive = weakref.ref(model)
    gc.collect()  # the garbage of `prepare`
    del model
    assert alive() is None
