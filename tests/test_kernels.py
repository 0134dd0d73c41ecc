"""The generated kernels, through `ops.moe`: on the GPU if there is one, else interpreted."""

import dataclasses
import random

import pytest
import torch

from moefuse.runtime import case, operator, tactics
from tests.support import DEVICE, DTYPES, SCHEDULES, Experts, assert_close, error

LAYOUTS = ["gate_first", "up_first", "interleaved", "separate", "no_gate"]
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def kernels_of(schedule, adds_into_result=False):
    if schedule == "slot":
        return ["moe_slot_up", "moe_slot_down"]
    combine = [] if adds_into_result else ["moe_combine"]
    return ["moe_sort", f"moe_{schedule}_up", f"moe_{schedule}_down", *combine]


@each_schedule
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_biases(schedule, layout, transposed, launched):
    layer = Experts.random(7, 72, 40, 4, 3, torch.bfloat16, biases=True)
    out = layer.run(layout, transposed, schedule=schedule)
    ungated = [lambda gate, up: torch.nn.functional.silu(up)] if layout == "no_gate" else []
    assert_close(out, layer.expected(*ungated))
    assert launched == kernels_of(schedule)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(
    "strategy", ["slot owned", "thin separate", "thin scatter", "wide separate", "wide scatter"]
)
def test_every_strategy_in_every_dtype(strategy, dtype, weighted, launched):
    schedule, finalize = strategy.split()
    layer = Experts.random(9, dtype=dtype)
    layer.weights = layer.weights if weighted else None
    assert_close(layer.run(schedule=schedule, finalize=finalize), layer.expected())
    assert launched == kernels_of(schedule, finalize == "scatter" and dtype is torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed):
    pick = random.Random(seed).choice
    experts = pick([1, 3, 8, 70])
    sizes = (pick([1, 2, 19]), pick([1, 7, 64, 130]), pick([1, 24, 129]), experts)
    layer = Experts.random(*sizes, min(experts, pick([1, 2, 5])), biases=pick([True, False]))
    out = layer.run(pick(LAYOUTS[:4]), pick([True, False]), schedule=SCHEDULES[seed % 3])
    assert_close(out, layer.expected())


@pytest.mark.parametrize("schedule", ["thin", "wide"])
@pytest.mark.parametrize("tokens", [3, 20, 50, 140])
def test_every_tile_height_with_skewed_routing(schedule, tokens):
    layer = Experts.random(tokens, 64, 32, 5, 3, torch.bfloat16)
    layer.ids[:, 0] = 4
    assert_close(layer.run(schedule=schedule), layer.expected())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hidden", [24, 136])
def test_the_persistent_down_projection(hidden, transposed, launched):
    layer = Experts.random(230, hidden, 72, 2, 2, torch.bfloat16, biases=True)
    layer.ids[:25, 0] = 1
    assert_close(
        layer.run(transposed=transposed, schedule="wide", target="triton"), layer.expected()
    )
    assert launched == kernels_of("wide")


@pytest.mark.parametrize("precount", [False, True])
@pytest.mark.parametrize("experts", [3, 200])
def test_the_sort_is_stable_in_both_forms(precount, experts, monkeypatch, launched):
    def tactic(*arguments):
        return dataclasses.replace(tactics.default_tactic(*arguments), precount=precount)

    monkeypatch.setattr(case, "default_tactic", tactic)
    monkeypatch.setattr(operator, "_executor", operator._executor.__wrapped__)
    layer = Experts.random(90, 16, 16, experts, 3)
    assert_close(layer.run(schedule="wide"), layer.expected())
    assert ("moe_count" in launched) == precount
    places = layer.ids.flatten().argsort(stable=True).argsort()
    assert torch.equal(launched.values["places"], places.int())


@each_schedule
def test_no_tokens_then_one(schedule, launched):
    assert Experts.random(0).run(schedule=schedule).shape == (0, 32)
    assert not launched
    layer = Experts.random(1)
    assert_close(layer.run(schedule=schedule), layer.expected())


@each_schedule
def test_one_expert_in_all_eight_slots(schedule):
    layer = Experts.random(5, experts=8, top_k=8)
    layer.ids.zero_()
    assert_close(layer.run(schedule=schedule), layer.expected())


@each_schedule
@pytest.mark.parametrize("hidden", [1025, 511])
def test_odd_hidden_sizes_with_transposed_weights(schedule, hidden):
    layer = Experts.random(8, hidden, 24, 4, 2, torch.bfloat16)
    assert_close(layer.run(transposed=True, schedule=schedule), layer.expected())


@each_schedule
@pytest.mark.parametrize("finalize", [None, "scatter"])
def test_ids_out_of_range_add_exactly_nothing(schedule, finalize):
    layer = Experts.random(6, experts=8, top_k=3, biases=True)
    layer.ids[0] = torch.tensor([-1, 8, 1_000_000])
    layer.ids[1, 1], layer.ids[2, 0] = 2**32 + 1, -(2**40)
    layer.weights[0] = torch.nan
    options = {} if schedule == "slot" else {"finalize": finalize, "deterministic": False}
    for _ in range(2):
        out = layer.run(schedule=schedule, **options)
        assert not out[0].any()
        assert_close(out, layer.expected())


@each_schedule
def test_every_slot_dropped(schedule):
    layer = Experts.random(biases=True)
    layer.ids.fill_(-1)
    assert not layer.run(schedule=schedule).any()


@each_schedule
def test_a_nan_stays_in_its_own_token(schedule):
    layer = Experts.random(6, dtype=torch.bfloat16)
    layer.x[2, 3] = torch.nan
    out, others = layer.run(schedule=schedule), [0, 1, 3, 4, 5]
    assert out[2].isnan().all()
    assert_close(out[others], layer.expected()[others])


@each_schedule
def test_strided_and_misaligned_operands_are_read_in_place(schedule, launched):
    layer = Experts.random(dtype=torch.bfloat16)

    def inside_a_larger_tensor(tensor):
        padded = torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)
        return padded[..., 1:-2]

    layer.x, layer.gate, layer.up, layer.down = map(
        inside_a_larger_tensor, (layer.x, layer.gate, layer.up, layer.down)
    )
    layer.ids = layer.ids.int().T.contiguous().T
    assert_close(layer.run("separate", schedule=schedule), layer.expected())
    assert launched.values["down"].data_ptr() == layer.down.data_ptr()
    layer.down.mul_(-2)
    assert_close(layer.run("separate", schedule=schedule), layer.expected())


@each_schedule
def test_a_float32_result_of_16_bit_inputs(schedule):
    layer = Experts.random(dtype=torch.bfloat16)
    out = layer.run(schedule=schedule, out_dtype=torch.float32)
    assert out.dtype is torch.float32
    assert_close(out, layer.expected(), torch.bfloat16)


@pytest.mark.parametrize("top_k, finalize", [(8, None), (2, "scatter")])
def test_identical_calls_give_identical_bits(top_k, finalize):
    tokens, hidden, calls = (512, 1024, 40) if DEVICE == "cuda" else (9, 32, 2)
    layer = Experts.random(tokens, hidden, hidden // 2, 16, top_k, torch.bfloat16)
    first = layer.run(finalize=finalize)
    assert error(first, layer.expected()) < 0.01
    assert all(torch.equal(first, layer.run(finalize=finalize)) for _ in range(calls))
