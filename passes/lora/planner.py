"""What a linear layer with branches costs, fused and unfused, and which base each T gets.

The constants are rough figures for Hopper. They only have to rank the choices.
"""

import functools
import statistics
from collections.abc import Sequence

import sympy
import torch

from moefuse.ir.device import Device
from moefuse.ir.linear import Base, LinearPlan, LinearRegime, LinearSpec, legal_bases
from moefuse.ir.options import Options
from moefuse.ir.sizes import T, as_function
from moefuse.passes.costs import LAUNCH_US
from moefuse.passes.planner import crossovers

BANDWIDTH = 0.85  # these three are shares of the peak
LIBRARY_ARITHMETIC = 0.78
BRANCH_ARITHMETIC = 0.35
SPLIT_PRODUCTS = 3  # of bf16 numbers, for one product of wider ones
NARROWEST_TILE = 32 + 64  # its rows and columns
PROCESSOR_BYTES_PER_US = 90e3
LATE_START_US = 2.0  # a fused base starts only once the shrink has
SHRINK_US = 5.0  # its few programs' latency, unless the base hides it
PARTIAL_PASSES = 20  # partial sums cost as much as so many passes over an fp32 result


def _product(device: Device, inputs: int, outputs: int, itemsize: int, rate: float) -> sympy.Expr:
    moved = itemsize * (inputs * outputs + T * (inputs + outputs))
    times = moved / (device.bytes_per_us * BANDWIDTH), 2 * T * inputs * outputs / rate
    return sympy.Max(*times, evaluate=False)


def _own_arithmetic(spec: LinearSpec, device: Device) -> float:
    """The share of the peak that the generated product reaches."""
    if spec.dtype is torch.float32 or spec.inputs % 8:  # no tensor cores, or no wide loads
        return 0.4
    return 0.76 if device.arch // 10 == 9 else 0.65


def fused_microseconds(spec: LinearSpec, device: Device, base: Base) -> sympy.Expr:
    peak, itemsize = device.matrix_rate(spec.weight_dtype), spec.weight_dtype.itemsize
    share = LIBRARY_ARITHMETIC if base is Base.LIBRARY else _own_arithmetic(spec, device)
    time = _product(device, spec.inputs, spec.outputs, itemsize, peak * share)
    per_output = T * spec.outputs / device.bytes_per_us
    if base is Base.LIBRARY:
        time += SHRINK_US + 2 * LAUNCH_US + 2 * itemsize * per_output
    elif base is Base.SPLIT:
        time += PARTIAL_PASSES * 4 * per_output
    else:  # however few the outputs, some program walks all the inputs
        alone = spec.inputs * NARROWEST_TILE * itemsize / PROCESSOR_BYTES_PER_US
        time = sympy.Max(time, alone, evaluate=False) + LATE_START_US
    for branch in spec.branches:
        products = SPLIT_PRODUCTS if itemsize < branch.b_dtype.itemsize else 1
        flops = 2 * T * branch.rank * (spec.inputs + spec.outputs) * products
        time += flops / (peak * BRANCH_ARITHMETIC)
    return time + 2 * LAUNCH_US


def unfused_microseconds(spec: LinearSpec, device: Device) -> sympy.Expr:
    """A launch for each product and each cast of x, and one for the sum."""

    def library(inputs: int, outputs: int, dtype: torch.dtype) -> sympy.Expr:
        rate = device.matrix_rate(dtype) * LIBRARY_ARITHMETIC
        return LAUNCH_US + _product(device, inputs, outputs, dtype.itemsize, rate)

    time = library(spec.inputs, spec.outputs, spec.dtype) + LAUNCH_US
    moved = spec.outputs * (spec.dtype.itemsize + spec.out_dtype.itemsize)
    for branch in spec.branches:
        time += SHRINK_US + library(spec.inputs, branch.rank, branch.a_dtype)
        time += library(branch.rank, spec.outputs, branch.b_dtype)
        moved += spec.outputs * branch.b_dtype.itemsize
    for dtype in {branch.a_dtype for branch in spec.branches} - {spec.dtype}:
        time += LAUNCH_US
        moved += spec.inputs * (spec.dtype.itemsize + dtype.itemsize)
    return time + T * moved / device.bytes_per_us


def speedup(plan: LinearPlan, token_counts: Sequence[int]) -> float:
    """What fusing is expected to gain, as a geometric mean."""
    unfused = unfused_microseconds(plan.spec, plan.device)

    def at(tokens: int) -> float:
        fused = fused_microseconds(plan.spec, plan.device, plan.regime(tokens).base)
        return float((unfused / fused).subs(T, tokens))

    return statistics.geometric_mean(map(at, token_counts))


@functools.cache
def plan_linear(spec: LinearSpec, device: Device, options: Options) -> LinearPlan:
    bases = legal_bases(spec, options)
    costs = {base: as_function(fused_microseconds(spec, device, base)) for base in bases}

    def best(tokens: int) -> Base:
        return min(bases, key=lambda base: costs[base](tokens))

    regimes = (LinearRegime(tokens, best(tokens)) for tokens in (1, *crossovers(best)))
    return LinearPlan(spec, device, tuple(regimes), options)
