"""Blocks that loop over their experts in Python, as people write them by hand."""

import torch
from torch import nn
from torch.nn import functional

HIDDEN, WIDTH, EXPERTS = 16, 24, 4


class Gated(nn.Module):
    def __init__(self, hidden=HIDDEN, width=WIDTH, bias=False, limit=None):
        super().__init__()
        self.gate = nn.Linear(hidden, width, bias=bias)
        self.up = nn.Linear(hidden, width, bias=bias)
        self.down = nn.Linear(width, hidden, bias=bias)
        self.act, self.limit = nn.SiLU(), limit

    def forward(self, x):
        gate = self.gate(x)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
        return self.down(self.act(gate) * self.up(x))


def plain():
    layers = [nn.Linear(HIDDEN, WIDTH), nn.ReLU(inplace=True), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, HIDDEN))


class Block(nn.Module):
    """The usual loop. Its subclasses each change one step."""

    def __init__(self, expert=Gated, experts=EXPERTS, top_k=2, hidden=HIDDEN):
        super().__init__()
        self.router = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.ModuleList(expert() for _ in range(experts))
        self.top_k = top_k

    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1])
        weights, ids = self.route(rows)
        return self.mix(rows, ids, weights.to(x.dtype)).view(x.shape)

    def route(self, x):
        weights, ids = self.router(x).float().softmax(-1).topk(self.top_k)
        weights /= weights.sum(-1, keepdim=True)
        return weights, ids

    def mix(self, x, ids, weights):
        out = self.start(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = self.pick(ids, number)
            if len(tokens) == 0:
                continue
            out.index_add_(0, tokens, self.run(expert, x[tokens], weights[tokens, slots, None]))
        return out

    def start(self, x):
        return torch.zeros_like(x)

    def pick(self, ids, number):
        return torch.where(ids == number)

    def run(self, expert, rows, weights):
        return expert(rows) * weights


def variant(**steps):
    return type("Variant", (Block,), steps)


class MaskPerSlot(Block):
    """Never flattens its input, and calls each expert once for each of the k choices."""

    def forward(self, x):
        weights, ids = self.route(x)
        out = torch.zeros_like(x)
        for slot in range(self.top_k):
            for number in range(len(self.experts)):
                mask = ids[..., slot] == number
                if mask.any():
                    out[mask] += weights[..., slot][mask].unsqueeze(-1) * self.experts[number](
                        x[mask]
                    )
        return out


class MaskedWeights(Block):
    def mix(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = ids == number
            mask, share = chosen.any(-1), (weights * chosen).sum(-1)
            if mask.sum().item() > 0:
                out[mask] += expert(x[mask]) * share[mask, None]
        return out


class Repeated(Block):
    def mix(self, x, ids, weights):
        rows, flat = x.repeat_interleave(self.top_k, dim=0), ids.view(-1)
        out = torch.empty_like(rows)
        for number, expert in enumerate(self.experts):
            out[flat == number] = expert(rows[flat == number])
        return (out.view(*ids.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)


class HostCounts(Block):
    """Sorts the slots, and reads each expert's share of them through NumPy."""

    @torch.no_grad()
    def mix(self, x, ids, weights):
        chosen = ids.new_zeros(len(ids), len(self.experts)).scatter_(1, ids, 1)
        order = ids.view(-1).argsort()
        rows, parts, start = x[order // ids.shape[1]], [], 0
        for number, count in enumerate(chosen.sum(dim=0).cpu().numpy()):
            if count == 0:
                continue
            parts.append(self.experts[number](rows[start : start + count]))
            start += count
        joined = torch.cat(parts) if len(parts) else rows.new_empty(0)
        out = torch.empty_like(joined)
        out[order] = joined
        return out.view(*ids.shape, -1).float().mul_(weights[..., None]).sum(dim=1).type(x.dtype)


class HostOffsets(Block):
    def mix(self, x, ids, weights):
        out, flat = torch.zeros_like(x), ids.view(-1)
        order, ends = flat.argsort(), flat.bincount().cpu().numpy().cumsum(0)
        for number, end in enumerate(ends):
            start = ends[number - 1] if number else 0
            if start == end:
                continue
            slots = order[start:end]
            tokens = slots // self.top_k
            part = self.experts[number](x[tokens]).mul_(weights.view(-1, 1)[slots])
            out.scatter_reduce_(0, tokens.view(-1, 1).repeat(1, x.shape[-1]), part, reduce="sum")
        return out


class Split(Block):
    """Combines the slots by a product."""

    def mix(self, x, ids, weights):
        flat, order = ids.flatten().sort()
        sizes = [int(count) for count in flat.bincount(minlength=EXPERTS)]
        parts = zip(self.experts, x[order // self.top_k].split(sizes), strict=True)
        slots = torch.cat([expert(rows) for expert, rows in parts])[order.argsort()]
        return torch.einsum("tkh,tk->th", slots.view(*ids.shape, -1), weights)


class TopOne(Block):
    def forward(self, x):
        scores = self.router(x).softmax(-1)
        ids, out = scores.argmax(-1), x.new_zeros(x.shape)
        for number in ids.unique().tolist():
            mask = ids == number
            out[mask] = self.experts[number](x[mask]) * scores[mask][:, number : number + 1]
        return out


class Shared(Block):
    """A gated shared expert and the residual start the sum. It returns its logits too."""

    def __init__(self):
        super().__init__()
        self.shared, self.shared_gate = Gated(), nn.Linear(HIDDEN, 1)

    def start(self, x):
        return x + self.shared(x) * self.shared_gate(x).sigmoid()

    def forward(self, x, scale=None):
        out = super().forward(x)
        return out if scale is None else out * scale, self.router(x)


class Stacked(Block):
    """Transposed 3-D parameters, with gate and up interleaved, and biases."""

    def __init__(self):
        super().__init__()
        del self.experts
        self.first = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 2 * WIDTH) / 4)
        self.first_bias = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH))
        self.second = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / 4)

    def mix(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number in ids.unique():
            tokens, slots = (ids == number).nonzero(as_tuple=True)
            both = x[tokens] @ self.first[number] + self.first_bias[number]
            up, gate = both[:, ::2], both[:, 1::2]
            hidden = torch.where(gate > 0, gate, 0.1 * gate) * (1 - up)
            part = torch.einsum("ti,ih->th", hidden, self.second[number])
            out = out.index_add(0, tokens, part * weights[tokens, slots, None] / 2)
        return out


class Experts(nn.ModuleDict):
    """The loop alone, over named experts."""

    def __init__(self, experts=EXPERTS):
        super().__init__({f"expert_{number}": Gated() for number in range(experts)})

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number in ids.unique():
            tokens, slots = torch.where(ids == number)
            self.add(
                out, tokens, self[f"expert_{number}"](x[tokens]) * weights[tokens, slots, None]
            )
        return out

    def add(self, out, tokens, part):
        out.index_add_(0, tokens, part)


class AssigningExperts(Experts):
    """Counts an expert once if a token names it twice."""

    def add(self, out, tokens, part):
        out[tokens] += part


class Nested(Block):
    def __init__(self, experts=Experts):
        super().__init__()
        self.experts = experts()

    def mix(self, x, ids, weights):
        return self.experts(x, ids, weights=weights)


def _weigh_input(self, expert, rows, weights):
    return expert(rows * weights)


def _weigh_activation(self, expert, rows, weights):
    return expert.down(functional.gelu(expert.gate(rows)) * expert.up(rows) * weights)


def _drop_late_slots(self, x):
    weights, ids = Block.route(self, x)
    places = functional.one_hot(ids, EXPERTS).sum(1).cumsum(0).gather(1, ids)
    return weights, ids.masked_fill(places > 2, -1)


FUSED = {
    "where": Block,
    "biases": lambda: Block(lambda: Gated(bias=True)),
    "sequential": lambda: Block(plain),
    "one_choice": lambda: Block(top_k=1),
    "mask_per_slot": MaskPerSlot,
    "masked_weights": MaskedWeights,
    "repeated": Repeated,
    "host_counts": HostCounts,
    "host_offsets": HostOffsets,
    "split": Split,
    "top_one": TopOne,
    "shared": Shared,
    "stacked": Stacked,
    "nested": Nested,
    "unweighted": variant(run=lambda self, expert, rows, weights: expert(rows)),
    "weighted_input": variant(run=_weigh_input),
    "weighted_activation": variant(run=_weigh_activation),
    "capacity_in_router": variant(route=_drop_late_slots),
}


def _with(block, change):
    change(block)
    return block


def _picking(change):
    def pick(self, ids, number):
        tokens, slots = torch.where(ids == number)
        return change(tokens, ids), change(slots, ids)

    return variant(pick=pick)


def _doubling(condition):
    def run(self, expert, rows, weights):
        return expert(rows) * weights * (2 if condition(rows) else 1)

    return variant(run=run)


class Long(Block):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] > 500 else 1)


