"""`moefuse.quantize`: what each format stores, what it refuses, and the model that results."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers

import moefuse
from benchmarks.perplexity import Trial
from moefuse.ops.planning import CannotFuse
from moefuse.quantization import conversion
from moefuse.quantization.layers import layers_in
from moefuse.quantization.schemes import SCHEMES
from tests import families, loops
from tests.adapter_folders import STACKS, base_model, prompts, save_adapter
from tests.support import DEVICE, error, in_float64

pytestmark = pytest.mark.usefixtures("by_definition")
# Of the relative error of normal weights.
BOUNDS = {"int8": 0.008, "fp8": 0.028, "int4": 0.1, "nvfp4": 0.09, "mxfp4": 0.115}


def stacks_of(model):
    return [stack for layer in layers_in(model) for stack in layer.held().values()]


def weights_of(stack):
    smoothing = 1 if stack.smoothing is None else stack.smoothing[:, None]
    return stack.dequantized() * smoothing


def dense_with_weights_of(quantized, dense):
    """In fp64. It runs its own code, on the weights that the codes stand for."""
    exact = in_float64(dense)
    for layer in layers_in(quantized):
        for role, held in layer.held().items():
            paths, _, _, _, transposed = layer.projections[role]
            weights = weights_of(held.quantized)
            parts = (weights.mT if transposed else weights).chunk(len(paths))
            for path, part in zip(paths, parts, strict=True):
                parameter = exact.get_submodule(layer.path).get_parameter(path)
                parameter.copy_(part.reshape(parameter.shape))
    return exact


def block_of(kind):
    if kind in loops.FUSED:
        return loops.FUSED[kind]().to(DEVICE).eval(), torch.randn(2, 9, loops.HIDDEN, device=DEVICE)
    block, (x,) = families.build(kind)
    return block, x


def output(block, x):
    return families.hidden_states(block(x))


def same_state(model, state):
    own = model.state_dict()
    return own.keys() == state.keys() and all(
        torch.equal(own[name].view(torch.uint8), state[name].view(torch.uint8)) for name in own
    )


@pytest.mark.parametrize("format", SCHEMES)
def test_each_format_stores_the_weights_as_its_kernels_want_them(format, ran):
    """gpt-oss is transposed and has biases, and no group but NVFP4's divides these widths."""
    dense = base_model("gpt_oss", hidden_size=144, intermediate_size=80, dtype=torch.bfloat16)
    model, tokens, scheme = copy.deepcopy(dense), prompts(2, 16), SCHEMES[format]
    assert moefuse.quantize(model, format, [tokens] if scheme.needs_calibration else None) is model
    experts = dense.model.layers[0].mlp.experts
    up, down = (stack.quantized for stack in stacks_of(model))
    bound = BOUNDS[scheme.format] * (1.2 if scheme.format == "int4" and not scheme.zeros else 1)
    for stack, weights in ((up, experts.gate_up_proj), (down, experts.down_proj)):
        assert 0 < error(weights_of(stack), weights.mT) < bound * (1.3 if scheme.smoothed else 1)
        assert stack.codes.is_contiguous() and stack.inputs == scheme.inputs
        assert stack.scale.itemsize <= 2 or stack.block[0] != 1 or stack.block[1] == -1
    assert all(each is None or len(each) == 1 for each in (up.smoothing, up.input_scale))

    x = model.model.embed_tokens(tokens) * 5
    model.model.layers[0].mlp.router.weight.zero_()  # so that no rounding can change the routing
    dense.model.layers[0].mlp.router.weight.zero_()
    out, expected = (output(each.model.layers[0].mlp, x) for each in (model, dense))
    assert len(ran) == 1
    assert error(out, expected) < 3.5 * bound


@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h", "biases", "stacked"])
def test_results_and_gradients_are_those_of_the_dequantised_model(kind, ran):
    dense, x = block_of(kind)
    block = moefuse.quantize(copy.deepcopy(dense), "int4-awq", x)
    exact = dense_with_weights_of(block, dense)
    out = output(block, x)
    assert error(out, output(exact, x.double())) < 1e-5 < error(out, output(dense, x))
    assert len(ran) == 1
    inputs = [x.clone().requires_grad_(), x.double().requires_grad_()]
    with torch.enable_grad(), pytest.warns(match="gradients"):
        for each, given in zip((block, exact), inputs, strict=True):
            output(each, given).square().sum().backward()
    assert error(inputs[0].grad, inputs[1].grad) < 1e-4
    for name, parameter in block.named_parameters():
        if parameter.numel() and (expected := exact.get_parameter(name).grad) is not None:
            assert error(parameter.grad, expected) < 1e-4, name


