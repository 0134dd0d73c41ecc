"""What a target and its draft keep between calls: graphs, caches and a captured round."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from moefuse.ir.sizes import power_of_two
from moefuse.speculation.decoder import Decoder
from moefuse.speculation.replay import capture
from moefuse.speculation.request import Request
from moefuse.speculation.rounds import Batch, Round
from moefuse.speculation.rules import Rules, read_rules

LEAST_CAPACITY = 256
MOST_EXCESS = 4  # attention reads a whole cache, so one that is far too long is given up


def capacity_for(columns: int) -> int:
    step = max(LEAST_CAPACITY, power_of_two(columns) // 8)
    return math.ceil(columns / step) * step


class Captured(NamedTuple):
    key: tuple[Any, ...]
    rules: Rules  # the tensors that it reads
    replay: Callable[[], Any]


class Session:
    """It holds neither model, and goes when either does."""

    def __init__(self) -> None:
        self.target, self.draft = Decoder(is_draft=False), Decoder(is_draft=True)
        self.batch: Batch | None = None
        self.captured: Captured | None = None

    def release(self) -> None:
        """All its memory on the device. The compiled steps stay."""
        self.batch = self.captured = None
        self.target.stores, self.draft.stores = [], []

    def _batch_for(self, size: int, capacity: int, device: torch.device) -> Batch:
        if self.batch is not None:
            rows, columns = self.batch.tokens.shape
            is_alike = rows == size and self.batch.tokens.device == device
            if is_alike and capacity <= columns <= MOST_EXCESS * capacity:
                return self.batch
        self.release()
        self.batch = Batch.allocate(size, capacity, device)
        return self.batch

    def start(self, target: Any, draft: Any, request: Request, drafts: int) -> Round:
        """Fill both caches with the prompts."""
        (size, width), device = request.prompts.shape, target.device
        batch = self._batch_for(size, capacity_for(request.max_length + drafts + 1), device)
        batch.start(request.prompts, request.padding, request.max_length)
        columns = batch.columns(batch.padding, width - int(request.padding.min()))
        prompts = batch.tokens.gather(1, columns.clamp(max=width - 1))
        capacity, chunk = batch.tokens.shape[1], request.config.prefill_chunk_size
        self.target.configure(target, drafts, request.config)
        self.draft.configure(draft, drafts, request.config)
        vocabulary = self.target.prefill(target, prompts, capacity, chunk)
        self.draft.prefill(draft, prompts, capacity, chunk)
        rules = read_rules(request, vocabulary, device)
        return Round(batch, rules, (self.target, target), (self.draft, draft), drafts, vocabulary)

    def repeat[Result](self, work: Callable[[Round], Result], round: Round) -> Iterator[Result]:
        """Run `work` once for each result that is asked for.

        The first run is never a replay. It compiles what a capture needs, and it has Dynamo check
        its guards, which shows whether the graph of an earlier call still holds.
        """
        yield work(round)
        replay = self._replay(work, round)
        while True:
            yield replay() if replay else work(round)

    def _replay[Result](
        self, work: Callable[[Round], Result], round: Round
    ) -> Callable[[], Result] | None:
        runs = self.target.compiled.last_run, self.draft.compiled.last_run
        if not all(runs):
            return None
        key = (work, round.drafts, round.rules.shapes, runs)
        if self.captured and self.captured.key == key:
            self.captured.rules.copy_(round.rules)
            return self.captured.replay
        self.captured = None  # freed first
        if replay := capture(lambda: work(round), round.batch.tokens.device):
            self.captured = Captured(key, round.rules, replay)
        return replay


_sessions: WeakKeyDictionary[Module, WeakKeyDictionary[Module, Session]] = WeakKeyDictionary()


@contextlib.contextmanager
def session_of(target: Module, draft: Module, keep_caches: bool) -> Iterator[Session]:
    """It is taken out while in use, so a call from another thread gets one of its own."""
    by_draft = _sessions.setdefault(target, WeakKeyDictionary())
    session = by_draft.pop(draft, None) or Session()
    try:
        yield session
    finally:
        if not keep_caches:
            session.release()
        by_draft[draft] = session
