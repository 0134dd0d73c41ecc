"""JSON files with a format number, which several processes may read and write at once."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class NewerFormat(ValueError):
    """A later release wrote this. It is neither read nor replaced."""


def parse(text: str | bytes, what: str, newest: int) -> dict[str, Any]:
    """The fields but the format. Bytes may be UTF-8 or UTF-16, with or without a BOM."""
    try:
        data = json.loads(text)
    except ValueError as failure:
        raise ValueError(f"{what} is not valid JSON: {failure}") from None
    version = data.pop("format", None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f'{what} must be a JSON object with a "format" of 1 or more')
    if version > newest:
        raise NewerFormat(
            f"{what} has format {version}, and this moefuse reads up to format {newest}: "
            "upgrade moefuse"
        )
    return data


def check_replaceable(path: Path, newest: int) -> None:
    try:
        parse(path.read_bytes(), str(path), newest)
    except NewerFormat:
        raise
    except (FileNotFoundError, ValueError):
        pass


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. A reader sees the old file or the new one, never a part."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        yield (draft := Path(folder, path.name))
        draft.replace(path)


def write(path: Path, text: str, newest: int) -> None:
    check_replaceable(path, newest)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
