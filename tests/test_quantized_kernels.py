"""Quantised experts on the Triton kernels: on the GPU if there is one, else interpreted."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ops import Quantized
from moefuse.runtime import executor, loader
from tests.adapters import random_lora
from tests.quantized import FORMATS, FP8, QuantizedExperts, Recipe, exact_inputs, exact_weights
from tests.support import DEVICE, SCHEDULES, Experts, assert_close, fused, swiglu
from tests.test_invariance import is_invariant

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ON_GPU = DEVICE == "cuda"
# (dtype, layout, whether the weights are transposed, whether there are biases)
VARIANTS = [
    (BF16, "gate_first", False, False),
    (FP16, "interleaved", True, True),
    (FP16, "separate", False, True),
    (BF16, "no_gate", False, True),
    (FP16, "up_first", False, False),
]


def run(layer, schedule, **keywords):
    return layer.run(schedule=schedule, target="triton", **keywords)


def small(recipe, schedule, **keywords):
    sizes = dict(tokens=1 if schedule == "slot" else 4, hidden=96, width=32, experts=2, dtype=FP16)
    return QuantizedExperts.random(recipe, **sizes | keywords)


def every_format_and_schedule():
    """Without a GPU, each format takes one of the schedules."""
    for number, (name, schedule) in enumerate(itertools.product(FORMATS, SCHEDULES)):
        marks = [] if number % 3 == number // 3 % 3 else [pytest.mark.gpu]
        variant = VARIANTS[number % len(VARIANTS)]
        yield pytest.param(name, schedule, *variant, id=f"{name}-{schedule}", marks=marks)


@pytest.mark.parametrize(
    "name, schedule, dtype, layout, transposed, biases", list(every_format_and_schedule())
)
def test_each_format(name, schedule, dtype, layout, transposed, biases, launched):
    tokens = dict(slot=8, thin=24, wide=300)[schedule]
    sizes = (tokens, 1184, 320, 4) if ON_GPU else (1 if schedule == "slot" else 4, 160, 48, 2)
    layer = QuantizedExperts.random(name, *sizes, dtype=dtype, layout=layout, biases=biases)
    layer.check(run(layer, schedule, transposed=transposed))
    assert {f"moe_{schedule}_up", f"moe_{schedule}_down"} <= set(launched)
    assert ("moe_up_inputs" in launched) == bool(FORMATS[name].inputs or FORMATS[name].smoothing)


def awkward_rows(rows, depth):
    """With ties, zeros, and sizes that the codes cannot hold."""
    x = torch.randn(rows, depth, device=DEVICE) * 10 ** torch.randn(rows, 1, device=DEVICE)
    x[0], x[1, :48], x[2] = 0, 0, torch.arange(depth, device=DEVICE) / 4 - 20
    return x.half()


@pytest.mark.parametrize(
    "name, arch",
    [
        ("fp8-block", "sm_90"),
        ("fp8-static-each", "sm_80"),
        ("w8a8", "sm_90"),
        ("nvfp4-inputs", "sm_100"),
    ],
)
def test_inputs_are_rounded_bit_for_bit(name, arch, monkeypatch):
    layer, found = small(name, "wide", tokens=6, hidden=160, top_k=1), {}
    layer.x, (stack,), launch = awkward_rows(6, 160), layer.gate_up, loader.LoadedKernel.launch

    def only_the_inputs(kernel, values, stream):
        if kernel.name == "moe_up_inputs":
            launch(kernel, values, stream)
            found.update({each: values[each].clone() for each in values.frame.views})

    monkeypatch.setattr(loader.LoadedKernel, "launch", only_the_inputs)
    run(layer, "wide", arch=arch)
    pairs = zip(layer.x, layer.ids[:, 0], strict=True)
    expected = torch.cat([exact_inputs(stack, row[None], expert) for row, expert in pairs]).float()
    if arch == "sm_80":
        assert torch.equal(found["up_values"], expected.half())
        return
    scales = found["up_row_scales"].float() * (stack.input_scale if "fp4" in name else 1)
    block = (1, stack.input_block or (16 if "fp4" in name else -1))
    as_weights = Quantized(found["up_codes"][None], scales[None], stack.inputs, block)
    assert torch.equal(exact_weights(as_weights, 0).float(), expected)


@pytest.mark.parametrize(
    "format, dtype",
    [*itertools.product(["int8", "int4", "fp8", "mxfp4"], [BF16, FP16]), ("nvfp4", FP32)],
)
def test_every_byte_decodes_exactly(format, dtype):
    """Each token picks one column of the codes, and the down projection passes it on."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 16, 16)
    codes = codes.view({"int8": torch.int8, "fp8": FP8}.get(format, torch.uint8))
    stack = Quantized(codes, torch.ones(1, 16, 1, dtype=dtype, device=DEVICE), format, (1, -1))
    x = torch.eye(stack.shape[2], dtype=dtype, device=DEVICE)
    ids, down = x.new_zeros(len(x), 1).long(), torch.eye(16, dtype=dtype, device=DEVICE)[None]
    if format == "fp8":
        codes.view(torch.uint8)[0, [7, 15], 15] = 0  # NaN would spread
    options = dict(activation="identity", schedule="thin", target="triton")
    out = moefuse.ops.moe(x, ids, None, stack, down, **options)
    assert torch.equal(out.double(), exact_weights(stack, 0).T)


