"""Each way of writing a layer of experts is fused, and its look-alikes are not."""

import pytest
import torch
from torch import einsum
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import moefuse
from moefuse import torch_internals
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.runtime import operator
from tests import families
from tests.spellings import (
    assert_agree,
    dense,
    gathered,
    input_scaled,
    keep,
    routed_inputs,
    scale,
    scattered,
    switched,
    widened,
)
from tests.support import DEVICE, SCHEDULES, Experts, assert_close, swiglu

BF16, FP32 = torch.bfloat16, torch.float32


def fuse(function, given, **options):
    """The fused graph and its findings. One trace takes a third of the time of `moefuse.fuse`."""
    module = make_fx(function, torch_internals.decompositions(), "fake")(*given)
    module.graph.eliminate_dead_code()
    findings = fuse_layers(module.graph, Options(**options))
    module.recompile()
    return module, findings


def spelled(form, **changes):
    return lambda x, scores, gate, up, down: form(x, scores, gate, up, down, **changes)


def operators_in(module):
    return {torch_internals.operator_name(node) for node in module.graph.nodes}


def check_fused(function, given, launched, **options):
    module, (finding,) = fuse(function, given, **options)
    assert finding.plan, finding.reason
    assert not operators_in(module) & {"aten::bmm", "aten::baddbmm", "aten::_grouped_mm"}
    assert_agree(module(*given), function(*given), 1e-5 if given[0].dtype is FP32 else 0.02)
    assert launched.layers == 1
    return finding.plan.spec


def positions(like):
    return torch.arange(len(like), device=like.device)


def one_hot(ids, experts=6):
    return ids[..., None] == torch.arange(experts, device=ids.device)


def vectors(chosen, rows):
    return (chosen @ rows[..., None])[..., 0]


def outputs(mid, down):
    return einsum("tei,ehi->teh", mid, down)


def marks(scores, ids):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, ids, True)


def renormalised(kept):
    return kept / kept.sum(-1, keepdim=True)


def by_argmax(scores):
    ids = scores.argmax(-1)
    return scores[positions(scores), ids], ids


def counted(add):
    return lambda flat, experts: add(flat.new_zeros(experts), flat, torch.ones_like(flat))


