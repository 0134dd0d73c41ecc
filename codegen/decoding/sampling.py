"""The kernels of sampling."""

from moefuse.codegen.decoding.call import StepCall, lower
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.decoding.summaries import summary_kernels
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call
from moefuse.ir.decoding.draw import Draw
from moefuse.ir.decoding.sampling import Sampling


def lottery(entry: Entry, step: StepCall, draw: Draw | None, weights: str, noise: str) -> str:
    random = noise if draw is Draw.NOISE else "draws"
    return call(
        "Lottery",
        weights=draw and step.tensor(entry, weights),
        draws=step.tensor(entry, "draws"),
        noise=step.tensor(entry, noise),
        stride=draw and step.stride(entry, random, 0),
    )


@lower.register
def _(sampling: Sampling, step: StepCall) -> list[Kernel]:
    rows = Rows(step, sampling.distribution.holds, sampling.distribution)
    tile, kernels = rows.tile(rows.expected), summary_kernels(rows)

    def add(entry: Entry, body: str, result: str, **given: object) -> None:
        text = f"{step.await_inputs}\n{call(body, rows=rows.record(entry), **given)}"
        programs, warps = (rows.tiles(tile), 4) if "tile" in given else (1, rows.warps)
        grid = f"tokens * {programs}"
        kernels.append(step.finish(entry, text, grid=grid, warps=warps, result=result))

    def drawn(entry: Entry) -> str:
        weights = "weights" if sampling.weighs else f"{rows.name}_masses"
        return lottery(entry, step, sampling.draw, weights, "noise")

    if sampling.filtered_dtype or sampling.probability_dtype:
        entry = Entry("sample_rows", "Each row's kept logits, or its probabilities.")
        written = {name: step.tensor(entry, name) for name in ("filtered", "probabilities")}
        add(entry, "write_rows", next(filter(None, written.values())), **written, tile=tile)
    if sampling.id_dtype and sampling.weighs:
        entry = Entry("sample_weigh", "Each group's chance in the draw.")
        add(entry, "weigh_rows", "weights", lottery=drawn(entry), tile=tile)
    if sampling.id_dtype:
        entry = Entry("sample_pick", "One token for each row.")
        ids = step.tensor(entry, "ids")
        add(entry, "pick_token", "ids", lottery=drawn(entry), ids=ids, lanes=rows.lanes)
    return kernels
