"""Explain a deep model by tracing one layer of each kind: tracing them all would take minutes."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.overrides import TorchFunctionMode

import moefuse
from moefuse.loops.discovery import required_parameters
from moefuse.loops.forward import fused_forward
from moefuse.passes.fusion import Finding
from moefuse.report import Report
from moefuse.torch_internals import tree_leaves


@dataclass
class Call:
    """One call of a layer."""

    name: str
    layer: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    steps: list[str]  # its torch calls. Layers with the same steps have the same graph.

    @property
    def kind(self) -> tuple[Any, ...]:
        return (type(self.layer), *self.steps)


class _Steps(TorchFunctionMode):
    """Lists torch calls with their constants, their tensors' shapes, and which feeds which."""

    def __init__(self) -> None:
        super().__init__()
        self.listen(None)

    def listen(self, steps: list[str] | None) -> None:
        """`steps` gets the calls from now on. It is None between layers."""
        self.steps = steps
        self.seen: dict[int, tuple[int, Tensor]] = {}  # held, so that no id is used again

    def _sketch(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return type(value) if type(value).__repr__ is object.__repr__ else value  # no addresses
        number, _ = self.seen.setdefault(id(value), (len(self.seen), value))
        return number, value.shape, value.dtype

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.steps is None and function is Tensor.__bool__ and args[0].is_meta:
            return False  # transformers asks if it can do without a mask. Compiled, it never does.
        result = function(*args, **(kwargs or {}))
        if self.steps is not None:
            sketches = [self._sketch(leaf) for leaf in tree_leaves((args, kwargs, result))]
            self.steps.append(f"{getattr(function, '__name__', function)}{sketches}")
        return result


def _layers(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """The members of the outermost lists."""
    for name, child in module.named_children():
        if isinstance(module, ModuleList):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _calls(model: Module, inputs: Mapping[str, Any]) -> list[Call]:
    calls: list[Call] = []
    names, recorder = {layer: name for name, layer in _layers(model)}, _Steps()

    def enter(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(Call(names[layer], layer, args, dict(kwargs), []))
        recorder.listen(calls[-1].steps)

    def leave(*_: object) -> None:
        recorder.listen(None)

    with contextlib.ExitStack() as stack:
        for layer in names:
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(leave))
        try:
            with recorder, torch.compiler.set_stance("force_eager"):
                model(**inputs)  # a layer that fills a cache makes calls that its twins do not
                calls.clear()
                model(**inputs)
        except Exception as failure:
            frames = traceback.extract_tb(failure.__traceback__)
            last = [frame for frame in frames if frame.name == "forward"][-1:] or frames[-1:]
            raise ValueError(
                f"this model does not run on the meta device: {Path(last[0].filename).name}:"
                f"{last[0].lineno} raised {str(failure).partition('. ')[0]!r}"
            ) from failure
    return calls


def _block_calls(model: Any, tokens: int) -> list[Call]:
    """Of each prepared block that takes only the hidden states, with no model around it."""
    x = torch.empty(1, tokens, model.config.hidden_size, dtype=model.dtype, device="meta")
    return [
        Call(name, block, (x,), {}, [str(block)])
        for name, block in model.named_modules()
        if fused_forward(block) or any(hasattr(each, "is_transposed") for each in block.children())
        if len(required_parameters(block)) == 1
    ]


class Layers:
    """The layers that one call of a model on the meta device runs, or else its blocks alone."""

    def __init__(self, model: Module, inputs: Mapping[str, Any]) -> None:
        try:
            self.calls, self.caveat = _calls(model, inputs), ""
        except ValueError as failure:
            self.calls = _block_calls(model, inputs["input_ids"].shape[1])
            self.caveat = f"Only the MoE blocks were traced, because {failure}.\n"
            if not self.calls:
                raise
        self.samples: dict[tuple[Any, ...], Call] = {}
        for call in self.calls:
            self.samples.setdefault(call.kind, call)

    def __str__(self) -> str:
        traced = ", ".join(call.name for call in self.samples.values())
        return (
            f"{self.caveat}A call on text runs {len(self.calls)} layers. Each makes the same torch "
            f"calls as one of these, which were traced: {traced}"
        )

    def explain(self, options: Mapping[str, Any]) -> Report:
        reports = {
            kind: moefuse.explain(call.layer, *call.args, options=options, **call.kwargs)
            for kind, call in self.samples.items()
        }
        findings: list[Finding] = []
        for call in self.calls:
            report, parts = reports[call.kind], dict(call.layer.named_modules())
            for finding in report.fused + report.skipped:
                # After a graph break, a name may start from a module inside the layer.
                inner = [finding.module] if finding.module and finding.module in parts else []
                findings.append(dataclasses.replace(finding, module=".".join([call.name, *inner])))
        return Report.of(findings)

    def dump(self, directory: Path, options: Mapping[str, Any]) -> Report:
        """The graphs are those of the traced layers, and the report covers all."""

        def samples(*calls: tuple[Module, Any, Any]) -> list[Any]:
            return [layer(*args, **kwargs) for layer, args, kwargs in calls]

        calls = [(call.layer, call.args, call.kwargs) for call in self.samples.values()]
        moefuse.dump(samples, calls, directory, options=options)
        report = self.explain(options)
        text = f"{report}\n\n{self}\n"
        (directory.expanduser() / "report.txt").write_text(text, encoding="utf-8")
        return report