SPELLINGS = {
    "gathered": (gathered, {}),
    "gathered, matrix times vector": (
        gathered,
        {
            "project": lambda x, chosen: vectors(chosen, x[:, None]),
            "finish": lambda mid, chosen, w: (w[:, None] @ vectors(chosen, mid))[:, 0],
        },
    ),
    "gathered, experts side by side": (
        gathered,
        {"project": lambda x, w: (x[:, None] @ w.flatten(1, 2).mT).view(w.shape[:3])},
    ),
    "gathered, summed by the down projection": (
        gathered,
        {"finish": lambda mid, chosen, w: einsum("tao,taio->ti", mid * w[..., None], chosen)},
    ),
    "gathered, summed with columns first": (
        gathered,
        {"finish": lambda mid, chosen, w: einsum("tza,tzha->th", mid * w[..., None], chosen)},
    ),
    "gathered, averaged": (gathered, {"finish": lambda mid, w2, _: vectors(w2, mid).mean(1)}),
    "gathered, many factors": (
        gathered,
        {"finish": lambda m, w2, w: (vectors(w2, m) * w[..., None] * 2.5 / w[:, :1, None]).sum(1)},
    ),
    "scattered": (scattered, {}),
    "scattered, weighed before": (scattered, {"before": scale, "after": keep}),
    "scattered, weighed between": (scattered, {"between": scale, "after": keep}),
    "scattered, weighed twice": (scattered, {"between": scale}),
    "scattered, one-hot count": (scattered, {"count": lambda flat, e: one_hot(flat, e).sum(0)}),
    "scattered, scatter_add count": (
        scattered,
        {"count": counted(lambda zeros, flat, ones: zeros.scatter_add(0, flat, ones))},
    ),
    "scattered, by index": (
        scattered,
        {
            "count": counted(lambda zeros, flat, ones: zeros.index_add(0, flat, ones)),
            "take": lambda x, token: x.index_select(0, token),
            "add": lambda base, token, rows: base.index_add(0, token, rows),
        },
    ),
    "scattered, index_put": (
        scattered,
        {
            "take": lambda x, token: functional.embedding(token, x),
            "add": lambda base, token, rows: base.index_put((token,), rows, accumulate=True),
        },
    ),
    "scattered, in fp32": (
        scattered,
        {"add": lambda base, t, rows: base.float().index_add(0, t, rows.float()).to(base.dtype)},
    ),
    "scattered, onto a tensor": (scattered, {"base": torch.tanh}),
    "dense": (dense, {}),
    "dense, matmul": (
        dense,
        {
            "project": lambda x, stack: x @ stack.mT,
            "finish": lambda mid, down, kept: (mid @ down.mT * kept.T[..., None]).sum(0),
        },
    ),
    "dense, one wide projection": (
        dense,
        {
            "project": lambda x, w: (x @ w.flatten(0, 1).T).view(len(x), *w.shape[:2]),
            "finish": lambda mid, down, kept: einsum("tei,ehi->th", mid * kept[..., None], down),
        },
    ),
    "dense, masked scores": (dense, {"mask": lambda s, _, ids: renormalised(s * marks(s, ids))}),
    "dense, one-hot mask": (dense, {"mask": lambda s, _, ids: s * one_hot(ids).sum(1)}),
    "dense, one-hot any": (dense, {"mask": lambda s, _, ids: s.where(one_hot(ids).any(1), 0)}),
    "dense, one-hot weights": (
        dense,
        {"mask": lambda _, w, ids: einsum("tk,tke->te", w, one_hot(ids).to(w.dtype))},
    ),
    "dense, by argsort": (dense, {"mask": lambda s, *_: s * marks(s, (-s).argsort()[:, :3])}),
    "dense, the runner-up": (dense, {"mask": lambda s, _, ids: s * one_hot(ids[:, 1])}),
    "dense, with biases": (
        dense,
        {
            "project": lambda x, w: w[:, None, :, 0].baddbmm(x.expand(6, -1, -1), w.mT),
            "finish": lambda mid, w2, kept: einsum(
                "eth,te->th", w2[:, None, :, 0].baddbmm(mid, w2.mT), kept
            ),
        },
    ),
    "dense, assigned weights": (
        dense,
        {"mask": lambda s, w, ids: torch.zeros_like(s).index_put((positions(s)[:, None], ids), w)},
    ),
    "dense, masked softmax": (
        dense,
        {"mask": lambda s, w, ids: torch.full_like(s, -torch.inf).scatter(1, ids, w).softmax(1)},
    ),
    "dense, masked outputs": (
        dense,
        {
            "mask": lambda s, _, ids: marks(s, ids),
            "finish": lambda mid, down, kept: outputs(mid, down).where(kept[..., None], 0).sum(1),
        },
    ),
    "input-scaled": (input_scaled, {}),
    "input-scaled, GELU": (input_scaled, {"activation": lambda g, u: functional.gelu(g) * (u + 1)}),
    "switched": (switched, {}),
    "switched, gathered": (switched, {"unsort": None, "choose": by_argmax}),
    "switched, scatter": (
        switched,
        {"unsort": lambda rows, o: torch.empty_like(rows).scatter(0, widened(o, rows), rows)},
    ),
    "switched, topk and a residual": (
        switched,
        {
            "choose": lambda scores: [each[:, 0] for each in scores.topk(1)],
            "finish": lambda rows, w, x: functional.rms_norm(x + rows * w[:, None], [32]),
        },
    ),
}
FORMS = [gathered, scattered, dense, input_scaled]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, launched):
    form, changes = SPELLINGS[name]
    check_fused(spelled(form, **changes), routed_inputs(3), launched)


@pytest.mark.parametrize("form", [gathered, dense, input_scaled])
def test_fp32(form, launched):
    check_fused(spelled(form), routed_inputs(3, FP32), launched)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens, top_k, experts", [(1, 1, 6), (1, 3, 6), (3, 1, 6), (2, 2, 2)])
