"""Python loops over experts: which are replaced, and that the module stays what it was."""

import collections
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import save
from torch import nn
from torch.nn.utils import parametrize

import moefuse
from moefuse.loops import loops_left_alone, proof, recorder, replace_loops
from moefuse.runtime.operator import MOE
from tests import families, loops
from tests.support import DEVICE, error


def pair(make=loops.Block, dtype=torch.float32):
    """A prepared block, and its original."""
    original = make().to(DEVICE, dtype).eval()
    replace_loops(block := copy.deepcopy(original))
    return block, original


def tokens(*leading, dtype=torch.float32):
    return torch.randn(*leading, loops.HIDDEN, device=DEVICE, dtype=dtype)


def assert_same(actual, expected):
    actual, expected = (each if type(each) is tuple else [each] for each in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, theirs) < max(3 * torch.finfo(ours.dtype).eps, 1e-5)


def assert_fused(launched, block, original, *args):
    args = args or [tokens(1, 2, dtype=next(block.parameters()).dtype)]
    before = launched.layers
    assert_same(block(*args), original(*args))
    assert launched.layers == before + 1


def assert_unfused(launched, block, original, *args, **kwargs):
    args, before = args or [tokens(1, 2)], launched.layers
    assert_same(block(*args, **kwargs), original(*args, **kwargs))
    assert launched.layers == before


