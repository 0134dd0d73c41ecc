"""Operators to call directly, in eager or compiled code."""

from moefuse.ops.activations import biased_swiglu
from moefuse.ops.experts import moe

__all__ = ["biased_swiglu", "moe"]
