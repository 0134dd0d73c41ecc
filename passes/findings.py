"""What became of a layer."""

from dataclasses import dataclass, field

from torch.fx import Node

from moefuse.ir.decoding import StepPlan
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router

AnyPlan = Plan | LinearPlan | StepPlan


@dataclass(frozen=True)
class Finding:
    """A layer or a step of decoding that was fused, with its plan, or skipped, with the reason."""

    kind: str
    module: str
    line: str
    plan: AnyPlan | None = None
    reason: str | None = None
    router: Router | None = None
    notes: tuple[str, ...] = ()  # why a router, a shared expert or a format is not fused with it
    node: Node | None = field(default=None, repr=False, compare=False)
    router_node: Node | None = field(default=None, repr=False, compare=False)  # if it is apart
    norms: tuple[Node, ...] = field(default=(), repr=False, compare=False)  # DoRA's operators

    @property
    def source(self) -> str:
        return self.module or self.line
