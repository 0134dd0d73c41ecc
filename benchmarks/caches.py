"""Compiling a benchmark's contenders on every core, ahead of the timing."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor


def fill_in_parallel(
    fill: Callable[[str, str, Sequence[int]], None],
    shapes: Sequence[str],
    contenders: Sequence[str],
    sizes: Sequence[int],
) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for shape, contender in itertools.product(shapes, contenders):
            pool.submit(fill, shape, contender, sizes)
