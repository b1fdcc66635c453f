"""`fastweights eval needle` and `eval babilong`: does a model recall facts from far back in a long text?

Both hide facts in filler text, end the sample with a question, and count the exact answers at each length.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars, table_lines
from fastweights.data.documents import Texts
from fastweights.data.problems import Task
from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.evals.settings import ModelChoice, RecallSettings
from fastweights.lab.plots import plot_by_depth, plot_by_length
from fastweights.lab.result_files import Z_95, result_folder
from fastweights.lab.samples.haystack import Haystack
from fastweights.lab.samples.tasks import Stories
from fastweights.lab.scoring import Scorer, state_is_bounded
from fastweights.pretrained.context import planned_reading
from fastweights.pretrained.loading import encode

DEPTH_BANDS = 5
_DEPTH_LABELS = [f"{band / DEPTH_BANDS:.0%}–{(band + 1) / DEPTH_BANDS:.0%}" for band in range(DEPTH_BANDS)]
_DEFAULT_BATCH_SIZE = 10  # for a model whose state does not grow with the text; any other reads one sample
_MIN_HAYSTACK_TOKENS, _MAX_HAYSTACK_TOKENS = 256, 2**24
_HELP_SPLITS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}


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


def run_recall(
    choice: ModelChoice, settings: RecallSettings, tasks: Mapping[str, Task], filler: Texts, out: Path
) -> None:
    """Prints the accuracies, and writes them to `out`: as `babilong` if the `tasks` are bAbI's stories."""
    evaluated = EvaluatedModel(choice)
    with result_folder(out):
        scores = score_recall(evaluated, tasks, settings, filler)
    chance = {name: task.chance() for name, task in tasks.items() if isinstance(task, Stories)}
    print(recall_table(scores, evaluated.window, by_depth=not chance))
    content = {"settings": asdict(settings), "scores": (listed := [score.as_json() for score in scores])}
    if chance:
        print("The commonest answer scores", ", ".join(f"{x:.0%} on {name}" for name, x in chance.items()))
        evaluated.write(out, "babilong", content | {"chance": chance}, plot_by_length(listed))
    else:
        by_task = {name: [score for score in scores if score.task == name] for name in tasks}
        evaluated.write(out, "needle", content, heat_maps(by_task, settings))


def score_recall(
    evaluated: EvaluatedModel, tasks: Mapping[str, Task], settings: RecallSettings, filler: Texts
) -> list[Score]:
    """A score for each task at each length, the first task's first. No `filler` means Python's help."""
    haystack = Haystack(_haystack_ids(evaluated, filler), evaluated.tokenizer)
    for name, task in tasks.items():
        haystack.check_fits(name, task, min(settings.lengths))
    batch_size = settings.batch_size or (_DEFAULT_BATCH_SIZE if state_is_bounded(evaluated.model) else 1)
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


def heat_maps(panels: dict[str, list[Score]], settings: RecallSettings) -> Figure:
    shares = {title: [score.by_depth() for score in scores] for title, scores in panels.items()}
    return plot_by_depth(shares, list(settings.lengths), _DEPTH_LABELS)
