"""A struct that binds a hand-written body to one layer, and the value that the entry gives it."""

from dataclasses import dataclass
from dataclasses import field as default

import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, constants
from moefuse.codegen.printer import enclose
from moefuse.ir.layout import Layout


@dataclass
class Record:
    name: str
    members: list[str] = default(default_factory=list)
    known: dict[str, int | bool] = default(default_factory=dict)
    values: dict[str, str] = default(default_factory=dict)

    def constants(self, **values: int | bool) -> None:
        self.known |= values

    def declare(self, *members: str) -> None:
        self.members += members

    def field(self, name: str, kind: str, value: str) -> None:
        self.declare(f"{kind} {name};")
        self.values[name] = value

    def pointer(self, name: str, value: str, dtype: torch.dtype) -> None:
        self.field(name, f"{CUDA_TYPES[dtype]}*", value)

    def stack(self, name: str, data: str, layout: Layout, first_row: int = 0) -> None:
        """Weights or a bias, from `first_row` on."""
        start = f"{data} + {first_row * layout.strides[1]}" if first_row else data
        value = enclose("{", [start, *map(str, layout.strides)], "}")
        self.field(name, f"Stack<{CUDA_TYPES[layout.dtype]}>", value)

    @property
    def definition(self) -> str:
        return constants(self.name, *self.members, **self.known)

    @property
    def value(self) -> str:
        return enclose("{", [f".{name} = {value}" for name, value in self.values.items()], "}")
