"""What the profiler found, as data and as a table."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from moefuse.report import table_text
from moefuse.runtime.candidates import AnyTactic


@dataclass(frozen=True)
class Entry:
    """One layer at one token count. It has no times if it was left as it is."""

    layer: str
    tokens: int
    schedule: str
    path: Path
    tactic: AnyTactic | None = None  # None if the default stays
    default_us: float | None = None
    best_us: float | None = None
    timed: int = 0
    skipped: tuple[str, ...] = ()  # why each of the other candidates was not timed
    note: str = ""

    def cells(self) -> list[str]:
        head = [self.layer, str(self.tokens), self.schedule]
        if self.default_us is None or self.best_us is None:
            return [*head, "", "", "", self.note]
        gain = f"{1 - self.best_us / self.default_us:.1%}" if self.tactic else "none"
        counts = [f"{count} {reason}" for reason, count in Counter(self.skipped).items()]
        tried = ", ".join([f"{self.timed} timed", *counts])
        return [*head, f"{self.default_us:.1f}", f"{self.best_us:.1f}", gain, tried]


@dataclass(frozen=True)
class Tuning:
    entries: list[Entry]
    folder: Path

    def __str__(self) -> str:
        header = ["layer", "tokens", "schedule", "default, us", "best, us", "gain", "candidates"]
        rows = table_text(header, (entry.cells() for entry in self.entries))
        return f"{rows}\n\nThe table is in {self.folder}"

    __repr__ = __str__
