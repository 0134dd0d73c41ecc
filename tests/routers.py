"""Handwritten routers. Each takes logits and a bias for each expert, and gives ids and weights."""

import math

import torch
from torch.nn import functional

import moefuse
from tests.support import DEVICE, Experts


def topk(scores, k):
    """`torch.topk` leaves ties open. Outside a trace this one settles them as moefuse does."""
    if type(scores) is not torch.Tensor or torch.compiler.is_compiling():
        return scores.topk(k)
    values, ids = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], ids[..., :k]


def softmax_first(logits, bias, k=3):
    weights, ids = topk(logits.softmax(-1, torch.float32), k)
    return ids, weights


def renormalised(logits, bias, k=3):
    ids, weights = softmax_first(logits, bias, k)
    return ids, (weights / weights.sum(-1, keepdim=True)).to(logits.dtype)


def softmax_last(logits, bias):
    best, ids = topk(logits, 3)
    return ids, best.softmax(-1)


def biased_sigmoid(logits, bias, k=3):
    scores = logits.float().sigmoid()
    ids = topk(scores + bias, k)[1]
    weights = scores.gather(1, ids)
    return ids, 2.5 * weights / (weights.sum(-1, keepdim=True) + 1e-20)


def narrow_sigmoid(logits, bias):
    """Scores that are rounded to the model's dtype tie where their logits do not."""
    weights, ids = topk((4 * logits).sigmoid(), 3)
    return ids, weights


def grouped(logits, bias, groups=4, kept=2, best=2, fill=-math.inf, k=3):
    scores = logits.float().sigmoid()
    biased = (scores + bias).unflatten(-1, (groups, -1))
    merit = topk(biased, best)[0].sum(-1) if best > 1 else biased.amax(-1)
    allowed = torch.zeros_like(merit, dtype=torch.bool).scatter(1, topk(merit, kept)[1], True)
    ids = topk(biased.masked_fill(~allowed[..., None], fill).flatten(1), k)[1]
    return ids, scores.gather(1, ids)


def masked(logits, bias):
    best, ids = topk(logits.masked_fill(bias < 0, -math.inf), 3)
    return ids, best.softmax(-1)


def two_norm(logits, bias):
    weights, ids = topk(functional.softplus(logits.float()).sqrt(), 3)
    return ids, functional.normalize(weights, dim=-1) * bias[ids]


def two_rounds(logits, bias):
    first, one = logits.max(-1, keepdim=True)
    rest = logits.scatter(-1, one, -math.inf)
    two = rest.argmax(-1, keepdim=True)
    return torch.cat([one, two], -1), torch.cat([first, rest.gather(-1, two)], -1).softmax(-1)


def with_a_skip(logits, bias):
    """The last logit stands for no expert."""
    weights, ids = topk(logits.float().softmax(-1)[:, 1:], 3)
    skips = ids == logits.shape[1] - 2
    return (ids + 1).masked_fill(skips, 0).int(), weights.masked_fill(skips, 0)


ROUTERS = {
    "softmax first": softmax_first,
    "renormalised": renormalised,
    "softmax last": softmax_last,
    "biased sigmoid": biased_sigmoid,
    "narrow sigmoid": narrow_sigmoid,
    "groups by two best": grouped,
    "groups by three best": lambda logits, bias: grouped(logits, bias, best=3),
    "groups by maximum": lambda logits, bias: grouped(logits, bias, best=1, fill=0.0),
    "five groups": lambda logits, bias: grouped(logits, bias, groups=5, kept=3),
    "one group": lambda logits, bias: grouped(logits, bias, groups=1, kept=1),
    "masked": masked,
    "two-norm and a scale for each expert": two_norm,
    "two rounds": two_rounds,
    "a skip": with_a_skip,
}


def routed(router, project=functional.linear):
    def layer(x, matrix, bias, gate_up, down):
        logits = project(x, matrix)
        ids, weights = router(logits, bias)
        return moefuse.ops.moe(x, ids, weights, gate_up, down), ids, weights, logits

    return layer


def router_inputs(tokens=5, experts=20, dtype=torch.float32, hidden=32):
    """Small multiples of 1/8, so that no logit depends on the order of its sum."""
    *_, gate_up, down = Experts.random(1, hidden, 16, experts, 1, dtype).arguments
    x, matrix = (torch.randint(-4, 5, (n, hidden), device=DEVICE) / 8 for n in (tokens, experts))
    bias = 0.3 * torch.randn(experts, device=DEVICE)
    return [x.to(dtype), matrix.to(dtype), bias, gate_up, down]
