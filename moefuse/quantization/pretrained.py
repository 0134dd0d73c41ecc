"""What saving and loading need of transformers' models."""

import json
import weakref
from typing import Any

import torch
from torch import nn

from moefuse.quantization.stack import holds_quantized


class _GuardedSave:
    """Takes the place of `save_pretrained`. It holds the model weakly, so that `del` frees that."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _GuardedSave, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if not getattr(model, "_hf_peft_config_loaded", False):  # or it saves the adapters alone
            raise ValueError(
                "from_pretrained could not read these quantised experts back, and would make up "
                "random ones: call moefuse.save_quantized(model, folder)"
            )
        return type(model).save_pretrained(model, *args, **kwargs)


def _is_pretrained(model: nn.Module) -> bool:
    return hasattr(type(model), "config_class") and hasattr(type(model), "save_pretrained")


def refuse_save_pretrained(model: nn.Module) -> None:
    """For the model and those of its parts that hold quantised experts."""
    for part in filter(_is_pretrained, model.modules()):
        if holds_quantized(part):
            vars(part)["save_pretrained"] = _GuardedSave(part)


def describe_model(model: Any) -> dict[str, Any] | None:
    """What `build_model` needs, if the class is one of transformers' own."""
    if not _is_pretrained(model) or not type(model).__module__.startswith("transformers.models."):
        return None
    generation = getattr(model, "generation_config", None)
    generation = json.loads(generation.to_json_string(use_diff=True)) if generation else {}
    generation.pop("compile_config", None)  # `prepare` makes it anew
    return {
        "class": type(model).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "generation": generation,
        "dtype": str(model.dtype).removeprefix("torch."),
    }


def build_model(described: dict[str, Any]) -> nn.Module:
    """On the meta device."""
    import transformers

    kind: Any = getattr(transformers, described["class"], None)
    if not hasattr(kind, "config_class"):
        raise ValueError(f"transformers has no model {described['class']!r}: upgrade it")
    config = kind.config_class.from_dict(described["config"])
    with torch.device("meta"):
        model = kind._from_config(config, dtype=getattr(torch, described["dtype"]))
    if described["generation"]:
        model.generation_config = transformers.GenerationConfig.from_dict(described["generation"])
    return model
