"""Whatever is done to a real graph, the pass refuses it or keeps its result.

Mutants stay on the CPU, where an index out of range is an exception and not the end of the process.
MOEFUSE_MUTANTS sets how many there are of each graph.
"""

import copy
import os
import random

import pytest
import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils import _pytree as pytree

from moefuse import torch_internals
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.runtime import operator
from tests import dequantizers, families, spellings, test_dequantizing

aten = torch.ops.aten
MUTANTS = int(os.environ.get("MOEFUSE_MUTANTS", 48))


class Run(Interpreter):
    """Keeps every value. `sort` and `topk` leave the order of ties open, so it is settled here."""

    def __init__(self, module, given):
        super().__init__(module, garbage_collect_values=False)
        self.outputs = self.run(*given)

    def call_function(self, target, args, kwargs):
        if target is aten.sort.default:
            values, dim, descending = (*args, *(-1, False)[len(args) - 1 :])
            return tuple(values.sort(dim=dim, descending=descending, stable=True))
        if target is not aten.topk.default:
            return super().call_function(target, args, kwargs)
        scores, top_k, dim, largest = (*args, *(-1, True)[len(args) - 2 :])[:4]
        ranked = scores.sort(dim=dim, descending=largest, stable=True)
        return tuple(each.narrow(dim, 0, top_k).contiguous() for each in ranked)