def test_sizes_that_coincide(form, tokens, top_k, experts, launched):
    given = routed_inputs(tokens, experts=experts, width=32)
    assert check_fused(spelled(form, top_k=top_k), given, launched).top_k == top_k


def test_a_single_slot_needs_no_sort(launched):
    function, given = spelled(switched), routed_inputs(1)
    check_fused(function, given, launched)
    assert "aten::sort" not in operators_in(fuse(function, given)[0])


@pytest.mark.parametrize("form", [*FORMS, switched])
def test_one_graph_serves_every_token_count(form, launched, monkeypatch):
    # Where opt_einsum is installed, its choice of a path guards on the token count.
    monkeypatch.setattr(torch.backends.opt_einsum, "enabled", False)
    findings = []

    def compiler(module, _):
        findings.extend(fuse_layers(module.graph, Options()))
        module.recompile()
        return torch_internals.make_boxed_func(module)

    def function(x, scores, *stacks):
        return form(x.flatten(0, 1), scores.flatten(0, 1), *stacks).view(x.shape)

    table = torch_internals.decompositions()
    backend = torch_internals.aot_autograd(fw_compiler=compiler, decompositions=table)
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for batch, length in ((3, 5), (2, 2)):
        x, scores, *stacks = routed_inputs(batch * length)
        given = (x.view(batch, length, -1), scores.view(batch, length, -1), *stacks)
        assert_agree(compiled(*given), function(*given))
    assert [finding.reason for finding in findings] == [None]
    assert launched.layers == 2


@pytest.mark.parametrize("dtype, tokens", [(BF16, (1, 1)), (FP32, (2, 3))])
def test_llama4(dtype, tokens, launched):
    block, given = families.build("llama4", dtype, tokens=tokens)[:2]
    module = moefuse.fuse(torch.export.export(block, tuple(given)))
    (finding,) = module.meta["moefuse"].fused
    assert finding.plan.spec.weighing == "input"
    assert not operators_in(module) & {"aten::bmm", "aten::scatter", "aten::repeat"}
    for actual, expected in zip(module(*given), block(*given), strict=True):
        assert_agree(actual, expected, 1e-5 if dtype is FP32 else 0.02)
    assert launched.layers == 1


