"""A tiny MoE block, with its inputs, for each MoE family of the installed transformers."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

import moefuse
from tests.support import DEVICE

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCABULARY = 32, 48, 8, 3, 64
COUNTS_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"

# Config fields by name, and their tiny values. Routing options keep the family's defaults.
SIZES = {
    r"hidden_size|d_model": HIDDEN,
    r".*intermediate_size.*|.*ffn_hidden_size|d_ff|share_expert_dim": WIDTH,
    COUNTS_EXPERTS: EXPERTS,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)": TOP_K,
    r"(n|num)_shared_experts": 1,
    r"vocab_size": VOCABULARY,
    r"router_hidden_size": 16,
    r"swiglu_limit": 1.5,  # low enough to bite
}
GROUPS = {"n_group": 4, "topk_group": 2}
# Where the defaults leave the experts off, or the published models' routing differs from them.
SETTINGS = {
    "axk1": GROUPS,
    "deepseek_v2": {**GROUPS, "topk_method": "group_limited_greedy"},
    "deepseek_v3": GROUPS,
    "deepseek_v32": GROUPS,
    "deepseek_v4": {"mlp_layer_types": ["moe"]},
    "doge": {"num_experts": 16},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [WIDTH, 16]},
    "gemma4": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "inkling": {"n_shared_experts": 2},
    "llama4": {"num_experts_per_tok": 1},
    "longcat_flash": {"zero_expert_num": 4},
    "mixtral": {"num_experts_per_tok": 2},
    "phimoe": {"num_experts_per_tok": 2},
    "step3p7": {"swiglu_limits": [1.5], "swiglu_limits_shared": [2.0]},
    "vitpose_backbone": {"part_features": 8},
    "zaya": {"num_experts_per_tok": 1},
}
# Elsewhere the block is the first class that has `experts`.
BLOCKS = {"doge": "DogeCDMoE", "ernie4_5_vl_moe": "Ernie4_5_VLMoeMoeBlock", "jetmoe": "JetMoeMoE"}
ARGUMENTS = {"layer_idx": 0, "ffn_dim": WIDTH}


@functools.cache
def families():
    """Those whose modelling code counts experts, and has a class for them."""
    found = []
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = path.read_text(encoding="utf-8")
        if re.search(COUNTS_EXPERTS, text) and re.search(r"\nclass \w*(Expert|Mo[eE])", text):
            found.append(path.parent.name)
    return found


def _classes(family, part):
    module = importlib.import_module(f"transformers.models.{family}.{part}_{family}")
    members = vars(module).values()
    return [
        each for each in members if inspect.isclass(each) and each.__module__ == module.__name__
    ]


def _block_class(family):
    for each in _classes(family, "modeling"):
        if family in BLOCKS:
            if each.__name__ == BLOCKS[family]:
                return each
        elif "experts" in getattr(getattr(each.__init__, "__code__", None), "co_names", ()):
            return each
    raise LookupError(f"{family} has no class with `experts`: name its block in BLOCKS")


def _shrink(config):
    for field in list(vars(config)):
        for pattern, value in SIZES.items():
            if re.fullmatch(pattern, field) and not isinstance(getattr(config, field), list):
                setattr(config, field, value)
    return config


def _config(family):
    if family == "dbrx":  # its experts have a config of their own
        config = transformers.DbrxConfig()
        _shrink(config.ffn_config)
        return _shrink(config)
    for each in _classes(family, "configuration"):
        config = each()
        if any(re.fullmatch(COUNTS_EXPERTS, field) for field in vars(config)):
            _shrink(config)
            for field, value in SETTINGS.get(family, {}).items():
                setattr(config, field, value)
            return config
    raise LookupError(f"{family} has no config that counts experts")


class _NoAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return hidden_states, None


def _randomise(block, generator):
    for name, tensor in [*block.named_parameters(), *block.named_buffers()]:
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if "bias" in name:
            tensor.data = 0.1 * noise
        elif tensor.dim() < 2:  # a norm's weight, or a scale
            tensor.data = 1 + 0.1 * noise
        else:
            tensor.data = noise * HIDDEN**-0.5


def _cast(block, family, dtype):
    """As `from_pretrained` does, which leaves some routing tensors in fp32."""
    kept = {
        name
        for each in _classes(family, "modeling")
        for name in getattr(each, "_keep_in_fp32_modules_strict", None) or ()
    }
    for name, tensor in [*block.named_parameters(), *block.named_buffers()]:
        if tensor.is_floating_point() and not any(re.search(each, name) for each in kept):
            tensor.data = tensor.data.to(dtype)


def build(family, dtype=torch.float32, device=DEVICE, tokens=(2, 5), implementation=None):
    """The block and its positional inputs, the same on every call. `tokens` is batch and length.

    `implementation` is the `experts_implementation`, by default what a loaded model would have.
    """
    config, block_class = _config(family), _block_class(family)
    default = "eager" if family == "openai_privacy_filter" else "grouped_mm"
    config._experts_implementation = implementation or default
    wanted = inspect.signature(block_class).parameters
    block = block_class(config, **{key: value for key, value in ARGUMENTS.items() if key in wanted})
    if hasattr(block, "self_attn"):  # Gemma's experts sit directly in the decoder layer
        block.self_attn = _NoAttention()
    generator = torch.Generator().manual_seed(0)
    _randomise(block, generator)
    _cast(block, family, dtype)
    inputs = [torch.randn(*tokens, HIDDEN, generator=generator).to(dtype)]
    if "indices" in inspect.signature(block.forward).parameters:  # ViTPose: an expert per image
        inputs.append(torch.randint(EXPERTS, tokens[:1], generator=generator))
    return block.eval().to(device), tuple(tensor.to(device) for tensor in inputs)


def hidden_states(output):
    """Some blocks return their router's logits too."""
    return output[0] if isinstance(output, tuple) else output


def without_inductor(block):
    """Compile with `moefuse.fuse` alone, since Inductor is slow on a CPU."""
    return torch.compile(block, backend=moefuse.fuse, dynamic=False)
