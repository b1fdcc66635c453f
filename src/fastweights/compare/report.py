"""A comparison's tables, for the terminal, Markdown and JSON, and its plot. All are made from the JSON."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastweights.common.files import write_whole
from fastweights.common.terminal import escaped, table_lines
from fastweights.compare.models import Model
from fastweights.compare.search import Search
from fastweights.compare.tasks import ACCURACY, BITS_PER_BYTE, Task
from fastweights.evals.results import write_results

Json = dict[str, Any]

# Each metric's name, its scale and its decimals.
_SHOWN = {ACCURACY: ("accuracy in %", 100, 1), BITS_PER_BYTE: ("bits per byte", 1, 3)}
_UNEQUAL_SHARE = 0.05
_PANELS_IN_ROW = 6


def t_95(freedom: int) -> float:
    """The 97.5% point of Student's t. With t = √freedom · tan θ, θ has density ∝ cos θ^(freedom − 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def summary(scores: list[float | None]) -> Json:
    """The mean and its 95% interval, over the seeds that did not diverge. An interval takes two."""
    finished = [score for score in scores if score is not None]
    mean, interval = statistics.fmean(finished) if finished else None, None
    if mean is not None and (count := len(finished)) > 1:
        half = t_95(count - 1) * statistics.stdev(finished) / math.sqrt(count)
        interval = [mean - half, mean + half]
    return {"mean": mean, "interval": interval, "seeds": scores}


def row(name: str, model: Model, task: Task, search: Search) -> Json:
    """One model's results on one task, from its finished `search`."""
    results = [search.results[search.best, seed] for seed in range(search.seeds)]
    finished = [result for result in results if result.test is not None]
    return {
        "name": name,
        **model.identity,
        "budget": model.budget,
        "learning_rate": search.best,
        "edge": search.edge,
        "search": [{"learning_rate": x, "validation_loss": search.validation_loss(x)} for x in search.rates],
        "diverged": len(results) - len(finished),
        "seconds": statistics.median(result.cost for result in finished or results),
        "levels": {
            level: summary([None if x.test is None else x.test.levels[level] for x in results])
            for level in task.levels
        },
    }


def write_report(out: Path, tables: list[Json], seeds: int) -> None:
    """Prints `tables`, one for each task, and writes them to `out`."""
    spread = f"mean of {seeds} seeds ± its 95% interval" if seeds > 1 else "one seed"
    markdown = []
    for table in tables:
        title = escaped(f"{table['name']}: {_SHOWN[table['metric']][0]} on the test data, {spread}")
        cells, notes = _cells(table), list(map(escaped, _notes(table)))
        print(title, *table_lines(cells, right=range(1, len(cells[0]))), *notes, "", sep="\n")
        lines = ["| " + " | ".join(escaped(x).replace("|", r"\|") for x in line) + " |" for line in cells]
        lines.insert(1, "|---|" + "--:|" * (len(cells[0]) - 1))
        markdown += [title, "\n".join(lines), *notes]
    write_results(out, "compare", {"seeds": seeds, "tasks": tables}, _plot(tables))
    write_whole(out / "compare.md", ("\n\n".join(markdown) + "\n").encode(errors="backslashreplace"))
    print(f"The tables in Markdown: {escaped(out / 'compare.md')}")


def _cells(table: Json) -> list[list[str]]:
    unit, scale, decimals = _SHOWN[table["metric"]]

    def score(level: Json) -> str:
        if (mean := level["mean"]) is None:
            return "diverged"
        numbers = [mean, level["interval"][1] - mean] if level["interval"] else [mean]
        return " ± ".join(f"{scale * number:.{decimals}f}" for number in numbers)

    rows = [
        ["model", *(level or unit for level in table["models"][0]["levels"]), "rate", "parameters", "seconds"]
    ]
    for model in table["models"]:
        rate = (
            f"{model['learning_rate']:g}"
            + {"lowest": " (low)", "highest": " (high)", None: ""}[model["edge"]]
        )
        scores = map(score, model["levels"].values())
        rows.append([model["name"], *scores, rate, f"{model['parameters']:,}", f"{model['seconds']:.0f}"])
    return rows


def _notes(table: Json) -> list[str]:
    notes = []
    if any(model["edge"] for model in table["models"]):
        notes.append("(low), (high): the best rate is at that edge of the grid; a better one may lie beyond.")
    for model in table["models"]:
        if model["diverged"] and any(level["mean"] is not None for level in model["levels"].values()):
            notes.append(
                f"{model['name']} diverged with {model['diverged']} of the seeds, which its scores leave out."
            )
        if abs(excess := model["parameters"] / model["budget"] - 1) > _UNEQUAL_SHARE:
            notes.append(
                f"{model['name']} is {excess:+.0%} off the {model['budget']:,} parameters of the preset."
            )
    return notes


def _plot(tables: list[Json]) -> Figure:
    """A panel for each level, in which a model has its mean and interval, and a grey dot for each seed."""
    panels = [(table, level) for table in tables for level in table["models"][0]["levels"]]
    names = [escaped(model["name"]) for model in tables[0]["models"]]
    columns, rows = min(len(panels), _PANELS_IN_ROW), math.ceil(len(panels) / _PANELS_IN_ROW)
    figure = Figure(figsize=(2.5 + 2 * columns, rows * (1.3 + 0.27 * len(names))), layout="constrained")
    for number, (table, level) in enumerate(panels):
        unit, scale, _ = _SHOWN[table["metric"]]
        axes = figure.add_subplot(rows, columns, number + 1, xlabel=unit, ylim=(len(names) - 0.5, -0.5))
        axes.set_title(f"{escaped(table['name']):.30}\n{escaped(level)}", fontsize=10, parse_math=False)
        axes.set_yticks(range(len(names)), [""] * len(names) if number % columns else names, parse_math=False)
        axes.grid(color="0.92")
        if table["metric"] == ACCURACY:
            axes.set_xlim(-4, 104)
        for place, model in enumerate(table["models"]):
            scores = model["levels"][level]
            seeds = [scale * score for score in scores["seeds"] if score is not None]
            axes.plot(seeds, [place] * len(seeds), ".", color="0.6")
            if scores["interval"]:
                axes.plot(scale * np.array(scores["interval"]), [place] * 2, color="C0")
            if scores["mean"] is not None:
                axes.plot(scale * scores["mean"], place, "o", color="C0", markersize=4)
    return figure
