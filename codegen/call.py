"""The kernels of one call: a layer's, and those of the router that is wired to it."""

from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Layer
from moefuse.codegen.router import generate_router
from moefuse.codegen.schedules import generate
from moefuse.ir.tactic import RouterTactic
from moefuse.ir.wiring import Wiring


def generate_routed(layer: Layer, wiring: Wiring, tactic: RouterTactic) -> list[Kernel]:
    """A shared expert needs no routing, so on a side stream it starts along with the router."""
    layouts = wiring.router_layouts(layer.layouts)
    router = generate_router(wiring.router, layouts, tactic, wiring.names)
    return sorted([*router, *generate(layer)], key=lambda kernel: not kernel.on_side_stream)
