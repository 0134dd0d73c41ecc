"""Unsigned integers that lie in words of 32 bits, with the first in the lowest bits."""

import torch
from torch import Tensor

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.ir.codes import nibbles_of
from moefuse.ir.formats import WHOLE

WORDS = (torch.int32,)


def per_word(bits: int) -> int:
    return 32 // bits


def as_codes(words: Tensor, bits: int) -> Tensor:
    """As `Quantized` takes them. Nibbles are in place already, and bytes become signed."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 4 else (data ^ 128).view(torch.int8)


def one_per_byte(words: Tensor, bits: int) -> Tensor:
    """As `Quantized` takes zero points."""
    data = as_codes(words, bits)
    return nibbles_of(data) if bits == 4 else data


def check_groups_in_order(weight: StoredWeight, part: str, group: int, depth: int) -> None:
    """`part` gives each input's group, if it is there. -1 throughout means that it is unused."""
    if not weight.has(part):
        return
    given = weight.read(part, (torch.int32, torch.int64), depth)
    wanted = torch.arange(depth, device=given.device) // (depth if group == WHOLE else group)
    if (given != wanted).any() and (given != -1).any():
        first = int((given != wanted).nonzero()[0])
        raise ValueError(
            f"activation order (desc_act, actorder) is not supported: {weight.key(part)} must "
            f"put input {first} in group {int(wanted[first])}, got {int(given[first])}"
        )
