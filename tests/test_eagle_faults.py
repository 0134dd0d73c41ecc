"""The EAGLE operators on bad input: they stay within their tensors, and `check` names the fault."""

import math
import random
import re

import numpy
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from moefuse import ops
from moefuse.runtime import launcher, loader, step_operator
from tests import trees
from tests.trees import tensors

GUARD, CANARY = 256, 0x5A  # bytes on each side of an allocation, and what fills all of it
UNWRITTEN = 0x5A5A5A5A
VOCABULARY = 140
EXTREMES = [-(2**31), 2**31 - 1, 2**30, -2, -1, -1, 1000]


@pytest.fixture
def guarded(monkeypatch):
    """Guard regions catch stray stores. The interpreter also has each address checked."""
    allocations, extents = [], []

    def allocator(shape, dtype, device):
        def allocate():
            size = math.prod(shape) * dtype.itemsize
            allocations.append(torch.full([size + 2 * GUARD], CANARY, device=device).byte())
            return allocations[-1][GUARD:-GUARD].view(dtype).view(shape)

        return allocate

    def launch(kernel, values, stream, launch=loader.LoadedKernel.launch):
        held = [values[name] for name in (*values.frame.positions, *values.frame.views)]
        extents[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in held]
        launch(kernel, values, stream)

    def checked(access, mask_at):
        def run(builder, pointers, *others):
            used = pointers.data[others[mask_at].data.astype(bool)].reshape(-1, 1)
            starts, ends = numpy.array(extents, dtype=numpy.uint64).T
            assert ((starts <= used) & (used < ends)).any(1).all(), "an access is out of bounds"
            return access(builder, pointers, *others)

        return run

    monkeypatch.setattr(launcher, "allocator", allocator)
    monkeypatch.setattr(loader.LoadedKernel, "launch", launch)
    for name, mask_at in [("create_masked_load", 0), ("create_masked_store", 1)]:
        access = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, checked(access, mask_at))
    step_operator._executor.cache_clear()
    yield
    step_operator._executor.cache_clear()
    assert allocations
    for memory in allocations:
        assert (memory[:GUARD] == CANARY).all() and (memory[-GUARD:] == CANARY).all()


def example(case, rng=None):
    """An operator, and sound arguments for it."""
    rng, room = rng or random.Random(0), 6
    paths = [trees.paths_of([None, 0, 0, 1, 2, 3], room, 4)] * 2
    drafts = dict(draft_tokens=[[1, 2, 3, 4, 5]] * 2, paths=paths)
    logits = torch.randn(12, VOCABULARY).tolist()
    if case == "first":
        return ops.eagle_prepare, tensors(trees.verified_step(rng, 3, room, 3))
    if case == "later":
        given = trees.growing_trees(rng, 2, room, 3, 2, 2)
        return ops.eagle_prepare, tensors(given | {"next_draft_paths": paths})
    if case in ("greedy", "typical"):
        settings = dict.fromkeys(
            ["temperature", "posterior_alpha", "posterior_threshold"], [0.5] * 2
        )
        given = dict(logits=logits[:5], draft_lens=[2, 1], rand_data=[[0.5] * room] * 2, **settings)
        return ops.eagle_accept, tensors(given | drafts | {"greedy_sampling": case == "greedy"})
    given = drafts | dict(layer_idx=1, num_layers=3, logits=logits[:4], draft_lens=[2, 2])
    if case == "static":
        return ops.eagle_decode, tensors(given | {"num_last_token_indices": [4]})
    return ops.eagle_decode, tensors(
        given
        | dict(
            num_layers=2 if case == "last" else 3,
            use_dynamic_tree=True,
            dynamic_top_k=2,
            paths=[trees.paths_of([None, 0, 0], room, 4, marked=(1, 2))] * 2,
            **dict.fromkeys(["scores", "pool_scores"], [[-1.0, -2.0]] * 2),
            **dict.fromkeys(["expand_indices", "pool_tokens"], [[1, 2]] * 2),
            pool_parents=[[0, 0]] * 2,
        )
    )


def spoiled(tensor, share, rng):
    floats = [math.nan, math.inf, -math.inf, -1.0, 0.0, 1.0, 3e38]
    choices = floats if tensor.is_floating_point() else [*EXTREMES, *range(8), *range(8)]
    values = [rng.choice(choices) if rng.random() < share else x for x in tensor.flatten().tolist()]
    return tensor.new_tensor(values).view(tensor.shape)


CASES = ["first", "later", "greedy", "typical", "static", "dynamic", "last"]


@pytest.mark.parametrize("case", CASES)
def test_garbage_stays_within_bounds_and_each_result_is_written(case, guarded, request):
    def run(seed, share):
        operator, given = example(case, rng := random.Random(seed))
        given |= {n: spoiled(x, share, rng) for n, x in given.items() if torch.is_tensor(x)}
        result = operator(**given)
        for name, each in result._asdict().items():
            assert each is None or (each.view(torch.int32) != UNWRITTEN).all(), name
        if case == "first":
            assert result.hidden_states_indices.min() >= 0
            assert result.hidden_states_indices.max() < len(given["input_ids"])
        if operator is ops.eagle_prepare:
            assert result.last_token_indices.min() >= 1
            assert result.last_token_indices.max() <= len(result.output_ids)
        if operator is ops.eagle_accept:
            assert -1 <= result.accepted_tokens.min() <= result.accepted_tokens.max() < VOCABULARY

    run(0, 0.3), run(1, 1.0)
    request.getfixturevalue("by_definition")
    for seed in range(20):
        run(seed, 0.05 * (seed + 1))


