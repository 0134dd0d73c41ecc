"""References for the tests of sampling, written apart from the product's own."""

import math

import torch


def kept_counts(row, temperature=1.0, top_k=0, top_p=1.0, rule="transformers", slack=1e-5):
    """The fewest and the most of a row's best tokens that may stay, given rounding."""
    values = row.double().cpu().nan_to_num(-math.inf, None, -math.inf).sort(descending=True).values
    values = values[values > -math.inf]
    if temperature == 0 and rule != "xllm":
        return (min(1, len(values)),) * 2
    if 0 < top_k < len(values):
        values = values[:top_k] if rule == "xllm" else values[values >= values[top_k - 1]]
    if top_p >= 1 or not len(values):
        return len(values), len(values)
    mass = (values / (temperature or 1)).softmax(0)
    ahead = mass.cumsum(0) - mass
    return tuple(max(1, int((ahead < top_p + each).sum())) for each in (-slack, slack))


def best_tokens(row, count):
    """As a mask. Equal logits go by id."""
    order = row.float().nan_to_num(-math.inf, None, -math.inf).sort(descending=True, stable=True)
    return torch.zeros_like(row, dtype=torch.bool).index_fill_(0, order.indices[:count], True)


def distribution(row, temperature=1.0, **limits):
    fewest, most = kept_counts(row, temperature, **limits)
    assert fewest == most, "choose a row whose cut is clear"
    scaled = row.double() / (temperature or 1)
    return scaled.masked_fill(~best_tokens(row, most), -math.inf).softmax(0)


def follows(tokens, probabilities):
    """Pearson's test, which a fair sampler fails about once in a million times."""
    counts = tokens.bincount(minlength=len(probabilities)).double()
    expected = probabilities.double() * len(tokens)
    if counts[expected == 0].any():
        return False
    is_rare = expected < 10
    counts, expected = (
        torch.cat([each[~is_rare], each[is_rare].sum()[None]]) for each in (counts, expected)
    )
    statistic = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    freedom = (expected > 0).sum() - 1
    return bool(not freedom or torch.special.gammaincc(freedom / 2.0, statistic / 2) > 1e-6)
