"""Test values of TensorRT-LLM and xLLM, which are not part of the project."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("MOEFUSE_VECTORS") or Path(__file__).parents[2] / "shared/vectors")


def cases_of(name):
    if not (path := FOLDER / f"{name}.json").exists():
        pytest.skip("the vectors are not part of the project: set MOEFUSE_VECTORS to their folder")
    cases = json.loads(path.read_text())["cases"]
    assert cases
    return cases