def compiled(block, **keywords):
    """With Dynamo alone. `graphs` are those that it captured."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.graph)
        return graph.forward

    return torch.compile(block, backend=backend, fullgraph=True, **keywords), graphs


@pytest.mark.parametrize("name", loops.FUSED)
def test_a_loop_runs_the_fused_operator(name, launched):
    block, original = pair(loops.FUSED[name])
    assert loops_left_alone(block) == []
    assert_fused(launched, block, original, tokens(2, 3))


@pytest.mark.parametrize("name", ["mask_per_slot", "host_counts", "shared", "nested"])
def test_one_graph_serves_every_token_count(name, launched):
    block, original = pair(loops.FUSED[name])
    block, graphs = compiled(block, dynamic=True)
    for leading in (2, 3), (3, 5):
        assert_fused(launched, block, original, tokens(*leading))
    [graph] = graphs
    assert len(graph.find_nodes(op="call_function", target=MOE)) == 1


@pytest.mark.parametrize(
    "family", ["dbrx", "jetmoe", "switch_transformers", "aria", "step3p7", "longcat_flash"]
)
def test_the_loops_of_transformers_compile_whole(family, launched):
    dtype = torch.bfloat16 if family == "switch_transformers" else torch.float32
    original, inputs = families.build(family, dtype, tokens=(2, 2), implementation="eager")
    replace_loops(block := copy.deepcopy(original))
    assert loops_left_alone(block) == []
    assert_fused(launched, compiled(block, dynamic=True)[0], original, *inputs)
    assert [each.dtype for each in block.parameters()] == [p.dtype for p in original.parameters()]


def test_tokens_that_a_one_hot_mask_drops_stay_dropped(launched):
    original, _ = families.build("switch_transformers")
    replace_loops(block := copy.deepcopy(original))
    mask = nn.functional.one_hot(torch.tensor([[0], [7], [3]], device=DEVICE), families.EXPERTS)
    mask[1] = 0
    x, weights = torch.randn(3, families.HIDDEN, device=DEVICE), torch.rand(3, 1, device=DEVICE)
    assert_fused(launched, block.experts, original.experts, x, mask, weights)


@pytest.mark.parametrize("name", loops.LEFT_ALONE)
def test_any_other_loop_is_left_alone_with_its_reason(name):
    make, reason = loops.LEFT_ALONE[name]
    [finding] = loops_left_alone(nn.Sequential(make().to(DEVICE).eval()))
    assert (finding.kind, finding.module) == ("moe", "0")
    assert reason in finding.reason
    assert finding.line.startswith("loops.py:")


def test_a_block_that_is_left_alone_is_untouched(launched):
    original = loops.Long().to(DEVICE).eval()
    addresses = [each.data_ptr() for each in original.parameters()]
    block = copy.deepcopy(original)
    replace_loops(original)
    assert [each.data_ptr() for each in original.parameters()] == addresses
    assert_unfused(launched, original, block, tokens(2, 600))


def test_a_loop_that_is_not_yet_prepared_or_cannot_be_run_is_reported():
    class Needy(loops.Block):
        def forward(self, x, mask):
            weights, ids = self.route(x)
            return self.mix(x, ids, weights) * mask

    found = loops_left_alone(nn.ModuleDict({"plain": loops.Block(), "needy": Needy()}))
    reasons = {finding.module: finding.reason for finding in found}
    assert "moefuse.prepare" in reasons["plain"]
    assert "could not be run" in reasons["needy"]


def test_a_clamp_that_no_probe_reaches_is_kept(launched):
    block, original = pair(lambda: loops.Block(lambda: loops.Gated(limit=30.0)))
    x = 200 * tokens(1, 2)
    assert_fused(launched, block, original, x)
    for expert in original.experts:
        expert.limit = None
    assert error(block(x), original(x)) > 0.1


@pytest.mark.parametrize("ids", [[[0, 3, 3], [2, 1, 0]], [[11], [4]]])
def test_experts_alone_take_any_number_of_slots_and_repeated_ids(ids, launched):
    block, original = pair(lambda: loops.Experts(12))
    ids = torch.tensor(ids, device=DEVICE)
    assert_fused(launched, block, original, tokens(2), ids, torch.rand(ids.shape, device=DEVICE))


def test_a_loop_that_needs_distinct_ids_is_replaced_only_with_its_router(launched):
    [finding] = loops_left_alone(loops.AssigningExperts())
    assert "names it twice" in finding.reason
    block, original = pair(lambda: loops.Nested(loops.AssigningExperts))
    assert_fused(launched, block, original)
    ids, weights = torch.tensor([[1, 1]], device=DEVICE), torch.ones(1, 2, device=DEVICE)
    assert_unfused(launched, block.experts, original.experts, tokens(1), ids, weights)


def test_the_router_around_a_loop_stays_live(launched):
    block, original = pair(loops.Nested)
    seen = []
    block.router.register_forward_hook(lambda *_: seen.append(True))
    assert_fused(launched, block, original)
    assert seen


def test_equal_blocks_are_analysed_once_and_nothing_else_is_disturbed(monkeypatch):
    with torch.device("meta"):
        model = nn.Sequential(*(loops.Block() for _ in range(5)), nn.Linear(loops.HIDDEN, 2))
    analysed, record = [], proof.record
    monkeypatch.setattr(proof, "record", lambda *args: analysed.append(1) or record(*args))
    state, names = torch.get_rng_state(), set(vars(loops))
    replace_loops(model)
    forwards = [block.forward for block in model]
    replace_loops(model)
    assert [block.forward for block in model] == forwards
    assert torch.equal(torch.get_rng_state(), state)
    assert set(vars(loops)) == names
    assert all(module.training for module in model.modules())
    assert "model.eval()" in loops_left_alone(model)[0].reason

    report = moefuse.explain(model.eval(), torch.empty(2, 3, loops.HIDDEN, device="meta"))
    assert len(report.fused) == 5
    assert len(analysed) == 1


def test_blocks_that_differ_only_in_a_setting_keep_their_own(launched):
    def leaky(slope):
        block = loops.Block()
        for expert in block.experts:
            del expert.act
            expert.act = functools.partial(nn.functional.leaky_relu, negative_slope=slope)
        return block

    model, original = pair(lambda: nn.ModuleList([leaky(0.1), leaky(0.9)]))
    assert_fused(launched, model[1], original[1])


def test_a_probe_leaves_no_trace_in_a_block_that_keeps_statistics():
    class Keeping(loops.Block):
        def pick(self, ids, number):
            self.seen[number] += 1
            return super().pick(ids, number)

    block = Keeping()
    block.seen = collections.Counter()
    [finding] = loops_left_alone(block)
    assert "changes an attribute" in finding.reason
    assert not block.seen


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_a_block_that_a_graph_can_hold_is_passed_over(implementation):
    block, _ = families.build("mixtral", implementation=implementation)
    replace_loops(block)
    assert not any("forward" in vars(module) for module in block.modules())
    assert loops_left_alone(block) == []


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_block_that_calls_the_operator_is_passed_over():
    block = moefuse.prepare(families.build("mixtral")[0])
    replace_loops(block)
    assert loops_left_alone(block) == []
    assert not any("forward" in vars(module) for module in block.modules())


def test_a_prepared_block_keeps_its_signature_and_exports_as_it_did():
    block, original = pair(loops.Repeated)
    assert inspect.signature(block.forward) == inspect.signature(original.forward)
    x = tokens(2, 3)
    assert_same(torch.export.export(block, (x,)).module()(x), original(x))


def test_options_reach_the_plan():
    block, _ = pair()
    replace_loops(block, {"schedule": "wide"})
    replace_loops(block)
    [plan] = moefuse.explain(block, tokens(1, 2)).plans
    assert [regime.schedule for regime in plan.regimes] == ["wide"]


def test_other_calls_run_the_original_forward(launched):
    block, original = pair(loops.Shared)
    assert_unfused(launched, block, original, tokens(1, 2), scale=3.0)
    assert_unfused(launched, block, original, tokens(1, 2, 2))
    assert block(tokens(2, 0))[0].shape == (2, 0, loops.HIDDEN)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_unfused(launched, block, original)
    with pytest.raises(TypeError, match="multiple values"):
        block(tokens(1, 2), x=tokens(1, 2))
    assert_unfused(launched, block.train(), original)
    assert_fused(launched, block.eval(), original)
    assert_fused(launched, block, original, tokens(2), None)


def test_gradients_are_those_of_the_original(launched):
    block, original = pair()
    x = tokens(3, 4)
    with torch.enable_grad():
        for each in block, original:
            each(x).square().sum().backward()
        assert not launched
        assert_same(block.experts[1].up.weight.grad, original.experts[1].up.weight.grad)
        assert_fused(launched, block.requires_grad_(False), original)
        assert block(x.requires_grad_()).requires_grad


def test_a_hook_within_the_loop_is_never_passed_over(launched):
    block, original = pair()
    assert_fused(launched, block, original)
    down = [each.experts[0].down for each in (block, original)]
    handles = [each.register_forward_hook(lambda module, args, out: 2 * out) for each in down]
    assert_unfused(launched, block, original, tokens(4, 5))
    assert "`experts.0.down` has a hook" in loops_left_alone(block)[0].reason
    for handle in handles:
        handle.remove()
    assert_fused(launched, block, original)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_unfused(launched, block, original)


def _noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).to(like)


def _assign_all(block):
    state = {name: tensor.flip(0) for name, tensor in block.state_dict().items()}
    block.load_state_dict(state, assign=True)


def _replace_expert(block):
    torch.manual_seed(1)
    block.experts[2] = loops.Gated().to(DEVICE).eval()


def _set_limits(block):
    for expert in block.experts:
        expert.limit = 0.1


WEIGHT_CHANGES = [
    lambda block: block.experts[0].up.weight.mul_(3),
    lambda block: block.load_state_dict({n: -t for n, t in block.state_dict().items()}),
    lambda block: setattr(up := block.experts[1].up, "weight", nn.Parameter(_noise(up.weight))),
    lambda block: setattr(w := block.experts[3].down.weight, "data", _noise(w)),
    _replace_expert,
    _assign_all,
]


@pytest.mark.parametrize("compiles", [False, True])
def test_every_change_takes_effect(compiles, launched):
    block, original = pair(lambda: loops.Block(top_k=loops.EXPERTS))  # each expert counts
    run, graphs = compiled(block) if compiles else (block, [None])
    x = tokens(1, 1)
    assert_fused(launched, run, original, x)
    for change in [*WEIGHT_CHANGES, _set_limits, lambda block: setattr(block, "top_k", 1)]:
        before = original(x)
        change(block), change(original)
        assert error(original(x), before) > 0.01
        assert_fused(launched, run, original, x)
        assert len(graphs) == 1 or change not in WEIGHT_CHANGES


@pytest.mark.gpu
def test_a_cuda_graph_never_replays_stale_weights():
    block, original = pair(lambda: loops.Block(top_k=loops.EXPERTS))
    run = torch.compile(block, backend="moefuse", mode="reduce-overhead", fullgraph=True)
    x = tokens(1, 3)
    for change in [lambda block: None, *WEIGHT_CHANGES]:
        change(block), change(original)
        for _ in range(3):  # warm up, record, replay
            assert_same(run(x).clone(), original(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    "change",
    [
        lambda expert: setattr(expert, "act", nn.Tanh().eval()),
        lambda expert: setattr(
            expert.up, "bias", nn.Parameter(torch.ones_like(expert.up.weight[:, 0]))
        ),
        lambda expert: setattr(expert.up, "forward", expert.gate.forward),
        lambda expert: parametrize.register_parametrization(expert.up, "weight", Doubled()).eval(),
    ],
)
def test_a_change_to_one_expert_brings_back_the_original(change, launched):
    block, original = pair()
    assert_fused(launched, block, original)
    change(block.experts[1]), change(original.experts[1])
    assert_unfused(launched, block, original, tokens(4, 5))
    assert loops_left_alone(block)


def test_the_operator_reads_the_parameters_own_memory(launched):
    block, original = pair()
    assert_fused(launched, block, original)
    for name in "gate", "up", "down":
        addresses = [getattr(expert, name).weight.data_ptr() for expert in block.experts]
        assert [matrix.data_ptr() for matrix in launched.values[name]] == addresses


def test_a_new_dtype_frees_the_old_stacks_and_fuses_again(launched):
    block, original = pair()
    assert_fused(launched, block, original)
    memory = weakref.ref(launched.values["up"].untyped_storage())
    launched.values = None
    block.half(), original.half()
    gc.collect()
    assert memory() is None
    assert_fused(launched, block, original)


def test_a_block_prepared_on_the_meta_device_takes_its_weights_later(launched):
    original = loops.Block().to(DEVICE).eval()
    with torch.device("meta"):
        replace_loops(block := loops.Block().eval())
    block.to_empty(device=DEVICE).load_state_dict(original.state_dict())
    with torch.inference_mode():
        assert_fused(launched, block, original)
    block.load_state_dict(original.state_dict())


def test_blocks_that_share_their_experts_share_the_stacks(launched):
    model = nn.Sequential(loops.Block(), loops.Block()).to(DEVICE).eval()
    model[1].experts = model[0].experts
    x = tokens(1, 1)
    expected = model(x)
    replace_loops(model)
    addresses = [each.data_ptr() for each in model.parameters()]
    assert_same(model(x), expected)
    assert launched.layers == 2
    assert [each.data_ptr() for each in model.parameters()] == addresses


def _through_torch_save(block):
    torch.save(block, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b)), _through_torch_save]
)
def test_a_copy_is_fused_and_has_weights_of_its_own(duplicate, launched):
    block, original = pair()
    twin = duplicate(block)
    for parameter in block.parameters():
        parameter.zero_()
    assert_fused(launched, twin, original)


def test_a_checkpoint_holds_each_weight_once_under_its_own_name():
    block, original = pair()
    state, expected = block.state_dict(), original.state_dict()
    assert list(state) == list(expected)
    assert save(state) == save(expected)
    assert len(pickle.dumps(state)) < 1.1 * len(pickle.dumps(expected))


def test_a_pretrained_model_makes_the_round_trip(tmp_path, launched):
    config = transformers.SwitchTransformersConfig(
        **dict(vocab_size=32, d_model=16, d_ff=24, d_kv=8, num_heads=2, num_experts=4),
        **dict(num_layers=1, num_sparse_encoder_layers=1),
    )
    model = transformers.SwitchTransformersEncoderModel(config).to(DEVICE).eval()
    replace_loops(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(DEVICE)
    ids = torch.tensor([[3, 1, 4]], device=DEVICE)
    assert_fused(launched, lambda ids: model(ids)[0], lambda ids: loaded(ids)[0], ids)


def test_a_loop_with_huge_intermediates_is_given_up_early(monkeypatch):
    monkeypatch.setattr(recorder, "BYTES_PER_TOKEN", 2**14)
    steps = []

    class Scan(torch.nn.Linear):
        def forward(self, x):
            for _ in range(1000):
                steps.append(x := x + 1)
            return x

    moefuse.prepare(Scan(256, 256).eval())
    assert 0 < len(steps) < 100
