"""Read a folder that PEFT or transformers saved an adapter to."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME, load_peft_weights
from torch import Tensor

from moefuse.pool.config import AdapterConfig

_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_([AB])(?:\.[^.]+)?\.weight")


class Pair(NamedTuple):
    """The factors of one of PEFT's layers, as they were saved."""

    module: str
    depth: int  # how many layers are wrapped around this one
    a: Tensor
    b: Tensor


class SavedAdapter(NamedTuple):
    config: AdapterConfig
    pairs: list[Pair]
    others: dict[str, Tensor]


def _adapter_folder(folder: Path, name: str) -> Path:
    """PEFT saves each adapter but "default" to a sub-folder of its name."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{str(folder)!r} is not a folder: the pool downloads nothing")
    inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_NAME}"))
    if name in inner:
        return folder / name
    if (folder / CONFIG_NAME).is_file():
        return folder
    hint = f": name one of its sub-folders, {', '.join(inner)}" if inner else ""
    raise FileNotFoundError(f"{str(folder)!r} has no {CONFIG_NAME}{hint}")


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    names = (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)
    name = next((name for name in names if (folder / name).is_file()), None)
    if name is None:  # PEFT would look for it online
        raise FileNotFoundError(f"{str(folder)!r} has neither {' nor '.join(names)}")
    try:
        tensors = load_peft_weights(str(folder), device="cpu")
    except Exception as failure:  # a damaged pickle may raise anything
        raise ValueError(f"{name} is damaged, or holds more than tensors: {failure}") from failure
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise ValueError(f"{name} does not hold a dictionary of named tensors")
    return tensors


def _pair(module: str, depth: int, factors: dict[str, Tensor]) -> Pair:
    for letter in "AB":
        if (factor := factors.get(letter)) is None:
            raise ValueError(f"`{module}` has no lora_{letter}")
        if factor.dim() != 2 or not factor.is_floating_point():
            raise ValueError(
                f"lora_{letter} of `{module}` must be a matrix of floats, got {factor.dtype} "
                f"{list(factor.shape)}"
            )
    return Pair(module, depth, factors["A"].detach(), factors["B"].detach())


def read_folder(folder: Path, name: str) -> SavedAdapter:
    folder = _adapter_folder(folder, name)
    config = AdapterConfig(folder / CONFIG_NAME)
    layers: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for saved_key, tensor in _read_tensors(folder).items():
        # `torch.compile` wraps a model, before or after PEFT does.
        key = saved_key.replace("_orig_mod.", "").removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(key):
            module, nesting, letter = match.groups()
            if layers[module, nesting.count(".")].setdefault(letter, tensor) is not tensor:
                raise ValueError(f"`{module}` has more than one lora_{letter}")
        else:
            others[key] = tensor
    return SavedAdapter(config, [_pair(*layer, each) for layer, each in layers.items()], others)
