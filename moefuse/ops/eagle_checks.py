"""What is wrong with the arguments of the EAGLE operators.

The `check_` functions are those of `check=True`. They read on the host, and trust only shapes.
"""

import operator
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.ir.decoding.eagle_dynamic import pool_size
from moefuse.ir.decoding.trees import MAX_PATH, marker

Given = Mapping[str, Any]


class Tree(NamedTuple):
    depths: dict[int, int]  # by node
    non_leaves: Counter[int]  # by depth

    def drafts_down_to(self, depth: int) -> int:
        return sum(0 < each <= depth for each in self.depths.values())


def count(name: str, value: Any, least: int, most: int) -> int:
    """Under Dynamo this also makes a constant of it."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be {least} to {most}, got {value}")
    return operator.index(value)


def layer_of(layer_idx: int, num_layers: int) -> tuple[int, int]:
    layers = count("num_layers", num_layers, 1, MAX_PATH)
    return count("layer_idx", layer_idx, 0, layers - 1), layers


def _read_tree(name: str, rows: list[list[int]]) -> Tree:
    places: dict[int, tuple[int, int]] = {}  # each node's depth and parent
    non_leaves: set[int] = set()
    for index, row in enumerate(rows):
        path, where = list(takewhile(lambda node: node != -1, row)), f"{name}[{index}] = {row}"
        if set(row[len(path) :]) - {-1}:
            raise ValueError(f"{where} goes on after a -1")
        if path and path[0] != 0:
            raise ValueError(f"{where} does not start at the root, node 0")
        non_leaves.update(path[:-1])
        nodes = path[:-1] if path[-1:] == [marker(len(rows))] else path
        for depth, (parent, node) in enumerate(pairwise([-1, *nodes])):
            if not 0 <= node < len(rows):
                raise ValueError(f"{where} holds {node}, but the nodes are 0 to {len(rows) - 1}")
            if places.setdefault(node, (depth, parent)) != (depth, parent):
                raise ValueError(f"{where} gives node {node} a second parent")
    for node in sorted(places)[1:]:
        if node - 1 not in places:
            raise ValueError(f"{name} has node {node} but no node {node - 1}")
        if places[node] < places[node - 1]:
            raise ValueError(f"{name} is not numbered breadth-first: see nodes {node - 1}, {node}")
    depths = {node: depth for node, (depth, _) in places.items()}
    return Tree(depths, Counter(depths[node] for node in non_leaves))


def _read_trees(given: Given, name: str) -> list[Tree]:
    return [_read_tree(f"{name}[{n}]", rows) for n, rows in enumerate(given[name].tolist())]


def _check_range(name: str, values: Tensor, least: Any, most: Any, read: Any = True) -> None:
    """The bounds may be tensors. Only the values that are `read` count."""
    for index in (((values < least) | (values > most)) & read).nonzero()[:1].tolist():
        low, high = (int((values * 0 + bound)[tuple(index)]) for bound in (least, most))
        raise ValueError(f"{name}{index} must be {low} to {high}, got {int(values[tuple(index)])}")


def _check_rows(given: Given, needed: int) -> None:
    if len(given["logits"]) < needed:
        raise ValueError(f"these trees need {needed} rows of logits, got {len(given['logits'])}")


@torch.compiler.disable
def check_verified_step(given: Given, capacity: int) -> None:
    _read_trees(given, "prev_draft_paths")
    paths, drafts, total = (
        given["prev_draft_paths"],
        given["prev_draft_lens"],
        len(given["input_ids"]),
    )
    chunks, accepted, rows = (
        given[name] for name in ("context_lengths", "accepted_lens", "accepted_path_ids")
    )
    _check_range("prev_draft_lens", drafts, 0, paths.shape[1] - 1)
    _check_range("context_lengths", chunks, 1, total, drafts == 0)
    _check_range("accepted_path_ids", rows, 0, paths.shape[1] - 1, drafts > 0)
    path = paths[torch.arange(len(paths), device=paths.device), rows.where(drafts > 0, 0)]
    longest = ((path >= 0) & (path <= drafts[:, None])).sum(1)
    _check_range("accepted_lens", accepted, 1, longest, drafts > 0)
    consumed, produced = chunks.where(drafts == 0, drafts + 1), chunks.where(drafts == 0, accepted)
    _check_range("sequence_lengths", given["sequence_lengths"], consumed, 2**31 - 1)
    if consumed.sum() > total:
        raise ValueError(f"the requests have {int(consumed.sum())} input_ids, got {total}")
    if produced.sum() > capacity:
        raise ValueError(
            f"the requests produce {int(produced.sum())} tokens, but num_layers and the lengths of "
            f"input_gen_tokens and input_spec_decoding_generation_lengths make room for {capacity}"
        )


@torch.compiler.disable
def check_growing_trees(given: Given, most: int) -> None:
    for request, tree in enumerate(_read_trees(given, "next_draft_paths")):
        for depth, found in tree.non_leaves.items():
            if found > most:
                raise ValueError(
                    f"next_draft_paths[{request}] has {found} non-leaves at depth {depth}, "
                    f"but max_non_leaves_per_layer is {most}"
                )


@torch.compiler.disable
def check_drafts(given: Given) -> None:
    _read_trees(given, "paths")
    _check_range("draft_lens", given["draft_lens"], 0, given["paths"].shape[1] - 1)
    _check_rows(given, int((given["draft_lens"] + 1).sum()))


@torch.compiler.disable
def check_static_growth(given: Given, layer: int) -> None:
    trees = _read_trees(given, "paths")
    _check_rows(given, rows := sum(tree.non_leaves[layer] for tree in trees))
    if (stated := int(given["num_last_token_indices"])) != rows:
        raise ValueError(
            f"num_last_token_indices is {stated}, but depth {layer} has {rows} non-leaves"
        )
    for request, length in enumerate(given["draft_lens"].tolist() if layer else []):
        if length != (drafts := trees[request].drafts_down_to(layer)):
            raise ValueError(
                f"draft_lens[{request}] is {length}, but that tree has {drafts} drafts "
                f"down to depth {layer}"
            )


@torch.compiler.disable
def check_dynamic_growth(given: Given, layer: int, layers: int, top_k: int) -> None:
    if layer == 0:
        return
    filled, older = pool_size(layer, top_k), pool_size(layer - 1, top_k)
    _check_range("expand_indices", given["expand_indices"][:, :top_k], older + 1, filled)
    parents = given["pool_parents"][:, :filled]
    _check_range("pool_parents", parents, 0, torch.arange(filled, device=parents.device))
    for request, tree in enumerate(_read_trees(given, "paths") if layer < layers - 1 else []):
        if sorted(tree.depths.values())[1:] != [1 + n // top_k for n in range(layer * top_k)]:
            raise ValueError(f"paths[{request}] must have {top_k} nodes at depths 1 to {layer}")
