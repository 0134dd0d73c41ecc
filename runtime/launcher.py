"""Making a call: its allocations, its chunks and its launches."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.codegen.launch import Kernel
from moefuse.runtime.loader import LoadedKernel, interpreting, load
from moefuse.runtime.streams import launch_all
from moefuse.runtime.values import Frame, Values
from moefuse.runtime.workspace import Workspace
from moefuse.torch_internals import allocator, current_device, current_stream


class Work(NamedTuple):
    """What runs for some number of tokens."""

    kernels: Sequence[Kernel]
    workspace: Workspace
    prelude: Callable[[Values], object] | None = None  # torch's own work, ahead of the kernels
    numbers: Mapping[str, float] = {}


class _Loaded(NamedTuple):
    frame: Frame
    kernels: Sequence[LoadedKernel]
    prelude: Callable[[Values], object] | None


class CallLauncher:
    """Everything about a call that its operands' metadata decides, worked out once."""

    def __init__(
        self,
        operands: Mapping[str, Tensor],
        shapes_at_no_tokens: Mapping[str, tuple[int, ...]],
        results: Mapping[str, tuple[tuple[int, ...], torch.dtype]],
        chunks: Sequence[range],
        work_for: Callable[[int], Work],
        arch: int,
    ) -> None:
        self.operand_names = list(shapes_at_no_tokens)
        self._device = device = operands[self.operand_names[0]].device
        self._gpu = device.index if device.type == "cuda" else None
        self._has_streams = not interpreting()
        self._has_rows = [not shape[0] for shape in shapes_at_no_tokens.values()]
        self._has_rows += [True] * len(results)

        works = {tokens: work_for(tokens) for tokens in set(map(len, chunks))}
        size = max((work.workspace.size for work in works.values()), default=0)
        made = [*results.values(), ((size,), torch.uint8)]
        self._allocators = [allocator(shape, dtype, device) for shape, dtype in made]

        positions = {name: n for n, name in enumerate([*self.operand_names, *results])}
        examples = [operands[name] for name in self.operand_names]
        examples += [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in made]

        def loaded(tokens: int, work: Work) -> _Loaded:
            frame = Frame(tokens, positions, work.workspace.views, work.numbers)
            tensors = examples if len(chunks) == 1 else self._rows(examples, range(tokens))
            example = Values(frame, tensors, ())
            with torch.cuda.device(self._gpu if self._gpu is not None else -1):
                kernels = [load(each, arch, self._gpu).bind(example) for each in work.kernels]
            return _Loaded(frame, kernels, work.prelude)

        by_size = {tokens: loaded(tokens, work) for tokens, work in works.items()}
        self._chunks = [(rows, by_size[len(rows)]) for rows in chunks]

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        """The layer's own result."""
        return self.run([tensors[name] for name in self.operand_names])[0]

    def _rows(self, tensors: Sequence[Tensor], rows: range) -> list[Tensor]:
        pairs = zip(tensors, [*self._has_rows, False], strict=True)
        return [each[rows.start : rows.stop] if has_rows else each for each, has_rows in pairs]

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Memory is fresh for each call: torch's allocator keeps that right in streams and graphs.

        Chunks share one workspace. That is safe even where launches overlap, because no kernel
        writes before the one ahead of it has finished.
        """
        gpu = self._gpu
        if gpu is not None and gpu != current_device():
            with torch.cuda.device(gpu):
                return self.run(operands)
        made = [allocate() for allocate in self._allocators]
        whole, chunks = [*operands, *made], self._chunks
        stream = current_stream(gpu or 0) if self._has_streams else None
        for rows, (frame, kernels, prelude) in chunks:
            tensors = whole if len(chunks) == 1 else self._rows(whole, rows)
            values = Values(frame, tensors, list(map(Tensor.data_ptr, tensors)))
            if prelude:
                prelude(values)
            launch_all(kernels, values, stream)
        return made[:-1]
