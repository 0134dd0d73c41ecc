"""Temperature, top-k and top-p as callers give them: nothing, a number, or one for each request."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from moefuse.ir.decoding.distribution import MAX_VOCABULARY, SETTINGS, Distribution, Given
from moefuse.ir.options import check_choice

RULES = ("transformers", "xllm")
GREEDY = ("greedy",)

Choices = tuple[str | None, ...]  # `GREEDY`, or the rule and how each setting is given


def _checked(name: str, value: Any) -> Any:
    """None for a number that changes nothing."""
    if value is None or isinstance(value, Tensor):
        return value
    is_count = name.endswith("top_k")
    kind: Any = Integral if is_count else Real
    if isinstance(value, bool) or not isinstance(value, kind):
        wanted = "an int" if is_count else "a number"
        raise TypeError(f"{name} must be {wanted} or a tensor, got {type(value).__name__}")
    if is_count:
        return int(value) if 0 < value < MAX_VOCABULARY else None
    is_share = name.endswith("top_p")
    if not (0 <= value <= 1 if is_share else 0 <= value < math.inf):
        raise ValueError(f"{name} must be {'0 to 1' if is_share else '0 or more'}, got {value}")
    return None if value == 1 else float(value)


def read_settings(
    settings: Mapping[str, Any], rule: str, prefix: str = ""
) -> tuple[Choices, dict[str, Any]]:
    """The choices for `distribution_of`, and the arguments by name."""
    check_choice("rule", rule, RULES)
    for name in settings:
        check_choice("a setting", name, SETTINGS)
    given = {prefix + name: _checked(prefix + name, settings.get(name)) for name in SETTINGS}
    temperature = given[f"{prefix}temperature"]
    if rule == "xllm" and temperature is not None:  # it reads 0 as 1
        given[f"{prefix}temperature"] = temperature + (temperature == 0)
    elif isinstance(temperature, float) and temperature == 0:
        return GREEDY, {}
    ways = [
        None if each is None else "tensor" if isinstance(each, Tensor) else "number"
        for each in given.values()
    ]
    return (rule, *ways), given


def distribution_of(choices: Choices) -> Distribution:
    if choices == GREEDY:
        return Distribution(greedy=True)
    rule, *ways = choices
    temperature, top_k, top_p = (Given(way) if way else None for way in ways)
    return Distribution(
        temperature, top_k, top_p, exact_k=rule == "xllm", inclusive_p=rule == "xllm"
    )
