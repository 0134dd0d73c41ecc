"""The EAGLE operators against outside vectors, and against their definitions in plain Python."""

import math
import random
from itertools import pairwise

import pytest
import sympy
import torch

from moefuse import ops
from moefuse.ir.decoding import FirstDraftInputs, LaterDraftInputs
from tests import trees
from tests.support import DEVICE
from tests.trees import lists, padded, tensors
from tests.vectors import cases_of, needs_vectors

gpu = pytest.mark.gpu


@pytest.fixture(params=["kernels", "definition"])
def each_way(request, monkeypatch, launched):
    """On a GPU the definition gets tensors on the CPU."""
    if request.param == "definition":
        request.getfixturevalue("by_definition")
        monkeypatch.setattr(trees, "DEVICE", "cpu")
    yield
    assert bool(launched) == (request.param == "kernels")


def assert_starts_with(actual, expected, tolerance, where):
    if isinstance(expected, list):
        assert len(actual) >= len(expected), where
        for index, each in enumerate(expected):
            assert_starts_with(actual[index], each, tolerance, f"{where}[{index}]")
    elif expected is not None:
        assert abs(actual - expected) <= tolerance, where


@pytest.mark.parametrize("name", ["eagle_prepare", "eagle_accept", "eagle_decode"])
@needs_vectors
def test_outside_vectors(name, each_way):
    for case in cases_of(name):
        params = case["params"]
        tolerance, dtype = params.pop("atol", 0), params.pop("logits_dtype", "float32")
        params.pop("logits_reconstructed", None)
        given = tensors(case["inputs"], getattr(torch, dtype))
        result = getattr(ops, name)(**params, **given, check=True)
        for field, shape in case.get("expected_shapes", {}).items():
            assert list(getattr(result, field).shape) == shape, (case["name"], field)
        actual = lists(result)
        if name == "eagle_prepare":
            mask = "spec_decoding_packed_mask"
            actual[mask] = [row for rows in actual[mask] for row in rows]
        for field, expected in case["expected"].items():
            assert_starts_with(actual.get(field), expected, tolerance, f"{case['name']}: {field}")


def assert_prepared(given, integers=torch.int32):
    result = ops.eagle_prepare(**tensors(given, integers=integers), check=True)
    for name, values in trees.prepare(given, result._fields).items():
        actual = getattr(result, name).flatten().tolist()
        assert actual == padded(values, len(actual), int(name == "last_token_indices")), name
    return result


@pytest.mark.parametrize(
    ("batch", "room", "longest_prompt"),
    [(1, 5, 9), (7, 40, 9), (4, 8, 1500), pytest.param(600, 64, 2000, marks=gpu)],
)
def test_layer_0_mixes_prompts_chunks_and_generation(batch, room, longest_prompt, each_way):
    for seed, integers in enumerate([torch.int32, torch.int64]):
        given = trees.verified_step(random.Random(seed), batch, room, 4, longest_prompt)
        assert_prepared(given, integers)


@pytest.mark.parametrize(
    ("batch", "room", "most"),
    [(1, 12, 2), (3, 37, 4), pytest.param(512, 64, 10, marks=gpu)],
)
def test_later_layers(batch, room, most, each_way, launched):
    for layer in (1, 2, 3):
        assert_prepared(trees.growing_trees(random.Random(layer), batch, room, 4, most, layer))
    assert len(launched) <= 3 * 2


@pytest.mark.parametrize("width", [20, pytest.param(127, marks=gpu)])
def test_masks_wider_than_a_word(width, each_way):
    room, rng = 4 * width + 1, random.Random(0)
    chains = [None, *[0] * width, *range(1, 3 * width + 1)]
    given = trees.growing_trees(rng, 2, room, 4, width, 3)
    given["next_draft_paths"][1] = trees.paths_of(chains, room, 5, rng)
    result = assert_prepared(given)
    assert result.spec_decoding_generation_lengths[1] == 3 * width
    assert result.spec_decoding_packed_mask.min() < 0  # bit 31


def test_output_shapes_are_formulas():
    size = {name: sympy.Symbol(name, integer=True) for name in ("B", "N", "Ng", "G")}
    (b, n, ng, g), size = size.values(), size | dict(D=33, P=4)
    first = FirstDraftInputs(num_layers=3, non_leaves=2).results(size)
    later = LaterDraftInputs(layer=2, non_leaves=5).results(size)
    assert first["position_ids"][1] == (sympy.Max(1, n - ng + 4 * g),)
    assert (later["output_ids"][1], later["position_ids"][1]) == ((10 * b,), (b,))
    assert (later["packed_mask"][1], later["level_starts"][1]) == ((b, 33, 2), (3 * b + 1,))


def random_logits(rows, vocabulary, dtype=torch.float32):
    """Rounding to bf16 makes ties. The likely tokens are few, and far apart."""
    logits = torch.randn(rows, vocabulary)
    logits[:, torch.randperm(vocabulary)[:6]] += 6 if vocabulary < 1000 else 14
    return logits.to(dtype).tolist()