class Mutant:
    """A copy of a graph. Each public method is a kind of mutation."""

    def __init__(self, original, seed):
        self.module = GraphModule(original.module, copy.deepcopy(original.module.graph))
        self.graph, self.random = self.module.graph, random.Random(seed)
        values = {node.name: value for node, value in original.env.items()}
        self.values = {
            n: values[n.name] for n in self.graph.nodes if torch.is_tensor(values[n.name])
        }

    def _node(self, is_fit=lambda value: True):
        return self.random.choice(
            [n for n, value in self.values.items() if n.users and is_fit(value)]
        )

    def _earlier(self, node, is_fit):
        fit = [n for n, value in self.values.items() if n < node and is_fit(value)]
        return self.random.choice(fit)

    def _insert(self, node, change):
        """Give `change(call)` in the node's place to one of its users, or to all."""
        users = sorted(node.users)
        users = self.random.choice([users, [self.random.choice(users)]])
        with self.graph.inserting_before(users[0]):
            changed = change(lambda op, *args, **kwargs: self.graph.call_function(op, args, kwargs))
        for user in users:
            user.replace_input_with(node, changed)

    def _spread(self, call, other, node):
        """`other`, shaped to broadcast along the node's leading dimensions."""
        missing = self.values[node].dim() - self.values[other].dim()
        return call(aten.reshape.default, other, [*self.values[other].shape, *[1] * missing])

    def _leads(self, value, node):
        return value.shape == self.values[node].shape[: value.dim()]

    def _argument(self, is_fit, change):
        def arguments(node):
            return pytree.tree_flatten(node.args)

        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        places = [(n, i) for n in calls for i, each in enumerate(arguments(n)[0]) if is_fit(each)]
        node, position = self.random.choice(places)
        leaves, structure = arguments(node)
        leaves[position] = change(node, leaves[position])
        node.args = pytree.tree_unflatten(leaves, structure)

    def number(self):
        self._argument(
            lambda each: type(each) in (int, float),
            lambda _, old: old + self.random.choice([-1, 1]),
        )

    def wire(self):
        def twin(node, old):
            was = self.values[old]
            return self._earlier(
                node, lambda v: (v.shape, v.dtype) == (was.shape, was.dtype) and v is not was
            )

        self._argument(lambda each: isinstance(each, Node) and each in self.values, twin)

    def index(self):
        node = self._node(lambda value: value.dtype in (torch.int64, torch.int32))
        size = int(self.values[node].max()) + 1
        changes = [
            lambda call: call(aten.remainder.Scalar, call(aten.add.Tensor, node, 1), size),
            lambda call: call(aten.div.Tensor_mode, node, 2, rounding_mode="floor"),
        ]
        self._insert(node, self.random.choice(changes))

    def permutation(self):
        node = self._node(lambda value: value.numel() > 1)
        shape = [*self.values[node].shape]
        dims = self.random.sample(range(len(shape)), len(shape))
        # A transpose of some factors of the size, which the reader can follow exactly.
        first = self.random.choice([size for size in range(1, 9) if shape[0] % size == 0])

        def transposed(call, sizes, order):
            moved = call(aten.permute.default, call(aten.reshape.default, node, sizes), order)
            dense = call(aten.clone.default, moved, memory_format=torch.contiguous_format)
            return call(aten.view.default, dense, shape)

        changes = [
            lambda call: call(torch.ops.prims.rev.default, node, dims[:1]),
            lambda call: transposed(call, shape, dims),
            lambda call: transposed(call, [first, shape[0] // first, -1], [1, 0, 2]),
        ]
        self._insert(node, self.random.choice(changes))

    def mask(self):
        node = self._node(lambda value: value.dtype is not torch.bool)
        judge = self.random.choice([node, self._earlier(node.next, lambda v: self._leads(v, node))])
        limit, dtype = self._limit(judge), self.values[node].dtype

        def masked(call):
            kept = call(aten.le.Scalar, self._spread(call, judge, node), limit)
            return call(aten.where.self, kept, node, call(aten.full.default, [], 0, dtype=dtype))

        self._insert(node, masked)

    def clamp(self):
        node = self._node(lambda value: value.dtype is not torch.bool)
        clamp = self.random.choice([aten.clamp_min.default, aten.clamp_max.default])
        self._insert(node, lambda call: call(clamp, node, self._limit(node)))

    def _limit(self, node):
        """One of the node's integers, or a float in a wide gap, which no rounding crosses."""
        levels = self.values[node].unique()
        if not levels.is_floating_point():
            return self.random.choice(levels).item()
        gap = self.random.choice(levels.diff().argsort()[-3:])
        return levels[gap : gap + 2].double().mean().item()

    def factor(self):
        node = self._node(torch.is_floating_point)
        dtype = self.values[node].dtype
        other = self._earlier(node.next, lambda v: v.dtype == dtype and self._leads(v, node))
        combine = self.random.choice([aten.mul.Tensor, aten.mul.Tensor, aten.add.Tensor])
        is_constant = self.random.random() < 0.3
        self._insert(
            node,
            lambda call: call(
                combine, node, 0.5 if is_constant else self._spread(call, other, node)
            ),
        )

    def escape(self):
        output = self.graph.output_node()
        output.args = ((*output.args[0], self._node()),)

    def record(self, run):
        """A mutation may change shapes, which the nodes must then hold."""
        mode = next(iter(self.values)).meta["val"].fake_mode

        def kind(values):
            return [(v.shape, v.dtype) for v in pytree.tree_leaves(values) if torch.is_tensor(v)]

        for node, value in run.env.items():
            if node.op == "call_function" and kind(node.meta.get("val")) != kind(value):
                node.meta["val"] = pytree.tree_map(
                    lambda each: mode.from_tensor(each.clone(), static_shapes=True), value
                )


KINDS = ["number", "wire", "index", "permutation", "mask", "clamp", "factor", "escape"]


def captured(function, given):
    """A run of the graph that the backend would get."""
    runs = []

    def compiler(module, _):
        return torch_internals.make_boxed_func(
            lambda *inputs: runs.append(Run(module, inputs)) or runs[-1].outputs
        )

    table = torch_internals.decompositions()
    backend = torch_internals.aot_autograd(fw_compiler=compiler, decompositions=table)
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*given)
    return runs[0]


def block(family, implementation):
    return lambda: families.build(family, device="cpu", implementation=implementation)[:2]


def handwritten(form, dtype=torch.float32, tokens=6, **changes):
    def build():
        given = [each.cpu() for each in spellings.routed_inputs(tokens, dtype)]
        return lambda *given: form(*given, **changes), given

    return build


def with_given_ids(form, dtype):
    def build():
        x, scores, gate, up, down = (each.cpu() for each in spellings.routed_inputs(6, dtype))
        weights, ids = scores.topk(2)
        return form, (x, ids, weights, torch.cat([gate, up], 1), down, down[..., 0].clone())

    return build


def dequantizing(name):
    def build():
        tensors, weights, _ = dequantizers.SPELLINGS[name]
        given = test_dequantizing.inputs(tensors, torch.float32, hidden=64, width=32)
        layer = test_dequantizing.layer_of(
            test_dequantizing.gathered, weights, test_dequantizing.Chosen
        )
        return layer, pytree.tree_map(torch.Tensor.cpu, given)

    return build


PROGRAMS = {
    "qwen2_moe": block("qwen2_moe", "batched_mm"),
    "deepseek_v3": block("deepseek_v3", "grouped_mm"),
    "gpt_oss": block("gpt_oss", "grouped_mm"),
    "llama4": block("llama4", None),
    "grouped": with_given_ids(spellings.grouped, torch.bfloat16),
    "batched": with_given_ids(spellings.batched, torch.float32),
    "gathered": handwritten(spellings.gathered),
    "scattered": handwritten(spellings.scattered, torch.bfloat16, base=torch.tanh),
    "dense": handwritten(spellings.dense),
    "input-scaled": handwritten(spellings.input_scaled),
    "switched": handwritten(spellings.switched, torch.bfloat16),
    "dequantised": dequantizing("int4 in words, with zeros less one"),
}


def differs(actual, expected, tolerance):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return True
    tolerance = tolerance if expected.is_floating_point() else 0
    actual, expected = (each.double().clamp(-1e30, 1e30) for each in (actual, expected))
    return not (actual - expected).norm() <= tolerance * expected.norm()


def is_fused(original, seed):
    """None if the mutant is no valid program. It fails if the pass changes the mutant's result."""
    mutant = Mutant(original, seed)
    given = [original.env[node] for node in original.module.graph.find_nodes(op="placeholder")]
    try:
        getattr(mutant, KINDS[seed % len(KINDS)])()
        mutant.graph.eliminate_dead_code()
        before = Run(mutant.module, given)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    if any(each.isnan().any() for each in before.outputs):
        return None
    mutant.record(before)
    findings = fuse_layers(mutant.graph, Options())
    mutant.graph.lint()
    after = Run(mutant.module, given)
    tolerance = 0.03 if any(each.dtype is torch.bfloat16 for each in given) else 1e-4
    for pair in zip(after.outputs, before.outputs, strict=True):
        assert not differs(*pair, tolerance), f"seed {seed}"
    return any(finding.plan for finding in findings)


@pytest.fixture
def poisoned_memory():
    """`empty` then holds NaN or the largest integer, which exposes the mutants that read it."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_mutants_are_refused_or_keep_their_result(name, monkeypatch, poisoned_memory):
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    original = captured(*PROGRAMS[name]())
    outcomes = [is_fused(original, seed) for seed in range(MUTANTS)]
    assert min(outcomes.count(True), outcomes.count(False)) >= 3
