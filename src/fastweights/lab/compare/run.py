"""A comparison from start to end: check every entry, train the trials that are not stored, and report."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, redirect_stderr
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils import logging

from fastweights.common.devices import OUT_OF_MEMORY, failure_of, use_device
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, warn
from fastweights.lab.compare.learners import make_learner
from fastweights.lab.compare.models import check_changes
from fastweights.lab.compare.report import row, write_report
from fastweights.lab.compare.search import Point, Search
from fastweights.lab.compare.sequences import Classes, Domains, Sequence
from fastweights.lab.compare.settings import CLASSES, DOMAINS, RATE, Entry, Settings, prepare_workers
from fastweights.lab.compare.tasks import Task
from fastweights.lab.compare.trial import Result, Trial
from fastweights.lab.result_files import result_folder, versions

_TOO_LARGE = "lower --jobs or --batch-tokens, and run the command again"


class _Job(NamedTuple):
    """A trial by its names, which is all that another process needs to be sent."""

    task: str
    model: str
    point: Point
    seed: int


@contextmanager
def _blaming(flag: str, entry: Entry) -> Iterator[None]:
    """Turns a refusal of `entry`'s settings into one line that names the entry."""
    try:
        yield
    except (ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        remedy = "" if "; " in reason else "; check its settings"
        raise InputError(f"{flag} {entry.name}: {reason}{remedy}") from None


class _Comparison:
    """Every task, and every model as each task needs it, with its search. Making this checks them all."""

    def __init__(self, settings: Settings, out: Path) -> None:
        logging.set_verbosity_error()  # Mamba-2 asks for its GPU kernels, also on a CPU.
        self.out, self.device = out, use_device(settings.device)
        self.tasks, self.models, self.searches = {}, {}, {}
        for entry in settings.tasks:
            with _blaming("--task", entry):
                kind: Any = {DOMAINS: Domains, CLASSES: Classes}.get(entry.kind, Task)
                self.tasks[entry.name] = kind(entry, settings.training, out)
        for entry, (name, task) in product(settings.models, self.tasks.items()):
            with _blaming("--model", entry):
                model = self.models[name, entry.name] = make_learner(entry, settings, task)
                model.check_own_code()
            self.searches[name, entry.name] = Search(model.axes, settings.widen, settings.seeds)
        check_changes(settings)
        for (task_name, name), model in self.models.items():
            task = self.tasks[task_name]
            if not isinstance(task, Classes) and task.length <= (chunk := model.block_size()):
                effect = f"its memory does nothing in {task_name}'s shortest samples"
                warn(f"{name} steps once in {chunk} tokens, so {effect}; lower chunk_size")

    def trial(self, job: _Job) -> Trial:
        model = self.models[job.task, job.model]
        return Trial(model, self.tasks[job.task], dict(job.point), job.seed, self.out)

    def due(self) -> list[_Job]:
        """Takes in the stored trials, and gives those that can start. Seed 0 of everything comes first."""
        jobs = []
        for names, search in self.searches.items():
            while found := {
                key: result for key in search.missing() if (result := self.trial(_Job(*names, *key)).stored())
            }:
                search.results |= found
            jobs += [_Job(*names, *key) for key in search.missing()]
        return sorted(jobs, key=lambda job: job.seed)

    def run(self, job: _Job) -> Result:
        try:
            return self.trial(job).run(self.device)
        except RuntimeError as error:
            if failure_of(error) != OUT_OF_MEMORY:
                raise
            raise InputError(f"{job.model} does not fit in memory on {job.task}; {_TOO_LARGE}") from None


def compare(settings: Settings, out: Path) -> None:
    """Prints the tables, and writes `compare.json`, `compare.md` and `compare.png` to `out`."""
    searches = (comparison := _Comparison(settings, out)).searches
    with result_folder(out):
        comparison.due()
        if stored := [result for search in searches.values() for result in search.results.values()]:
            print(f"Reusing {len(stored)} finished trials.", file=sys.stderr)
        if any(result.versions != versions() for result in stored):
            warn(f"some are from other versions of the libraries; delete {out / 'trials'} to redo them")
        finished = _in_turn(comparison) if settings.jobs == 1 else _at_once(comparison, settings)
        for number, (job, result) in enumerate(finished, len(stored) + 1):
            searches[job.task, job.model].results[job.point, job.seed] = result
            total = sum(len(x.points) + x.seeds - 1 for x in searches.values())  # Widening may add to this.
            described = _described(job, comparison.tasks[job.task], result)
            print(f"{number}/{total} {escaped(described)}", file=sys.stderr, flush=True)

    tables = []
    for name, task in comparison.tasks.items():
        rows = [row(key[1], x, task, searches[key]) for key, x in comparison.models.items() if key[0] == name]
        order = {} if isinstance(task, Task) else {"sequence": task.names}
        tables.append({"name": name, "metric": task.metric, **task.identity, **order, "models": rows})
    write_report(out, tables, settings.seeds)


def _described(job: _Job, task: Task | Sequence, result: Result) -> str:
    # The test scores are left out, so that watching a search cannot tune on them.
    outcome = [f"training loss {loss:.3f}" for loss in result.losses[-1:]]
    measure = "error rate" if isinstance(task, Classes) else "loss"
    outcome += [f"validation {measure} {result.validation.loss:.3f}"] if result.validation else []
    point = "".join(f", {'rate' if name == RATE else name} {value}" for name, value in job.point)
    said = "diverged" if result.test is None else ", ".join(outcome) or "done"
    return f"{job.model} on {job.task}{point}, seed {job.seed}: {said} ({result.cost:.0f} s)"


def _in_turn(comparison: _Comparison) -> Iterator[tuple[_Job, Result]]:
    while jobs := comparison.due():
        yield jobs[0], comparison.run(jobs[0])


def _at_once(comparison: _Comparison, settings: Settings) -> Iterator[tuple[_Job, Result]]:
    running: dict[Future[Result], _Job] = {}
    context, out = prepare_workers(), comparison.out
    # Closing `alive` ends the workers, and so does the death of this process.
    lifeline, alive = context.Pipe(duplex=False)
    with ProcessPoolExecutor(settings.jobs, context, _start_worker, (settings, out, lifeline)) as pool:
        try:
            while (jobs := [job for job in comparison.due() if job not in running.values()]) or running:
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
