"""CUDA C++ to machine code, with NVRTC. This needs no GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call of NVIDIA's bindings, which give a status first."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]


def compiler_version() -> tuple[int, ...]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def compile_cuda(source: str, name: str, arch: int) -> Compiled:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))

    def output(kind: str) -> bytes:
        data = bytearray(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, data))
        return bytes(data)

    # Hopper's matrix instructions are in its own target only.
    target = f"sm_{arch}{'a' if arch == 90 else ''}"
    # Without the last option, NVRTC takes a generic lambda for host code.
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++20", b"-default-device"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name} for {target}:\n{log}")
        return Compiled(output("CUBIN"), output("PTX").decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
