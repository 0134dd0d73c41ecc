"""Python text for formulas and for nested calls."""

import math
import textwrap
from collections.abc import Mapping

import torch

from moefuse.ir.formula import Formula, Operand, Step

LINE_WIDTH = 88  # leaves room for the indentation that callers add

# C++ spells these alike.
INFIX = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
}
TEMPLATES = {
    **INFIX,
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "power({}, {})",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "ceil": "tl.ceil({})",
    "sqrt": "tl.sqrt_rn({})",
    "rsqrt": "tl.rsqrt({})",
    "exp": "tl.exp({})",
    "exp2": "tl.exp2({})",
    "expm1": "expm1({})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "tanh": "tanh({})",
    "erf": "tl.erf({})",
    "sigmoid": "tl.sigmoid({})",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "round_bfloat16": "narrow({}, tl.bfloat16).to(tl.float32)",
    "round_float16": "narrow({}, tl.float16).to(tl.float32)",
}
# A router's last bit can decide between two experts, so it rounds as torch's own kernels do.
EXACT_TEMPLATES = TEMPLATES | {
    "div": "tl.div_rn({}, {})",
    "exp": "exact_exp({})",
    "sigmoid": "tl.div_rn(1.0, 1.0 + exact_exp(-{}))",
}


def print_step(step: Step, shape: str, templates: Mapping[str, str] = TEMPLATES) -> str:
    """`shape` is that of a constant which has to be a tensor."""

    def operand(value: Operand) -> str:
        if isinstance(value, str):
            return value
        literal = repr(value) if math.isfinite(value) else f'float("{value}")'
        # Triton would type a bare literal as fp64 where it is outside fp32's normal range.
        ordinary = value == 0 or 1e-37 < abs(value) < 1e38
        has_tensor = any(isinstance(each, str) for each in step.operands)
        broadcasts = has_tensor and step.operator in TEMPLATES.keys() - {"pow"}
        return literal if ordinary and broadcasts else f"tl.full({shape}, {literal}, tl.float32)"

    return f"{step.name} = {templates[step.operator].format(*map(operand, step.operands))}"


def _print_function(signature: str, first_lines: list[str], formula: Formula, shape: str) -> str:
    lines = [*first_lines, *(print_step(step, shape) for step in formula.steps)]
    return f"@triton.jit\ndef {signature}:\n{indent(*lines, f'return {formula.result}')}"


def print_activation(name: str, formula: Formula) -> str:
    scalars = [
        f"scalar{index} = tl.full(up.shape, tl.load(scalars + {index}), tl.float32)"
        for index in range(formula.scalars)
    ]
    return _print_function(f"{name}(gate, up, scalars)", scalars, formula, "up.shape")


def print_epilogue(name: str, formula: Formula, inputs: list[str]) -> str:
    unpacked = [f"{each} = inputs[{index}]" for index, each in enumerate(inputs)]
    return _print_function(f"{name}(routed, shared, inputs)", unpacked, formula, "routed.shape")


def indent(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def enclose(opening: str, items: list[str], closing: str) -> str:
    """A list on one line if it fits, else with one item on each."""
    flat = opening + ", ".join(items) + closing
    if len(flat) <= LINE_WIDTH and "\n" not in flat:
        return flat
    return "\n".join([opening, indent(*(f"{item}," for item in items)), closing])


def call(function: str, /, **arguments: object) -> str:
    """A call by keyword. Each argument is source text, or a value that prints as its source."""
    return enclose(f"{function}(", [f"{name}={value}" for name, value in arguments.items()], ")")


def tuple_of(items: list[str]) -> str:
    text = enclose("(", items, ")")
    return text[:-1] + ",)" if len(items) == 1 and "\n" not in text else text


def quoted(text: str) -> str:
    return f'"{text}"'


def triton_dtype(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")
