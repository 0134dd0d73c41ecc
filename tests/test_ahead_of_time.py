"""Compile for GPUs that are not here. This finds what the interpreter accepts and they do not."""

import dataclasses
import json

import pytest
import torch

import moefuse
from moefuse.codegen.assembler import assemble
from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.formula import OPERATORS, PREDICATES, Formula, Step
from moefuse.ir.options import Options
from moefuse.ir.spec import Pairing
from moefuse.passes.planner import make_plan
from moefuse.runtime import hopper
from moefuse.runtime.executor import choose_kernels
from moefuse.runtime.operands import allowed_dtypes, layouts_of
from moefuse.runtime.routing import router_kernels, router_tactic
from tests import test_shared
from tests.routers import ROUTERS, routed, router_inputs
from tests.support import spec_of


def formula_with_every_operator():
    steps = [Step("v0", "lt", ("gate", "scalar0")), Step("v1", "add", ("gate", "up"))]
    value = "v1"
    for name in OPERATORS:
        binary = name in ("add", "sub", "mul", "div", "pow", "minimum", "maximum", *PREDICATES)
        operands = {
            "where": ("v0", value, 1.0),
            "not": ("v0",),
            "and": ("v0", "v0"),
            "or": ("v0", "v0"),
        }
        steps.append(Step(f"v{len(steps)}", name, operands.get(name, (value, 2.5)[: 1 + binary])))
        if name in PREDICATES:
            steps.append(Step(f"v{len(steps)}", "where", (steps[-1].name, value, "up")))
        value = steps[-1].name
    return Formula(tuple(steps), value, scalars=1)


def variant(spec, **changes):
    return dataclasses.replace(spec, **changes)


BIASES = ("up_bias", "down_bias")
RANKED = (Branch(Adapted.GATE, 16, None, True), Branch(Adapted.UP, 8), Branch(Adapted.DOWN, 24))
POOLED = dict(branches=RANKED, adapters=4)
EVERY_OPERATOR = formula_with_every_operator()
# name: (spec, whether the weights are transposed, options, token counts)
LAYERS = {
    "qwen3": (spec_of(2048, 768, 128, 8), False, {}, [1, 64, 300, 4096]),
    "gpt-oss": (
        variant(spec_of(2880, 2880, 32, 4), pairing=Pairing.INTERLEAVED, biases=BIASES),
        True,
        {},
        [1, 64, 4096],
    ),
    "float32": (spec_of(1024, 512, 32, 8, torch.float32), False, {}, [1, 16, 4096]),
    "odd": (
        variant(spec_of(1025, 511, 5, 2, torch.float16), pairing=Pairing.SEPARATE),
        False,
        {"finalize": "scatter"},
        [4, 4096],
    ),
    "qwen3-lora": (variant(spec_of(2048, 768, 128, 8), **POOLED), False, {}, [1, 4096]),
    "formula": (variant(spec_of(64, 64, 4, 2), activation=EVERY_OPERATOR), False, {}, [1, 40]),
}


def meta_layouts(shapes, dtype):
    return layouts_of(
        {name: torch.empty(s, dtype=dtype, device="meta") for name, s in shapes.items()}
    )


def layouts_for(spec, transposed):
    tensors = {
        name: torch.empty(shape, dtype=allowed_dtypes(spec, name)[0], device="meta")
        for name, shape in spec.operand_shapes(1).items()
    }
    turned = [name for name in tensors if name.endswith("_b")] + ["up", "down"] * transposed
    tensors |= {name: tensors[name].mT.contiguous().mT for name in turned}
    return layouts_of(tensors)


@pytest.mark.parametrize(
    "arch, target", [("sm_80", None), ("sm_90", None), ("sm_90", "triton"), ("sm_120", None)]
)
def test_default_tactics_compile_and_fit(arch, target, tmp_path):
    gpu, paths = REFERENCE_DEVICES[arch], []
    for name, (spec, transposed, options, sizes) in LAYERS.items():
        if target and not hopper.suits_layer(spec, gpu):
            continue  # it is in Triton by default
        plan = make_plan(spec, gpu, Options(**options, target=target))
        for tokens in sizes:
            (folder := tmp_path / f"{name}_{tokens}").mkdir()
            for kernel in choose_kernels(plan, layouts_for(spec, transposed), gpu, tokens):
                paths.append(folder / kernel.file_name)
                paths[-1].write_text(kernel.source)
    assemble(paths, gpu.arch)
    for path in paths:
        used = json.loads(path.with_suffix(".json").read_text())
        assert used["shared_bytes"] <= gpu.shared_bytes, path
        if path.parent.name.startswith(("qwen3", "gpt-oss")):
            assert used["stack_bytes"] <= 16, path


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_routers_and_shared_experts_compile_and_fit(arch, tmp_path):
    gpu, kernels = REFERENCE_DEVICES[arch], set()
    for name in (
        "groups by three best",
        "two-norm and a scale for each expert",
        "two rounds",
        "masked",
    ):
        given = [each.to("meta") for each in router_inputs(5, 160, torch.bfloat16, 5120)]
        router = moefuse.explain(routed(ROUTERS[name]), *given).fused[0].router
        layouts = meta_layouts(router.operand_shapes(1), torch.bfloat16)
        for tokens in (1, 64, 512, 4096) if name == "masked" else (1,):
            kernels |= {
                *router_kernels(router, layouts, router_tactic(router, layouts, gpu, tokens))
            }
    given = test_shared.tensors(1, torch.bfloat16, hidden=512, width=1024)
    given = {name: tensor.to("meta") for name, tensor in given.items()}
    spec = moefuse.explain(test_shared.layer(test_shared.gated), given).fused[0].plan.spec
    spec = variant(spec, width=256)
    for sharing, tokens in [("fold", 1), ("fold", 16), ("fold", 4096), ("overlap", 1)]:
        plan = make_plan(spec, gpu, Options(sharing=sharing))
        kernels |= {*choose_kernels(plan, layouts_for(spec, False), gpu, tokens)}
    paths = [tmp_path / str(index) / each.file_name for index, each in enumerate(kernels)]
    for path, kernel in zip(paths, kernels, strict=True):
        path.parent.mkdir()
        path.write_text(kernel.source)
    assemble(paths, gpu.arch)
    for path in paths:
        used = json.loads(path.with_suffix(".json").read_text())
        assert used["shared_bytes"] <= gpu.shared_bytes, path
        assert used["stack_bytes"] <= 16, path


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_sampling_and_verification_compile_and_fit(arch, tmp_path):
    def decode(target, draft, ids):
        first = moefuse.ops.filter_logits(target[:, 0], temperature=0.7, top_k=50, top_p=0.9)
        given = dict(draft_token_ids=ids, target_logits=target, draft_logits=draft)
        return moefuse.ops.sample(first), moefuse.ops.rejection_sample_logits(**given)

    logits = torch.empty(2, 9, 151_936, dtype=torch.bfloat16, device="meta")
    given = logits[:, :5], logits[:, 5:], torch.empty(2, 4, dtype=torch.int64, device="meta")
    moefuse.dump(decode, given, tmp_path, options={"arch": arch})
    reports = {path.stem: path.with_suffix(".json") for path in tmp_path.rglob("*.ptx")}
    assert len(reports) == 7
    for path in reports.values():
        used = json.loads(path.read_text())
        assert used["shared_bytes"] <= REFERENCE_DEVICES[arch].shared_bytes, path
        assert used["stack_bytes"] == 0, path
