"""The backend's options and caches, and `moefuse.fuse`."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import fresh_cache
from torch.export import Dim

import moefuse
from moefuse.runtime.operator import ROUTED_MOE
from tests.spellings import batched
from tests.support import DEVICE, Experts, assert_close, tiny_model


def inputs(tokens=5, **sizes):
    layer = Experts.random(tokens, biases=True, **sizes)
    return (*layer.arguments, layer.down_bias)


def layer(x, ids, weights, gate_up, down, bias):
    return batched(x, ids, weights, gate_up, down, bias)


@pytest.mark.skipif(
    "moefuse" not in entry_points(group="torch_dynamo_backends").names,
    reason="moefuse is not installed",
)
def test_the_backend_needs_no_import(tmp_path):
    script = "import torch; torch.compile(abs, backend='moefuse'); import moefuse"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_caches_keep_backends_and_options_apart(launched):
    given = inputs()

    def kernels_under(backend, **options):
        torch.compiler.reset()
        launched.clear()
        assert_close(torch.compile(layer, backend=backend, options=options)(*given), layer(*given))
        return launched[-1:]

    counters.clear()
    with fresh_cache():
        for _ in range(2):
            assert kernels_under("inductor") == []
            assert kernels_under("moefuse") == ["moe_slot_down"]
            assert kernels_under("moefuse", schedule="thin") == ["moe_combine"]
    assert counters["inductor"]["fxgraph_cache_hit"] == 3


def test_a_cached_dynamic_graph_is_not_reused_for_other_experts(launched):
    for sizes in ({}, {"top_k": 3}, {"experts": 7}, {"width": 40}, {}):
        torch.compiler.reset()
        compiled = torch.compile(layer, backend="moefuse", dynamic=True)
        given = inputs(**sizes)
        assert_close(compiled(*given), layer(*given))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(*(given := inputs(11))), layer(*given))
    assert launched.layers == 6


@pytest.mark.parametrize("inside_options", [False, True])
def test_modes_options_and_the_user_s_pass_reach_inductor(inside_options, launched):
    seen, mode = [], "max-autotune-no-cudagraphs"

    def user_pass(graph):
        seen.append((config.max_autotune, config.epilogue_fusion))

    if inside_options:
        options = {"mode": mode, "epilogue_fusion": False, "joint_custom_pre_pass": user_pass}
        torch.compile(layer, backend="moefuse", options=options)(*inputs())
    else:
        with config.patch(joint_custom_pre_pass=user_pass):
            torch.compile(layer, backend="moefuse", mode=mode)(*inputs())
    assert seen == [(True, not inside_options)]
    assert launched.layers == 1


def test_other_products_still_compile_under_coordinate_descent():
    def products(a, b):
        return torch.bmm(a, b.mT) + a[0] @ b[:, 0].T

    a, b = torch.randn(2, 4, 1, 8, device=DEVICE)
    options = {"coordinate_descent_tuning": True}
    compiled = torch.compile(products, backend="moefuse", options=options)
    assert_close(compiled(a, b), products(a, b))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"finalise": "owned"}, "unknown option 'finalise': expected one of deterministic, sched"),
        ({"finalize": "atomic"}, "finalize must be one of owned, scatter, separate, got 'atomic'"),
        ({"finalize": "scatter"}, "at most 2 experts per token"),
        ({"mode": "quick"}, "quick"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(layer, backend="moefuse", options=options)(*inputs(top_k=3))


def targets(module):
    return [node.target for node in module.graph.nodes]


@pytest.mark.parametrize("source", ["program", "module", "module and inputs"])
def test_fuse_gives_a_runnable_copy_that_shares_weights(source, launched):
    block = tiny_model("qwen3_moe", layers=1).model.layers[0].mlp
    x, sizes = torch.randn(2, 5, 32, device=DEVICE), ({0: Dim.AUTO, 1: Dim.AUTO},)
    program = torch.export.export(block, (x,), dynamic_shapes=sizes)
    graph = program if source == "program" else program.module()
    before = targets(graph)
    module = moefuse.fuse(graph, (x,) if source == "module and inputs" else None)
    assert targets(graph) == before
    assert targets(module).count(ROUTED_MOE) == 1
    assert not any("sort" in str(target) or "grouped" in str(target) for target in targets(module))
    block.experts.down_proj.mul_(2)
    other = torch.randn(3, 4, 32, device=DEVICE)
    assert_close(module(other), block(other))
    assert launched.layers == 1

    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        runners = (block, module, torch.compile(module, backend="aot_eager"))
        other.requires_grad_()
        expected, *actual = (torch.autograd.grad(f(other).square().sum(), other) for f in runners)
    for (gradient,) in actual:
        assert_close(gradient, *expected)


def test_fuse_takes_a_dynamic_graph_from_dynamo(launched):
    block = tiny_model("mixtral", layers=1).model.layers[0].mlp
    compiled = torch.compile(block, backend=moefuse.fuse, dynamic=True)
    for stance, tokens in (("default", 5), ("fail_on_recompile", 9)):
        x = torch.randn(1, tokens, 32, device=DEVICE)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x), block(x))
    assert launched.layers == 2


def test_fuse_names_what_is_wrong_with_its_arguments():
    traced = torch.fx.symbolic_trace(torch.nn.ReLU())
    with pytest.raises(
        TypeError, match="graph must be a GraphModule or an ExportedProgram, got ReLU"
    ):
        moefuse.fuse(torch.nn.ReLU())
    with pytest.raises(ValueError, match="example_inputs must be given"):
        moefuse.fuse(traced)
    with pytest.raises(TypeError, match="example_inputs must be a tuple, got Tensor"):
        moefuse.fuse(traced, torch.ones(1))
    with pytest.raises(ValueError, match=r"must be one of deterministic, .* got 'fast'"):
        moefuse.fuse(traced, (torch.ones(1),), fast=True)


def test_fuse_as_a_backend_takes_a_view_of_any_size():
    compiled = torch.compile(lambda x: x.sin(), backend=moefuse.fuse, dynamic=True)
    for rows in (5, 6):
        x = torch.randn(rows, 8, device=DEVICE).chunk(2, -1)[0]
        assert_close(compiled(x), x.sin())


def test_the_cpp_wrapper_is_refused_by_name():
    with pytest.raises(ValueError, match="cpp_wrapper=True cannot go with moefuse"):
        moefuse.explain(torch.neg, torch.ones(1), options={"cpp_wrapper": True})
