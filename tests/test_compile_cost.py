"""Identical layers share their plan and their kernels, so depth adds only the reading of each."""

import pytest
import torch
import transformers

import moefuse
from moefuse.passes.planner import make_plan
from moefuse.runtime.loader import load
from tests.support import DEVICE, tiny_model

LAYERS = 3


@pytest.mark.parametrize("prepared", [False, True])
def test_identical_layers_are_planned_and_compiled_once(prepared, launched):
    config = tiny_model("qwen3_moe", layers=LAYERS).config
    config.moe_intermediate_size = (
        56 + 16 * prepared
    )  # so that no other test has launched this plan
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.eval().to(DEVICE)
    if prepared:
        moefuse.prepare(model)
    make_plan.cache_clear()
    load.cache_clear()
    compiled = torch.compile(model, backend=moefuse.fuse, fullgraph=True)
    compiled(torch.zeros(1, 3, dtype=torch.long, device=DEVICE))
    assert launched.layers == LAYERS
    assert make_plan.cache_info().misses == 2  # without the residual, and with it
    assert load.cache_info().misses == len(launched) / LAYERS
