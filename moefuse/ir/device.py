"""What the planner and the tactics know about a GPU."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # compute capability: 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block can have
    bytes_per_us: float
    flops_per_us: float  # dense 16-bit matrix products

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90

    def matrix_rate(self, dtype: torch.dtype) -> float:
        """FLOPs per microsecond. Exact fp32 products run outside the tensor cores."""
        return self.flops_per_us / (16 if dtype is torch.float32 else 1)


# One card for each architecture, at its datasheet's peak rates, for planning without a GPU.
REFERENCE_DEVICES = {
    "sm_80": Device("A100", 80, 108, 166_912, 2.04e6, 312e6),
    "sm_86": Device("A40", 86, 84, 101_376, 0.70e6, 150e6),
    "sm_89": Device("L40S", 89, 142, 101_376, 0.86e6, 362e6),
    "sm_90": Device("H100", 90, 132, 232_448, 3.35e6, 989e6),
    "sm_100": Device("B200", 100, 148, 232_448, 8.0e6, 2250e6),
    "sm_120": Device("RTX 5090", 120, 170, 101_376, 1.79e6, 210e6),
}
OLDEST_ARCH = 80


def check_device_type(device: torch.device, refusal: type[Exception]) -> None:
    if device.type not in ("cuda", "cpu", "meta"):
        raise refusal(f"moefuse has no kernels for {device.type}: use a CUDA device")


@functools.cache
def describe(device: torch.device, arch: str | None = None) -> Device:
    """The GPU to plan for: `arch` if given, else the one behind `device`, else an H100."""
    if arch is not None or device.type != "cuda":
        return REFERENCE_DEVICES[arch or "sm_90"]
    card = torch.cuda.get_device_properties(device)
    capability = 10 * card.major + card.minor
    if capability < OLDEST_ARCH or torch.version.hip:
        raise ValueError(f"moefuse needs an NVIDIA GPU of sm_80 or later, got {card.name}")
    sibling = [known for known in REFERENCE_DEVICES.values() if known.arch <= capability][-1]
    transfers_per_us = 2 * card.memory_clock_rate / 1000  # kHz, two transfers a cycle
    return Device(
        name=card.name,
        arch=capability,
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        bytes_per_us=transfers_per_us * card.memory_bus_width / 8,
        flops_per_us=sibling.flops_per_us * card.multi_processor_count / sibling.processors,
    )
