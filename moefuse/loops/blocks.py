"""Walk a model, and replace or explain each of its loops over experts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from moefuse.ir.options import Options
from moefuse.loops.discovery import Sighting, has_loop, required_parameters, sightings
from moefuse.loops.forward import FusedForward, obstacle_in
from moefuse.loops.probes import Choice, Rows, Signature
from moefuse.loops.proof import Proofs
from moefuse.loops.replica import fingerprint
from moefuse.passes.fusion import Finding

_REACH = 3  # a loop's router is sought in its own module and in the two above it
NOT_PREPARED = "its Python loop over experts breaks the graph: call moefuse.prepare(model) first"


class Verdict(NamedTuple):
    path: str  # of the module to replace or to blame, within the block
    line: str
    reason: str | None
    signature: Signature | None = None
    choice: Choice | None = None


def _judge(block: nn.Module, seen: list[Sighting], proofs: Proofs) -> Verdict:
    """The innermost module with a program, so that the Python around it stays live."""
    refused = []
    for sighting in seen:
        reason = sighting.reason
        for path, signature in sighting.entries:
            module = block.get_submodule(path)
            program = proofs.program(module, fingerprint(module), signature, sighting.choice)
            if not isinstance(program, str):
                return Verdict(path, sighting.line, None, signature, sighting.choice)
            reason = program
        refused.append(Verdict("", sighting.line, reason))
    return refused[0]


def _lineage(path: str) -> list[str]:
    """The path, then those above it."""
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in range(len(names), -1, -1)]


def _is_prepared(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), FusedForward)


def _verdicts(model: nn.Module, proofs: Proofs) -> Iterator[Verdict]:
    """For each loop that is not yet replaced. Paths are within the model."""
    modules = dict(model.named_modules())
    blocks = {path for path, module in modules.items() if _is_prepared(module)}
    settled = {above for path in blocks for above in _lineage(path)}
    known: dict[object, Verdict | bool] = {}  # True: it routes, and a graph can hold it

    def examine(block: nn.Module) -> Verdict | bool:
        if (state := fingerprint(block)) not in known:
            seen = sightings(block)
            looping = [each for each in seen if each.line]
            known[state] = _judge(block, looping, proofs) if looping else bool(seen)
        return known[state]

    looping = [path for path, module in modules.items() if has_loop(type(module))]
    for path in sorted(looping, key=lambda each: -len(_lineage(each))):
        if path in settled or blocks.intersection(_lineage(path)):
            continue
        near = [p for p in _lineage(path) if type(modules[p]).forward is not nn.Module.forward]
        near = [each for each in near[:_REACH] if each not in settled]
        routers = [each for each in near if len(required_parameters(modules[each])) == 1]
        # With no router in reach, the module is tried on made-up ids and weights.
        for place in dict.fromkeys([*routers, path]):
            if verdict := examine(modules[place]):
                blocks.add(place)
                settled.update(_lineage(place))
                if isinstance(verdict, Verdict):
                    yield verdict._replace(path=f"{place}.{verdict.path}".strip("."))
                break


def _wrapped(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward is wrapped, as by a device map: prepare the model before that"
    return None


def replace_loops(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Make each loop over experts that is proved to be a plain layer run the fused operator.

    Without `options`, the loops that are already replaced keep theirs.
    """
    proofs = Proofs(Options.parse(dict(options or {})))
    for module in filter(_is_prepared, model.modules()):
        if (
            options is not None
            and (old := vars(module)["forward"]).proofs.options != proofs.options
        ):
            vars(module)["forward"] = FusedForward(module, old.line, old.widths, old.choice, proofs)
    for path, line, _, signature, choice in list(_verdicts(model, proofs)):
        module = model.get_submodule(path)
        if signature and choice and not _wrapped(module):
            widths = {
                n: len(each.widths) for n, each in signature.arguments if isinstance(each, Rows)
            }
            forward = vars(module)["forward"] = FusedForward(module, line, widths, choice, proofs)
            if {(type(each), each.device) for each in module.parameters()} == {
                (nn.Parameter, signature.device)
            }:
                forward.bind(signature)


def loops_left_alone(model: nn.Module) -> list[Finding]:
    """The loops over experts that would run as Python, each with the reason."""
    findings = [
        Finding(
            "moe", path, line, reason=reason or _wrapped(model.get_submodule(path)) or NOT_PREPARED
        )
        for path, line, reason, *_ in _verdicts(model, Proofs(Options()))
    ]
    for path, module in model.named_modules():
        if _is_prepared(module) and (
            reason := obstacle_in(module) or vars(module)["forward"].reason
        ):
            findings.append(Finding("moe", path, vars(module)["forward"].line, reason=reason))
    return findings
