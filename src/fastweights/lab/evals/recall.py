"""`fastweights eval needle` and `eval babilong`: does a model recall facts from far back in a long text?

Both hide facts in filler text (the haystack), end the sample with a question, and count the exact answers at
each length. In `needle` the fact is one value, such as a pass key, and its depth runs from the start of the
text (0%) to the end (100%). In `babilong` the facts are those of a bAbI story. The demo scores its two models
with the same functions.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars, table_lines
from fastweights.data.documents import Texts
from fastweights.data.problems import Task
from fastweights.lab.evals.model import EvaluatedModel, ModelChoice, planned_reading
from fastweights.lab.evals.results import Z_95, write_results
from fastweights.lab.result_files import result_folder
from fastweights.lab.samples.haystack import Haystack, Scorer
from fastweights.lab.samples.tasks import Stories
from fastweights.pretrained.loading import encode

DEPTH_BANDS = 5
_DEPTH_LABELS = [f"{band / DEPTH_BANDS:.0%}–{(band + 1) / DEPTH_BANDS:.0%}" for band in range(DEPTH_BANDS)]
_DEFAULT_BATCH_SIZE = 10  # for a model whose state does not grow with the text; any other reads one sample
_MIN_HAYSTACK_TOKENS, _MAX_HAYSTACK_TOKENS = 256, 2**24
_HELP_SPLITS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}
_HEAT_MAPS_IN_A_ROW = 3


@dataclass(frozen=True, kw_only=True)
class RecallSettings:
    """Which samples to ask. Result files store these fields under their names."""

    tasks: list[str]
    lengths: list[int]
    samples: int  # of each task at each length
    haystack: Texts  # With no paths, the filler is `help_text("test")`.
    batch_size: int | None
    seed: int


@dataclass(frozen=True)
class Score:
    """The samples of one task and length, in order of depth.

    Each is True or False if its answer must be exact, and otherwise the share of its values that was found.
    """

    task: str
    length: int
    answered: list[float]

    @property
    def is_exact(self) -> bool:
        return all(isinstance(answer, bool) for answer in self.answered)

    @property
    def accuracy(self) -> float:
        return sum(self.answered) / len(self.answered)

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval. Unlike the normal approximation, it does not collapse at 0% or 100%.

        Shares vary no more than right-or-wrong answers of the same mean, so for them it is on the wide side.
        """
        n, p = len(self.answered), self.accuracy
        centre, radius = p + Z_95**2 / (2 * n), Z_95 * math.sqrt(p * (1 - p) / n + (Z_95 / (2 * n)) ** 2)
        low, high = ((centre + sign * radius) / (1 + Z_95**2 / n) for sign in (-1, 1))
        # Rounding must not leave the accuracy outside its interval, or the interval outside [0, 1].
        return min(max(low, 0.0), p), max(min(high, 1.0), p)

    def by_depth(self) -> list[float]:
        """The accuracy with the needle in each fifth of the haystack; NaN for a fifth that had no sample."""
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
            **({} if self.is_exact else {"found": self.answered}),
        }


def run_needle(choice: ModelChoice, tasks: Mapping[str, Task], settings: RecallSettings, out: Path) -> None:
    """Prints the accuracy by length and depth, and writes `needle.json` and `needle.png` to `out`."""
    evaluated = EvaluatedModel.load(choice)
    with result_folder(out):
        scores = score_recall(evaluated, tasks, settings)
    print(recall_table(scores, evaluated.window, by_depth=True))
    content = {"settings": asdict(settings), "scores": [score.as_json() for score in scores]}
    write_results(out, "needle", content, heat_maps(_by_task(scores)), evaluated=evaluated)


def run_babilong(choice: ModelChoice, settings: RecallSettings, babi: Path | None, out: Path) -> None:
    """Prints the accuracy by length, and writes `babilong.json` and `babilong.png` to `out`."""
    tasks = {name: Stories.read(babi, name, "test") for name in settings.tasks}
    evaluated = EvaluatedModel.load(choice)
    with result_folder(out):
        scores = score_recall(evaluated, tasks, settings)
    print(recall_table(scores, evaluated.window, by_depth=False))
    chance = {name: stories.chance() for name, stories in tasks.items()}
    print("The commonest answer scores", ", ".join(f"{x:.0%} on {name}" for name, x in chance.items()))
    content = {
        "settings": asdict(settings) | {"babi": str(babi)},
        "chance": chance,
        "scores": [score.as_json() for score in scores],
    }
    write_results(out, "babilong", content, _accuracy_curves(scores, settings.lengths), evaluated=evaluated)


