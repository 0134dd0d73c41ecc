"""The tactic profiler and its table."""

import contextlib
import json
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import moefuse
from moefuse.cli.main import main
from moefuse.codegen.launch import Kernel
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.files import NewerFormat
from moefuse.ir.tactic import Tactic, Tile
from moefuse.runtime import table
from moefuse.runtime.candidates import Family
from moefuse.runtime.executor import choose_kernels
from moefuse.tuning import profiler, trials
from moefuse.tuning.compiling import Compilers
from moefuse.tuning.search import search
from tests.cases import candidates, case_of, qwen3_case
from tests.support import DEVICE, Experts, assert_close, tiny_model

pytestmark = pytest.mark.filterwarnings("error:using the default tactic")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_TACTICS", str(tmp_path / "tactics"))
    yield tmp_path / "tactics"
    moefuse.reload_tactics()


def stored(case):
    table.store(case, tactic := candidates(case)[0], {})
    return tactic


def test_an_entry_serves_its_bucket_and_nothing_else():
    case = qwen3_case(50)
    tactic, layouts = stored(case), case.layouts
    assert table.tactic_for(case._replace(tokens=33)) == tactic
    assert table.tactic_for(case._replace(tokens=64)) == tactic
    for other in (
        case._replace(tokens=32),
        case._replace(tokens=65),
        case._replace(gpu=replace(case.gpu, name="H200")),
        case._replace(layouts={**layouts, "up": layouts["up"]._replace(aligned=False)}),
        case._replace(plan=replace(case.plan, spec=replace(case.plan.spec, top_k=7))),
        qwen3_case(50, schedule="wide"),
        qwen3_case(50, batch_invariant=True),
    ):
        assert table.tactic_for(other) == other.default
    table.store(case, None, {})
    assert table.tactic_for(case) == case.default


def test_a_table_of_format_1_is_still_read(folder):
    shutil.copytree(Path(__file__).parent / "stored" / "tactics_format_1", folder)
    tactic = table.tactic_for(qwen3_case(64, schedule="thin"))
    assert (tactic.rows, tactic.up) == (16, Tile(32, 256, warps=4, stages=3))
    assert table.tactic_for(case := qwen3_case(1, schedule="slot")) == case.default


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


