"""The formats that `quantize` knows by name."""

from typing import NamedTuple

import torch

from moefuse.ir.codes import Code
from moefuse.ir.formats import WHOLE, Format
from moefuse.ops.quantized import FORMATS, Quantized


class Scheme(NamedTuple):
    """The first fields are as in `ops.Quantized`."""

    format: str
    block: tuple[int, int] = (1, WHOLE)
    zeros: bool = False
    smoothed: bool = False
    inputs: str | None = None
    input_block: int | None = None
    static: bool = False  # the inputs have a scale that calibration fixes
    clips: tuple[float, ...] = (1.0,)  # shares of a block's range, of which the best is kept

    @property
    def needs_calibration(self) -> bool:
        return self.smoothed or self.static

    def allocate(
        self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, inputs: int
    ) -> Quantized:
        """A stack to be filled. `inputs` is the number of smoothing vectors and static scales."""
        experts, rows, depth = shape
        code = Code(FORMATS[self.format][0])
        grid = (experts, *Format(code, *self.block).scale_grid(rows, depth))

        def empty(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.empty(sizes, dtype=dtype, device=device)

        return Quantized(
            empty(experts, rows, depth // code.per_byte, dtype=code.dtype),
            empty(*grid, dtype=self._scale_dtype(dtype)),
            self.format,
            self.block,
            zero=empty(*grid, dtype=torch.uint8) if self.zeros else None,
            global_scale=empty(experts) if self.format == "nvfp4" else None,
            smoothing=empty(inputs, depth) if self.smoothed else None,
            inputs=self.inputs,
            input_scale=empty(inputs) if self.static else None,
            input_block=self.input_block,
        )

    def _scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Those of groups are many, so they are narrow."""
        if self.block[0] != 1 or self.block[1] == WHOLE:
            return torch.float32
        usual = torch.float16 if dtype is torch.float16 else torch.bfloat16
        return {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8}.get(self.format, usual)


_GROUP = (1, 128)
_OF_GROUPS = (1.0, 0.95, 0.9, 0.85)
_OF_ROWS = (1.0, 0.92, 0.84, 0.76, 0.68, 0.6)
_OF_NVFP4 = (1.0, 0.92, 1.1, 1.5)  # the last puts the largest weight on 4, where codes lie closer

SCHEMES = {
    "int8": Scheme("int8"),
    "int8-group": Scheme("int8", _GROUP),
    "w8a8": Scheme("int8", smoothed=True, inputs="int8"),
    "fp8": Scheme("fp8", inputs="fp8"),
    "fp8-static": Scheme("fp8", (WHOLE, WHOLE), inputs="fp8", static=True),
    "fp8-block": Scheme("fp8", (128, 128), inputs="fp8", input_block=128),
    "int4": Scheme("int4", _GROUP, zeros=True, clips=_OF_GROUPS),
    "int4-channel": Scheme("int4", clips=_OF_ROWS),
    "int4-awq": Scheme("int4", _GROUP, zeros=True, smoothed=True, clips=_OF_GROUPS),
    "w4a8": Scheme("int4", _GROUP, smoothed=True, inputs="fp8", static=True, clips=_OF_GROUPS),
    "nvfp4": Scheme("nvfp4", (1, 16), clips=_OF_NVFP4),
    "nvfp4-w4a4": Scheme("nvfp4", (1, 16), inputs="nvfp4", static=True, clips=_OF_NVFP4),
    "mxfp4": Scheme("mxfp4", (1, 32), clips=(1.0, 0.5)),
}
