"""One family of each distinct structure. `python -m benchmarks.families` runs them all."""

import pytest
import torch
import transformers

import moefuse
from moefuse.cli.layers import Layers
from moefuse.cli.main import main
from tests.families import build, families, hidden_states, without_inductor
from tests.support import error

FUSED = {
    "deepseek_v3": "a group-limited sigmoid router, and a shared expert",
    "qwen2_moe": "a softmax router, and a gated shared expert",
    "gpt_oss": "top-k before softmax; transposed, interleaved, biased and clamped",
    "nemotron_h": "no gate",
    "phimoe": "a router without top-k",
    "zaya": "one expert for each token, from a router that is an MLP",
    "gemma4": "norms between the router, the experts and the sum",
    "llama4": "every expert on every token, with the weight on the input",
    "dbrx": "a loop over slices of flat weights",
    "jetmoe": "a loop over a split by counts",
    "switch_transformers": "a loop over modules, with one-hot routing",
}
UNFUSED = {"vitpose_backbone": "a Linear for each expert", "doge": "experts of one neuron"}


def test_families_are_discovered():
    assert len(families()) >= 64
    assert {*FUSED, *UNFUSED} <= set(families())
    assert "llama" not in families()


@pytest.mark.parametrize("family", [*FUSED, *UNFUSED])
def test_a_prepared_block_matches_eager(family, launched):
    block, inputs = build(family, implementation="eager")
    expected = hidden_states(block(*inputs))
    out = hidden_states(without_inductor(moefuse.prepare(block))(*inputs))
    assert error(out, expected) < 1e-5
    assert any(name.endswith("_down") for name in launched) == (family in FUSED)
    if family in ("deepseek_v3", "qwen2_moe", "gpt_oss"):
        assert "moe_route" in launched


def explained(config, folder, capsys):
    config.save_pretrained(folder)
    main(["explain", str(folder)])
    return capsys.readouterr().out


def test_explain_traces_one_layer_of_each_kind_and_lists_them_all(tmp_path, capsys):
    config = transformers.DeepseekV3Config(num_hidden_layers=5, first_k_dense_replace=1)
    text = explained(config, tmp_path, capsys)
    assert "4 fused, 0 skipped" in text
    assert [n for n in range(5) if f"model.layers.{n}.mlp.experts" in text] == [1, 2, 3, 4]
    assert text.endswith("traced: model.layers.0, model.layers.1\n")


def test_layers_that_differ_in_one_constant_are_traced_apart():
    blocks = [build("gpt_oss", device="meta")[0] for _ in range(3)]
    blocks[2].experts.limit = 3.0

    class Model(torch.nn.ModuleList):
        def forward(self, x):
            return [block(x) for block in self]

    x = torch.empty(1, 4, 32, device="meta")
    report = Layers(moefuse.prepare(Model(blocks)), {"x": x}).explain({})
    assert [finding.module for finding in report.fused] == [f"{n}.experts" for n in range(3)]
    assert [report.plans.index(finding.plan) for finding in report.fused] == [0, 0, 1]


def test_explain_takes_the_text_model_of_a_multimodal_config(tmp_path, capsys):
    config = transformers.Ernie4_5_VLMoeConfig()
    config.text_config.num_hidden_layers = 1
    config.text_config.mlp_layer_types = ["sparse"]
    assert "layers.0.mlp.text_moe.experts" in explained(config, tmp_path, capsys)
