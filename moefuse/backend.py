"""The `torch.compile` backend: Inductor, with the fusion pass ahead of its own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from moefuse import torch_internals
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.runtime.operator import IMPLEMENTATIONS, warn_of_gradients
from moefuse.runtime.step_operator import STEP, run_step

SHORTCUTS = {**IMPLEMENTATIONS, STEP: run_step}


def split_options(
    given: Mapping[str, Any], mode: str | None = None
) -> tuple[Options, dict[str, Any]]:
    """Ours, and Inductor's. `torch.compile` takes a mode or options, so options may hold a mode."""
    given = dict(given)
    mode = given.pop("mode", mode)
    ours = {key: value for key, value in given.items() if key in Options.names()}
    # `deterministic` is an option of both, with the same meaning.
    theirs = {key: value for key, value in given.items() if torch_internals.is_inductor_option(key)}
    if unknown := given.keys() - ours.keys() - theirs.keys():
        raise ValueError(
            f"unknown option {min(unknown)!r}: expected one of {', '.join(Options.names())}, "
            "mode, or an option of Inductor"
        )
    settings = torch_internals.inductor_settings(mode, theirs)
    if settings.get("cpp_wrapper"):
        raise ValueError(
            "cpp_wrapper=True cannot go with moefuse, because Inductor's C++ cannot call its "
            "operators: use mode='reduce-overhead' to cut the host's cost"
        )
    return Options(**ours), settings


class Backend:
    __name__ = "moefuse"

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        ours, settings = split_options(options or {}, mode)
        if torch_internals.outputs_need_gradients(graph):
            warn_of_gradients()
            # That backward cannot be traced, and after the failure Dynamo would skip the frame
            # for good, with or without gradients.
            if any("grouped_mm_fallback" in str(node.target) for node in graph.graph.nodes):
                return graph
            return torch_internals.compile_with_inductor(graph, inputs, settings)
        rewrite = functools.partial(fuse_layers, options=ours)
        return torch_internals.compile_with_inductor(
            graph, inputs, settings, rewrite, repr(ours), SHORTCUTS
        )

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        torch_internals.reset_cuda_graphs()


backend = Backend()
