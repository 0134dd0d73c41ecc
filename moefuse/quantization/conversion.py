"""`quantize`: put quantised experts in the place of a model's dense ones."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from moefuse.ir.options import check_choice
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.quantized import PER_BYTE, Quantized
from moefuse.quantization.calibration import Seen, calibrate
from moefuse.quantization.fitting import fit_inputs, fit_weights
from moefuse.quantization.layers import Layer, quantizable_layers
from moefuse.quantization.pretrained import refuse_save_pretrained
from moefuse.quantization.schemes import SCHEMES, Scheme
from moefuse.torch_internals import uncompiled


def _allocate(layer: Layer, scheme: Scheme, device: torch.device) -> dict[str, Quantized]:
    """Every expert's up projection reads the same tokens, so those share their inputs' scales."""
    stacks = {}
    for role in layer.projections:
        shape, dtype = layer.shape(role), layer.weights(role)[0].dtype
        inputs = shape[0] if role == "down" else 1
        stacks[role] = scheme.allocate(shape, dtype, device, inputs)
    return stacks


def _check_weights(model: nn.Module, layers: Sequence[Layer], scheme: Scheme) -> None:
    parts = model.modules()
    uses = Counter(id(p) for m in parts for _, p in m.named_parameters("", False, False))
    for layer in layers:
        for role in layer.projections:
            what = f"the {role} weights of {layer}"
            for weights in layer.weights(role):
                if weights.is_meta:
                    raise ValueError(f"{what} are on the meta device: load them first")
                if weights.dtype not in COMPUTE_DTYPES:
                    dtypes = "bfloat16, float16 or float32"
                    raise ValueError(f"{what} must be {dtypes}, got {weights.dtype}")
                if uses[id(weights)] > 1:
                    raise ValueError(f"{what} are tied to another parameter: untie them first")
            if (depth := layer.shape(role)[2]) % PER_BYTE[scheme.format]:
                raise ValueError(f"{what} need rows of even length for 4 bits, got {depth}")
            extremes = [each for matrix in layer.matrices(role) for each in matrix.aminmax()]
            if not torch.stack(extremes).isfinite().all():
                raise ValueError(f"{what} must be finite, got NaN or infinity")
        layer.check(_allocate(layer, scheme, torch.device("meta")))


def _quantized(layer: Layer, scheme: Scheme, seen: Seen | None) -> dict[str, Quantized]:
    stacks = _allocate(layer, scheme, layer.weights("down")[0].device)
    matrices = {role: layer.matrices(role) for role in stacks}
    for role, stack in stacks.items():
        inputs = None if seen is None else seen["down" if role == "down" else "up"]
        if inputs is not None:
            readers = [
                own for name, own in matrices.items() if (name == "down") == (role == "down")
            ]
            fit_inputs(stack, readers, inputs)
        fit_weights(stack, matrices[role], scheme.clips, inputs)
    return stacks


def quantize[Model: nn.Module](model: Model, format: str, calibration: Any = None) -> Model:
    """Quantise the model's experts in place, one layer at a time, and prepare it.

    Args:
        model: a model whose experts `prepare` fuses. Its other weights stay as they are.
        format: such as "int8", "int4", "fp8" or "nvfp4". docs/quantize.md lists them all.
        calibration: batches to run the model on, each a tensor or a tuple or dict of arguments.
            Formats with smoothing or static scales need some.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_choice("format", format, SCHEMES)
    scheme, inner = SCHEMES[format], uncompiled(model)
    if scheme.needs_calibration and calibration is None:
        raise ValueError(f"{format!r} needs calibration: pass some batches of the model's inputs")
    layers = [layer for layer in quantizable_layers(inner) if not layer.held()]
    if not layers:
        raise ValueError("the model's experts are already quantised: start from the dense model")
    with torch.inference_mode(False), torch.no_grad():
        _check_weights(inner, layers, scheme)
        seen = {} if calibration is None else calibrate(inner, layers, calibration)
        try:
            for layer in layers:
                stacks = _quantized(layer, scheme, seen.pop(layer.module, None))
                layer.install(stacks, layer.weights("down")[0].dtype)
        except BaseException as failure:
            failure.add_note(
                f"{sum(bool(layer.held()) for layer in layers)} of {len(layers)} layers are "
                "quantised. The model runs, and another call of quantize goes on from there."
            )
            raise
        finally:
            refuse_save_pretrained(inner)
    return model