class Unbalanced(Block):
    def mix(self, x, ids, weights):
        counts = ids.flatten().bincount(minlength=EXPERTS)
        return super().mix(x, ids, weights) * (2 if counts.max() - counts.min() > 20 else 1)


class Ranked(Block):
    def pick(self, ids, number):
        chosen = ids == number
        return torch.where(chosen & (chosen.sum(1, keepdim=True).cumsum(0) <= 300))


class Confident(Block):
    def mix(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where((ids == number) & (weights > 1e-4))
            out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, slots, None])
        return out


class Counting(Block):
    calls = 0

    def start(self, x):
        self.calls += 1
        return torch.zeros_like(x)


class Tallying(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(EXPERTS))

    def pick(self, ids, number):
        self.load[number] += (ids == number).sum()
        return super().pick(ids, number)


class Idle(Block):
    """An expert with no tokens is not simply skipped."""

    def mix(self, x, ids, weights):
        idle = sum(not (ids == number).any() for number in range(EXPERTS))
        return super().mix(x, ids, weights) * (1 + idle)


# Each with a part of its reason.
LEFT_ALONE = {
    "long_input": (Long, "compares a number of tokens with 500"),
    "busy_expert": (_doubling(lambda rows: len(rows) > 512), "number of tokens with 512"),
    "bare_count": (_doubling(lambda rows: float(rows.size(0)) > 512), "bare Python value"),
    "shifted_count": (_doubling(lambda rows: len(rows) - 512 > 0), "derives a limit"),
    "divided_count": (_doubling(lambda rows: len(rows) // 512), "derives a limit"),
    "sliced_count": (_doubling(lambda rows: rows[512:].numel()), "fixed place"),
    "large_values": (_doubling(lambda rows: rows.abs().max() > 50), "values of activations"),
    "size_in_tensor": (_doubling(lambda rows: torch.tensor(len(rows)) > 512), "with 512"),
    "random": (_doubling(lambda rows: torch.rand(()) > 0.9999), "`rand` takes part"),
    "unbalanced": (Unbalanced, "compares a number of tokens with 20"),
    "idle": (Idle, "other steps"),
    "capacity": (_picking(lambda index, ids: index[:300]), "fixed place"),
    "least_of": (_picking(lambda index, ids: index[: min(len(index), 300)]), "with 300"),
    "share_of": (_picking(lambda index, ids: index[: len(ids) // 2]), "derives a limit"),
    "multiple_of": (_picking(lambda index, ids: index[: 9 * len(ids)]), "fixed place"),
    "ranked": (Ranked, "compares a number of tokens with 300"),
    "clamped_index": (_picking(lambda index, ids: index.clamp(max=999)), "`clamp` takes part"),
    "wrapped_index": (_picking(lambda index, ids: index % 1000), "derives a limit"),
    "narrow_index": (_picking(lambda index, ids: index.to(torch.uint8).long()), "overflows"),
    "confident": (Confident, "values of activations"),
    "weighted_twice": (
        variant(run=lambda self, expert, rows, weights: expert(rows) * weights * weights),
        "the slot's own weight",
    ),
    "wrong_expert": (
        variant(pick=lambda self, ids, number: torch.where(ids == EXPERTS - 1 - number)),
        "not each token's sum",
    ),
    "wrong_slot": (
        variant(pick=lambda self, ids, number: torch.where(ids.roll(1, 1) == number)),
        "not each token's sum",
    ),
    "clamped_output": (
        variant(run=lambda self, expert, rows, weights: expert(rows).clamp(max=5) * weights),
        "goes through `clamp`",
    ),
    "mixed_rows": (
        variant(run=lambda self, expert, rows, weights: expert(rows - rows.mean(0)) * weights),
        "not elementwise",
    ),
    "rounded": (
        variant(run=lambda self, expert, rows, weights: expert(rows.half().float()) * weights),
        "rounds to torch.float16",
    ),
    "other_width": (
        lambda: _with(Block(), lambda b: b.experts.__setitem__(2, Gated(width=8))),
        "experts differ",
    ),
    "other_activation": (
        lambda: _with(Block(), lambda b: setattr(b.experts[3], "act", nn.GELU())),
        "experts differ",
    ),
    "other_limit": (
        lambda: _with(Block(), lambda b: setattr(b.experts[1], "limit", 5.0)),
        "experts differ",
    ),
    "tied": (
        lambda: _with(Block(), lambda b: setattr(b.experts[1], "up", b.experts[0].up)),
        "do not line up",
    ),
    "counting": (Counting, "changes an attribute"),
    "tallying": (Tallying, "writes to `load`"),
}
