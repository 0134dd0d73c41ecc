"""An adapter's config: what it targets, at which rank and scale, and what we refuse."""

import json
import math
import re
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

_READ = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules"),
    *("target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These describe the training, or matter only with a setting or a tensor that is refused.
_INERT = {
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("ensure_weight_tying", "peft_version"),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_FEATURES = {
    "peft_type": "only LoRA is",
    "bias": "it trains the base model's biases",
    "init_lora_weights": "it changes the base weights, so save the adapter as a plain LoRA",
    "use_dora": "DoRA rescales the base weights",
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it replaces embeddings",
    "lora_bias": "it adds a bias to each branch",
    "alora_invocation_tokens": "aLoRA adapts only a part of each request",
    "layer_replication": "it adds layers",
}


def _check_features(fields: dict[str, Any]) -> None:
    for name, value in {"peft_type": None, **fields}.items():
        plain = value in _CHOICES[name] if name in _CHOICES else not value
        if not plain and name not in _READ | _INERT:
            reason = _FEATURES.get(name, "it is no setting of a plain LoRA")
            raise ValueError(f"{name}={value!r} is not supported: {reason}")


def _check_values(config: Any) -> None:
    for rank in (config.r, *config.rank_pattern.values()):
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"a rank must be a positive integer, got {rank!r}")
    for alpha in (config.lora_alpha, *config.alpha_pattern.values()):
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise ValueError(f"an alpha must be a finite number, got {alpha!r}")
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        get_pattern_key([pattern], "")
    check_target_module_exists(config, "")


class AdapterConfig:
    """Its methods take the names that modules and parameters had when the adapter was saved."""

    def __init__(self, path: Path) -> None:
        try:
            fields = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as failure:
            raise ValueError(f"{path.name} is not a JSON object: {failure}") from failure
        _check_features(fields)
        self.release = str(fields.get("peft_version") or "0.17")  # 0.18 began to record it
        read = {
            name: value for name, value in fields.items() if name in _READ and value is not None
        }
        try:
            self.lora: Any = LoraConfig(**{"target_modules": [], **read})
            _check_values(self.lora)
        except (AttributeError, TypeError, ValueError, re.error) as failure:
            raise ValueError(f"{path.name} has a bad value: {failure}") from failure

    def targets_module(self, name: str) -> bool:
        everything = self.lora.target_modules == "all-linear"
        return everything or bool(check_target_module_exists(self.lora, name))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.lora.target_parameters or ())

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        ranks, alphas = self.lora.rank_pattern, self.lora.alpha_pattern
        rank = ranks.get(get_pattern_key(list(ranks), name), self.lora.r)
        alpha = alphas.get(get_pattern_key(list(alphas), name), self.lora.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.lora.use_rslora else rank)

    @property
    def version(self) -> Version:
        try:
            return Version(self.release.partition("@")[0])
        except InvalidVersion as failure:
            raise ValueError(f"peft_version={self.release!r} is not a version") from failure

    @property
    def predates_fixed_orientation(self) -> bool:
        return self.version < Version("0.19.1")

    def takes_outputs_first(self, is_transposed: bool) -> bool:
        """Whether PEFT took a stack for [E, outputs, inputs], given its module's attribute.

        0.17 and 0.18 never did, and 0.19.0 read the attribute the wrong way.
        """
        if not self.predates_fixed_orientation:
            return not is_transposed
        if self.version.is_devrelease and self.version > Version("0.18.0"):
            raise ValueError(
                f"peft_version={self.release!r} does not tell which way round the factors of "
                "experts are, since that changed twice before 0.19.1"
            )
        return is_transposed and self.version >= Version("0.19.0")
