"""The operands of a step, in the shapes that it takes and with the meaning that the source gave."""

import math
from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.decoding.distribution import Given, setting_name
from moefuse.ir.decoding.draw import Draw
from moefuse.ir.decoding.step import FLOATS, INTEGERS
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.builder import Builder, aten
from moefuse.passes.decoding.acceptance import Lookup, Test
from moefuse.passes.decoding.bounds import is_exponential, is_uniform
from moefuse.passes.decoding.distributions import Rows, Setting
from moefuse.passes.decoding.draws import Drawing
from moefuse.passes.decoding.idioms import dtype_of
from moefuse.passes.nodes import count, is_tensor, shape_of, value_of
from moefuse.torch_internals import keeps_eager_randomness


def draw_of(drawing: Drawing | None) -> Draw | None:
    """`multinomial` divides by exponential noise itself, so that gives eager's own tokens."""
    if drawing is None:
        return None
    return Draw.NOISE if drawing.noise or keeps_eager_randomness() else Draw.UNIFORM


class Operands(Builder):
    """`given` collects the tensors and the numbers, by name."""

    def __init__(self, anchor: Node) -> None:
        super().__init__(anchor)
        self.given: dict[str, Any] = {}
        self.device = value_of(anchor).device

    def size(self, node: Node, dim: int) -> int | Node:
        size = shape_of(node)[dim]
        return int(size) if size.is_number else self.call(aten.sym_size.int, node, dim)

    def shaped(self, node: Node, *inner: int) -> Node:
        """As [batch, *inner]."""
        is_so = len(shape := shape_of(node)) == len(inner) + 1 and shape[1:] == inner
        return node if is_so else self.call(aten.reshape.default, node, [-1, *inner])

    def add_rows(self, name: str, rows: Rows, tensor: Node) -> None:
        self.given[name] = tensor
        for key, way in rows.distribution.settings.items():
            setting = rows.settings[key]
            if way is Given.TENSOR:
                setting = self._for_each(setting, tensor, INTEGERS if key == "top_k" else FLOATS)
            self.given[setting_name(name, key)] = setting

    def _for_each(self, setting: Setting, rows: Node, dtypes: tuple[torch.dtype, ...]) -> Node:
        assert isinstance(setting, Node)
        size = count(shape_of(setting)) if is_tensor(setting) else None
        is_ready = dtype_of(setting) in dtypes and value_of(setting).device == self.device
        if is_ready and size == shape_of(rows)[0]:
            return self.shaped(setting)
        # Python floats arrive as 0-d CPU tensors. A product moves those with no copy to wait for.
        where = {
            "dtype": torch.int64 if dtypes is INTEGERS else torch.float32,
            "device": self.device,
        }
        ones = self.call(aten.full.default, [self.size(rows, 0)], 1, **where)
        if size is not None and shape_of(setting):
            setting = self.shaped(setting, 1)
            ones = self.call(aten.reshape.default, ones, [self.size(setting, 0), -1])
        return self.shaped(self.call(aten.mul.Tensor, ones, setting))

    def _replaced(self, node: Node, where: Node, number: float) -> Node:
        fill = self.call(aten.full.default, [], number, dtype=dtype_of(node), device=self.device)
        return self.call(aten.where.self, where, fill, node)

    def add_draw(self, drawing: Drawing, rows: Node, vocabulary: int) -> None:
        if noise := drawing.noise:
            if not is_exponential(noise):  # a negative quotient never wins against a positive one
                noise = self._replaced(noise, self.call(aten.lt.Scalar, noise, 0), math.inf)
            noise = noise if dtype_of(noise) in COMPUTE_DTYPES else self.cast(noise, torch.float32)
            self.given["noise"] = self.shaped(noise, vocabulary)
        elif draw_of(drawing) is Draw.NOISE:
            where = {"dtype": dtype_of(drawing.weights), "device": self.device}
            room = self.call(aten.empty.memory_format, [self.size(rows, 0), vocabulary], **where)
            self.given["noise"] = self.call(aten.exponential.default, room)
        else:
            where = {"dtype": torch.float32, "device": self.device}
            self.given["draws"] = self.call(aten.rand.default, [self.size(rows, 0), 2], **where)

    def add_lookup(self, name: str, lookup: Lookup, most: int, vocabulary: int) -> None:
        """Of at most so many rows for each request."""
        tensor = self.shaped(lookup.rows.source, int(lookup.length), vocabulary)
        if int(lookup.length) > most:
            tensor = self.call(aten.slice.Tensor, tensor, 1, 0, most)
        self.add_rows(name, lookup.rows, tensor)

    def add_test(self, test: Test, vocabulary: int) -> None:
        drafts = self.shaped(test.target.drafts, drafted := int(test.target.count))
        if all(lookup.wraps for lookup in (test.target, test.draft) if lookup):
            drafts = self.call(aten.remainder.Scalar, drafts, vocabulary)
        self.given["draft_token_ids"] = drafts
        if uniform := test.uniform:
            if test.capped and not is_uniform(uniform):  # past the cap, it fails whatever the ratio
                is_past = self.call(
                    aten.gt.Scalar if test.inclusive else aten.ge.Scalar, uniform, 1
                )
                uniform = self._replaced(uniform, is_past, math.nan)
            self.given["uniform_rand"] = self.shaped(uniform, drafted)
