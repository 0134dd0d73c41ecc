"""Generated source to something that launches."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import triton
from triton.runtime.cache import get_cache_manager

from moefuse.codegen.assembler import compile_entry, import_file
from moefuse.codegen.module import Kernel


class LoadedKernel(NamedTuple):
    name: str
    bind: Callable[..., tuple[tuple[int, ...], tuple[Any, ...]]]
    entry: Any  # compiled or interpreted; either launches as entry[grid](*arguments)
    on_side_stream: bool

    def launch(self, values: dict[str, Any], stream: int | None) -> None:
        """The interpreter has no stream."""
        grid, arguments = self.bind(**values)
        if stream is None:
            # A GPU overflows, and computes on the unused lanes of a tile, without a warning.
            with numpy.errstate(all="ignore"):
                self.entry[grid](*arguments)
        else:
            self.entry[grid](*arguments, stream=stream)


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def load(kernel: Kernel, arch: int, device_index: int | None) -> LoadedKernel:
    """A compiled kernel binds to the GPU of its first launch, so each GPU loads its own."""
    digest = hashlib.sha256(kernel.source.encode()).hexdigest()
    path = get_cache_manager(digest).put(kernel.source, f"{kernel.name}.py", binary=False)
    module = import_file(Path(path))
    entry = getattr(module, kernel.name) if interpreting() else compile_entry(module, arch)
    return LoadedKernel(kernel.name, module.bind, entry, kernel.on_side_stream)
