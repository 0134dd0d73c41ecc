"""Sizes as sympy expressions of the token count."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import sympy

T = sympy.Symbol("T", integer=True, positive=True)

_FUNCTIONS = {"Min": sympy.Min, "Max": sympy.Max, "floor": sympy.floor, "ceiling": sympy.ceiling}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def parse_size(text: str) -> sympy.Expr:
    """Read a printed size. `sympy.sympify` would run the text as code."""

    def build(node: ast.expr) -> sympy.Expr:
        match node:
            case ast.Name("T"):
                return T
            case ast.Constant(int(value)):
                return sympy.Integer(value)
            case ast.UnaryOp(ast.USub(), operand):
                return -build(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(left), build(right))
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(build, arguments))
        raise ValueError(f"not a size expression: {text!r}")

    return build(ast.parse(text, mode="eval").body)


def as_function(expression: Any, *others: sympy.Symbol) -> Callable[..., Any]:
    """Compile an expression, or nested lists of them, to a quick function of T and the others."""
    return sympy.lambdify([T, *others], expression, "math", docstring_limit=0)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
