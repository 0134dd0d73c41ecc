"""Operators to call directly, in eager or compiled code."""

from moefuse.ops.activations import biased_swiglu
from moefuse.ops.eagle_accept import eagle_accept
from moefuse.ops.eagle_decode import eagle_decode
from moefuse.ops.eagle_prepare import eagle_prepare
from moefuse.ops.experts import moe
from moefuse.ops.linear import lora_linear
from moefuse.ops.lowrank import LowRank
from moefuse.ops.quantized import Quantized
from moefuse.ops.rejection import rejection_sample, rejection_sample_logits
from moefuse.ops.sampling import filter_logits, random_sample, sample

__all__ = [
    "LowRank",
    "Quantized",
    "biased_swiglu",
    "eagle_accept",
    "eagle_decode",
    "eagle_prepare",
    "filter_logits",
    "lora_linear",
    "moe",
    "random_sample",
    "rejection_sample",
    "rejection_sample_logits",
    "sample",
]
