"""Test values of TensorRT-LLM and xLLM, which are not part of the project."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("MOEFUSE_VECTORS") or Path(__file__).parents[2] / "shared/vectors")


needs_vectors = pytest.mark.skipif(
    not FOLDER.exists(), reason="the vectors are not part of the project: set MOEFUSE_VECTORS"
)


def cases_of(name):
    cases = json.loads((FOLDER / f"{name}.json").read_text())["cases"]
    assert cases
    return cases
