"""The one pass over all the logits, which every processor shares."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.vocabulary import LARGEST, Logits, by_group, logits_at, tile_of_row


@triton.jit
def survey_groups(rows: Logits, moments: tl.tensor, program: tl.tensor, tile: tl.constexpr) -> None:
    """`moments`, if wanted, are the sums of d * exp(d), where d = logit - the group's maximum."""
    row, group, token = tile_of_row(rows, program, tile)
    logit = logits_at(rows, row, token, token < rows.size)
    maxima, exists = tl.max(logit, 1), group < rows.groups
    tl.store(by_group(rows.maxima, rows, row) + group, maxima, exists)
    if not rows.greedy:
        distance = logit - tl.maximum(maxima, -LARGEST)[:, None]
        mass = tl.exp(distance)
        tl.store(by_group(rows.sums, rows, row) + group, tl.sum(mass, 1), exists)
        if moments is not None:
            moment = tl.sum(tl.where(mass > 0, distance * mass, 0.0), 1)
            tl.store(by_group(moments, rows, row) + group, moment, exists)
