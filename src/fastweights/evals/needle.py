"""`fastweights eval needle`: recall by length and depth."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastweights.data.tasks import NEEDLES
from fastweights.evals.recall import DEPTH_BANDS, Score, recall_table, score_recall
from fastweights.evals.result_files import result_folder
from fastweights.evals.results import write_results
from fastweights.evals.settings import ModelChoice, RecallSettings
from fastweights.evals.subject import Subject

_COLUMNS = 3


def run_needle(choice: ModelChoice, settings: RecallSettings, out: Path) -> None:
    subject = Subject.load(choice)
    with result_folder(out):
        scores = score_recall(subject, {name: NEEDLES[name] for name in settings.tasks}, settings)
    print(recall_table(scores, subject, by_depth=True))
    content = {"settings": asdict(settings), "scores": [score.as_json() for score in scores]}
    maps = heat_maps({name: [score for score in scores if score.task == name] for name in settings.tasks})
    write_results(out, "needle", subject, content, maps)


def heat_maps(panels: dict[str, list[Score]]) -> Figure:
    """For each title, a map of accuracy by length and depth."""
    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    depths = [f"{band / DEPTH_BANDS:.0%}–{(band + 1) / DEPTH_BANDS:.0%}" for band in range(DEPTH_BANDS)]
    for number, (title, scores) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="tokens", ylabel="depth")
        shares = np.array([score.by_depth() for score in scores]).T
        axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        for (row, column), share in np.ndenumerate(shares):
            label, color = "" if np.isnan(share) else f"{share:.0%}", "white" if share > 0.5 else "black"
            axes.text(column, row, label, ha="center", va="center", color=color)
        axes.set_xticks(range(len(scores)), [f"{score.length:,}" for score in scores])
        axes.set_yticks(range(DEPTH_BANDS), depths)
    return figure
