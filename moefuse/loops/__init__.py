"""Python loops over experts, which break the graph, replaced by the fused operator."""

from moefuse.loops.blocks import loops_left_alone, replace_loops

__all__ = ["loops_left_alone", "replace_loops"]
