"""`explain`, `dump`, and the commands."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import moefuse
from moefuse.cli.main import main
from moefuse.cli.timing import Ceilings
from moefuse.cli.workload import Workload
from moefuse.ir.plan import Plan
from moefuse.runtime import operator
from tests.support import DEVICE, tiny_model


def tokens(count=5):
    return torch.randint(64, (1, count), device=DEVICE)


def test_explain_lists_each_layer_with_its_plan():
    report = moefuse.explain(
        tiny_model("gpt_oss"), input_ids=tokens(), options={"schedule": "thin"}
    )
    assert [(f.kind, f.module) for f in report.fused] == [
        ("moe", f"model.layers.{number}.mlp.experts") for number in range(2)
    ]
    assert report.fused[0].line.startswith("moe.py:")
    assert [regime.schedule for regime in report.fused[0].plan.regimes] == ["thin"]
    assert "2 fused, 0 skipped" in str(report)
    assert "minimum(gate, 7.0)" in str(report)


def test_explain_needs_no_weights():
    report = moefuse.explain(tiny_model("gpt_oss").to("meta"), tokens().to("meta"))
    assert len(report.fused) == 2


def test_explain_says_that_gradients_stop_fusion():
    with torch.enable_grad():
        report = moefuse.explain(tiny_model("mixtral"), tokens())
    assert not report.fused
    assert ["torch.no_grad()" in finding.reason for finding in report.skipped] == [True, True]


def test_explain_says_what_to_change_in_a_model_with_expert_loops():
    report = moefuse.explain(tiny_model("mixtral", "eager", layers=1), tokens())
    assert "moefuse.prepare(model)" in str(report)


def test_explain_does_not_use_up_the_recompile_limit(launched):
    experts = tiny_model("mixtral", layers=1).model.layers[0].mlp
    x = torch.randn(1, 5, 32, device=DEVICE)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert all(moefuse.explain(experts, x).fused for _ in range(2))
        torch.compile(experts, backend="moefuse", fullgraph=True)(x)
    assert launched.layers == 1


def test_module_names_stay_text():
    name = "[bold]it's[red]"
    block = tiny_model("mixtral", layers=1).model.layers[0].mlp
    model = torch.nn.Sequential()
    model.add_module(name, block)
    assert "[bold]it" in str(moefuse.explain(model, torch.randn(1, 5, 32, device=DEVICE)))


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    """The command's dump of a full-sized layer, from a config alone."""
    folder = tmp_path_factory.mktemp("it's a model")
    transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=2).save_pretrained(folder)
    main(["dump", str(folder), str(folder / "dump")])
    return folder / "dump"


def test_a_dump_holds_graphs_plans_and_machine_code(dumped):
    before, after = ((dumped / "graph_0" / f"{n}.txt").read_text() for n in ("before", "after"))
    assert "aten.topk" in before
    assert "aten.topk" not in after
    assert after.count("torch.ops.moefuse.") == after.count("torch.ops.moefuse.routed_moe") == 1
    assert (dumped / "router_0" / "router.json").exists()
    assert len(list(dumped.glob("plan_0/*_wide/moe_route.ptx"))) == 1
    assert [path.name for path in dumped.glob("plan_*")] == ["plan_0"]
    assert Plan.from_json((dumped / "plan_0" / "plan.json").read_text()).spec.experts == 128
    (wide,) = dumped.glob("plan_0/*_wide/moe_wide_up.ptx")
    assert "wgmma" in wide.read_text()
    kernels = [path for path in dumped.glob("plan_0/*/*") if path.suffix in (".py", ".cu")]
    assert {"moe_slot.cu", "moe_wide_up.cu", "moe_combine.py"} <= {path.name for path in kernels}
    assert len(kernels) >= 10
    for kernel in kernels:
        assert json.loads(kernel.with_suffix(".json").read_text())["registers"] > 0


def test_dumped_kernels_run_by_themselves(tmp_path):
    block = tiny_model("gpt_oss", dtype=torch.bfloat16, layers=1).model.layers[0].mlp
    x = torch.randn(1, 5, 32, device=DEVICE).bfloat16()
    moefuse.dump(block, (x,), tmp_path, options={"target": "triton"})
    paths = {path.name: str(path) for path in tmp_path.glob("plan_0/*/*.py")}
    assert {"moe_slot_up.py", "moe_sort.py", "moe_wide_down.py", "moe_combine.py"} <= paths.keys()
    # One process for all of them, in which moefuse cannot be imported.
    script = (
        "import runpy, sys; sys.modules['moefuse'] = None\n"
        "for path in sys.argv[1:]: result = runpy.run_path(path, run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *paths.values()]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert printed.count("tensor(") == len(paths)
    assert "nan" not in printed


def test_a_dump_overwrites_nothing(tmp_path):
    (tmp_path / "report.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="directory must be new or empty"):
        moefuse.dump(torch.relu, (torch.ones(1),), tmp_path)
    assert (tmp_path / "report.txt").read_text() == "mine"


def test_the_explain_command(dumped, capsys):
    main(["explain", str(dumped.parent / "config.json"), "--arch", "sm_80", "--dtype", "float16"])
    assert (
        "8 of 128 experts, 2048 -> 768 -> 2048, float16, gate: halves, for A100"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["explain", "."], "must be a folder with a config.json"),
        (["explain", ".", "--tokens", "0"], "--tokens: expected a number from 1"),
        (["bench", "--shapes", "llama"], "invalid choice: 'llama'"),
    ],
)
def test_bad_command_lines(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code
    assert message in capsys.readouterr().err


def test_the_demo(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-m", "moefuse", "demo"]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    assert "2 fused, 0 skipped" in printed
    assert "The generated kernels match eager." in printed


def test_the_benchmark_s_floor_and_skew(tmp_path):
    tiny_model("mixtral", layers=1).config.save_pretrained(tmp_path)
    workload = Workload(str(tmp_path), "zipf", copies=1, device=DEVICE)
    expert, router = 3 * 32 * 48, 6 * 32
    one_token = workload.samples(1, 2)
    assert workload.floor(one_token, Ceilings(1, 1e9)) == 2 * (2 * expert + router + 2 * 32)
    assert workload.floor(one_token, Ceilings(1e9, 1)) == 2 * (2 * expert + router)
    counts = workload.samples(500, 1)[0].routed[1].flatten().bincount()
    assert counts.max() > 3 * counts.min()


def test_the_example(capsys, monkeypatch):
    monkeypatch.setattr(operator, "interpreting", lambda: False)
    runpy.run_path(
        str(Path(__file__).parents[1] / "examples/own_activation.py"), run_name="__main__"
    )
    assert "1 fused, 0 skipped" in capsys.readouterr().out


def test_a_model_that_cannot_run_without_weights_has_its_blocks_explained(tmp_path, capsys):
    transformers.AutoConfig.for_model("jetmoe", num_hidden_layers=2).save_pretrained(tmp_path)
    main(["explain", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "2 fused, 0 skipped" in printed
    assert "Only the MoE blocks were traced" in printed


@pytest.mark.parametrize("in_place", [False, True])
def test_explain_sees_into_a_model_that_is_already_compiled(in_place, launched):
    block, x = (
        tiny_model("mixtral", layers=1).model.layers[0].mlp,
        torch.randn(1, 5, 32, device=DEVICE),
    )
    if in_place:
        block.compile(backend=moefuse.fuse)
    else:
        block = torch.compile(block, backend=moefuse.fuse)
    assert len(moefuse.explain(block, x).fused) == 1
    block(x)
    assert launched.layers == 1
