"""The experts' parameters, moved into one tensor."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from moefuse.torch_internals import outside_any_call

_by_address: weakref.WeakValueDictionary[int, "Stack"] = weakref.WeakValueDictionary()


def _places(parameters: Sequence[Tensor | None]) -> list[tuple[object, ...] | None]:
    return [
        None if p is None else (p.data_ptr(), p.shape, p.stride(), p.dtype, p.device)
        for p in parameters
    ]


class Stack:
    """`tensor[e]` is the memory of parameter e, so a write to either is a write to both.

    With `by_columns` it is the transpose. Zeros stand for None, and for rows that one lacks.
    """

    def __init__(self, parameters: Sequence[Tensor | None], by_columns: bool) -> None:
        def turned(tensor: Tensor) -> Tensor:
            return tensor.mT if by_columns else tensor

        present = {index: each for index, each in enumerate(parameters) if each is not None}
        largest = turned(max(present.values(), key=Tensor.numel))
        # As a parameter it has a static shape, and CUDA graphs read it in place.
        tensor = nn.Parameter(largest.new_zeros(len(parameters), *largest.shape), False)
        self.held = held = [tensor]
        self.by_columns = by_columns
        self._watchers, step = [], largest.nbytes
        for index, parameter in () if tensor.is_meta else present.items():
            # A storage of its own, over the stack's memory: checkpoint writers refuse tensors that
            # share a storage, or write all of it for each of them.
            storage = tensor.untyped_storage()[index * step : index * step + parameter.nbytes]
            memory = tensor.new_empty(0).set_(storage).view(turned(parameter).shape)
            parameter.data = turned(memory).copy_(parameter)
            # Once a parameter moves away, as in `.to()`, this must not keep the memory alive.
            self._watchers.append(weakref.ref(storage, lambda _: held.clear()))
        self._places = _places(parameters)

    def holds(self, parameters: Sequence[Tensor | None]) -> bool:
        return bool(self.held) and _places(parameters) == self._places


def stack_of(parameters: Sequence[Tensor | None], by_columns: bool = False) -> Stack:
    """The stack that they lie in, which is made if there is none."""
    first = next(each for each in parameters if each is not None)
    with outside_any_call():
        if first.is_meta:
            return Stack(parameters, by_columns)
        stack = _by_address.get(first.data_ptr())
        if stack is None or not stack.holds(parameters):
            stack = Stack(parameters, by_columns)
            _by_address[first.data_ptr()] = stack
        return stack
