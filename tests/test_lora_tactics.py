"""The tactics of linear layers with branches: their table, their dump, and each on a GPU."""

import json
import runpy
from dataclasses import replace

import pytest
import torch

import moefuse
from moefuse.codegen.assembler import assemble
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.linear import Base, LinearPlan
from moefuse.runtime import table
from moefuse.runtime.candidates import Family, families
from moefuse.runtime.linear import LinearLauncher, linear_kernels
from moefuse.tuning import profiler, trials
from moefuse.tuning.compiling import Compilers
from tests.linears import Adapted
from tests.support import assert_close
from tests.test_tuning import any_device, folder  # noqa: F401

POOL = dict(adapters=5, ranks=([16, 3, 40, 0, 24],))


def candidates(case):
    varied = [each for family in families(case) for each in family.variations(case.default)]
    return list(dict.fromkeys([case.default, *varied]))


def test_a_tile_gathers_an_adapters_tokens_from_its_window():
    layer = Adapted.random(tokens=150, inputs=16, outputs=8, adapters=3)
    layer.ids[20:140] = layer.ids[20:140].clamp(1, 2)
    assert_close(layer.run(), layer.expected())


def test_a_tokens_bits_do_not_depend_on_its_batch():
    layer = Adapted.random(tokens=20, inputs=300, **POOL)
    whole = layer.run(batch_invariant=True)
    assert_close(whole, layer.expected())
    for rows in (slice(3, 4), slice(15, 20)):
        part = replace(layer, x=layer.x[rows], ids=layer.ids[rows])
        assert torch.equal(part.run(batch_invariant=True), whole[rows])
    plan = moefuse.explain(layer.run, options={"batch_invariant": True}).plans[0]
    assert plan.options.batch_invariant and [each.base for each in plan.regimes] == [Base.FUSED]


def test_tune_stores_a_tactic_that_later_calls_take(any_device, monkeypatch, launched):  # noqa: F811
    def one_other(case):
        return [Family(replace(case.default, base=Base.LIBRARY), {})]

    def stopwatch(calls):
        return lambda launchers: {t: 1.0 if t.base is Base.LIBRARY else 2.0 for t in launchers}

    for module in (profiler, table):
        monkeypatch.setattr(module, "families", one_other)
    monkeypatch.setattr(trials, "Stopwatch", stopwatch)
    layer = Adapted.random(tokens=2, adapters=2, ranks=([4, 8],))
    (entry,) = moefuse.tune(layer.run).entries
    assert entry.tactic.base is Base.LIBRARY and not entry.skipped
    assert_close(layer.run(), layer.expected())
    assert "partial" not in launched.values.frame.views


def test_a_stored_tactic_serves_its_whole_bucket(folder):  # noqa: F811
    case = Adapted.random(tokens=40, **POOL).case(REFERENCE_DEVICES["sm_90"])
    for tactic in candidates(case)[1::5]:
        table.store(case, tactic, {})
        assert table.tactic_for(case._replace(tokens=64)) == tactic
    assert table.tactic_for(other := case._replace(tokens=65)) == other.default


def test_dump_writes_kernels_that_run_by_themselves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("moefuse.inspection.assemble", lambda paths, arch: written.extend(paths))
    written, layer = [], Adapted.random(tokens=2, **POOL)
    (plan,) = moefuse.dump(layer.run, (), tmp_path).plans
    assert LinearPlan.from_json((tmp_path / "plan_0" / "plan.json").read_text()) == plan
    assert len(written) == 2 * len(plan.regimes)
    try:
        for path in written[:2]:
            runpy.run_path(str(path), run_name="__main__")
    finally:
        torch.set_default_device(None)
    assert "out:" in capsys.readouterr().out


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_default_tactics_compile_and_fit(arch, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.linears.DEVICE", "meta")
    gpu, paths = REFERENCE_DEVICES[arch], []
    pool = Adapted.random(1, 4096, 4096, ranks=(16,), adapters=16).case(gpu, arch=arch)
    peft = Adapted.random(1, 1000, 2050, ranks=(256,), factors=torch.float32).case(gpu, arch=arch)
    second = peft._replace(tokens=300) if arch == "sm_120" else pool
    for number, case in enumerate([pool._replace(tokens=4096), second]):
        (tmp_path / str(number)).mkdir()
        for kernel in linear_kernels(case, case.default):
            paths.append(tmp_path / str(number) / kernel.file_name)
            paths[-1].write_text(kernel.source)
    assemble(paths, gpu.arch)
    for path in paths:
        used = json.loads(path.with_suffix(".json").read_text())
        assert used["shared_bytes"] <= gpu.shared_bytes, path
        assert used["stack_bytes"] <= 16, path


def compiled_candidates(cases):
    """Those that fit, for each case. The default must."""
    compilers = Compilers()
    kernels = [kernel for case in cases for kernel in trials.kernels_of(case, candidates(case))]
    compilers.compile(kernels, cases[0].gpu)
    compilers.close()

    def fits(case, tactic):
        return all(compilers.usable[each, case.gpu] for each in linear_kernels(case, tactic))

    assert all(fits(case, case.default) for case in cases)
    return [[each for each in candidates(case) if fits(case, each)] for case in cases]


@pytest.mark.gpu
def test_every_candidate_is_right_and_repeats():
    layers = [
        Adapted.random(200, 1032, 520, **POOL),
        Adapted.random(1300, 517, 333, ranks=(24, 1), factors=torch.float32),
    ]
    layers[0].weight = layers[0].weight.T.contiguous().T
    for layer, tactics in zip(layers, compiled_candidates([e.case() for e in layers]), strict=True):
        (plan, operands), expected = layer.call(), layer.expected()
        assert len(tactics) > 10
        for tactic in tactics:
            launcher = LinearLauncher(plan, operands, tactic)
            assert_close(launcher(operands), expected)
            assert torch.equal(launcher(operands), launcher(operands)), tactic


@pytest.mark.gpu
def test_every_invariant_candidate_and_batch_gives_the_same_bits():
    layer = Adapted.random(1500, 1024, 2048, factors=torch.float32, **POOL)
    plan, operands = layer.call(batch_invariant=True)
    (tactics,) = compiled_candidates([layer.case(batch_invariant=True)])
    whole = layer.run(batch_invariant=True)
    for tactic in tactics:
        assert torch.equal(LinearLauncher(plan, operands, tactic)(operands), whole), tactic
    for rows in (slice(7, 8), slice(100, 137)):
        part = replace(layer, x=layer.x[rows], ids=layer.ids[rows])
        assert torch.equal(part.run(batch_invariant=True), whole[rows])


@pytest.mark.gpu
def test_a_captured_chain_follows_new_inputs_and_ids():
    layer = Adapted.random(64, 512, 512, **POOL)

    def chain(run):
        return run(replace(layer, x=run(layer).bfloat16()))

    chain(Adapted.run)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(Adapted.run)
    for _ in range(3):
        layer.x.normal_()
        layer.ids.random_(-1, 6)
        graph.replay()
        assert_close(out, chain(Adapted.expected))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    layer = Adapted.random(2**19 + 64, 4096, 4096, adapters=4)
    out = layer.run()[-64:]
    assert_close(out, replace(layer, x=layer.x[-64:], ids=layer.ids[-64:]).expected())
