"""Handwritten layers of experts. Each keyword changes one step, into a look-alike or a variant."""

import torch
from torch.nn import functional

from tests.support import swiglu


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
