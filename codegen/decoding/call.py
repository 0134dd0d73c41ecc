"""One kind of call of a step, and what its entry kernels have in common."""

import functools
from dataclasses import dataclass

import torch

from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import EXAMPLE_TOKENS, Entry
from moefuse.ir.decoding.step import Shapes, Step
from moefuse.ir.device import Device
from moefuse.ir.layout import ALIGNMENT, Layout, Layouts


def stride_name(tensor: str, dim: int) -> str:
    return f"{tensor}_stride{dim}"


@dataclass(frozen=True)
class StepCall:
    """A kernel's text holds no varying size and no stride, so those compile nothing new."""

    step: Step
    fixed: tuple[tuple[str, int], ...]
    batch: int  # B, up to a power of two, for choosing tiles
    # Of the inputs. For a strided one, `aligned` covers the start of each row.
    given: tuple[tuple[str, Layout], ...]
    gpu: Device
    may_use_cuda: bool  # the interpreter runs only Triton

    @functools.cached_property
    def size(self) -> dict[str, int]:
        """The fixed ones."""
        return dict(self.fixed)

    @functools.cached_property
    def layouts(self) -> Layouts:
        return dict(self.given)

    @property
    def _example_size(self) -> dict[str, int]:
        return self.size | dict.fromkeys(self.step.varying, EXAMPLE_TOKENS)

    @property
    def _made(self) -> Shapes:
        return self.step.results(self._example_size) | self.step.buffers(self._example_size)

    @functools.cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Of the inputs, the results and the buffers."""
        given = {name: layout.dtype for name, layout in self.layouts.items()}
        return given | {name: dtype for name, (dtype, _) in self._made.items()}

    @property
    def await_inputs(self) -> str:
        return f"await_inputs({self.gpu.has_dependent_launch})"

    def is_aligned(self, name: str) -> bool:
        return name not in self.layouts or self.layouts[name].aligned

    def tensor(self, entry: Entry, name: str) -> str | None:
        """Declare an input, a result or a buffer, if the call has it."""
        if name not in self.dtypes:
            return None
        return entry.pointer(name, self.dtypes[name], self.is_aligned(name))

    def stride(self, entry: Entry, tensor: str, dim: int) -> str:
        """Of a strided input."""
        per_vector = ALIGNMENT // self.dtypes[tensor].itemsize
        hint = f":{per_vector}" if self.is_aligned(tensor) else ""
        return entry.number(stride_name(tensor, dim), f"i64{hint}")

    def number(self, entry: Entry, name: str) -> str:
        """One of the step's numbers, or a varying size."""
        return entry.number(name, "fp32" if self.step.numbers.get(name) is float else "i32")

    def finish(self, entry: Entry, body: str, *, grid: str, warps: int, result: str) -> Kernel:
        """In `grid`, B is `tokens`. Every program of the body must call `await_inputs`."""
        return entry.finish(
            body,
            grid=grid,
            warps=warps,
            dependent_launch=self.gpu.has_dependent_launch,
            examples=self._examples,
            result=result,
            contracts=False,  # each kernel must scale a logit to the same bits
        )

    @functools.cached_property
    def _examples(self) -> dict[str, str]:
        size = self._example_size
        examples = dict.fromkeys(self.step.varying, str(EXAMPLE_TOKENS))
        examples |= {name: repr(kind(1)) for name, kind in self.step.numbers.items()}
        for name, (dtype, shape) in self._made.items():
            examples[name] = f"torch.full({shape}, {int(dtype.is_floating_point)}, dtype={dtype})"
        for name, declared in self.step.inputs.items():
            shape = tuple(size[each] if isinstance(each, str) else each for each in declared.shape)
            dtype = self.dtypes[name]
            maker = "rand" if dtype.is_floating_point else "zeros"
            examples[name] = f"torch.{maker}({shape}, dtype={dtype})"
            examples |= {stride_name(name, n): f"{name}.stride({n})" for n in range(len(shape))}
        return examples


@functools.singledispatch
def lower(step: Step, call: StepCall) -> list[Kernel]:
    raise NotImplementedError(type(step).__name__)
