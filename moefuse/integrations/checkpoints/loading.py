"""Have transformers load a model around experts that stay packed.

It gets a state dict in which each quantised weight is dequantised when it is read. A quantizer puts
packed stacks in the experts' place first, so their entries never are, and a device map counts the
packed bytes. transformers allocates those stacks, and they are filled last.
"""

import contextlib
import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefuse.integrations.checkpoints.files import StoredWeight, map_tensors, part_weights
from moefuse.integrations.checkpoints.methods import take_method
from moefuse.integrations.checkpoints.scheme import Method
from moefuse.integrations.checkpoints.stacks import StoredStack, find_stacks
from moefuse.integrations.experts import install_quantized
from moefuse.quantization.pretrained import refuse_save_pretrained

HOOK = "moefuse_checkpoint"
HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# They read other files, or cut and move the stacks before those are filled.
UNSUPPORTED_KEYWORDS = (
    *("quantization_config", "gguf_file", "state_dict", "variant", "key_mapping"),
    *("distributed_config", "tp_plan", "tp_size", "offload_buffers", "ignore_mismatched_sizes"),
)


@register_quantization_config(HOOK)
class _HookConfig(QuantizationConfigMixin):
    def __init__(self, before_loading: Callable[[Any], None]) -> None:
        self.quant_method, self.before_loading = HOOK, before_loading  # type: ignore[assignment]


@register_quantizer(HOOK)
class _Hook(HfQuantizer):
    """transformers' one way to change a model between building it and loading its weights."""

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        vars(model.config).pop("quantization_config").before_loading(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)


@dataclass(frozen=True)
class _Dequantized:
    """Is indexed as transformers indexes a tensor that is still on disk."""

    weight: StoredWeight
    method: Method

    def __getitem__(self, index: Any) -> Tensor:
        stack = self.method.read(self.weight, self.method.scheme(self.weight.layer))
        return stack._replace(inputs=None).dequantized()[0].contiguous()[index]


def _make_room(model: Any, pair: list[StoredStack], method: Method) -> None:
    module = pair[0].module
    install_quantized(module, *(stack.outline(method) for stack in pair))
    for part in module.modules():  # transformers would draw random values for what it finds missing
        part._is_hf_initialized = True
    names = {rf"(^|\.){re.escape(stack.name)}(\.|$)" for stack in pair}
    for ignored in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"):
        setattr(model, ignored, {*(getattr(model, ignored) or ()), *names})


def _model_class(auto: Any, config: Any) -> tuple[Any, Any]:
    """With its part of the config. An auto class cannot load from a state dict."""
    if issubclass(auto, transformers.PreTrainedModel):
        chosen = auto
    else:
        with torch.device("meta"):
            chosen = type(auto.from_config(copy.deepcopy(config), trust_remote_code=False))
    return chosen, config if isinstance(config, chosen.config_class) else config.get_text_config()


def _load_packed(
    auto: Any, config: Any, method: Method, tensors: dict[str, Tensor], keywords: dict[str, Any]
) -> Any:
    weights, rest = part_weights(tensors, method.PARTS)
    pairs: list[list[StoredStack]] = []

    def before_loading(model: Any) -> None:
        pairs.extend(find_stacks(model, weights))
        if not pairs:
            raise ValueError(
                f"the checkpoint must have quantised experts that transformers' experts interface "
                f"runs, got a {type(model).__name__} with none"
            )
        for pair in pairs:
            _make_room(model, pair, method)

    model_class, config = _model_class(auto, config)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=rest | {weight.name: _Dequantized(weight, method) for weight in weights},
        quantization_config=_HookConfig(before_loading),
        output_loading_info=True,
        **keywords,
    )
    if missing := sorted(report["missing_keys"]):
        shape = list(model.get_parameter_or_buffer(missing[0]).shape)
        raise ValueError(
            f"the checkpoint must have weights for {missing[0]} of shape {shape}, got none "
            f"({len(missing)} missing in all)"
        )
    for pair in pairs:
        for stack in pair:
            stack.fill(model.get_submodule(stack.name).quantized, method)
    refuse_save_pretrained(model)
    return model


def load(source: str, auto: Any, keywords: dict[str, Any]) -> Any:
    auto = auto or transformers.AutoModelForCausalLM
    if keywords.pop("output_loading_info", False):
        raise ValueError("output_loading_info is not supported: missing weights are an error")
    hub = {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}
    own = {key: value for key, value in keywords.items() if key not in hub}
    dtype = own.pop("dtype", None) or own.pop("torch_dtype", None) or "auto"
    config = copy.deepcopy(own.pop("config", source))
    if not isinstance(config, transformers.PretrainedConfig):
        config, own = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **hub, **own
        )
    if (method := take_method(config)) is None:
        return auto.from_pretrained(source, **keywords)
    if given := [key for key in UNSUPPORTED_KEYWORDS if keywords.get(key)]:
        raise ValueError(f"{given[0]} is not supported with a quantised checkpoint")
    own["dtype"] = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    if "generation_config" not in own:
        with contextlib.suppress(OSError):  # it is optional
            own["generation_config"] = transformers.GenerationConfig.from_pretrained(source, **hub)
    model = _load_packed(auto, config, method, map_tensors(source, hub), own)
    model.name_or_path = model.config.name_or_path = source
    return model
