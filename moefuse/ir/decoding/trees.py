"""Draft trees as `paths` [B, D, P]: a root-to-leaf list of node ids in each row, padded with -1."""

import torch
from torch import Tensor

from moefuse.ir.decoding.distribution import check_vocabulary
from moefuse.ir.decoding.step import Input, Sizes
from moefuse.ir.spec import COMPUTE_DTYPES

MAX_BATCH = 4096
MAX_NODES = 512
MAX_PATH = 16  # so that a tile of the largest tree fits the shared memory of every GPU

PATHS = Input(("B", "D", "P"))
DRAFT_TOKENS = Input(("B", "D-1"))  # node j has the token at j - 1
PER_REQUEST = Input(("B",))
LOGITS = Input(("R", "V"), COMPUTE_DTYPES, strided=True)


def marker(nodes: int) -> int:
    """In a path it follows a node whose children are yet to be chosen."""
    return nodes + 1


def check_trees(size: Sizes, layer_idx: int = 0) -> None:
    if size["B"] > MAX_BATCH:
        raise ValueError(f"a batch can have at most {MAX_BATCH} trees, got {size['B']}")
    if not 2 <= size["D"] <= MAX_NODES:
        raise ValueError(f"paths must have room for 2 to {MAX_NODES} nodes, got {size['D']}")
    if not layer_idx + 2 <= size["P"] <= MAX_PATH:
        raise ValueError(f"paths must have {layer_idx + 2} to {MAX_PATH} columns, got {size['P']}")
    if size.get("D-1", size["D"] - 1) != size["D"] - 1:
        raise ValueError(
            f"trees of {size['D']} nodes have {size['D'] - 1} draft tokens, got {size['D-1']}"
        )


def check_rows(size: Sizes, least: int | torch.SymInt) -> None:
    check_vocabulary(size["V"])
    if size["R"] < least:
        raise ValueError(f"logits must have {least} rows or more, got {size['R']}")


def sums_before(counts: Tensor, dim: int = 0) -> Tensor:
    return counts.cumsum(dim) - counts.long()


def rank_by_depth(nodes: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For some columns of `paths`, of which only the entries that are nodes can be `chosen`.

    Gives which are, the rank of each among the distinct ones of its column, and their number
    [B, 1, columns].
    """
    chosen = chosen & (nodes >= 0) & (nodes < nodes.shape[1])
    index = nodes.long().where(chosen, 0)
    held = torch.zeros_like(index).scatter_reduce(1, index, chosen.long(), "amax")
    return chosen, sums_before(held, 1).gather(1, index), held.sum(1, keepdim=True)


def scattered(values: Tensor, places: Tensor, chosen: Tensor, size: int, rest: int = 0) -> Tensor:
    """[size, ...], with the chosen values at their places."""
    out = values.new_full((size + 1, *values.shape[chosen.dim() :]), rest)
    return out.index_put_((places.where(chosen, size),), values)[:size]
