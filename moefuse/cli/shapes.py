"""The layers that `moefuse bench` times."""

from typing import NamedTuple


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int
    transposed: bool = False  # gpt-oss's layout: also interleaved, with biases


SHAPES = {
    "qwen3": Shape(2048, 768, 128, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "dsv3-tp8": Shape(7168, 256, 256, 8),
    "gpt-oss": Shape(2880, 2880, 32, 4, transposed=True),
    "granite": Shape(1024, 512, 32, 8),
    "qwen3-next": Shape(2048, 512, 512, 10),
}
DEFAULT_SHAPES = ["qwen3", "olmoe", "mixtral", "dsv3-tp8"]
DEFAULT_TOKENS = [1, 8, 64, 512, 4096, 16384]
