"""A trial: one model, trained on one task at one point of its search and one seed, and then scored.

Its result is stored whole as `trials/CHECKSUM.json`. The checksum covers all that the result depends on, and
no name or path. So a changed setting, text or code has another file, and an unchanged one finds its own.
"""

import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import set_seed

from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import UNREADABLE, Damaged
from fastweights.lab.compare.methods import JOINT, Stage
from fastweights.lab.compare.models import Model
from fastweights.lab.compare.sequences import FINAL, Domains, Matrix, Sequence
from fastweights.lab.compare.settings import RATE, Part, Training
from fastweights.lab.compare.tasks import ACCURACY, Task, predictions
from fastweights.lab.training.loop import Diverged, take_steps
from fastweights.lab.training.optimizers import make_optimizer, make_schedule
from fastweights.lab.training.settings import PAPERS_OPTIMIZERS
from fastweights.ops import workload
from fastweights.ops.losses import cross_entropies

FORMAT_VERSION = 2
_CURVE_POINTS = 20


class Scores(BaseModel):
    """The mean of the levels' losses, in nats, and the task's metric for each level.

    A sequence's `levels` are measures of its `matrix`, and `loss` is its final error rate or bits per byte.
    """

    model_config = ConfigDict(allow_inf_nan=False)
    loss: float
    levels: dict[str, float | None]
    matrix: Matrix | None = None


class Result(BaseModel):
    """A trial that diverged has no scores. Only seed 0, which chooses the rate, has `validation`."""

    validation: Scores | None = None
    test: Scores | None = None
    losses: list[float]  # in training, each the mean of a twentieth of the steps
    seconds: float
    processor_seconds: float
    device: str
    versions: dict[str, str]

    @property
    def cost(self) -> float:
        """The seconds of training. On a CPU they are the processor's, which other programs do not add to."""
        return self.processor_seconds if self.device == "cpu" else self.seconds


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("fastweights", "torch", "transformers")}