LOOK_ALIKES = {
    "weights of other experts": (
        gathered,
        {"project": lambda x, chosen: vectors(chosen.flip(1), x[:, None])},
        "feeds no second",
    ),
    "a weight for each column": (
        gathered,
        {"finish": lambda mid, w2, _: (vectors(w2, mid) * w2[..., 0]).sum(1)},
        "slot's own weight",
    ),
    "added to the next token": (
        scattered,
        {"add": lambda base, token, rows: base.index_add(0, (token + 1) % 5, rows)},
        "own token's row",
    ),
    "added unsorted": (
        scattered,
        {"add": lambda base, _, rows: base.index_add(0, positions(rows) // 2, rows)},
        "their own slots",
    ),
    "added twice over": (
        scattered,
        {"add": lambda base, token, rows: base.index_add(0, token, rows, alpha=2)},
        "no sum",
    ),
    "largest for sum": (
        scattered,
        {"add": lambda base, t, rows: base.scatter_reduce(0, widened(t, rows), rows, "amax")},
        "no sum",
    ),
    "counted from one": (
        scattered,
        {"count": counted(lambda zeros, flat, ones: (zeros + 1).scatter_add(0, flat, ones))},
        "offsets",
    ),
    "weighed before and after": (scattered, {"before": scale}, "one place"),
    "ids that may repeat": (
        dense,
        {"mask": lambda s, w, ids: torch.zeros_like(s).scatter(1, ids // 2, w)},
        "different ones",
    ),
    "a threshold, which ties pass": (
        dense,
        {"mask": lambda s, w, _: s * (s >= w[:, -1:])},
        "different ones",
    ),
    "scattered into scores": (dense, {"mask": lambda s, w, ids: s.scatter(1, ids, w)}, "than zero"),
    "the unchosen kept": (dense, {"mask": lambda s, _, ids: s * ~marks(s, ids)}, "than zero"),
    "another token's mask": (
        dense,
        {"mask": lambda s, _, i: marks(s, i).roll(1, 0) * s},
        "than zero",
    ),
    "a finite logit": (input_scaled, {"unchosen": -9.0}, "more than zero"),
    "an activation off zero": (input_scaled, {"activation": lambda g, u: g.cos() + u}, "than zero"),
    "a bias": (input_scaled, {"after": lambda rows, down: rows + down[:, None, :, 0]}, "than zero"),
    "left sorted": (switched, {"unsort": keep}, "return to their"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_refused_with_a_reason(name):
    form, changes, reason = LOOK_ALIKES[name]
    _, findings = fuse(spelled(form, **changes), routed_inputs())
    assert not any(finding.plan for finding in findings)
    assert reason in findings[0].reason


def attention(x, scores, gate, up, down):
    affinity = gate @ up.mT
    kept, ids = affinity.topk(6)
    weights = torch.full_like(affinity, -torch.inf).scatter(2, ids, kept).softmax(-1)
    return (weights @ up).transpose(0, 1).flatten(1) @ down.flatten(0, 1)


@pytest.mark.parametrize(
    "function",
    [
        attention,
        lambda x, scores, gate, up, down: (swiglu(x @ gate.mT, x @ up.mT) @ down.mT).sum(0),
        spelled(dense, mask=lambda scores, *_: scores.softmax(-1)),
    ],
    ids=["top-k attention", "an ensemble of MLPs", "a soft mixture"],
)
def test_other_batched_products_give_no_finding(function):
    assert fuse(function, routed_inputs())[1] == []


def test_a_scatter_onto_a_tensor_reads_that_tensor_on_each_call(launched):
    def function(base, *given):
        return scattered(*given, base=lambda _: base)

    given = (torch.zeros(3, 32, dtype=BF16, device=DEVICE), *routed_inputs(3))
    module, _ = fuse(function, given)
    given[0].normal_()
    assert_agree(module(*given), function(*given))
    assert launched.layers == 1


def test_a_closed_last_bin_gives_its_id_to_the_last_expert(launched):
    def function(ids, *given):
        return scattered(*given, choose=lambda scores, top_k: (scores[:, :top_k], ids))

    given = (torch.tensor([[6, 0], [5, 6], [2, 2]], device=DEVICE), *routed_inputs(3))
    module, (finding,) = fuse(function, given)
    assert finding.plan.spec.ids_above == "clamp"
    assert_agree(module(*given), function(*given))
    assert launched.layers == 1


def test_bincount_leaves_no_read_on_the_host(launched):
    class Layer(torch.nn.Module):
        def forward(self, *given):
            return scattered(*given, count=lambda flat, experts: flat.bincount(minlength=experts))

    given = routed_inputs(3)
    module = moefuse.fuse(torch.export.export(Layer(), given))
    assert "aten::bincount" not in operators_in(module)
    assert_agree(module(*given), Layer()(*given))
    assert launched.layers == 1


@pytest.mark.parametrize("schedule", [*SCHEDULES, "definition"])
@pytest.mark.parametrize("place", ["input", "activation", "output"])
def test_weights_apply_at_their_own_place_among_the_biases(place, schedule, launched, monkeypatch):
    def function(x, ids, weights, gate, up, down, gate_bias, up_bias, down_bias):
        def weighed(rows, here):
            return rows * weights[..., None] if here == place else rows

        rows = weighed(x[:, None], "input")
        mid = swiglu(
            vectors(gate[ids], rows) + gate_bias[ids], vectors(up[ids], rows) + up_bias[ids]
        )
        rows = vectors(down[ids], weighed(mid, "activation")) + down_bias[ids]
        return weighed(rows, "output").sum(1)

    given = [*vars(Experts.random(3, experts=3, biases=True)).values()]
    if schedule == "definition":
        monkeypatch.setattr(operator, "interpreting", lambda: False)
        given = [tensor.cpu() for tensor in given]
    module, (finding,) = fuse(function, given, schedule=schedule if schedule in SCHEDULES else None)
    assert finding.plan.spec.weighing == place
    assert_close(module(*given), function(*(t.double() if t.dtype is FP32 else t for t in given)))
    assert (f"moe_{schedule}_down" in launched) == (schedule in SCHEDULES)
