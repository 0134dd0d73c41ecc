"""One safetensors file: tensors, and a manifest with a format number and their checksums."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moefuse.ir import files

FORMAT = 1
FILE_NAME = "quantized.safetensors"
_MANIFEST, _MANIFEST_CHECKSUM = "moefuse", "moefuse_checksum"  # keys of the file's metadata


def locate(path: str | os.PathLike[str]) -> Path:
    """A path names a folder, unless it ends in `.safetensors` or is a file."""
    path = Path(path).expanduser()
    is_file = path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
    return path if is_file else path / FILE_NAME


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)


def _metadata(manifest: str) -> dict[str, str]:
    checksum = str(zlib.crc32(manifest.encode()))
    return {"format": "pt", _MANIFEST: manifest, _MANIFEST_CHECKSUM: checksum}


def _manifest(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as failure:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {failure}") from None
    if (text := metadata.get(_MANIFEST)) is None:
        raise ValueError(f"{path} was not written by moefuse.save_quantized")
    manifest = files.parse(text, str(path), FORMAT)
    if not _metadata(text).items() <= metadata.items():
        raise ValueError(f"{path} is damaged: its manifest is not as it was saved")
    return manifest


def write(path: Path, tensors: Mapping[str, Tensor], manifest: Mapping[str, Any]) -> None:
    """It replaces only a file that it could read, so never a dense checkpoint."""
    if path.exists():
        try:
            _manifest(path)
        except ValueError as foreign:
            raise FileExistsError(f"{foreign}. Remove it, or choose another path") from None
    stored, memories = {}, set()
    for name, tensor in tensors.items():
        stored[name] = tensor = tensor.detach().contiguous()
        if (memory := tensor.untyped_storage().data_ptr()) in memories:
            stored[name] = tensor.clone()  # safetensors refuses views of one another
        memories.add(memory)
    checksums = {name: _checksum(tensor) for name, tensor in stored.items()}
    text = json.dumps({"format": FORMAT, **manifest, "checksums": checksums})
    with files.replacing(path) as draft:
        draft.touch()
        usual = draft.stat().st_mode  # safetensors lets only the owner read
        save_file(stored, draft, _metadata(text))
        draft.chmod(usual)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are on the CPU, and have been checked."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: moefuse.save_quantized writes it")
    manifest = _manifest(path)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    expected = manifest["checksums"]
    for name in sorted({*tensors, *expected}):
        if name not in tensors or _checksum(tensors[name]) != expected.get(name):
            raise ValueError(f"{path} is damaged: `{name}` is not as it was saved")
    return tensors, manifest
