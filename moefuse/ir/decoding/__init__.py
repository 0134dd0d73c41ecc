"""The steps of decoding that follow a model. Importing a step's class lets its JSON be read."""

from moefuse.ir.decoding.eagle_accept import TreeAcceptance
from moefuse.ir.decoding.eagle_decode import StaticGrowth
from moefuse.ir.decoding.eagle_dynamic import DynamicGrowth
from moefuse.ir.decoding.eagle_prepare import FirstDraftInputs, LaterDraftInputs
from moefuse.ir.decoding.sampling import Sampling
from moefuse.ir.decoding.step import Step, StepPlan
from moefuse.ir.decoding.verification import Verification

__all__ = [
    "DynamicGrowth",
    "FirstDraftInputs",
    "LaterDraftInputs",
    "Sampling",
    "StaticGrowth",
    "Step",
    "StepPlan",
    "TreeAcceptance",
    "Verification",
]
