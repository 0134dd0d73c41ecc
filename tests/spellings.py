"""Handwritten layers of experts. Each keyword changes one step, into a look-alike or a variant."""

import torch
from torch.nn import functional

from tests.support import DEVICE, Experts, error, swiglu


def only_finding(module):
    report = module.meta["moefuse"]
    (finding,) = report.fused + report.skipped
    return finding


def assert_agree(actual, expected, tolerance=0.02):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert error(actual, expected) < tolerance


def grouped_gemm(rows, stack, ends):
    return functional.grouped_mm(rows, stack.mT, offs=ends)


def unsort_by_argsort(rows, order):
    return rows[order.argsort()]


def keep(value, *_):
    return value


def grouped(
    x, ids, weights, gate_up, down, bias,
    *,
    sort=lambda flat: flat.sort(stable=True),
    token=lambda order, top_k: order // top_k,
    count=lambda chosen, experts: torch.histc(chosen.float(), experts, 0, experts - 1),
    split=lambda both: both.chunk(2, -1),
    activation=swiglu,
    bias_row=lambda chosen, flat: chosen,
    after=keep,
    weight_row=keep,
    unsort=unsort_by_argsort,
    total=lambda rows, tokens, top_k: rows.view(tokens, top_k, -1).sum(1),
):  # fmt: skip
    (tokens, top_k), flat = ids.shape, ids.flatten()
    chosen, order = sort(flat)
    ends = count(chosen, len(down)).cumsum(0, dtype=torch.int32)
    both = grouped_gemm(x[token(order, top_k)], gate_up, ends)
    rows = grouped_gemm(activation(*split(both)), down, ends) + bias[bias_row(chosen, flat)]
    rows = after(rows, chosen) * weights.flatten()[weight_row(order)][:, None]
    return total(unsort(rows, order), tokens, top_k)


def batched(
    x, ids, weights, gate_up, down, bias,
    *,
    repeat=lambda x, top_k: x.repeat_interleave(top_k, 0),
    resolve=keep,
    down_row=keep,
    split=lambda both: both.chunk(2, -1),
    activation=swiglu,
    after=keep,
    weigh=lambda rows, weights: rows * weights[..., None],
):  # fmt: skip
    (tokens, top_k), flat = ids.shape, ids.flatten()
    chosen = resolve(flat)
    both = torch.bmm(gate_up[chosen], repeat(x, top_k)[..., None])[..., 0]
    rows = torch.bmm(down[down_row(chosen)], activation(*split(both))[..., None])[..., 0]
    rows = after(rows + bias[chosen], flat)
    return weigh(rows.view(tokens, top_k, -1), weights).sum(1)


# The layers below choose their own experts. They take the tensors of `routed_inputs`.


def routed_inputs(tokens=5, dtype=torch.bfloat16, experts=6, width=48):
    """Tokens, their scores, and the stacks of gate, up and down."""
    layer = Experts.random(tokens, width=width, experts=experts, top_k=1, dtype=dtype)
    # Scores that differ even in bf16, so that no tie decides an expert.
    ranks = torch.rand(tokens, experts, device=DEVICE).argsort()
    scores = (ranks + 1 + torch.rand(ranks.shape, device=DEVICE) / 2) / experts
    return layer.x, scores.to(dtype), layer.gate, layer.up, layer.down


def gathered(
    x, scores, gate, up, down,
    *,
    top_k=2,
    project=lambda x, chosen: torch.einsum("ti,taoi->tao", x, chosen),
    activation=swiglu,
    finish=lambda mid, chosen, weights: torch.einsum(
        "tai,ta->ti", torch.einsum("tao,taio->tai", mid, chosen), weights
    ),
):  # fmt: skip
    weights, ids = scores.topk(top_k)
    return finish(activation(project(x, gate[ids]), project(x, up[ids])), down[ids], weights)


def widened(index, rows):
    return index[:, None].expand(-1, rows.shape[1])


def scale(rows, weights):
    return (rows.float() * weights[:, None]).to(rows.dtype)


def scattered(
    x, scores, gate, up, down,
    *,
    top_k=2,
    choose=lambda scores, top_k: scores.topk(top_k),
    count=lambda flat, experts: torch.histc(flat.float(), experts, 0, experts),
    take=lambda x, token: x.gather(0, widened(token, x)),
    before=keep,
    between=keep,
    after=scale,
    base=torch.zeros_like,
    add=lambda base, token, rows: base.scatter_add(0, widened(token, rows), rows),
):  # fmt: skip
    weights, ids = choose(scores, top_k)
    ends = count(ids.flatten(), len(down)).cumsum(0, dtype=torch.int32)
    order = ids.flatten().argsort(stable=True)
    weights, token = weights.flatten()[order], order // top_k
    rows = before(take(x, token), weights)
    mid = between(swiglu(grouped_gemm(rows, gate, ends), grouped_gemm(rows, up, ends)), weights)
    return add(base(x), token, after(grouped_gemm(mid, down, ends), weights))


def dense(
    x, scores, gate, up, down,
    *,
    top_k=2,
    mask=lambda scores, weights, ids: torch.zeros_like(scores).scatter(1, ids, weights),
    project=lambda x, stack: torch.einsum("th,eih->tei", x, stack),
    activation=swiglu,
    finish=lambda mid, down, mask: torch.einsum("tei,ehi,te->th", mid, down, mask),
):  # fmt: skip
    kept = mask(scores, *scores.topk(top_k))
    return finish(activation(project(x, gate), project(x, up)), down, kept)


def input_scaled(
    x, scores, gate, up, down,
    *,
    top_k=2,
    unchosen=-torch.inf,
    activation=swiglu,
    after=keep,
):  # fmt: skip
    logits, ids = scores.topk(top_k)
    weights = torch.full_like(scores, unchosen).scatter(1, ids, logits).sigmoid()
    rows = x * weights.T[..., None]
    return after(activation(rows @ gate.mT, rows @ up.mT) @ down.mT, down).sum(0)


def switched(
    x, scores, gate, up, down,
    *,
    choose=lambda scores: scores.max(-1),
    unsort=unsort_by_argsort,
    finish=lambda rows, weights, x: rows * weights[:, None],
):  # fmt: skip
    """One expert for each token, and so no sum. With no `unsort` it gathers the weights."""
    weights, ids = choose(scores)
    if unsort is None:
        mid = swiglu(gate[ids] @ x[..., None], up[ids] @ x[..., None])
        return finish((down[ids] @ mid)[..., 0], weights, x)
    order = ids.argsort()
    ends = torch.histc(ids.float(), len(down), 0, len(down)).cumsum(0, dtype=torch.int32)
    mid = swiglu(grouped_gemm(x[order], gate, ends), grouped_gemm(x[order], up, ends))
    return finish(unsort(grouped_gemm(mid, down, ends), order), weights, x)
