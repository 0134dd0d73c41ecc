"""Fusing a graph that the user has already captured."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.report import Report
from moefuse.torch_internals import (
    decompositions,
    example_like,
    outside_any_trace,
    tree_map,
)


def _free_sizes(value: Any, traced: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return Dim.AUTO if isinstance(traced, torch.SymInt) else None
    shape = traced.shape if isinstance(traced, torch.Tensor) else [None] * value.dim()
    return {dim: Dim.AUTO for dim, size in enumerate(shape) if type(size) is not int}


def _export(graph: GraphModule, inputs: Sequence[Any] | None) -> ExportedProgram:
    """Sizes stay as free as they were when the graph was traced."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    recorded = [node.meta.get("val", node.meta.get("example_value")) for node in placeholders]
    if inputs is None:
        if any(value is None for value in recorded):
            raise ValueError(
                "example_inputs must be given, because this GraphModule does not record the "
                "shapes of its inputs; got None"
            )
        inputs = recorded
    traced = iter(recorded)
    sizes = tree_map(lambda value: _free_sizes(value, next(traced, None)), tuple(inputs))
    # Dynamo's own modules are lazy, and hide their signature until they have run.
    plain = GraphModule(graph, copy.deepcopy(graph.graph))
    return torch.export.export(plain, tree_map(example_like, tuple(inputs)), dynamic_shapes=sizes)


def fuse(
    graph: GraphModule | ExportedProgram,
    example_inputs: Sequence[Any] | None = None,
    **options: Any,
) -> GraphModule:
    """Give a runnable copy of `graph` with its layers and its sampling fused. Weights are shared.

    A GraphModule needs `example_inputs` unless its placeholders record their shapes. The result's
    `meta["moefuse"]` is the `Report` of what was fused.
    """
    parsed = Options.parse(options)
    if not isinstance(graph, GraphModule | ExportedProgram):
        raise TypeError(
            f"graph must be a GraphModule or an ExportedProgram, got {type(graph).__name__}: "
            'for a module, use torch.compile(model, backend="moefuse")'
        )
    if not isinstance(example_inputs, tuple | list | None):
        raise TypeError(f"example_inputs must be a tuple, got {type(example_inputs).__name__}")
    with outside_any_trace():
        program = graph if isinstance(graph, ExportedProgram) else _export(graph, example_inputs)
        module = program.run_decompositions(dict(decompositions())).module()
    findings = []
    for part in module.modules():
        if isinstance(part, GraphModule):
            findings += fuse_layers(part.graph, parsed)
            part.recompile()
    module.meta["moefuse"] = Report.of(findings)
    return module
