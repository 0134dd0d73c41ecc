"""A generated kernel, and what its launch needs to know."""

from typing import NamedTuple

import sympy


class TensorMap(NamedTuple):
    """A TMA descriptor over 16-bit numbers, innermost dimension first."""

    tensor: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all dimensions but the innermost
    box: tuple[int, ...]
    offset: int = 0  # in elements
    swizzle_bytes: int = 128  # or 0, 32 or 64
    promotion_bytes: int = 128  # of each fetch into L2


class CudaLaunch(NamedTuple):
    parameters: tuple[str | int | TensorMap, ...]  # a name is "tokens", a number's or a tensor's
    blocks: sympy.Expr  # of the token count, and of numbers by name
    threads: int
    shared_bytes: int = 0  # dynamic
    cooperative: bool = False
    dependent_launch: bool = False


class Kernel(NamedTuple):
    name: str
    source: str
    on_side_stream: bool = False
    cuda: CudaLaunch | None = None  # a Triton module holds its own launcher

    @property
    def file_name(self) -> str:
        return f"{self.name}.{'cu' if self.cuda else 'py'}"
