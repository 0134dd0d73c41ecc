"""Random draft trees, and the EAGLE operators in plain Python, written apart from the product.

A tree is a list of parents, by node. Arguments and results are nested lists.
"""

import math
from itertools import accumulate, pairwise

import torch

from tests.support import DEVICE


def tensors(arguments, dtype=torch.float32, integers=torch.int32):
    floats = ("logits", "temperature", "posterior", "rand_data", "scores", "pool_scores")

    def kind(name):
        return dtype if name == "logits" else torch.float32 if name.startswith(floats) else integers

    return {
        name: torch.tensor(each, dtype=kind(name), device=DEVICE) if type(each) is list else each
        for name, each in arguments.items()
    }


def lists(result):
    return {name: each.tolist() for name, each in result._asdict().items() if each is not None}


def padded(values, size, rest):
    assert len(values) <= size
    return [*values, *[rest] * (size - len(values))]


def random_tree(rng, room, height, most):
    """With at most `most` non-leaves at each depth."""
    parents, level = [None], [0]
    for depth in range(height):
        count = min(room - len(parents), rng.randint(1, max(2, 2 * room // height)))
        if not count or (depth and rng.random() < 0.1):
            break
        chosen = rng.sample(level, min(len(level), most))
        level = list(range(len(parents), len(parents) + count))
        parents += sorted(rng.choices(chosen, k=count))
    return parents


def line(parents, node):
    return [*line(parents, parents[node]), node] if node else [0]


def paths_of(parents, room, columns, rng=None, marked=()):
    """In lexicographic order, or shuffled among the unused rows."""
    rows = sorted(line(parents, node) for node in set(range(len(parents))) - set(parents))
    rows = [[*row, room + 1] if row[-1] in marked else row for row in rows]
    rows = [padded(row, columns, -1) for row in padded(rows, room, [])]
    return rng.sample(rows, room) if rng else rows


def non_leaves(paths, depth):
    return sorted({row[depth] for row in paths if row[depth + 1] != -1})


def verified_step(rng, batch, room, layers, longest_prompt=9):
    """The arguments of layer 0, for a mix of prompts, chunks of prompts, and generation."""
    requests, columns = [], layers + 1
    for _ in range(batch):
        parents = random_tree(rng, room, layers, room)
        paths, drafts = paths_of(parents, room, columns, rng), rng.choice([0, len(parents) - 1])
        row = rng.choice([n for n, path in enumerate(paths) if path[0] == 0])
        requests.append(
            dict(
                sequence_lengths=longest_prompt + room + rng.randrange(50),
                context_lengths=rng.randint(1, longest_prompt),
                chunked_context_next_tokens=rng.choice([-1, 0, 77]),
                accepted_tokens=rng.choices(range(1000), k=columns),
                accepted_lens=rng.randint(1, columns - paths[row].count(-1)) if drafts else 1,
                accepted_path_ids=row,
                prev_draft_lens=drafts,
                prev_draft_paths=paths,
            )
        )
    given = {name: [each[name] for each in requests] for name in requests[0]}
    generated = [drafts + 1 for drafts in given["prev_draft_lens"] if drafts]
    prompts = sum(each["context_lengths"] for each in requests if not each["prev_draft_lens"])
    return given | dict(
        layer_idx=0,
        num_layers=layers,
        max_non_leaves_per_layer=3,
        input_ids=rng.choices(range(1000), k=prompts + sum(generated)),
        input_gen_tokens=[0] * sum(generated),
        input_spec_decoding_generation_lengths=generated,
    )


def growing_trees(rng, batch, room, layers, most, layer):
    """The arguments of a later layer."""
    trees = [random_tree(rng, room, layers, most) for _ in range(batch)]
    return dict(
        layer_idx=layer,
        num_layers=layers,
        max_non_leaves_per_layer=most,
        sequence_lengths=rng.choices(range(100), k=batch),
        context_lengths=rng.choices(range(100), k=batch),
        next_draft_tokens=[rng.choices(range(1000), k=room - 1) for _ in trees],
        next_draft_paths=[paths_of(tree, room, layers + 1, rng) for tree in trees],
        hidden_size_batch_level_starts=rng.choices(range(10_000), k=batch * layers + 1),
    )


def _first_layer(given, out):
    read = 0
    for b, drafts in enumerate(given["prev_draft_lens"]):
        if drafts:
            consumed, tokens = drafts + 1, given["accepted_tokens"][b][: given["accepted_lens"][b]]
            nodes = given["prev_draft_paths"][b][given["accepted_path_ids"][b]][: len(tokens)]
        else:
            consumed, last = given["context_lengths"][b], given["chunked_context_next_tokens"][b]
            tokens = given["input_ids"][read + 1 : read + consumed]
            tokens.append(last if last >= 0 else given["accepted_tokens"][b][0])
            nodes = range(consumed)
        past = given["sequence_lengths"][b] - consumed
        out["output_ids"] += tokens
        out["position_ids"] += range(past, past + len(tokens))
        out["hidden_states_indices"] += [read + node for node in nodes]
        out["sequence_lengths"].append(past + len(tokens))
        out["context_lengths"].append(len(tokens))
        out["last_token_indices"].append(len(out["output_ids"]))
        read += consumed
    out["hidden_size_batch_level_starts"] += range(len(given["prev_draft_lens"]) + 1)


def _later_layer(given, out):
    layer, starts = given["layer_idx"], given["hidden_size_batch_level_starts"]
    batch, most = len(given["next_draft_paths"]), given["max_non_leaves_per_layer"]
    for b, paths in enumerate(given["next_draft_paths"]):
        live = [row for row in paths if row[layer + 1] != -1]
        lines = {row[d]: row[: d + 1] for row in live for d in range(1, layer + 1)}
        selection = sorted(lines)
        for node in selection:
            level = len(lines[node]) - 2
            out["output_ids"].append(given["next_draft_tokens"][b][node - 1])
            rank = non_leaves(paths, level).index(lines[node][-2])
            out["hidden_states_indices"].append(starts[level * batch + b] + rank)
            bits = sum(1 << selection.index(each) for each in lines[node][1:])
            words = [((bits >> n) + 2**31) % 2**32 - 2**31 for n in range(0, len(paths), 32)]
            out["spec_decoding_packed_mask"] += words
            if level == layer - 1:
                out["last_token_indices"].append(len(out["output_ids"]))
        offsets = [len(lines[node]) - 2 for node in selection]
        out["spec_decoding_position_offsets"] += padded(offsets, len(paths), 0)
        out["spec_decoding_generation_lengths"].append(len(selection))
        out["sequence_lengths"].append(given["sequence_lengths"][b] + len(selection))
    out["context_lengths"], out["position_ids"] = (
        given["context_lengths"],
        given["sequence_lengths"],
    )
    new_level = [starts[layer * batch] + b * most for b in range(batch + 1)]
    out["hidden_size_batch_level_starts"] = starts[: layer * batch] + new_level


def prepare(given, fields):
    """Each result flat, and without its padding."""
    out = {name: [] for name in fields}
    (_later_layer if given["layer_idx"] else _first_layer)(given, out)
    return out | {"num_last_token_indices": [len(out["last_token_indices"])]}


def ranked(values):
    return sorted(range(len(values)), key=lambda index: (-values[index], index))


def softmax(row, temperature=1.0):
    top = max(row)
    weights = [math.exp((each - top) / temperature) for each in row]
    total = sum(weights)
    return [each / total for each in weights]


def typical_token(row, temperature, alpha, threshold, draw):
    if temperature < 1e-6:
        return ranked(row)[0]
    p = softmax(row, temperature)
    floor = min(threshold, alpha * math.exp(sum(each * math.log(each) for each in p if each)))
    kept = [token for token in ranked(row) if p[token] >= floor] or ranked(row)[:1]
    sums = list(accumulate(p[token] for token in kept))
    return next(token for token, mass in zip(kept, sums, strict=True) if mass >= draw * sums[-1])


def target_tokens(given):
    """By request and node."""
    rows, names = iter(given["logits"]), ("temperature", "posterior_alpha", "posterior_threshold")

    def token(b, node):
        if given["greedy_sampling"]:
            return ranked(next(rows))[0]
        return typical_token(next(rows), *(given[n][b] for n in names), given["rand_data"][b][node])

    return [[token(b, j) for j in range(n + 1)] for b, n in enumerate(given["draft_lens"])]


def accept(given):
    out = dict(accepted_tokens=[], accepted_lens=[], accepted_path_ids=[])
    for b, targets in enumerate(target_tokens(given)):
        best, winner = [], 0
        for index, row in enumerate(given["paths"][b]):
            tokens = [targets[0]] if row[0] != -1 else []
            for _, node in pairwise(row):
                if not 0 < node < len(targets) or given["draft_tokens"][b][node - 1] != tokens[-1]:
                    break
                tokens.append(targets[node])
            best, winner = (tokens, index) if len(tokens) > len(best) else (best, winner)
        out["accepted_tokens"].append(padded(best, len(row), -1))
        out["accepted_lens"].append(len(best))
        out["accepted_path_ids"].append(winner)
    return out | {"next_draft_paths": given["paths"]}


class DynamicTree:
    """Of one request."""

    def __init__(self, top_k, layers, room):
        self.top_k, self.layers, self.room = top_k, layers, room
        self.pool, self.parents, self.tokens = [], [None], []
        self.frontier = [(0.0, 0, 0)]  # score, pool id and node

    def grow(self, layer, rows):
        older, nodes = len(self.pool), {}
        for (score, pool_id, node), row in zip(self.frontier, rows, strict=True):
            p, nodes[pool_id] = softmax(row), node
            self.pool += [(score + math.log(p[x]), x, pool_id) for x in ranked(row)[: self.top_k]]
        scores, is_last = [score for score, _, _ in self.pool], layer == self.layers - 1
        if is_last:
            chosen, nodes = sorted(ranked(scores)[: self.room - 1]), {0: 0}
            self.parents, self.tokens = [None], []
        else:
            chosen = sorted(older + each for each in ranked(scores[older:])[: self.top_k])
        self.frontier = []
        for entry in chosen:
            score, token, parent = self.pool[entry]
            nodes[entry + 1] = len(self.parents)
            self.frontier.append((score, entry + 1, len(self.parents)))
            self.parents.append(nodes[parent])
            self.tokens.append(token)
        new_scores, pool_ids, new_nodes = map(list, zip(*self.frontier, strict=True))
        names = ("pool_scores", "pool_tokens", "pool_parents")
        marked = () if is_last else new_nodes
        return dict(
            draft_tokens=padded(self.tokens, self.room - 1, -1),
            draft_lens=len(self.tokens),
            paths=paths_of(self.parents, self.room, self.layers + 1, marked=marked),
            **({} if is_last else dict(scores=new_scores, expand_indices=pool_ids)),
            **dict(zip(names, map(list, zip(*self.pool, strict=True)), strict=True)),
        )
