"""Python text for formulas and for nested calls."""

import math
import textwrap

from moefuse.ir.formula import Formula, Operand, Step

LINE_WIDTH = 88  # leaves room for the indentation that callers add

TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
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
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "round_bfloat16": "narrow({}, tl.bfloat16).to(tl.float32)",
    "round_float16": "narrow({}, tl.float16).to(tl.float32)",
}


def _tile_of(value: str) -> str:
    return f"tl.full(up.shape, {value}, tl.float32)"


def _operand(operand: Operand, step: Step) -> str:
    if isinstance(operand, str):
        return operand
    literal = repr(operand) if math.isfinite(operand) else f'float("{operand}")'
    # Triton would type a bare literal as fp64 where it is outside fp32's normal range.
    ordinary = operand == 0 or 1e-37 < abs(operand) < 1e38
    meets_a_tensor = step.operator != "pow" and any(isinstance(each, str) for each in step.operands)
    return literal if ordinary and meets_a_tensor else _tile_of(literal)


def print_activation(formula: Formula) -> str:
    lines = [f"scalar{n} = {_tile_of(f'tl.load(scalars + {n})')}" for n in range(formula.scalars)]
    for step in formula.steps:
        operands = (_operand(operand, step) for operand in step.operands)
        lines.append(f"{step.name} = {TEMPLATES[step.operator].format(*operands)}")
    lines.append(f"return {formula.result}")
    return f"@triton.jit\ndef activation(gate, up, scalars):\n{indent(*lines)}"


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
