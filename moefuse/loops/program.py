"""A trace as an FX graph, with the fused operator in the place of its loop."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Proxy
from torch.fx.proxy import GraphAppendingTracer

from moefuse.integrations.adapters import Projection
from moefuse.integrations.peft_layers import adapted_matrix
from moefuse.ir.device import check_device_type, describe
from moefuse.ir.options import Options
from moefuse.ir.spec import MoeSpec, Operands, Pairing, Weighing
from moefuse.loops.cut import Cut, ids_of_mask, is_mask
from moefuse.loops.experts import Operand
from moefuse.loops.growth import Growth
from moefuse.loops.layer import fused_layer
from moefuse.loops.quantized import STACKS
from moefuse.loops.replica import Effects
from moefuse.loops.trace import Call, Value, leaves, mapped, values_in
from moefuse.passes.nodes import Refusal
from moefuse.passes.planner import make_plan

_PROJECTIONS = ("gate", "up", "down")
_CONSTANTS = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Program:
    """`run(module, stacks, arguments, adapters)` does what the module's forward does."""

    run: Callable[..., Any]
    stacks: tuple[tuple[str, ...], ...]  # the paths of the parameters in each
    effects: Effects  # for the caller to apply
    projections: Mapping[str, Projection]
    plan: str
    quantized: "Program | None" = None  # its like for quantised experts, if it can have those


class Adapting(NamedTuple):
    """The LoRA layers on a parameter. The trace was made without them."""

    paths: list[str]  # outermost first
    around_linear: bool


def _role(name: str, pairing: Pairing) -> str:
    return "gate_up" if name == "up" and pairing.rows_per_column == 2 else name


def projections_in(cut: Cut) -> dict[str, Projection]:
    """Under the names that `ops.moe` gives them, those that read each expert's whole matrix."""
    layer, found = cut.layer, {}
    for name in _PROJECTIONS:
        operand = layer.operands.get(name)
        if operand and operand.rows == operand.all_rows:
            experts, *sizes = operand.shape
            outputs, inputs = sizes[::-1] if operand.transposed else sizes
            role = _role(name, layer.pairing)
            found[role] = Projection(operand.paths, experts, outputs, inputs, operand.transposed)
    return found


def plan_for(cut: Cut, device: torch.device, options: Options) -> str:
    layer, windows = cut.layer, dict(cut.layer.example.windows)
    dtypes = {cut.trace.tensors[each.path].held.dtype for each in windows.values()}
    dtype = cut.trace.tensors[windows["down"].path].held.dtype
    computed = (each for call in cut.dropped if call.reads_data for each in call.results)
    dtypes |= {each.held.dtype for each in computed if each.is_float}
    if others := dtypes - {dtype, torch.float32}:
        raise Refusal(f"the loop rounds to {others.pop()}: keep to the weights' dtype and float32")
    check_device_type(device, Refusal)
    (out_features, width), hidden = windows["down"].shape, windows["up"].shape[1]
    try:
        spec = MoeSpec(
            *(len(layer.ids), cut.top_k, hidden, width, out_features),
            *(dtype, cut.result.held.dtype, layer.pairing, layer.activation),
            weighted=cut.weights is not None,
            biases=tuple(n for n in Operands._fields if n in layer.operands and "_bias" in n),
            weighing=layer.example.weighing or Weighing.OUTPUT,
        )
    except ValueError as past_a_limit:
        raise Refusal(str(past_a_limit)) from None
    gpu = describe(device, options.arch)
    return make_plan(spec, gpu, options, layer.operands["up"].transposed).to_json()


def _needed_calls(cut: Cut, growth: Growth) -> list[Call]:
    """Those that the output needs once the loop is gone, and those that write to an input."""
    values = set(values_in(cut.trace.output))
    memories, needed = {value.memory for value in values}, []
    dropped = set(cut.dropped)
    for call in reversed(cut.trace.calls):
        if call.index == cut.index - 1:
            values = {
                each for each in values if each.memory is not cut.result.memory
            } | cut.operands
            memories = (memories - {cut.result.memory}) | {each.memory for each in cut.operands}
        written = call.written.memory if call.written else None
        if written and written.source and call in dropped:
            raise call.refusal(f"the loop writes to `{written.source}`: leave that to the caller")
        if written is cut.result.memory and call in dropped:
            continue
        wanted = [
            each for each in call.results if each in values and not growth.is_fixed_size(each)
        ]
        if wanted or (written and (written.source or written in memories)):
            if call in dropped:
                raise call.refusal(
                    "a value from within the loop is used after it: keep only the sum"
                )
            needed.append(call)
            reads = [each for each in call.operands if not growth.is_fixed_size(each)]
            values.update(reads)
            memories.update(each.memory for each in reads)
    return needed[::-1]


