"""The kernels of the steps of decoding. Importing a step's module registers it with `lower`."""

from moefuse.codegen.decoding import sampling, verification
from moefuse.codegen.decoding.call import StepCall, lower

__all__ = ["StepCall", "lower", "sampling", "verification"]
