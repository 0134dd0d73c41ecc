"""Proving that a term is zero, whatever finite values its tensors hold."""

import functools
import math

import torch

from moefuse.ir.formula import OPERATORS
from moefuse.passes.terms import Apply, Constant, Product, Term
from moefuse.torch_internals import outside_any_trace


def vanishes(term: Term) -> bool:
    @functools.cache
    def known(part: Term) -> float | None:
        match part:
            case Constant(value):
                return value
            case Product(vector=vector):
                return 0.0 if known(vector) == 0 else None
            case Apply(operator, operands):
                return _outcome(operator, tuple(map(known, operands)))
        return None

    return known(term) == 0


def _outcome(operator: str, values: tuple[float | None, ...]) -> float | None:
    """None stands for a finite number that is not known."""
    match operator, values:
        case "where", (condition, chosen, other):
            if condition is None:
                return chosen if chosen == other else None
            return chosen if condition else other
        case ("mul" | "and", (0, None) | (None, 0)) | ("div", (0, None)):
            return 0.0
        case ("add" | "sub", (float(edge), None)) | ("add", (None, float(edge))):
            return edge if math.isinf(edge) else None
    if None in values:
        return None
    with outside_any_trace():
        operands = (torch.tensor(value, dtype=torch.float32, device="cpu") for value in values)
        result = float(OPERATORS[operator](*operands))
    return None if math.isinf(result) and 0 in values else result  # a zero's sign is not known
