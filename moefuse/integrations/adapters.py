"""How a prepared module of experts gets its LoRA factors, and its adapter ids, on each call.

    for path, projections in adaptable(model).items():   # such as {"gate_up": ..., "down": ...}
        attach(model.get_submodule(path), source)

On every call the module asks `source(tokens)`, with its number of tokens, and gets `Adapters`, or
None to run without any. Dynamo traces the source as part of the model, so it may read tensors and
attributes but no tensor's values. It is copied and pickled with the module, and stays out of its
`state_dict`.

A caller that wraps the module, as PEFT does, may lend it `Adapters` for one call instead, under the
keyword `moefuse_lent`.

Either way the module computes the adapters or raises `CannotFuse`. It never runs without them.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from moefuse.ops.branches import Lora, listed
from moefuse.ops.lowrank import LowRank
from moefuse.ops.planning import CannotFuse

IMPLEMENTATION = "moefuse"  # our name in transformers' experts interface
ATTACHMENT = "moefuse_attachment"  # the attribute that `attach` sets


class Adapters(NamedTuple):
    """As `ops.moe` takes them. The keys of `lora` are those of the module's projections."""

    lora: Lora
    ids: Tensor | None = None  # [tokens], in the order of the rows of the module's input


Source = Callable[[int], Adapters | None]


class Projection(NamedTuple):
    """Weights that factors can be added to."""

    paths: tuple[str, ...]  # within the module: of one parameter, or of one for each expert
    experts: int
    outputs: int
    inputs: int
    transposed: bool  # an expert's matrix is stored as [inputs, outputs]


class _Attachment(NamedTuple):
    source: Source
    check: RemovableHandle


def _asks_the_interface(module: Any) -> bool:
    config = module.config if hasattr(module, "has_gate") else None
    return getattr(config, "_experts_implementation", None) == IMPLEMENTATION


def takes_adapters(module: Module) -> bool:
    """Whether its experts are fused, by transformers' interface or in the place of a loop."""
    return _asks_the_interface(module) or hasattr(module.forward, "projections")


def projections_of(module: Any) -> Mapping[str, Projection]:
    """Empty for a module that takes no adapters."""
    if hasattr(module.forward, "projections") or not _asks_the_interface(module):
        return getattr(module.forward, "projections", {})
    found = {}
    for role in ("gate_up" if module.has_gate else "up", "down"):
        experts, *sizes = getattr(module, name := f"{role}_proj").shape
        outputs, inputs = sizes[::-1] if module.is_transposed else sizes
        found[role] = Projection((name,), experts, outputs, inputs, module.is_transposed)
    return found


def adaptable(model: Module) -> dict[str, Mapping[str, Projection]]:
    """By path, the outermost modules of a prepared model that take adapters."""
    found: dict[str, Mapping[str, Projection]] = {}
    for path, module in model.named_modules():
        if takes_adapters(module) and not any(p == "" or path.startswith(f"{p}.") for p in found):
            found[path] = projections_of(module)
    return found


def unfused_error(module: Module, reason: str) -> CannotFuse:
    return CannotFuse(f"the adapters of {type(module).__name__} need its fused experts: {reason}")


def late_adapters_error(path: str) -> ValueError:
    return ValueError(
        f"PEFT cannot adapt `{path}`, since it is quantised: add the adapter before quantising, "
        "or load it with moefuse.AdapterPool"
    )


def _check_fused(module: Module, args: object = ()) -> None:
    if not takes_adapters(module):
        raise unfused_error(module, "call moefuse.prepare(model)")


def attach(module: Module, source: Source) -> None:
    """In the place of any earlier source."""
    _check_fused(module)
    detach(module)
    # Another experts implementation, chosen later, would know nothing of the source.
    check = module.register_forward_pre_hook(_check_fused)
    setattr(module, ATTACHMENT, _Attachment(source, check))


def detach(module: Module) -> None:
    if attachment := vars(module).pop(ATTACHMENT, None):
        attachment.check.remove()


def combined(module: Module, some: Adapters | None, others: Adapters | None) -> Adapters | None:
    if some is None or others is None:
        return others if some is None else some
    if some.ids is not None or others.ids is not None:
        raise unfused_error(module, "PEFT's adapters cannot go with those of each request")
    lora: dict[str, list[LowRank]] = {}
    for role, branch in (*listed(some.lora, None).each, *listed(others.lora, None).each):
        lora.setdefault(role, []).append(branch)
    return Adapters(lora)


def adapters_for(module: Module, tokens: int, lent: Adapters | None) -> Adapters | None:
    """Those of one call."""
    attachment = getattr(module, ATTACHMENT, None)
    return lent if attachment is None else combined(module, attachment.source(tokens), lent)
