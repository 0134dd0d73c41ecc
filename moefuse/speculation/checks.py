"""What speculative decoding cannot honour is refused by name, before anything runs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from moefuse.ir.decoding.verification import MAX_DRAFTS
from moefuse.speculation.attention import CACHE, attention_windows, position_limit
from moefuse.torch_internals import uncompiled

KNOWN_INPUTS = ("attention_mask", "position_ids", CACHE, "logits_to_keep", "use_cache")


def _refusal(what: str) -> ValueError:
    return ValueError(f"moefuse.speculate does not support {what}")


def chosen_draft(draft: Any, assistant: Any) -> Module:
    if (draft is None) == (assistant is None):
        raise ValueError("moefuse.speculate needs one draft: pass draft_model or assistant_model")
    draft = assistant if draft is None else draft
    if not isinstance(draft, Module) or not hasattr(draft, "generate"):
        kind = type(draft).__name__
        raise TypeError(f"draft_model must be a transformers model that can generate, got {kind}")
    return uncompiled(draft)


def _check_model(model: Any) -> None:
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise _refusal(f"encoder-decoder models, such as {name}")
    if getattr(model, "_is_stateful", False):  # later releases tell by the types of layer
        raise _refusal(f"recurrent models, such as {name}, whose state cannot be wound back")
    if not model.is_backend_compatible() or not getattr(config, "is_causal", True):
        raise _refusal(f"{name}, whose attention is not transformers' usual causal one")
    if (attention := config._attn_implementation) not in ("sdpa", "eager"):
        raise _refusal(f"{attention}: call set_attn_implementation('sdpa') on the {name}")
    attention_windows(config)
    # PEFT adds a learnt prompt in this method, which is not called here.
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise _refusal("PEFT's prompt learning")


def check_models(target: Any, draft: Any) -> None:
    places = set()
    for model in (target, draft):
        _check_model(model)
        places |= {model.device, *(each.device for each in model.parameters())}
    if len(places) > 1:
        listed = " and ".join(sorted(map(str, places)))
        raise ValueError(f"the model and its draft must be on one device, got {listed}")


def check_settings(config: Any, drafts: Any, synced_gpus: bool | None) -> None:
    if type(drafts) is not int or not 1 <= drafts <= MAX_DRAFTS:
        raise ValueError(f"num_draft_tokens must be an int from 1 to {MAX_DRAFTS}, got {drafts!r}")
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        asked = "a second source of drafts" if mode == "assisted_generation" else mode
        raise _refusal(f"{asked.replace('_', ' ')}, which the generation config asks for")
    if (cache := config.cache_implementation) not in (None, "dynamic", "static"):
        raise _refusal(f"cache_implementation={cache!r}: it has static caches of its own")
    if config.compile_config and config.compile_config.backend not in ("moefuse", "inductor"):
        raise _refusal(f"the backend {config.compile_config.backend!r} of compile_config")
    if synced_gpus:
        raise _refusal("synced_gpus")


def left_padding(prompts: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """How many columns are ahead of each prompt. The other inputs must say nothing more."""
    for name, value in inputs.items():
        if name not in KNOWN_INPUTS and value is not None:
            raise _refusal(name)
    if getattr(inputs.get(CACHE), "_is_user_defined", False):
        raise _refusal("a given cache (past_key_values): it has static caches of its own")
    if not prompts.numel():
        raise ValueError(f"input_ids must not be empty, got shape {list(prompts.shape)}")
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    is_token = torch.ones(prompts.shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    padding = (~is_token).sum(1)
    expected = torch.arange(prompts.shape[1]) - padding[:, None]
    if not torch.equal(is_token, expected >= 0) or not is_token[:, -1].all():
        raise ValueError(
            "attention_mask must have the shape of input_ids, and each row must be zeros and then "
            "at least one 1: pad on the left"
        )
    if positions is not None:
        fits = positions.shape in (prompts.shape, prompts[:1].shape)
        if not fits or (positions.cpu() != expected)[is_token].any():
            raise _refusal("position_ids that do not count each prompt's tokens from 0")
    return padding


def check_length(target: Any, length: int) -> None:
    """The last token needs no position."""
    limit = position_limit(target.config.get_text_config(decoder=True))
    if limit is not None and length - 1 > limit:
        raise ValueError(
            f"{type(target).__name__} has {limit} positions, and the longest sequence could need "
            f"{length - 1}: lower max_new_tokens or max_length"
        )
