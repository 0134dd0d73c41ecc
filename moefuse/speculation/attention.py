"""A cache and masks with which each request of a batch is at a position of its own.

A token's place in the cache is its position. So a rejected draft is simply overwritten, and no
token sees a place beyond its own, whatever was left there.
"""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.modeling_outputs import BaseModelOutputWithPast

# The keyword by which a model takes its cache, which transformers has renamed.
CACHE = (
    "cache"
    if "cache" in inspect.signature(BaseModelOutputWithPast).parameters
    else "past_key_values"
)

Windows = dict[str, int | None]  # by the type of layer, how many tokens a token sees


def attention_windows(config: Any) -> Windows:
    kinds = set(get_layer_types_and_kwargs(config)[0]) - {"dummy"}  # those store nothing
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise ValueError(f"moefuse.speculate does not support layers of type {min(others)}")
    return {
        kind: config.sliding_window if kind == "sliding_attention" else None
        for kind in sorted(kinds)
    }


def position_limit(config: Any) -> int | None:
    """Rotary embeddings have none, but for those that change with the longest sequence."""
    rope, limit = getattr(config, "rope_parameters", None), None
    most = getattr(config, "max_position_embeddings", None)
    if not rope:
        return most
    for each in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
        if each.get("rope_type") == "dynamic":
            limit = most
    return limit


def masks(positions: Tensor, capacity: int, windows: Windows, dtype: torch.dtype) -> Any:
    """To add to the scores. A model with several types of layer takes a mask for each."""
    age = positions[:, None, :, None] - torch.arange(capacity, device=positions.device)
    made = {}
    for kind, window in windows.items():
        is_hidden = age < 0 if window is None else (age < 0) | (age >= window)
        made[kind] = torch.zeros_like(age, dtype=dtype).masked_fill(
            is_hidden, torch.finfo(dtype).min
        )
    return made if len(made) > 1 else next(iter(made.values()))


class _NoLength:
    """Some models ask for the cache's length and never use it. Any other would be wrong."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            "moefuse.speculate does not support models that take positions from their cache"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __lt__ = __gt__ = __eq__ = _refuse
    __bool__ = __index__ = _refuse


class PositionedCache(Cache):
    """For one step, over each layer's keys and values as [batch, heads, capacity, width]."""

    def __init__(self, stores: list[tuple[Tensor, ...]], positions: Tensor) -> None:
        super().__init__(layers=[])
        self.stores, self.positions = stores, positions

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        for store, new in zip(self.stores[layer_idx], (key_states, value_states), strict=True):
            request = torch.arange(new.shape[0], device=new.device)[:, None, None]
            head = torch.arange(new.shape[1], device=new.device)[:, None]
            # Inductor keeps this in place, where `scatter_` would copy the whole store.
            store.index_put_((request, head, self.positions[:, None]), new)
        return self.stores[layer_idx]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _NoLength()
