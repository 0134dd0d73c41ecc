"""Sampling and verification, as plain PyTorch spells them. Logits are [batch, vocabulary]."""

import math

import torch
from torch.nn import functional
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

CUT = -math.inf


def warpers(temperature=None, top_k=None, top_p=None, **keywords):
    """transformers' own, as one function of the logits. They are made outside any graph."""
    chain = [TemperatureLogitsWarper(temperature)] if temperature else []
    chain += [TopKLogitsWarper(top_k, **keywords)] if top_k else []
    chain += [TopPLogitsWarper(top_p, **keywords)] if top_p is not None else []

    def warp(logits):
        for warper in chain:
            logits = warper(None, logits)
        return logits

    return warp


def vllm_filter(logits, k=None, p=None):
    """One ascending sort serves both settings, which are [batch]."""
    rising, order = logits.sort(dim=-1, descending=False)
    if k is not None:
        place = rising.size(1) - k.to(torch.long)
        rising.masked_fill_(rising < rising.gather(1, place.unsqueeze(1)), CUT)
    if p is not None:
        tail = rising.softmax(dim=-1).cumsum(dim=-1) <= 1 - p.unsqueeze(1)
        tail[:, -1] = False
        rising.masked_fill_(tail, CUT)
    return logits.scatter(-1, order, rising)


def gpt_fast_filter(logits, temperature=1.0, top_k=None):
    logits = logits / max(temperature, 1e-5)
    if top_k is not None:
        leaders, _ = torch.topk(logits, min(top_k, logits.size(-1)))
        logits = torch.where(logits < leaders.select(-1, -1).unsqueeze(-1), CUT, logits)
    return logits


def assigned_top_k(logits, k):
    logits = logits.clone()
    logits[logits < logits.topk(k).values[:, [-1]]] = CUT
    return logits


def scattered_top_k(logits, k):
    leaders, ids = logits.topk(k)
    return torch.full_like(logits, CUT).scatter(-1, ids, leaders)


def xllm_filter(logits, k=None, p=None):
    """Exactly k, by place in a descending sort. A k below 1 keeps all."""
    falling, order = logits.sort(dim=-1, descending=True, stable=True)
    if k is not None:
        k = torch.where(k <= 0, logits.shape[-1], k).unsqueeze(1)
        place = torch.arange(logits.shape[-1], device=logits.device).expand_as(falling)
        falling = falling.masked_fill(place >= k, CUT)
    if p is not None:
        probs = falling.softmax(-1)
        falling = falling.masked_fill(probs.cumsum(-1) - probs > p.unsqueeze(1), CUT)
    return torch.zeros_like(falling).scatter_(-1, order, falling)


def shifted_top_p(logits, p):
    falling, order = logits.sort(descending=True)
    tail = falling.softmax(-1).cumsum(-1) > p
    tail[..., 1:] = tail[..., :-1].clone()
    tail[..., 0] = False
    return logits.masked_fill(tail.scatter(-1, order, tail), CUT)


def unsorted_top_p(logits, p):
    falling, order = logits.sort(descending=True)
    probs = falling.softmax(-1)
    return falling.where(probs.cumsum(-1) - probs < p, CUT).gather(-1, order.argsort(-1))


def by_multinomial(logits):
    return torch.multinomial(logits.softmax(-1), 1)


def by_noise(logits, noise=None):
    probs = logits.softmax(-1, dtype=torch.float32)
    noise = torch.empty_like(probs).exponential_() if noise is None else noise
    return (probs / noise).argmax(-1)


def gpt_fast_sample(logits, temperature=1.0, top_k=None):
    """Of the last position of [batch, length, vocabulary]. It gives the probabilities too."""
    probs = gpt_fast_filter(logits[:, -1], temperature, top_k).softmax(-1)
    noise = torch.empty_like(probs).exponential_(1)
    return torch.argmax(probs / noise, dim=-1, keepdim=True).to(torch.int), probs


def vllm_sample(logits, temperature, k, p, noise=None):
    return by_noise(vllm_filter(logits.float().div(temperature.unsqueeze(1)), k, p), noise)


def sorted_sample(logits, temperature, p):
    """It draws a place among the sorted probabilities, and looks its token up."""
    falling, order = (logits / temperature).softmax(-1).sort(descending=True)
    falling[falling.cumsum(-1) - falling > p] = 0.0
    place = torch.multinomial(falling / falling.sum(-1, keepdim=True), 1)
    return order.gather(-1, place)


# From here on, drafts are [batch, N]. The target has N + 1 rows for each request, and the draft N.


def greedy_count(target, drafts):
    """transformers' expression, for one request."""
    best = target.argmax(dim=-1)
    return ((~(drafts == best[:, :-1])).cumsum(dim=-1) < 1).sum(), best


def greedy_verify(target, drafts):
    best = target.argmax(-1)
    accepted = (best[:, :-1] == drafts).long().cumprod(1).sum(1)
    return accepted, best.gather(1, accepted[:, None])


def greedy_tree(target, candidates):
    """EAGLE's form: [paths, depth, vocabulary], and [paths, depth] with the root and -1s."""
    matches = (candidates[:, 1:] == torch.argmax(target[:, :-1], dim=-1)).int()
    lengths = torch.cumprod(matches, dim=1).sum(dim=1)
    return lengths.max(), lengths


def of_drafts(probs, drafts):
    return probs.gather(-1, drafts.unsqueeze(-1)).squeeze(-1)


def stochastic_count(target, draft, drafts, u):
    p, q = target.softmax(-1), draft.softmax(-1)
    return (u < of_drafts(p[:, :-1], drafts) / of_drafts(q, drafts)).cumprod(-1).sum(-1)


