"""The experts' parameters, moved into one tensor."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from moefuse.torch_internals import outside_any_call

_by_address: weakref.WeakValueDictionary[int, "Stack"] = weakref.WeakValueDictionary()


class Stack:
    """`tensor[e]` is the memory of parameter e, so a write to either is a write to both."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        first = parameters[0]
        # As a parameter it has a static shape, and CUDA graphs read it in place.
        tensor = nn.Parameter(first.new_empty(len(parameters), *first.shape), requires_grad=False)
        self.held = held = [tensor]
        self._watchers = []
        for index, parameter in enumerate([] if first.is_meta else parameters):
            # A storage of its own, over the stack's memory: checkpoint writers refuse tensors that
            # share a storage, or write all of it for each of them.
            storage = tensor.untyped_storage()[index * first.nbytes : (index + 1) * first.nbytes]
            parameter.data = first.new_empty(0).set_(storage).view(first.shape).copy_(parameter)
            # Once a parameter moves away, as in `.to()`, this must not keep the memory alive.
            self._watchers.append(weakref.ref(storage, lambda _: held.clear()))

    def holds(self, parameters: Sequence[Tensor]) -> bool:
        def place(tensor: Tensor) -> tuple[object, ...]:
            return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device

        return any(list(map(place, stack)) == list(map(place, parameters)) for stack in self.held)


def stack_of(parameters: Sequence[Tensor]) -> Stack:
    """The stack that they lie in, which is made if there is none."""
    with outside_any_call():
        if parameters[0].is_meta:
            return Stack(parameters)
        stack = _by_address.get(parameters[0].data_ptr())
        if stack is None or not stack.holds(parameters):
            stack = Stack(parameters)
            _by_address[parameters[0].data_ptr()] = stack
        return stack
