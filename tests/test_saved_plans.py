"""Plans in files, and the option that makes a layer follow one."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moefuse
from moefuse import Plan
from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.decoding import Step
from tests.cases import qwen3_case
from tests.support import Experts, assert_close, fused

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_is_loaded_however_an_editor_saved_it(encoding, tmp_path):
    plan, path = qwen3_case(1).plan, tmp_path / "new folder" / "plan.json"
    plan.save(str(path))
    assert list(path.parent.iterdir()) == [path]
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert Plan.load(path) == plan


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:100], "is not valid JSON"),
        (lambda text: "{}", 'must be a JSON object with a "format"'),
        (lambda text: '{"format": 1}', "does not hold a plan: .*'spec'"),
        (lambda text: text.replace('"top_k"', '"k"'), "does not hold a plan: .* unknown field 'k'"),
        (lambda text: text.replace('"thin"', '"fat"'), "does not hold a plan: 'fat'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(change, message, tmp_path):
    (path := tmp_path / "plan.json").write_text(change(qwen3_case(1).plan.to_json()))
    with pytest.raises(ValueError, match=f"plan.json {message}"):
        Plan.load(path)


def test_a_file_of_a_newer_format_is_neither_loaded_nor_replaced(tmp_path):
    (path := tmp_path / "plan.json").write_text(text := '{"format": 99}')
    for action in (Plan.load, qwen3_case(1).plan.save):
        with pytest.raises(ValueError, match=r"has format 99, .*: upgrade moefuse"):
            action(path)
    assert path.read_text() == text


def test_a_layer_follows_a_plan_that_was_edited(tmp_path, launched):
    data = json.loads((STORED / "plan_format_2.json").read_text())
    first = data["regimes"][0] | {"finalize": "separate"}
    choices = [(1, "thin"), (2, "wide"), (3, "thin")]
    data["regimes"] = [first | {"first_token": n, "schedule": each} for n, each in choices]
    (path := tmp_path / "plan.json").write_text(json.dumps(data))
    layer, options = Experts.random(2, dtype=torch.bfloat16), Plan.load(path).as_options()
    module = fused(lambda *given: moefuse.ops.moe(*given), *layer.arguments, **options)
    assert_close(module(*layer.arguments), layer.expected())
    assert "moe_wide_down" in launched
    (plan,) = module.meta["moefuse"].plans
    assert [(each.first_token, each.schedule) for each in plan.regimes] == choices


def test_a_plans_options_give_its_regimes_again():
    plan = qwen3_case(1).plan
    assert qwen3_case(1, **plan.as_options()).plan.regimes == plan.regimes


@pytest.mark.parametrize(
    "regimes, message",
    [
        ("", "rise from 1"),
        ("2 thin", "rise from 1"),
        ("1 thin, 9 wide, 9 thin", "rise from 1"),
        ("1 fat", "a choice in regimes must be one of"),
        ("1 slot, 9 thin scatter", "asks for 'scatter thin' from 9 tokens, .* allow only: slot"),
    ],
)
def test_bad_regimes_get_clear_errors(regimes, message):
    with pytest.raises(ValueError, match=message):
        qwen3_case(1, regimes=regimes)


def test_a_plan_and_a_step_of_format_4_still_open():
    plan = Plan.load(STORED / "plan_format_4.json")
    branches = (Branch(Adapted.GATE_UP, 8, 1.0),)
    assert plan.spec == replace(qwen3_case(1).plan.spec, branches=branches, adapters=4)
    text = (STORED / "step_format_4.json").read_text()
    assert json.loads(Step.from_json(text).to_json()) | {"format": 4} == json.loads(text)
