"""Every tactic that the profiler may store is right, and any run compiles few kernels."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import moefuse
from moefuse.ir.device import describe
from moefuse.runtime import table
from moefuse.runtime.candidates import families
from moefuse.runtime.executor import Launcher, choose_kernels
from moefuse.runtime.loader import precompile
from tests.cases import candidates, case_of, qwen3_case
from tests.support import SCHEDULES, Experts, assert_close

# name: (hidden, width, dtype, whether it is transposed, interleaved and biased)
AWKWARD = {
    "ragged tiles": (328, 200, torch.bfloat16, False),
    "transposed": (264, 136, torch.float16, True),
    "odd": (77, 53, torch.float32, False),
}
SHARDS = 4
SMALL_SHARED_MEMORY = 101_376


def awkward_layer(name, tokens):
    hidden, width, dtype, transposed = AWKWARD[name]
    return Experts.random(tokens, hidden, width, 5, 3, dtype, biases=transposed), transposed


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", AWKWARD)
def test_every_candidate_is_right(name, schedule, shard):
    layer, transposed = awkward_layer(name, 2 if schedule == "slot" else 243)
    (case, tensors), expected = (
        case_of(layer, transposed, schedule=schedule),
        layer.expected(torch.mul),
    )
    tactics = candidates(case)
    share = tactics[shard * len(tactics) // SHARDS : (shard + 1) * len(tactics) // SHARDS]
    assert share
    for tactic in share:
        assert_close(Launcher(case.plan, tensors, tactic)(tensors), expected)


@pytest.mark.parametrize("name, schedule", [*zip(AWKWARD, SCHEDULES[::-1], strict=True)])
def test_a_seeded_mix_of_choices_is_right(name, schedule):
    *_, dtype, transposed = AWKWARD[name]
    layer = Experts.random(1 if schedule == "slot" else 19, 40, 24, 2, 2, dtype, transposed)
    case, tensors = case_of(layer, transposed, schedule=schedule, target="triton")
    chooser = random.Random(name)
    family = chooser.choice(families(case))
    tactic = replace(family.base, **{f: chooser.choice(each) for f, each in family.choices.items()})
    assert family.holds(tactic)
    assert_close(Launcher(case.plan, tensors, tactic)(tensors), layer.expected(torch.mul))


@pytest.mark.parametrize("tuned", [False, True])
def test_any_run_of_token_counts_compiles_a_bounded_number_of_kernels(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_TACTICS", str(tmp_path))
    first, chooser = qwen3_case(1), random.Random(0)
    around = {2**power + step for power in range(1, 15) for step in (-1, 0, 1)}
    counts = sorted({*range(1, 301), *range(301, 20_001, 97), *around, 20_000})
    cases = [first._replace(tokens=tokens) for tokens in counts]
    entries = {table.path_of(case): case for case in cases}
    assert len(entries) <= 15 + len(first.plan.regimes)
    for case in entries.values() if tuned else ():
        table.store(case, chooser.choice(candidates(case)), {})
    kernels = {kernel for case in cases for kernel in choose_kernels(*case)}
    assert (kernels != {k for case in cases for k in choose_kernels(*case, case.default)}) == tuned
    assert len({kernel.source for kernel in kernels}) <= (60 if tuned else 40)


@pytest.mark.gpu
def test_after_a_warm_up_any_token_count_is_captured_without_compiling(chosen):
    layer = Experts.random(4097, 256, 128, 16, 4, torch.bfloat16)
    (x, ids, weights, *stacks), expected = layer.arguments, layer.expected()

    def run(tokens):
        # With this plan each tactic serves several counts in a row, so the warm-up can skip some.
        return moefuse.ops.moe(x[:tokens], ids[:tokens], weights[:tokens], *stacks, arch="sm_90")

    for tokens in (*range(1, 17), *range(17, 303, 2), 4096):
        run(tokens)
    warm = {kernel for kernels in chosen for kernel in kernels}
    assert 5 <= len(warm) <= 40
    graph, counts = torch.cuda.CUDAGraph(), [*range(1, 301), 4095, 4096, 4097]
    with torch.cuda.graph(graph):
        results = [run(tokens) for tokens in counts]
    assert {kernel for kernels in chosen for kernel in kernels} == warm
    graph.replay()
    for tokens, result in zip(counts, results, strict=True):
        assert_close(result, expected[:tokens])


@pytest.mark.gpu
def test_default_tiles_fit_a_card_with_little_shared_memory(chosen, monkeypatch, request):
    card = torch.cuda.get_device_properties(0)
    fields = {name: getattr(card, name) for name in dir(card) if not name.startswith("_")}
    smaller = SimpleNamespace(**fields | {"shared_memory_per_block_optin": SMALL_SHARED_MEMORY})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: smaller)
    describe.cache_clear()
    request.addfinalizer(describe.cache_clear)
    for tokens in (1, 4096):
        layer = Experts.random(tokens, 1088, 576, 16, 4, torch.bfloat16)
        assert_close(layer.run(), layer.expected())
    assert len(chosen) == 2
    for kernel in (*chosen[0], *chosen[1]):
        assert precompile(kernel, 10 * card.major + card.minor) <= SMALL_SHARED_MEMORY
