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
    batch_invariant: bool = False  # a token's result has the same bits in any batch
    regimes: str | None = None  # such as "1 slot, 4 thin, 900 wide separate"
    max_workspace_bytes: int | None = None  # a call that needs more runs in chunks of tokens

    def __post_init__(self) -> None:
        for name in ("deterministic", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}")
        limit = self.max_workspace_bytes
        if limit is not None and type(limit) is not int:
            raise TypeError(f"max_workspace_bytes must be an int or None, got {limit!r}")
        if limit is not None and limit < 1:
            raise ValueError(f"max_workspace_bytes must be positive, got {limit}")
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
        pinned = {word for words in self.pinned().values() for word in words}
        if self.batch_invariant:
            self._check_fixed_order(pinned | {self.schedule, self.finalize})

    def _check_fixed_order(self, forced: Collection[str | None]) -> None:
        if not self.deterministic:
            raise ValueError("batch_invariant=True cannot go with deterministic=False")
        for choice in (Schedule.SLOT, Finalize.OWNED, Finalize.SCATTER):
            if choice in forced:
                raise ValueError(
                    f"batch_invariant=True cannot go with '{choice}', which sums in an order of "
                    "its own: it takes the schedules thin and wide, with finalize='separate'"
                )

    def pinned(self) -> dict[int, frozenset[str]]:
        """The choices that `regimes` makes, by the token count from which they hold."""
        if self.regimes is None:
            return {}
        parts = [part.split() for part in str(self.regimes).split(",")]
        firsts = [int(part[0]) for part in parts if len(part) > 1 and part[0].isdecimal()]
        if len(firsts) != len(parts) or firsts != sorted(set(firsts)) or firsts[0] != 1:
            raise ValueError(
                "regimes must list token counts that rise from 1, each with its choices, as in "
                f"'1 slot, 4 thin, 900 wide separate'; got {self.regimes!r}"
            )
        for word in (word for part in parts for word in part[1:]):
            check_choice("a choice in regimes", word, [*Schedule, *Finalize, *Sharing])
        return {int(first): frozenset(words) for first, *words in parts}

    def for_direct_call(self, own: "Options") -> "Options":
        """A call with options of its own keeps them, and also the backend's promise."""
        if own == Options():
            return self
        return dataclasses.replace(own, batch_invariant=self.batch_invariant or own.batch_invariant)

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return dict(dataclasses.asdict(self).items() - dataclasses.asdict(Options()).items())

    @staticmethod
    def names() -> list[str]:
        return [field.name for field in dataclasses.fields(Options)]

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        for key in given:
            check_choice("an option", key, Options.names())
        return Options(**given)
