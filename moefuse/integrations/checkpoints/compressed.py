"""compressed-tensors, as LLM Compressor writes it. The library itself is not needed."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.integrations.checkpoints.scheme import FLOATS, Method, Scheme
from moefuse.integrations.checkpoints.words import (
    WORDS,
    as_codes,
    check_groups_in_order,
    one_per_byte,
    per_word,
)
from moefuse.ir.codes import INT4_OFFSET, Code
from moefuse.ir.formats import OPERAND_DTYPES, WHOLE, blocks_in
from moefuse.ops.quantized import PER_BYTE, STORAGE, Quantized

FORMATS = {"int4": "int4", "int8": "int8", "float8": "fp8", "float4": "nvfp4"}
INPUTS = (
    "int8 per token",
    "int8 static per tensor",
    "int8 per group of 128",
    "float8 per token",
    "float8 static per tensor",
    "float8 per group of 128",
    "float4 per tensor_group of 16",
)


def _number(arguments: Mapping[str, Any]) -> str:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"


def _inputs_in_words(arguments: Mapping[str, Any]) -> str:
    sign = "" if arguments.get("symmetric", True) else "asymmetric "
    timing = "" if arguments.get("dynamic") else "static "
    group = f" of {size}" if (size := arguments.get("group_size")) else ""
    return f"{sign}{_number(arguments)} {timing}per {arguments.get('strategy')}{group}"


def _names(target: str, layer: str) -> bool:
    return bool(re.match(target[3:], layer)) if target.startswith("re:") else target == layer


class CompressedTensors(Method):
    PARTS = (
        *("weight_scale", "weight_zero_point", "weight_global_scale", "weight_g_idx"),
        *("weight_shape", "input_scale", "input_zero_point", "input_global_scale"),
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        transforms = (config.get("transform_config") or {}).get("config_groups") or ()
        self.require("the transforms", list(transforms), [])
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        self.require("the sparsity format", sparsity, "dense")
        groups = (config.get("config_groups") or {}).values()
        self.targets = {
            target: group
            for group in groups
            if isinstance(group, dict) and group.get("weights")
            for target in group["targets"]
        }

    def _group(self, layer: str) -> Mapping[str, Any] | None:
        """A name comes before a pattern, and a pattern before a class."""
        if layer in self.targets:
            return self.targets[layer]
        patterns = sorted(each for each in self.targets if each.startswith("re:"))
        return self.targets.get(next((each for each in patterns if _names(each, layer)), "Linear"))

    def skips(self, layer: str) -> bool:
        ignored = self.config.get("ignore") or ()
        return self._group(layer) is None or any(_names(each, layer) for each in ignored)

    def scheme(self, layer: str) -> Scheme:
        if (group := self._group(layer)) is None:
            raise ValueError(
                f"{layer} is quantised, so a config group must target it, got {list(self.targets)}"
            )
        self.require("output_activations", group.get("output_activations"), None)
        scheme = self._of_weights(group["weights"])
        if not (inputs := group.get("input_activations")):
            return scheme
        self.require("inputs of", _inputs_in_words(inputs), *INPUTS)
        return replace(
            scheme,
            inputs=FORMATS[_number(inputs)],
            input_scale=inputs.get("dynamic") is not True,
            input_block=inputs.get("group_size"),
        )

    def _of_weights(self, weights: Mapping[str, Any]) -> Scheme:
        size, strategy = weights.get("group_size"), weights.get("strategy")
        blocks: dict[Any, Any] = {
            "tensor": (WHOLE, WHOLE),
            "channel": (1, WHOLE),
            "group": (1, size),
            "tensor_group": (1, size),
            "block": tuple(weights.get("block_structure") or ()),
        }
        self.require("weights of", _number(weights), *FORMATS)
        self.require("the strategy", strategy, *blocks)
        name, has_global = FORMATS[_number(weights)], strategy == "tensor_group"
        name = "mxfp4" if name == "nvfp4" and not has_global else name
        return Scheme(name, blocks[strategy], not weights.get("symmetric", True), has_global)

    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        codes = _codes(weight, scheme)
        depth = codes.shape[1] * PER_BYTE[scheme.format]
        grid = scheme.grid(len(codes), depth)
        check_groups_in_order(weight, "weight_g_idx", scheme.block[1], depth)
        overall = _divisor(weight, "weight_global_scale") if scheme.global_scale else None
        return scheme.single(
            codes,
            weight.read("weight_scale", OPERAND_DTYPES["scale"], *grid),
            zero=_zero(weight, scheme, grid) if scheme.zero else None,
            global_scale=overall,
            input_scale=_input_scale(weight, scheme) if scheme.input_scale else None,
        )


def _codes(weight: StoredWeight, scheme: Scheme) -> Tensor:
    if scheme.format.endswith("fp4"):
        return weight.read("weight_packed", [torch.uint8], None, None)
    if scheme.format != "fp8" and weight.has("weight_packed"):
        return as_codes(weight.read("weight_packed", WORDS, None, None), scheme.bits)
    if scheme.format == "int4":  # one in each byte
        return Code.INT4.pack(weight.read("weight", [torch.int8], None, None))
    return weight.read("weight", [STORAGE[scheme.format]], None, None)


def _zero(weight: StoredWeight, scheme: Scheme, grid: tuple[int, int]) -> Tensor:
    """They are packed along the rows if the weights are packed, and a row has its own."""
    rows, groups = grid
    if weight.has("weight_packed") and scheme.block[0] == 1:
        high = blocks_in(rows, per_word(scheme.bits))
        words = weight.read("weight_zero_point", WORDS, high, groups)
        return one_per_byte(words.T, scheme.bits).T[:rows]
    signed = weight.read("weight_zero_point", [torch.int8], *grid)
    return (signed + INT4_OFFSET).to(torch.uint8) if scheme.bits == 4 else signed


def _divisor(weight: StoredWeight, part: str) -> Tensor:
    """Global scales are stored as what divides."""
    return weight.read(part, FLOATS, 1).float().reciprocal()


def _input_scale(weight: StoredWeight, scheme: Scheme) -> Tensor:
    if scheme.inputs == "nvfp4":
        return _divisor(weight, "input_global_scale")
    return weight.read("input_scale", FLOATS, 1)
