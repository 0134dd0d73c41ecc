"""Layers, references and comparisons that the tests share."""

import copy
from dataclasses import dataclass

import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import moefuse
from moefuse.ir.formula import Formula, Step
from moefuse.ir.spec import MoeSpec, Pairing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEDULES = ["slot", "thin", "wide"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SQUARE = Formula((Step("v0", "mul", ("gate", "up")),), "v0")


def spec_of(hidden, width, experts, top_k, dtype=torch.bfloat16):
    return MoeSpec(experts, top_k, hidden, width, hidden, dtype, dtype, Pairing.HALVES, SQUARE)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, dtype=None):
    """Within a few roundings of `dtype`, by relative norm, which zeros and NaNs cannot meet."""
    assert actual.shape == expected.shape
    assert error(actual, expected) < max(1.5 * torch.finfo(dtype or actual.dtype).eps, 3e-6)


def swiglu(gate, up):
    return functional.silu(gate) * up


@dataclass
class Experts:
    """A layer's tensors, with gate and up apart."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @staticmethod
    def random(
        tokens=5, hidden=32, width=48, experts=6, top_k=2, dtype=torch.float32, biases=False
    ):
        def normal(*shape, scale=1.0):
            return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, scale)

        weights, ids = torch.rand(tokens, experts, device=DEVICE).topk(top_k)
        sizes = [(width, hidden), (width, hidden), (hidden, width)]
        stacks = [normal(experts, *size, scale=size[1] ** -0.5) for size in sizes]
        offsets = [normal(experts, size[0]) for size in sizes] if biases else []
        return Experts(normal(tokens, hidden), ids, weights, *stacks, *offsets)

    @property
    def arguments(self):
        """The positional arguments of `ops.moe`, in its default layout."""
        return self.x, self.ids, self.weights, torch.cat([self.gate, self.up], 1), self.down

    def run(self, layout="gate_first", transposed=False, **keywords):
        """Call `ops.moe`. Besides its own layouts this knows "separate" and "no_gate"."""

        def stored(stack):
            return stack.mT.contiguous() if transposed and stack.dim() == 3 else stack

        def joined(gate, up):
            if up is None:
                return None
            return {
                "gate_first": lambda: stored(torch.cat([gate, up], 1)),
                "up_first": lambda: stored(torch.cat([up, gate], 1)),
                "interleaved": lambda: stored(torch.stack([gate, up], 2).flatten(1, 2)),
                "separate": lambda: (stored(gate), stored(up)),
                "no_gate": lambda: stored(up),
            }[layout]()

        return moefuse.ops.moe(
            *(self.x, self.ids, self.weights, joined(self.gate, self.up), stored(self.down)),
            layout="gate_first" if layout in ("separate", "no_gate") else layout,
            transposed=transposed,
            gate_up_bias=joined(self.gate_bias, self.up_bias),
            down_bias=self.down_bias,
            **keywords,
        )

    def expected(self, activation=swiglu):
        """In fp64, and written apart from the product's own definition."""
        out = torch.zeros(len(self.x), self.down.shape[1], dtype=torch.float64, device=DEVICE)
        for expert in set(self.ids.unique().tolist()) & set(range(len(self.down))):
            tokens, choices = torch.where(self.ids == expert)

            def project(rows, stack, bias, expert=expert):
                return rows @ stack[expert].double().T + (0 if bias is None else bias[expert])

            rows = self.x[tokens].double()
            gate = project(rows, self.gate, self.gate_bias)
            part = project(
                activation(gate, project(rows, self.up, self.up_bias)), self.down, self.down_bias
            )
            if self.weights is not None:
                part = part * self.weights[tokens, choices, None]
            out = out.index_add(0, tokens, part)
        return out


def fused(function, *args, **options):
    return moefuse.fuse(make_fx(function, tracing_mode="fake")(*args), args, **options)


def tiny_model(family, implementation="grouped_mm", dtype=torch.float32, layers=2):
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=32,
        intermediate_size=48,
        moe_intermediate_size=48,
        num_local_experts=6,
        num_experts_per_tok=3 if family == "qwen3_moe" else 2,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        vocab_size=64,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation=implementation
    )
    # Large enough that the experts dominate the residual stream, and reach gpt-oss's clamps.
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            parameter.data.normal_(0, 0.7 if "gate_up" in name else 0.2)
    return model.eval().to(DEVICE)


def in_float64(model):
    exact = copy.deepcopy(model).double()
    for module in exact.modules():
        if hasattr(module, "config"):
            module.config._experts_implementation = "eager"
    return exact
