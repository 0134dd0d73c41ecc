"""Operators to call directly, in eager or compiled code."""

from moefuse.ops.activations import biased_swiglu
from moefuse.ops.experts import moe
from moefuse.ops.linear import lora_linear
from moefuse.ops.lowrank import LowRank

__all__ = ["LowRank", "biased_swiglu", "lora_linear", "moe"]
