"""The choices that the runtime makes within a plan."""

from dataclasses import dataclass

from moefuse.ir.sizes import power_of_two
from moefuse.ir.strategy import Target

MIN_TILE_ROWS = 16  # the plan sizes the tile table for this height
MAX_THIN_ROWS = 64
MAX_SPLITS = 16  # the plan sizes the router's logits for this many partial sums
MAX_SHRINK_LANES = 64  # in one program
SLOT_COLUMNS = 256  # the slot schedule shrinks each so many columns of the activation apart
SORT_PROGRAMS = 128  # at most; each one reads the counts of all the others


def sort_bins(experts: int) -> int:
    """Triton's histogram takes a power of two, and at least a warp's worth."""
    return max(32, power_of_two(experts))


def lanes_in_program(lanes: int) -> int:
    """Of a tiled shrink, for each adapter."""
    return min(MAX_SHRINK_LANES, power_of_two(lanes))


@dataclass(frozen=True)
class Tile:
    """How one projection is cut into programs."""

    columns: int  # outputs of one program
    depth: int  # inputs of one step of its loop
    warps: int = 4
    stages: int = 1  # loads in flight: pipeline depth, or the unroll factor of a slot kernel
    tail: int = 0  # an expert's last tile takes this height where its rows fit
    tma: bool = False
    persistent: int = 0  # this many programs loop over the tiles; 0 gives each tile its own
    # Only the CUDA grouped GEMM has these.
    rows: int = 0  # the most in one tile
    read_once: bool = False  # L2 gives up the weights first
    reads_ahead: bool = False  # only the CUDA slot kernel: weights go to L2 a round early


@dataclass(frozen=True)
class Shrink:
    """How the products with LoRA's first factors are cut into programs."""

    rows: int  # 1 takes each slot alone, without tensor cores
    depth: int
    warps: int = 4
    stages: int = 3
    parted: bool = False  # each so many rows of an expert tile have a program of their own
    together: int = 1  # adapters in one pass over the rows
    teams: int = 1  # programs that share the adapters of the same rows


@dataclass(frozen=True)
class Tactic:
    up: Tile
    down: Tile
    rows: int = 1  # the height of an expert tile
    dependent_launch: bool = False  # a kernel starts while the one before it drains
    precount: bool = False  # the sort counts in a launch of its own
    tf32: bool = False
    shared: "Tactic | None" = None  # the shared expert's
    target: Target = Target.TRITON
    contracts: bool = True  # the compiler may round a product and a sum as one, where it likes
    shrink: Shrink | None = None


@dataclass(frozen=True)
class RouterTactic:
    logits: Tile
    rows: int  # tokens in one tile of the projection
    splits: int  # programs that share the sum of each logit
    tokens: int  # in one program of the scoring
    warps: int
    dependent_launch: bool
    tf32: bool
