"""GPTQ and AWQ. Both store [depth, rows]: GPTQ packs along the depth, and AWQ along the rows."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.integrations.checkpoints.scheme import FLOATS, Method, Scheme
from moefuse.integrations.checkpoints.words import (
    WORDS,
    as_codes,
    check_groups_in_order,
    one_per_byte,
    per_word,
)
from moefuse.ir.codes import INT4_OFFSET
from moefuse.ir.formats import blocks_in
from moefuse.ops.quantized import Quantized

ONE_IN_EACH = {4: 0x11111111, 8: 0x01010101}
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight rows in their word


class Gptq(Method):
    PARTS = ("scales", "qzeros", "g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.version = config.get("format") or config.get("checkpoint_format") or "gptq"
        self.require("the format", self.version, "gptq", "gptq_v2")
        for key in ("is_marlin_format", "rotation", "adapter"):
            self.require(key, config.get(key) or None, None)

    def _override(self, layer: str) -> tuple[str, Mapping[str, Any]]:
        """The first entry of `dynamic` that matches. One that starts with "-:" skips a layer."""
        for pattern, settings in (self.config.get("dynamic") or {}).items():
            if re.match(re.sub("^[+-]:", "", pattern), layer):
                return pattern, settings
        return "", {}

    def skips(self, layer: str) -> bool:
        return self._override(layer)[0].startswith("-:")

    def scheme(self, layer: str) -> Scheme:
        settings = {**self.config, **self._override(layer)[1]}
        self.require("bits", settings.get("bits"), 4, 8)
        block = (1, settings.get("group_size", 128))
        return Scheme(f"int{settings['bits']}", block, zero=not settings.get("sym", True))

    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        bits = scheme.bits
        words = weight.read("qweight", WORDS, None, None)
        rows, depth = words.shape[1], len(words) * per_word(bits)
        groups = scheme.grid(rows, depth)[1]
        check_groups_in_order(weight, "g_idx", scheme.block[1], depth)
        scale = weight.read("scales", FLOATS, groups, rows)
        zero = weight.read("qzeros", WORDS, groups, blocks_in(rows, per_word(bits)))
        if self.version == "gptq":  # it stores one less, and borrows within a word
            zero = zero + ONE_IN_EACH[bits]
        zero = one_per_byte(zero, bits)[:, :rows]
        middle = INT4_OFFSET if bits == 4 else 0
        if not scheme.zero and (zero != middle).any():
            found = (int(zero[zero != middle][0]) - middle) + 2 ** (bits - 1)
            raise ValueError(
                f"with sym=true and the format {self.version!r}, {weight.key('qzeros')} must hold "
                f"the zero point {2 ** (bits - 1)}, got {found}"
            )
        return scheme.single(as_codes(words.T, bits), scale.T, zero=zero.T if scheme.zero else None)


def _awq_rows(words: Tensor) -> Tensor:
    return one_per_byte(words, 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T


class Awq(Method):
    """Its scales of inputs are folded into the layer before, so none is stored."""

    PARTS = ("scales", "qzeros")

    def scheme(self, layer: str) -> Scheme:
        layout = self.config.get("version") or self.config.get("format") or "gemm"
        self.require("the version", str(layout).lower(), "gemm")
        self.require("bits", self.config.get("bits", 4), 4)
        return Scheme("int4", (1, self.config.get("group_size", 128)), zero=True)

    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        values = _awq_rows(weight.read("qweight", WORDS, None, None))
        rows, groups = scheme.grid(*values.shape)
        return scheme.single(
            values[:, ::2] | values[:, 1::2] << 4,
            weight.read("scales", FLOATS, groups, rows).T,
            zero=_awq_rows(weight.read("qzeros", WORDS, groups, rows // 8)),
        )
