"""The text of the kernel bodies that a piece of generated code reaches."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

HEADER = """\
# ruff: noqa: E402, F401
import os
from typing import NamedTuple

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor"""


class Definition(NamedTuple):
    text: str
    uses: tuple[str, ...]


def _free_names(tree: ast.AST) -> tuple[str, ...]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return tuple(name.id for name in names if name.id not in bound)


@functools.cache
def _definitions() -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for path in sorted(Path(__file__).with_name("kernels").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.splitlines()
        for node in ast.parse(source).body:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    first_line = min(part.lineno for part in (node, *node.decorator_list))
                case ast.Assign(targets=[ast.Name(name)]):
                    first_line = node.lineno
                case _:
                    continue
            assert name not in found, f"{name} is defined twice under kernels/"
            text = "\n".join(lines[first_line - 1 : node.end_lineno])
            found[name] = Definition(text, _free_names(node))
    return found


def definitions_reached_by(source: str) -> list[str]:
    """Each definition comes after those that it uses."""
    library, reached = _definitions(), {}

    def visit(name: str) -> None:
        if name in library and name not in reached:
            for used in library[name].uses:
                visit(used)
            reached[name] = library[name].text

    for statement in ast.parse(source).body:
        for name in _free_names(statement):
            visit(name)
    return list(reached.values())
