"""Whole steps of tree decoding: layers in a chain, compiled and captured, and on real models."""

import copy
import json
import random

import pytest
import torch
import transformers

from examples.draft_tree import DYNAMIC, STATIC, Tree, generate
from moefuse import ops
from moefuse.codegen.assembler import assemble
from moefuse.ir import decoding
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.runtime.decoding import step_kernels
from tests import checkpoints, trees
from tests.support import DEVICE
from tests.trees import tensors

ROOM, LAYERS, MOST = 14, 4, 3


def step_arguments(seed, batch, vocabulary=50, layers=LAYERS):
    """The shapes do not depend on the seed."""
    rng = random.Random(seed)
    paths = [
        trees.paths_of(trees.random_tree(rng, ROOM, layers, MOST), ROOM, layers + 1)
        for _ in range(batch)
    ]
    given = tensors(dict(paths=paths, lengths=[50] * batch))
    return given | dict(
        target=torch.randn(batch * ROOM, vocabulary, device=DEVICE),
        draft=torch.randn(layers, batch * MOST, vocabulary, device=DEVICE),
        tokens=torch.randint(vocabulary, (batch, ROOM), device=DEVICE),
        draws=torch.rand(batch, ROOM, device=DEVICE),
    )


def whole_step(paths, lengths, target, draft, tokens, draws, dynamic):
    """The accepted paths, and for each layer its inputs and the trees that it leaves."""
    layers, half, draft_lens = len(draft), draws[:, 0] * 0 + 0.5, paths.amax((1, 2))
    accepted = ops.eagle_accept(
        logits=target,
        draft_tokens=tokens[:, 1:],
        draft_lens=draft_lens,
        paths=paths,
        greedy_sampling=not dynamic,
        use_dynamic_tree=dynamic,
        temperature=half,
        posterior_alpha=half,
        posterior_threshold=half,
        rand_data=draws,
    )
    given = dict(
        input_ids=tokens.flatten(),
        chunked_context_next_tokens=-lengths,
        accepted_tokens=accepted.accepted_tokens,
        accepted_lens=accepted.accepted_lens,
        accepted_path_ids=accepted.accepted_path_ids,
        prev_draft_lens=draft_lens,
        prev_draft_paths=paths,
        input_gen_tokens=tokens.flatten(),
        input_spec_decoding_generation_lengths=lengths,
    )
    made, state = [], {"paths": accepted.next_draft_paths}
    for layer in range(layers):
        shared = dict(layer_idx=layer, num_layers=layers, use_dynamic_tree=dynamic)
        inputs = ops.eagle_prepare(
            **shared,
            **given,
            max_non_leaves_per_layer=MOST,
            sequence_lengths=lengths,
            context_lengths=lengths,
        )
        drafts = ops.eagle_decode(
            **shared,
            **state,
            dynamic_top_k=MOST,
            logits=draft[layer],
            num_last_token_indices=inputs.num_last_token_indices,
        )
        made.append((inputs, drafts))
        state = dict(zip(drafts._fields, drafts, strict=True))
        given = dict(
            next_draft_tokens=drafts.draft_tokens,
            next_draft_paths=drafts.paths,
            hidden_size_batch_level_starts=inputs.hidden_size_batch_level_starts,
        )
    return accepted, made


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_token_reads_the_hidden_state_of_its_parent(dynamic, by_definition):
    """A hidden state here is the request and all the tokens that led to it."""
    batch = 12
    _, made = whole_step(**step_arguments(0, batch), dynamic=dynamic)
    stored, followed = {b: (b,) for b in range(batch)}, 0
    for layer in range(1, LAYERS):
        inputs, drafts = trees.lists(made[layer][0]), trees.lists(made[layer - 1][1])
        counts = inputs["spec_decoding_generation_lengths"]
        read = list(zip(inputs["hidden_states_indices"], inputs["output_ids"], strict=True))
        states = [(*stored[row], token) for row, token in read[: sum(counts)]]
        last = iter(inputs["last_token_indices"])
        for b, (paths, tokens) in enumerate(
            zip(drafts["paths"], drafts["draft_tokens"], strict=True)
        ):
            for rank, node in enumerate(trees.non_leaves(paths, layer)):
                path = next(row[1 : layer + 1] for row in paths if row[layer] == node)
                state = states[next(last) - 1]
                assert state == (b, *(tokens[each - 1] for each in path))
                stored[inputs["hidden_size_batch_level_starts"][layer * batch + b] + rank] = state
                followed += 1
    assert followed > 3 * batch


