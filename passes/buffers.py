"""The buffers that each schedule needs, packed into one workspace by live range."""

from dataclasses import replace

import sympy
import torch

from moefuse.ir.codes import Code
from moefuse.ir.formats import blocks_in
from moefuse.ir.plan import Buffer, Stage
from moefuse.ir.sizes import T
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule, Sharing
from moefuse.ir.tactic import MAX_SPLITS, MIN_TILE_ROWS, SLOT_COLUMNS, SORT_PROGRAMS, sort_bins
from moefuse.ir.wiring import Wiring

BUFFER_ALIGNMENT = 512  # that of torch's CUDA allocator


def required_buffers(
    spec: MoeSpec, arch: int, schedule: Schedule, finalize: Finalize, sharing: Sharing | None = None
) -> list[Buffer]:
    def buffer(
        name: str, dtype: torch.dtype, shape: list[sympy.Expr], born: Stage, last_read: Stage
    ) -> Buffer:
        return Buffer(name, dtype, tuple(map(sympy.S, shape)), born, last_read)

    slots, index = T * spec.top_k, torch.int32
    buffers = [buffer("mid", spec.dtype, [slots, spec.width], Stage.UP, Stage.DOWN)]
    if spec.shared:
        # On a side stream they may be in use at any time before the last kernel.
        aside = sharing is Sharing.OVERLAP
        life = (Stage.COUNT, Stage.FINISH) if aside else (Stage.UP, Stage.DOWN)
        buffers.append(buffer("shared_mid", spec.dtype, [T, spec.shared.width], *life))
        if aside or schedule is not Schedule.SLOT:
            life = (Stage.COUNT if aside else Stage.DOWN, Stage.FINISH)
            buffers.append(buffer("shared_parts", spec.dtype, [T, spec.out_features], *life))
    buffers += _lora_buffers(spec, schedule) + _input_buffers(spec, arch, schedule)
    if schedule is Schedule.SLOT:
        return buffers

    scatters = finalize is Finalize.SCATTER
    by_expert = spec.down_format and spec.down_format.inputs_differ_by_expert
    reads_order = scatters or spec.lora_lanes(down=True) or by_expert
    tiles = sympy.floor(slots / MIN_TILE_ROWS) + spec.experts
    buffers += [
        buffer("counts", index, [SORT_PROGRAMS, sort_bins(spec.experts)], Stage.COUNT, Stage.SORT),
        buffer("order", index, [slots], Stage.SORT, Stage.DOWN if reads_order else Stage.UP),
        buffer("tiles", index, [1 + tiles, 4], Stage.SORT, Stage.DOWN),
    ]
    if not scatters:
        buffers += [
            buffer("down_tiles", index, [1 + tiles, 4], Stage.SORT, Stage.DOWN),
            buffer("places", index, [slots], Stage.SORT, Stage.FINISH),
            buffer("parts", spec.dtype, [slots, spec.out_features], Stage.DOWN, Stage.FINISH),
        ]
    elif not spec.is_plain_fp32_sum:
        # It is zeroed ahead of the first kernel, so that the launches form one chain.
        shape = [T, spec.out_features]
        buffers.append(buffer("sums", torch.float32, shape, Stage.COUNT, Stage.FINISH))
    return buffers


