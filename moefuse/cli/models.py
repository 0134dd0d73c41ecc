"""transformers models and MoE blocks, built from a config, on the meta device by default."""

import importlib
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import Module

from moefuse.cli.shapes import Shape
from moefuse.integrations.checkpoints.methods import take_method
from moefuse.integrations.checkpoints.outlines import outline_experts


def _model_class(config: Any) -> Any:
    """For the text part of a multimodal model, which no auto class may know."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    for each in vars(importlib.import_module(name)).values():
        if getattr(each, "config_class", None) is type(config) and "forward" in vars(each):
            return each
    raise ValueError(f"transformers has no model for a {type(config).__name__}")


def build_model(config: Any, dtype: torch.dtype, device: str = "meta") -> Any:
    config.use_cache = False
    with torch.device(device):
        for known, auto in (
            (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
            (transformers.MODEL_MAPPING, transformers.AutoModel),
        ):
            if type(config) in known:
                return auto.from_config(config, dtype=dtype).eval()
        return _model_class(config)._from_config(config, dtype=dtype).eval()


def model_without_weights(name: str, dtype: torch.dtype, packed: bool = False) -> Any:
    """`packed` quantises its experts as the config says."""
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"model must be a folder with a config.json, got {name!r}, which has none")
    source = path if path.exists() else name
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    text = config if config.is_encoder_decoder else config.get_text_config()
    model = build_model(text, dtype)
    try:
        if packed and (method := take_method(config)):
            outline_experts(model, method)
    except ValueError as refusal:
        warnings.warn(f"the experts are planned as dense, because {refusal}", stacklevel=2)
    return model


def text_inputs(model: Module, tokens: int) -> dict[str, torch.Tensor]:
    taken = inspect.signature(model.forward).parameters
    if "input_ids" not in taken:
        raise ValueError(f"model must take text, got a {type(model).__name__}, which does not")
    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    return {name: ids for name in ("input_ids", "decoder_input_ids") if name in taken}


def model_of_shape(shape: Shape) -> Any:
    config = transformers.AutoConfig.for_model(
        shape.family,
        hidden_size=shape.hidden,
        intermediate_size=shape.width,
        moe_intermediate_size=shape.width,
        first_k_dense_replace=0,
        **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), shape.experts),
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=True,
        num_hidden_layers=1,
    )
    return build_model(config, torch.bfloat16)


def first_moe_block(model: Module) -> Any:
    """The module that holds a router and its experts."""
    for module in model.modules():
        if hasattr(getattr(module, "experts", None), "is_transposed"):
            return module
    raise ValueError(f"model must have stacked experts, got a {type(model).__name__} with none")