def test_non_leaves_past_the_limit_are_left_out(guarded):
    given = trees.growing_trees(random.Random(0), 2, 10, 2, 2, 1)
    given["next_draft_paths"] = [trees.paths_of([None, 0, 0, 0, 0, 1, 2, 3, 4], 10, 3)] * 2
    result = ops.eagle_prepare(**tensors(given))
    assert result.output_ids.tolist() == [x for row in given["next_draft_tokens"] for x in row[:2]]
    assert result.last_token_indices.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("case", CASES[2:])
def test_rows_of_nan_give_tokens_of_the_vocabulary(case):
    operator, given = example(case)
    given["logits"][[0, 3]] = math.nan
    given["logits"][1, ::2] = math.nan
    result = operator(**given)
    for tokens, length in zip(*result[:2], strict=True):
        assert length > 0 and 0 <= tokens[:length].min() <= tokens[:length].max() < VOCABULARY
    on_cpu = {n: x.cpu() if torch.is_tensor(x) else x for n, x in given.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_operator.operator, "interpreting", lambda: False)
        assert torch.equal(operator(**on_cpu)[0], result[0].cpu())


@pytest.mark.parametrize(
    ("case", "name", "index", "value", "message"),
    [
        ("later", "next_draft_paths", (1, 0, 3), 9, "paths[1][0] = [0, 1, 3, 9] holds 9, but"),
        ("later", "next_draft_paths", (0, 1, 0), 1, "does not start at the root"),
        ("later", "next_draft_paths", (0, 0, 1), -1, "goes on after a -1"),
        ("later", "next_draft_paths", (0, 1, 2), 3, "gives node 3 a second parent"),
        ("later", "next_draft_paths", (0, 1, 2), -1, "has node 5 but no node 4"),
        ("later", "next_draft_paths", (0, slice(2), 1), [2, 1], "not numbered breadth-first"),
        ("later", "max_non_leaves_per_layer", None, 1, "[0] has 2 non-leaves at depth 1, but"),
        ("first", "prev_draft_lens", 1, 6, "prev_draft_lens[1] must be 0 to 5, got 6"),
        ("first", "accepted_lens", ..., 5, "accepted_lens["),
        ("first", "accepted_path_ids", ..., 6, "must be 0 to 5, got 6"),
        ("first", "sequence_lengths", 2, 0, "sequence_lengths[2] must be"),
        ("first", "input_spec_decoding_generation_lengths", None, [], "make room for"),
        ("greedy", "draft_lens", 0, -1, "draft_lens[0] must be 0 to 5, got -1"),
        ("greedy", "draft_lens", 0, 4, "need 7 rows of logits, got 5"),
        ("static", "num_last_token_indices", 0, 3, "is 3, but depth 1 has 4 non-leaves"),
        ("static", "draft_lens", 1, 3, "draft_lens[1] is 3, but that tree has 2 drafts"),
        ("dynamic", "expand_indices", (1, 0), 3, "expand_indices[1, 0] must be 1 to 2, got 3"),
        ("dynamic", "paths", (1, 1), -1, "paths[1] must have 2 nodes at depths 1 to 1"),
        ("last", "pool_parents", (0, 1), 2, "pool_parents[0, 1] must be 0 to 1, got 2"),
    ],
)
def test_checking_names_the_fault(case, name, index, value, message, by_definition):
    operator, given = example(case)
    operator(**given, check=True)
    if index is None:
        given |= tensors({name: value})
    else:
        given[name][index] = given[name].new_tensor(value)
    with pytest.raises(ValueError, match=re.escape(message)):
        operator(**given, check=True)


@pytest.mark.parametrize(
    ("case", "changes", "error", "message"),
    [
        ("first", dict(input_ids=None), TypeError, "input_ids must be a tensor"),
        ("first", dict(input_gen_tokens=[0] * 99), ValueError, "must be part of the"),
        ("later", dict(layer_idx=3), ValueError, "layer_idx must be 0 to 2, got 3"),
        ("later", dict(layer_idx=3, num_layers=4), ValueError, "5 to 16 columns, got 4"),
        ("later", dict(hidden_size_batch_level_starts=[0]), ValueError, "shape [7], got [1]"),
        ("greedy", dict(draft_tokens=[[1]] * 2), ValueError, "have 5 draft tokens, got 1"),
        ("greedy", dict(paths=[[[0, 1]] * 513] * 2), ValueError, "2 to 512 nodes, got 513"),
        ("typical", dict(rand_data=None), TypeError, "rand_data must be a tensor"),
        ("dynamic", dict(dynamic_top_k=None), TypeError, "dynamic_top_k must be an int"),
        ("dynamic", dict(logits=[[0.0] * 4] * 3), ValueError, "4 rows or more, got 3"),
        ("dynamic", dict(scores=[[0.0]] * 2), ValueError, "scores must have 2 columns or more"),
        ("dynamic", dict(layer_idx=0, dynamic_top_k=3), ValueError, "grow 7 nodes, but paths"),
    ],
)
def test_wrong_arguments_are_refused(case, changes, error, message):
    operator, given = example(case)
    with pytest.raises(error, match=re.escape(message)):
        operator(**given | tensors(changes))
