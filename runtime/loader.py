"""Generated source to something that launches."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import triton
from triton.runtime.cache import get_cache_manager

from moefuse.codegen.assembler import compile_entry, import_file
from moefuse.codegen.launch import Kernel
from moefuse.runtime.driver import CudaFunction, cubin_of


class LoadedKernel(NamedTuple):
    name: str
    run: Callable[[dict[str, Any], int | None], None]
    on_side_stream: bool

    def launch(self, values: dict[str, Any], stream: int | None) -> None:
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


def _load_triton(kernel: Kernel, arch: int) -> Callable[[dict[str, Any], int | None], None]:
    module = _module_of(kernel)
    entry = getattr(module, kernel.name) if interpreting() else compile_entry(module, arch)

    def run(values: dict[str, Any], stream: int | None) -> None:
        grid, arguments = module.bind(**values)
        if stream is None:
            # A GPU overflows, and computes on the unused lanes of a tile, without a warning.
            with numpy.errstate(all="ignore"):
                entry[grid](*arguments)
        else:
            entry[grid](*arguments, stream=stream)

    return run


def _load_cuda(
    kernel: Kernel, arch: int, device_index: int
) -> Callable[[dict[str, Any], int | None], None]:
    function = CudaFunction(kernel, arch, device_index)

    def run(values: dict[str, Any], stream: int | None) -> None:
        numbers = {n: each if type(each) is int else each.data_ptr() for n, each in values.items()}
        function(numbers, stream or 0)

    return run


@functools.cache
def load(kernel: Kernel, arch: int, device_index: int | None) -> LoadedKernel:
    """A compiled kernel binds to the GPU of its first launch, so each GPU loads its own."""
    run = _load_cuda(kernel, arch, device_index or 0) if kernel.cuda else _load_triton(kernel, arch)
    return LoadedKernel(kernel.name, run, kernel.on_side_stream)
