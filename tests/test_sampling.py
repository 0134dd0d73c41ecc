import functools
import math

import numpy
import pytest
import torch

from moefuse import ops
from moefuse.ir.decoding import Sampling, Step
from moefuse.ir.decoding.distribution import Distribution, Given
from moefuse.ir.decoding.draw import Draw
from moefuse.ir.options import Options
from moefuse.runtime.step_operator import STEP
from tests.distributions import best_tokens, distribution, follows, kept_counts
from tests.support import DEVICE, assert_close

tensor = functools.partial(torch.tensor, device=DEVICE)
randn = functools.partial(torch.randn, device=DEVICE)
VOCABULARY = 151_936


def assert_filters(logits, settings, rule="transformers", **options):
    """`settings` has a temperature, a k and a p for each row."""
    temperature, top_k, top_p = map(tensor, zip(*settings, strict=True))
    given = dict(temperature=temperature.float(), top_k=top_k, top_p=top_p.float(), rule=rule)
    filtered, ids = (run(logits, **given, **options) for run in (ops.filter_logits, ops.sample))
    for row, out, token, each in zip(logits, filtered, ids, settings, strict=True):
        is_kept, (fewest, most) = out > -math.inf, kept_counts(row, *each, rule)
        assert fewest <= is_kept.sum() <= most, each
        assert torch.equal(is_kept, best_tokens(row, int(is_kept.sum()))), each
        assert is_kept[token] if most else token == 0
        torch.testing.assert_close(out[is_kept], row[is_kept] / (each[0] or 1))


def awkward_rows(size, dtype):
    rows = randn(8, size) * tensor([1, 5, 0.01, 1, 1, 0, 1, 30])[:, None]
    rows[3] = rows[3].round()  # many ties, and zeros of both signs
    rows[4, torch.rand(size) < 0.9] = -math.inf
    rows[6, ::3], rows[6, 1::7] = math.nan, -6e4
    return rows.to(dtype)


SETTINGS = [(1, 0, 0.9), (0.7, 50, 0.9), (2, 0, 0.3), (1, 20, 1), (1, 150, 0.95), (1, 7, 0.6)]
SETTINGS += [(0.5, 0, 1), (0, 0, 1)]


@pytest.mark.parametrize(("rule", "dtype"), [("transformers", "float32"), ("xllm", "bfloat16")])
def test_each_row_keeps_what_its_own_settings_say(way, rule, dtype):
    assert_filters(awkward_rows(333, getattr(torch, dtype)), SETTINGS, rule, **way)


