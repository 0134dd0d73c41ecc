"""The pass over sampling and verification: what it fuses, what it refuses and what it leaves."""

import inspect
import json
import math
import random
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from transformers.generation.utils import _speculative_sampling

import moefuse
from moefuse import torch_internals
from moefuse.ir.decoding import Step
from moefuse.ir.options import Options
from moefuse.passes.fusion import fuse_layers
from moefuse.runtime.step_operator import STEP
from moefuse.tuning import tune_layers
from tests import samplers, test_mutations, trees
from tests.samplers import CUT, by_multinomial, by_noise, of_drafts, warpers
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("by_definition")

TIES, EXACT = "top-k (ties stay)", "top-k (exactly k)"
BELOW, UP_TO = "top-p (mass ahead < p)", "top-p (mass ahead <= p)"
FILTERED = "softmax -> filtered logits in float32"
TOKEN = "softmax -> a token by exponential noise"
BOTH, NEXT = "target: softmax; draft: softmax ->", "accepted, next_token"
WARP = warpers(0.7, 9, 0.8)
WARPED = f"temperature, {TIES}, {BELOW}, softmax"


class Passed:
    """Runs a function's graphs after the pass, without Inductor."""

    def __init__(self, function, dynamic=False, eager_randomness=True):
        self.findings, self.graphs = [], []
        self.settings = {"fallback_random": eager_randomness}
        self.compiled = torch.compile(
            lambda *given: function(*given), backend=self.backend, dynamic=dynamic
        )

    def backend(self, module, inputs):
        def compiler(aten, _):
            self.findings += fuse_layers(aten.graph, Options())
            self.graphs.append(aten.graph)
            aten.graph.lint()
            aten.recompile()
            return torch_internals.make_boxed_func(aten)

        with torch_internals.with_inductor_settings(self.settings):
            table = torch_internals.decompositions()
            return torch_internals.aot_autograd(fw_compiler=compiler, decompositions=table)(
                module, inputs
            )

    def __call__(self, *given):
        return self.compiled(*given)

    @property
    def steps(self):
        return [str(finding.plan.step) for finding in self.findings if finding.plan]

    @property
    def reasons(self):
        return [finding.reason for finding in self.findings if finding.reason]

    @property
    def operators(self):
        return {
            torch_internals.operator_name(node) for graph in self.graphs for node in graph.nodes
        }


def arguments(function, inputs):
    names = inspect.signature(function).parameters.values()
    return [
        inputs[each.name]
        for each in names
        if each.name in inputs and each.kind != each.KEYWORD_ONLY
    ]


def assert_as_eager(passed, function, *given):
    torch.manual_seed(1)
    actual = passed(*given)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, expected := function(*given))
    return expected


def checked(function, inputs, **ways):
    assert_as_eager(passed := Passed(function, **ways), function, *arguments(function, inputs))
    return passed


def for_sampling(**sizes):
    return samplers.sampling_inputs(device=DEVICE, **sizes)


def for_verifying(**sizes):
    return samplers.verification_inputs(device=DEVICE, **sizes)


def top_k_then_draw(logits):
    leaders, ids = (logits / 0.8).topk(7)
    return ids.gather(-1, by_multinomial(leaders))


