"""A comparison from start to end: check every entry, train the trials that are not stored, and report."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import redirect_stderr
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.utils import logging

from fastweights.common.devices import OUT_OF_MEMORY, failure_of, use_device
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, warn
from fastweights.lab.compare.learners import make_learner
from fastweights.lab.compare.models import check_changes
from fastweights.lab.compare.report import row, write_report
from fastweights.lab.compare.search import Point, Search
from fastweights.lab.compare.sequences import Domains, Sequence, make_sequence
from fastweights.lab.compare.settings import CLASSES, DOMAINS, RATE, Settings, blaming, prepare_workers
from fastweights.lab.compare.tasks import ACCURACY, Task, make_task
from fastweights.lab.compare.trial import Result, Trial, versions
from fastweights.lab.result_files import result_folder

_TOO_LARGE = "lower --jobs or --batch-tokens, and run the command again"


class _Job(NamedTuple):
    """A trial by its names, which is all that another process needs to be sent."""

    task: str
    model: str
    point: Point
    seed: int


class _Comparison:
    """Every task, and every model as each task needs it. Making this checks them all."""

    def __init__(self, settings: Settings, out: Path) -> None:
        logging.set_verbosity_error()  # Mamba-2 asks for its GPU kernels, also on a CPU.
        self.out, self.device = out, use_device(settings.device)
        self.tasks: dict[str, Task | Sequence] = {}
        for entry in settings.tasks:
            with blaming("--task", entry):
                make = make_sequence if entry.kind in (DOMAINS, CLASSES) else make_task
                self.tasks[entry.name] = make(entry, settings.training, out)
        self.models = {}
        for entry, (name, task) in product(settings.models, self.tasks.items()):
            with blaming("--model", entry):
                self.models[name, entry.name] = make_learner(entry, settings, task)
                self.models[name, entry.name].check_own_code()
        check_changes(settings)
        for (task_name, name), model in self.models.items():
            if isinstance(task := self.tasks[task_name], Task | Domains) and task.length <= (
                chunk := model.block_size()
            ):
                warn(
                    f"{name} steps once in {chunk} tokens, so its memory does nothing in {task_name}'s "
                    "shortest samples; lower chunk_size"
                )

    def trial(self, job: _Job) -> Trial:
        return Trial(
            self.models[job.task, job.model], self.tasks[job.task], dict(job.point), job.seed, self.out
        )

    def run(self, job: _Job) -> Result:
        try:
            return self.trial(job).run(self.device)
        except RuntimeError as error:
            if failure_of(error) != OUT_OF_MEMORY:
                raise
            raise InputError(f"{job.model} does not fit in memory on {job.task}; {_TOO_LARGE}") from None


def compare(settings: Settings, out: Path) -> None:
    """Prints the tables, and writes `compare.json`, `compare.md` and `compare.png` to `out`."""
    comparison = _Comparison(settings, out)
    searches = {
        names: Search(x.axes, settings.widen, settings.seeds) for names, x in comparison.models.items()
    }

    def due() -> list[_Job]:
        """The trials that can start and are not stored. Seed 0 of everything comes first."""
        jobs = []
        for names, search in searches.items():
            while found := {
                key: result
                for key in search.missing()
                if (result := comparison.trial(_Job(*names, *key)).stored()) is not None
            }:
                search.results |= found
            jobs += [_Job(*names, *key) for key in search.missing()]
        return sorted(jobs, key=lambda job: job.seed)

    with result_folder(out):
        due()
        stored = [result for search in searches.values() for result in search.results.values()]
        if stored:
            print(f"Reusing {len(stored)} finished trials.", file=sys.stderr)
        if any(result.versions != versions() for result in stored):
            warn(
                f"some are from other versions of the libraries; delete {out / 'trials'} to train them again"
            )

        finished = _in_turn(comparison, due) if settings.jobs == 1 else _at_once(settings, out, due)
        for number, (job, result) in enumerate(finished, len(stored) + 1):
            searches[job.task, job.model].results[job.point, job.seed] = result
            # Widening may add to this.
            total = sum(len(search.points) + search.seeds - 1 for search in searches.values())
            described = _described(job, comparison.tasks[job.task], result)
            print(f"{number}/{total} {escaped(described)}", file=sys.stderr, flush=True)

    tables = []
    for name, task in comparison.tasks.items():
        rows = [
            row(x.name, comparison.models[name, x.name], task, searches[name, x.name])
            for x in settings.models
        ]
        order = {"sequence": task.names} if isinstance(task, Sequence) else {}
        tables.append({"name": name, "metric": task.metric, **task.identity, **order, "models": rows})
    write_report(out, tables, settings.seeds)


def _described(job: _Job, task: Task | Sequence, result: Result) -> str:
    # The test scores are left out, so that watching a search cannot tune on them.
    outcome = [f"training loss {loss:.3f}" for loss in result.losses[-1:]]
    measure = "error rate" if isinstance(task, Sequence) and task.metric == ACCURACY else "loss"
    outcome += [f"validation {measure} {result.validation.loss:.3f}"] if result.validation else []
    point = "".join(f", {'rate' if name == RATE else name} {value}" for name, value in job.point)
    said = "diverged" if result.test is None else ", ".join(outcome) or "done"
    return f"{job.model} on {job.task}{point}, seed {job.seed}: {said} ({result.cost:.0f} s)"


def _in_turn(comparison: _Comparison, due: Callable[[], list[_Job]]) -> Iterator[tuple[_Job, Result]]:
    while jobs := due():
        yield jobs[0], comparison.run(jobs[0])


def _at_once(settings: Settings, out: Path, due: Callable[[], list[_Job]]) -> Iterator[tuple[_Job, Result]]:
    running: dict[Future[Result], _Job] = {}
    context = prepare_workers()
    # Closing `alive` ends the workers, and so does the death of this process.
    lifeline, alive = context.Pipe(duplex=False)
    with ProcessPoolExecutor(settings.jobs, context, _start_worker, (settings, out, lifeline)) as pool:
        try:
            while (jobs := [job for job in due() if job not in running.values()]) or running:
                running |= {pool.submit(_work, job): job for job in jobs[: settings.jobs - len(running)]}
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        except BrokenExecutor:
            raise InputError(f"a job was killed, perhaps for lack of memory; {_TOO_LARGE}") from None
        finally:
            if running:
                alive.close()


_workers_comparison: _Comparison


def _start_worker(settings: Settings, out: Path, lifeline: Connection) -> None:
    """A worker loads the code and the text for itself, so a result is stored under what it was made from."""
    global _workers_comparison

    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    with redirect_stderr(io.StringIO()):  # The first process has given any warning already.
        _workers_comparison = _Comparison(settings, out)


def _work(job: _Job) -> Result:
    return _workers_comparison.run(job)
