"""Processes share the tactic table and the kernel cache, and a damaged file is made again."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moefuse.codegen.assembler import assemble
from moefuse.codegen.launch import Kernel
from moefuse.runtime import driver, loader, table
from tests.cases import candidates, qwen3_case

CUDA_KERNEL = Kernel("one", 'extern "C" __global__ void one(int* out) { *out = 1; }')
TRITON_SOURCE = """
import triton
import triton.language as tl

SIGNATURE, OPTIONS = dict(out="*i32"), dict(num_warps=1)

@triton.jit
def {name}(out):
    tl.store(out, 1)
"""


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_TACTICS", str(tmp_path / "caches" / "tactics"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "caches" / "kernels"))
    return tmp_path / "caches"


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.filterwarnings("error:using the default tactic", "ignore:.*use of fork")
def test_eight_processes_share_empty_caches_and_damage_is_repaired(caches, monkeypatch):
    case, processes = qwen3_case(64), multiprocessing.get_context("fork")
    tactics, start = candidates(case)[:8], processes.Barrier(8)
    source = Kernel("plain", "first = 1\nlast = 2\n")

    def work(tactic):
        start.wait(60)
        for _ in range(5):
            table.store(case, tactic, {})
            assert table.tactic_for(case) in tactics
        assert loader._module_of(source).last == 2
        assert driver.cubin_of(CUDA_KERNEL, 90).startswith(b"\x7fELF")

    workers = [processes.Process(target=work, args=(tactic,)) for tactic in tactics]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 8
    assert list((caches / "tactics").iterdir()) == [table.path_of(case)]

    cubin = next(caches.rglob("one.cubin")).read_bytes()
    for name in ("one.cubin", "one.cubin.sha256"):
        truncate(next(caches.rglob(name)))
        assert driver.cubin_of(CUDA_KERNEL, 90) == cubin
    monkeypatch.setattr(driver, "compile_cuda", None)  # what is whole is not compiled again
    assert driver.cubin_of(CUDA_KERNEL, 90) == cubin
    assert not list(caches.rglob("*.pyc"))
    for path in caches.rglob("plain*"):
        truncate(path)
    assert loader._module_of(source).last == 2


def test_damage_in_tritons_cache_is_repaired(caches, tmp_path):
    damage = {"a.cubin": truncate, "b.json": truncate, "c.json.sha256": truncate}
    damage |= {"d.cubin": Path.unlink, "whole.cubin": lambda path: os.utime(path, (0, 0))}
    paths = [tmp_path / f"{name.partition('.')[0]}.py" for name in damage]
    for path in paths:
        path.write_text(TRITON_SOURCE.format(name=path.stem))
    assemble(paths, 90)
    before = {path: path.stat().st_size for name in damage for path in caches.rglob(name)}
    for path in before:
        damage[path.name](path)
    assemble(paths, 90)
    assert len(before) == 5 and before == {path: path.stat().st_size for path in before}
    assert next(caches.rglob("whole.cubin")).stat().st_mtime == 0


# It does without tests.support, whose import of transformers takes longer than the work.
PROGRAM = """
import torch, moefuse
from torch.nn.functional import silu

shapes = [(9, 64), (1, 128, 64), (1, 64, 64)]
x, up, down = (torch.randn(shape, device="cuda").half() / 4 for shape in shapes)
ids = torch.zeros(9, 1, dtype=torch.long, device="cuda")
first, second = (x.double() @ up[0].double().T).chunk(2, 1)
expected = (silu(first) * second) @ down[0].double().T
for schedule in ("slot", "thin"):
    out = moefuse.ops.moe(x, ids, None, up, down, schedule=schedule)
    assert (out - expected).norm() < 2e-3 * expected.norm()
"""


@pytest.mark.gpu
def test_eight_programs_start_on_an_empty_cache_and_one_on_a_truncated_cache(caches):
    command, root = [sys.executable, "-c", PROGRAM], Path(__file__).parent.parent
    programs = [subprocess.Popen(command, cwd=root) for _ in range(8)]
    assert [program.wait() for program in programs] == [0] * 8
    entries = [path for path in caches.rglob("moe_*") if path.suffix != ".sha256"]
    cubins = {path: path.stat().st_size for path in entries if path.suffix == ".cubin"}
    for path in entries:
        truncate(path)
    subprocess.run(command, cwd=root, check=True)
    assert cubins and all(path.stat().st_size > 0.9 * size for path, size in cubins.items())
