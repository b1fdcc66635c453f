"""Exact answers by task and length, which `needle`, `babilong` and the demo share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.data.haystack import Haystack, Scorer
from fastweights.data.tasks import Task
from fastweights.evals.help_text import help_text
from fastweights.evals.results import Z_95
from fastweights.evals.settings import RecallSettings, Texts
from fastweights.evals.subject import Subject
from fastweights.models.config import Config
from fastweights.pretrained.loading import encode

DEPTH_BANDS = 5
_ROWS = 10
_HAYSTACK_TOKENS = range(256, 2**24)


@dataclass(frozen=True)
class Score:
    """Whether each sample of a task and length was answered, in order of depth."""

    task: str
    length: int
    answered: list[bool]

    @property
    def accuracy(self) -> float:
        return sum(self.answered) / len(self.answered)

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which holds at 0% and 100% too."""
        n, p = len(self.answered), self.accuracy
        centre, radius = p + Z_95**2 / (2 * n), Z_95 * math.sqrt(p * (1 - p) / n + (Z_95 / (2 * n)) ** 2)
        low, high = ((centre + sign * radius) / (1 + Z_95**2 / n) for sign in (-1, 1))
        return min(max(low, 0.0), p), max(min(high, 1.0), p)

    def by_depth(self) -> list[float]:
        """The accuracy in each fifth of the haystack; NaN where no sample fell."""
        bands = np.minimum(np.linspace(0, DEPTH_BANDS, len(self.answered)).astype(int), DEPTH_BANDS - 1)
        groups = (np.array(self.answered)[bands == band] for band in range(DEPTH_BANDS))
        return [float(group.mean()) if len(group) else math.nan for group in groups]

    def as_json(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "length": self.length,
            "samples": len(self.answered),
            "accuracy": self.accuracy,
            "interval": self.interval(),
            "answered": "".join(str(int(answer)) for answer in self.answered),
        }


def score_recall(subject: Subject, tasks: dict[str, Task], settings: RecallSettings) -> list[Score]:
    haystack = Haystack(_haystack_ids(subject, settings.haystack), subject.tokenizer)
    for name, task in tasks.items():
        haystack.check_fits(name, task, min(settings.lengths))
    config = subject.model.config
    rows = settings.batch_size or (_ROWS if isinstance(config, Config) and config._state_is_bounded() else 1)
    with progress_bars() as bars:
        bar = bars.add_task("Asking", total=len(tasks) * sum(settings.lengths) * settings.samples)
        advance = partial(bars.advance, bar)
        scorer = Scorer(subject.model, haystack, settings.seed, rows, advance, subject.window)
        return [
            Score(name, length, scorer.score(task, length, settings.samples))
            for name, task in tasks.items()
            for length in settings.lengths
        ]


def recall_table(scores: list[Score], subject: Subject, by_depth: bool) -> str:
    width = max(len(score.task) for score in scores)
    depths = "   by fifth of the depth, from the start" if by_depth else ""
    lines = [f"{'':{width}}{'tokens':>12}{'exact':>7}{'95% interval':>14}{depths}"]
    for score in scores:
        low, high = score.interval()
        shares = [f"{'-' if math.isnan(x) else f'{x:.0%}':>7}" for x in score.by_depth()] if by_depth else []
        interval = f"{low:.0%} to {high:.0%}"
        lines.append(
            f"{score.task:{width}}{score.length:12,}{score.accuracy:7.0%}{interval:>14}{''.join(shares)}"
        )
    if subject.window and subject.window < max(score.length for score in scores):
        lines.append(f"The model saw only the last {subject.window:,} tokens of longer samples.")
    return "\n".join(lines)


def _haystack_ids(subject: Subject, texts: Texts) -> np.ndarray:
    pieces: Iterator[str] = (p.text for p in texts.pieces()) if texts.paths else iter([help_text("test")])
    parts, size = [], 0
    while size < _HAYSTACK_TOKENS.stop and (text := next(pieces, None)) is not None:
        parts.append(np.array(encode(subject.tokenizer, text), np.int32))
        size += len(parts[-1])
    if size < _HAYSTACK_TOKENS.start:
        raise InputError(f"the haystack has {size} tokens; give --haystack {_HAYSTACK_TOKENS.start} or more")
    return np.concatenate(parts)