SAMPLERS = {
    "transformers": (
        lambda logits: by_multinomial(WARP(logits)),
        f"{WARPED} -> a token by exponential noise",
    ),
    "min-tokens": (warpers(top_p=0.1, min_tokens_to_keep=4), f"{BELOW}, {FILTERED}"),
    "top-1": (warpers(top_k=1), f"{TIES}, {FILTERED}"),
    "vllm": (samplers.vllm_sample, f"temperature, {TIES}, {BELOW}, {TOKEN}"),
    "gpt-fast": (
        lambda logits: samplers.gpt_fast_sample(logits[:, None], 0.7, 5),
        f"temperature, {TIES}, softmax -> probabilities in float32, a token by exponential noise",
    ),
    "bfloat16": (
        lambda logits: samplers.gpt_fast_filter(logits.bfloat16(), 0.7, 5),
        f"temperature, rounded to bfloat16, {TIES}, softmax -> filtered logits in bfloat16",
    ),
    "assigned": (lambda logits: samplers.assigned_top_k(logits, 5), f"{TIES}, {FILTERED}"),
    "scattered": (lambda logits: samplers.scattered_top_k(logits, 5), f"{EXACT}, {FILTERED}"),
    "xllm": (
        lambda logits, k, p: samplers.xllm_filter(logits, k - 20, p),
        f"{EXACT}, {UP_TO}, {FILTERED}",
    ),
    "shifted": (lambda logits: samplers.shifted_top_p(logits, 0.8), f"{UP_TO}, {FILTERED}"),
    "unsorted": (lambda logits: samplers.unsorted_top_p(logits, 0.8), f"{BELOW}, {FILTERED}"),
    "leading-dimensions": (
        lambda logits, temperature: by_noise(logits.view(5, 2, 32) / temperature[:, None, None]),
        f"temperature, {TOKEN}",
    ),
    "one-row": (lambda logits, p: by_multinomial(logits[0] / p[0]), f"temperature, {TOKEN}"),
    "negative-divisors": (
        lambda logits: by_noise(logits / 2, logits),
        f"temperature, {TOKEN}",
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_becomes_one_step(name):
    function, step = SAMPLERS[name]
    passed = checked(function, for_sampling())
    assert (passed.steps, passed.reasons) == ([step], [])
    assert not passed.operators & {"aten::sort", "aten::topk", "aten::exp", "aten::multinomial"}


def by_index(target, draft, drafts, u):
    request, place = (torch.arange(size, device=u.device) for size in drafts.shape)
    drafts = drafts - 64
    p, q = (each.softmax(-1)[request[:, None], place, drafts] for each in (target, draft))
    run = (1.2 * u <= (p / q).clamp(max=1)).cumprod(1)
    return run, run.sum(1)


VERIFIERS = {
    "greedy-count": (
        lambda target, drafts: samplers.greedy_count(target[:1], drafts[:1]),
        "target: greedy -> accepted, best",
    ),
    "greedy": (samplers.greedy_verify, f"target: greedy -> {NEXT}"),
    "greedy-tree": (samplers.greedy_tree, "target: greedy -> accepted"),
    "count": (samplers.stochastic_count, f"{BOTH} accepted"),
    "tree": (samplers.stochastic_tree, "target: softmax -> accepted"),
    "negative-ids-and-a-cap": (by_index, f"{BOTH} verdicts, accepted"),
    "gpt-fast": (
        lambda target, draft, drafts: samplers.gpt_fast_test(
            target[0].exp(), draft[0].exp(), drafts[0], torch.rand(3, device=DEVICE)
        ),
        "target: probabilities; draft: probabilities -> verdicts",
    ),
    "padded": (samplers.verify_padded, f"{BOTH} {NEXT}"),
    "all-rows": (
        samplers.verify_all_rows,
        f"target: temperature, softmax; draft: temperature, softmax -> {NEXT}",
    ),
    "selected": (
        lambda target, draft, drafts, u, noise: samplers.verify_selected(
            target.exp() / 1e4, draft.exp() / 1e4, drafts, u, noise
        ),
        f"target: probabilities; draft: probabilities -> {NEXT}",
    ),
    "picking-logits": (samplers.verify_picking_logits, f"{BOTH} {NEXT}"),
    "sure-draft": (samplers.verify_sure_draft, f"target: softmax -> {NEXT}"),
    "warped": (
        partial(samplers.verify_warped, warp=warpers(2.0, 20, 0.95)),
        f"target: {WARPED}; draft: {WARPED} -> {NEXT}",
    ),
}


@pytest.mark.parametrize("name", VERIFIERS)
def test_a_verifier_becomes_one_step(name):
    function, step = VERIFIERS[name]
    inputs = for_verifying(greedy="greedy" in name)
    assert set(
        samplers.stochastic_count(*arguments(samplers.stochastic_count, inputs)).tolist()
    ) == {0, 1, 2, 3}
    passed = checked(function, inputs)
    assert (passed.steps, passed.reasons) == ([step], [])
    assert not passed.operators & {"aten::amax", "aten::argmax", "aten::multinomial"}


def test_transformers_speculative_sampling_keeps_its_softmaxes():
    inputs = for_verifying()
    arguments = inspect.signature(_speculative_sampling).parameters.keys()
    unfinished = dict.fromkeys(arguments & {"is_done_candidate"}, False)  # in older releases

    def verify(drafts, draft, target):
        return _speculative_sampling(drafts, draft, 3, target, **unfinished)

    passed, counts = Passed(verify), set()
    for request in range(6):
        given = [inputs[name][request : request + 1] for name in ("drafts", "draft", "target")]
        counts.add(int(assert_as_eager(passed, verify, *given)[1]))
    assert len(counts) > 1
    assert passed.steps[0] == "target: probabilities; draft: probabilities -> accepted"


@pytest.mark.parametrize(
    "function",
    [
        lambda logits: by_multinomial(WARP(logits)),
        partial(samplers.sorted_sample, temperature=2.0, p=0.7),
        top_k_then_draw,
    ],
    ids=["transformers", "sorted", "leaders"],
)
def test_multinomial_becomes_two_uniform_draws(function):
    logits = for_sampling(batch=1)["logits"].repeat(4000, 1)
    passed = Passed(function, eager_randomness=False)
    actual, expected = (
        each(logits).flatten().bincount(minlength=64) for each in (passed, function)
    )
    (step,) = passed.steps
    assert step.endswith("a token by uniform draws")
    assert not passed.operators & {"aten::sort", "aten::topk", "aten::multinomial"}
    assert torch.equal(actual > 0, expected > 0)
    assert ((actual - expected).abs() <= 4 * (actual + expected).sqrt()).all()


@pytest.mark.parametrize("batch", [1, 8])
def test_ties_follow_the_source(batch):
    tied = torch.linspace(-1, -2, 64).repeat(batch, 1)
    tied[:, 7::10] = 3.0
    halved = torch.full((batch, 64), CUT)
    halved[:, 10], halved[:, 20:27] = math.log(0.5), math.log(0.5 / 7)
    k, p = torch.full((batch,), 4), torch.full((batch,), 0.9)
    for function, given, kept in [
        (warpers(top_k=4), [tied], [7, 17, 27, 37, 47, 57]),
        (samplers.vllm_filter, [tied, k], [7, 17, 27, 37, 47, 57]),
        (samplers.xllm_filter, [tied, k], [7, 17, 27, 37]),
        (warpers(top_p=0.9), [halved], [10, *range(21, 27)]),
        (
            lambda logits, p: samplers.xllm_filter(logits, None, p),
            [halved, p],
            [10, *range(20, 26)],
        ),
    ]:
        torch.compiler.reset()
        passed = Passed(function)
        filtered = passed(*(each.to(DEVICE) for each in given)).cpu()
        assert len(passed.steps) == 1
        # An unstable sort leaves open which of the equal logits stay.
        assert torch.equal(filtered.sort().values, function(*given).sort().values)
        assert filtered.isfinite().nonzero()[:, 1].tolist() == kept * batch


def test_sliced_logits_are_read_in_place():
    padded, top_p = 4 * torch.randn(8, 50304, device=DEVICE), warpers(top_p=0.9)
    padded[:, 50257:] = 100.0
    passed = Passed(lambda logits: top_p(logits[:, :50257]))
    filtered = passed(padded)
    assert passed.steps == [f"{BELOW}, {FILTERED}"]
    assert "aten::clone" not in passed.operators
    assert torch.equal(filtered, Passed(top_p)(padded[:, :50257].contiguous()))
    kept, expected = filtered.isfinite(), top_p(padded[:, :50257].double()).isfinite()
    assert kept.any(1).all()
    assert (kept != expected).sum(1).max() <= 1  # rounding may move the boundary


def ranked(logits, change, descending=True):
    """`change` gets the sorted logits and their running sums, and gives the mask."""
    values, order = logits.sort(descending=descending)
    mask = change(values, values.softmax(-1).cumsum(-1))
    return logits.masked_fill(mask.scatter(-1, order, mask), CUT)


def kth(logits):
    return logits.topk(5).values[:, -1:]


def with_the_mask(logits):
    mask = logits < kth(logits)
    return logits.masked_fill(mask, CUT), mask


def with_the_ratio(target, draft, drafts, u):
    ratio = of_drafts(target.softmax(-1), drafts) / of_drafts(draft.softmax(-1), drafts)
    return (u < ratio).cumprod(1).sum(1), ratio


def places(count):
    return torch.arange(count, device=DEVICE)


REFUSED = {
    "must get the number -inf": warpers(top_k=5, filter_value=-1e4),
    "cut only lower logits": lambda logits: logits.masked_fill(logits <= kth(logits), CUT),
    "of another tensor": lambda logits: logits.masked_fill(logits < kth(2 * logits), CUT),
    "shift the mask": lambda logits: ranked(logits, lambda _, sums: sums > 0.8),
    "may cut every token": lambda logits, p: ranked(
        logits, lambda _, sums: sums <= 1 - p[:, None], False
    ),
    "is not top-p's": lambda logits: ranked(logits, lambda _, sums: sums < 0.5),
    "clamp it to at least 1": lambda logits, k: ranked(
        logits, lambda *_: places(64) >= k[:, None] - 20
    ),
    "used elsewhere": with_the_mask,
    "num_samples": lambda logits: torch.multinomial(logits.softmax(-1), 2),
    "float64": lambda logits: by_multinomial(logits.double()),
    "may not be noise": lambda logits, noise: by_noise(logits, -noise),
    "take their softmax": lambda target, draft, drafts, u: (
        (u < of_drafts(target - 1, drafts) / of_drafts(draft, drafts)).cumprod(1).sum(1)
    ),
    "`aten::div` is used elsewhere": with_the_ratio,
    "may not be probabilities": lambda target, drafts, u: (
        (-u < of_drafts(target, drafts)).cumprod(1).sum(1)
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_says_why(reason):
    passed = checked(REFUSED[reason], for_verifying() | for_sampling())
    (given,) = passed.reasons
    assert reason in given
    assert not passed.steps


def logged(logits):
    filtered = WARP(logits)
    return filtered.amin(-1), filtered.softmax(-1).square(), by_multinomial(filtered)


def divided_by_itself(logits):
    probs = WARP(logits).softmax(-1)
    return (probs / (1 + probs.roll(1, -1))).argmax(-1)


def mixed(target, draft, drafts, u, noise):
    accepted, request = (
        samplers.stochastic_count(target, draft, drafts, u),
        places(24),
    )
    weights = (
        target.softmax(-1)[request, accepted]
        + functional.pad(draft.softmax(-1), (0, 0, 0, 1))[request, accepted]
    )
    return torch.multinomial(weights, 1)


TOP_K, TOP_P = warpers(top_k=5), warpers(top_p=0.9)
IN_PARTS = {
    "top-k-last": (
        lambda logits: TOP_K(TOP_P(logits)),
        [f"{BELOW}, {FILTERED}", f"{TIES}, {FILTERED}"],
    ),
    "temperature-last": (
        lambda logits: by_noise(TOP_K(logits) / 2),
        [f"{TIES}, {FILTERED}", f"temperature, {TOKEN}"],
    ),
    "two-tie-orders": (
        lambda logits: TOP_P(samplers.scattered_top_k(logits, 9)),
        [f"{EXACT}, {FILTERED}", f"{BELOW}, {FILTERED}"],
    ),
    "filtered-logits-used-first": (
        logged,
        [f"{WARPED} -> filtered logits in float32, a token by exponential noise"],
    ),
    "another-divisor": (divided_by_itself, [f"{WARPED} -> probabilities in float32"]),
    "sampled-target": (
        lambda target, drafts: (by_noise(target)[:, :-1] == drafts).cumprod(1).sum(1),
        [TOKEN],
    ),
    "another-recovery": (
        mixed,
        [f"{BOTH} accepted", "probabilities -> a token by exponential noise"],
    ),
}


@pytest.mark.parametrize("name", IN_PARTS)
def test_what_one_step_cannot_hold_is_fused_in_parts(name):
    function, steps = IN_PARTS[name]
    assert checked(function, for_verifying() | for_sampling()).steps == steps


def test_routers_attention_and_lone_operators_are_not_listed():
    def model(x, router, experts):
        gate = samplers.scattered_top_k(x @ router, 2).softmax(-1)
        sparse = TOP_K(x @ x.T).softmax(-1) @ x
        weighed = TOP_K(x[:, :8]).softmax(-1)[..., None] * experts
        causal = (x @ x.T).masked_fill(places(16) > places(16)[:, None], CUT).softmax(-1)
        lone = x.softmax(-1), x.argmax(-1) == 3, x.topk(3), (x / 2).softmax(-1).argmax(-1)
        return gate, sparse, weighed, causal, lone

    given = [torch.randn(size, device=DEVICE) for size in [(16, 32), (32, 8), (16, 8, 4)]]
    assert moefuse.explain(model, *given) == moefuse.Report([], [])


@pytest.mark.parametrize(
    "function, inputs",
    [
        (samplers.vllm_sample, samplers.sampling_inputs),
        (lambda logits, noise: by_noise(WARP(logits), noise), samplers.sampling_inputs),
        (
            lambda logits, k, p: samplers.xllm_filter(logits, k, p).softmax(-1),
            samplers.sampling_inputs,
        ),
        (lambda logits: samplers.shifted_top_p(logits, 0.8).softmax(-1), samplers.sampling_inputs),
        (samplers.verify_padded, samplers.verification_inputs),
        (samplers.verify_picking_logits, samplers.verification_inputs),
        (samplers.greedy_verify, partial(samplers.verification_inputs, greedy=True)),
    ],
    ids=["vllm", "transformers", "xllm", "shifted", "padded", "picking-logits", "greedy"],
)
def test_mutants_are_refused_or_keep_their_result(function, inputs):
    original = test_mutations.captured(function, arguments(function, inputs()))
    outcomes = [test_mutations.is_fused(original, seed) for seed in range(24)]
    assert outcomes.count(True) >= 3


@pytest.mark.parametrize("function", [samplers.vllm_sample, samplers.verify_all_rows])
def test_one_graph_serves_every_batch(function):
    passed = Passed(function, dynamic=True)
    for batch in (5, 2, 17):
        inputs = (
            for_sampling(batch=batch)
            if function is samplers.vllm_sample
            else for_verifying(batch=batch)
        )
        assert_as_eager(passed, function, *arguments(function, inputs))
    assert len(passed.graphs) == len(passed.steps) == 1


def test_verification_stays_whole_when_a_second_batch_makes_the_graph_dynamic():
    """Each input then has a symbol of its own. Inductor spells the noise as a logarithm."""
    passed = Passed(samplers.verify_padded, dynamic=None, eager_randomness=False)
    for batch in (5, 2):
        given = arguments(samplers.verify_padded, for_verifying(batch=batch))[:4]
        assert torch.equal(passed(*given)[0], samplers.verify_padded(*given)[0])
    assert passed.steps == [f"{BOTH} {NEXT}"] * 2


@pytest.mark.parametrize("is_tempered", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_backend_takes_new_batches_and_settings_without_compiling(is_tempered):
    def sample(logits, temperature, k):
        logits = logits / temperature if is_tempered else logits
        return by_multinomial(logits.masked_fill(logits < logits.topk(k).values[:, -1:], CUT))

    options = {"fallback_random": True}
    compiled = torch.compile(sample, backend="moefuse", dynamic=True, options=options)
    for call, (batch, *settings) in enumerate([(9, 0.7, 5), (33, 1.9, 20), (2, 0.3, 2)]):
        logits = for_sampling(batch=batch)["logits"]
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_as_eager(compiled, sample, logits, *settings)
    logits[0] = math.nan  # `multinomial` would raise an error
    assert compiled(logits, 0.7, 5)[0] == 0


def test_fuse_takes_graphs_and_programs():
    class Sampler(torch.nn.Module):
        def forward(self, logits, noise):
            return by_noise(WARP(logits), noise)

    given, batch = arguments(Sampler().forward, for_sampling()), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Sampler(), tuple(given), dynamic_shapes=(batch, batch))
    for graph, size in ((make_fx(Sampler())(*given), 5), (program, 11)):
        module = moefuse.fuse(graph, given)
        (finding,) = module.meta["moefuse"].fused
        assert str(finding.plan.step) == f"{WARPED} -> a token by exponential noise"
        others = arguments(Sampler().forward, for_sampling(batch=size))
        assert torch.equal(module(*others), Sampler()(*others))


def test_direct_calls_are_listed_and_take_the_options():
    def sample(logits):
        return moefuse.ops.sample(logits, top_k=5), moefuse.ops.sample(logits, arch="sm_89")

    report = moefuse.explain(sample, for_sampling()["logits"], options={"arch": "sm_80"})
    assert [(each.kind, each.plan.device.arch) for each in report.fused] == [
        ("sampling", 80),
        ("sampling", 89),
    ]
    assert [each.node.target for each in report.fused] == [STEP, STEP]
    with pytest.raises(ValueError, match="nothing can be tuned"):
        tune_layers(report.fused, None)


def test_a_graph_that_needs_gradients_is_skipped():
    with torch.enable_grad():
        report = moefuse.explain(WARP, for_sampling()["logits"].requires_grad_())
    (finding,) = report.skipped
    assert (finding.kind, report.fused) == ("sampling", [])
    assert "no_grad" in finding.reason


def test_a_dump_holds_the_step_and_its_kernels(tmp_path):
    given = [each.to("meta") for each in arguments(samplers.greedy_verify, for_verifying())]
    (finding,) = moefuse.dump(samplers.greedy_verify, given, tmp_path).fused
    assert (finding.kind, finding.line.partition(":")[0]) == ("verify", "samplers.py")
    assert Step.from_json((tmp_path / "plan_0/plan.json").read_text()) == finding.plan.step
    words = (tmp_path / "plan_0/plan.txt").read_text().split()
    assert words[words.index("next_token", words.index("result")) :][:4] == [
        "next_token",
        "int64",
        "[B]",
        "8*B",
    ]
    assert "workspace" in words
    kernels = list(tmp_path.glob("plan_0/batch_24/*.py"))
    assert len(kernels) > 1
    for kernel in kernels:
        assert ".entry" in kernel.with_suffix(".ptx").read_text()
        assert json.loads(kernel.with_suffix(".json").read_text())["registers"] > 0


def test_eagles_operators_are_listed_with_their_formulas():
    first = trees.tensors(trees.verified_step(random.Random(0), 3, 6, 2))
    report = moefuse.explain(lambda: moefuse.ops.eagle_prepare(**first))
    (finding,) = report.fused
    assert finding.line.startswith("test_sampling_pass.py:")
    (row,) = [line for line in str(report).splitlines() if " output_ids " in line]
    assert "Max(1, 3*G + N - Ng)" in row
