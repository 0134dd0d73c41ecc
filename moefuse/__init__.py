"""A compiler for the sparse parts of LLM inference: `torch.compile(model, backend="moefuse")`."""

from moefuse import backend, ops, torch_internals
from moefuse.graphs import fuse
from moefuse.inspection import dump, explain
from moefuse.ir.plan import Plan
from moefuse.pool import AdapterPool
from moefuse.preparation import compile, from_pretrained, prepare
from moefuse.quantization.conversion import quantize
from moefuse.quantization.storage import load_quantized, save_quantized
from moefuse.report import Report
from moefuse.runtime.operator import reload_tactics
from moefuse.speculation import speculate
from moefuse.tuning import tune

__all__ = [
    "AdapterPool",
    "Plan",
    "Report",
    "compile",
    "dump",
    "explain",
    "from_pretrained",
    "fuse",
    "load_quantized",
    "ops",
    "prepare",
    "quantize",
    "reload_tactics",
    "save_quantized",
    "speculate",
    "tune",
]

torch_internals.name_backend("moefuse", backend.backend)
