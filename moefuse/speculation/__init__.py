"""Speculative decoding for transformers' `generate`, which only a call imports."""

import inspect
import traceback
from typing import Any

from torch import Tensor
from torch.nn import Module


def _arguments_of_generate() -> dict[str, Any]:
    """`generate` accepts a streamer and an assistant, but passes neither on to a function."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("transformers.generation.utils", "generate"):
            return dict(frame.f_locals)
    return {}


def speculate(
    model: Module,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    draft_model: Module | None = None,
    num_draft_tokens: int = 4,
    keep_caches: bool = True,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=moefuse.speculate, draft_model=draft)`.

    The result follows the model alone, whatever the draft proposes.

    Args:
        draft_model: a smaller model with the same tokenizer, on the same device. The default is
            the `assistant_model` of `generate`.
        num_draft_tokens: how many tokens the draft proposes for each step of the model.
        keep_caches: whether the caches and the CUDA graph stay for the next call.
    """
    from moefuse.speculation import checks, generation
    from moefuse.speculation.request import Request

    given = _arguments_of_generate()
    streamer, assistant, synced_gpus = (
        model_kwargs.pop(name, given.get(name))
        for name in ("streamer", "assistant_model", "synced_gpus")
    )
    draft = checks.chosen_draft(draft_model, assistant)
    checks.check_models(model, draft)
    checks.check_settings(generation_config, num_draft_tokens, synced_gpus)
    padding = checks.left_padding(input_ids, model_kwargs)
    request = Request(
        input_ids, padding, logits_processor, stopping_criteria, generation_config, streamer
    )
    return generation.generate(model, draft, request, num_draft_tokens, keep_caches)
