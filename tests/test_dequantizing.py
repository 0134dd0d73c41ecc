"""Layers that dequantise their experts, and then multiply."""

import functools
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from moefuse import torch_internals
from moefuse.ir.codes import Code
from moefuse.ir.formats import Format
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.runtime import operator
from tests import dequantizers, spellings
from tests.dequantizers import EXPERTS, LOOK_ALIKES, SPELLINGS, scales
from tests.support import DEVICE, Experts, assert_close, swiglu

pytestmark = pytest.mark.usefixtures("by_definition")


class Chosen:
    """A stack that is dequantised after its experts are chosen."""

    def __init__(self, weights, tensors, dtype):
        self.weights, self.tensors, self.dtype = weights, tensors, dtype

    def __getitem__(self, ids):
        return self.weights(*(each[ids] for each in self.tensors), self.dtype)


def whole(weights, tensors, dtype):
    return weights(*tensors, dtype)


def gathered(x, scores, gate_up, down):
    weights, ids = scores.topk(2)
    both = torch.einsum("ti,taoi->tao", x, gate_up[ids])
    rows = torch.einsum("tao,taio->tai", swiglu(*both.chunk(2, -1)), down[ids])
    return (rows * weights[..., None]).sum(1)


def no_bias(x):
    return x[0].repeat(EXPERTS, 1) * 0


def batched(x, scores, gate_up, down):
    weights, ids = scores.topk(2)
    return spellings.batched(x, ids, weights, gate_up, down, no_bias(x))


def grouped(x, scores, gate_up, down):
    weights, ids = scores.topk(2)
    return spellings.grouped(x, ids, weights, gate_up, down, no_bias(x))


def dense(x, scores, gate_up, down):
    return spellings.dense(x, scores, *gate_up.chunk(2, 1), down)


FORMS = {
    "grouped": (grouped, whole, torch.bfloat16),
    "gathered": (gathered, whole, torch.float16),
    "dense": (dense, whole, torch.float32),
    "chosen, then einsum": (gathered, Chosen, torch.float32),
    "chosen, then bmm": (batched, Chosen, torch.bfloat16),
}


def on_device(tensors):
    return torch_internals.tree_map(lambda tensor: tensor.to(DEVICE), tensors)


def inputs(tensors, dtype, hidden=160, width=192, tokens=3):
    scores = torch.rand(tokens, EXPERTS).argsort() / EXPERTS + 0.25
    x = torch.randn(tokens, hidden) * 0.5
    stored = tensors(2 * width, hidden), tensors(hidden, width)
    return on_device((x.to(dtype), scores.to(dtype), *stored))


def layer_of(form, weights, prepare=whole):
    def layer(x, scores, *stored):
        return form(x, scores, *(prepare(weights, each, x.dtype) for each in stored))

    return layer


def exact(weights, x, scores, gate_up, down):
    gate_up, down = (weights(*each, torch.float64) for each in (gate_up, down))
    best, ids = scores.topk(2)
    return Experts(x, ids, best, *gate_up.chunk(2, 1), down).expected()


def rewritten(layer, given):
    """As `fuse` does, without the cost of an export."""
    table = torch_internals.decompositions()
    functional = torch.func.functionalize(layer, remove="mutations")
    module = make_fx(functional, table, tracing_mode="fake")(*given)
    module.graph.eliminate_dead_code()
    (finding,) = fuse_layers(module.graph, Options())
    module.recompile()
    return module, finding


def formats(finding):
    assert finding.plan, finding.reason
    return finding.plan.spec.up_format, finding.plan.spec.down_format


@pytest.fixture
def operands(monkeypatch):
    """Those of the last layer that ran."""
    seen, evaluate = {}, operator._evaluate

    def recording(executor, tensors):
        seen.update(executor.named(tensors))
        return evaluate(executor, tensors)

    monkeypatch.setattr(operator, "_evaluate", recording)
    return seen


def lies_in(tensor, stored):
    return torch_internals.storage_identity(tensor) == torch_internals.storage_identity(stored)


# Each spelling meets two forms, and one of them chooses its experts first.
PAIRS = [(name, [*FORMS][n]) for i, name in enumerate(SPELLINGS) for n in (i % 3, 3 + i % 2)]


@pytest.mark.parametrize("name, form", PAIRS)
def test_the_codes_are_read_in_place(name, form, operands):
    (tensors, weights, format), (form, prepare, dtype) = SPELLINGS[name], FORMS[form]
    given = inputs(tensors, dtype)
    module, finding = rewritten(layer_of(form, weights, prepare), given)
    assert formats(finding) == (format, format), finding.notes
    assert_close(module(*given), exact(weights, *given))
    assert lies_in(operands["up"], given[2][0]) and lies_in(operands["down"], given[3][0])
    dense_size = EXPERTS * 160 * 192
    values = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    assert not [
        v
        for v in values
        if torch.is_tensor(v)
        and v.itemsize > 1
        and v.is_floating_point()
        and v.numel() >= dense_size
    ]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_fused_on_its_dequantised_weights(name):
    tensors, weights, reason = LOOK_ALIKES[name]
    given = inputs(tensors, torch.float32, hidden=64, width=32)
    module, finding = rewritten(layer_of(gathered, weights), given)
    assert formats(finding) == (None, None)
    assert re.search(
        f"^the up weights are dequantised on each call: .*({reason})", finding.notes[0]
    )
    assert_close(module(*given), exact(weights, *given))


