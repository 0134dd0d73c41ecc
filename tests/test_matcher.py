"""What the matcher accepts computes the same function, and what it cannot prove is left alone."""

import pytest
import torch
from torch.nn import functional

import moefuse
from tests.spellings import assert_agree, batched, grouped, only_finding
from tests.support import DEVICE, Experts, assert_close, fused, tiny_model

BF16 = torch.bfloat16


def inputs(tokens=5, top_k=2, dtype=BF16):
    layer = Experts.random(tokens, top_k=top_k, dtype=dtype, biases=True)
    return (*layer.arguments, layer.down_bias)


def spelled(form, **changes):
    return lambda x, ids, weights, gate_up, down, bias: form(
        x, ids, weights, gate_up, down, bias, **changes
    )


def argsorted(flat):
    order = flat.argsort(stable=True)
    return flat[order], order


def inverse_by_assignment(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


VARIANTS = {
    "plain": ({}, "halves"),
    "up first": ({"split": lambda both: both.chunk(2, -1)[::-1]}, "halves"),
    "strided": ({"split": lambda both: (both[:, 1::2], both[:, ::2])}, "interleaved"),
    "unbound": ({"split": lambda both: both.view(len(both), -1, 2).unbind(-1)}, "interleaved"),
    "selected": ({"split": lambda both: both.view(len(both), 2, -1).unbind(1)}, "halves"),
    "overlapping": ({"split": lambda both: (both[:, 3:51], both[:, 40:88])}, "separate"),
    "no gate": ({"activation": lambda gate, up: up.relu().square()}, "none"),
    "own formula": ({"activation": lambda g, u: torch.where(g > u, g.tanh(), u * 0.5)}, "halves"),
}


@pytest.mark.parametrize("form", [grouped, batched])
@pytest.mark.parametrize("name", VARIANTS)
def test_layouts_and_activations(form, name, launched):
    changes, pairing = VARIANTS[name]
    function, given = spelled(form, **changes), inputs()
    module = fused(function, *given)
    assert only_finding(module).plan.spec.pairing == pairing
    assert_agree(module(*given), function(*given))
    assert launched.layers == 1


@pytest.mark.parametrize(
    "form, changes",
    [
        (grouped, {"sort": argsorted}),
        (grouped, {"unsort": inverse_by_assignment}),
        (
            grouped,
            {"unsort": lambda rows, order: torch.empty_like(rows).index_copy(0, order, rows)},
        ),
        (grouped, {"total": lambda rows, t, k: rows.view(1, t, k, -1).sum(-2, keepdim=True)}),
        (grouped, {"total": lambda rows, t, k: rows.view(t, k, -1).sum(1).half()}),
        (batched, {"weigh": lambda rows, weights: rows}),
        (batched, {"weigh": lambda rows, weights: rows * weights[:, :1, None]}),
        (batched, {"repeat": lambda x, k: x[torch.arange(len(x) * k, device=x.device) // k]}),
        (batched, {"resolve": lambda flat: (flat + 1) % 6}),
    ],
)
def test_other_plumbing(form, changes, launched):
    function, given = spelled(form, **changes), inputs()
    assert_agree(fused(function, *given)(*given), function(*given))
    assert launched.layers == 1


@pytest.mark.parametrize("form", [grouped, batched])
@pytest.mark.parametrize("tokens, top_k", [(1, 1), (1, 3), (4, 1), (6, 6)])
def test_sizes_that_coincide(form, tokens, top_k, launched):
    function, given = spelled(form), inputs(tokens, top_k)
    assert_agree(fused(function, *given)(*given), function(*given))
    assert launched.layers == 1


def test_separate_gate_and_up_with_a_learned_scalar(launched):
    def function(x, ids, gate, up, down, slope):
        rows = x[:, None, None, :]
        mid = functional.silu(rows @ gate[ids].mT * slope) * (rows @ up[ids].mT)
        return (mid @ down[ids].mT).squeeze(2).sum(1)

    layer = Experts.random()
    given = (layer.x, layer.ids, layer.gate, layer.up, layer.down, torch.rand(1, device=DEVICE))
    module = fused(function, *given)
    assert only_finding(module).plan.spec.pairing == "separate"
    for _ in range(2):
        assert_close(module(*given), function(*given))
        given[-1].add_(1)
    assert launched.layers == 2


def masked(rows, flat):
    return rows.masked_fill(((flat < 0) | (flat >= 6))[:, None], 0)


@pytest.mark.parametrize(
    "changes, ids, rules",
    [
        ({}, [-1, -6], ("wrap", "drop")),
        ({"resolve": lambda flat: flat.clamp(0, 5)}, [-3, 99], ("clamp", "clamp")),
        ({"resolve": lambda flat: flat.clamp(max=5)}, [-3, 99], ("wrap", "clamp")),
        ({"resolve": lambda flat: flat.clamp(0, 5), "after": masked}, [-3, 6], ("drop", "drop")),
    ],
)
@pytest.mark.parametrize("schedule", ["slot", "thin"])
def test_a_graph_keeps_its_own_rule_for_ids_out_of_range(changes, ids, rules, schedule):
    function, given = spelled(batched, **changes), inputs(dtype=torch.float32)
    given[1][2] = torch.tensor(ids)
    module = fused(function, *given, schedule=schedule)
    spec = only_finding(module).plan.spec
    assert (spec.ids_below, spec.ids_above) == rules
    assert_close(module(*given), function(*given))


def positions(like):
    return torch.arange(len(like), device=like.device)


LOOK_ALIKES = {
    "descending sort": (
        grouped,
        "sort",
        lambda flat: flat.sort(descending=True),
        "return to their",
    ),
    "sorted by another key": (grouped, "sort", lambda f: (f, (-f).argsort()), "sorted by the ids"),
    "token by remainder": (grouped, "token", lambda order, k: order % 5, "own token's row"),
    "token by wrong divisor": (grouped, "token", lambda order, k: order // 3, "own token's row"),
    "tokens unsorted": (grouped, "token", lambda o, k: positions(o) // k, "own token's row"),
    "wrong bins": (grouped, "count", lambda c, e: torch.histc(c.float(), e, 0, 9), "offsets"),
    "bias unsorted": (grouped, "bias_row", lambda chosen, flat: flat, "expert's bias"),
    "weights unsorted": (grouped, "weight_row", positions, "slot's own weight"),
    "no unsort": (grouped, "unsort", lambda rows, order: rows, "return to their"),
    "sorted twice": (grouped, "unsort", lambda rows, order: rows[order], "return to their"),
    "slot-major sum": (grouped, "total", lambda r, t, k: r.view(k, t, -1).sum(0), "their own"),
    "sum of columns": (grouped, "total", lambda r, t, k: r.view(t, k, -1).sum(2), "each token's"),
    "mask on a valid id": (grouped, "after", lambda r, c: r * (c < 5)[:, None], "expert's bias"),
    "maximum for sum": (grouped, "total", lambda r, t, k: r.view(t, k, -1).amax(1), "no sum"),
    "one column": (batched, "after", lambda r, _: r[:, :1].expand(-1, 32), "broadcast"),
    "tokens tiled": (batched, "repeat", lambda x, k: x.repeat(k, 1), "own token's row"),
    "another down expert": (batched, "down_row", lambda chosen: 5 - chosen, "expert"),
    "half a clamp": (batched, "down_row", lambda chosen: chosen.clamp(min=0), "out of range"),
    "clamped output": (batched, "after", lambda rows, _: rows.clamp(max=1e4), "`minimum`"),
    "narrower output": (batched, "after", lambda rows, _: rows.half().to(BF16), "cast to a dtype"),
    "weights of token 0": (batched, "weigh", lambda r, w: r * w[:1, :, None], "slot's own weight"),
    "norm": (batched, "activation", lambda g, u: g / u.norm(dim=1, keepdim=True), "elementwise"),
    "shifted gate": (batched, "activation", lambda g, u: g.roll(1, 0) * u, "expert ids"),
    "float64": (batched, "activation", lambda g, u: (g.double() * u).to(BF16), "float64"),
    "blocks of gate": (
        batched,
        "split",
        lambda b: [h.flatten(1) for h in b.view(-1, 4, 2, 12).unbind(2)],
        "evenly",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay_untouched_with_a_reason(name, launched):
    form, step, change, reason = LOOK_ALIKES[name]
    function, given = spelled(form, **{step: change}), inputs()
    module = fused(function, *given)
    assert only_finding(module).plan is None
    assert reason in only_finding(module).reason
    assert_agree(module(*given), function(*given))
    assert not launched


def test_an_intermediate_that_is_also_returned_is_named():
    def function(*given):
        kept = []
        return batched(*given, after=lambda rows, _: kept.append(rows) or rows), kept

    (skipped,) = moefuse.explain(function, *inputs()).skipped
    assert "also used by" in skipped.reason
    assert "spellings.py:" in skipped.reason


def test_a_wrong_gate_in_a_transformers_model_skips_only_its_layer():
    model = tiny_model("mixtral")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Softmax(-1)
    report = moefuse.explain(model, torch.randint(64, (1, 5), device=DEVICE))
    assert [finding.source for finding in report.fused] == ["model.layers.0.mlp.experts"]
    assert [finding.source for finding in report.skipped] == ["model.layers.1.mlp.experts"]