@pytest.mark.parametrize(
    "name, schedule, width, in_epilogue",
    [
        ("fp8-static-each", "slot", 32, True),
        ("fp8-token", "thin", 32, True),
        ("fp8-token", "thin", 80, False),
        ("fp8-block", "wide", 144, True),
        ("nvfp4-inputs", "thin", 48, True),
    ],
)
def test_the_activation_is_rounded_where_a_tile_covers_its_scale(
    name, schedule, width, in_epilogue, launched
):
    layer = small([None, name], schedule, hidden=32, width=width)
    layer.check(run(layer, schedule))
    assert ("moe_down_inputs" not in launched) == in_epilogue


@pytest.mark.parametrize("width, schedule", [(192, "thin"), (320, "wide")])
def test_partial_blocks_start_anew_at_the_up_rows(width, schedule):
    layer = small("fp8-block", schedule, hidden=144, width=width, experts=1, top_k=1)
    assert layer.gate_up[0].scale.shape == (1, 2 * -(-width // 128), 2)
    layer.check(run(layer, schedule))


@pytest.mark.parametrize("hidden, group", [(1344, 32), (2048, 32), (1344, -1), (1344, 48)])
def test_each_group_has_its_own_zero_point(hidden, group):
    recipe = Recipe("int4", (1, group), zero=torch.uint8)
    layer = small([recipe, None], "slot", hidden=hidden, width=16, top_k=1)
    layer.gate_up[0].zero.random_(16)
    layer.down, layer.ids = layer.down[:, :8], torch.ones_like(layer.ids)
    layer.check(run(layer, "slot"))


@pytest.mark.parametrize("layout, schedule", [("gate_first", "thin"), ("interleaved", "slot")])
def test_gate_and_up_have_global_scales_of_their_own(layout, schedule):
    layer = small("nvfp4", schedule, hidden=32, layout=layout)
    layer.gate_up[0].global_scale[:, 1] = layer.gate_up[0].global_scale[:, 0] / 10
    layer.check(run(layer, schedule))


@pytest.mark.parametrize("name", ["nvfp4-swizzled", "mxfp4"])
def test_nan_in_the_padding_of_scales_never_reaches_a_result(name):
    if ON_GPU:
        layer = QuantizedExperts.random(name, 200, 2880, 2880, 32, 4)
    else:
        layer = small([name, None], "thin", hidden=2880, width=16)
        layer.down = layer.down[:, :16]
    if name == "mxfp4":
        (stack,) = layer.gate_up
        padded = functional.pad(stack.scale, (0, 6, 0, 3), value=0xFF)
        layer.gate_up = (stack._replace(scale=padded[:, :-3, :-6]),)
    layer.check(run(layer, "thin"))


def test_codes_and_scales_are_read_in_place_with_any_strides(launched):
    def inside_a_larger_tensor(tensor):
        larger = tensor.new_empty(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)
        return larger.view(torch.uint8).fill_(0xFF).view(tensor.dtype)[..., 1::2].copy_(tensor)

    recipe = Recipe("int4", (16, 16), FP32, zero=BF16, global_scale=True)
    layer, parts = small(recipe, "thin"), ("codes", "scale", "zero", "global_scale")
    layer.down = layer.down._replace(
        **{part: inside_a_larger_tensor(getattr(layer.down, part)) for part in parts}
    )
    layer.check(run(layer, "thin"))
    assert launched.values["down_scale"].data_ptr() == layer.down.scale.data_ptr()


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_fp16_holds_weights_that_are_too_small_for_it(name):
    layer = small([FORMATS[name]._replace(global_scale=True), None], "thin")
    layer.x *= 8192
    layer.gate_up[0].global_scale.div_(8192)
    layer.check(run(layer, "thin"))


@pytest.mark.parametrize("name, schedule", [("w8a8-static", "thin"), ("int4-awq", "wide")])
def test_scattering_with_dropped_slots_and_lora_on_down(name, schedule, launched):
    layer = small(name, schedule, biases=True)
    layer.ids[0], layer.ids[1, 0] = -1, 1_000_000
    lora = random_lora(Experts.random(1, 96, 32, 2, dtype=FP16), {"down": 8})
    layer.check(run(layer, schedule, finalize="scatter", lora=lora), lora=lora)
    assert "moe_down_inputs" in launched and "sums" in launched.values.frame.views


@pytest.mark.parametrize("name, schedule", [("w4a8", "slot"), ("fp8-block", "thin")])
def test_lora_reads_the_inputs_as_they_came(name, schedule):
    layer = small(name, schedule, tokens=2 if schedule == "slot" else 5)
    lora = random_lora(Experts.random(1, 96, 32, 2, dtype=FP16), {"gate": [4, 8], "down": 8}, 2)
    adapted = dict(lora=lora, adapter_ids=(1 - torch.arange(len(layer.x), device=DEVICE)) % 3)
    adapted["activation"] = lambda gate, up: functional.gelu(gate) * (up + 1)
    layer.check(run(layer, schedule, **adapted), **adapted)


@pytest.mark.parametrize(
    "name, schedule, ranks",
    [
        ("fp8-static", "slot", {"up": 8}),
        ("fp8-token", "wide", {}),
        ("fp8-block", "thin", {"gate_up": 8}),
    ],
)
def test_x_may_come_in_fp8(name, schedule, ranks):
    layer = small([name, "int8"], schedule, hidden=160)
    lora = random_lora(Experts.random(1, 160, 32, 2, dtype=FP16), ranks)
    (stack,), codes = layer.gate_up, (layer.x * 32).to(FP8)
    scale = torch.rand(len(codes), 2 if stack.input_block else 1, device=DEVICE) / 32 + 0.01
    scale, given = (stack.input_scale, None) if name == "fp8-static" else (scale, scale)
    out = run(replace(layer, x=codes), schedule, x_scale=given, out_dtype=FP16, lora=lora or None)
    spread = scale.repeat_interleave(128, 1)[:, :160] if stack.input_block else scale
    exact = replace(layer, x=codes.double() * spread, gate_up=(stack._replace(inputs=None),))
    assert_close(out, exact.expected(lora=lora))


@pytest.mark.parametrize(
    "name, schedule, sharing",
    [("w4a8", "slot", "fold"), ("fp8-block", "thin", "fold"), ("mxfp4", "wide", "overlap")],
)
def test_a_dense_shared_expert(name, schedule, sharing):
    layer, dense = small(name, schedule), Experts.random(1, 96, 40, 1, 1, FP16)
    matrices = [each[0] for each in (dense.gate, dense.up, dense.down)]

    def shared(x, gate, up, down):
        return functional.linear(swiglu(functional.linear(x, gate), functional.linear(x, up)), down)

    def block(x, ids, weights, stacks, matrices):
        first, second = (like._replace(**own) for like, own in zip(likes, stacks, strict=True))
        return moefuse.ops.moe(x, ids, weights, first, second) + shared(x, *matrices)

    likes = layer.arguments[3:]
    stacks = [{k: v for k, v in each._asdict().items() if torch.is_tensor(v)} for each in likes]
    given = (*layer.arguments[:3], stacks, matrices)
    module = fused(block, *given, schedule=schedule, sharing=sharing, target="triton")
    assert module.meta["moefuse"].plans[0].spec.shared
    added = shared(*(each.double() for each in (layer.x, *matrices)))
    layer.check(module(*given), finish=lambda routed: routed + added)


@pytest.mark.parametrize(
    "name, planned, dtype",
    [
        ("fp8-block", "sm_80", BF16),
        ("fp8-block", "sm_90", FP16),
        ("nvfp4-swizzled-inputs", "sm_100", FP16),
    ],
)
def test_a_gpu_without_fp8_computes_the_same_under_any_plan(
    name, planned, dtype, launched, chosen, monkeypatch
):
    choose, a100 = executor.choose_kernels, REFERENCE_DEVICES["sm_80"]
    monkeypatch.setattr(
        executor,
        "choose_kernels",
        lambda plan, layouts, _, *rest: choose(plan, layouts, a100, *rest),
    )
    layer = small(name, "thin", hidden=160, layout="separate", dtype=dtype)
    layer.check(run(layer, "thin", arch=planned))
    assert ("up_codes" in launched.values.frame.views) == (planned != "sm_80")
    assert not any("has_fp8=True" in kernel.source for kernel in chosen[0])


def test_a_nan_stays_in_its_own_token():
    layer = small("fp8-static", "thin")
    layer.x[2, 3] = torch.nan
    assert run(layer, "thin").isnan().all(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "name",
    [
        "fp8-block",
        *(pytest.param(each, marks=pytest.mark.gpu) for each in ("w8a8", "int4-zeros", "mxfp4")),
    ],
)
def test_batch_invariance(name):
    tokens, *batches = (4097, 1, 7, 64, 200) if ON_GPU else (5, 1)
    layer = small(name, "thin", tokens=tokens, hidden=1184 if ON_GPU else 160, dtype=BF16)

    def call(x, ids, weights):
        return [replace(layer, x=x, ids=ids, weights=weights).run(batch_invariant=True)]

    assert is_invariant(call, layer.arguments[:3], batches)
