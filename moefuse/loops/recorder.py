"""Run a block on the CPU without its weights, and record every call that it makes.

Weights are meta tensors, and a product with one is noise. Integers are real, so the loop runs as it
would, over a routing that the probe dictates.
"""

import functools
import math
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moefuse.loops import vocabulary as words
from moefuse.loops.numbers import Number, Shape, shadowed_builtins
from moefuse.loops.trace import Call, Memory, Site, Trace, Value, held, mapped, values_in
from moefuse.passes.nodes import Refusal
from moefuse.torch_internals import storage_identity, version_of

LARGEST_ACTIVATION = 2**27
# A trace keeps every result. Far past any block of experts, this stops one of linear attention.
BYTES_PER_TOKEN = 2**26


class AlreadyFused(BaseException):
    """The block calls moefuse itself. No handler on the way out may take this for a failure."""


@functools.lru_cache(maxsize=1024)
def _positions(code: CodeType) -> list[Hashable]:
    """Each instruction's place in the source. Its offset will not do: Python specialises calls."""
    return [(code.co_filename, *position) for position in code.co_positions()]


def _name_of(function: Any) -> str:
    """A property arrives as the `__get__` of its descriptor."""
    name = function.__name__
    return words.plain_name(function.__self__.__name__ if name == "__get__" else name)


def _reads_on_host(call: Call) -> bool:
    name, tensors = call.name, [operand for operand in call.operands if operand.is_tensor]
    if not tensors:
        return False
    if name in ("getitem", "setitem"):
        index = [value.held for value in values_in(call.args[1]) if value.is_tensor]
        fills = name == "setitem" and not isinstance(call.args[2], Value)
        return any(each.dim() == 0 or (each.dtype is torch.bool and not fills) for each in index)
    if name in words.SPLITS or name == "repeat_interleave":
        return len(tensors) > 1
    if name == "where":
        return len(call.args) + len(call.kwargs) == 1
    if name in words.RAGGED:
        return True
    return (
        name not in words.SIZES
        and not call.written
        and not any(result.is_tensor for result in call.results)
    )


