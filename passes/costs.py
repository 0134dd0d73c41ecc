"""Bytes, FLOPs and time of each way to run a layer, as expressions of the token count.

The constants were fitted on an H100. They only have to rank the schedules.
"""

from typing import NamedTuple

import sympy

from moefuse.ir.device import Device
from moefuse.ir.sizes import T
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule, Sharing, Strategy

LAUNCH_US = 2.0
FORK_US = 3.0  # to leave for a side stream and to come back
OVERLAPPED_SHARE = 0.9  # of its arithmetic; the rest fills the gaps of the main stream
TRANSPOSED_SLOT_BANDWIDTH = 0.5  # its programs then read short pieces of many rows


class Traits(NamedTuple):
    start_us: float  # launches, the sort, and the ramp of each kernel
    tile_rows: int  # an expert's rows are padded to this height
    bandwidth: float  # the share of the peak that it reaches
    arithmetic: float


TRAITS = {
    Schedule.SLOT: Traits(start_us=2.0, tile_rows=1, bandwidth=0.93, arithmetic=0.02),
    Schedule.THIN: Traits(start_us=9.0, tile_rows=16, bandwidth=0.93, arithmetic=0.19),
    Schedule.WIDE: Traits(start_us=12.0, tile_rows=128, bandwidth=0.90, arithmetic=0.65),
}


def experts_hit(spec: MoeSpec) -> sympy.Expr:
    """The expected number, if each token chooses evenly."""
    missed_by_one_token = max(0.0, 1 - spec.top_k / spec.experts)
    return spec.experts * (1 - sympy.Float(missed_by_one_token) ** T)


def flops(spec: MoeSpec, schedule: Schedule) -> sympy.Expr:
    rows = sympy.Max(T * spec.top_k, experts_hit(spec) * TRAITS[schedule].tile_rows, evaluate=False)
    return 2 * rows * spec.weights_per_expert


def weight_bytes(spec: MoeSpec, schedule: Schedule) -> sympy.Expr:
    reads = T * spec.top_k if schedule is Schedule.SLOT else experts_hit(spec)
    return reads * spec.bytes_per_expert


def finalize_work(spec: MoeSpec, finalize: Finalize) -> tuple[int, sympy.Expr]:
    """The launches and the bytes that summing the slots adds."""
    outputs = T * spec.out_features
    if finalize is Finalize.OWNED:
        return 0, outputs * spec.out_dtype.itemsize
    if finalize is Finalize.SEPARATE:
        return 1, outputs * (2 * spec.top_k * spec.dtype.itemsize + spec.out_dtype.itemsize)
    zero_and_add = 4 + 2 * 4 * spec.top_k  # an atomic add reads and writes
    if spec.is_plain_fp32_sum:
        return 1, outputs * zero_and_add
    return 2, outputs * (zero_and_add + 4 + spec.out_dtype.itemsize)


def _multiplying(spec: MoeSpec, device: Device, schedule: Schedule) -> sympy.Expr:
    # The slot schedule uses no tensor cores, so its rate does not depend on the dtype.
    peak = device.flops_per_us if schedule is Schedule.SLOT else device.matrix_rate(spec.dtype)
    return flops(spec, schedule) / (peak * TRAITS[schedule].arithmetic)


def microseconds(spec: MoeSpec, device: Device, transposed: bool, strategy: Strategy) -> sympy.Expr:
    schedule, finalize, sharing = strategy
    traits = TRAITS[schedule]
    if transposed and schedule is Schedule.SLOT:
        traits = traits._replace(bandwidth=TRANSPOSED_SLOT_BANDWIDTH)
    launches, finalize_bytes = finalize_work(spec, finalize)
    fixed = traits.start_us + LAUNCH_US * launches
    streamed, multiplying = weight_bytes(spec, schedule), _multiplying(spec, device, schedule)
    if spec.shared:
        # Folded, it takes the tiles of the routed experts. On a side stream it has its own.
        has_own_tiles = sharing is Sharing.OVERLAP and schedule is not Schedule.SLOT
        forms = [Schedule.THIN, Schedule.WIDE] if has_own_tiles else [schedule]
        streamed += weight_bytes(spec.shared, schedule)
        times = [_multiplying(spec.shared, device, form) for form in forms]
        multiplying += sympy.Min(*times, evaluate=False) * (
            OVERLAPPED_SHARE if has_own_tiles else 1
        )
        fixed += FORK_US if sharing is Sharing.OVERLAP else 0
    streaming = streamed / (device.bytes_per_us * traits.bandwidth)
    overlapped = sympy.Max(streaming, multiplying, evaluate=False)
    return fixed + overlapped + finalize_bytes / device.bytes_per_us