@pytest.mark.parametrize(
    ("dynamic", "backend"),
    [(False, "eager"), (True, "eager"), pytest.param(True, "moefuse", marks=pytest.mark.gpu)],
)
def test_a_step_compiles_to_one_graph_for_all_batch_sizes(dynamic, backend, by_definition):
    compiled = torch.compile(whole_step, fullgraph=True, dynamic=True, backend=backend)
    for batch, stance in [(7, "default"), (9, "fail_on_recompile")]:
        given = step_arguments(batch, batch, layers=2)
        with torch.compiler.set_stance(stance):
            actual = compiled(**given, dynamic=dynamic)
        torch.testing.assert_close(actual, whole_step(**given, dynamic=dynamic), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cuda_graph_replays_a_step_on_new_trees(dynamic):
    given, graph = step_arguments(0, 33, 5000), torch.cuda.CUDAGraph()
    whole_step(**given, dynamic=dynamic)
    with torch.cuda.graph(graph):
        captured = whole_step(**given, dynamic=dynamic)
    for seed in (1, 2):
        for name, tensor in step_arguments(seed, 33, 5000).items():
            given[name].copy_(tensor)
        graph.replay()
        expected = whole_step(**{name: x.cpu() for name, x in given.items()}, dynamic=dynamic)
        torch.testing.assert_close(captured, expected, rtol=0, atol=1e-4, check_device=False)


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_kernels_compile_and_fit_their_registers(arch, tmp_path):
    """Each GPU takes another layer, and so other branches of the bodies."""
    layer = {80: 0, 90: 1, 120: 2}[arch]
    steps = [
        decoding.FirstDraftInputs(num_layers=3, non_leaves=4),
        decoding.LaterDraftInputs(layer=max(1, layer), non_leaves=4, dynamic=layer == 2),
        decoding.TreeAcceptance(greedy=False, dynamic=layer == 2),
        decoding.StaticGrowth(layer=layer, maps_tokens=layer == 1),
        decoding.DynamicGrowth(layer=layer, num_layers=3, top_k=4),
    ]
    size = dict(B=8, D=40, P=4, V=3000, R=32, N=9, Ng=2, G=1, S=25, K=4, E=20) | {
        "D-1": 39,
        "K'": 4,
    }
    paths = []
    for step in steps:
        given = {
            name: torch.empty([size.get(n, n) for n in each.shape], dtype=each.dtypes[0])
            for name, each in step.inputs.items()
        }
        for kernel in step_kernels(step, given, REFERENCE_DEVICES[f"sm_{arch}"]):
            if kernel.name.startswith("eagle"):
                paths.append(tmp_path / kernel.file_name)
                paths[-1].write_text(kernel.source)
    assemble(paths, arch)
    reports = {path.stem: json.loads(path.with_suffix(".json").read_text()) for path in paths}
    assert len(reports) == 10
    assert [name for name, report in reports.items() if report["stack_bytes"] > 16] == []


@pytest.fixture(scope="module", params=["tiny", pytest.param("gpt2", marks=pytest.mark.checkpoint)])
def models(request):
    """A target, a draft model that often agrees with it, and prompts."""
    if request.param == "gpt2":
        load = transformers.AutoModelForCausalLM.from_pretrained
        texts = ["A compiler is a program that", "Once", "The river rose all night, and by noon"]
        prompts = transformers.AutoTokenizer.from_pretrained(checkpoints.TARGET)(texts).input_ids
        return load(checkpoints.TARGET).to(DEVICE), load(checkpoints.DRAFT).to(DEVICE), prompts
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, n_embd=32, n_layer=2, n_head=2, n_positions=256)
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    target = transformers.GPT2LMHeadModel(config).eval().to(DEVICE)
    draft = copy.deepcopy(target)
    for parameter in draft.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return target, draft, [[5, 9, 2, 40], [7], [1, 2, 3, 4, 5, 6, 7]]


def plain_greedy(model, prompt, new_tokens):
    tokens = torch.tensor([prompt], device=DEVICE)
    for _ in range(new_tokens):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.parametrize("tree", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_a_tree_gives_the_output_of_plain_greedy_decoding(models, tree, by_definition):
    target, draft, prompts = models
    outputs, yields = generate(target, draft, prompts, tree, 24)
    assert outputs == [plain_greedy(target, prompt, 24) for prompt in prompts]
    assert 1.5 < yields.float().mean() < tree.layers + 0.9


# That dynamic tree has room for its whole pool, so the best path is always in it.
@pytest.mark.parametrize("tree", [STATIC, Tree(7, 2, 2)], ids=["static", "dynamic"])
def test_the_target_accepts_its_own_best_path(models, tree, by_definition):
    target, _, prompts = models
    _, yields = generate(target, target, prompts, tree, 24)
    assert (yields == tree.layers + 1).float().mean() > 0.95
