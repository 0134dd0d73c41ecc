"""Prepare and compile a tiny block of each MoE family of transformers, and check it against eager.

python -m benchmarks.families --jobs 16        # all of them, and rewrite docs/models.md
python -m benchmarks.families mixtral gpt_oss  # print these rows only
"""

import argparse
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

import transformers

import moefuse
from moefuse.runtime.loader import LoadedKernel
from tests.families import build, families, hidden_states, without_inductor
from tests.support import DEVICE, error

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
# What a block is, where moefuse sees nothing like a layer of experts and so gives no reason.
OTHER_STRUCTURES = {
    "doge": "each expert is one row of two embedding tables, so there is no expert GEMM",
    "vitpose_backbone": "each expert is a single Linear, which the caller chooses for each image",
}
HEADER = [
    "Family",
    "Experts",
    "Router",
    "Shared expert",
    "Needs `prepare`",
    "fp32",
    "bf16",
    "Notes",
]
INTRODUCTION = """\
# Models

Of the {total} MoE families in transformers {version}, {fused} have their experts fused. Of those,
{routers} have their router fused too, and {shared} their shared expert. {verdict}

`python -m benchmarks.families` wrote this page, {where}.
It builds a tiny block of each family with random weights, prepares and compiles it, and checks that
the generated kernels ran. It finds the families in the installed package.

- **Experts**, **Router**, **Shared expert**: whether that part is fused in a compiled graph. A dash
  means that the block has none, though its decoder layer may.
- **Needs `prepare`**: `torch.compile(backend="moefuse")` alone does not fuse the experts of a model
  that was loaded with the defaults.
- **fp32**, **bf16**: the relative norm of the difference from eager. The bounds are {bounds}.

"""


@dataclass
class Row:
    family: str
    experts: bool = False
    router: bool = False
    shared: bool | None = None  # None if the block has no shared expert
    needs_prepare: bool = False
    errors: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __str__(self):
        marks = {True: "yes", False: "no", None: "-"}
        parts = [self.experts, self.router, self.shared]
        errors = [f"{value:.0e}" for value in self.errors] + ["-"] * len(BOUNDS)
        reasons = dict.fromkeys(
            re.sub(r" \(\S+:\d+\)", "", note) for note in self.notes
        )  # no paths
        notes = [*(f"**failed**: {each}" for each in self.failures), *reasons]
        return table_row(
            [
                self.family,
                *(marks[part] for part in parts),
                marks[self.needs_prepare if self.experts else None],
                *errors[: len(BOUNDS)],
                "; ".join(notes),
            ]
        )


def table_row(cells):
    return "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in cells) + " |"


def steady_tokens(block, x, *others):
    """Redraw the tokens that lie near a routing tie, which bf16 would break by chance."""

    def run(tokens):
        return hidden_states(block(tokens, *others)).reshape(*tokens.shape[:2], -1)

    for _ in range(50):
        middle, unsteady = run(x), torch.zeros_like(x[..., 0], dtype=torch.bool)
        for _ in range(8):
            step = 0.03 * torch.randn_like(x)
            bend = run(x + step) + run(x - step) - 2 * middle  # small unless an expert changes
            unsteady |= bend.norm(dim=-1) > 0.03 * middle.norm(dim=-1)
        if not unsteady.any():
            break
        x = torch.where(unsteady[..., None], torch.randn_like(x), x)
    return x


def describe(row):
    block, inputs = build(row.family, torch.bfloat16)
    if any("shared" in name for name, _ in block.named_parameters()):
        row.shared = False
    row.needs_prepare = not moefuse.explain(block, *inputs).fused
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        moefuse.prepare(block)
    report = moefuse.explain(block, *inputs)
    row.experts = bool(report.fused) and not report.skipped
    row.notes += [str(each.message) for each in caught if each.category is UserWarning]
    row.notes += [finding.reason for finding in report.skipped]
    if row.experts:
        row.router = all(finding.router for finding in report.fused)
        if any(plan.spec.shared for plan in report.plans):
            row.shared = True
        row.notes += [note for finding in report.fused for note in finding.notes]
        for part, fused in (("router", row.router), ("shared expert", row.shared)):
            if fused is False and not any(part in note for note in row.notes):
                row.notes.append(f"the {part} has no form that moefuse recognises")
    elif not row.notes:
        row.notes.append(OTHER_STRUCTURES.get(row.family, "no expert GEMMs were found"))


def compare(row, compiler):
    source, inputs = build(row.family, implementation="eager")
    x, others = steady_tokens(source, *inputs), inputs[1:]
    for dtype, bound in BOUNDS.items():
        torch.compiler.reset()
        source, _ = build(row.family, dtype, implementation="eager")
        expected = hidden_states(source(x.to(dtype), *others))
        compiled = compiler(moefuse.prepare(build(row.family, dtype)[0]))
        launch = LoadedKernel.launch
        with mock.patch.object(LoadedKernel, "launch", autospec=True, side_effect=launch) as spy:
            out = hidden_states(compiled(x.to(dtype), *others))
        row.errors.append(error(out, expected))
        if out.dtype != expected.dtype or not row.errors[-1] < bound:
            row.failures.append(f"the result in {dtype} differs from eager's")
        if row.experts and not any(c.args[0].name.endswith("_down") for c in spy.call_args_list):
            row.failures.append(f"the generated kernels did not run in {dtype}")


@torch.no_grad()
def check(family, inductor):
    torch.manual_seed(0)
    torch.compiler.reset()
    warnings.simplefilter("ignore")
    row = Row(family)
    try:
        describe(row)
        compare(row, partial(torch.compile, backend="moefuse") if inductor else without_inductor)
    except Exception as failure:
        traceback.print_exc()
        row.failures.append(f"{type(failure).__name__}: {str(failure)[:200]}")
    return row


def page(rows, inductor):
    failed = [row.family for row in rows if row.failures]
    runner = torch.cuda.get_device_name() if DEVICE == "cuda" else "Triton's interpreter"
    introduction = INTRODUCTION.format(
        total=len(rows),
        version=transformers.__version__,
        fused=sum(row.experts for row in rows),
        routers=sum(row.router for row in rows),
        shared=sum(bool(row.shared) for row in rows),
        verdict=f"These failed: {', '.join(failed)}." if failed else "All match eager.",
        where=f"on {runner}, {'with' if inductor else 'without'} Inductor",
        bounds=" and ".join(f"{bound:.0e}" for bound in BOUNDS.values()),
    )
    lines = [table_row(HEADER), "|" + "---|" * len(HEADER), *map(str, rows)]
    return introduction + "\n".join(lines) + "\n"


def checked_rows(names, jobs, inductor):
    work = partial(check, inductor=inductor)
    if jobs == 1:
        yield from map(work, names)
        return
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(work, names)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--output", type=Path, help="default: docs/models.md, if all are run")
    parser.add_argument(
        "--inductor",
        action=argparse.BooleanOptionalAction,
        default=DEVICE == "cuda",
        help="use the real backend, and not moefuse.fuse alone; default: on a GPU",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(families()):
        parser.error(f"unknown family {min(unknown)!r}: expected one of {', '.join(families())}")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {arguments.jobs}")
    rows = []
    for row in checked_rows(arguments.families or families(), arguments.jobs, arguments.inductor):
        print(row, flush=True)
        rows.append(row)
    if output := arguments.output or (None if arguments.families else PAGE):
        output.write_text(page(rows, arguments.inductor), encoding="utf-8")
    failed = sum(bool(row.failures) for row in rows)
    print(f"{sum(row.experts for row in rows)} of {len(rows)} fused, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
