"""Time sampling and verification in a CUDA graph, beside plain torch and FlashInfer.

python -m benchmarks.sampling [--without torch FlashInfer compiled]

"compiled" is plain torch under the moefuse backend, and "no graph" is the operator called eagerly.
"""

import argparse
import functools
import importlib.util
import math

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from moefuse import ops
from moefuse.backend import backend
from moefuse.cli.timing import without_graph
from moefuse.report import table_text
from moefuse.timing import capture, race

VOCABULARY, DRAFTS = 151_936, 4
# No default was chosen by the last two.
SIZES = [(1, VOCABULARY), (64, VOCABULARY), (7, 50_257), (200, 262_144)]
SPREADS = {"flat": 1.0, "peaked": 5.0}  # of the logits: top-p keeps 60% of a row, or a few tokens
SEEDED = dict(seed=0, offset=0)  # FlashInfer would read the generator on the host
ROTATED_BYTES = 200e6  # inputs take turns, so that L2 does not hold them


def race_of(weights):
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def torch_sample(logits, top_k, top_p):
    values, order = logits.topk(top_k) if top_k else logits.sort(descending=True)
    shares = values.softmax(-1)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= top_p, 0)
    return order.gather(1, race_of(shares)[:, None])[:, 0]


def torch_verify(drafts, target, draft):
    p, q = target.float().softmax(-1), draft.float().softmax(-1)
    ratio = p[:, :-1].gather(2, drafts[..., None]) / q.gather(2, drafts[..., None])
    accepted = (torch.rand_like(ratio) < ratio)[..., 0].cumprod(1).sum(1)
    request = torch.arange(len(p), device=p.device)
    refused = q[request, accepted.clamp(max=DRAFTS - 1)] * (accepted < DRAFTS)[:, None]
    following = race_of((p[request, accepted] - refused).clamp(min=0))
    place = torch.arange(DRAFTS + 1, device=p.device) - accepted[:, None]
    tokens = torch.nn.functional.pad(drafts, (0, 1)).where(place < 0, following[:, None])
    return tokens.where(place <= 0, -1)


def warped(logits, warpers):
    for warper in warpers:
        logits = warper(None, logits)
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


compiled_warped = torch.compile(warped, backend=backend, fullgraph=True)


def compiled_sample(logits, top_k, top_p):
    warpers = [TopKLogitsWarper(top_k)] if top_k else []
    return compiled_warped(logits, [*warpers, TopPLogitsWarper(top_p)])


def flashinfer_sample(logits, top_k, top_p):
    from flashinfer import sampling

    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **SEEDED)
    return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **SEEDED)


def flashinfer_verify(drafts, target, draft):
    from flashinfer import sampling

    p, q = (logits.softmax(-1, dtype=torch.float32) for logits in (target, draft))
    return sampling.chain_speculative_sampling(q, drafts.int(), p, **SEEDED)[0]


def moefuse_sample(logits, top_k, top_p):
    return ops.sample(logits, top_k=top_k, top_p=top_p)


def moefuse_verify(drafts, target, draft):
    given = dict(draft_token_ids=drafts, target_logits=target, draft_logits=draft)
    return ops.rejection_sample_logits(**given).output_token_ids


CONTENDERS = {
    "torch": (torch_sample, torch_verify),
    "FlashInfer": (flashinfer_sample, flashinfer_verify),
    "compiled": (compiled_sample, torch.compile(torch_verify, backend=backend, fullgraph=True)),
    "moefuse": (moefuse_sample, moefuse_verify),
}


def sampling_inputs(batch, size, spread, top_k):
    return torch.randn(batch, size, device="cuda") * spread, top_k, 0.9


def is_kept(ids, logits, top_k, top_p):
    is_ahead = logits > logits.gather(1, ids.long()[:, None])
    pool = (
        logits.masked_fill(logits < logits.topk(top_k)[0][:, -1:], -math.inf) if top_k else logits
    )
    return bool(((pool.softmax(-1) * is_ahead).sum(1) < top_p + 1e-4).all())


def verification_inputs(batch, size, spread):
    target = torch.randn(batch, DRAFTS + 1, size, device="cuda") * spread
    draft = (target[:, :-1] + 0.5 * torch.randn_like(target[:, :-1])).bfloat16()
    return race_of(draft.float().softmax(-1)), target.bfloat16(), draft


def is_a_chain(tokens, drafts, target, draft):
    """All that it emits but the last are drafts, and a draft that the target prefers is taken."""
    index = drafts[:, :1]
    p, q = (logits[:, 0].float().softmax(-1).gather(1, index) for logits in (target, draft))
    is_draft = tokens[:, 1:] >= 0
    return bool((tokens[:, :-1] == drafts)[is_draft].all() & is_draft[:, :1][p > 1.001 * q].all())


WORK = {
    "top-k 50, top-p 0.9": (functools.partial(sampling_inputs, top_k=50), is_kept, 0, 4),
    "top-p 0.9": (functools.partial(sampling_inputs, top_k=None), is_kept, 0, 4),
    f"verify {DRAFTS} drafts": (verification_inputs, is_a_chain, 1, 2 * (2 * DRAFTS + 1)),
}


def time_cell(work, names, batch, size, spread):
    make, is_right, function, token_bytes = WORK[work]
    copies = min(32, max(4, math.ceil(ROTATED_BYTES / (batch * size * token_bytes))))
    samples, graphs = [make(batch, size, spread) for _ in range(copies)], {}
    for name in names:
        run = CONTENDERS[name][function]
        assert is_right(run(*samples[0]), *samples[0]), f"{name} is wrong on {work}"
        graphs[name] = capture([functools.partial(run, *sample) for sample in samples])
    eager = without_graph(functools.partial(CONTENDERS["moefuse"][function], *samples[0]))
    return [f"{time:.1f}" for time in (*race(graphs).values(), eager)]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--without", nargs="+", choices=CONTENDERS, default=[])
    without = set(parser.parse_args().without)
    if not importlib.util.find_spec("flashinfer"):
        print("FlashInfer is not installed")
        without.add("FlashInfer")
    names = [name for name in CONTENDERS if name not in without]
    print(f"{torch.cuda.get_device_name()}, in us")
    for work in WORK:
        torch.compiler.reset()  # each vocabulary is a graph, and Dynamo keeps few
        rows = [
            [str(batch), str(size), kind, *time_cell(work, names, batch, size, spread)]
            for batch, size in SIZES
            for kind, spread in SPREADS.items()
        ]
        print(
            f"\n{work}\n{table_text(['batch', 'vocabulary', 'logits', *names, 'no graph'], rows)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
