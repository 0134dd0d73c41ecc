"""Adapters that are attached to prepared experts: they are computed, or the call is refused."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch

import moefuse
from moefuse.integrations.adapters import Adapters, adaptable, attach, detach
from moefuse.ops import LowRank
from moefuse.runtime.operator import MOE
from tests import families, loops
from tests.support import DEVICE, error
from tests.test_loops import compiled

pytestmark = pytest.mark.usefixtures("by_definition")
RANK, SCALE = 2, 0.5
BLOCKS = {
    "interface": lambda: families.build("gpt_oss")[0],
    "separate": loops.Block,
    "stacked": loops.Stacked,
}


@dataclass
class Source:
    """One adapter. `ids` has an id for each request."""

    lora: dict
    ids: torch.Tensor

    def __call__(self, tokens):
        return Adapters(self.lora, self.ids.repeat_interleave(tokens // len(self.ids)))


def first(output):
    return output[0] if isinstance(output, tuple) else output


def adapted(kind):
    """A block with a source, its base, a copy with merged weights, and two requests."""
    base = BLOCKS[kind]().to(DEVICE).eval()
    block, merged = moefuse.prepare(copy.deepcopy(base)), copy.deepcopy(base)
    [(path, projections)] = adaptable(block).items()
    lora = {}
    for role, (paths, experts, outputs, inputs, transposed) in projections.items():
        a = torch.randn(1, experts, RANK, inputs, device=DEVICE) / 4
        b = torch.randn(1, experts, outputs, RANK, device=DEVICE) / 4
        lora[role], delta = LowRank(a, b, SCALE), SCALE * (b @ a)[0]
        parts = (delta.mT if transposed else delta).chunk(len(paths))
        for name, part in zip(paths, parts, strict=True):
            merged.get_submodule(path).get_parameter(name).add_(part.squeeze(0))
    source = Source(lora, torch.tensor([0, -1], device=DEVICE))
    attach(block.get_submodule(path), source)
    x = torch.randn(2, 2, projections["down"].outputs, device=DEVICE)
    return block, base, merged, source, x


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_request_gets_its_adapter_in_one_graph(kind):
    block, base, merged, source, x = adapted(kind)
    assert block.state_dict().keys() == base.state_dict().keys()
    with_it, without = first(merged(x)), first(base(x))
    assert error(with_it, without) > 0.05
    expected = torch.stack([with_it[0], without[1]])
    assert error(first(pickle.loads(pickle.dumps(block))(x)), expected) < 1e-5
    traced, graphs = compiled(block, dynamic=kind == "separate")
    assert error(first(traced(x)), expected) < 1e-5
    source.ids = source.ids.flip(0)
    assert error(first(traced(x)), torch.stack([without[0], with_it[1]])) < 1e-5
    [graph] = graphs
    assert len(graph.find_nodes(op="call_function", target=MOE)) == 1
    detach(block.get_submodule(*adaptable(block)))
    assert error(first(traced(x)), without) < 1e-5


@pytest.mark.parametrize(
    "kind, change, reason",
    [
        ("interface", lambda block: block.double(), "float64"),
        (
            "interface",
            lambda block: setattr(block.experts.config, "_experts_implementation", "eager"),
            "moefuse.prepare",
        ),
        ("stacked", lambda block: block.train(), "training mode"),
        ("stacked", lambda block: torch.set_grad_enabled(True), "no_grad"),
    ],
)
def test_experts_that_cannot_be_fused_refuse_to_drop_their_adapters(kind, change, reason):
    block, *_, x = adapted(kind)
    change(block)
    run = torch.compile(block, backend="eager") if kind == "interface" else block
    with pytest.raises(ValueError, match=f"adapters of .*{reason}"):
        run(x.to(next(block.parameters()).dtype))


def test_only_prepared_experts_take_a_source():
    with pytest.raises(ValueError, match="prepare"):
        attach(loops.Block(), lambda tokens: None)
