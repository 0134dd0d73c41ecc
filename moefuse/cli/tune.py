"""`moefuse tune`: the tactic profiler, on a model's config or on the benchmark's shapes."""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import moefuse
from moefuse.cli.bench import parse_setting
from moefuse.cli.layers import Layers
from moefuse.cli.models import first_moe_block, model_of_shape, model_without_weights, text_inputs
from moefuse.cli.shapes import SHAPES
from moefuse.passes.fusion import Finding
from moefuse.tuning import require_gpu, tune_layers

TRACED_TOKENS = 8  # a plan covers every token count, whichever was traced


def _layers(arguments: argparse.Namespace, options: Mapping[str, Any]) -> Iterator[Finding]:
    dtype = getattr(torch, arguments.dtype)
    if arguments.model:
        model = moefuse.prepare(model_without_weights(arguments.model, dtype, packed=True))
        yield from Layers(model, text_inputs(model, TRACED_TOKENS)).explain(options).fused
    for name in arguments.shapes or ():
        block = first_moe_block(moefuse.prepare(model_of_shape(SHAPES[name]).to(dtype)))
        x = torch.empty(1, TRACED_TOKENS, SHAPES[name].hidden, dtype=dtype, device="meta")
        for finding in moefuse.explain(block, x, options=options).fused:
            yield dataclasses.replace(finding, module=name)


def tune(arguments: argparse.Namespace) -> None:
    options = dict(pair for setting in arguments.option for pair in parse_setting(setting))
    require_gpu()
    print(tune_layers(_layers(arguments, options), arguments.tokens))