DAMAGE = {
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "no object": lambda text: "[1]",
    "another layer's": changed(key={}),
    "no tactic": changed(tactic=7),
    "an unknown field": lambda text: text.replace('"warps"', '"waves"'),
    "an illegal tile": lambda text: text.replace('"stages": 4', '"stages": 40'),
    "less precision": lambda text: text.replace(
        '"tf32": false, "shared"', '"tf32": true, "shared"'
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_entry_gives_the_default_until_it_is_stored_again(name):
    case = qwen3_case(64)
    stored(case)
    (path := table.path_of(case)).write_text(DAMAGE[name](path.read_text()))
    with pytest.warns(UserWarning, match=f"until the next tune: .*{path.name}"):
        assert table.tactic_for(case) == case.default
    assert stored(case) == table.tactic_for(case)


def test_an_entry_of_a_newer_format_is_neither_used_nor_replaced():
    case = qwen3_case(64)
    stored(case)
    (path := table.path_of(case)).write_text(text := changed(format=3)(path.read_text()))
    with pytest.warns(UserWarning, match="has format 3, .* up to format 2: upgrade moefuse"):
        assert table.tactic_for(case) == case.default
    with pytest.raises(NewerFormat):
        stored(case)
    assert path.read_text() == text


def test_a_new_table_reaches_a_compiled_graph_and_a_cached_one(chosen, monkeypatch):
    layer = Experts.random(3, 16, 16, 2, 2)
    case, _ = case_of(layer, schedule="thin")
    arguments, expected = layer.arguments, layer.expected()
    first, *_, second = (each for each in candidates(case) if each.rows != case.default.rows)

    def run(function):
        assert_close(function(*arguments), expected)
        (sort,) = (kernel for kernel in chosen[-1] if kernel.name == "moe_sort")
        return sort

    def compiled():
        options = {"schedule": "thin"}
        return torch.compile(lambda *a: moefuse.ops.moe(*a), backend="moefuse", options=options)

    def tuned(tactic):
        table.store(case, tactic, {})
        moefuse.reload_tactics()
        return choose_kernels(*case, tactic)

    compiled()(*arguments)
    function = compiled()
    assert run(function) in choose_kernels(*case, case.default)
    assert tuned(first).count(run(function)) == 1
    torch.compiler.reset()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert tuned(second).count(run(function)) == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    monkeypatch.setattr(table, "path_of", None)  # a call of a known kind reads nothing
    run(function)


TILES = [Tile(columns, 64) for columns in (16, 32, 64, 128)]
FAMILY = Family(Tactic(TILES[0], TILES[0]), {"up": TILES, "down": TILES})


def test_the_search_takes_one_projection_after_the_other():
    tried = set()

    def race(tactics):
        tried.update(tactics)
        usable = [each for each in tactics if each.up.columns != 128]
        return {t: 500 - t.up.columns + abs(t.down.columns - 32) for t in usable}

    assert search(FAMILY.base, [FAMILY], race) == (Tactic(TILES[2], TILES[1]), 500, 436)
    assert len(tried) == 7


@pytest.mark.parametrize("gain, wins", [(0.01, False), (0.03, True)])
def test_only_a_clear_win_replaces_the_default(gain, wins):
    default = Tactic(Tile(1, 1), Tile(1, 1))
    outcome = search(default, [FAMILY], lambda ts: {t: 1 - gain * (t != default) for t in ts})
    assert outcome.tactic == (FAMILY.base if wins else None)


def test_the_compilers_say_which_kernels_fit_a_card_with_little_shared_memory():
    gpu = REFERENCE_DEVICES["sm_89"]
    up, _ = choose_kernels(*qwen3_case(1, gpu))
    *_, down, _ = choose_kernels(*qwen3_case(4096, gpu))
    broken, aborts = Kernel("broken", "1 +"), Kernel("aborts", "import os; os.abort()")
    smaller, compilers = replace(gpu, shared_bytes=2**15), Compilers()
    compilers.compile([up, broken, aborts, down], gpu)
    compilers.compile([down], smaller)
    compilers.close()
    assert [compilers.usable[each, gpu] for each in (up, down, broken, aborts)] == [1, 1, 0, 0]
    assert not compilers.usable[down, smaller]


class Interpreter:
    """Stands in for the compilers."""

    def __init__(self):
        self.usable = defaultdict(lambda: True)

    def compile(self, *_):
        pass

    close = compile


@pytest.fixture
def any_device(monkeypatch):
    """Tune wherever the tests run, among three tactics, by a clock that favours deep unrolling."""

    def three(case):
        base = replace(case.default, shared=None)
        return [Family(base, {"up": [replace(base.up, stages=each) for each in (16, 32, 64)]})]

    def stopwatch(calls):
        return lambda launchers: {tactic: 100.0 - tactic.up.stages for tactic in launchers}

    for module in (profiler, table):
        monkeypatch.setattr(module, "families", three)
    monkeypatch.setattr(profiler, "require_gpu", lambda: None)
    if DEVICE == "cpu":
        monkeypatch.setattr(profiler, "_gpu_for", lambda _: torch.device("cpu"))
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(profiler, "Compilers", Interpreter)
    monkeypatch.setattr(trials, "Stopwatch", stopwatch)


def test_tune_stores_the_fastest_tactic_that_is_right(any_device, monkeypatch, chosen):
    class Faulty(trials.Launcher):
        def __init__(self, plan, tensors, tactic):
            super().__init__(plan, tensors, tactic)
            self.factor = 1.01 if tactic.up.stages == 64 else 1

        def __call__(self, tensors):
            return self.factor * super().__call__(tensors)

    def function(*given):
        return moefuse.ops.moe(*given, schedule="slot", target="triton")

    monkeypatch.setattr(trials, "Launcher", Faulty)
    layer = Experts.random(1, 16, 8, 2, 1)
    arguments, state = layer.arguments, torch.get_rng_state()
    copies = [each.clone() for each in arguments]
    (entry,) = (tuning := moefuse.tune(function, *arguments)).entries
    assert (entry.tactic.up.stages, entry.default_us, entry.best_us) == (32, 92, 68)
    assert "26.1%" in str(tuning) and entry.skipped == ("gave another result",)
    assert all(map(torch.equal, arguments, copies)) and torch.equal(state, torch.get_rng_state())
    assert_close(function(*arguments), layer.expected())
    assert "unroll=32" in chosen[-1][0].source

    entry.path.write_text(newer := '{"format": 3}')
    (entry,) = moefuse.tune(function, *arguments).entries
    assert "has format 3" in entry.note and entry.path.read_text() == newer


def test_the_command_finds_the_entry_that_a_compiled_block_reads(
    any_device, monkeypatch, tmp_path, capsys, chosen
):
    def first_candidate(entry, case, *_):
        table.store(case, table.families(case)[0].variations(case.default)[0], {})
        return entry

    monkeypatch.setattr(profiler, "_tune_case", first_candidate)
    monkeypatch.setattr("moefuse.cli.tune.require_gpu", lambda: None)
    (model := tiny_model("mixtral")).config.save_pretrained(tmp_path)
    options = ["--option", "schedule=slot", "--option", "target=triton"]
    main(["tune", str(tmp_path), "--tokens", "1", "--dtype", "float32", *options])
    assert capsys.readouterr().out.count("model.layers") == 1
    block, x = model.model.layers[0].mlp, torch.randn(1, 1, 32, device=DEVICE)
    program = torch.export.export(block, (x,))
    assert_close(moefuse.fuse(program, schedule="slot", target="triton")(x), block(x))
    assert any("unroll=16" in kernel.source for kernel in chosen[-1])


def test_bad_calls_get_clear_errors(monkeypatch):
    for tokens in (8, [], [0], ["8"], "8"):
        with pytest.raises(ValueError, match="tokens must be a list of positive integers"):
            moefuse.tune(torch.neg, tokens=tokens)
    with pytest.raises(ValueError, match="no layer of experts was fused"):
        profiler.tune_layers([], None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a CUDA device"):
        moefuse.tune(torch.neg)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_nothing_is_tuned_during_a_capture(folder):
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        moefuse.tune(torch.neg)
    assert not folder.exists()


@pytest.mark.gpu
def test_a_block_is_tuned_and_stays_right(folder):
    block = tiny_model("qwen3_moe", layers=1).model.layers[0].mlp
    x, options = torch.randn(1, 2, 32, device="cuda"), {"schedule": "slot"}
    (entry,) = moefuse.tune(block, x, options=options).entries
    assert entry.timed > 2 and not entry.skipped and 0 < entry.best_us <= entry.default_us
    assert list(folder.iterdir()) == [entry.path]
    assert_close(moefuse.fuse(torch.export.export(block, (x,)), **options)(x), block(x))