def _input_buffers(spec: MoeSpec, arch: int, schedule: Schedule) -> list[Buffer]:
    """What quantised weights multiply: codes with their scales, or else the numbers they mean.

    The up projection's have a row for each token, or for each slot where experts differ. The down
    projection's have the rows of `mid`.
    """
    listed: list[tuple[str, torch.dtype, sympy.Expr, int, Stage, Stage]] = []
    for stage, born in ((Stage.UP, Stage.COUNT), (Stage.DOWN, Stage.UP)):
        format, depth = spec.format_of(stage), spec.stack_size(stage)[1]
        if not (format and format.changes_inputs):
            continue
        by_slot = stage is Stage.DOWN or format.inputs_differ_by_expert
        rows, life = T * (spec.top_k if by_slot else 1), (born, stage)
        are_given = stage is Stage.UP and spec.x_is_rounded
        as_codes = schedule is not Schedule.SLOT and format.multiplies_codes(arch)
        if as_codes and format.rounding:
            code, blocks = format.code, blocks_in(depth, format.rounding.block)
            dtype = Code.FP8.dtype if code is Code.FP4 else torch.float32
            listed.append((f"{stage}_row_scales", dtype, rows, blocks, *life))
            if not are_given:
                listed.append((f"{stage}_codes", code.dtype, rows, depth // code.per_byte, *life))
        if not as_codes or (are_given and spec.lora_lanes(down=False)):
            listed.append((f"{stage}_values", spec.dtype, rows, depth, *life))
    return [
        Buffer(name, dtype, (rows, sympy.S(columns)), born, last_read)
        for name, dtype, rows, columns, born, last_read in listed
    ]


def _lora_buffers(spec: MoeSpec, schedule: Schedule) -> list[Buffer]:
    """Those with no columns are left out."""
    up, down = spec.lora_lanes(down=False), spec.lora_lanes(down=True)
    if schedule is Schedule.SLOT:
        parts, products = -(-spec.width // SLOT_COLUMNS), spec.pairing.projections * spec.width
        listed = [
            ("products", torch.float32, products, Stage.UP, Stage.UP),
            ("up_shrunk", torch.float32, up, Stage.UP, Stage.UP),
            ("down_shrunk", torch.float32, parts * down, Stage.UP, Stage.DOWN),
        ]
    else:
        listed = [
            ("row_adapters", torch.int32, 1, Stage.UP, Stage.DOWN),
            ("up_shrunk", spec.dtype, up, Stage.UP, Stage.UP),
            ("down_shrunk", spec.dtype, down, Stage.DOWN, Stage.DOWN),
        ]
    return [
        Buffer(name, dtype, (T * spec.top_k, sympy.S(columns)), born, last_read)
        for name, dtype, columns, born, last_read in listed
        if columns and spec.branches
    ]


def router_buffers(wiring: Wiring, schedule: Schedule) -> list[Buffer]:
    """Its partial logits, and those of its outputs that only the layer reads."""
    buffers = [
        Buffer(name, dtype, tuple(map(sympy.S, shape)), Stage.COUNT, Stage.FINISH)
        for name, (shape, dtype) in wiring.outputs(T).items()
        if name not in wiring.result_names
    ]
    if experts := wiring.router.experts:
        sizes = tuple(map(sympy.S, (MAX_SPLITS, T, experts)))
        # The stages of the slot schedule may overlap within one kernel.
        last_read = Stage.FINISH if schedule is Schedule.SLOT else Stage.COUNT
        buffers.append(Buffer("logits", torch.float32, sizes, Stage.COUNT, last_read))
    return buffers


def pack(buffers: list[Buffer]) -> tuple[tuple[Buffer, ...], sympy.Expr]:
    """Give each buffer an offset, valid at every token count, and find the total size.

    Buffers that are never live together share a lane, as long as the largest of them. Those that
    grow fastest choose first, so that large buffers pair up where they can.
    """
    lanes: list[list[Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size.subs(T, 2**20)):
        for lane in lanes:
            if not any(buffer.live_stages & other.live_stages for other in lane):
                lane.append(buffer)
                break
        else:
            lanes.append([buffer])

    placed: list[Buffer] = []
    end = sympy.S.Zero
    for lane in lanes:
        placed += [replace(buffer, offset=end) for buffer in lane]
        longest = sympy.Max(*(buffer.size for buffer in lane))
        end += BUFFER_ALIGNMENT * sympy.ceiling(longest / BUFFER_ALIGNMENT)
    return tuple(placed), end
