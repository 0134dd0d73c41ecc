"""`ops.lora_linear`: its kernels, its definition and its arguments."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from moefuse.ir.linear import Base, LinearPlan, LinearRegime, linear_definition
from moefuse.ops import LowRank
from moefuse.runtime.linear import LinearLauncher
from tests.linears import Adapted
from tests.support import DEVICE, assert_close, error

KERNELS = ["lora_shrink", "lora_expand"]
LAYERS = {
    "one adapter": {},
    "two branches, no bias": dict(ranks=(1, 24), bias=False),
    "rank 256": dict(ranks=(256,), dtype=torch.float16),
    "fp32": dict(dtype=torch.float32, adapters=3, inputs=33, outputs=17),
    "fp32 factors": dict(factors=torch.float32, adapters=4, ranks=(24,)),
    "fp16 factors": dict(factors=torch.float16, tokens=1),
    "ranks differ": dict(adapters=4, ranks=([1, 0, 80, 24], 2), tokens=19, inputs=300),
    "more groups than a word has bits": dict(adapters=70, ranks=(33,), tokens=4, inputs=16),
    "no branch": dict(ranks=()),
}


def run_with(layer, base):
    plan, operands = layer.call()
    return LinearLauncher(replace(plan, regimes=(LinearRegime(1, base),)), operands)(operands)


@pytest.mark.parametrize("name", LAYERS)
def test_each_base_and_the_definition_agree_with_merged_weights(name):
    layer = Adapted.random(**LAYERS[name])
    if "word" in name:
        layer.ids = torch.tensor([69, 0, 31, 32], device=DEVICE)
    expected, (plan, operands) = layer.expected(), layer.call()
    assert LinearPlan.from_json(plan.to_json()) == plan
    assert_close(linear_definition(plan.spec, operands)[0], expected)
    for base in Base:
        assert_close(run_with(layer, base), expected)


@pytest.mark.parametrize("base", Base)
def test_a_broken_adapter_reaches_only_its_own_rows(base):
    layer = Adapted.random(adapters=4, tokens=12)
    sound, (a, b, *_) = run_with(layer, base), layer.lora[0]
    a[1, 0, 0], b[1, 3], b[1, 4] = torch.nan, torch.inf, torch.nan
    out, others = run_with(layer, base), layer.ids != 1
    assert torch.equal(out[others], sound[others]) and out[~others].isnan().all()
    plain = (layer.ids < 0) | (layer.ids > 3)
    assert torch.equal(out[plain], run_with(replace(layer, lora=[]), base)[plain])


def test_fp32_factors_are_not_rounded_to_the_layers_dtype():
    layer = Adapted.random(factors=torch.float32, bias=False)
    layer.weight.zero_()
    plan, operands = layer.call()
    plan = replace(plan, spec=replace(plan.spec, out_dtype=torch.float32))
    assert error(LinearLauncher(plan, operands)(operands), layer.expected()) < 2e-5


def test_strides_batches_and_narrow_ids(launched):
    layer = Adapted.random(adapters=3, tokens=6)
    layer.ids = layer.ids.to(torch.uint8)
    expected, (a, b, scale, _) = layer.expected(), layer.lora[0]

    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    lora = LowRank(a.mT.contiguous().mT, spread(b), scale)
    x, ids = spread(layer.x).view(2, 3, -1), layer.ids.view(2, 3)
    out = Adapted(x, layer.weight.T.contiguous().T, spread(layer.bias), [lora], ids).run()
    assert_close(out, expected.view(2, 3, -1))
    assert launched == KERNELS


def test_nothing_to_do():
    assert Adapted.random(tokens=0, adapters=2).run().shape == (0, 40)
    layer = Adapted.random()
    (a, b, *_), layer.lora = layer.lora[0], []
    assert_close(replace(layer, lora=LowRank(a[:0], b[:, :0])).run(), layer.expected())


def test_chunks_keep_the_workspace_within_its_limit(launched):
    layer = Adapted.random(tokens=50, outputs=8, adapters=3)
    assert_close(layer.run(max_workspace_bytes=1024), layer.expected())
    assert len(launched) > 2 and len(launched.values.tensors[-1]) <= 1024
    with pytest.raises(ValueError, match="max_workspace_bytes must be at least"):
        layer.run(max_workspace_bytes=100)


def test_one_graph_serves_every_batch_and_assignment(launched):
    layer, graphs = Adapted.random(adapters=3, ranks=([2, 8, 5], 4)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(Adapted.run, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (7, 18):
        fresh = Adapted.random(tokens, adapters=3)
        layer.x, layer.ids = fresh.x, fresh.ids
        assert_close(compiled(layer), layer.expected())
    assert len(graphs) == 1 and launched == 2 * KERNELS


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_come_from_the_definition(compiled):
    layer = Adapted.random(adapters=3, dtype=torch.float32)
    leaves = [each.requires_grad_() for each in (layer.x, *layer.lora[0][:2])]
    run = torch.compile(Adapted.run, backend="eager") if compiled else Adapted.run
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are needed"):
        actual = torch.autograd.grad(run(layer).square().sum(), leaves)
        expected = torch.autograd.grad(layer.expected().square().sum(), leaves)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_the_definition_gives_rows_without_an_adapter_the_bits_of_torch():
    layer = Adapted.random(adapters=2)
    plan, operands = layer.call()
    out, plain = linear_definition(plan.spec, operands)[0], (layer.ids < 0) | (layer.ids > 1)
    assert torch.equal(out[plain], functional.linear(layer.x, layer.weight, layer.bias)[plain])


def with_branch(**changes):
    def change(layer):
        branch = layer.lora[0]
        return dict(lora=branch._replace(**{name: new(branch) for name, new in changes.items()}))

    return change


MISTAKES = {
    r"weight must have shape \[outputs, 72\]": lambda layer: dict(weight=layer.weight.T),
    "weight must be torch.bfloat16": lambda layer: dict(weight=layer.weight.float()),
    "weight must not be empty": lambda layer: dict(weight=layer.weight[:0]),
    r"bias must have shape \[40\]": lambda layer: dict(bias=layer.bias[1:]),
    "adapter_ids must be torch.int64": lambda layer: dict(ids=layer.ids.float()),
    r"adapter_ids must have shape \[7\]": lambda layer: dict(ids=layer.ids[1:]),
    r"lora.a must have shape \[rank, 72\] without adapter_ids": lambda layer: dict(ids=None),
    "lora must be a LowRank or a list": lambda layer: dict(lora=tuple(layer.lora[0])),
    r"lora.b must have shape \[3, 40, 8\]": with_branch(b=lambda branch: branch.b.mT),
    "lora.scale must be finite": with_branch(scale=lambda _: float("nan")),
    "lora.scale must be a number": with_branch(scale=lambda _: "2"),
    r"lora.scale must have shape \[3\]": with_branch(scale=lambda _: torch.ones(2, device=DEVICE)),
    "lora.ranks must be torch.int32": with_branch(ranks=lambda _: torch.ones(3, device=DEVICE)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named(message):
    layer = Adapted.random(adapters=3)
    with pytest.raises((TypeError, ValueError), match=message):
        replace(layer, **MISTAKES[message](layer)).run()


def test_the_cuda_target_is_an_error():
    with pytest.raises(ValueError, match="no CUDA form"):
        Adapted.random().run(target="cuda")
