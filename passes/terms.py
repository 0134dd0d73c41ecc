"""Terms: what a tensor holds for one arbitrary slot, in one arbitrary column."""

import operator as python_operators
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import sympy
from torch.fx import Node

from moefuse.ir.formula import COMPARISONS

type Size = int | sympy.Expr


class _Interned(type):
    """Equal terms are one object, so comparing two takes no walk over their shared parts."""

    _known: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # As keys, 0.0 and -0.0 would be equal, and NaN unequal to itself.
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))
        return cls._known.setdefault(key, super().__call__(*fields))


@dataclass(frozen=True, eq=False)
class Term(metaclass=_Interned):
    pass


@dataclass(frozen=True, eq=False)
class Symbol(Term):
    name: str


SLOT = Symbol("the slot")
EXPERT = Symbol("the slot's expert id")
UNDEFINED = Symbol("a value that the source leaves undefined")
INPUT = Symbol("a column of the input")
COLUMN = Symbol("a column of the activation")
OUTPUT = Symbol("a column of the output")


@dataclass(frozen=True, eq=False)
class Constant(Term):
    value: float


ZERO, ONE = Constant(0.0), Constant(1.0)


@dataclass(frozen=True, eq=False)
class Quotient(Term):
    """Rounded down. A slot's quotient by top_k is its token."""

    dividend: Term
    divisor: sympy.Expr


class Digit(NamedTuple):
    """`value % extent`."""

    value: Term
    extent: Size


@dataclass(frozen=True, eq=False)
class Position(Term):
    """A whole number: `offset`, plus each digit times its stride."""

    strides: frozenset[tuple[Digit, Size]]
    offset: Size


@dataclass(frozen=True, eq=False)
class Order(Term):
    """The position that `sort` moved to `rank`."""

    sort: Node
    rank: Term


@dataclass(frozen=True, eq=False)
class Rank(Term):
    """Where `sort` moved `position` to."""

    sort: Node
    position: Term


@dataclass(frozen=True, eq=False)
class Element(Term):
    """`node.flatten()[position]`, for a node that is read no further."""

    node: Node
    position: Position


@dataclass(frozen=True, eq=False)
class Product(Term):
    """`stack[expert, columns] @ vector`, where the stack is [experts, outputs, inputs]."""

    stack: Node
    transposed: bool  # the node holds [experts, inputs, outputs]
    expert: Position
    columns: range
    vector: Term


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """One of the operators of a formula."""

    operator: str
    operands: tuple[Term, ...]


def quotient(dividend: Term, divisor: Size) -> Term:
    if isinstance(dividend, Quotient):
        return Quotient(dividend.dividend, sympy.expand(dividend.divisor * divisor))
    return dividend if divisor == 1 else Quotient(dividend, sympy.S(divisor))


def order(sort: Node, rank: Term) -> Term:
    return rank.position if isinstance(rank, Rank) and rank.sort is sort else Order(sort, rank)


def rank(sort: Node, position: Term) -> Term:
    if isinstance(position, Order) and position.sort is sort:
        return position.rank
    return Rank(sort, position)


def apply(operator: str, *operands: Term | float) -> Term:
    """Apply an operator, leaving out the steps that a settled mask makes of no effect."""
    terms = tuple(each if isinstance(each, Term) else Constant(float(each)) for each in operands)
    match operator, terms:
        case "where", (Constant(condition), chosen, other):
            return chosen if condition else other
        case "not", (Constant(value),):
            return Constant(float(not value))
        case "and", (Constant(left), Constant(right)):
            return Constant(float(bool(left and right)))
        case "or", (Constant(left), Constant(right)):
            return Constant(float(bool(left or right)))
        case _, (Constant(left), Constant(right)) if operator in COMPARISONS:
            return Constant(float(getattr(python_operators, operator)(left, right)))
        case "mul", (Constant(1.0), other) | (other, Constant(1.0)):
            return other
        case "div", (other, Constant(1.0)):
            return other
    return UNDEFINED if UNDEFINED in terms else Apply(operator, terms)
