"""Run a model on sample batches, and measure what the projections of its experts are given."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moefuse.ir.definition import moe_definition
from moefuse.quantization.layers import Layer, evaluating
from moefuse.runtime.operator import MOE, call_parts, read_plan

_PRIOR_TOKENS = 16  # so many tokens with like channels are assumed, lest a few real ones decide


class Inputs:
    """By channel, for each expert or for all as one."""

    def __init__(self, experts: int, depth: int, device: torch.device) -> None:
        self.counts = torch.zeros(experts, 1, device=device)
        self.squares = torch.zeros(experts, depth, device=device)
        self.peaks = torch.zeros(experts, depth, device=device)

    def add(self, expert: int, rows: Tensor) -> None:
        if len(rows := rows.float()):
            self.counts[expert] += len(rows)
            self.squares[expert] += rows.square().sum(0)
            self.peaks[expert] = self.peaks[expert].maximum(rows.abs().amax(0))

    def mean_squares(self) -> Tensor:
        usual = self.squares.mean(1, keepdim=True) / self.counts.clamp(min=1)
        usual = torch.where(usual > 0, usual, 1.0)
        return (self.squares + _PRIOR_TOKENS * usual) / (self.counts + _PRIOR_TOKENS)


Seen = dict[str, Inputs]  # of a layer: under "up" and "down"


class _Observer(TorchFunctionMode):
    """Watches the fused operator, which is all that transformers' experts and loops share."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[nn.Module, Seen] = {}
        self._running: nn.Module | None = None

    @contextlib.contextmanager
    def watching(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        def enter(module: nn.Module, *_: Any) -> None:
            self._running = module

        def leave(*_: Any) -> None:
            self._running = None

        with contextlib.ExitStack() as hooks, self:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not MOE or (module := self._running) is None:
            return function(*args, **(kwargs or {}))
        operands, plan, extras = call_parts(args)
        spec = read_plan(plan).spec
        if module not in self.seen:
            self.seen[module] = {
                "up": Inputs(1, spec.hidden, operands.x.device),
                "down": Inputs(spec.experts, spec.width, operands.x.device),
            }
        self.seen[module]["up"].add(0, operands.x)
        return moe_definition(spec, operands, extras, self.seen[module]["down"].add)


def _arguments(batch: Any, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Tensor):
        is_one_text = batch.dim() == 1 and not batch.is_floating_point()
        return [moved(batch[None] if is_one_text else batch)], {}
    values = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(values, tuple | list) or not any(isinstance(v, Tensor) for v in values):
        raise TypeError(
            "a batch of calibration must be a tensor, or a tuple or dict of the model's arguments "
            f"with tensors in it, as from tokenizer(text, return_tensors='pt'), got {batch!r:.60}"
        )
    if isinstance(batch, Mapping):
        return [], {name: moved(value) for name, value in batch.items()}
    return [*map(moved, batch)], {}


def calibrate(model: nn.Module, layers: Sequence[Layer], batches: Any) -> dict[nn.Module, Seen]:
    """The model is prepared. Each batch is read once, so a generator will do."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        batches = [batches]
    observer, device, count = _Observer(), next(model.parameters()).device, 0
    modules = [layer.module for layer in layers]
    for batch in batches:
        args, kwargs = _arguments(batch, device)
        with (
            evaluating(model),
            torch.compiler.set_stance("force_eager"),
            observer.watching(modules),
        ):
            model(*args, **kwargs)
        count += 1
    if not count:
        raise ValueError("calibration must have at least one batch, got none")
    for layer in layers:
        seen = observer.seen.get(layer.module)
        if seen is None or not seen["up"].counts.any():
            raise ValueError(f"no token of calibration reached the fused experts of {layer}")
        if not all(inputs.squares.isfinite().all() for inputs in seen.values()):
            raise ValueError(f"calibration gave {layer} activations that are NaN or infinite")
    return observer.seen