def test_a_look_alike_of_chosen_experts_is_skipped():
    """Its graph holds no stack of weights to fall back on."""
    tensors, weights, _ = LOOK_ALIKES["high nibble first"]
    given = inputs(tensors, torch.float32, hidden=64, width=32)
    assert "another order" in rewritten(layer_of(gathered, weights, Chosen), given)[1].reason


def test_scales_that_other_ids_choose_are_refused():
    def layer(x, scores, *stored):
        def weights(codes, dtype, scale):
            return codes.to(dtype) * scale[scores.topk(2, largest=False)[1]]

        stacks = (Chosen(functools.partial(weights, scale=s), [q], x.dtype) for q, s in stored)
        return gathered(x, scores, *stacks)

    given = inputs(dequantizers.per_channel, torch.float32, hidden=64, width=32)
    assert "gives each slot a tensor of its own" in rewritten(layer, given)[1].reason


def test_scales_after_the_products_and_ahead_of_a_bias():
    def layer(x, scores, gate_up, down, bias):
        def project(rows, codes, scale):
            return (codes.to(x.dtype)[ids] @ rows[..., None])[..., 0] * scale[ids, :, 0].to(x.dtype)

        weights, ids = scores.topk(2)
        mid = swiglu(*project(x[:, None], *gate_up).chunk(2, -1))
        return ((project(mid, *down) + bias[ids]) * weights[..., None]).sum(1)

    given = inputs(dequantizers.per_channel, torch.bfloat16, hidden=64, width=32)
    given += (torch.randn(EXPERTS, 64, device=DEVICE).bfloat16() / 8,)
    module, finding = rewritten(layer, given)
    assert formats(finding) == (Format(Code.INT8),) * 2
    assert_close(module(*given), layer(given[0].double(), *given[1:]))


def test_gate_and_up_have_a_global_scale_each():
    def weights(codes, scale, overall, dtype):
        parts = dequantizers.in_groups(codes, scale).unflatten(1, (overall.shape[1], -1))
        return (parts * overall[..., None, None]).flatten(1, 2).to(dtype)

    def tensors(rows, depth):
        overall = scales(0.1, 1) * torch.tensor([1, 10] if depth == 64 else [10])
        return *dequantizers.grouped(dequantizers.int8, size=3e-3)(rows, depth), overall

    given = inputs(tensors, torch.float32, hidden=64, width=32)
    module, finding = rewritten(layer_of(dense, weights), given)
    assert [format.global_scales for format in formats(finding)] == [2, 1]
    assert_close(module(*given), exact(weights, *given))


@pytest.mark.parametrize("gate", ["int4 stacked", "int8 per channel"])
def test_a_separate_gate_needs_the_format_of_up(gate):
    chosen = [SPELLINGS[name] for name in (gate, "int4 stacked", "nvfp4")]

    def layer(x, scores, *stored):
        stacks = (each.weights(*own, x.dtype) for each, own in zip(chosen, stored, strict=True))
        return spellings.gathered(x, scores, *stacks)

    stored = [each.tensors(32, 32) for each in chosen]
    given = (*inputs(lambda *_: (), torch.float32, hidden=32)[:2], *on_device(stored))
    module, finding = rewritten(layer, given)
    agree = gate == "int4 stacked"
    assert formats(finding) == (chosen[1].outcome if agree else None, chosen[2].outcome)
    assert agree or "two formats" in finding.notes[0]
    assert_close(module(*given), layer(given[0].double(), given[1].double(), *given[2:]))


def test_a_dynamic_graph_of_inductor_sees_updates_in_place(operands):
    up, down = SPELLINGS["int4 in words"], SPELLINGS["nvfp4 by sign and size"]

    def layer(x, ids, best, bias, gate_up, stored):
        stacks = Chosen(up.weights, gate_up, x.dtype), Chosen(down.weights, stored, x.dtype)
        return spellings.batched(x, ids, best, *stacks, bias)

    def fresh():
        return on_device((torch.randn(EXPERTS, 96), up.tensors(224, 96), down.tensors(96, 112)))

    compiled, stored = (
        torch.compile(layer, backend="moefuse", fullgraph=True, dynamic=True),
        fresh(),
    )
    for stance, tokens in (("default", 9), ("fail_on_recompile", 4)):
        torch_internals.tree_map(torch.Tensor.copy_, stored, fresh())
        ids = torch.randint(-EXPERTS, EXPERTS, (tokens, 2))
        x, *routing = on_device((torch.randn(tokens, 96), ids, torch.rand(tokens, 2)))
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x, *routing, *stored), layer(x.double(), *routing, *stored))
        assert all(map(lies_in, (operands["up"], operands["up_scale"]), stored[1]))
        assert all(map(lies_in, (operands["down"], operands["down_scale"]), stored[2]))
