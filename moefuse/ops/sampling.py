"""`ops.sample`, `ops.filter_logits` and `ops.random_sample`."""

from typing import Any

import torch
from torch import Tensor

from moefuse.ir.decoding import Sampling
from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.decoding.draw import Draw
from moefuse.ir.options import Options
from moefuse.ops.settings import GREEDY, Choices, distribution_of, read_settings
from moefuse.ops.steps import as_tensor, run

Setting = float | Tensor | None


def uniform(like: Tensor, *shape: int, generator: torch.Generator | None) -> Tensor:
    """Dynamo can trace it only without the argument `generator`."""
    given: dict[str, Any] = {} if generator is None else {"generator": generator}
    return torch.rand(shape, dtype=torch.float32, device=like.device, **given)


def _rows(name: str, value: object) -> Tensor:
    if (rows := as_tensor(name, value)).dim() != 2:
        raise ValueError(f"{name} must have shape [batch, vocabulary], got {list(rows.shape)}")
    return rows


def _drawing(choices: Choices | None, options: Options) -> Sampling:
    rows = distribution_of(choices) if choices else Distribution(probabilities=True)
    draw = None if rows.greedy else Draw.UNIFORM
    return Sampling(distribution=rows, draw=draw, id_dtype=torch.int64, options=options)


def _filtering(choices: Choices, dtype: torch.dtype, options: Options) -> Sampling:
    return Sampling(distribution=distribution_of(choices), filtered_dtype=dtype, options=options)


def sample(
    logits: Tensor,
    *,
    temperature: Setting = None,
    top_k: int | Tensor | None = None,
    top_p: Setting = None,
    rule: str = "transformers",
    generator: torch.Generator | None = None,
    **options: Any,
) -> Tensor:
    """One token for each row, as int64 [batch].

    Args:
        logits: [batch, vocabulary], in bf16, fp16 or fp32. NaN counts as minus infinity.
        temperature: a number or [batch], as are the next two. At 0 a row takes its best token.
        top_k: keeps the k best tokens, and those that tie with the last. Below 1 it keeps all.
        top_p: then keeps each token while the probability of the better ones is below p.
        rule: "xllm" keeps exactly k, keeps a token at p too, and reads a temperature of 0 as 1.
        generator: on the device of the logits. The default is torch's own.
        options: those of the backend, such as `target`.
    """
    choices, given = read_settings(dict(temperature=temperature, top_k=top_k, top_p=top_p), rule)
    given["logits"] = _rows("logits", logits)
    if choices != GREEDY:
        given["draws"] = uniform(logits, logits.shape[0], 2, generator=generator)
    return run(_drawing, (choices,), given, options)["ids"]


def filter_logits(
    logits: Tensor,
    *,
    temperature: Setting = None,
    top_k: int | Tensor | None = None,
    top_p: Setting = None,
    rule: str = "transformers",
    **options: Any,
) -> Tensor:
    """The logits over the temperature, with minus infinity for the tokens that `sample` cuts."""
    choices, given = read_settings(dict(temperature=temperature, top_k=top_k, top_p=top_p), rule)
    given["logits"] = _rows("logits", logits)
    return run(_filtering, (choices, logits.dtype), given, options)["filtered"]


def random_sample(
    probs: Tensor, *, generator: torch.Generator | None = None, **options: Any
) -> Tensor:
    """One token for each row of probabilities [batch, vocabulary], which need not sum to 1."""
    draws = uniform(probs, _rows("probs", probs).shape[0], 2, generator=generator)
    return run(_drawing, (None,), {"probs": probs, "draws": draws}, options)["ids"]
