"""The steps of decoding that follow a model. Importing a step's class lets its JSON be read."""

from moefuse.ir.decoding.sampling import Sampling
from moefuse.ir.decoding.step import Step, StepPlan
from moefuse.ir.decoding.verification import Verification

__all__ = ["Sampling", "Step", "StepPlan", "Verification"]
