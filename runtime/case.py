"""All that a call's tactic depends on, and the tactic that it gets without a table."""

from dataclasses import replace
from typing import NamedTuple

from moefuse.ir.device import Device
from moefuse.ir.invariance import tiles_agree
from moefuse.ir.layout import Layouts
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.strategy import Sharing
from moefuse.ir.tactic import Tactic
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
    def default(self) -> Tactic:
        spec, regime = self.plan.spec, self.regime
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
        return with_shared(tactic, self.plan.spec, self.layouts, self.regime, self.gpu, self.tokens)