@pytest.mark.parametrize("way", ["cuda"], indirect=True)
def test_a_cluster_shares_a_long_row(way):
    """The second row's ties overflow the list, and the third needs only a few groups."""
    logits = awkward_rows(16_640, torch.float32)[[0, 5, 1]]
    settings = [(1, 9000, 0.8), (1, 0, 0.7), (1, 50, 0.9)]
    assert_filters(logits, settings)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [50_257, VOCABULARY, 262_400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_vocabularies_at_every_cluster_size(size, dtype):
    for batch in (8, 32, 64, 72):
        logits = torch.cat([awkward_rows(size, dtype) for _ in range(batch // 8)])
        choices = [*SETTINGS, (1, 3000, 0.99), (1, 40_000, 1), (1, 0, 0), (1, 1, 0.5), (1, 0, 0.99)]
        settings = [choices[n] for n in torch.randint(len(choices), (batch,)).tolist()]
        assert_filters(logits, settings)
    assert_filters(logits[:8], SETTINGS, "xllm", target="triton")


@pytest.mark.parametrize("batch", [1, 8])
def test_ties_follow_the_rule_at_any_batch(way, batch):
    """Hazard 34. The second row's boundaries are exact in binary."""
    leaders = tensor([5.0, 1, 5, 5, 0, 5, 5, 2, 5, -1]).expand(batch, -1)
    quarters = tensor([-math.inf, 3, 3, 3, 3, *[-math.inf] * 5]).expand(batch, -1)
    half = tensor([0.5, 0.25, 0.125, 0.0625, 0.0625, *[0] * 5]).log().expand(batch, -1)

    def kept(logits, top_k, top_p, rule):
        given = dict(top_k=tensor([top_k] * batch), top_p=tensor([top_p] * batch), rule=rule)
        (tokens,) = ops.filter_logits(logits, **given, **way).isfinite().unique(dim=0)
        return tokens.nonzero().flatten().tolist()

    assert kept(leaders, 4, 1.0, "transformers") == [0, 2, 3, 5, 6, 8]
    assert kept(leaders, 4, 1.0, "xllm") == [0, 2, 3, 5]
    assert kept(half, 0, 0.9, "transformers") == [0, 1, 2, 3]
    if batch == 1:
        assert kept(quarters, 0, 0.5, "transformers") == [1, 2]
        assert kept(quarters, 0, 0.5, "xllm") == [1, 2, 3]


def test_sliced_logits_equal_their_copy(way):
    """Hazard 35, at its own size on a GPU. Past the slice lie larger logits."""
    rows, size = (8, 50_257) if DEVICE == "cuda" else (2, 257)
    padded = randn(rows, size + 47) * 4
    padded[:, size:] = 100
    sliced = ops.filter_logits(padded[:, :size], top_p=0.9, **way)
    assert torch.equal(sliced, ops.filter_logits(padded[:, :size].contiguous(), top_p=0.9, **way))
    for row, out in zip(padded[:, :size], sliced, strict=True):
        fewest, most = kept_counts(row, top_p=0.9)
        assert 0 < fewest <= out.isfinite().sum() <= most


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}])
def test_rows_that_are_not_finite_give_ids_in_range(way, settings):
    logits = randn(4, 130)
    logits[0], logits[1], logits[2, :-1], logits[3, 77] = math.nan, -math.inf, math.nan, math.inf
    assert ops.sample(logits, **settings, **way).tolist() == [0, 0, 129, 77]


@pytest.mark.parametrize("draw", Draw)
def test_kernels_draw_as_the_definition_does(way, draw):
    """With every choice that only a matched graph makes."""
    rows = Distribution(
        *[Given.NUMBER] * 3, rounding=torch.bfloat16, high_ids_first=True, min_tokens=3
    )
    made = dict(id_dtype=torch.int32, filtered_dtype=torch.float32, probability_dtype=torch.float32)
    step = Sampling(distribution=rows, draw=draw, **made, options=Options(**way))
    logits = (randn(3, 300) * tensor([1, 3, 40])[:, None]).round().bfloat16()
    random = torch.rand(3, 2) if draw is Draw.UNIFORM else torch.empty(3, 300).exponential_()
    ids, filtered, shares = STEP([logits, random.to(DEVICE)], [0.7, 40, 0.8], step.to_json())
    given = dict(
        logits=logits.cpu(), draws=random, noise=random, temperature=0.7, top_k=40, top_p=0.8
    )
    expected = step.define(given, {})
    assert ids.tolist() == expected["ids"].tolist()
    assert torch.equal(filtered.cpu(), expected["filtered"])
    assert filtered[2].isfinite().sum() == 3
    assert_close(shares.cpu(), expected["probabilities"])
    assert Step.from_json(step.to_json()) == step


@pytest.mark.parametrize(
    "settings", [{}, dict(temperature=0.7, top_k=20), dict(temperature=1.5, top_p=0.6)]
)
def test_samples_follow_the_distribution(by_definition, settings):
    """And the test can tell: it fails for a temperature that is a tenth off."""
    row, count = randn(300) * 2, 20_000
    expected = distribution(row, **settings)
    assert follows(ops.sample(row.expand(count, -1), **settings), expected)
    assert follows(ops.random_sample((3 * expected.float()).expand(count, -1)), expected)
    assert not follows(ops.sample((1.1 * row).expand(count, -1), **settings), expected)


@pytest.mark.gpu
def test_rare_tokens_of_a_large_vocabulary_get_their_share():
    row = randn(VOCABULARY)
    tokens = torch.cat([ops.sample(row.expand(20_000, -1)) for _ in range(150)])
    assert follows(tokens, distribution(row))


@pytest.mark.gpu
def test_a_rows_probabilities_do_not_depend_on_its_batch():
    made = dict(probability_dtype=torch.float32, options=Options(batch_invariant=True))
    step = Sampling(distribution=Distribution(top_p=Given.NUMBER), **made)
    logits = randn(70, 65_536)
    alone, among_few, among_many = (
        STEP([logits[:n]], [0.9], step.to_json())[0] for n in (1, 20, 70)
    )
    assert alone.any() and torch.equal(alone, among_few[:1]) and torch.equal(alone, among_many[:1])


def test_a_generator_reproduces_its_tokens(launched):
    logits, generator = randn(6, 200), torch.Generator(DEVICE)
    state = torch.get_rng_state()
    for run in (ops.sample, lambda rows, **given: ops.random_sample(rows.exp(), **given)):
        first = run(logits, generator=generator.manual_seed(5))
        assert not torch.equal(first, run(logits, generator=generator))
        assert torch.equal(first, run(logits, generator=generator.manual_seed(5)))
    assert torch.equal(state, torch.get_rng_state())
    assert launched[:3] == ["logits_survey", "logits_settle", "sample_pick"]
    assert launched[-2:] == ["sample_weigh", "sample_pick"]


@pytest.mark.gpu
def test_a_graph_draws_afresh_from_new_logits_and_settings():
    logits, top_k = randn(16, VOCABULARY), torch.full((16,), 50, device=DEVICE)
    ops.sample(logits, top_k=top_k, top_p=0.9)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids = ops.sample(logits, top_k=top_k, top_p=0.9)
    graph.replay()
    first = ids.clone()
    graph.replay()
    assert not torch.equal(first, ids)
    logits.normal_(), top_k.fill_(1)
    graph.replay()
    assert torch.equal(ids, logits.argmax(1))


def test_gradients_reach_filtered_logits_and_do_not_hinder_tokens(launched):
    logits = randn(2, 9, requires_grad=True)
    with torch.enable_grad():
        assert torch.equal(ops.sample(logits, temperature=0), logits.argmax(1)) and launched
        with pytest.warns(UserWarning, match="no_grad"):
            kept = ops.filter_logits(logits, temperature=0.5, top_k=3)
        kept[kept.isfinite()].sum().backward()
    assert torch.equal(logits.grad, 2.0 * kept.isfinite())


def test_settings_may_be_numpy_numbers(by_definition):
    logits = randn(2, 9)
    kept = ops.filter_logits(logits, temperature=numpy.float32(0.5), top_k=numpy.int64(3))
    assert torch.equal(kept, ops.filter_logits(logits, temperature=0.5, top_k=3))


def test_no_rows_give_no_tokens():
    assert ops.sample(randn(0, 9), top_k=3, top_p=0.5).shape == (0,)


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        ((9,), {}, r"logits must have shape \[batch, vocabulary\]"),
        ((2, 0), {}, "the vocabulary must have 1 to"),
        ((2, 9), dict(top_p=1.5), "top_p must be 0 to 1"),
        ((2, 9), dict(temperature=-1), "temperature must be 0 or more"),
        ((2, 9), dict(temperature=math.nan), "temperature must be 0 or more"),
        ((2, 9), dict(top_k=2.5), "top_k must be an int or a tensor"),
        ((2, 9), dict(top_k=torch.ones(2)), "top_k must be torch.int32 or torch.int64"),
        ((2, 9), dict(top_p=torch.ones(3)), r"top_p must have shape \[2\], got \[3\]"),
        ((2, 9), dict(rule="vllm"), "rule must be one of transformers, xllm"),
        ((2, 9), dict(min_p=0.1), "got 'min_p'"),
    ],
)
def test_bad_arguments_are_named(shape, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sample(torch.zeros(shape), **given)
