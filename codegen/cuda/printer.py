"""C++ text for formulas."""

import math
from collections.abc import Mapping

import numpy

from moefuse.codegen.printer import INFIX, indent
from moefuse.ir.formula import Formula, Operand, Step

TEMPLATES = {
    **INFIX,
    "mul": "__fmul_rn({}, {})",  # never merged with a sum, so every tile rounds alike
    "div": "quick_divide({}, {})",
    "pow": "powf({}, {})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
    "neg": "-({})",
    "abs": "fabsf({})",
    "floor": "floorf({})",
    "ceil": "ceilf({})",
    "sqrt": "sqrtf({})",
    "rsqrt": "rsqrtf({})",
    "exp": "quick_exp({})",
    "exp2": "exp2f({})",
    "expm1": "expm1f({})",
    "log": "logf({})",
    "log1p": "log1pf({})",
    "sin": "sinf({})",
    "cos": "cosf({})",
    "tanh": "tanhf({})",
    "erf": "erff({})",
    "sigmoid": "quick_sigmoid({})",
    "and": "{} && {}",
    "or": "{} || {}",
    "not": "!({})",
    "where": "{} ? {} : {}",
    "round_bfloat16": "round_to_bfloat16({})",
    "round_float16": "widen(narrow<float16>({}))",
}


def print_operand(value: Operand) -> str:
    if isinstance(value, str):
        return value
    with numpy.errstate(over="ignore"):
        single = numpy.float32(value)
    return (
        f"{single!s}f" if math.isfinite(single) else f"__uint_as_float({single.view('uint32'):#x})"
    )


def print_expression(step: Step, templates: Mapping[str, str] = TEMPLATES) -> str:
    return templates[step.operator].format(*map(print_operand, step.operands))


def print_function(signature: str, formula: Formula, *first_lines: str) -> str:
    """A static member function of floats."""
    steps = [f"const auto {step.name} = {print_expression(step)};" for step in formula.steps]
    body = indent(*first_lines, *steps, f"return {formula.result};")
    return f"static __device__ float {signature} {{\n{body}\n}}"


def print_activation(formula: Formula) -> str:
    scalars = [f"const float scalar{i} = __ldg(scalars + {i});" for i in range(formula.scalars)]
    return print_function(
        "activation(float gate, float up, const float* scalars)", formula, *scalars
    )
