"""Time the EAGLE operators in CUDA graphs, after checking them against their definitions.

python -m benchmarks.eagle
"""

import functools
from unittest import mock

import torch

from moefuse import ops
from moefuse.report import table_text
from moefuse.runtime.loader import LoadedKernel
from moefuse.timing import capture, race

VOCABULARY, NODES, LAYERS, TOP_K = 151_936, 64, 6, 10
PREPARED = [(1, NODES, LAYERS, TOP_K), (64, NODES, LAYERS, TOP_K), (512, NODES, LAYERS, TOP_K)]
UNTUNED = (37, 90, 5, 13)  # batch, nodes, layers, non-leaves
BATCHES = (1, 32)
CALLS = 20  # in one graph
DEVICE = "cuda"


def logits_for(rows):
    """A few tokens of each row are likely."""
    logits = torch.randn(rows, VOCABULARY, dtype=torch.bfloat16)
    return logits.scatter_(1, torch.randint(VOCABULARY, (rows, 8)), 13 + logits[:, :8])


def random_paths(batch, nodes, layers, most):
    """Full trees, in which the children at each depth fall to at most `most` parents."""
    level, request = torch.zeros(batch, 1, 1, dtype=torch.long), torch.arange(batch)[:, None]
    rows = []
    for ids in torch.arange(1, nodes).tensor_split(layers):
        parents = torch.randint(min(most, level.shape[1]), (batch, len(ids))).sort().values
        level = torch.cat([level[request, parents], ids.expand(batch, -1)[..., None]], 2)
        rows.append(torch.nn.functional.pad(level, (0, layers + 1 - level.shape[2]), value=-1))
    paths = torch.cat([*rows, torch.full((batch, 1, layers + 1), -1)], 1)
    is_inner = torch.zeros(batch, nodes + 1, dtype=torch.bool)
    is_inner[request, paths[..., :-1].where(paths[..., 1:] >= 0, -1).flatten(1)] = True
    return paths.masked_fill(is_inner[request, paths.amax(2)][..., None], -1).int()


def integers(end, *shape):
    return torch.randint(end, shape, dtype=torch.int32)


def prepare_cases(batch, nodes, layers, most):
    paths, lengths = random_paths(batch, nodes, layers, most), nodes + integers(1000, batch)
    input_ids = integers(VOCABULARY, batch * nodes)
    given = dict(
        num_layers=layers,
        max_non_leaves_per_layer=most,
        sequence_lengths=lengths,
        context_lengths=lengths,
        input_ids=input_ids,
        chunked_context_next_tokens=torch.full_like(lengths, -1),
        accepted_tokens=integers(VOCABULARY, batch, layers + 1),
        accepted_lens=1 + integers(layers + 1, batch),
        accepted_path_ids=torch.full_like(lengths, nodes - 2),
        next_draft_tokens=integers(VOCABULARY, batch, nodes - 1),
        next_draft_paths=paths,
        prev_draft_lens=torch.full_like(lengths, nodes - 1),
        prev_draft_paths=paths,
        hidden_size_batch_level_starts=integers(1000, batch * layers + 1),
        input_gen_tokens=input_ids,
        input_spec_decoding_generation_lengths=lengths,
    )
    for layer in (0, 1, layers - 1) if batch == 64 else (0, layers - 1):
        name = f"prepare, layer {layer}, {nodes} nodes"
        yield name, batch, ops.eagle_prepare, given | {"layer_idx": layer}, None


def accept_cases(batch):
    paths, logits = random_paths(batch, NODES, LAYERS, TOP_K), logits_for(batch * NODES)
    best, path = logits.argmax(1).view(batch, NODES).int(), paths[:, -2].long()
    drafts = integers(VOCABULARY, batch, NODES - 1)
    given = dict(
        logits=logits,
        draft_tokens=drafts.scatter_(1, path[:, 1:] - 1, best.gather(1, path[:, :-1])),
        draft_lens=torch.full([batch], NODES - 1, dtype=torch.int32),
        paths=paths,
        temperature=torch.full([batch], 0.8),
        posterior_alpha=torch.full([batch], 0.3),
        posterior_threshold=torch.full([batch], 0.09),
        rand_data=torch.rand(batch, NODES),
    )
    yield "accept, greedy", batch, ops.eagle_accept, given, lambda: logits.argmax(1)
    typical = given | {"greedy_sampling": False}
    yield "accept, typical", batch, ops.eagle_accept, typical, lambda: logits.softmax(1).argmax(1)


def decode_cases(batch):
    paths, logits = random_paths(batch, NODES, LAYERS, TOP_K), logits_for(batch * TOP_K)
    roots, count = logits[:batch], torch.full([1], batch, dtype=torch.int32)
    given = dict(layer_idx=0, num_layers=LAYERS, paths=paths, logits=roots)
    static = given | {"num_last_token_indices": count}
    yield "decode, static, layer 0", batch, ops.eagle_decode, static, lambda: roots.topk(TOP_K + 1)

    def plain():
        return logits.log_softmax(1, torch.float32).topk(TOP_K)

    given |= dict(use_dynamic_tree=True, dynamic_top_k=TOP_K, num_layers=3)
    for layer in (1, 2):
        given = given | ops.eagle_decode(**given)._asdict() | dict(layer_idx=layer, logits=logits)
        yield f"decode, dynamic, layer {layer} of 3", batch, ops.eagle_decode, given, plain


def check(operator, given, batch):
    """On the CPU. Where there are logits, only for the first request."""

    def part(tensor):
        if not torch.is_tensor(tensor):
            return tensor
        return (tensor[: max(1, len(tensor) // batch)] if "logits" in given else tensor).cpu()

    actual = [part(each) for each in operator(**given)]
    expected = operator(**{name: part(each) for name, each in given.items()})
    torch.testing.assert_close(actual, list(expected), rtol=0, atol=1e-4)


def launches(call):
    launch = LoadedKernel.launch
    with mock.patch.object(LoadedKernel, "launch", autospec=True, side_effect=launch) as spy:
        call()
    return spy.call_count


def measure(name, batch, operator, given, plain):
    check(operator, given, batch)
    call = functools.partial(operator, **given)
    calls = {"ours": call} | ({"plain": plain} if plain else {})
    times = race({key: capture([each] * CALLS) for key, each in calls.items()})
    shown = [f"{times[key]:.1f}" if key in times else "" for key in ("ours", "plain")]
    return [name, str(batch), str(launches(call)), *shown]


def cases():
    for shape in (*PREPARED, UNTUNED):
        yield from prepare_cases(*shape)
    for batch in BATCHES:
        yield from accept_cases(batch)
        yield from decode_cases(batch)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        made = list(cases())
    rows = [measure(*case) for case in made]
    print(f"{torch.cuda.get_device_name()}, bf16 logits over {VOCABULARY} tokens")
    print("torch only finds each row's best tokens: by argmax, or by topk after any softmax")
    print(table_text(["", "batch", "launches", "µs", "torch, µs"], rows))


if __name__ == "__main__":
    main()
