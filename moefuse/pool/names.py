"""From the names in an adapter's file to the model's, which transformers may since have changed."""

from typing import Any, NamedTuple

from peft.import_utils import is_transformers_ge_v5
from torch.nn import Module
from transformers import PreTrainedModel

from moefuse.quantization.stack import QuantizedStack

# The conversions that stack the experts, and at most join the rows of their projections.
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Place(NamedTuple):
    """Where a saved weight is: a whole parameter, or a part of one expert's rows in a stack."""

    parameter: str
    expert: int | None = None
    part: int = 0
    parts: int = 1


def _conversion_rules(model: Module) -> list[Any]:
    """Those by which transformers 5 loads a checkpoint that 4 saved."""
    if not (is_transformers_ge_v5 and isinstance(model, PreTrainedModel)):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


class Names:
    def __init__(self, model: Module) -> None:
        self.modules = dict(model.named_modules())
        self.parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
        self.parameters |= {p: m for p, m in self.modules.items() if isinstance(m, QuantizedStack)}
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."
        rules = _conversion_rules(model)
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]

    def _among(self, known: dict[str, Any], name: str) -> str | None:
        """The adapter may have been trained with a head on the model, or without."""
        spellings = (name, self._prefix + name, name.removeprefix(self._prefix))
        return next((each for each in spellings if each in known), None)

    def _renamed(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        return name

    def own_parameters(self, module: str) -> list[str]:
        """In the order in which PEFT wraps them. A module that is gone had one weight."""
        path = self._among(self.modules, module)
        path = path or self._among(self.modules, self._renamed(f"{module}.").removesuffix("."))
        if not path:
            return ["weight"]
        owner = self.modules[path]
        own = [name for name, _ in owner.named_parameters(recurse=False)]
        own += [name for name, child in owner.named_children() if isinstance(child, QuantizedStack)]
        return own or ["weight"]

    def is_converted(self, saved: str) -> bool:
        """Whether older releases held it in another form."""
        return any(rule.rename_source_key(self._renamed(saved))[1] for rule in self._converters)

    def place(self, saved: str) -> Place | None:
        if parameter := self._among(self.parameters, saved):
            return Place(parameter)
        renamed = self._renamed(saved)
        for rule in self._converters:
            converted, source = rule.rename_source_key(renamed)
            if source and (parameter := self._among(self.parameters, converted)):
                steps = [(type(op).__name__, getattr(op, "dim", None)) for op in rule.operations]
                if steps not in _STACKINGS:
                    raise ValueError(
                        f"`{saved}` is now in `{parameter}`, in a form we cannot adapt"
                    )
                expert = [int(word) for word in saved.split(".") if word.isdecimal()][-1]
                sources = rule.source_patterns
                return Place(parameter, expert, sources.index(source), len(sources))
        parameter = self._among(self.parameters, renamed)
        return Place(parameter) if parameter else None
