"""Walk a model, and replace or explain each of its loops over experts."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from moefuse.integrations.peft_layers import is_lora_layer
from moefuse.ir.options import Options
from moefuse.loops.discovery import (
    Sighting,
    has_loop,
    required_parameters,
    seems_to_route,
    sightings,
)
from moefuse.loops.forward import FusedForward, fused_forward, is_wrapped, obstacle_in
from moefuse.loops.probes import Signature
from moefuse.loops.program import Program
from moefuse.loops.proof import Proofs
from moefuse.loops.replica import fingerprint
from moefuse.passes.fusion import Finding

_REACH = 3  # a loop's router is sought in its own module and in the two above it
NOT_PREPARED = "its Python loop over experts breaks the graph: call moefuse.prepare(model) first"
NOT_RUN = (
    "it could not be run on made-up tokens: let its forward need only the tokens, or move the loop "
    "to a module that takes the tokens, their expert ids and their weights"
)
WRAPPED = "its forward is wrapped, as by a device map: prepare the model before that"


class Verdict(NamedTuple):
    path: str  # of the module to replace or to blame
    line: str
    reason: str | None
    call: tuple[Signature, int, Program] | None = None  # a proved one, with the number of experts


def _judge(block: nn.Module, seen: list[Sighting], proofs: Proofs) -> list[Verdict]:
    """The innermost module with a program, so that the Python around it stays live.

    Where Dynamo cannot trace that Python, the modules around it are replaced as well.
    """
    refused: list[Verdict] = []
    for line, reason, experts, entries, recasts in seen:
        proved: list[Verdict] = []
        for path, signature in entries:
            if recasts or not proved:
                module = block.get_submodule(path)
                program = proofs.program(module, signature, experts)
                if isinstance(program, str):
                    reason = program
                else:
                    # The reason against a likelier call stands, until a call shows which it gets.
                    doubt = refused[0].reason if refused else None
                    proved.append(Verdict(path, line, doubt, (signature, experts, program)))
        if proved:
            return proved
        refused += [Verdict("", line, reason)] if line else []
    return refused[:1]


def _lineage(path: str) -> list[str]:
    """The path, then those above it."""
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in range(len(names), -1, -1)]


def _verdicts(model: nn.Module, proofs: Proofs) -> Iterator[Verdict]:
    """For each loop that is not yet replaced."""
    modules = dict(model.named_modules())
    blocks = {path for path, module in modules.items() if fused_forward(module)}
    settled = {above for path in blocks for above in _lineage(path)}
    known: dict[Hashable, list[Verdict] | None] = {}

    def examine(block: nn.Module) -> list[Verdict] | None:
        """None if it is not seen to route tokens. Empty if it does, and a graph can hold it."""
        if (state := fingerprint(block)) not in known:
            seen = sightings(block)
            known[state] = _judge(block, seen, proofs) if seen else None
        return known[state]

    looping = [path for path, module in modules.items() if has_loop(module)]
    for path in sorted(looping, key=lambda each: -len(_lineage(each))):
        if path in settled or blocks.intersection(_lineage(path)):
            continue
        near = [p for p in _lineage(path) if type(modules[p]).forward is not nn.Module.forward]
        near = [p for p in near if not is_lora_layer(modules[p])]
        routers = [p for p in near[:_REACH] if len(required_parameters(modules[p])) == 1]
        # With no router in reach, the module is tried on made-up ids and weights.
        for place in dict.fromkeys([*routers, path]):
            if place not in settled and (verdicts := examine(modules[place])) is not None:
                blocks.add(place)
                settled.update(_lineage(place))
                yield from (v._replace(path=f"{place}.{v.path}".strip(".")) for v in verdicts)
                break
        else:
            if seems_to_route(modules[path]):
                yield Verdict(path, "", NOT_RUN)


def replace_loops(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Make each loop over experts that is proved to be a plain layer run the fused operator.

    Without `options`, the loops that are already replaced keep theirs.
    """
    proofs = Proofs(Options.parse(dict(options or {})))
    for old in filter(None, map(fused_forward, model.modules())):
        if options is not None and old.proofs.options != proofs.options:
            old.renew(proofs)
    for path, line, reason, call in list(_verdicts(model, proofs)):
        if call and not is_wrapped(module := model.get_submodule(path)):
            signature, experts, program = call
            module.forward = forward = FusedForward(
                module, line, signature.widths, experts, proofs, program.projections
            )
            forward.reason = reason
            if not reason:
                forward.bind(signature)


def loops_left_alone(model: nn.Module) -> list[Finding]:
    """The loops over experts that would run as Python, each with the reason."""
    found: dict[str, tuple[str, str | None]] = {}
    for path, line, reason, _ in _verdicts(model, Proofs(Options())):
        wrapped = is_wrapped(model.get_submodule(path))
        found[path] = line, reason or (WRAPPED if wrapped else NOT_PREPARED)
    for path, module in model.named_modules():
        if forward := fused_forward(module):
            found[path] = forward.line, obstacle_in(module) or forward.reason
    # Of modules within one another, the innermost has the last word.
    outer = {above for path in found for above in _lineage(path)[1:]}
    return [
        Finding("moe", path, line, reason=reason)
        for path, (line, reason) in found.items()
        if reason and path not in outer
    ]
