"""PEFT models under `prepare` and `compile`, against PEFT's own forward."""

import copy
import io
import itertools
import warnings

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from peft.utils import hotswap
from torch import nn

import moefuse
from moefuse.ir.options import Options
from moefuse.loops.proof import Proofs
from moefuse.runtime import operator
from tests import families, loops
from tests.support import DEVICE, error, tiny_model
from tests.test_generate import STEPS, generated
from tests.test_loops import compiled

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
# A base, and what PEFT is to adapt in it.
KINDS = {
    "parameters": (lambda: families.build("qwen3_moe")[0], {"target_parameters": BOTH}),
    "modules": (loops.Block, {"target_modules": ["gate", "up", "down"]}),
}
PROJECTIONS = {"parameters": ["gate_up", "down"], "modules": ["gate", "up", "down"]}
pytestmark = pytest.mark.filterwarnings("error:running .*unfused")


@pytest.fixture(autouse=True, scope="module")
def each_loop_is_proved_once():
    proofs = Proofs(Options())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Proofs, "program", staticmethod(proofs.program))
        yield


def config(r=4, lora_alpha=6, **settings):
    """Neither factor starts at zero."""
    settings = {"target_modules": [], "inference_mode": True, **settings}
    return peft.LoraConfig(r=r, lora_alpha=lora_alpha, init_lora_weights=False, **settings)