def _target(function: Any) -> tuple[str, Any, tuple[str, ...]]:
    """How FX spells a call that a torch function mode was given, and any last arguments."""
    name = function.__name__
    if name == "__get__":
        return "call_function", getattr, (function.__self__.__name__,)
    if name == "__len__":
        return "call_method", "size", (0,)  # type: ignore[return-value]
    if getattr(Tensor, name, None) is not function:
        return "call_function", function, ()
    if name.startswith("__") and hasattr(operator, name):
        return "call_function", getattr(operator, name), ()
    return "call_method", name, ()


class _Writer:
    def __init__(
        self, cut: Cut, growth: Growth, plan: str, adapted: Mapping[str, Adapting]
    ) -> None:
        self.cut, self.growth, self.plan, self.adapted = cut, growth, plan, adapted
        self.dtype = cut.trace.tensors[cut.layer.operands["down"].paths[0]].held.dtype
        self.tracer = GraphAppendingTracer(Graph())
        self.stacks: Any  # a proxy can be indexed, which its type does not say
        self.arguments: Any
        self.module, self.stacks, self.arguments, self.adapters = (
            self.tracer.create_proxy("placeholder", name, (), {})
            for name in ("module", "stacks", "arguments", "adapters")
        )
        self.projections = projections_in(cut).values()
        self.stacked: list[tuple[str, ...]] = []
        self.proxies: dict[Value, Any] = {}
        self.total: Any = None

    def write(self) -> Graph:
        cut, calls = self.cut, _needed_calls(self.cut, self.growth)
        for call in (each for each in calls if each.index < cut.index):
            self._call(call)
        self.total = self._layer()
        self.proxies = {v: p for v, p in self.proxies.items() if v.memory is not cut.result.memory}
        for call in (each for each in calls if each.index >= cut.index):
            self._call(call)
        for leaf in leaves(cut.trace.output):
            if not isinstance(leaf, (Value, *_CONSTANTS)):
                raise Refusal(f"it returns a {type(leaf).__name__}: return tensors, or a tuple")
        graph = self.tracer.graph
        graph.output(self.tracer.create_arg(mapped(self._read, cut.trace.output)))
        for node in reversed(graph.find_nodes(op="call_function", target=operator.getitem)):
            if not node.users:
                graph.erase_node(node)
        return graph

    def _read(self, item: Any) -> Any:
        if not isinstance(item, Value):
            return item
        if self.growth.is_fixed_size(item):
            return item.held
        if item not in self.proxies:
            if self.total is not None and item.memory is self.cut.result.memory:
                self.proxies[item] = self._total_as(item)
            elif item in self.cut.trace.arguments.values():
                self.proxies[item] = self.arguments[item.memory.source]
            else:
                self.proxies[item] = self._tensor(item.memory.source)
        return self.proxies[item]

    def _attribute(self, path: str) -> Proxy:
        def attribute(owner: Proxy, name: str) -> Proxy:
            return self.tracer.create_proxy("call_function", getattr, (owner, name), {})

        return functools.reduce(attribute, path.split("."), self.module)

    def _tensor(self, path: str) -> Proxy:
        """One of the module's own, with its LoRA added."""
        tensor = self._attribute(path)
        for layer in self.adapted[path].paths if path in self.adapted else ():
            if self.cut.trace.tensors[path].held.dim() != 2:
                raise Refusal(f"`{path}` has LoRA, but is no projection of the loop: merge that")
            arguments = self._attribute(layer), tensor
            tensor = self.tracer.create_proxy("call_function", adapted_matrix, arguments, {})
        return tensor

    def _lora_layer(self, call: Call) -> Proxy | None:
        """The one within which this call was made, as for a router or a shared expert."""
        weight = call.argument(1, "weight") if call.name == "linear" else None
        adapting = self.adapted.get(weight.memory.source) if weight else None
        return self._attribute(adapting.paths[0]) if adapting and adapting.around_linear else None

    def _call(self, call: Call) -> None:
        if (layer := self._lora_layer(call)) is not None:
            proxy: Any = layer(self._read(call.args[0]))
        else:
            kind, target, last = _target(call.function)
            args, kwargs = mapped(self._read, (call.args, call.kwargs))
            proxy = self.tracer.create_proxy(kind, target, (*args, *last), kwargs)
        for result in call.results:
            self.proxies[result] = proxy[result.position] if call.returns_many else proxy

    def _total_as(self, value: Value) -> Proxy:
        """The operator's result, for a tensor that views the loop's."""
        trace, result, view = self.cut.trace, self.cut.result.held, value.held
        whole = view.is_contiguous() and result.is_contiguous() and view.numel() == result.numel()
        if whole and view.dim() == 2 and view.shape[-1] == result.shape[-1]:
            return self.total
        if whole and view.shape == (*trace.leading, result.shape[-1]):
            first = self._read(next(iter(trace.arguments.values())))
            return self.total.view(first.size(0), first.size(1), result.shape[-1])
        raise Refusal("the sum over experts has an unusual layout: keep it as [tokens, features]")

    def _rows(self, value: Value, proxy: Any = None, width: int = 0) -> Any:
        proxy = self._read(value) if proxy is None else proxy
        tokens = torch.Size(self.cut.trace.leading).numel()
        width = width or value.held.numel() // tokens
        flat = value.held.dim() == 2 and not self.growth.grows(value, 1)
        return proxy if flat and value.held.shape[1] == width else proxy.reshape(-1, width)

    def _stack(self, name: str, operand: Operand) -> Proxy:
        paths, shape, transposed, rows = operand
        stored = self.cut.trace.tensors[paths[0]].held.shape
        # The factors of a projection go to the operator. Biases are small enough to adapt here.
        if any(paths == each.paths for each in self.projections):
            read = self._attribute
        elif self.adapted.keys().isdisjoint(paths) or len(shape) == 2:
            read = self._tensor
        else:
            raise Refusal(f"`{paths[0]}` has LoRA, but the loop reads only a part: merge that")
        if len(paths) == 1:
            stack: Any = read(paths[0])
        else:
            if paths not in self.stacked:
                self.stacked.append(paths)
            stack, stored = self.stacks[self.stacked.index(paths)], (len(paths), *stored)
        stack = stack if stored == shape else stack.reshape(shape)
        stack = stack.transpose(1, 2) if transposed else stack
        experts = len(self.cut.layer.ids)
        if (experts, rows) == (shape[0], operand.all_rows):
            return stack
        return stack[:experts, rows.start : rows.stop : rows.step]

    def _layer(self) -> Proxy:
        cut, layer, weights = self.cut, self.cut.layer, None
        experts, out_dtype = len(layer.ids), cut.result.held.dtype
        x, ids = self._rows(cut.x), self._read(cut.ids)
        ids = self._rows(
            cut.ids, ids_of_mask(ids) if is_mask(cut.ids, cut.trace) else ids, cut.top_k
        )
        if cut.weights:
            weights = self._rows(cut.weights)
            if cut.weights_by_expert:
                weights = weights.gather(1, ids.long().clamp(0, experts - 1))
        scaled = weights
        if weights is not None and layer.example.scale != 1:
            scaled = weights.float() * layer.example.scale
        stacks = {name: self._stack(name, operand) for name, operand in layer.operands.items()}
        rows = x if cut.x.held.dtype == self.dtype else x.to(self.dtype)
        operands = Operands(x=rows, ids=ids, weights=scaled, **stacks)
        arguments = (tuple(operands), self.plan, layer.pairing.value, self.adapters)
        total: Any = self.tracer.create_proxy("call_function", fused_layer, arguments, {})
        if cut.passes_on:
            share = (weights * (ids >= experts)).sum(1, keepdim=True)
            total = (total + x * share).to(out_dtype)
        if cut.base:
            total = total + self._rows(cut.base)
            total = total if cut.base.held.dtype == out_dtype else total.to(out_dtype)
        return total