def score_recall(
    evaluated: EvaluatedModel, tasks: Mapping[str, Task], settings: RecallSettings
) -> list[Score]:
    """A score for each task at each length, the first task's first."""
    haystack = Haystack(_haystack_ids(evaluated, settings.haystack), evaluated.tokenizer)
    for name, task in tasks.items():
        haystack.check_fits(name, task, min(settings.lengths))
    batch_size = settings.batch_size or (_DEFAULT_BATCH_SIZE if evaluated.state_is_bounded() else 1)
    tokens = len(tasks) * sum(settings.lengths) * settings.samples
    batches = len(tasks) * len(settings.lengths) * math.ceil(settings.samples / batch_size)
    with planned_reading(evaluated.model, tokens, batches), progress_bars() as bars:
        bar = bars.add_task("Asking", total=tokens)
        advance = partial(bars.advance, bar)
        scorer = Scorer(evaluated.model, haystack, settings.seed, batch_size, advance, evaluated.window)
        return [
            Score(name, length, scorer.score(task, length, settings.samples))
            for name, task in tasks.items()
            for length in settings.lengths
        ]


def _haystack_ids(evaluated: EvaluatedModel, texts: Texts) -> np.ndarray:
    """The filler's ids, `[tokens]`. Reading stops once there are `_MAX_HAYSTACK_TOKENS`."""
    parts, size = [], 0
    for text in (piece.text for piece in texts.pieces()) if texts.paths else [help_text("test")]:
        parts.append(np.array(encode(evaluated.tokenizer, text), np.int32))
        size += len(parts[-1])
        if size >= _MAX_HAYSTACK_TOKENS:
            break
    if size < _MIN_HAYSTACK_TOKENS:
        raise InputError(f"the haystack has {size} tokens; give --haystack {_MIN_HAYSTACK_TOKENS} or more")
    return np.concatenate(parts)


def help_text(split: Literal["train", "validation", "test"]) -> str:
    """One of three disjoint parts of Python's built-in help, which is real text that every machine has."""
    # Topics quote one another, so a line is kept only where it first appears.
    lines = dict.fromkeys(
        " ".join(line.split()) for name in sorted(topics) for line in topics[name].splitlines()
    )
    text = " ".join(lines)
    start, end = (int(share * len(text)) for share in _HELP_SPLITS[split])
    return text[start:end]


def recall_table(scores: list[Score], window: int | None, *, by_depth: bool) -> str:
    """A line for each score, and a note if the model's `window` was shorter than some samples."""
    rows = [["", "tokens", "exact" if all(score.is_exact for score in scores) else "found", "95% interval"]]
    if by_depth:
        rows[0] += ["depth " + _DEPTH_LABELS[0], *_DEPTH_LABELS[1:]]
    for score in scores:
        interval = "{:.0%} to {:.0%}".format(*score.interval())
        rows.append([score.task, f"{score.length:,}", f"{score.accuracy:.0%}", interval])
        if by_depth:
            rows[-1] += ["-" if math.isnan(share) else f"{share:.0%}" for share in score.by_depth()]
    lines = list(table_lines(rows, right=range(1, len(rows[0]))))
    if window and window < max(score.length for score in scores):
        lines.append(f"The model saw only the last {window:,} tokens of longer samples.")
    return "\n".join(lines)


def heat_maps(panels: dict[str, list[Score]]) -> Figure:
    """A map of accuracy by length and depth for each of `panels`, whose keys are the titles."""
    rows, columns = math.ceil(len(panels) / _HEAT_MAPS_IN_A_ROW), min(len(panels), _HEAT_MAPS_IN_A_ROW)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    for number, (title, scores) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="tokens", ylabel="depth")
        shares = np.array([score.by_depth() for score in scores]).T
        axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        for (row, column), share in np.ndenumerate(shares):
            label, color = "" if np.isnan(share) else f"{share:.0%}", "white" if share > 0.5 else "black"
            axes.text(column, row, label, ha="center", va="center", color=color)
        axes.set_xticks(range(len(scores)), [f"{score.length:,}" for score in scores])
        axes.set_yticks(range(DEPTH_BANDS), _DEPTH_LABELS)
    return figure


def _accuracy_curves(scores: list[Score], lengths: list[int]) -> Figure:
    """Each task's accuracy against length, with its interval shaded."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="tokens", ylabel="exact answers", ylim=(-0.02, 1.02))
    for name, task_scores in _by_task(scores).items():
        axes.plot(lengths, [score.accuracy for score in task_scores], "o-", label=name)
        lows, highs = zip(*(score.interval() for score in task_scores), strict=True)
        axes.fill_between(lengths, lows, highs, alpha=0.15)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.legend()
    return figure


def _by_task(scores: list[Score]) -> dict[str, list[Score]]:
    return {task: list(group) for task, group in groupby(scores, lambda score: score.task)}
