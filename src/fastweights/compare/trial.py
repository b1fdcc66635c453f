"""A trial: one model, trained on one task at one learning rate and seed, and then scored.

Its result is stored whole as `trials/CHECKSUM.json`. The checksum covers all that the result depends on, and
no name or path. So a changed setting, text or code has another file, and an unchanged one finds its own.
"""

import hashlib
import json
import math
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import nn
from transformers import PreTrainedModel, set_seed

from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import UNREADABLE, Damaged
from fastweights.compare.models import Model
from fastweights.compare.tasks import Part, Task, predictions
from fastweights.ops import workload
from fastweights.ops.losses import cross_entropies
from fastweights.training.loop import MAX_GRADIENT_NORM
from fastweights.training.optimizers import make_optimizer, make_schedule
from fastweights.training.settings import PAPERS_OPTIMIZERS

FORMAT_VERSION = 1
_CURVE_POINTS = 20


class Scores(BaseModel):
    """The mean of the levels' losses, in nats, and the task's metric for each level."""

    model_config = ConfigDict(allow_inf_nan=False)
    loss: float
    levels: dict[str, float]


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


@dataclass(frozen=True)
class Trial:
    model: Model
    task: Task
    learning_rate: float
    seed: int
    out: Path

    @property
    def identity(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.model.identity, "task": self.task.identity}
        # Trials that earlier releases stored under such a name had the paper's settings.
        if self.model.training.get("optimizer", self.task.training.optimizer) in PAPERS_OPTIMIZERS:
            parts["optimizer_defaults"] = 2
        return parts | {"learning_rate": self.learning_rate, "seed": self.seed}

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
                if result.test is None or result.test.levels.keys() == self.task.levels.keys():
                    return result
                raise ValueError
        except UNREADABLE:
            raise Damaged(file, "delete it, and that trial is trained again") from None
        raise InputError(f"{file} is from a later release; upgrade fastweights")

    def run(self, device: torch.device) -> Result:
        """Trains, scores and stores the result.

        Its own size decides on the CPU kernels. So the trials before it, `--jobs` and resuming have no say.
        """
        steps, tokens = self.task.training.steps, self.task.training.batch_tokens
        with workload.planned(steps, steps * tokens, self.model.parameters):
            # The first step in a process loads or compiles kernels, which is no part of a model's seconds.
            predictions(self.model.build().to(device).train(), *self.task.batch(0, 0))[0].sum().backward()
            result = self._result(device)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        content = {"format_version": FORMAT_VERSION, **self.identity, "result": result.model_dump()}
        write_whole(self.file, (json.dumps(content, indent=1) + "\n").encode())
        return result

    def _result(self, device: torch.device) -> Result:
        set_seed(self.seed)
        model = self.model.build().to(device)
        start, processor_start = time.perf_counter(), time.process_time()
        losses = self._train(model)
        pieces = np.array_split(losses, _CURVE_POINTS)
        result = Result(
            losses=[round(piece.mean(), 4) for piece in pieces if piece.size],
            seconds=time.perf_counter() - start,
            processor_seconds=time.process_time() - processor_start,
            device=device.type,
            versions=versions(),
        )
        if len(losses) == self.task.training.steps:
            result.test = self._score(model, "test")
            result.validation = None if self.seed else self._score(model, "validation")
        return result

    def _train(self, model: PreTrainedModel) -> list[float]:
        """Each step's loss, up to the first that is not finite."""
        settings, losses = replace(self.task.training, **self.model.training).as_for_train(), []
        optimizer = make_optimizer(
            settings.optimizer, model.train(), self.learning_rate, settings.weight_decay
        )
        schedule = make_schedule(optimizer, settings, 0)
        for step in range(settings.steps):
            loss = cross_entropies(*predictions(model, *self.task.batch(self.seed, step))).mean()
            if not loss.isfinite():
                break
            losses.append(loss.item())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            schedule.step()
            model.zero_grad()
        return losses

    def _score(self, model: PreTrainedModel, part: Part) -> Scores | None:
        levels = self.task.levels
        losses, scores = zip(
            *(x.score(model.eval(), part, self.task.training) for x in levels.values()), strict=True
        )
        if not math.isfinite(loss := float(np.mean(losses))):
            return None
        return Scores(loss=loss, levels=dict(zip(levels, scores, strict=True)))