@pytest.mark.parametrize("kind", ["qwen2_moe", "where"])
def test_it_is_one_graph_and_survives_casts_and_copies(kind):
    block, x = block_of(kind)
    expected = output(moefuse.quantize(block, "nvfp4-w4a4", [x]), x)
    [finding] = moefuse.explain(block, x).fused
    assert finding.plan.spec.is_quantized and finding.router
    assert bool(finding.plan.spec.shared) == (kind == "qwen2_moe")
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    assert error(output(compiled, x), expected) < 1e-3

    assert torch.equal(output(pickle.loads(pickle.dumps(block)), x), expected)
    halved = copy.deepcopy(block).half()
    assert all(map(same_state, stacks_of(halved), [s.state_dict() for s in stacks_of(block)]))
    assert error(output(halved, x.half()), expected) < 0.1
    assert all(tensor.is_meta for tensor in halved.to("meta", torch.bfloat16).buffers())
    assert stacks_of(halved)[0].scale.dtype is torch.float8_e4m3fn


def test_no_other_code_gets_to_read_the_codes():
    model, tokens = moefuse.quantize(base_model(), "int8"), prompts(2)
    expected, experts = model(tokens).logits, model.model.layers[0].mlp.experts
    model.set_experts_implementation("eager")
    assert torch.equal(model(tokens).logits, expected)
    experts.act_fn = torch.nn.Softmax(-1)
    with pytest.raises(CannotFuse, match="the quantised Qwen3MoeExperts cannot run"):
        model(tokens)
    experts.config._experts_implementation = "eager"
    with pytest.raises(TypeError, match="these experts are quantised"):
        model(tokens)

    block, x = block_of("where")
    moefuse.quantize(block.train(), "int8")
    with pytest.raises(CannotFuse, match=r"call model.eval\(\)"):
        block(x)
    assert block.eval()(x[:0]).shape == x[:0].shape


@pytest.mark.parametrize("kind", ["qwen3_moe", "where"])
def test_a_layer_is_freed_before_the_next_and_a_failure_loses_nothing(kind, monkeypatch):
    (first, x), (second, _) = block_of(kind), block_of(kind)
    model, expected = moefuse.prepare(torch.nn.ModuleList([first, second])), output(second, x)
    output(first, x)
    memories = [weakref.ref(each.untyped_storage()) for each in first.experts.parameters()]
    fit = conversion.fit_weights

    def failing(*arguments):
        if stacks_of(model):
            assert not any(memory() for memory in memories)
            raise MemoryError
        fit(*arguments)

    gc.disable()
    with monkeypatch.context() as patched, pytest.raises(MemoryError, match="1 of 2 layers"):
        patched.setattr(conversion, "fit_weights", failing)
        try:
            moefuse.quantize(model, "int8")
        finally:
            gc.enable()
    assert torch.equal(output(second, x), expected)
    moefuse.quantize(model, "int8")
    assert len(stacks_of(second)) == len(stacks_of(first)) > 0
    assert error(output(second, x), expected) < 0.03


def test_calibration_takes_any_batches_and_leaves_no_trace():
    dense, tokens = base_model().train(), prompts(2, 5)
    keywords = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    state = moefuse.quantize(copy.deepcopy(dense), "w4a8", [tokens]).state_dict()
    for batches in (
        tokens,
        iter([keywords]),
        transformers.BatchEncoding(keywords),
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tokens), batch_size=2),
    ):
        with torch.inference_mode():
            model = moefuse.quantize(copy.deepcopy(dense), "w4a8", batches)
        assert same_state(model, state)
        assert all(part.training and not part._forward_hooks for part in model.modules())
        assert not any(tensor.is_inference() for tensor in stacks_of(model)[0].buffers())


@pytest.mark.parametrize("format", ["w4a8", "nvfp4-w4a4"])
def test_experts_that_calibration_misses_and_weights_of_zero_stay_usable(format):
    dense, x = block_of("qwen3_moe")
    dense.experts.down_proj[0] = 0
    dense.experts.gate_up_proj[..., 3] = 0
    block = moefuse.quantize(copy.deepcopy(dense), format, [x[:1, :1] * 2])
    assert error(output(block, x), output(dense, x)) < 0.3


def test_smoothing_tames_channels_with_outliers():
    dense, x = block_of("qwen3_moe")
    x[..., 5] *= 100
    for weights in (dense.gate.weight, dense.experts.gate_up_proj):
        weights[..., 5] /= 100
    expected, errors = dense(x), []
    for smoothed in (True, False):
        with pytest.MonkeyPatch.context() as patched:
            patched.setitem(SCHEMES, "w8a8", SCHEMES["w8a8"]._replace(smoothed=smoothed))
            errors.append(error(moefuse.quantize(copy.deepcopy(dense), "w8a8", x)(x), expected))
    assert errors[0] < errors[1] / 3


