"""Running the CUDA kernel for top-k and top-p on a CPU, among the interpreted Triton kernels."""

import ctypes
import re
import subprocess
from pathlib import Path

from moefuse.codegen.cuda.module import _headers
from moefuse.runtime.loader import LoadedKernel

NUMBERS = {"int": ctypes.c_int, "int64": ctypes.c_int64, "float": ctypes.c_float}


class Emulated:
    def __init__(self, kernel, folder):
        source = kernel.source
        for name in ("basics.cuh", "cluster.cuh", "warp.cuh"):
            source = source.replace(_headers(name)[name], "")
        declared = re.search(rf"{kernel.name}\(([^)]*)\)", source)[1]
        self.kernel, self.parameters = kernel, [each.split() for each in declared.split(",")]
        cluster = re.search(r"__cluster_dims__\((\d+)", source)
        source += f"""extern "C" bool launch(int grid, {declared}) {{
            kernel = [=] {{ {kernel.name}({", ".join(name for _, name in self.parameters)}); }};
            return emulate(grid, {cluster[1] if cluster else 1});
        }}"""
        header, library = Path(__file__).with_suffix(".hpp"), folder / f"{hash(source)}.so"
        options = ["-std=c++20", "-shared", "-fPIC", "-fno-gnu-unique", "-w", "-include", header]
        command = ["g++", *options, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        self.launch = ctypes.CDLL(str(library)).launch
        self.launch.restype = ctypes.c_bool

    def bind(self, example):
        return LoadedKernel(self.kernel.name, self.run, False)

    def run(self, values, stream):
        numbers, blocks = values.frame.numbers, self.kernel.cuda.blocks
        arguments = [
            NUMBERS[kind](numbers[name])
            if kind in NUMBERS
            else ctypes.c_void_p(values[name].data_ptr())
            for kind, name in self.parameters
        ]
        grid = blocks.subs({size: numbers[size.name] for size in blocks.free_symbols})
        assert self.launch(int(grid), *arguments), "the kernel would hang"
