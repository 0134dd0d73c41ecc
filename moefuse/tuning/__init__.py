"""The tactic profiler."""

from moefuse.tuning.profiler import require_gpu, tune, tune_layers

__all__ = ["require_gpu", "tune", "tune_layers"]
