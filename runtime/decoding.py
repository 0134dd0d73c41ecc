"""Running a step of decoding on generated kernels."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from moefuse.codegen.decoding import StepCall, lower
from moefuse.codegen.decoding.call import stride_name
from moefuse.codegen.launch import Kernel
from moefuse.ir.decoding.step import Sizes, Step
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import ALIGNMENT, Layout
from moefuse.ir.sizes import power_of_two
from moefuse.ir.strategy import Target
from moefuse.runtime.launcher import CallLauncher, Work
from moefuse.runtime.loader import interpreting
from moefuse.runtime.workspace import in_a_row


def needs_copy_for(step: Step, name: str, tensor: Tensor) -> bool:
    if step.inputs[name].strided:
        return tensor.dim() > 0 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    return not tensor.is_contiguous()


@functools.cache
def _lowered(call: StepCall) -> list[Kernel]:
    return lower(call.step, call)


def step_kernels(
    step: Step,
    tensors: Mapping[str, Tensor],
    gpu: Device,
    address: Callable[[Tensor], int] = Tensor.data_ptr,
    may_use_cuda: bool = True,
) -> list[Kernel]:
    def layout(name: str, tensor: Tensor) -> Layout:
        strides = tensor.stride()[:-1] if step.inputs[name].strided else ()
        starts = [address(tensor), *(int(stride) * tensor.itemsize for stride in strides)]
        return Layout(tensor.dtype, (), all(start % ALIGNMENT == 0 for start in starts))

    size = step.sizes(tensors)
    fixed, batch = step.fixed(size), power_of_two(max(1, int(size["B"])))
    layouts = tuple((name, layout(name, tensor)) for name, tensor in tensors.items())
    may_use_cuda = may_use_cuda and step.options.target != Target.TRITON
    return _lowered(StepCall(step, fixed, batch, layouts, gpu, may_use_cuda))


def define_step(
    step: Step, numbers: Mapping[str, float], tensors: Mapping[str, Tensor]
) -> list[Tensor]:
    size = step.sizes(tensors)
    made = step.define({**tensors, **numbers}, size)
    return [made[name].to(dtype).contiguous() for name, (dtype, _) in step.results(size).items()]


class StepLauncher(CallLauncher):
    def __init__(self, step: Step, tensors: dict[str, Tensor], numbers: Mapping[str, float]):
        size: Sizes = step.sizes(tensors)
        gpu = describe(next(iter(tensors.values())).device, step.options.arch)
        strides = {
            stride_name(name, dim): stride
            for name, tensor in tensors.items()
            for dim, stride in enumerate(tensor.stride())
        }
        kernels = step_kernels(step, tensors, gpu, may_use_cuda=not interpreting())
        work = Work(kernels, in_a_row(step.buffers(size)), numbers={**size, **strides, **numbers})
        results = {name: (shape, dtype) for name, (dtype, shape) in step.results(size).items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        super().__init__(tensors, shapes, results, [range(size["B"])], lambda _: work, gpu.arch)
