"""The two launches that make rows of logits into distributions. Several tensors share each."""

from collections.abc import Callable, Sequence

from moefuse.codegen.cuda.cut import cut_kernel
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call, indent

Part = tuple[str, Callable[[str], str]]  # how many programs, and the body for a given one


def _in_turn(entry: Entry, parts: Sequence[Part], rows: Rows, warps: int, result: str) -> Kernel:
    (count, first), *others = parts
    if others:
        ((_, second),) = others
        bodies = indent(first("program")), indent(second(f"program - {count}"))
        body = f"program = tl.program_id(0)\nif program < {count}:\n{bodies[0]}\nelse:\n{bodies[1]}"
    else:
        body = first("tl.program_id(0)")
    grid, body = " + ".join(count for count, _ in parts), f"{rows.call.await_inputs}\n{body}"
    return rows.call.finish(entry, body, grid=grid, warps=warps, result=f"{rows.name}_{result}")


def survey_kernel(*tensors: Rows) -> Kernel:
    entry = Entry("logits_survey", "The maximum and the mass of each group of tokens.")
    tile = tensors[0].tile(sum(rows.expected for rows in tensors))

    def part(rows: Rows) -> Part:
        given = dict(rows=rows.record(entry), moments=rows.call.tensor(entry, rows.moments or ""))
        count = f"{rows.count(entry)} * {rows.tiles(tile)}"
        return count, lambda program: call("survey_groups", **given, program=program, tile=tile)

    return _in_turn(entry, [*map(part, tensors)], tensors[0], 4, "maxima")


def _settle_kernel(tensors: Sequence[Rows]) -> Kernel:
    entry = Entry("logits_settle", "The maximum, the mass and the last kept token of each row.")

    def part(rows: Rows) -> Part:
        limits = call(
            "Limits",
            floor=rows.call.tensor(entry, rows.floor or ""),
            top_k=rows.setting(entry, "top_k"),
            top_p=rows.setting(entry, "top_p"),
            exact_k=rows.distribution.exact_k,
            inclusive_p=rows.distribution.inclusive_p,
            min_tokens=rows.distribution.min_tokens,
        )
        given = dict(rows=rows.record(entry), limits=limits if rows.is_cut else None)
        return rows.count(entry), lambda row: call("settle_row", **given, row=row, lanes=rows.lanes)

    warps = 16 if any(rows.is_cut for rows in tensors) else tensors[0].warps
    return _in_turn(entry, [*map(part, tensors)], tensors[0], warps, "summaries")


def settle_kernels(*tensors: Rows) -> list[Kernel]:
    in_cuda = [rows for rows in tensors if rows.is_cut and rows.call.may_use_cuda]
    others = [rows for rows in tensors if rows not in in_cuda]
    return [
        *([cut_kernel(in_cuda)] if in_cuda else []),
        *([_settle_kernel(others)] if others else []),
    ]


def summary_kernels(*tensors: Rows) -> list[Kernel]:
    """Probabilities need none."""
    logits = [rows for rows in tensors if not rows.distribution.probabilities]
    return [survey_kernel(*logits), *settle_kernels(*logits)] if logits else []
