"""Generated files to GPU machine code. This needs no GPU.

Run as a script, it leaves PTX and a resource report beside each file. Triton fixes at import
whether it compiles or interprets, so `assemble` gives that job a process of its own.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import FileCacheManager


def _checksum(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class CheckedCache(FileCacheManager):
    """Triton's cache, in which a group of files is a miss unless each has its checksum.

    The driver takes a cubin without its length, so it would read past the end of a truncated one.
    """

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        checksums = {name: _checksum(path) for name, path in group.items()}
        return self.put(json.dumps(checksums), f"{filename}.sha256")

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            checksums = json.loads(Path(self.cache_dir, f"{filename}.sha256").read_bytes())
            group = {name: os.path.join(self.cache_dir, name) for name in checksums}
            return group if all(_checksum(group[n]) == checksums[n] for n in group) else None
        except (OSError, ValueError):
            return None


def import_file(path: Path) -> ModuleType:
    """From its text. An import would trust cached bytecode, which may be damaged."""
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def compile_entry(module: ModuleType, arch: int) -> CompiledKernel:
    """Compile for the declared signature, so that no argument's value ever causes a recompile."""
    types, hints = {}, {}
    for position, (name, declared) in enumerate(module.SIGNATURE.items()):
        types[name], _, alignment = declared.partition(":")
        if alignment:
            hints[(position,)] = [["tt.divisibility", int(alignment)]]
    source = ASTSource(getattr(module, module.__name__), types, attrs=hints)
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = CheckedCache
        return triton.compile(source, GPUTarget("cuda", arch, 32), module.OPTIONS)


def _report(path: Path, arch: int, cubin: bytes, ptx: str, dynamic_bytes: int, warps: int) -> None:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(cubin)
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    reserved = 1024 if arch >= 90 else 0  # listed with a kernel's own, but outside a block's limit
    static_bytes = max(0, int(usage["SHARED"]) - reserved) if path.suffix == ".cu" else 0
    report = {
        "arch": f"sm_{arch}",
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),
        "shared_bytes": static_bytes + dynamic_bytes,
        "warps": warps,
    }
    path.with_suffix(".ptx").write_text(ptx, encoding="utf-8")
    path.with_suffix(".json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _assemble_cuda(path: Path, arch: int) -> None:
    # As a script, this file imports nothing of moefuse, and so is spared the import of torch.
    from moefuse.codegen.cuda.compiler import compile_cuda
    from moefuse.codegen.cuda.module import launch_sizes

    source = path.read_text(encoding="utf-8")
    compiled, (dynamic_bytes, threads) = compile_cuda(source, path.name, arch), launch_sizes(source)
    _report(path, arch, compiled.cubin, compiled.ptx, dynamic_bytes, threads // 32)


def assemble(paths: Sequence[Path], arch: int) -> None:
    """Write NAME.ptx and NAME.json beside each NAME.py or NAME.cu."""
    for path in paths:
        if path.suffix == ".cu":
            _assemble_cuda(path, arch)
    if in_triton := [str(path) for path in paths if path.suffix == ".py"]:
        subprocess.run(
            [sys.executable, "-P", "-B", __file__],
            input=json.dumps([arch, in_triton]),
            env=os.environ | {"TRITON_INTERPRET": "0"},
            text=True,
            check=True,
        )


def _assemble_here(arch: int, paths: list[str]) -> None:
    for path in map(Path, paths):
        kernel = compile_entry(import_file(path), arch)
        sizes = kernel.metadata.shared, kernel.metadata.num_warps
        _report(path, arch, kernel.asm["cubin"], kernel.asm["ptx"], *sizes)


if __name__ == "__main__":
    _assemble_here(*json.load(sys.stdin))
