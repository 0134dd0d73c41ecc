"""All that a call's tactic depends on, and the tactic that it gets without a table."""

from dataclasses import replace
from typing import NamedTuple

from moefuse.codegen.cuda.formats import suits_formats
from moefuse.ir.device import Device
from moefuse.ir.invariance import tiles_agree
from moefuse.ir.layout import Layouts
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.strategy import Schedule, Sharing, Target
from moefuse.ir.tactic import Shrink, Tactic
from moefuse.runtime import cooperative, hopper, shrinking
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import tf32_allowed
from moefuse.runtime.tactics import default_tactic, with_shared

FIXED_ROWS_PER_EXPERT = 32  # tiles that must serve every token count are those for this many


class Case(NamedTuple):
    plan: Plan
    layouts: Layouts
    gpu: Device
    tokens: int

    @property
    def tf32(self) -> bool:
        return tf32_allowed(self.plan.spec.dtype)

    @property
    def suits_hopper_gemm(self) -> bool:
        plan = self.plan
        # A folded shared expert needs Triton's GEMM, and the two languages round differently.
        may_fold = plan.options.batch_invariant and any(
            regime.sharing is Sharing.FOLD for regime in plan.regimes
        )
        return (
            plan.options.target != Target.TRITON
            and not (may_fold or self.has_fixed_tiles)
            and hopper.suits_call(plan.spec, self.layouts, self.regime, self.gpu)
        )

    @property
    def has_fixed_tiles(self) -> bool:
        """The result must be batch-invariant, and other tiles might round otherwise."""
        plan = self.plan
        return plan.options.batch_invariant and (
            interpreting() or not tiles_agree(plan.spec, self.gpu)
        )

    @property
    def regime(self) -> Regime:
        regime = self.plan.regime(self.tokens)
        if self.has_fixed_tiles:  # the plan may be one for another GPU
            return replace(regime, schedule=self.plan.regimes[0].schedule)
        return regime

    @property
    def may_be_cooperative(self) -> bool:
        """Whether the options allow the CUDA slot kernel. That always folds a shared expert."""
        spec, target, regime = self.plan.spec, self.plan.options.target, self.regime
        allowed = target == Target.CUDA or (target is None and regime.sharing != Sharing.OVERLAP)
        suits = cooperative.suits_layer(spec, self.gpu) and suits_formats(spec, self.layouts)
        return allowed and regime.schedule is Schedule.SLOT and suits

    @property
    def shrinks(self) -> list[Shrink]:
        """The default first. There are none without LoRA."""
        spec, regime = self.plan.spec, self.regime
        if not spec.branches:
            return []
        preferred = shrinking.preferred(spec, self.layouts, regime, self.tokens)
        tiles = [preferred, *shrinking.legal(regime)]
        if self.plan.options.batch_invariant:
            tiles = [shrinking.ONE_TILE]
        return [shrinking.fit(each, spec, self.layouts, self.gpu) for each in tiles]

    @property
    def default(self) -> Tactic:
        return replace(self._default_gemms(), shrink=next(iter(self.shrinks), None))

    def _default_gemms(self) -> Tactic:
        spec, regime = self.plan.spec, self.regime
        forced = self.plan.options.target == Target.CUDA
        if self.may_be_cooperative and (forced or cooperative.is_quickest(spec, self.gpu)):
            return self.complete(cooperative.own_tactic(spec, self.layouts, self.gpu, self.tokens))
        if self.suits_hopper_gemm:
            return self.complete(hopper.own_tactic(spec, regime, self.gpu, self.tokens))
        if forced and not interpreting():
            advice = "Codes must lie along their rows, and zero points be integers"
            advice = advice if spec.is_quantized else "Add schedule='slot'"
            raise ValueError(
                f"target='cuda' has no {regime.schedule} kernels for this call: they need an sm_90 "
                f"GPU, and weights whose rows are aligned to 16 bytes. {advice}"
            )
        tactic = default_tactic(spec, self.layouts, regime, self.gpu, self.tokens, self.tf32)
        if self.has_fixed_tiles:
            tokens = -(-FIXED_ROWS_PER_EXPERT * spec.experts // spec.top_k)
            regime = replace(regime, sharing=regime.sharing and Sharing.FOLD)
            fixed = default_tactic(spec, self.layouts, regime, self.gpu, tokens, self.tf32)
            return replace(
                fixed, dependent_launch=tactic.dependent_launch, precount=tactic.precount
            )
        return tactic

    def complete(self, tactic: Tactic) -> Tactic:
        """Candidates and stored tactics are those of the routed experts alone."""
        if self.regime.schedule is Schedule.SLOT and tactic.target is Target.CUDA:
            return cooperative.with_shared(tactic, self.plan.spec, self.layouts)
        return with_shared(tactic, self.plan.spec, self.layouts, self.regime, self.gpu, self.tokens)
