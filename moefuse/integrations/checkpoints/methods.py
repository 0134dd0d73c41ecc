"""Choose the method that a config names."""

from typing import Any

from moefuse.integrations.checkpoints.compressed import CompressedTensors
from moefuse.integrations.checkpoints.floats import FineGrainedFp8, Mxfp4
from moefuse.integrations.checkpoints.gptq import Awq, Gptq
from moefuse.integrations.checkpoints.scheme import Method
from moefuse.ir.options import check_choice

METHODS: dict[str, type[Method]] = {
    "fp8": FineGrainedFp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
}


def take_method(config: Any) -> Method | None:
    """Takes the quantisation off the config, so that transformers builds a dense model from it."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(each).pop("quantization_config", None) for each in holders]
    if not (given := found[0] or found[1]):
        return None
    settings = given if isinstance(given, dict) else given.to_dict()
    if expert_dtype := getattr(holders[1], "expert_dtype", None):
        settings = {"expert_dtype": expert_dtype, **settings}
    check_choice("quant_method", settings.get("quant_method"), METHODS)
    return METHODS[settings["quant_method"]](settings)
