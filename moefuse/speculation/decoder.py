"""One model's side of a batch: its static cache, and its step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from moefuse.speculation.attention import (
    CACHE,
    PositionedCache,
    Windows,
    attention_windows,
    masks,
    position_limit,
)
from moefuse.speculation.compiling import Compiled


class Limits(NamedTuple):
    """Drafts may pass a model's last position, and a target's token may be unknown to its draft."""

    positions: int | None
    tokens: int | None

    def inputs(self, ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
        return {
            "input_ids": ids.clamp(max=self.tokens - 1) if self.tokens else ids,
            "position_ids": positions.clamp(max=self.positions - 1)
            if self.positions
            else positions,
        }


class Shape(NamedTuple):
    """The constants of a step."""

    reads: int  # tokens of each request
    predicts: int  # after the last so many of those
    limits: Limits
    windows: Windows
    dtype: torch.dtype


def _step(
    model: Any,
    shape: Shape,
    stores: list[tuple[Tensor, ...]],
    tokens: Tensor,
    padding: Tensor,
    last: Tensor,
) -> Tensor:
    back = torch.arange(1 - shape.reads, 1, device=tokens.device)
    positions = ((last - padding)[:, None] + back).clamp(min=0)  # a lone token is read twice
    output = model(
        **shape.limits.inputs(tokens.gather(1, positions + padding[:, None]), positions),
        attention_mask=masks(positions, tokens.shape[1], shape.windows, shape.dtype),
        **{CACHE: PositionedCache(stores, positions)},
        use_cache=True,
        logits_to_keep=shape.predicts,
        return_dict=True,
    )
    return output.logits[:, -shape.predicts :]


class Decoder:
    """It outlives a call, so it is handed its model and never holds it."""

    def __init__(self, is_draft: bool) -> None:
        self.is_draft = is_draft
        self.compiled = Compiled(_step)
        self.stores: list[tuple[Tensor, ...]] = []

    def configure(self, model: Any, drafts: int, generation_config: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        limits = Limits(position_limit(config), config.vocab_size if self.is_draft else None)
        # A draft has not read its own last token, which may have been accepted. Reading two
        # tokens in every step costs next to nothing, and makes all of its steps one graph.
        reads, predicts = (2, 1) if self.is_draft else (drafts + 1, drafts + 1)
        self.shape = Shape(reads, predicts, limits, attention_windows(config), model.dtype)
        self.compiled.configure(model, generation_config)

    def prefill(self, model: Any, prompts: Tensor, capacity: int, chunk: int | None) -> int:
        """`prompts` are padded on the right, so nothing is masked. Gives the vocabulary's size."""
        cache, (batch, length) = DynamicCache(), prompts.shape
        positions = torch.arange(length, device=prompts.device).expand(batch, -1)
        for start in range(0, length, chunk or length):
            end = start + (chunk or length)
            logits = model(
                **self.shape.limits.inputs(prompts[:, start:end], positions[:, start:end]),
                attention_mask=torch.ones_like(prompts[:, :end]),
                **{CACHE: cache},
                use_cache=True,
                logits_to_keep=1,
                return_dict=True,
            ).logits
        layers: list[Any] = cache.layers
        self._store([(layer.keys, layer.values) for layer in layers], capacity)
        return logits.shape[-1]

    def _store(self, layers: list[tuple[Any, ...]], capacity: int) -> None:
        def layout(layers: list[tuple[Tensor, ...]], length: int | None = None) -> list[Any]:
            return [
                [
                    ((*x.shape[:2], length or x.shape[2], x.shape[3]), x.dtype, x.device)
                    for x in pair
                ]
                for pair in layers
            ]

        if (needed := layout(layers, capacity)) != layout(self.stores):
            self.stores = []  # freed first
            self.stores = [
                tuple(torch.empty(size, dtype=dtype, device=device) for size, dtype, device in pair)
                for pair in needed
            ]
        for stores, filled in zip(self.stores, layers, strict=True):
            for store, new in zip(stores, filled, strict=True):
                # A mask does not hide a NaN, which an earlier call may have left.
                store.zero_()[:, :, : new.shape[2]] = new

    def step(self, model: Any, tokens: Tensor, padding: Tensor, last: Tensor) -> Tensor:
        """Read each request's tokens up to the column `last`, and give the logits after them."""
        return self.compiled(model, self.shape, self.stores, tokens, padding, last)
