"""The layers that `moefuse bench` times."""

from typing import NamedTuple


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int
    family: str = "qwen3_moe"  # whose block it is, which decides the router and any shared expert

    @property
    def transposed(self) -> bool:
        """gpt-oss's layout: also interleaved, with biases."""
        return self.family == "gpt_oss"


SHAPES = {
    "qwen3": Shape(2048, 768, 128, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "dsv3-tp8": Shape(7168, 256, 256, 8),
    "gpt-oss": Shape(2880, 2880, 32, 4, "gpt_oss"),
    "granite": Shape(1024, 512, 32, 8),
    "qwen3-next": Shape(2048, 512, 512, 10),
    "dsv3-tp8-shared": Shape(7168, 256, 256, 8, "deepseek_v3"),
    "qwen1.5-shared": Shape(2048, 1408, 60, 4, "qwen2_moe"),
}
DEFAULT_SHAPES = ["qwen3", "olmoe", "mixtral", "dsv3-tp8"]
DEFAULT_TOKENS = [1, 8, 64, 512, 4096, 16384]
