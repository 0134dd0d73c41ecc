"""The kernels of the steps of decoding. Importing a step's module registers it with `lower`."""

from moefuse.codegen.decoding import (
    eagle_accept,
    eagle_decode,
    eagle_prepare,
    sampling,
    verification,
)
from moefuse.codegen.decoding.call import StepCall, lower

__all__ = [
    "StepCall",
    "eagle_accept",
    "eagle_decode",
    "eagle_prepare",
    "lower",
    "sampling",
    "verification",
]
