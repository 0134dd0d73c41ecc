"""A tensor of rows over the vocabulary, as entry kernels see it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from moefuse.codegen.decoding.call import StepCall
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call
from moefuse.ir.decoding.distribution import (
    Distribution,
    Given,
    group_count,
    group_size,
    setting_name,
)
from moefuse.ir.serial import dtype_name
from moefuse.ir.sizes import power_of_two

LEAST_TILE, MOST_TILE = 1024, 4096  # tokens for a program of four warps


@dataclass(frozen=True)
class Rows:
    """The step holds the buffers of `Distribution.buffers` for it."""

    call: StepCall
    name: str  # of an input, [requests, V] or [requests, rows, V]
    distribution: Distribution
    tensors: Mapping[str, str] = field(default_factory=dict)  # settings under other names
    floor: str | None = None  # fp32 [rows]: logits below it are cut, ahead of top-p
    moments: str | None = None  # fp32 [rows, groups], which the survey then writes
    crowding: int = 1  # about how many of its requests there are for each of the step's B

    @property
    def requests(self) -> str:
        """The name of that size."""
        return str(self.call.step.inputs[self.name].shape[0])

    @property
    def per_request(self) -> int:
        _, *inner, _ = self.call.step.inputs[self.name].shape
        return self.call.size[str(inner[0])] if inner else 1

    @property
    def size(self) -> int:
        return self.call.size["V"]

    @property
    def group(self) -> int:
        return group_size(self.size)

    @property
    def groups(self) -> int:
        return group_count(self.size)

    @property
    def lanes(self) -> int:
        """Enough for all the groups of a row."""
        return power_of_two(self.groups)

    @property
    def warps(self) -> int:
        """For a program that holds those."""
        return max(1, self.lanes // 256)

    @property
    def is_cut(self) -> bool:
        return self.distribution.is_cut or self.floor is not None

    @property
    def expected(self) -> int:
        """About how many rows a call has."""
        return self.call.batch * self.crowding * self.per_request

    def count(self, entry: Entry) -> str:
        """Of the rows: an expression for the kernel and for its grid."""
        return f"{self.call.number(entry, self.requests)} * {self.per_request}"

    def tile(self, rows: int) -> int:
        """The groups of a program: fewer while `rows` rows would leave processors idle."""
        share = power_of_two(math.ceil(rows * self.size / (4 * self.call.gpu.processors)))
        least = MOST_TILE if self.call.step.options.batch_invariant else LEAST_TILE
        tokens = min(max(share, least), MOST_TILE)
        return min(max(1, tokens // self.group), self.lanes)

    def tiles(self, tile: int) -> int:
        return math.ceil(self.groups / tile)

    def setting_name(self, setting: str) -> str:
        return self.tensors.get(setting, setting_name(self.name, setting))

    def setting(self, entry: Entry, setting: str) -> str | None:
        name, given = self.setting_name(setting), self.distribution.settings.get(setting)
        if given is Given.NUMBER:  # the interpreter would pass a float on as Python's
            dtype = "tl.int32" if setting == "top_k" else "tl.float32"
            return f"tl.full([], {self.call.number(entry, name)}, {dtype})"
        return self.call.tensor(entry, name) if given else None

    def record(self, entry: Entry) -> str:
        step, rounding = self.call, self.distribution.rounding
        buffers = ("maxima", "sums", "masses", "summaries")
        return call(
            "Logits",
            data=step.tensor(entry, self.name),
            request_stride=step.stride(entry, self.name, 0),
            row_stride=step.stride(entry, self.name, 1) if self.per_request > 1 else None,
            temperature=self.setting(entry, "temperature"),
            **{each: step.tensor(entry, f"{self.name}_{each}") for each in buffers},
            per_request=self.per_request,
            size=self.size,
            group=self.group,
            groups=self.groups,
            rounding=rounding and f"tl.{dtype_name(rounding)}",
            greedy=self.distribution.greedy,
            is_cut=self.is_cut,
            high_ids_first=self.distribution.high_ids_first,
        )