def verification(rng, batch, room, vocabulary, greedy, dtype):
    """Drafts often agree with the target. The last request only read its prompt."""
    parents = [trees.random_tree(rng, room, 3, room) for _ in range(batch)]
    lengths = [rng.choice([len(each) - 1, len(each) // 2]) for each in parents[1:]]
    lengths = [len(parents[0]) - 1, *lengths[:-1], 0]
    given = dict(
        greedy_sampling=greedy,
        logits=random_logits(sum(lengths) + batch + 1, vocabulary, dtype),
        draft_lens=lengths,
        paths=[trees.paths_of(each, room, 4, rng) for each in parents],
        temperature=[(0.75, 1e-7, 1.5)[b % 3] for b in range(batch)],
        posterior_alpha=[rng.choice([0.25, 0.75]) for _ in parents],
        posterior_threshold=[rng.choice([0.0625, 0.5]) for _ in parents],
        rand_data=torch.rand(batch, room).tolist(),
    )
    drafts = [
        [targets[parent] + (rng.random() < 0.3) for parent in tree[1 : len(targets)]]
        for tree, targets in zip(parents, trees.target_tokens(given), strict=True)
    ]
    return given | {"draft_tokens": [padded(each, room - 1, -1) for each in drafts]}


@pytest.mark.parametrize(
    ("batch", "room", "vocabulary", "greedy", "dtype"),
    [
        (4, 11, 300, True, torch.bfloat16),
        (3, 5, 200, False, torch.float32),
        pytest.param(512, 40, 40, True, torch.float16, marks=gpu),
        pytest.param(512, 9, 40, False, torch.float32, marks=gpu),
        pytest.param(2, 7, 151_936, True, torch.bfloat16, marks=gpu),
        pytest.param(2, 7, 50_257, False, torch.bfloat16, marks=gpu),
    ],
)
def test_acceptance(batch, room, vocabulary, greedy, dtype, each_way):
    given = verification(random.Random(0), batch, room, vocabulary, greedy, dtype)
    arguments, expected = tensors(given, dtype), trees.accept(given)
    assert lists(ops.eagle_accept(**arguments, check=True)) == expected
    assert max(expected["accepted_lens"]) > 1 == expected["accepted_lens"][-1]
    assert arguments["logits"].tolist() == given["logits"]


@pytest.mark.parametrize("greedy", [True, False])
def test_the_bonus_token_comes_from_the_row_of_the_accepted_leaf(greedy, each_way):
    logits = (30 * torch.eye(6, 20)).roll(10, 1)  # node j wants token 10 + j
    logits[5, 3] = 29.5
    given = dict(
        logits=logits.tolist(),
        paths=[trees.paths_of([None, 0, 0, 1, 2, 4], 6, 4)],
        draft_tokens=[[1, 10, 11, 12, 14]],
        draft_lens=[5],
        temperature=[1.0],
        posterior_alpha=[0.1],
        posterior_threshold=[0.1],
        rand_data=[[0.5, 0.5, 0.5, 0.5, 0.5, 0.9]],
    )
    result = ops.eagle_accept(**tensors(given), greedy_sampling=greedy, use_dynamic_tree=True)
    assert result.accepted_tokens.tolist() == [[10, 12, 14, 15 if greedy else 3]]
    assert (result.next_draft_paths == -1).all()


@pytest.mark.parametrize(
    ("batch", "room", "vocabulary", "dtype"),
    [
        (2, 12, 300, torch.bfloat16),
        pytest.param(512, 64, 100, torch.float32, marks=gpu),
        pytest.param(2, 130, 151_936, torch.bfloat16, marks=gpu),
    ],
)
def test_static_trees(batch, room, vocabulary, dtype, each_way):
    rng, layers = random.Random(1), 3
    parents = [trees.random_tree(rng, room, layers, 3) for _ in range(batch)]
    paths = [trees.paths_of(each, room, layers + 1, rng) for each in parents]
    d2t = rng.choices(range(50), k=vocabulary)
    tokens, state = [[] for _ in parents], tensors(dict(paths=paths))
    for layer in range(layers):
        owners = [(b, node) for b in range(batch) for node in trees.non_leaves(paths[b], layer)]
        logits = random_logits(len(owners) + 1, vocabulary, dtype)
        for (b, node), row in zip(owners, logits, strict=False):
            tokens[b] += [x + d2t[x] for x in trees.ranked(row)[: parents[b].count(node)]]
        given = tensors(dict(logits=logits, num_last_token_indices=[len(owners)], d2t=d2t), dtype)
        result = ops.eagle_decode(layer_idx=layer, num_layers=layers, **state, **given, check=True)
        drafts = [padded(each, room - 1, -1) for each in tokens]
        lengths, state = list(map(len, tokens)), result._asdict()
        assert lists(result) == dict(draft_tokens=drafts, draft_lens=lengths, paths=paths)


def test_a_node_may_have_more_children_than_a_tile_has_groups(each_way):
    logits = torch.randn(1, 20 * 128 + 5).bfloat16().tolist()
    for group in range(20):
        logits[0][group * 128 + 3] = 8.0 + group % 3
    paths = [trees.paths_of([None, *[0] * 18], 20, 2)]
    given = tensors(dict(logits=logits, paths=paths, num_last_token_indices=[1]))
    result = ops.eagle_decode(layer_idx=0, num_layers=1, **given)
    assert result.draft_tokens.tolist() == [[*trees.ranked(logits[0])[:18], -1]]


@pytest.mark.parametrize(
    ("batch", "room", "top_k", "layers", "vocabulary"),
    [
        (2, 14, 3, 4, 300),
        (1, 8, 1, 2, 5),
        pytest.param(512, 16, 3, 3, 40, marks=gpu),
        pytest.param(3, 64, 10, 4, 32_000, marks=gpu),
        pytest.param(2, 200, 20, 3, 5000, marks=gpu),
    ],
)
def test_dynamic_trees(batch, room, top_k, layers, vocabulary, each_way):
    expected = [trees.DynamicTree(top_k, layers, room) for _ in range(batch)]
    settings = dict(num_layers=layers, use_dynamic_tree=True, dynamic_top_k=top_k, check=True)
    state = tensors(dict(paths=[[[-1] * (layers + 1)] * room] * batch))
    for layer in range(layers):
        count = top_k if layer else 1
        logits = random_logits(batch * count, vocabulary)
        result = ops.eagle_decode(
            layer_idx=layer, **settings, **state, **tensors(dict(logits=logits))
        )
        actual, state = lists(result), result._asdict()
        for b, (start, end) in enumerate(pairwise(range(0, len(logits) + 1, count))):
            wanted = expected[b].grow(layer, logits[start:end])
            assert actual.keys() == wanted.keys()
            for name, values in wanted.items():
                close = pytest.approx(values, abs=1e-4) if "scores" in name else values
                assert actual[name][b] == close, (layer, b, name)


def test_equal_scores_keep_a_dynamic_tree_connected(each_way):
    settings = dict(num_layers=2, use_dynamic_tree=True, dynamic_top_k=2)
    certain = tensors(dict(logits=[[0.0, -200.0, -200.0]] * 2))
    first = ops.eagle_decode(
        layer_idx=0, **settings, **certain, **tensors(dict(paths=[[[-1] * 3] * 4]))
    )
    last = ops.eagle_decode(layer_idx=1, **settings, **certain, **first._asdict())
    assert last.draft_tokens.tolist() == [[0, 1, 0]]
    assert last.paths.tolist() == [trees.paths_of([None, 0, 0, 1], 4, 3)]


def test_rows_of_logits_may_be_slices(each_way):
    given = tensors(verification(random.Random(0), 2, 5, 131, True, torch.float32))
    wide = torch.nn.functional.pad(given["logits"], (1, 6), value=99.0)
    sliced = ops.eagle_accept(**given | {"logits": wide[:, 1:132]})
    assert lists(sliced) == lists(ops.eagle_accept(**given))


def test_typical_acceptance_draws_each_kept_token_by_its_mass(way):
    """Here the interpreter's cut and the GPU's both get the floor and the rows' settings."""
    draws, row = [0.0, 0.43, 0.45, 0.77, 0.78, 1.0], torch.full([300], 0.1 / 297)
    row[[290, 7, 130]] = torch.tensor([0.4, 0.3, 0.2])  # 4/9, 3/9 and 2/9 of what is kept
    given = dict(
        logits=[(2 * row.log()).tolist()] * 6 + [[math.nan] * 300],
        paths=[trees.paths_of([None, *range(5)], 6, 6)] * 2,
        draft_tokens=[[290, 290, 7, 7, 130]] * 2,
        draft_lens=[5, 0],
        temperature=[2.0, 1.0],
        posterior_alpha=[0.5, 0.5],
        posterior_threshold=[0.3, 0.3],
        rand_data=[draws] * 2,
    )
    result = ops.eagle_accept(**tensors(given), greedy_sampling=False, **way)
    assert result.accepted_tokens.tolist() == [[290, 290, 7, 7, 130, 130], [0, *[-1] * 5]]


def test_an_empty_batch():
    def empty(*shape, dtype=torch.int32):
        return torch.zeros(0, *shape, dtype=dtype, device=DEVICE)

    given = dict(logits=empty(9, dtype=torch.float32), paths=empty(4, 3))
    drafts = dict(draft_tokens=empty(3), draft_lens=empty())
    one = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    assert ops.eagle_accept(**given, **drafts).accepted_tokens.shape == (0, 3)
    for dynamic in (False, True):
        settings = dict(layer_idx=0, num_layers=2, use_dynamic_tree=dynamic, dynamic_top_k=2)
        result = ops.eagle_decode(**given, **settings, num_last_token_indices=one)
        assert result.draft_tokens.shape == (0, 3)
    for example in (
        trees.verified_step(random.Random(0), 1, 4, 2),
        trees.growing_trees(random.Random(0), 1, 4, 2, 2, 1),
    ):
        given = {n: x[:0] if torch.is_tensor(x) else x for n, x in tensors(example).items()}
        result = ops.eagle_prepare(**given | {"hidden_size_batch_level_starts": one})
        assert result.num_last_token_indices.tolist() == [0]