class _Log:
    """The losses of a trial's steps, and the time that it has trained."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds = self.processor_seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        start, processor_start = time.perf_counter(), time.process_time()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start
            self.processor_seconds += time.process_time() - processor_start


@dataclass(frozen=True)
class Trial:
    model: Model
    task: Task | Sequence
    point: dict[str, Any]
    seed: int
    out: Path

    @property
    def identity(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.model.identity, "task": self.task.identity}
        # Trials that earlier releases stored under such a name had the paper's settings.
        if self.model.training.get("optimizer", self.task.training.optimizer) in PAPERS_OPTIMIZERS:
            parts["optimizer_defaults"] = 2
        if self._others:
            parts["settings"] = self._others
        return parts | {RATE: self.point.get(RATE), "seed": self.seed}

    @property
    def _others(self) -> dict[str, Any]:
        return {name: value for name, value in self.point.items() if name != RATE}

    @property
    def file(self) -> Path:
        checksum = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()
        return self.out / "trials" / f"{checksum[:24]}.json"

    def stored(self) -> Result | None:
        if not (file := self.file).exists():
            return None
        try:
            content = json.loads(file.read_bytes())
            if content["format_version"] <= FORMAT_VERSION:
                result = Result.model_validate(content["result"])
                if result.test is None or result.test.levels.keys() == set(self.task.levels):
                    return result
                raise ValueError
        except UNREADABLE:
            raise Damaged(file, "delete it, and that trial is trained again") from None
        raise InputError(f"{file} is from a later release; upgrade fastweights")

    def run(self, device: torch.device) -> Result:
        """Trains, scores and stores the result.

        Its own size decides on the CPU kernels. So the trials before it, `--jobs` and resuming have no say.
        """
        training, log = replace(self.task.training, **self.model.training), _Log()
        parts: list[Part] = ["test"] if self.seed else ["test", "validation"]
        scores: dict[Any, Scores] = {}
        with (
            workload.planned(training.steps, training.steps * training.batch_tokens, self.model.parameters),
            suppress(Diverged),
        ):
            if isinstance(self.task, Task | Domains):
                # A process's first step loads or compiles kernels, which is no part of a model's seconds.
                rows = max(1, training.batch_tokens // self.task.length)
                ids = np.zeros((rows, self.task.length), np.int64)
                predictions(self.model.build().to(device).train(), ids, ids)[0].sum().backward()
            if isinstance(self.task, Task):
                scores = self._one_task(self.task, training, parts, device, log)
            elif self.task.refits and not self.seed:
                test = self._in_turn(self.task, training, ["test"], device, log)
                scores = test | self._in_turn(self.task, training, ["validation"], device, _Log())
            else:
                scores = self._in_turn(self.task, training, parts, device, log)
        result = Result(
            **scores,
            losses=[
                round(piece.mean(), 4) for piece in np.array_split(log.losses, _CURVE_POINTS) if piece.size
            ],
            seconds=log.seconds,
            processor_seconds=log.processor_seconds,
            device=device.type,
            versions=versions(),
        )
        self.file.parent.mkdir(parents=True, exist_ok=True)
        content = {"format_version": FORMAT_VERSION, **self.identity, "result": result.model_dump()}
        write_whole(self.file, (json.dumps(content, indent=1) + "\n").encode())
        return result

    def _one_task(
        self, task: Task, training: Training, parts: list[Part], device: torch.device, log: _Log
    ) -> dict[Part, Scores]:
        def loss(step: int) -> Tensor:
            return cross_entropies(*predictions(model, *task.batch(self.seed, step))).mean()

        model, optimizer = self._start(training, device)
        with log.timing():
            _train(model, optimizer, training, self.seed, log, training.steps, loss)
        scores = {}
        for part in parts:
            losses, levels = zip(
                *(x.score(model.eval(), part, training) for x in task.levels.values()), strict=True
            )
            _check_finite(mean := float(np.mean(losses)))
            scores[part] = Scores(loss=mean, levels=dict(zip(task.levels, levels, strict=True)))
        return scores

    def _in_turn(
        self, task: Sequence, training: Training, parts: list[Part], device: torch.device, log: _Log
    ) -> dict[Part, Scores]:
        """Each task has a schedule of its own, and the optimizer keeps its state from one to the next."""
        course = task.course(self.model.tokenizer, self.seed, task.refits and "validation" not in parts)
        model, optimizer = self._start(training, device)
        method = self.model.method(**self._others) if self.model.method else None
        places = list(range(len(task.steps)))
        stages = [places] if self.model.identity["method"] == JOINT else [[place] for place in places]
        matrices = {part: [course.scores(0, model.eval(), part)] for part in parts}
        for number, tasks in enumerate(stages):
            met, rng = tasks[-1] + 1, np.random.default_rng([self.seed, number, 3])
            draw, steps = partial(course.draw, tasks, rng), sum(task.steps[x] for x in tasks)
            with log.timing():
                if method is None:
                    model.write(*(torch.from_numpy(x).to(device) for x in draw(sys.maxsize)))
                else:
                    train = partial(_train, model, optimizer, training, int(rng.integers(2**32)), log, steps)
                    is_last, predict = tasks is stages[-1], partial(course.predict, met)
                    stage = Stage(model, optimizer, number, is_last, course.rows, rng, draw, predict, train)
                    method.learn(stage)
            for part, matrix in matrices.items():
                matrix.append(course.scores(met, model.eval(), part))
                _check_finite(sum(filter(None, matrix[-1])))
        scores = {}
        for part, matrix in matrices.items():
            final: Any = (levels := task.measures(matrix, course.weights(part)))[FINAL]
            scores[part] = Scores(
                loss=1 - final if task.metric == ACCURACY else final, levels=levels, matrix=matrix
            )
        return scores

    def _start(self, training: Training, device: torch.device) -> tuple[Any, Any]:
        """The untrained model, and its optimizer if it takes steps."""
        set_seed(self.seed)
        if self.model.method is None:
            return self.model.build(**self.point).to(device), None
        model = self.model.build().to(device)
        return model, make_optimizer(training.optimizer, model, self.point[RATE], training.weight_decay)


def _train(
    model: nn.Module,
    optimizer: Optimizer,
    training: Training,
    seed: int,
    log: _Log,
    steps: int,
    loss: Callable[[int], Tensor],
) -> None:
    def backward(step: int) -> float:
        _check_finite(number := (value := loss(step)).item())
        value.backward()
        return number

    if steps:
        optimizer.zero_grad()  # `DeltaGD` has seen the inputs of any backward pass since its last step.
        schedule = make_schedule(optimizer, training.schedule, steps)
        for value in take_steps(model.train(), optimizer, schedule, range(steps), (seed, 0), backward):
            log.losses.append(value)


def _check_finite(value: float) -> None:
    if not math.isfinite(value):
        raise Diverged