def adapted(base, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(base.to(DEVICE).eval(), config(**settings))


def each_of(rank, *projections):
    return sorted(f"{name} of rank {rank}" for name in projections)


def output(result):
    return result.logits if hasattr(result, "logits") else families.hidden_states(result)


def lora_layers(model):
    return [each for each in model.modules() if isinstance(each, LoraLayer)]


class Twins:
    """A prepared model and PEFT's own, which go through the same changes."""

    def __init__(self, theirs, ran, x=None):
        self.theirs, self.ran = theirs, ran
        self.run = self.ours = moefuse.prepare(copy.deepcopy(theirs))
        first = next(p for name, p in theirs.named_parameters() if "lora_" not in name)
        width = (
            loops.HIDDEN if isinstance(theirs.get_base_model(), loops.Block) else families.HIDDEN
        )
        self.x = torch.randn(2, 5, width).to(first) if x is None else x

    @staticmethod
    def of(kind, ran, **settings):
        make, targets = KINDS[kind]
        twins = Twins(adapted(make(), **targets | settings), ran)
        twins.projections = PROJECTIONS[kind]
        return twins

    def compile(self, dynamic=False):
        self.run, self.graphs = compiled(self.ours, dynamic=dynamic)
        return self

    def change(self, function):
        for model in (self.theirs, self.ours):
            torch.manual_seed(2)
            function(model)

    def check(self, branches, tolerance=1e-5):
        """`branches` are those that the one fused layer has, or None if there is none."""
        expected = output(self.theirs(self.x))
        self.ran.clear()
        assert error(output(self.run(self.x)), expected) < tolerance
        assert self.ran == ([] if branches is None else [branches])
        return expected

    def check_adapted(self, branches):
        """And that the adapters are far from making no difference."""
        expected = self.check(branches)
        with self.theirs.disable_adapter():
            assert error(output(self.theirs(self.x)), expected) > 1e-2

    def ranks(self, *ranks):
        return sorted(name for rank in ranks for name in each_of(rank, *self.projections))


@pytest.mark.parametrize(
    "family, width, targets, branches",
    [
        ("qwen3_moe", 16, BOTH, ["gate_up", "down"]),  # gate_up is square
        ("gpt_oss", 16, BOTH, ["gate_up", "down"]),  # transposed
        ("gpt_oss", 32, ["experts.down_proj", "experts.down_proj_bias"], ["down"]),
        ("nemotron_h", 32, ["experts.up_proj"], ["up"]),  # no gate
        ("mixtral", 48, ["experts.gate_up_proj", "gate.weight"], ["gate_up"]),
    ],
)
def test_target_parameters_are_one_graph(family, width, targets, branches, ran, monkeypatch):
    monkeypatch.setitem(families.SIZES, next(key for key in families.SIZES if "d_ff" in key), width)
    twins = Twins(adapted(families.build(family)[0], target_parameters=targets), ran)
    twins.check_adapted(each_of(4, *branches))
    twins.compile().check(each_of(4, *branches))
    [graph] = twins.graphs
    [call] = graph.find_nodes(op="call_function", target=operator.MOE)
    for stack in call.args[2:4]:  # the weights themselves, or their transposes
        assert (stack.all_input_nodes or [stack])[0].op == "placeholder"
    twins.run = twins.ours.merge_and_unload()
    twins.check([])


def test_orientation_follows_peft_where_the_experts_do_not_tell_it(ran):
    """These are stored transposed, with no flag that says so."""
    twins = Twins(
        adapted(nn.Sequential(loops.Stacked()), target_parameters=["0.first", "0.second"]),
        ran,
        torch.randn(2, 5, loops.HIDDEN, device=DEVICE),
    )
    twins.check_adapted(each_of(4, "gate_up", "down"))
    twins.compile().check(each_of(4, "gate_up", "down"))


@pytest.mark.parametrize(
    "family, targets, branches",
    [
        (
            "jetmoe",
            ["input_linear.weight", "output_linear.weight", "router.layer.weight"],
            ["gate_up", "down"],
        ),
        ("longcat_flash", BOTH, ["gate_up", "down"]),
    ],
)
def test_target_parameters_of_a_loop(family, targets, branches, ran):
    base = families.build(family, implementation="eager")[0]
    twins = Twins(adapted(base, target_parameters=targets), ran)
    twins.check_adapted(each_of(4, *branches))
    twins.compile().check(each_of(4, *branches))


@pytest.mark.parametrize(
    "make, settings, branches",
    [
        (
            loops.Nested,
            {"target_modules": ["gate", "down"], "rank_pattern": {"down": 3}, "use_rslora": True},
            ["down of rank 3", "gate of rank 4"],
        ),
        (  # only some experts, with ranks and scales that differ
            loops.Block,
            {"target_modules": r"experts\.[13]\.(up|down)", "rank_pattern": {r"3\.up": 7}},
            ["down of rank 4", "up of rank 7"],
        ),
        (loops.Shared, {"target_modules": ["up", "router"]}, each_of(4, "up")),
        (loops.Block, {"target_parameters": ["down.weight", "router.weight"]}, each_of(4, "down")),
    ],
)
def test_adapters_of_separate_experts_are_one_graph(make, settings, branches, ran):
    twins = Twins(adapted(make(), **settings), ran)
    twins.check_adapted(branches)
    twins.compile().check(branches)


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_token_count(kind, ran):
    twins = Twins.of(kind, ran).compile(dynamic=True)
    twins.check(twins.ranks(4))
    twins.x = torch.randn(3, 7, twins.x.shape[-1], device=DEVICE)
    twins.check(twins.ranks(4))
    assert len(twins.graphs) == 1


@pytest.mark.parametrize("rank", [1, 8, 24, 256])
def test_any_rank(rank, ran):
    twins = Twins.of("parameters", ran, r=rank, lora_alpha=2 * rank)
    twins.check_adapted(twins.ranks(rank))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_past_the_limit_falls_back(kind, ran):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        twins = Twins.of(kind, ran, r=1025)
        twins.check([] if kind == "parameters" else None)
    assert any("1024" in str(each.message) for each in seen)


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_factors_of_a_bf16_base_reach_the_operator_as_views(kind, ran, monkeypatch):
    make, targets = KINDS[kind]
    twins, factors = Twins(adapted(make().bfloat16(), **targets), ran), []
    evaluate = operator._evaluate
    monkeypatch.setattr(
        operator, "_evaluate", lambda e, given: factors.append(e.named(given)) or evaluate(e, given)
    )
    assert error(twins.ours(twins.x), twins.theirs(twins.x)) < 0.02
    addresses = {p.data_ptr() for name, p in twins.ours.named_parameters() if "lora_" in name}
    [operands] = factors
    for name, dimension in (("lora0_a", -1), ("lora0_b", -2), ("lora1_a", -1), ("lora1_b", -2)):
        factor = operands[name]
        assert (factor.dtype, factor.stride(dimension)) == (torch.float32, 1)
        assert factor.data_ptr() in addresses


@pytest.mark.parametrize("kind", KINDS)
def test_controls_work_after_compilation(kind, ran):
    twins = Twins.of(kind, ran).compile()
    results = [twins.check(twins.ranks(4))]

    def step(change, *ranks):
        twins.change(change)
        results.append(twins.check(twins.ranks(*ranks)))

    step(lambda model: [p.mul_(-1.5) for n, p in model.named_parameters() if "lora_B" in n], 4)
    step(lambda model: [layer.set_scale("default", 0.5) for layer in lora_layers(model)], 4)
    assert len(twins.graphs) == 1
    with twins.ours.disable_adapter(), twins.theirs.disable_adapter():
        results.append(twins.check([]))
    with rescale_adapter_scale(twins.ours, 3.0), rescale_adapter_scale(twins.theirs, 3.0):
        results.append(twins.check(twins.ranks(4)))
    torch.compiler.reset()  # the changes above and below are more than Dynamo's limit of 8
    twins.change(lambda model: model.add_adapter("other", config(r=2, **KINDS[kind][1])))
    step(lambda model: model.set_adapter("other"), 2)
    step(lambda model: model.base_model.set_adapter(["default", "other"]), 2, 4)
    assert all(error(a, b) > 1e-2 for a, b in itertools.pairwise(results))
    step(lambda model: model.merge_adapter())
    step(lambda model: model.unmerge_adapter(), 2, 4)
    step(lambda model: model.base_model.delete_adapter("default"), 2)
    twins.change(lambda model: model.merge_adapter())
    with twins.ours.disable_adapter(), twins.theirs.disable_adapter():  # which unmerges
        assert error(twins.check([]), results[3]) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_hot_swap_does_not_recompile(kind, ran, tmp_path):
    make, targets = KINDS[kind]
    # PEFT can pad ranks, and keep scales in tensors, only for linear layers.
    changes = {"r": 3, "lora_alpha": 9} if kind == "modules" else {}
    peft.get_peft_model(make(), config(**targets | changes)).save_pretrained(tmp_path)
    twins = Twins.of(kind, ran)
    if kind == "modules":
        twins.check(twins.ranks(4))
        twins.change(lambda model: hotswap.prepare_model_for_compiled_hotswap(model, target_rank=4))
    before = twins.compile().check(twins.ranks(4))
    twins.change(lambda model: hotswap.hotswap_adapter(model, tmp_path, "default", DEVICE))
    assert error(twins.check(twins.ranks(4)), before) > 1e-2
    assert len(twins.graphs) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_prepared_model_is_saved_copied_moved_and_unloaded_as_before(kind, ran, tmp_path):
    twins = Twins.of(kind, ran)
    twins.check(twins.ranks(4))
    torch.testing.assert_close(twins.ours.state_dict(), twins.theirs.state_dict(), rtol=0, atol=0)
    twins.ours.save_pretrained(ours := tmp_path / "ours")
    twins.theirs.save_pretrained(theirs := tmp_path / "theirs")
    assert len({(each / "adapter_model.safetensors").read_bytes() for each in (ours, theirs)}) == 1

    torch.save(twins.ours, file := io.BytesIO())
    copies = [
        copy.deepcopy(twins.ours),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    for name, parameter in twins.ours.named_parameters():
        parameter.mul_("lora_" not in name)
    for twins.run in copies:
        twins.check(twins.ranks(4))

    twins.run = twins.ours.double().float()
    twins.ours.load_adapter(ours, "loaded", torch_device=DEVICE)
    twins.ours.set_adapter("loaded")
    twins.check(twins.ranks(4))
    twins.run = copies[0].merge_and_unload()
    twins.check([])
    twins.run, twins.theirs = copies[1].unload(), twins.theirs.unload()
    twins.check([])


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_that_come_after_prepare(kind, ran):
    make, targets = KINDS[kind]
    base = make().to(DEVICE).eval()
    twins = Twins(adapted(copy.deepcopy(base), **targets), ran)
    run = torch.compile(moefuse.prepare(base), backend="eager")
    run(twins.x)
    twins.ours, twins.run = adapted(base, **targets), run
    branches = each_of(4, *PROJECTIONS[kind])
    twins.check_adapted(branches if kind == "modules" else [])
    moefuse.prepare(twins.ours)
    twins.compile().check(branches)


@pytest.mark.parametrize("needed", ["input", "factors"])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_peft(kind, needed, ran):
    twins = Twins.of(kind, ran)
    twins.change(lambda model: model.set_requires_grad("default", needed == "factors"))
    twins.check(twins.ranks(4))
    warnings.filterwarnings("ignore", "running unfused: gradients")

    def train(model, run):
        x = twins.x.clone().requires_grad_(needed == "input")
        leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
        optimizer = torch.optim.AdamW(leaves, lr=0.01, eps=1e-3, fused=True)
        for _ in range(2):
            with torch.enable_grad():
                run(x).square().sum().backward()
            optimizer.step()
        return torch.cat([part.flatten() for each in leaves for part in (each.grad, each)])

    ran.clear()
    run = torch.compile(twins.ours, backend="eager") if kind == "parameters" else twins.ours
    assert error(train(twins.ours, run), train(twins.theirs, twins.theirs)) < 1e-4
    assert not ran
    twins.check(twins.ranks(4), tolerance=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_factors_in_training_on_a_cpu_keep_the_layout_of_their_optimizers_state(kind, ran):
    twins = Twins.of(kind, ran, inference_mode=False)
    twins.check_adapted(twins.ranks(4))
    assert all(each.is_contiguous() for each in twins.ours.parameters()) == (DEVICE == "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_fused_optimizer_never_misreads_a_state_from_before_prepare(kind):
    make, targets = KINDS[kind]
    pattern = {"experts.1.up": 2} if kind == "modules" else {}
    settings = targets | {"inference_mode": False, "rank_pattern": pattern}

    def trained(between):
        torch.manual_seed(0)
        model = adapted(make(), **settings)
        factors = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(factors, lr=0.1, fused=True)
        for step in (between, lambda _: None):
            optimizer.zero_grad()
            with torch.enable_grad():
                sum(each.sin().sum() for each in factors).backward()
            optimizer.step()
            with warnings.catch_warnings(action="ignore"):
                step(model)
        return factors

    expected = trained(lambda _: None)
    if DEVICE == "cpu":
        assert all(map(torch.equal, trained(moefuse.prepare), expected))
    else:
        with pytest.raises(RuntimeError, match="layout"):
            trained(moefuse.prepare)


def test_blocks_that_are_compiled_apart_share_a_graph(ran):
    blocks = [Twins.of("parameters", ran) for _ in range(2)]
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    for twins in blocks:
        twins.run = torch.compile(twins.ours, backend=counting, fullgraph=True)
        twins.check_adapted(twins.ranks(4))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "settings, name",
    [
        ({"use_dora": True}, "Dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"lora_dropout": 1.0}, "dropout"),
    ],
)
def test_a_variant_of_the_experts_adapters_is_named_and_left_to_peft(settings, name, ran):
    base = loops.Block(lambda: loops.Gated(bias=True))
    with pytest.warns(UserWarning, match=f"running Block unfused.*{name}"):
        twins = Twins(adapted(base, target_modules=["up"], **settings), ran)
        if name == "dropout":
            twins.change(lambda model: model.base_model.experts[1].up.lora_dropout.train())
        twins.check(None)
    [finding] = moefuse.loops.loops_left_alone(twins.ours)
    assert name in finding.reason
    twins.change(lambda model: model.eval() if name == "dropout" else model.merge_adapter())
    twins.check(each_of(4, "up") if name == "dropout" else [])


def test_a_loop_that_reads_past_its_lora_layers_is_left_alone(ran):
    def run(self, expert, rows, weights):
        return expert.down((rows @ expert.up.weight.T).relu()) * weights

    Twins(adapted(loops.variant(run=run)(), target_modules=["up", "down"]), ran).check(None)


def test_a_layer_that_is_also_called_without_its_lora_is_left_alone(ran):
    block = loops.Shared()
    block.shared.up = block.shared.gate
    Twins(adapted(block, target_modules=["gate"]), ran).check(None)


def test_adapter_names_of_each_request_are_left_to_peft(ran):
    twins = Twins(adapted(loops.Block(), target_modules=["router"]).eval(), ran)
    x, names = twins.x[0, :2], ["default", "__base__"]
    assert error(twins.ours(x, adapter_names=names), twins.theirs(x, adapter_names=names)) < 1e-6
    twins = Twins.of("parameters", ran)
    with pytest.raises(ValueError, match="mixed adapter batches"):
        twins.ours.eval()(twins.x, adapter_names=names)


def test_experts_that_are_no_longer_fused_keep_their_adapters(ran):
    twins = Twins.of("parameters", ran)
    twins.run = torch.compile(twins.ours, backend="eager")
    twins.check(twins.ranks(4))
    experts = twins.ours.experts.get_base_layer()
    experts.config._experts_implementation = "eager"
    with pytest.warns(UserWarning, match="another implementation"):
        twins.check(None)
    experts.config._experts_implementation = "moefuse"
    twins.change(
        lambda model: model.experts.get_base_layer().act_fn.register_forward_hook(
            lambda m, a, y: y.flip(-1)
        )
    )
    with pytest.warns(UserWarning, match="unfused"):
        twins.check(None)


def language_model(**settings):
    """PEFT turns these into `target_parameters`, and doubles the rank of gate_up."""
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    base = tiny_model("qwen3_moe", layers=1, **settings)
    return adapted(base, target_modules=targets, task_type="CAUSAL_LM")


CONVERTED = ["down of rank 4", "gate_up of rank 8"]


def test_generate_compiles_its_decode_whole(ran):
    model = language_model()
    expected = generated(model)
    compiled_model = moefuse.compile(model, fullgraph=True)
    assert error(generated(compiled_model), expected) < 1e-5
    assert ran == [CONVERTED] * STEPS
    decode = model.get_base_model().generation_config.compile_config
    assert (decode.backend, decode.fullgraph) == ("moefuse", True)
    decode.backend, decode.mode, decode._compile_all_devices = moefuse.fuse, None, True
    assert error(generated(compiled_model, cache_implementation="static"), expected) < 1e-5
    assert ran == [CONVERTED] * 2 * STEPS
    assert hasattr(model.get_base_model(), "_compiled_call")


def test_an_adapter_that_transformers_loads(ran, tmp_path):
    theirs = language_model()
    theirs.save_pretrained(tmp_path)
    torch.manual_seed(0)
    ours, x = (
        moefuse.prepare(tiny_model("qwen3_moe", layers=1)),
        torch.arange(5, device=DEVICE)[None],
    )
    ours.load_adapter(str(tmp_path))
    for branches in ([], CONVERTED):
        ran.clear()
        assert error(ours(x).logits, theirs(x).logits) < 1e-5
        assert ran == [branches]
        moefuse.prepare(ours)
    ours.disable_adapters()
    assert error(ours(x).logits, theirs.unload()(x).logits) < 1e-5


def test_explain_asks_for_prepare_and_then_shows_the_branches(ran):
    twins = Twins.of("parameters", ran, inference_mode=False)
    reasons = [
        each.reason
        for each in moefuse.explain(twins.theirs, twins.x).skipped
        if each.kind == "lora"
    ]
    assert len(reasons) == 2 and all("moefuse.prepare" in each for each in reasons)
    report = moefuse.explain(twins.ours, twins.x)
    assert not report.skipped
    assert sorted(map(str, report.plans[0].spec.branches)) == twins.ranks(4)
    assert report.fused[0].router
    assert report.fused[0].module == "experts.base_layer.base_layer"
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        report = moefuse.explain(twins.ours, twins.x)
    assert [each.reason for each in report.skipped] == [operator.GRADIENTS_NEEDED] * 2


def test_the_backend_alone_is_right(ran):
    twins = Twins.of("parameters", ran)
    run = families.without_inductor(copy.deepcopy(twins.theirs))
    assert error(run(twins.x), twins.theirs(twins.x)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_graphs_follow_the_controls(kind, ran):
    twins = Twins.of(kind, ran)
    run = moefuse.compile(twins.ours, fullgraph=True, mode="reduce-overhead")
    for change in (
        lambda model: None,
        lambda model: [p.neg_() for name, p in model.named_parameters() if "lora_B" in name],
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
    ):
        twins.change(change)
        for _ in range(3):
            assert error(run(twins.x), twins.theirs(twins.x)) < 1e-4
    assert {tuple(each) for each in ran} == {(), tuple(twins.ranks(4))}


@pytest.mark.gpu
def test_generate_replays_cuda_graphs(ran):
    model = language_model()
    expected = generated(model)
    model = moefuse.compile(model, fullgraph=True)
    for _ in range(3):
        ran.clear()
        assert error(generated(model, cache_implementation="static"), expected) < 1e-4
    assert ran in ([CONVERTED] * calls for calls in range(1, STEPS))  # a replay runs no Python
