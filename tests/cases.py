"""Calls as the runtime sees them, for the tests of candidates, tables and caches."""

from dataclasses import replace

import torch

from moefuse.ir.device import REFERENCE_DEVICES, describe
from moefuse.ir.options import Options
from moefuse.ir.spec import Pairing
from moefuse.passes.planner import make_plan
from moefuse.runtime.candidates import families
from moefuse.runtime.case import Case
from moefuse.runtime.operands import layouts_of
from tests.support import DEVICE, spec_of


def case_of(layer, transposed=False, **options):
    """With its operands. The activation is gate * up. Transposed weights are also interleaved."""
    (experts, width, hidden), (tokens, top_k) = layer.up.shape, layer.ids.shape

    def joined(gate, up):
        return torch.stack([gate, up], 2 if transposed else 1).flatten(1, 2)

    tensors = dict(x=layer.x, ids=layer.ids, up=joined(layer.gate, layer.up), down=layer.down)
    tensors["weights"] = layer.weights
    spec = spec_of(hidden, width, experts, top_k, layer.x.dtype)
    if transposed:
        spec = replace(spec, pairing=Pairing.INTERLEAVED)
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("up", "down")}
    if layer.up_bias is not None:
        spec = replace(spec, biases=("up_bias", "down_bias"))
        tensors |= dict(up_bias=joined(layer.gate_bias, layer.up_bias), down_bias=layer.down_bias)
    gpu = describe(torch.device(DEVICE))
    plan = make_plan(spec, gpu, Options(**options), transposed)
    return Case(plan, layouts_of(tensors), gpu, tokens), tensors


def qwen3_case(tokens, gpu=REFERENCE_DEVICES["sm_90"], **options):
    spec = spec_of(2048, 768, 128, 8)
    tensors = {
        name: torch.empty(shape, dtype=torch.int64 if name == "ids" else spec.dtype, device="meta")
        for name, shape in spec.operand_shapes(1).items()
    }
    return Case(make_plan(spec, gpu, Options(**options)), layouts_of(tensors), gpu, tokens)


def candidates(case):
    """Every choice of every family, the default left out."""
    found = (each for family in families(case) for each in family.variations(case.default))
    return [each for each in dict.fromkeys(found) if each != case.default]
