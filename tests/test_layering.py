"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import moefuse

ROOT = Path(moefuse.__file__).parent
SOURCES = sorted(path for pattern in ("*", "*/*", "*/*/*") for path in ROOT.glob(f"{pattern}.py"))
LAYERS = ["torch_internals", "ir", "codegen", "runtime", "passes"]  # the front is above them all
UNKNOWN_TO = {
    "passes": ("triton", "transformers"),
    "runtime": ("torch.fx", "transformers"),
    "codegen": ("torch.fx", "transformers"),
    "ir": ("torch.fx", "triton", "transformers"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    below = tuple(f"moefuse.{name}" for name in LAYERS[: LAYERS.index(layer) + 1])
    paths = [path for path in SOURCES if path.relative_to(ROOT).parts[0].startswith(layer)]
    assert paths
    for path in paths:
        for name in imports_of(path):
            assert name.startswith(below) or not name.startswith("moefuse"), (path, name)
            assert not name.startswith(UNKNOWN_TO.get(layer, ())), (path, name)


def test_private_torch_names_stay_in_one_module():
    users = [
        path.name for path in SOURCES if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())
    ]
    assert users == ["torch_internals.py"]
