"""The options that users pass to moefuse."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.strategy import Finalize, Schedule, Sharing, Target


def check_choice(argument: str, value: object, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{argument} must be one of {', '.join(choices)}, got {value!r}")


@dataclass(frozen=True)
class Options:
    deterministic: bool = True  # False allows sums whose order varies from call to call
    schedule: str | None = None  # use this schedule at every token count
    finalize: str | None = None  # use this finalize mode at every token count
    arch: str | None = None  # plan for this architecture, whatever holds the tensors
    sharing: str | None = None  # run shared experts this way at every token count
    target: str | None = None  # generate the kernels in this language

    def __post_init__(self) -> None:
        if not isinstance(self.deterministic, bool):
            raise TypeError(f"deterministic must be True or False, got {self.deterministic!r}")
        choices: dict[str, Any] = dict(
            schedule=Schedule,
            finalize=Finalize,
            arch=REFERENCE_DEVICES,
            sharing=Sharing,
            target=Target,
        )
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), allowed)
        forced_both = self.schedule is not None and self.finalize is not None
        if forced_both and (self.schedule == Schedule.SLOT) != (self.finalize == Finalize.OWNED):
            raise ValueError(
                f"schedule={self.schedule!r} cannot run with finalize={self.finalize!r}: "
                "slot goes with owned; thin and wide go with scatter or separate"
            )

    @staticmethod
    def names() -> list[str]:
        return [field.name for field in dataclasses.fields(Options)]

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        for key in given:
            check_choice("an option", key, Options.names())
        return Options(**given)