def stochastic_tree(target, candidates, u):
    """The draft was sure of its tokens."""
    passes = u <= of_drafts(target[:, :-1].softmax(-1), candidates[:, 1:])
    return passes.cumprod(-1).sum(-1).max(0)


def gpt_fast_test(target_probs, draft_probs, drafts, u):
    """One request's rejections, from probabilities."""
    place = torch.arange(0, len(drafts), device=drafts.device)
    ratio = target_probs[place, drafts] / draft_probs[place, drafts]
    return u > torch.minimum(torch.ones((), device=u.device), ratio)


def verify_padded(target, draft, drafts, u, noise=None):
    """A row of zeros after q makes the bonus token one more case of p - q."""
    p, q = target.softmax(-1), draft.softmax(-1)
    accepted = (u < of_drafts(p[:, :-1], drafts) / of_drafts(q, drafts)).cumprod(-1).sum(-1)
    request = torch.arange(len(drafts), device=drafts.device)
    q = functional.pad(q, (0, 0, 0, 1))
    residual = (p[request, accepted] - q[request, accepted]).clamp(min=0)
    noise = torch.empty_like(residual).exponential_() if noise is None else noise
    return accepted, (residual / noise).argmax(-1)


def verify_all_rows(target, draft, drafts, temperature=1.0):
    """It makes every residual, picks one, and lays out the tokens."""
    p, q = (target / temperature).softmax(-1), (draft / temperature).softmax(-1)
    ratio = of_drafts(p, drafts) / of_drafts(q, drafts)
    accepted = ((torch.rand_like(ratio) > ratio.clamp(max=1)).cumsum(1) == 0).sum(1)
    rows = torch.cat([torch.relu(p[:, :-1] - q), p[:, -1:]], 1)
    row = rows.gather(1, accepted.view(-1, 1, 1).expand(-1, 1, rows.shape[-1])).squeeze(1)
    token = torch.multinomial(row / row.sum(-1, keepdim=True), 1)
    place = torch.arange(drafts.shape[1] + 1, device=drafts.device)
    tokens = torch.where(place < accepted[:, None], functional.pad(drafts, (0, 1)), token)
    return tokens.masked_fill(place > accepted[:, None], -1)


def verify_selected(p, q, drafts, u, noise):
    """From probabilities. It chooses between the residual and the bonus row."""
    count, request = drafts.shape[1], torch.arange(len(drafts), device=drafts.device)
    accepted = (u <= of_drafts(p, drafts) / of_drafts(q, drafts)).int().cumprod(1).sum(1)
    p_next, q_next = p[request, accepted], q[request, accepted.clamp(max=count - 1)]
    weights = torch.where((accepted < count)[:, None], (p_next - q_next).clamp_min(0), p_next)
    return accepted, (weights / noise).argmax(-1)


def verify_picking_logits(target, draft, drafts, u, noise=None, warp=lambda logits: logits):
    """It picks the two rows of logits first, and takes only their softmax again."""
    count, request = drafts.shape[1], torch.arange(len(drafts), device=drafts.device)
    accepted = stochastic_count(warp(target), warp(draft), drafts, u)
    p = warp(target[request, accepted]).softmax(-1)
    q = warp(draft[request, accepted.clamp(max=count - 1)]).softmax(-1)
    residual = torch.relu(p - q * (accepted != count)[:, None])
    noise = torch.empty_like(residual).exponential_() if noise is None else noise
    return accepted, (residual / noise).argmax(-1)


def verify_sure_draft(target, drafts, u, noise):
    """With no draft probabilities, the residual is p without the draft token."""
    p, request = target.softmax(-1), torch.arange(len(drafts), device=drafts.device)
    accepted = (u < of_drafts(p[:, :-1], drafts)).cumprod(-1).sum(-1)
    rows = torch.cat([p[:, :-1].scatter(-1, drafts[..., None], 0.0), p[:, -1:]], 1)
    return accepted, (rows[request, accepted] / noise).argmax(-1)


def verify_warped(target, draft, drafts, u, noise, warp):
    """`warp` takes [rows, vocabulary], as transformers' warpers do."""
    target, draft = (warp(each.flatten(0, 1)).view(each.shape) for each in (target, draft))
    return verify_padded(target, draft, drafts, u, noise)


def sampling_inputs(batch=5, vocabulary=64, device="cpu"):
    """By the names of the arguments above. They are the same on every device."""
    made = dict(
        logits=2 * torch.randn(batch, vocabulary),
        temperature=0.5 + torch.rand(batch),
        k=torch.randint(1, min(vocabulary, 50), (batch,), dtype=torch.int32),
        p=0.3 + 0.65 * torch.rand(batch),
        noise=torch.empty(batch, vocabulary).exponential_(),
    )
    return {name: each.to(device) for name, each in made.items()}


def verification_inputs(batch=24, count=3, vocabulary=64, device="cpu", greedy=False):
    """The draft is near enough to the target that every number of drafts is accepted."""
    target = 4 * torch.randn(batch, count + 1, vocabulary)
    draft = target[:, :-1] + torch.randn(batch, count, vocabulary)
    drafts = draft.argmax(-1) if greedy else by_noise(draft)
    made = dict(
        target=target,
        draft=draft,
        drafts=drafts,
        candidates=functional.pad(drafts, (1, 0)),
        u=torch.rand(batch, count),
        noise=torch.empty(batch, vocabulary).exponential_(),
    )
    return {name: each.to(device) for name, each in made.items()}
