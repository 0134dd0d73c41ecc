"""Adapters as PEFT saves them, each with the model that is its reference."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import DEVICE, error

ATTENTION = ["q_proj", "v_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def base_model(family="qwen3_moe", layers=1, dtype=torch.float32, **settings):
    """H = 2I, so that gate and up make a square. The same arguments give the same weights."""
    sizes = dict(hidden_size=32, intermediate_size=16, moe_intermediate_size=16, vocab_size=64)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16)
    experts = dict(num_local_experts=4, num_experts=4, num_experts_per_tok=2)
    tokens = dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, **sizes | heads | experts | tokens | settings
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.data.normal_(0, 0.2)
    return model.eval().to(DEVICE, dtype)


def randomise(model):
    for name, factor in model.named_parameters():
        if "lora_" in name:
            factor.data.normal_(0, 0.1)
    return model.eval()


class Saved(NamedTuple):
    folder: Path
    reference: torch.nn.Module


def save_adapter(model, folder, **settings):
    tuned = randomise(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)))
    tuned.save_pretrained(folder)
    return Saved(folder, tuned)


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = edit({key: tensor.clone() for key, tensor in load_file(path).items()})
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)


def prompts(rows, length=3):
    return torch.randint(1, 64, (rows, length), device=DEVICE)


def assert_rows_match(logits, references, tokens, tolerance=1e-5):
    for row, reference, prompt in zip(logits, references, tokens, strict=True):
        assert error(row, reference(prompt[None]).logits[0]) < tolerance
