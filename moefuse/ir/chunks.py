"""Cutting a call into chunks of tokens, so that its workspace stays within a limit."""

import bisect
import math
from collections.abc import Callable, Sequence

from moefuse.ir.layout import ALIGNMENT
from moefuse.ir.spec import MAX_SLOTS

GRAIN = ALIGNMENT  # this many rows fill whole aligned units, whatever their width and dtype


def largest_chunk(sizes: Sequence[tuple[int, Callable[[int], int]]], limit: int) -> int:
    """The most tokens, in whole grains, up to which every count's workspace fits.

    `sizes` holds the first count of each range, and the workspace there, which never shrinks.
    """
    ends = [*(first for first, _ in sizes[1:]), MAX_SLOTS + 1]
    ranges = [(range(first, end), size) for (first, size), end in zip(sizes, ends, strict=True)]
    least = max(size(min(counts[-1], GRAIN)) for counts, size in ranges if counts[0] <= GRAIN)
    if limit < least:
        raise ValueError(
            f"max_workspace_bytes must be at least {least} for this layer, which is what its "
            f"smallest chunk of {GRAIN} tokens takes; got {limit}"
        )
    for counts, size in ranges:
        if (fitting := bisect.bisect(counts, limit, key=size)) < len(counts):
            return (counts[fitting] - 1) // GRAIN * GRAIN
    return MAX_SLOTS


def split(tokens: int, most: int | None) -> list[range]:
    """The fewest chunks. They are alike in size, but for the last."""
    if not tokens:
        return []
    chunks = math.ceil(tokens / (most or tokens))
    size = GRAIN * math.ceil(tokens / (chunks * GRAIN))
    return [range(start, min(start + size, tokens)) for start in range(0, tokens, size)]
