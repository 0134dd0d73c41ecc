"""Samplers and verifiers through `torch.compile`, at the size of Qwen's vocabulary."""

import pytest
import torch

import moefuse
from tests import samplers
from tests.support import DEVICE
from tests.test_sampling_pass import arguments

pytestmark = pytest.mark.gpu

VOCABULARY = 151_936
MODES = [None, "reduce-overhead"]
WARP = samplers.warpers(0.7, 50, 0.9)


def inputs_for(function, batch):
    sizes = dict(batch=batch, vocabulary=VOCABULARY, device=DEVICE)
    verifying = samplers.verification_inputs(**sizes, greedy=function is samplers.greedy_verify)
    return arguments(function, verifying | samplers.sampling_inputs(**sizes))


def compiled(function, given, mode):
    report = moefuse.explain(function, *given)
    assert (len(report.fused), report.skipped) == (1, [])
    return torch.compile(function, backend="moefuse", mode=mode, fullgraph=True)


def transformers_filter(logits):
    return WARP(logits)


def transformers_sample(logits):
    return samplers.by_multinomial(WARP(logits))


def gpt_fast_sample(logits):
    return samplers.gpt_fast_sample(logits[:, None].bfloat16(), 0.7, 200)[0]


def verify_all_rows(target, draft, drafts):
    return samplers.verify_all_rows(target, draft, drafts, 0.9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "function",
    [transformers_filter, samplers.vllm_sample, samplers.greedy_verify, samplers.verify_padded],
)
def test_results_equal_eager(function, mode, launched):
    launched.keeps_values = False
    fast = compiled(function, inputs_for(function, 8), mode)
    for batch in (8, 8, 8, 3, 5):  # a replay of a CUDA graph, and then a symbolic batch
        given = inputs_for(function, batch)
        torch.testing.assert_close(fast(*given), function(*given))
    assert launched


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [transformers_sample, gpt_fast_sample, verify_all_rows])
def test_calls_draw_afresh_and_a_seed_repeats_them(function, mode):
    given = inputs_for(function, 32)
    fast = compiled(function, given, mode)

    def calls(seed):
        torch.manual_seed(seed)
        return [fast(*given).tolist() for _ in range(4)]

    calls(0)  # these record the CUDA graph
    first = calls(1)
    assert len({str(tokens) for tokens in first}) == 4
    assert calls(1) == first != calls(2)


def test_fallback_random_gives_eagers_tokens():
    given = inputs_for(transformers_sample, 8)
    fast = torch.compile(transformers_sample, backend="moefuse", options={"fallback_random": True})
    fast(*given)
    torch.manual_seed(1)
    tokens = fast(*given)
    torch.manual_seed(1)
    assert torch.equal(tokens, transformers_sample(*given))
