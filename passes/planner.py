"""Choose a schedule and a finalize mode for each range of token counts."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from moefuse.ir.chunks import largest_chunk
from moefuse.ir.device import Device
from moefuse.ir.invariance import tiles_agree
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.sizes import as_function
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule, Sharing, Strategy, Target
from moefuse.ir.wiring import Wiring
from moefuse.passes.buffers import pack, required_buffers, router_buffers
from moefuse.passes.costs import microseconds
from moefuse.runtime import cooperative, hopper

# Costs are compared at these token counts, four to an octave, and crossovers bisected between.
SAMPLED_TOKENS = sorted({round(2 ** (step / 4)) for step in range(4 * 20 + 1)})


def _in_cuda(
    strategies: list[Strategy], spec: MoeSpec, device: Device, options: Options
) -> list[Strategy]:
    """Those for which there are CUDA kernels."""
    tiled = hopper.suits_layer(spec, device)
    tiled &= not options.batch_invariant or tiles_agree(spec, device)

    def has_kernels(strategy: Strategy) -> bool:
        if strategy.schedule is Schedule.SLOT:
            return strategy.sharing is not Sharing.OVERLAP and cooperative.suits_layer(spec, device)
        return tiled and hopper.suits_strategy(strategy.finalize, strategy.sharing)

    if left := list(filter(has_kernels, strategies)):
        return left
    others = [f"{name}={value!r}" for name, value in options.changed().items() if name != "target"]
    others += ["LoRA"] if spec.branches else []
    others += ["quantised weights"] if spec.is_quantized else []
    raise ValueError(
        f"target='cuda' cannot go with {', '.join(sorted(others))} for this layer. It has the slot "
        "schedule with sharing='fold' and without LoRA; and on sm_90, for 16-bit layers whose "
        "widths divide by 8, thin and wide with finalize='separate' and sharing='overlap'"
    )


def legal_strategies(spec: MoeSpec, options: Options) -> list[Strategy]:
    # 0 + a + b has the same bits in either order. A third addend makes the order matter.
    may_scatter = spec.top_k <= 2 or not options.deterministic
    if options.finalize == Finalize.SCATTER and not may_scatter:
        raise ValueError(
            f"finalize='scatter' adds a token's {spec.top_k} experts in a varying order: "
            "it needs at most 2 experts per token, or deterministic=False"
        )
    tiled = [Finalize.SEPARATE, Finalize.SCATTER] if may_scatter else [Finalize.SEPARATE]
    strategies = [
        (Schedule.SLOT, Finalize.OWNED),
        *itertools.product([Schedule.THIN, Schedule.WIDE], tiled),
    ]
    if options.batch_invariant:
        strategies = [each for each in strategies if each[1] is Finalize.SEPARATE]
    sharings = [each for each in Sharing if options.sharing in (None, each)]
    return [
        Strategy(schedule, finalize, sharing)
        for schedule, finalize in strategies
        for sharing in (sharings if spec.shared else [None])
        if options.schedule in (None, schedule) and options.finalize in (None, finalize)
    ]


def _pinned(legal: list[Strategy], options: Options) -> dict[int, list[Strategy]]:
    """The strategies that the option `regimes` leaves, from each token count on."""
    left = {1: legal}
    for first, words in options.pinned().items():
        # Where there is no shared expert, any way to share it will do.
        left[first] = [s for s in legal if words <= {*s, *(() if s.sharing else Sharing)}]
        if not left[first]:
            choices = ", ".join(" ".join(filter(None, strategy)) for strategy in legal)
            raise ValueError(
                f"regimes asks for {' '.join(sorted(words))!r} from {first} tokens, but this "
                f"layer and the other options allow only: {choices}"
            )
    return left


def crossovers(best: Callable[[int], object], known: Iterable[int] = ()) -> Iterator[int]:
    """Each token count at which the best strategy differs from the one before."""
    for low, high in itertools.pairwise(sorted({*SAMPLED_TOKENS, *known})):
        while (current := best(low)) != best(high):
            low += bisect.bisect(range(low, high), False, key=lambda t: best(t) != current)
            yield low


def _within_limit(plan: Plan) -> Plan:
    if (limit := plan.options.max_workspace_bytes) is None:
        return plan
    sizes = [(each.first_token, as_function(each.workspace_bytes)) for each in plan.regimes]
    return replace(plan, chunk_tokens=largest_chunk(sizes, limit))


@functools.cache
def make_plan(spec: MoeSpec, device: Device, options: Options, transposed: bool = False) -> Plan:
    """`transposed` says how the weights lie. It affects only speed: a plan suits any layout."""
    legal = legal_strategies(spec, options)
    if options.target == Target.CUDA:
        legal = _in_cuda(legal, spec, device, options)
    if options.batch_invariant and not tiles_agree(spec, device):
        legal = [each for each in legal if each.schedule is legal[0].schedule]
    if options.target != Target.TRITON and cooperative.is_quickest(spec, device):
        transposed = False  # that kernel reads either layout at full speed
    costs = {each: as_function(microseconds(spec, device, transposed, each)) for each in legal}

    pinned = _pinned(legal, options)

    def best(tokens: int) -> Strategy:
        allowed = pinned[max(first for first in pinned if first <= tokens)]
        return min(allowed, key=lambda strategy: costs[strategy](tokens))

    def regime(tokens: int) -> Regime:
        schedule, finalize, sharing = strategy = best(tokens)
        buffers = required_buffers(spec, device.arch, *strategy)
        return Regime(tokens, schedule, finalize, *pack(buffers), sharing)

    regimes = tuple(map(regime, (1, *crossovers(best, pinned))))
    return _within_limit(Plan(spec, device, regimes, options))


@functools.cache
def with_router(plan: Plan, wiring: Wiring) -> Plan:
    """The same strategies, with room in each workspace for the router."""

    def widened(regime: Regime) -> Regime:
        buffers, size = pack([*regime.buffers, *router_buffers(wiring, regime.schedule)])
        return replace(regime, buffers=buffers, workspace_bytes=size)

    return _within_limit(replace(plan, regimes=tuple(map(widened, plan.regimes)), wiring=wiring))
