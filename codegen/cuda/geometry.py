"""How a tile of Hopper's grouped GEMM fills shared memory. `layout.cuh` asserts that it fits."""

import math
from typing import NamedTuple

from moefuse.codegen.cuda.formats import is_grouped
from moefuse.codegen.layer import Layer
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.formats import BYTE_PRODUCT_BLOCK, WHOLE, Format, Rounding
from moefuse.ir.plan import Regime, Stage
from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.ir.tactic import MIN_TILE_ROWS, Tile

LINE_BYTES = 128  # that shared memory swizzles
GROUP_ROWS = 128  # weight rows that four warps multiply
CONTROL_BYTES = 512
WARP_STAGING_BYTES = 512 + 128  # sixteen rows of its outputs, and their largest sizes twice
SHARED_BYTES = REFERENCE_DEVICES["sm_90"].shared_bytes


class Geometry(NamedTuple):
    """Of one projection."""

    depth: int
    stores_by_tma: bool
    format: Format | None = None
    multiplies_codes: bool = False

    @staticmethod
    def of(spec: MoeSpec, stage: Stage, regime: Regime) -> "Geometry":
        as_codes = regime.has_buffer(f"{stage}_row_scales")
        return Geometry(
            spec.stack_size(stage)[1], stage is Stage.DOWN, spec.format_of(stage), as_codes
        )

    @property
    def decodes(self) -> bool:
        return self.format is not None and not self.multiplies_codes

    @property
    def is_grouped(self) -> bool:
        return self.format is not None and is_grouped(
            self.format, self.depth, self.multiplies_codes
        )

    @property
    def scales_sums(self) -> bool:
        """By a row's scale, a global one, or the power of two that decoding floats leaves over."""
        if self.format is None:
            return False
        decodes_floats = self.decodes and not self.format.code.is_integer
        return decodes_floats or bool(self.format.global_scales) or not self.is_grouped

    @property
    def slice_depth(self) -> int:
        """That of a line of inputs."""
        return LINE_BYTES if self.multiplies_codes else LINE_BYTES // 2

    def weight_bytes(self, depth: int) -> int:
        return depth // self.format.code.per_byte if self.format else 2 * depth

    def groups(self, tile: Tile) -> int:
        """The scales of each weight row in a stage."""
        if not (self.format and self.is_grouped):
            return 0
        block = self.slice_depth if self.multiplies_codes else self.format.block_depth
        return 1 if block == WHOLE else tile.depth // math.gcd(block, tile.depth)

    def scale_bytes(self, tile: Tile) -> int:
        """In a stage."""
        is_wide = self.multiplies_codes or (self.format and self.format.zeros)
        of_inputs = max(1, self.groups(tile)) * tile.rows * self.multiplies_codes
        return (4 if is_wide else 2) * tile.columns * self.groups(tile) + 4 * of_inputs

    def spare_bytes(self, tile: Tile) -> int:
        """What the stages leave for outputs."""
        rows = tile.rows * LINE_BYTES * tile.depth // self.slice_depth
        stage = tile.columns * self.weight_bytes(tile.depth) + rows + self.scale_bytes(tile)
        return SHARED_BYTES - CONTROL_BYTES - tile.stages * stage

    def fits(self, tile: Tile) -> bool:
        """With room for one piece of the outputs."""
        by_tma, by_warps = 2 * MIN_TILE_ROWS * tile.columns, WARP_STAGING_BYTES * tile.warps
        return self.spare_bytes(tile) >= (
            by_warps if self.format and not self.stores_by_tma else by_tma
        )

    def staging(self, tile: Tile) -> tuple[int, int]:
        """The rows in one piece of the outputs, and the bytes of all the pieces."""
        if not self.stores_by_tma:
            return MIN_TILE_ROWS, WARP_STAGING_BYTES * tile.warps
        room = self.spare_bytes(tile) // (2 * tile.columns)
        rows = tile.rows if room >= tile.rows else 32 if room >= 64 else MIN_TILE_ROWS
        return rows, 2 * tile.columns * rows * min(room // rows, max(2, tile.rows // rows))


def may_round_outputs(layer: Layer, rounding: Rounding | None) -> bool:
    """Whether the up projection's lanes hold all that one scale of the next depends on."""
    if layer.layouts["up"].transposed:
        return False
    if rounding and rounding.block == BYTE_PRODUCT_BLOCK:
        is_gated = layer.spec.pairing is not Pairing.NONE
        return is_gated and layer.tactic.up.columns == 2 * BYTE_PRODUCT_BLOCK
    return not rounding or rounding.is_static or rounding.block != WHOLE
