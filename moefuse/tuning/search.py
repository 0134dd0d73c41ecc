"""Finding the best tactic in a few races, one field at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from moefuse.runtime.candidates import AnyTactic, Family

# Times the tactics side by side, in microseconds. It leaves out those that cannot be used.
Race = Callable[[Sequence[AnyTactic]], dict[AnyTactic, float]]

WORTH_SEARCHING = 1.25  # a family that starts further behind the best than this is dropped
STEP_GAIN = 0.005  # a smaller gain is taken for noise
CLEAR_WIN = 0.02


class Outcome(NamedTuple):
    tactic: AnyTactic | None  # None if the default stays
    default_us: float
    best_us: float


def _descend(family: Family, tactic: AnyTactic, race: Race) -> AnyTactic:
    for field in family.choices:
        times = race([tactic, *family.varied(tactic, field)])
        best = min(times, key=times.__getitem__)
        if times[best] < (1 - STEP_GAIN) * times[tactic]:
            tactic = best
    return tactic


def search(default: AnyTactic, families: Sequence[Family], race: Race) -> Outcome:
    starts = [family.start(default) for family in families]
    times = race([default, *starts])
    limit = WORTH_SEARCHING * min(times.values())
    finalists = [
        _descend(family, tactic, race)
        for family, tactic in zip(families, starts, strict=True)
        if tactic in times and times[tactic] <= limit
    ]
    times = race([default, *finalists])
    best = min(times, key=times.__getitem__)
    # The least of many noisy times is too low, so the winner has to win again.
    times = race([default, best])
    if times[best] < (1 - CLEAR_WIN) * times[default]:
        return Outcome(best, times[default], times[best])
    return Outcome(None, times[default], times[default])
