"""Filling the kernel cache from every core.

The work runs in a fresh interpreter. A pool would either fork a process that uses CUDA, or import
the user's script again.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from triton.runtime.cache import triton_key

from moefuse.codegen.launch import Kernel
from moefuse.ir.device import Device
from moefuse.runtime.loader import precompile


class Compilers:
    def __init__(self) -> None:
        self.usable: dict[tuple[Kernel, Device], bool] = {}  # whether it compiled, and fits
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def compile(
        self, kernels: Iterable[Kernel], gpu: Device, done: Callable[[], object] = lambda: None
    ) -> None:
        requests, replies = self._server.stdin, self._server.stdout
        assert requests and replies
        new = [kernel for kernel in dict.fromkeys(kernels) if (kernel, gpu) not in self.usable]
        pickle.dump((new, gpu), requests)
        requests.flush()
        for _ in new:
            if not (reply := replies.readline()):
                raise RuntimeError("the process that compiles candidates has ended")
            index, status = map(int, reply.split())
            self.usable[new[index], gpu] = status == 0
            done()

    def close(self) -> None:
        self._server.terminate()
        self._server.communicate()


def _compile(kernel: Kernel, gpu: Device) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)  # a compiler that fails prints its whole input
    for stream in (sys.stdout, sys.stderr):
        os.dup2(silence, stream.fileno())
    sys.exit(precompile(kernel, gpu.arch) > gpu.shared_bytes)


def _compile_all(kernels: list[Kernel], gpu: Device) -> None:
    """Each kernel gets a process of its own, since a compiler may abort."""
    waiting = list(enumerate(kernels))
    running: dict[Any, tuple[int, BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            index, kernel = waiting.pop()
            job: BaseProcess = multiprocessing.get_context("fork").Process(
                target=_compile, args=(kernel, gpu)
            )
            job.start()
            running[job.sentinel] = index, job
        for sentinel in multiprocessing.connection.wait(running):
            index, job = running.pop(sentinel)
            job.join()
            print(index, job.exitcode, flush=True)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback from here
    triton_key()  # it hashes all of Triton, once for all the forks
    with contextlib.suppress(EOFError):
        while True:
            _compile_all(*pickle.load(sys.stdin.buffer))
