import functools
import math

import pytest
import torch

from moefuse import ops
from moefuse.ir.decoding import Verification
from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.decoding.draw import Draw
from moefuse.runtime.step_operator import STEP
from tests.distributions import distribution, follows
from tests.support import DEVICE
from tests.vectors import cases_of, needs_vectors

tensor = functools.partial(torch.tensor, device=DEVICE)
randn = functools.partial(torch.randn, device=DEVICE)
uncut = pytest.mark.parametrize("way", ["definition", "triton"], indirect=True)


@uncut
@needs_vectors
def test_outside_vectors(way):
    for case in cases_of("chain_rejection"):
        given = {name: tensor(values) for name, values in case["inputs"].items()}
        (out,) = ops.rejection_sample(**case["params"], **given)
        assert out.tolist() == case["expected"]["output_token_ids"]


def packed_by_hand(given):
    """xLLM's rule, in plain Python."""
    x, p, e, u = (
        given[name].tolist()
        for name in ("draft_token_ids", "target_probs", "uniform_probs", "uniform_rand")
    )
    out, first = [], 0
    for count, bonus in zip(
        given["num_draft_tokens"].tolist(), given["bonus_token_ids"], strict=True
    ):
        emitted = []
        for row in range(first, first + count):
            if x[row] < 0:
                break
            q = [float(token == x[row]) for token in range(len(p[row]))]
            q = given["draft_probs"][row].tolist() if "draft_probs" in given else q
            if u[row] >= (p[row][x[row]] / q[x[row]] if q[x[row]] else p[row][x[row]] > 0):
                scores = [max(a - b, 0) / c for a, b, c in zip(p[row], q, e[row], strict=True)]
                emitted.append(scores.index(max(scores)))
                break
            emitted.append(x[row])
        else:
            emitted.append(int(bonus))
        out += emitted + [-1] * (count + 1 - len(emitted))
        first += count
    return out


def packed(counts, size=140):
    total = sum(counts)
    p = (4 * randn(total, size)).softmax(-1)
    q = (p.log() + 0.5 * randn(total, size)).softmax(-1)
    return dict(
        draft_token_ids=q.argmax(-1).int(),
        num_draft_tokens=tensor(counts).int(),
        cu_num_draft_tokens=tensor(counts).cumsum(0).int(),
        draft_probs=q,
        target_probs=p,
        bonus_token_ids=torch.arange(len(counts), device=DEVICE).int(),
        uniform_rand=torch.rand(total, device=DEVICE),
        uniform_probs=torch.empty_like(p).exponential_(),
        max_spec_len=max(counts),
    )


@uncut
@pytest.mark.parametrize("has_draft", [True, False])
def test_packed_chains_follow_the_rule(way, has_draft):
    given = packed([3, 0, 1, 5, 2, 4, 3, 0])
    drafts = given["draft_token_ids"]
    given["draft_probs"][0, drafts[0]], given["uniform_rand"][[3, 4, 9]], drafts[10] = 0, 0, -1
    if not has_draft:
        del given["draft_probs"]
    out = ops.rejection_sample(**given).output_token_ids
    assert out.dtype == torch.int32 and out.tolist() == packed_by_hand(given)


@uncut
def test_packed_chains_with_no_drafts_or_more_than_stated(way, launched):
    assert ops.rejection_sample(**packed([0, 0])).output_token_ids.tolist() == [0, 1]
    assert bool(launched) == bool(way)  # the definition could not be part of a CUDA graph
    given = packed([40, 1]) | dict(max_spec_len=4)
    out = ops.rejection_sample(**given | dict(draft_probs=given["target_probs"])).output_token_ids
    assert torch.equal(out[:15], given["draft_token_ids"][:15]) and 0 <= out[15] < 140
    assert out[16:].tolist() == [-1] * 25 + [given["draft_token_ids"][40], 1]


def chains(batch=4, drafts=3, size=200, dtype=torch.bfloat16):
    target = 4 * randn(batch, drafts + 1, size)
    draft = (target[:, :-1] + 0.7 * randn(batch, drafts, size)).to(dtype)
    return dict(
        draft_token_ids=draft.argmax(-1), target_logits=target.to(dtype), draft_logits=draft
    )


def by_the_definition(monkeypatch, **given):
    """On the CPU, with the same draws."""
    torch.manual_seed(1)
    random = torch.rand(len(given["draft_token_ids"]), 2 + given["draft_token_ids"].shape[1])
    monkeypatch.setattr(ops.rejection, "uniform", lambda like, *_, **__: random.to(like.device))
    actual = ops.rejection_sample_logits(**given)
    monkeypatch.setattr("moefuse.runtime.operator.interpreting", lambda: False)
    on_cpu = {name: each.cpu() if torch.is_tensor(each) else each for name, each in given.items()}
    return [each.cpu() for each in actual], ops.rejection_sample_logits(**on_cpu)


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("triton", dict()),
        ("triton", dict(draft_logits=None, temperature=0.7)),
        ("triton", dict(temperature=0)),
        ("triton", dict(temperature=torch.tensor([0, 1, 0, 2.0]))),
        ("triton", dict(draft_settings=dict(top_k=5))),
        ("cuda", dict(top_p=0.8, draft_settings=dict(temperature=0.7, top_k=5))),
    ],
    indirect=["way"],
)
def test_kernels_verify_as_the_definition_does(way, settings, monkeypatch):
    given = chains() | {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in settings.items()}
    given["draft_token_ids"][1, 1:], given["draft_token_ids"][2, 2] = -1, 10**9
    actual, expected = by_the_definition(monkeypatch, **given, **way)
    assert all(map(torch.equal, actual, expected)) and expected.output_lens.unique().numel() > 1


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, dict(temperature=0), dict(top_k=50, top_p=0.9)])
@pytest.mark.parametrize(("batch", "size"), [(1, 151_936), (24, 50_257)])
def test_real_vocabularies(batch, size, settings, monkeypatch):
    actual, expected = by_the_definition(monkeypatch, **chains(batch, 4, size), **settings)
    assert all(map(torch.equal, actual, expected))


