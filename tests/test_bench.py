"""`moefuse bench`: its contenders, tables and figure."""

import pytest

from moefuse.cli.bench import contenders_for
from moefuse.cli.main import main
from moefuse.cli.plot import draw
from moefuse.cli.results import Cell, Results
from moefuse.cli.workload import Workload
from tests.support import DEVICE, tiny_model


def results(error=0.003):
    decode = {"inductor_grouped": 80, "inductor_batched": 50, "moefuse": 30, "ops.moe": 27}
    prefill = {"inductor_grouped": 1200, "moefuse": 600, "ops.moe": 590}
    cells = [
        Cell(subject, *figures, {"moefuse": error})
        for subject in ("qwen3", "a $\\folder$")
        for figures in ((1, 20, decode, {"moefuse": 70}), (4096, 400, prefill, {}))
    ]
    return Results("H100", "even", 3e6, 8e8, cells)


def rows(printed):
    lines = [line for line in printed.splitlines() if line.startswith("|")]
    return [[text.strip() for text in line.split("|")[1:-1]] for line in lines]


def test_a_saved_run_is_printed_and_drawn_the_same_each_time(tmp_path, capsys):
    results().save(saved := tmp_path / "run.json")
    for name in ("first.svg", "second.svg"):
        main(["bench", "--load", str(saved), "--plot", str(tmp_path / name)])
    printed = rows(capsys.readouterr().out)
    assert printed[0] == ["Layer", "Tokens", "Floor", "Inductor, per size", "moefuse", "ops.moe"]
    assert printed[2] == ["qwen3", "1", "20.0", "50.0", "30.0", "27.0"]
    assert printed[8] == ["qwen3", "1", "20.0", "", "70.0", ""]
    drawn = (tmp_path / "first.svg").read_text()
    assert "a $\\folder$" in drawn
    assert drawn == (tmp_path / "second.svg").read_text()


def test_each_panel_shows_whole_layers_over_the_floor():
    first, _ = draw(results()).axes
    lines = {line.get_label(): list(line.get_ydata()) for line in first.lines}
    assert lines == {"Inductor, per size": [2.5, 3], "moefuse": [1.5, 1.5], "floor": [1, 1]}


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_result_fails_the_run(error, tmp_path):
    results(error).save(saved := tmp_path / "run.json")
    with pytest.raises(SystemExit, match=r"moefuse is off by .* on qwen3 at 1 tokens"):
        main(["bench", "--load", str(saved)])


def test_an_option_reaches_the_kernels(tmp_path, launched):
    tiny_model("mixtral", layers=1).config.save_pretrained(tmp_path)
    (sample,) = Workload(str(tmp_path), "even", copies=1, device=DEVICE).samples(1, 1)
    default, forced, direct = contenders_for(["schedule=thin,deterministic=True"], inductor=False)
    assert (default.options, direct.backend) == ((), None)
    forced.compile()(sample)
    assert any("thin" in name for name in launched)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--option", "target"], "takes KEY=VALUE"),
        (["--option", "speed=high"], "an option must be one of"),
        (["--option", "deterministic=maybe"], "must be True or False, got 'maybe'"),
        (["--plot", "figure.bmp"], "must end in .svg or .png"),
        (["--plot", "absent/figure.svg"], "in a folder that exists"),
        (["--load", __file__], "is not a file of `--json`"),
    ],
)
def test_bad_arguments_fail_ahead_of_any_timing(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
