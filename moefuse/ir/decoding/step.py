"""What all steps of decoding share: declared operands, sizes by name, and a JSON form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import sympy
import torch
from torch import Tensor

from moefuse.ir.device import Device
from moefuse.ir.files import parse
from moefuse.ir.options import Options
from moefuse.ir.serial import FORMAT_VERSION, read_fields, to_data
from moefuse.ir.spec import COMPUTE_DTYPES

INTEGERS = (torch.int32, torch.int64)
FLOATS = (*COMPUTE_DTYPES, torch.float64)

Sizes = Mapping[str, Any]  # ints, or the symbols of torch or of sympy
Shapes = dict[str, tuple[torch.dtype, tuple[Any, ...]]]
Arguments = Mapping[str, Any]  # a step's tensors and numbers, by name


class Input(NamedTuple):
    shape: tuple[int | str, ...]  # a name stands for one size wherever it occurs
    dtypes: tuple[torch.dtype, ...] = INTEGERS
    strided: bool = False  # read in place if its last dimension is dense; else made contiguous


@dataclass(frozen=True, kw_only=True)
class Step:
    """It holds choices only. Sizes and dtypes are those of each call's tensors."""

    kind: ClassVar[str]  # as in a report
    varying: ClassVar[tuple[str, ...]] = ("B",)  # sizes that no kernel holds as constants

    options: Options = field(default_factory=Options)

    @property
    def inputs(self) -> dict[str, Input]:
        """A call whose first input is empty launches nothing, and runs the definition."""
        raise NotImplementedError

    @property
    def numbers(self) -> dict[str, type]:
        """Those that the host passes, as int or float. Kernels take them as arguments."""
        return {}

    def results(self, size: Sizes) -> Shapes:
        raise NotImplementedError

    def buffers(self, size: Sizes) -> Shapes:
        """The workspace."""
        return {}

    def check(self, size: Sizes) -> None:
        """Raise a ValueError for sizes that disagree, or that are past a limit."""

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        """The results, in plain PyTorch."""
        raise NotImplementedError

    def sizes(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Kernels trust their operands, so this checks them."""
        size: dict[str, Any] = {}
        first, device = next((name, tensor.device) for name, tensor in tensors.items())
        for name, (shape, dtypes, _) in self.inputs.items():
            tensor = tensors[name]
            wanted = [size.get(each, each) if isinstance(each, str) else each for each in shape]
            if tensor.dim() == len(shape):
                pairs = zip(shape, tensor.shape, strict=True)
                size = {each: got for each, got in pairs if isinstance(each, str)} | size
            if list(tensor.shape) != [size.get(each, each) for each in shape]:  # type: ignore[arg-type]
                raise ValueError(
                    f"{name} must have shape [{', '.join(map(str, wanted))}], "
                    f"got {list(tensor.shape)}"
                )
            if tensor.dtype not in dtypes:
                allowed = " or ".join(map(str, dtypes))
                raise TypeError(f"{name} must be {allowed}, got {tensor.dtype}")
            if tensor.device != device:
                raise ValueError(f"{name} must be on {device} with {first}, got {tensor.device}")
        self.check(size := size | dict(self.fixed(size)))
        return size

    def fixed(self, size: Sizes) -> tuple[tuple[str, int], ...]:
        """Under a tracer, this makes guards of them."""
        return tuple((name, int(each)) for name, each in size.items() if name not in self.varying)

    def to_json(self, indent: int | None = None) -> str:
        head = {"format": FORMAT_VERSION, "step": type(self).__name__}
        return json.dumps(head | to_data(self), indent=indent)

    @staticmethod
    def from_json(text: str) -> "Step":
        data = parse(text, "this step", FORMAT_VERSION)
        kinds = {kind.__name__: kind for kind in Step.__subclasses__()}
        if (name := data.pop("step", None)) not in kinds:
            raise ValueError(f"a step must be one of {', '.join(kinds)}, got {name!r}")
        return read_fields(kinds[name], data, "this step")


@dataclass(frozen=True)
class StepPlan:
    """A step as a graph calls it."""

    step: Step
    fixed: tuple[tuple[str, int], ...]  # the sizes that its kernels hold as constants
    device: Device

    @property
    def sizes(self) -> dict[str, Any]:
        symbols = {name: sympy.Symbol(name, integer=True) for name in self.step.varying}
        return symbols | dict(self.fixed)

    def to_json(self, indent: int | None = None) -> str:
        return self.step.to_json(indent)


def at_least(least: int, size: Any) -> Any:
    """`max` for any kind of size."""
    return sympy.Max(least, size) if isinstance(size, sympy.Expr) else torch.sym_max(least, size)
