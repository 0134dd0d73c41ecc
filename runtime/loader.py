"""Generated source to something that launches."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import sympy
import triton
from triton.runtime.cache import get_cache_manager
from triton.tools.tensor_descriptor import TensorDescriptor

from moefuse.codegen.assembler import compile_entry, import_file
from moefuse.codegen.launch import CudaLaunch, Kernel, TensorMap
from moefuse.ir.sizes import T, as_function
from moefuse.runtime.driver import CudaFunction, Launch, cubin_of
from moefuse.runtime.values import Values

SCRATCH_POINTERS = (0, 0)  # Triton's last two parameters, which these kernels do not use
STATIC_SHARED_LIMIT = 48 * 1024


class LoadedKernel(NamedTuple):
    name: str
    run: Callable[[Values, Any], None]
    on_side_stream: bool

    def launch(self, values: Values, stream: int | None) -> None:
        """The interpreter has no stream."""
        self.run(values, stream)


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def _module_of(kernel: Kernel) -> ModuleType:
    """Its file is written afresh, so a damaged one is never read."""
    digest = hashlib.sha256(kernel.source.encode()).hexdigest()
    path = get_cache_manager(digest).put(kernel.source, kernel.file_name, binary=False)
    return import_file(Path(path))


def precompile(kernel: Kernel, arch: int) -> int:
    """Fill the cache, with no GPU. Gives the bytes of shared memory that a launch asks for."""
    if kernel.cuda:
        cubin_of(kernel, arch)
        return kernel.cuda.shared_bytes
    return compile_entry(_module_of(kernel), arch).metadata.shared


class _CudaKernel:
    def __init__(self, kernel: Kernel, arch: int, device_index: int) -> None:
        assert kernel.cuda
        self.kernel, self.shape = kernel, kernel.cuda
        self.sizes = list(sympy.sympify(kernel.cuda.blocks).free_symbols - {T})
        self.blocks = as_function(kernel.cuda.blocks, *self.sizes)
        cubin = cubin_of(kernel, arch)
        self.function = CudaFunction(cubin, kernel.name, self.shape.shared_bytes, device_index)

    def bind(self, example: Values) -> LoadedKernel:
        """For calls with the frame of this one."""
        blocks = self.blocks(
            example.frame.tokens, *(example.frame.numbers[size.name] for size in self.sizes)
        )
        launch = Launch(self.function, self.shape._replace(blocks=blocks), example.frame)
        return LoadedKernel(self.kernel.name, launch, self.kernel.on_side_stream)


class _InterpretedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.module = kernel, _module_of(kernel)
        self.names = inspect.getfullargspec(self.module.bind).args[1:]

    def arguments(self, values: Values) -> tuple[tuple[int, ...], tuple[Any, ...]]:
        """And before them the grid."""
        numbers = values.frame.numbers
        named = [numbers[name] if name in numbers else values[name] for name in self.names]
        return self.module.bind(values.frame.tokens, *named)

    def bind(self, example: Values) -> LoadedKernel:
        return LoadedKernel(self.kernel.name, self._run, self.kernel.on_side_stream)

    def _run(self, values: Values, stream: None) -> None:
        grid, arguments = self.arguments(values)
        # A GPU overflows, and computes on the unused lanes of a tile, without a warning.
        with numpy.errstate(all="ignore"):
            getattr(self.module, self.kernel.name)[grid](*arguments)


class _TritonKernel(_InterpretedKernel):
    """Launched like a CUDA kernel: Triton's launcher would encode each descriptor on each call."""

    def __init__(self, kernel: Kernel, arch: int, device_index: int) -> None:
        super().__init__(kernel)
        compiled = compile_entry(self.module, arch)
        self.metadata = needs = compiled.metadata
        if needs.global_scratch_size or needs.profile_scratch_size:
            raise RuntimeError(f"{kernel.name} needs scratch memory: turn off Triton's profiler")
        prefers_shared = needs.shared > STATIC_SHARED_LIMIT
        self.function = CudaFunction(
            compiled.kernel, needs.name, needs.shared, device_index, prefers_shared
        )

    def bind(self, example: Values) -> LoadedKernel:
        grid, arguments = self.arguments(example)
        shape = CudaLaunch(
            (*self._parameters(arguments), *SCRATCH_POINTERS),
            blocks=grid[0],
            threads=32 * self.metadata.num_warps,
            shared_bytes=self.metadata.shared,
            dependent_launch=self.metadata.launch_pdl,
        )
        launch = Launch(self.function, shape, example.frame)
        return LoadedKernel(self.kernel.name, launch, self.kernel.on_side_stream)

    def _parameters(self, arguments: tuple[Any, ...]) -> Iterator[str | int | TensorMap]:
        """A descriptor is passed as its map, its sizes and its strides."""
        encodings = iter(self.metadata.tensordesc_meta or ())
        for name, given in zip(self.module.SIGNATURE, arguments, strict=True):
            if isinstance(given, TensorDescriptor):
                encoding = next(encodings)
                shape, strides = tuple(given.shape)[::-1], tuple(given.strides)[-2::-1]
                box, swizzle = tuple(encoding["block_size"])[::-1], encoding["swizzle"]
                yield TensorMap(name, shape, strides, box, 0, swizzle and 16 << swizzle, 128)
                yield from (*given.shape, *given.strides)
            else:
                yield given if isinstance(given, int) else name


@functools.cache
def load(kernel: Kernel, arch: int, device_index: int | None) -> _CudaKernel | _InterpretedKernel:
    """This compiles it. The GPU is not touched until it is bound."""
    if kernel.cuda:
        return _CudaKernel(kernel, arch, device_index or 0)
    if interpreting():
        return _InterpretedKernel(kernel)
    return _TritonKernel(kernel, arch, device_index or 0)
