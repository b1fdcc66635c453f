"""A run's scores on its held-out text, while it trains and at its end, and its curves.

Text is scored in bits per byte, which is comparable across tokenizers, and a recall task by its share of
right answers. Only the first process scores, and with a plain copy of the model. So validation cannot touch
what training depends on: a sharded model's state, an optimizer's hooks or the random numbers. A run with
a base is never sharded, and scores the model that it trains, as a second base might not fit in memory.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweights.common.errors import FailedRun
from fastweights.common.terminal import progress_bars
from fastweights.lab.samples.corpus import document_positions
from fastweights.lab.samples.haystack import Haystack
from fastweights.lab.scoring import Scorer, state_is_bounded
from fastweights.lab.training.checkpoints import Progress
from fastweights.lab.training.prepared import Prepared
from fastweights.lab.training.processes import Trained
from fastweights.lab.training.settings import TEXT
from fastweights.layers.base import has_writes, writes_disabled
from fastweights.ops.losses import cross_entropies

_PIECE_TOKENS = 2048
_RECALL_SAMPLES, _MOST_ROWS = 50, 10


class Scoring:
    """Scores `model` on the held-out part of a run."""

    def __init__(self, run: Prepared, model: Trained) -> None:
        self.model, self.settings, self.device = model, run.settings, run.processes.device
        self.tokens, self.bytes, self.seed = run.held_out, run.plan.held_out_bytes, run.settings.seed
        self.tasks, self.haystack = run.tasks(held_out=True), Haystack(self.tokens.mapped(), run.tokenizer)
        self.length = self.settings.length * self.settings.carry  # of the longest sample in training
        # No more than one process trains on, as those are known to fit.
        self.rows = min(_MOST_ROWS, self.settings.batch_size // run.processes.count)

    def validate(self, weights: Mapping[str, Any]) -> dict[str, float]:
        """`bits_per_byte` and each `recall/TASK` of these `weights`, on the same few samples each time."""
        count = max(1, self.settings.validation_tokens // self.length)
        home, training = self.model.device, self.model.training
        self.model.load_state_dict(weights)
        self.model.to(self.device).eval()
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type):
            scores = {"bits_per_byte": self._bits_in_samples(count)} if TEXT in self.settings.tasks else {}
            recall = self._recall(min(count, _RECALL_SAMPLES))
        self.model.to(home).train(training)
        return scores | {f"recall/{task}": share for task, share in recall.items()}

    def final(self) -> dict[str, Any]:
        """`bits_per_byte` and `recall`, and each `_without_writes`. None is where there is none to score."""
        self.model.to(self.device).eval()
        scores = self._with_control("bits_per_byte", self._bits_in_stream, TEXT in self.settings.tasks)
        scores |= self._with_control("recall", partial(self._recall, _RECALL_SAMPLES, True), bool(self.tasks))
        # The loop checks the loss before each update, so it cannot see if the last update diverged.
        loss = scores["bits_per_byte"] or self._nats([self.tokens.read(0, self.settings.length)[None]])
        if not math.isfinite(loss):
            raise FailedRun(f"the held-out loss is {loss}; start anew with a lower --learning-rate")
        return scores

    def _with_control(self, name: str, score: Callable[[], Any], applies: bool) -> dict[str, Any]:
        writing, not_writing = score() if applies else None, None
        if applies and has_writes(self.model):
            with writes_disabled(self.model):
                not_writing = score()
        return {name: writing, f"{name}_without_writes": not_writing}

    def _recall(self, count: int, shown: bool = False) -> dict[str, float]:
        bars = progress_bars(transient=True)
        with bars if shown else nullcontext():
            bar = bars.add_task("Scoring", total=len(self.tasks) * self.length * count)
            scorer = Scorer(self.model, self.haystack, self.seed, self.rows, partial(bars.advance, bar))
            return {name: fmean(scorer.score(task, self.length, count)) for name, task in self.tasks.items()}

    def _bits_in_stream(self) -> float:
        """Per byte of all the text, with each document read as one stream.

        Full attention would grow without bound, so such a model starts afresh every `--length` tokens.
        """
        bounded = bool(self.settings.base) or state_is_bounded(self.model)
        size = _PIECE_TOKENS if bounded else self.settings.length
        with progress_bars(transient=True) as bars:
            starts = bars.track(range(0, len(self.tokens) - 1, size), description="Scoring")
            nats = self._nats((self.tokens.read(start, size + 1)[None] for start in starts), carry=bounded)
        return nats / math.log(2) / self.bytes

    def _bits_in_samples(self, count: int) -> float:
        """Per byte of `count` samples that are spread evenly, and read as those of training are."""
        targets, size = len(self.tokens) - 1, self.settings.length
        length, nats = min(self.length, targets), 0.0
        starts = np.linspace(0, targets - length, min(count, targets // length), dtype=int)
        for rows in np.split(starts, range(self.rows, len(starts), self.rows)):
            ids = torch.stack([self.tokens.read(start, length + 1) for start in rows])
            nats += self._nats(ids[:, start : start + size + 1] for start in range(0, length, size))
        # The samples are taken to have as many bytes to a token as the whole text has.
        return nats / math.log(2) / (len(starts) * length * self.bytes / targets)

    @torch.no_grad()
    def _nats(self, pieces: Iterable[Tensor], carry: bool = True) -> float:
        """The summed loss on `pieces` `[rows, time]`. The last token of each is the first of the next."""
        nats, cache, separator = 0.0, None, self.tokens.separator
        for piece in pieces:
            ids, targets = piece[:, :-1].to(self.device), piece[:, 1:].flatten().to(self.device)
            positions = document_positions(ids, separator)
            output = self.model(ids, cache=cache, position_ids=positions, use_cache=carry)
            cache, losses = output.cache, cross_entropies(output.logits.flatten(0, 1), targets)
            nats += losses[targets != separator].sum().item()  # A separator is not text, so it costs nothing.
        return nats


def curves(progress: Progress, scale: float) -> dict[str, Any]:
    """The curves of `metrics.json`, as pairs of step and value. `scale` is the run's `loss_scale`."""

    def curve(entries: list[dict[str, float]], name: str, scale: float = 1) -> list[tuple[float, float]]:
        return [(entry["step"], entry[name] * scale) for entry in entries if name in entry]

    log, validations = progress.log_history, progress.validations
    tasks = dict.fromkeys(name for entry in validations for name in entry if name.startswith("recall/"))
    return {
        "training_bits_per_byte": curve(log, "loss", scale),
        "training_answer_loss": curve(log, "answer_loss"),
        "validation_bits_per_byte": curve(validations, "bits_per_byte"),
        "validation_recall": {name.removeprefix("recall/"): curve(validations, name) for name in tasks},
    }


def progress_of(metrics: dict[str, Any], step: int, scale: float) -> Progress:
    """The inverse of `curves`, for a run that finished at `step` and kept no checkpoint."""

    def entries(named: dict[str, list]) -> list[dict[str, float]]:
        by_step: dict[int, dict[str, float]] = {}
        for name, curve in named.items():
            for at, value in curve:
                by_step.setdefault(at, {"step": at})[name] = value
        return [by_step[at] for at in sorted(by_step) if at <= step]

    losses = [(at, bits / scale) for at, bits in metrics["training_bits_per_byte"]]
    recall = {f"recall/{task}": curve for task, curve in metrics["validation_recall"].items()}
    return Progress(
        step,
        log_history=entries({"loss": losses, "answer_loss": metrics["training_answer_loss"]}),
        validations=entries({"bits_per_byte": metrics["validation_bits_per_byte"], **recall}),
    )
