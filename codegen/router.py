"""The kernels of a router: its projection, then its lifted steps."""

import math
from collections.abc import Mapping

import torch

from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import EXAMPLE_TOKENS, Entry
from moefuse.codegen.printer import EXACT_TEMPLATES, call, print_step, quoted
from moefuse.ir.formula import Step
from moefuse.ir.layout import Layouts
from moefuse.ir.router import ROW_OPERATORS, Router
from moefuse.ir.tactic import RouterTactic

Names = Mapping[str, str]


def generate_router(
    router: Router, layouts: Layouts, tactic: RouterTactic, names: Names | None = None
) -> list[Kernel]:
    """`names` says what the call names the router's tensors, where it is not the router's own."""
    projection = [_logits(router, layouts, tactic, names or {})] if router.experts else []
    return [*projection, _route(router, layouts, tactic, names or {})]


def _examples(
    router: Router, layouts: Layouts, tactic: RouterTactic, names: Names
) -> dict[str, str]:
    examples = {
        name: f"torch.rand{shape}.to({layouts[name].dtype})"
        for name, shape in router.operand_shapes(EXAMPLE_TOKENS).items()
    }
    for index, (shape, dtype) in enumerate(router.output_shapes(EXAMPLE_TOKENS)):
        examples[f"output{index}"] = f"torch.zeros({shape}, dtype={dtype})"
    if router.experts:
        weight, shape = layouts["weight"], (router.experts, router.hidden)
        examples["weight"] = f"random_tensor({shape}, {weight.strides}, {weight.dtype})"
        examples["logits"] = f"torch.randn({tactic.splits}, tokens, {router.experts})"
    return {names.get(name, name): example for name, example in examples.items()}


def _logits(router: Router, layouts: Layouts, tactic: RouterTactic, names: Names) -> Kernel:
    entry, tile = Entry("moe_logits", "The router's projection."), tactic.logits
    shape = call(
        "LogitsShape",
        hidden=router.hidden,
        experts=router.experts,
        strides=layouts["weight"].strides,
        rows=tactic.rows,
        columns=tile.columns,
        depth=tile.depth,
        splits=tactic.splits,
        precision=quoted("tf32" if tactic.tf32 else "ieee"),
    )
    operands = {
        name: entry.pointer(names.get(name, name), layouts[name].dtype, layouts[name].aligned)
        for name in ("x", "weight")
    }
    body = call(
        "project_logits",
        **operands,
        logits=entry.pointer("logits", torch.float32),
        tokens=entry.integer("tokens", "tokens"),
        shape=shape,
        dependent_launch=tactic.dependent_launch,
    )
    per_row_block = math.ceil(router.experts / tile.columns) * tactic.splits
    return entry.finish(
        body,
        grid=f"((tokens - 1) // {tactic.rows} + 1) * {per_row_block}",
        warps=tile.warps,
        stages=tile.stages,
        dependent_launch=tactic.dependent_launch,
        examples=_examples(router, layouts, tactic, names),
        result="logits",
    )


def _print_step(step: Step, router: Router, shape: str) -> str:
    if step.operator not in ROW_OPERATORS:
        return print_step(step, shape, EXACT_TEMPLATES)
    widths = [router.widths[each] if isinstance(each, str) else 1 for each in step.operands]
    sizes = [*widths[: 2 if step.operator in ("put", "join") else 1], *step.sizes]
    arguments = ", ".join(["{}"] * len(widths) + list(map(str, sizes)))
    return print_step(step, shape, {step.operator: f"row_{step.operator}({arguments})"})


def _route(router: Router, layouts: Layouts, tactic: RouterTactic, names: Names) -> Kernel:
    entry = Entry("moe_route", "The router's scoring and selection, lifted from the graph.")
    tokens, block = entry.integer("tokens", "tokens"), tactic.tokens
    lines = [
        f"token = tl.program_id(0).to(tl.int64) * {block} + tl.arange(0, {block})[:, None]",
        f"await_inputs({tactic.dependent_launch}, eager=True)",
    ]
    if router.experts:
        logits = entry.pointer("logits", torch.float32)
        sizes = f"{router.experts}, {tactic.splits}"
        lines.append(f"logits = load_logits({logits}, token, {tokens}, {sizes})")
    for index, each in enumerate(router.inputs):
        name = f"input{index}"
        data = entry.pointer(names.get(name, name), layouts[name].dtype)
        sizes = f"{each.width}, {each.width * each.per_token}"
        lines.append(f"{name} = load_row({data}, token, token < {tokens}, {sizes})")
    lines += [_print_step(step, router, "token.shape") for step in router.steps]
    for index, output in enumerate(router.outputs):
        name, width = f"output{index}", router.widths[output.value]
        data = entry.pointer(names.get(name, name), output.dtype)
        lines.append(f"store_row({data}, token, token < {tokens}, {output.value}, {width})")
    return entry.finish(
        "\n".join(lines),
        grid=f"(tokens - 1) // {block} + 1",
        warps=tactic.warps,
        dependent_launch=tactic.dependent_launch,
        examples=_examples(router, layouts, tactic, names),
        result=data,
    )
