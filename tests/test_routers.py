"""A fused router chooses the experts that its source chooses."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import moefuse
from moefuse.ir.router import Router
from moefuse.runtime import loader, operator
from tests import families, routers
from tests.routers import ROUTERS, routed, router_inputs
from tests.support import DEVICE, assert_close, error, fused, tiny_model

BF16 = torch.bfloat16


def fused_router(function, given):
    module = fused(function, *given)
    (finding,) = module.meta["moefuse"].fused
    assert finding.router, finding.notes
    assert "aten.topk" not in module.code
    return module


def assert_same_routing(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert torch.equal(actual[1], expected[1])
    for index in (0, 2, 3):
        assert_close(actual[index], expected[index], expected[0].dtype)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("name", ROUTERS)
def test_ids_weights_and_logits_are_those_of_the_source(name, dtype, launched, monkeypatch):
    function, given = routed(ROUTERS[name]), router_inputs(dtype=dtype)
    module = fused_router(function, given)
    actual = module(*given)
    assert launched[:2] == ["moe_logits", "moe_route"]
    # The CPU's definition of the router, on more tokens' worth of ties.
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    assert_same_routing(actual, function(*given))
    given = [each.cpu() for each in router_inputs(60, dtype=dtype)]
    assert_same_routing(fused_router(function, given)(*given), function(*given))


def ids_alone(module, given):
    """Without the time that interpreting the experts would take."""
    launch = loader.LoadedKernel.launch

    def routing_only(kernel, *arguments):
        if kernel.name in ("moe_logits", "moe_route") or DEVICE == "cuda":
            launch(kernel, *arguments)

    with mock.patch.object(loader.LoadedKernel, "launch", routing_only):
        return module(*given)[1]


@pytest.mark.parametrize(
    "tokens, experts, hidden", [(1, 8, 8200), (70, 24, 520), (130, 72, 264), (2050, 8, 72)]
)
def test_every_form_of_the_projection(tokens, experts, hidden):
    given = router_inputs(tokens, experts, BF16, hidden)
    module = fused_router(routed(routers.softmax_last), given)
    logits = (given[0].double() @ given[1].double().T).to(BF16)
    assert torch.equal(ids_alone(module, given), routers.softmax_last(logits, None)[0])


@pytest.mark.parametrize(
    "project",
    [
        lambda x, matrix: functional.linear(x.float(), matrix.float()),
        lambda x, matrix: functional.linear(x, matrix, matrix[:, 0]),
        lambda x, matrix: x @ matrix.T.contiguous(),
        lambda x, matrix: functional.linear(x.float(), matrix.float() / 2),
        lambda x, matrix: functional.linear(x[None], matrix)[0],
        lambda x, matrix: functional.linear(functional.linear(x, matrix).sign(), matrix[:, :20]),
        lambda x, matrix: x[:, 4:24],
    ],
)
@pytest.mark.parametrize("tokens", [1, 60])
def test_ways_to_make_the_logits(project, tokens, launched):
    function, given = routed(routers.renormalised, project), router_inputs(tokens, dtype=BF16)
    module = fused_router(function, given)
    assert torch.equal(ids_alone(module, given), routers.renormalised(project(*given[:2]), 0)[0])
    assert "moe_route" in launched


def test_one_graph_serves_every_token_count(launched):
    function, given = routed(routers.grouped), router_inputs()
    module = moefuse.fuse(
        make_fx(
            lambda x: function(x, *given[1:]), tracing_mode="symbolic", _allow_non_fake_inputs=True
        )(given[0])
    )
    for tokens in (2, 4, 20):
        given[0] = router_inputs(tokens)[0]
        assert_same_routing(module(given[0]), function(*given))
    assert launched.count("moe_route") == 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("router", [routers.renormalised, routers.grouped])
def test_a_row_of_nan_or_infinity_gets_valid_ids_and_harms_no_other(router, poison):
    function, given = routed(functools.partial(router, k=8)), router_inputs(8, 128, BF16)
    module = fused_router(function, given)
    healthy = module(*given)
    given[0][-1] = poison
    results = module(*given)
    ids = results[1][-1].tolist()
    assert len(set(ids)) == 8
    assert all(0 <= each < 128 for each in ids)
    for after, before in zip(results, healthy, strict=True):
        assert torch.equal(after[:7], before[:7])


@pytest.mark.parametrize("tokens", [1, 8, 130, pytest.param(5000, marks=pytest.mark.gpu)])
def test_ties_take_the_lowest_ids(tokens):
    given = router_inputs(tokens, 384, BF16)
    given[1].zero_()
    module = fused_router(routed(functools.partial(routers.renormalised, k=6)), given)
    assert ids_alone(module, given).tolist() == [[0, 1, 2, 3, 4, 5]] * tokens


def test_a_group_mask_of_zero_differs_from_one_of_minus_infinity():
    given, chosen = router_inputs(6, 64), []
    given[2] -= 5  # so that a masked score of 0 beats every other
    for fill in (0.0, -math.inf):
        function = routed(functools.partial(routers.grouped, groups=8, kept=4, fill=fill))
        actual = fused_router(function, given)(*given)
        assert_same_routing(actual, function(*given))
        chosen.append(actual[1])
    assert not (chosen[0][:, :, None] // 8 == chosen[1][:, None, :] // 8).any()


def test_an_fp32_selection_bias_is_not_rounded_to_the_models_dtype():
    router, given = functools.partial(routers.biased_sigmoid, k=8), router_inputs(8, 256, BF16)
    given[2].uniform_(6.82, 7.06)
    logits = functional.linear(*given[:2])
    expected = router(logits, given[2])[0]
    assert not torch.equal(expected, router(logits, given[2].to(BF16))[0])
    assert torch.equal(ids_alone(fused_router(routed(router), given), given), expected)


def test_the_sources_rounding_decides():
    given = router_inputs(40, dtype=BF16)
    logits = functional.linear(*given[:2])
    expected = routers.narrow_sigmoid(logits, None)[0]
    assert not torch.equal(expected, routers.narrow_sigmoid(logits.float(), None)[0])
    module = fused_router(routed(routers.narrow_sigmoid), given)
    assert torch.equal(ids_alone(module, given), expected)


def test_logits_that_are_used_ahead_of_the_last_operand(launched):
    def function(x, matrix, bias, gate_up, down):
        logits = functional.linear(x, matrix)
        balance = logits.softmax(-1).mean(0)
        ids, weights = routers.biased_sigmoid(logits, bias.cumsum(0))
        return moefuse.ops.moe(x, ids, weights, gate_up, down), ids, weights, balance

    given = router_inputs()
    assert_same_routing(fused_router(function, given)(*given), function(*given))
    assert launched.count("moe_route") == 1


def test_masks_going_in_and_coming_out(launched):
    def function(x, matrix, banned, gate_up, down):
        weights, ids = routers.topk((x @ matrix.T).masked_fill(banned, -math.inf).softmax(-1), 3)
        weak = weights < 0.13
        weights = weights.masked_fill(weak, 0)
        return moefuse.ops.moe(x, ids, weights, gate_up, down), ids, weights, weak.T.float()

    given = router_inputs()
    given[2] = torch.rand(5, 20, device=DEVICE) < 0.5
    assert_same_routing(fused_router(function, given)(*given), function(*given))
    assert launched.count("moe_route") == 1


def operators_of(module):
    return [node.target for node in module.graph.nodes if "moefuse" in str(node.target)]


def test_router_and_experts_are_one_operator_that_keeps_ids_and_weights_to_itself(launched):
    def function(*given):
        return routed(routers.renormalised)(*given)[0]

    given = router_inputs()
    module = fused_router(function, given)
    assert operators_of(module) == [operator.ROUTED_MOE]
    plan = module.meta["moefuse"].fused[0].plan
    assert list(plan.operand_shapes(5)) == ["x", "up", "down", "router_weight"]
    assert list(plan.results(5)) == ["out"]
    assert_close(module(*given), function(*given))
    assert launched[:2] == ["moe_logits", "moe_route"]
    exported = torch.export.export(module, tuple(given))
    assert moefuse.fuse(exported).meta["moefuse"].plans == [plan]
    assert_close(exported.module()(*given), function(*given))


def scaled_by_its_weights(x, ids, weights, *stacks):
    return moefuse.ops.moe(x * weights.cumsum(0)[:, :1], ids, weights, *stacks)


def twice(x, ids, weights, *stacks):
    return moefuse.ops.moe(moefuse.ops.moe(x, ids, weights, *stacks), ids, weights, *stacks)


def on_other_rows(x, ids, weights, *stacks):
    return moefuse.ops.moe(x.flip(0), ids, x[:, :3].flip(0), *stacks) + x


@pytest.mark.parametrize(
    "experts, operators",
    [
        (scaled_by_its_weights, [operator.ROUTE, operator.MOE]),
        (twice, [operator.ROUTED_MOE, operator.MOE]),
        (on_other_rows, [operator.ROUTED_MOE]),
    ],
)
def test_a_router_joins_its_layer_unless_another_operand_waits_for_it(experts, operators):
    def function(x, matrix, bias, *stacks):
        return experts(x, *routers.biased_sigmoid(functional.linear(x, matrix), bias), *stacks)

    given = router_inputs(3)
    module = fused(function, *given)
    assert operators_of(module) == operators
    assert_close(module(*given), function(*given))


def with_a_capacity(logits, bias):
    ids, weights = routers.softmax_first(logits, bias)
    return ids, weights * (weights.cumsum(0) < 0.5)


@pytest.mark.parametrize(
    "router, blamed",
    [
        (with_a_capacity, "cumsum"),
        (lambda logits, bias: routers.softmax_first(logits.softmax(0), bias), "amax"),
        (lambda logits, bias: logits.double().topk(3)[::-1], "convert_element_type"),
        (lambda logits, bias: logits.topk(3, largest=False)[::-1], "topk"),
        (lambda logits, bias: (logits.argsort(-1)[:, :3], logits[:, :3]), "sort"),
    ],
)
def test_a_router_that_cannot_be_lifted_stays_while_its_experts_fuse(router, blamed, launched):
    function, given = routed(router), router_inputs()
    given[0] += torch.rand_like(given[0])  # no ties
    module = fused(function, *given)
    (finding,) = module.meta["moefuse"].fused
    assert finding.router is None
    assert blamed in finding.notes[0]
    assert "the router stays" in str(module.meta["moefuse"])
    assert_close(module(*given)[0], function(*given)[0])
    assert "moe_route" not in launched
    assert launched.layers == 2


def test_no_tokens():
    given = router_inputs()
    (finding,) = moefuse.explain(routed(routers.renormalised), *given).fused
    router, nothing = finding.router.to_json(), torch.empty(0, 32, device=DEVICE)
    outputs = operator.ROUTED_MOE([nothing, *given[3:], given[1]], finding.plan.to_json())
    assert sorted(each.shape for each in outputs) == [(0, 3), (0, 3), (0, 20), (0, 32)]
    outputs = operator.ROUTE([nothing, given[1]], router)
    assert sorted(each.shape for each in outputs) == [(0, 3), (0, 3), (0, 20)]
    with pytest.raises(ValueError, match=r"weight must have shape \(20, 32\)"):
        operator.ROUTE([given[0], given[1][:7]], router)


def test_a_router_survives_json_and_its_text_never_becomes_code():
    router = moefuse.explain(routed(routers.grouped), *router_inputs()).fused[0].router
    assert Router.from_json(router.to_json()) == router
    for old, new in [('"largest"', '"eval"'), ('"sizes": [5, 2]', '"sizes": ["print(1)", 2]')]:
        with pytest.raises(ValueError, match=r"malformed|expected a value"):
            Router.from_json(router.to_json().replace(old, new))


@pytest.mark.parametrize("renormalises", [False, True])
def test_a_models_arithmetic_outranks_its_config_and_its_logits_come_back(renormalises, launched):
    model = tiny_model("qwen3_moe", layers=1)
    model.model.layers[0].mlp.gate.norm_topk_prob = renormalises
    model.config.norm_topk_prob = not renormalises
    call = {"input_ids": torch.randint(64, (1, 5), device=DEVICE), "output_router_logits": True}
    expected = model.model(**call)
    backend = "moefuse" if DEVICE == "cuda" else moefuse.fuse  # Inductor is slow on a CPU
    actual = torch.compile(model.model, backend=backend)(**call)
    assert_close(actual.last_hidden_state, expected.last_hidden_state)
    assert_close(actual.router_logits[0], expected.router_logits[0])
    assert launched.count("moe_route") == 1


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
def test_overwritten_and_replaced_weights_take_effect(family, mode, launched):
    launched.keeps_values = False
    block, (x,) = families.build(family, tokens=(1, 2))
    compiled = torch.compile(block, backend="moefuse", mode=mode)
    seen = [block(x)]

    def check():
        seen.append(block(x))
        assert error(seen[-1], seen[-2]) > 1e-3
        for _ in range(3 if mode else 1):  # past the warm-up and the capture
            assert_close(compiled(x), seen[-1])

    x.neg_()
    check()
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.normal_(0, 0.3)
        check()
    for name, parameter in list(block.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        fresh = torch.nn.Parameter(0.3 * torch.randn_like(parameter))
        setattr(block.get_submodule(owner), attribute, fresh)
    check()
    assert launched[:4] == ["moe_logits", "moe_route", "moe_slot_up", "moe_slot_down"]