@uncut
@pytest.mark.parametrize("greedy", [False, True])
def test_the_results_that_only_a_graph_asks_for(way, greedy):
    drafts, target, draft = chains(dtype=torch.float32).values()
    u, noise = torch.rand(4, 3, device=DEVICE), torch.empty(4, 200, device=DEVICE).exponential_()
    p, q = target.softmax(-1), torch.cat([draft.softmax(-1), 0 * draft[:, :1]], 1)
    if greedy:
        rules = dict(target=Distribution(greedy=True), outputs=("verdicts", "accepted", "best"))
        operands, passes = [drafts, target[:, :3]], target[:, :3].argmax(-1) == drafts
    else:
        rules = dict(target=Distribution(probabilities=True), draft=Distribution(), draw=Draw.NOISE)
        rules |= dict(outputs=("verdicts", "accepted", "next_token"), inclusive=True)
        operands = [drafts, p, draft, u, noise]
        passes = u <= (p / q)[:, :3].gather(2, drafts[..., None])[..., 0]
    verdicts, accepted, last = STEP(operands, [], Verification(**rules).to_json())
    assert torch.equal(verdicts, passes) and torch.equal(accepted, passes.cumprod(1).sum(1))
    recovered = ((p - q).clamp(min=0)[range(4), accepted] / noise).argmax(-1)
    assert torch.equal(last, target[:, :3].argmax(-1) if greedy else recovered)


@pytest.mark.parametrize("draft_settings", [dict(temperature=0.7, top_k=5), dict(temperature=0)])
def test_the_output_follows_the_target(by_definition, draft_settings):
    """Hazard 30. A verifier that takes the drafts to come from another distribution fails."""
    count, target = 200_000, randn(2, 64).bfloat16()
    draft = (target[0] + 0.7 * randn(64)).bfloat16().expand(count, -1)
    given = dict(
        draft_token_ids=ops.sample(draft, **draft_settings)[:, None],
        target_logits=target.expand(count, -1, -1),
        draft_logits=draft[:, None],
        temperature=0.7,
    )
    tokens, lens = ops.rejection_sample_logits(**given, draft_settings=draft_settings)
    assert follows(tokens[:, 0], distribution(target[0], 0.7))
    assert follows(tokens[lens == 2, 1], distribution(target[1], 0.7))
    biased = ops.rejection_sample_logits(**given).output_token_ids
    assert not follows(biased[:, 0], distribution(target[0], 0.7))


def test_packed_output_follows_the_target_without_given_noise(by_definition):
    count, (p, q) = 20_000, randn(2, 40).softmax(-1)
    ones = torch.ones(count, dtype=torch.int32, device=DEVICE)
    (out,) = ops.rejection_sample(
        draft_token_ids=ops.random_sample(q.expand(count, -1)),
        num_draft_tokens=ones,
        cu_num_draft_tokens=ones.cumsum(0),
        target_probs=p.expand(count, -1),
        draft_probs=q.expand(count, -1),
        bonus_token_ids=ones,
        max_spec_len=1,
    )
    assert follows(out[::2], p) and not follows(out[::2], q)


@uncut
def test_rows_of_nan_emit_nothing_impossible(way):
    """Hazard 31. The target allows only two tokens, and the bad drafts name another."""
    size = 50_257 if DEVICE == "cuda" or not way else 257
    given = chains(3, 1, size)
    target, draft = given["target_logits"], given["draft_logits"]
    target[1:, :, :-2], target[0, 0], draft[1], draft[2, 0, 5] = (
        -math.inf,
        math.nan,
        math.nan,
        math.inf,
    )
    given["draft_token_ids"][:] = 5
    tokens, lens = ops.rejection_sample_logits(**given)
    assert lens.tolist() == [1, 1, 1] and 0 <= tokens[0, 0] < size
    assert set(tokens[1:, 0].tolist()) <= {size - 2, size - 1}


@uncut
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_output_ends_at_a_stop_token(way, temperature):
    """Hazard 32."""
    tokens = tensor([[3, 7, 4, 5, 6, 2], [3, 4, 5, 6, 2, 8], [3, 4, 5, 6, 2, 1]])
    logits = 100.0 * torch.nn.functional.one_hot(tokens, 10)
    out, lens = ops.rejection_sample_logits(
        draft_token_ids=tokens[:, :5],
        target_logits=logits,
        temperature=temperature,
        stop_token_ids=tensor([8, 7, 9]),
    )
    assert out.tolist() == [[3, 7, -1, -1, -1, -1], *tokens[1:].tolist()]
    assert lens.tolist() == [2, 6, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(target_logits=torch.zeros(4, 3, 200)), "must have 4 rows for each request"),
        (dict(draft_logits=torch.zeros(4, 3, 199)), r"draft_logits must have shape \[4, 3, 200\]"),
        (dict(draft_token_ids=torch.zeros(4, 3)), "draft_token_ids must be torch.int32"),
        (dict(draft_settings=dict(topk=3)), "a setting must be one of temperature, top_k, top_p"),
        (dict(stop_token_ids=[2]), "stop_token_ids must be a tensor"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {name: each.cpu() for name, each in chains().items()}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.rejection_sample_logits(**given | changes)