class _QuantizedWriter(_Writer):
    """The projections' parameters are gone, so nothing else may read them."""

    def _stack(self, name: str, operand: Operand) -> Proxy:
        if name not in _PROJECTIONS:
            return super()._stack(name, operand)
        experts = min((each.experts for each in self.projections), default=0)
        if operand.rows != operand.all_rows or experts != len(self.cut.layer.ids):
            raise Refusal(f"it reads a part of `{operand.paths[0]}`")
        return self._attribute(f"{STACKS}.{_role(name, self.cut.layer.pairing)}.quantized")

    def _tensor(self, path: str) -> Proxy:
        if any(path in each.paths for each in self.projections):
            raise Refusal(f"it reads `{path}` outside its loop")
        return super()._tensor(path)


def quantized_program(cut: Cut, growth: Growth, dense: Program) -> Program | None:
    writer = _QuantizedWriter(cut, growth, dense.plan, {})
    try:
        graph = writer.write()
    except Refusal:
        return None
    return replace(dense, run=runnable(graph), stacks=tuple(writer.stacked))


def write(
    cut: Cut, growth: Growth, plan: str, adapted: Mapping[str, Adapting]
) -> tuple[Graph, tuple[tuple[str, ...], ...]]:
    writer = _Writer(cut, growth, plan, adapted)
    return writer.write(), tuple(writer.stacked)


def runnable(graph: Graph) -> Callable[..., Any]:
    return GraphModule(nn.Module(), graph).forward
