import functools
import math

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.codegen.printer import TEMPLATES
from moefuse.ir.formula import OPERATORS
from tests.support import DEVICE, SCHEDULES, Experts, assert_close


def gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


NAMED = {
    "identity": lambda x: x,
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


def in_place(gate, up):
    gate.clamp_(max=0.5)
    up *= 3
    return functional.silu(gate, inplace=True) * up


FORMULAS = {
    "exponentials": lambda g, u: g.exp2() - u.expm1() + (g * g + 1).log() * u.abs().log1p(),
    "roots": lambda g, u: (g.abs() + 1).rsqrt() + u.abs().sqrt() - (2 + u * u).reciprocal(),
    "powers": lambda g, u: g**5 / 100 + (u.abs() + 0.5) ** -1.5 + 2**g + u.abs() ** 0.5,
    "waves": lambda g, u: g.sin() * torch.cos(u) - (-g).tanh(),
    "steps": lambda g, u: g.floor() + u.ceil() * g.sign(),
    "masks": lambda g, u: torch.where((g > 0) & ~(u <= 0.1) | (g < -1), g, 1 - u) * (u >= -1),
    "equality": lambda g, u: (g.relu() == 0).float() + (u.relu() != 0) * g,
    "extremes": lambda g, u: torch.maximum(g, u).add(torch.minimum(g, -u), alpha=0.5),
    "library": lambda g, u: functional.mish(g) + functional.elu(u) * functional.hardswish(g),
    "leaky": lambda g, u: functional.leaky_relu(g, 0.2) * functional.softplus(u),
    "infinite bounds": lambda g, u: g.clamp(-math.inf, math.inf) * u,
    "constants": lambda g, u: g * torch.full_like(u, 0.25).half().float().exp() + u * u.new_ones(1),
    "scalar mask": lambda g, u: torch.where((g > 0) & (torch.full_like(u, 2.0) > 1), g, u),
    "only the gate": lambda g, u: g * g,
    "in place": in_place,
}


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("name", NAMED)
def test_names(name, gated):
    layer, function = Experts.random(3), NAMED[name]
    out = layer.run("gate_first" if gated else "no_gate", activation=name)
    assert_close(
        out, layer.expected(lambda gate, up: function(gate) * up if gated else function(up))
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(name, launched):
    layer = Experts.random(3)
    assert_close(layer.run(activation=FORMULAS[name]), layer.expected(FORMULAS[name]))
    assert launched.layers == 1


def test_every_operator_can_be_printed():
    assert TEMPLATES.keys() == OPERATORS.keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_explicit_cast_rounds(dtype):
    layer = Experts.random(3)
    out = layer.run(activation=lambda gate, up: (gate - gate.to(dtype).float()).abs() * up.abs())
    expected = layer.expected(lambda gate, up: (gate - gate.to(dtype)).abs() * up.abs())
    assert_close(out, expected, torch.bfloat16)


def gpt_oss(gate, up):
    gate = gate.clamp(max=10)
    return (up.clamp(-10, 10) + 1) * gate * torch.sigmoid(1.702 * gate)


CLAMPED = {
    "before silu": lambda gate, up: functional.silu(gate.clamp(-10, 10)) * up.clamp(-10, 10),
    "after silu": lambda gate, up: functional.silu(gate).clamp(-10, 10) * up.clamp(-10, 10),
    "gelu": lambda gate, up: functional.gelu(gate) * up,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", [*CLAMPED, "biased swiglu"])
def test_large_preactivations(name, schedule):
    layer = Experts.random()
    layer.x *= 30
    activation = CLAMPED.get(name, moefuse.ops.biased_swiglu(limit=10.0))
    out = layer.run("interleaved", activation=activation, schedule=schedule)
    assert_close(out, layer.expected(CLAMPED.get(name, gpt_oss)))


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        functional.silu,
        functional.gelu,
        torch.nn.GELU(),
        functools.partial(torch.clamp, max=1),
    ],
)
def test_a_function_of_one_argument_applies_to_the_gate(function):
    layer = Experts.random(3)
    assert_close(layer.run(activation=function), layer.expected(lambda g, u: function(g) * u))


def test_a_module_with_a_learned_slope():
    layer, prelu = Experts.random(3), torch.nn.PReLU(init=0.3, device=DEVICE)
    expected = layer.expected(lambda gate, up: functional.leaky_relu(gate, 0.3) * up)
    assert_close(layer.run(activation=prelu), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_in_what_the_function_reads_takes_effect(compiled):
    layer, state = Experts.random(3), {"slope": 0.5, "shift": torch.tensor([1.0], device=DEVICE)}

    def activation(gate, up):
        return gate * state["slope"] + up * state["shift"]

    def call(*arguments):
        return moefuse.ops.moe(*arguments, activation=activation)

    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    for state["slope"] in (0.5, 2.0, -3.0):
        state["shift"] += 1
        assert_close(call(*layer.arguments), layer.expected(activation))


@pytest.mark.parametrize(
    "activation, message",
    [
        ("swish", "activation must be one of identity, .*got 'swish'"),
        (3, "activation must be a name or a function, got 3"),
        (torch.nn.GELU, "activation must be a name or a function"),
        (lambda g, u: g.softmax(-1) * u, "activation must be elementwise.*aten::"),
        (lambda g, u: g.flip(-1) * u, "activation must be elementwise"),
        (lambda g, u: g[0] * u, "activation must be elementwise"),
        (lambda g, u: torch.cat([g, u]), "activation must be elementwise"),
        (lambda g, u: g * g.shape[0], "activation must be elementwise.*shape"),
        (lambda g, u: g * g.size(-1), "activation must be elementwise"),
        (lambda g, u: functional.dropout(g) * u, "activation must be elementwise"),
        (lambda g, u: g if g.sum() > 0 else u, "use torch.where"),
        (lambda g, u: g * torch.ones(48), r"one element.*\(48,\)"),
        (lambda g, u: (g.double() * u).float(), "float64"),
        (lambda g, u: 1.0, "must return a tensor.*got float"),
        (lambda g, u: torch.ones_like(g), "must depend on its arguments"),
    ],
)
def test_what_cannot_be_lifted_is_an_error(activation, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        Experts.random().run(activation=activation)