def spoilt(model):
    model.model.layers[1].mlp.experts.down_proj[3, 0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("change", "format", "calibration", "message"),
    [
        (None, "int3", None, "format must be one of int8, .*got 'int3'"),
        (None, "w8a8", None, "'w8a8' needs calibration"),
        (None, "w8a8", [], "at least one batch, got none"),
        (None, "w8a8", ["some text"], "must be a tensor, .*got 'some text'"),
        (None, "w8a8", [{"inputs_embeds": torch.full((1, 2, 32), torch.nan)}], "NaN or infinite"),
        (spoilt, "int8", None, "down weights of `model.layers.1.mlp.experts` .* must be finite"),
        (torch.nn.Module.double, "int8", None, "got torch.float64"),
        (lambda model: moefuse.quantize(model, "fp8"), "int8", None, "already quantised"),
    ],
)
def test_bad_input_is_refused_before_any_weight_changes(change, format, calibration, message):
    model = base_model(layers=2)
    state = copy.deepcopy((change(model) if change else model).state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        moefuse.quantize(model, format, calibration)
    assert same_state(model, state)


def tied_blocks():
    first, second = loops.Block(), loops.Block()
    second.experts[0].up.weight = first.experts[0].up.weight
    return torch.nn.Sequential(first, second)


@pytest.mark.parametrize(
    ("build", "format", "message"),
    [
        (lambda: torch.nn.Linear(4, 4), "int8", "layers of experts, got a Linear with none"),
        (lambda: base_model().to("meta"), "int8", "on the meta device"),
        (lambda: base_model(moe_intermediate_size=15), "int4", "even length for 4 bits, got 15"),
        (lambda: block_of("llama4")[0].experts, "int8", "Llama4TextExperts cannot be quantised"),
        (loops.Counting, "int8", "Counting cannot be quantised"),
        (loops.FUSED["weighted_input"], "fp8", "inputs cannot be rounded"),
        (tied_blocks, "int8", "tied to another parameter"),
    ],
)
def test_models_that_cannot_be_quantised_are_named(build, format, message):
    with pytest.raises(ValueError, match=message):
        moefuse.quantize(build(), format)


def test_experts_that_stay_dense_beside_others_are_named():
    model = torch.nn.Sequential(loops.Block(), loops.Counting())
    with pytest.warns(match=r"`1` \(Counting\) cannot be quantised"):
        assert len(stacks_of(moefuse.quantize(model, "int8"))) == 3


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_is_computed_or_refused(family, tmp_path, ran):
    dense, tokens = base_model(family), prompts(2)
    model = moefuse.quantize(copy.deepcopy(dense), "int4")
    settings = dict(r=2, target_modules=["q_proj"], target_parameters=STACKS)
    saved = save_adapter(dense_with_weights_of(model, dense).float(), tmp_path, **settings)
    expected = saved.reference(tokens).logits
    assert error(model(tokens).logits, expected) > 0.01

    with pytest.raises(ValueError, match="add the adapter before quantising"):
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    with pytest.raises(ValueError, match="add the adapter before quantising"):
        moefuse.prepare(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)))

    pool = moefuse.AdapterPool(model)
    pool.load("one", tmp_path)
    with pool.use(["one", "one"]):
        assert error(model(tokens).logits, expected) < 1e-4
    tuned = moefuse.quantize(peft.PeftModel.from_pretrained(dense, tmp_path), "int4")
    assert error(tuned(tokens).logits, expected) < 1e-4
    assert ran[-1] and ran[-2]
    moefuse.prepare(tuned)  # finds no target missed
    with pytest.raises(TypeError, match="nothing can be merged into them"):
        tuned.merge_adapter()


def test_a_loop_refuses_peft_before_and_after():
    (block, x), config = block_of("where"), peft.LoraConfig(r=2, target_modules=["0.up"])
    with pytest.raises(ValueError, match="merge or unload them first"):
        moefuse.quantize(peft.get_peft_model(copy.deepcopy(block), config), "int8")
    with pytest.raises(CannotFuse, match="merge or unload them first"):
        peft.get_peft_model(moefuse.quantize(block, "int8"), config).eval()(x)


@pytest.fixture(scope="module")
def granite():
    return Trial(device=DEVICE)


@pytest.mark.checkpoint
@pytest.mark.parametrize("format", SCHEMES)
def test_perplexity_rises_by_at_most_2_percent_at_8_bits_and_20_at_4(format, granite):
    result = granite.run(format)
    assert result.rise != 0
    assert result.rise < (0.02 if result.bits >= 8 else 0.2)
