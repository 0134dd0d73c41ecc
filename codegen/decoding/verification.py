"""The kernels that verify chains of drafts."""

from moefuse.codegen.decoding.call import StepCall, lower
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.decoding.sampling import lottery
from moefuse.codegen.decoding.summaries import summary_kernels
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call
from moefuse.ir.decoding.verification import LEAST_SHARE, Verification
from moefuse.ir.sizes import power_of_two

RESULTS = ("verdicts", "accepted", "best", "next_token", "output_token_ids", "output_lens")


def _chains(entry: Entry, spec: Verification, step: StepCall, tensors: list[Rows]) -> str:
    def stride(name: str) -> str | None:
        return "1" if spec.packed else step.stride(entry, name, 0) if name in spec.inputs else None

    drafts = spec.packed or step.size["N"]
    return call(
        "Chains",
        target=tensors[0].record(entry),
        draft=tensors[1].record(entry) if spec.draft else None,
        ids=step.tensor(entry, "draft_token_ids"),
        ids_stride=stride("draft_token_ids"),
        uniform=step.tensor(entry, "uniform_rand"),
        uniform_stride=stride("uniform_rand"),
        counts=step.tensor(entry, "num_draft_tokens"),
        ends=step.tensor(entry, "cu_num_draft_tokens"),
        total=step.number(entry, "T") if spec.packed else None,
        bonus=step.tensor(entry, "bonus_token_ids"),
        drafts=drafts,
        lanes=power_of_two(drafts + 1),
        has_draft=spec.draft is not None,
        inclusive=spec.inclusive,
        doubts_draft=spec.doubts_draft,
        least_share=LEAST_SHARE,
    )


@lower.register
def _(spec: Verification, step: StepCall) -> list[Kernel]:
    tensors = [Rows(step, name, rows) for name, rows in spec.distributions.items()]
    target, kernels = tensors[0], summary_kernels(*tensors)

    def common(entry: Entry) -> dict[str, str]:
        drawn = lottery(entry, step, spec.draw, "weights", spec.noise_name)
        return dict(chains=_chains(entry, spec, step, tensors), lottery=drawn)

    if spec.draw:
        entry = Entry("verify_weigh", "Each group's chance to hold the token after the drafts.")
        tile = target.tile(step.batch)
        body = f"{step.await_inputs}\n{call('weigh_residuals', **common(entry), tile=tile)}"
        grid = f"tokens * {target.tiles(tile)}"
        kernels.append(step.finish(entry, body, grid=grid, warps=4, result="weights"))

    entry, stops = Entry("verify_conclude", "What each request emits."), step.size.get("S", 0)
    body = call(
        "conclude",
        **common(entry),
        results=call("Verdicts", **{name: step.tensor(entry, name) for name in RESULTS}),
        stops=call(
            "StopTokens",
            ids=step.tensor(entry, "stop_token_ids") if stops else None,
            count=stops,
            lanes=power_of_two(max(1, stops)),
        ),
        lanes=target.lanes,
        dependent_launch=step.gpu.has_dependent_launch,
    )
    warps = target.warps if spec.draw else 1
    return [*kernels, step.finish(entry, body, grid="tokens", warps=warps, result=spec.outputs[0])]