class Recorder(TorchFunctionMode):
    """`scores` gives the scores from which each choice of experts is made, given their shape."""

    def __init__(
        self,
        trace: Trace,
        device: torch.device,
        scores: Callable[[torch.Size], Tensor],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.trace, self.device, self.scores, self.generator = trace, device, scores, generator
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._memories: dict[int, Memory] = {}
        self._replaced: list[Tensor] = []  # kept, or a new storage could get one's identity
        self._spare_bytes = BYTES_PER_TOKEN * max(4, math.prod(trace.leading))
        self._entry: FrameType | None = None
        self._follows_numbers = False

    def admit(self, tensor: Tensor, source: str) -> Value:
        data = tensor.is_floating_point() or tensor.is_meta
        return self._bind(tensor, Memory(data, not data, source))

    def run(self, module: torch.nn.Module, arguments: dict[str, Any], numbers: bool) -> None:
        """With `numbers`, what Python does with the sizes and counts is recorded too."""
        self._entry, self._follows_numbers = sys._getframe(), numbers
        classes = {type(part) for part in module.modules()} if numbers else set()
        with torch.random.fork_rng(devices=[]), shadowed_builtins(classes), self:
            output = module.forward(**arguments)
        self.trace.output = mapped(self._value_of, output)

    def _bind(self, tensor: Tensor, fresh: Memory, call: Call | None = None, at: int = 0) -> Value:
        memory = self._memories.setdefault(storage_identity(tensor), fresh)
        if memory is fresh and not tensor.is_meta:
            self._spare_bytes -= tensor.nbytes
        if self._spare_bytes < 0:
            limit = f"{BYTES_PER_TOKEN >> 20} MiB"
            raise Refusal(f"its steps make over {limit} for each token: loop in a smaller module")
        value = Value(tensor.detach(), memory, call, at)
        self._values[id(tensor)] = tensor, value
        return value

    def _value_of(self, item: Any) -> Any:
        if isinstance(item, Number):
            return item.value
        if not isinstance(item, Tensor):
            return item.item() if isinstance(item, numpy.number) else item
        if id(item) not in self._values:
            raise Refusal("it reads a tensor from outside the module: register it as a buffer")
        return self._values[id(item)][1]

    def _site(self) -> Site:
        stack, place = [], None
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._entry:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("moefuse.") and not module.startswith(__package__):
                raise AlreadyFused
            if not module.startswith(__package__):
                stack.append(_positions(frame.f_code)[frame.f_lasti // 2])
                if place is None and not module.startswith(("torch.", "numpy.")):
                    place = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Site(tuple(stack), *(place or ("torch", 0)))

    def _begin(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Call:
        calls, site = self.trace.calls, self._site()
        args, kwargs = mapped(self._value_of, (args, kwargs))
        operands = values_in((args, kwargs))
        calls.append(Call(len(calls), site, function, name, args, kwargs, operands))
        return calls[-1]

    def _number(self, call: Call, number: Any) -> Any:
        if isinstance(number, bool):
            return number
        sized = call.name in words.SIZES
        memory = Memory(call.reads_data and not sized, call.is_routed and not sized)
        call.results.append(Value(number, memory, call, len(call.results)))
        return Number(call.results[-1], self._on_numbers)

    def _on_numbers(self, function: Callable[..., Any], name: str, operands: Any) -> Any:
        call = self._begin(function, words.plain_name(name), operands, {})
        result = function(*held(call.args))
        return result if name in words.ESCAPES else self._number(call, result)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in words.METADATA:
            return function(*args, **kwargs)
        if name == "device":
            return self.device
        if name in ("is_cuda", "is_cpu", "is_meta"):
            return name == f"is_{self.device.type}"
        if name == "__set__":
            return self._recast(function, *args)
        if name in words.SIZES and args[0].is_meta:
            return function(*args, **kwargs)
        if self.device.type != "meta" and torch.is_autocast_enabled(self.device.type):
            raise Refusal("it turns autocast on: cast its weights and its input instead")
        call = self._begin(function, name, args, kwargs)
        target = kwargs.get("out", args[0] if args else None)
        result = self._publish(call, self._execute(call), target)
        call.on_host = _reads_on_host(call)
        return result

    def _recast(self, setter: Callable[..., None], tensor: Tensor, new: Any) -> None:
        """`Module.to(dtype)` within a forward. The tensor is taken to have had that dtype."""
        old, cast = self._value_of(tensor), getattr(self._value_of(new), "call", None)
        if not old.is_weight or cast is None or cast.name != "to" or cast.operands != [old]:
            raise Refusal("it assigns to a tensor's attribute: return a new tensor instead")
        self._replaced.append(old.held)
        setter(tensor, new)
        self._memories[storage_identity(tensor)] = old.memory
        old.held, self.trace.recasts = tensor.detach(), True

    def _stand_ins(self, call: Call) -> tuple[dict[Value, Tensor], str]:
        """The tensors on which to make a call, and their device."""
        tensors = {operand: operand.held for operand in call.operands if operand.is_tensor}
        if any(operand.is_weight for operand in call.inputs):
            if call.name in words.NUMBERS or call.name in words.ESCAPES or call.name == "__bool__":
                return {each: torch.ones_like(each.held, device="cpu") for each in tensors}, "cpu"
            return tensors | {
                each: each.held.to("meta") for each in tensors if each.is_float
            }, "meta"
        if call.name in words.CHOICES and call.reads_data and (first := call.operands[0]).is_float:
            tensors[first] = self.scores(first.held.shape).to(first.held.dtype)
        return tensors, "cpu"

    def _execute(self, call: Call) -> Any:
        tensors, home = self._stand_ins(call)
        if call.name in ("getitem", "index_select") and call.is_routed:
            # A sum's zeros are data from the time that an expert's rows are read from them.
            first = call.operands[0]
            first.memory.data |= first.is_float and not first.memory.routed
        if call.reads_data:
            call.indices = {each: each.held.clone() for each in call.inputs if _is_index(each)}

        def local(item: Any) -> Any:
            if isinstance(item, Value):
                return tensors.get(item, item.held)
            is_device = isinstance(item, str) and item.startswith(("cpu", "cuda", "meta"))
            return home if is_device or isinstance(item, torch.device) else item

        args, kwargs = mapped(local, (call.args, call.kwargs))
        if call.name in ("cpu", "cuda"):
            return args[0]
        if call.name in ("to", "type_as") and len(tensors) == 2:
            return args[0].to(call.operands[1].held.dtype)
        if call.name in words.FILLS:
            kwargs["device"] = home
        versions = {operand: version_of(tensor) for operand, tensor in tensors.items()}
        result = call.function(*args, **kwargs)
        changed = (each for each in tensors if version_of(tensors[each]) != versions[each])
        call.written = next(changed, None)
        if home == "meta" and any(each.is_float and not each.is_weight for each in call.inputs):
            return mapped(self._noise, result)
        return result

    def _noise(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        if like.numel() > LARGEST_ACTIVATION:
            raise Refusal("it broadcasts a weight over its tokens: use a matrix product")
        return torch.rand(like.shape, generator=self.generator, device="cpu").to(like.dtype)

    def _publish(self, call: Call, result: Any, target: Any) -> Any:
        """Record the results, and give what the block is to see of them."""
        call.returns_many = isinstance(result, tuple | list)
        if call.name in words.SIZES or call.name in words.NUMBERS:
            if not self._follows_numbers:
                return result
            plain = result.tolist() if call.name == "numpy" else result
            numbers = mapped(lambda number: self._number(call, number), plain)
            if call.name == "numpy":
                return numpy.array(numbers, dtype=object)
            return Shape(numbers) if isinstance(result, torch.Size) else numbers
        data, routed = call.reads_data, call.is_routed
        if call.written:
            memory = call.written.memory
            memory.writes.append(call)
            memory.data |= data and not _is_integer(call.written.held)
            memory.routed |= routed or data
            if isinstance(result, Tensor):
                call.results.append(self._bind(target, memory, call))
                return target
            return result

        def publish(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            chosen = data and _is_integer(tensor) and not tensor.is_meta
            tensor = tensor.detach()  # a call that does nothing returns its operand
            fresh = Memory(data and not chosen, routed or chosen)
            call.results.append(self._bind(tensor, fresh, call, len(call.results)))
            return tensor

        return type(result)(map(publish, result)) if call.returns_many else publish(result)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _is_index(value: Value) -> bool:
    """An index or a mask, as against the zeros that a sum starts from."""
    return value.is_tensor and not value.memory.data and (not value.is_float or value.memory.routed)
