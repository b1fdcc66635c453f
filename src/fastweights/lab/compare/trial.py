"""A trial: one model, trained on one task at one point of its search and one seed, and then scored.

Its result is stored whole as `trials/CHECKSUM.json`. The checksum covers all that the result depends on, and
no name or path. So a changed setting, text or code has another file, and an unchanged one finds its own.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import set_seed

from fastweights.common.integrity import UNREADABLE, Damaged
from fastweights.lab.compare.methods import JOINT, Stage
from fastweights.lab.compare.models import Model
from fastweights.lab.compare.sequences import FINAL, Classes, Sequence
from fastweights.lab.compare.settings import RATE, Part
from fastweights.lab.compare.tasks import ACCURACY, Task, predictions
from fastweights.lab.result_files import versions
from fastweights.lab.training.folder import checksum_of, read_record, write_record
from fastweights.lab.training.loop import Diverged, take_steps
from fastweights.lab.training.optimizers import make_optimizer, make_schedule
from fastweights.lab.training.settings import PAPERS_OPTIMIZERS
from fastweights.models.migration import ON_IF_NEW
from fastweights.ops import workload
from fastweights.ops.losses import cross_entropies

_FORMAT_VERSION = 2
_CURVE_POINTS = 20


class Scores(BaseModel, allow_inf_nan=False):
    """The mean of the levels' losses, in nats, and the task's metric for each level.

    A sequence's `levels` are measures of its `matrix`, and `loss` is its final error rate or bits per byte.
    """

    loss: float
    levels: dict[str, float | None]
    matrix: list[list[float | None]] | None = None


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


def _as_first_released(identity: dict[str, Any], optimizer: str) -> dict[str, Any]:
    """The one migration. Defaults have changed since, and a stored trial must be found only if it had ours.

    So a setting that was then off counts only if it is on, and an optimizer with new defaults is marked.
    """
    if "preset" in (model := identity["model"]):
        settings = {name: x for name, x in model["settings"].items() if x or name not in ON_IF_NEW}
        identity = identity | {"model": model | {"settings": settings}}
    return identity | ({"optimizer_defaults": 2} if optimizer in PAPERS_OPTIMIZERS else {})


class Trial:
    def __init__(self, model: Model, task: Task | Sequence, point: dict, seed: int, out: Path) -> None:
        self.model, self.task, self.point, self.seed = model, task, point, seed
        self.training = replace(task.training, **model.training)
        self.settings = {name: value for name, value in point.items() if name != RATE}
        identity = {"model": model.identity, "task": task.identity, RATE: point.get(RATE), "seed": seed}
        identity |= {"settings": self.settings} if self.settings else {}
        self.identity = _as_first_released(identity, self.training.optimizer)
        self.file = out / "trials" / f"{checksum_of(self.identity)[:24]}.json"

    def stored(self) -> Result | None:
        if not self.file.exists():
            return None
        remedy = "delete it, and that trial is trained again"
        _, content = read_record(self.file, _FORMAT_VERSION, remedy)
        with suppress(*UNREADABLE):
            result = Result.model_validate(content["result"])
            if result.test is None or result.test.levels.keys() == set(self.task.levels):
                return result
        raise Damaged(self.file, remedy)

    def run(self, device: torch.device) -> Result:
        """Trains, scores and stores the result."""
        task, steps, tokens = self.task, self.training.steps, self.training.batch_tokens
        parts: list[Part] = ["test"] if self.seed else ["test", "validation"]
        scores: dict[Any, Any] = {}
        # Its own size decides on the CPU kernels, so earlier trials, --jobs and resuming change nothing.
        with workload.planned(steps, steps * tokens, self.model.identity["parameters"]), suppress(Diverged):
            if not isinstance(task, Classes):
                # A process's first step loads or compiles kernels, which is no part of a model's seconds.
                ids = np.zeros((max(1, tokens // task.length), task.length), np.int64)
                predictions(self.model.build().to(device).train(), ids, ids)[0].sum().backward()
            learner = _Learner(self, device)
            if isinstance(task, Task):
                scores = learner.one_task(task, parts)
            elif task.refits and not self.seed:
                test = learner.in_turn(task, ["test"])
                scores = test | _Learner(self, device).in_turn(task, ["validation"])
            else:
                scores = learner.in_turn(task, parts)
        losses = [round(x.mean(), 4) for x in np.array_split(learner.losses, _CURVE_POINTS) if x.size]
        result = Result(**scores, losses=losses, **learner.seconds, device=device.type, versions=versions())
        self.file.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.file, _FORMAT_VERSION, self.identity | {"result": result.model_dump()})
        return result


class _Learner:
    """A trial's model while it trains, with the losses of its steps and the time that they took."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        self.trial, self.device, self.training = trial, device, trial.training
        self.losses, self.seconds = list[float](), dict[str, Any](seconds=0.0, processor_seconds=0.0)
        set_seed(trial.seed)
        self.model = trial.model.build(**{} if trial.model.method else trial.point).to(device)
        if trial.model.method:
            name, decay = trial.training.optimizer, trial.training.weight_decay
            self.optimizer = make_optimizer(name, self.model, trial.point[RATE], decay)

    def one_task(self, task: Task, parts: list[Part]) -> dict[Part, Scores]:
        def loss(step: int) -> Tensor:
            return cross_entropies(*predictions(self.model, *task.batch(self.trial.seed, step))).mean()

        with self._timing():
            self._train(self.trial.seed, self.training.steps, loss)
        scores = {}
        for part in parts:
            found = {name: x.score(self.model.eval(), part, self.training) for name, x in task.levels.items()}
            mean = _finite(float(np.mean([loss for loss, _ in found.values()])))
            scores[part] = Scores(loss=mean, levels={name: score for name, (_, score) in found.items()})
        return scores

    def in_turn(self, task: Sequence, parts: list[Part]) -> dict[Part, Scores]:
        """Each task has a schedule of its own, and the optimizer keeps its state from one to the next."""
        model, kind, seed = self.model, self.trial.model, self.trial.seed
        course = task.course(kind.tokenizer, seed, task.refits and "validation" not in parts, self.device)
        method = kind.method(**self.trial.settings) if kind.method else None
        everything = list(range(len(task.steps)))
        stages = [everything] if kind.identity["method"] == JOINT else [[place] for place in everything]
        matrices = {part: [course.scores(0, model.eval(), part)] for part in parts}
        for number, places in enumerate(stages):
            met, rng = places[-1] + 1, np.random.default_rng([seed, number, 3])
            draw, predict = partial(course.draw, places, rng), partial(course.predict, met)
            with self._timing():
                if method is None:
                    model.write(*(torch.from_numpy(x).to(self.device) for x in draw(sys.maxsize)))
                else:
                    train = partial(self._train, int(rng.integers(2**32)), sum(task.steps[x] for x in places))
                    last, rows = met == len(everything), course.rows
                    method.learn(Stage(model, self.optimizer, number, last, rows, rng, draw, predict, train))
            for part, matrix in matrices.items():
                matrix.append(course.scores(met, model.eval(), part))
                _finite(sum(filter(None, matrix[-1])))
        scores = {}
        for part, matrix in matrices.items():
            final: Any = (levels := task.measures(matrix, course.weights[part]))[FINAL]
            loss = 1 - final if task.metric == ACCURACY else final
            scores[part] = Scores(loss=loss, levels=levels, matrix=matrix)
        return scores

    def _train(self, seed: int, steps: int, loss: Callable[[int], Tensor]) -> None:
        def backward(step: int) -> None:
            self.losses.append(_finite((value := loss(step)).item()))
            value.backward()

        if steps:
            self.optimizer.zero_grad()  # `DeltaGD` has seen the inputs of any pass since its last step.
            schedule = make_schedule(self.optimizer, self.training.schedule, steps)
            list(take_steps(self.model.train(), schedule, range(steps), (seed, 0), backward))

    @contextmanager
    def _timing(self) -> Iterator[None]:
        start, processor_start = time.perf_counter(), time.process_time()
        try:
            yield
        finally:
            self.seconds["seconds"] += time.perf_counter() - start
            self.seconds["processor_seconds"] += time.process_time() - processor_start


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise Diverged
    return value
