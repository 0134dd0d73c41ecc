"""Time prefill and `generate` of whole models on a GPU: eager, with Inductor, and with moefuse.

    python -m benchmarks.models [--models ...] [--tasks ...] [--batches ...] [--json FILE]

Each contender compiles in a process of its own, with empty caches, on one shared copy of the
weights. Then they are timed one at a time. docs/whole-models.md explains the columns.
"""

import argparse
import collections
import itertools
import json
import os
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy
import torch
import transformers

from benchmarks import contenders
from benchmarks.contenders import EAGER, MODELS, PREFILL_TOKENS, TASKS, Job
from moefuse.cli.results import Table

# A bf16 router near a tie chooses another expert under any other rounding, and later layers spread
# that. Leaving the experts out gives an error above 0.3.
TOLERANCE = 0.2


def _set_up_process():
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")


def _work(job, parent, cache):
    _set_up_process()
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    if not (job.batch == 1 and job.contender.endswith("best")):
        os.nice(10)  # so that those that tune, and take longest, have a core each
    entry = TASKS[job.task](job)
    parent.send(entry.warm_up(parent.recv()))
    parent.recv()
    for figure in entry.measure():
        parent.send(figure)
    parent.send(None)
    parent.recv()  # to exit now would keep a core busy during the next one's timing


class Worker:
    """An entry in another process."""

    def __init__(self, job, caches):
        context = torch.multiprocessing.get_context("spawn")
        self.job, (self.pipe, theirs) = job, context.Pipe()
        cache = tempfile.mkdtemp(dir=caches)
        self.process = context.Process(target=_work, args=(job, theirs, cache), daemon=True)
        self.process.start()
        theirs.close()

    def measure(self):
        self.pipe.send("measure")
        return iter(self.pipe.recv, None)


def _rounds(workers, deadline):
    """Groups that are ready, or were by the deadline. The rest stand still meanwhile."""
    while workers:
        ready = [each for each in workers if each.pipe.poll(max(0, deadline - time.monotonic()))]
        workers = [each for each in workers if each not in ready]
        for each in workers:
            os.kill(each.process.pid, signal.SIGSTOP)
        try:
            if ready:
                yield ready
        finally:
            for each in workers:
                os.kill(each.process.pid, signal.SIGCONT)
        deadline = time.monotonic() + 5


class Figures:
    def __init__(self, path):
        self.path, self.began = path, time.monotonic()
        self.tables = collections.defaultdict(lambda: collections.defaultdict(dict))

    def add(self, job, title, column, figure):
        row = f"{job.model}, batch {job.batch}"
        self.tables[title][row][column] = figure
        elapsed = time.monotonic() - self.began
        print(f"[{elapsed:3.0f} s] {row}, {column}: {title}: {figure:.5g}", file=sys.stderr)
        if self.path:
            self.path.write_text(json.dumps(self.tables, indent=1), encoding="utf-8")

    def print_tables(self):
        for title, rows in sorted(self.tables.items()):
            columns = sorted(set().union(*rows.values()), key=str.lower)
            table = Table(["Model", *columns], rows)
            print(f"\n{title}:\n\n{table.head()}")
            for label, row in sorted(rows.items()):
                texts = {k: f"{v:.0f}" if v >= 100 else f"{v:.3g}" for k, v in row.items()}
                print(table.row([label, *(texts.get(column, "") for column in columns)]))


def _error(logits, expected):
    """That of the median token."""
    norm = numpy.linalg.norm
    return float(numpy.median(norm(logits - expected, axis=1) / norm(expected, axis=1)))


def _time_worker(worker, expected, figures):
    """Gives whether it ran to the end, and with eager's logits."""
    job = worker.job
    try:
        logits, seconds, seconds_in_moefuse = worker.pipe.recv()
        error = _error(logits, expected[job._replace(contender=EAGER)])
        figures.add(job, f"{job.task}, relative error of the logits", job.contender, error)
        figures.add(job, f"{job.task}, CPU seconds of the first call", job.contender, seconds)
        if seconds_in_moefuse:
            title = f"{job.task}, % of the first call in `prepare` and moefuse's passes"
            figures.add(job, title, job.contender, 100 * seconds_in_moefuse / seconds)
        for figure in worker.measure():
            figures.add(job, *figure)
    except (EOFError, ConnectionError):  # it has died, and printed why
        return False
    return error < TOLERANCE


def run(eager_jobs, patience, caches, figures):
    """Gives the jobs that failed, or whose logits are not eager's."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    workers = [
        Worker(job._replace(contender=contender), caches)
        for job in eager_jobs
        for contender in contenders.contenders_for(job.task, job.batch)
    ]
    models = dict.fromkeys((job.model, job.depth) for job in eager_jobs)
    weights = {name: contenders.random_weights(name, depth) for name, depth in models}
    for worker in workers:
        worker.pipe.send(weights[worker.job.model])
    entries = [TASKS[job.task](job) for job in eager_jobs]
    expected = {entry.job: entry.warm_up(weights[entry.job.model])[0] for entry in entries}
    failed = []
    for ready in _rounds(workers, figures.began + patience):
        failed += [worker.job for worker in ready if not _time_worker(worker, expected, figures)]
        for worker in ready:
            worker.process.kill()
        for worker in ready:
            worker.process.join()
        for entry in entries:
            for figure in entry.measure():
                figures.add(entry.job, *figure)
        entries.clear()
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--batches", nargs="+", type=int, choices=PREFILL_TOKENS, default=[1, 32])
    parser.add_argument("--depth", type=float, default=0.25, help="the share of the layers to keep")
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for compiles")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timings need a CUDA device, and torch sees none")
    _set_up_process()
    cells = itertools.product(arguments.tasks, arguments.models, arguments.batches)
    jobs = [Job(model, arguments.depth, task, batch, EAGER) for task, model, batch in cells]
    figures = Figures(arguments.json)
    with tempfile.TemporaryDirectory() as caches:
        failed = run(jobs, arguments.patience, caches, figures)
    print(f"{torch.cuda.get_device_name()}, bf16, {arguments.depth:.0%} of each model's layers")
    figures.print_tables()
    if failed:
        sys.exit("These failed, or gave other logits than eager:\n" + "\n".join(map(str, failed)))


if __name__ == "__main__":
    main()
