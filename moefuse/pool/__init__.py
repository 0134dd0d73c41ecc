"""Many LoRA adapters on one model, with an adapter or none for each request of a batch."""

from moefuse.pool.pool import AdapterPool

__all__ = ["AdapterPool"]
