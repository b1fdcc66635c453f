"""A comparison's tables, for the terminal, Markdown and JSON. All are made from the JSON."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import mpmath
import numpy as np

from fastweights.common.files import write_whole
from fastweights.common.terminal import escaped, table_lines
from fastweights.lab.compare.models import Model
from fastweights.lab.compare.plot import SHOWN, plot
from fastweights.lab.compare.search import Point, Search
from fastweights.lab.compare.sequences import Sequence
from fastweights.lab.compare.settings import RATE
from fastweights.lab.compare.tasks import Task
from fastweights.lab.plots import Json
from fastweights.lab.result_files import write_results

_UNEQUAL_SHARE = 0.05
_EDGES = {"lowest": " (low)", "highest": " (high)", None: ""}


def t_95(freedom: int) -> float:
    """The 97.5% point of Student's t. It is from mpmath, which torch brings, as SciPy is a large install."""

    def both_tails(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)

    return float(mpmath.findroot(lambda t: both_tails(t) - 0.05, 2))


def summary(scores: list[float | None]) -> Json:
    """The mean and its 95% interval, over the seeds that did not diverge. An interval takes two."""
    finished = [score for score in scores if score is not None]
    mean, interval = statistics.fmean(finished) if finished else None, None
    if mean is not None and (count := len(finished)) > 1:
        half = t_95(count - 1) * statistics.stdev(finished) / math.sqrt(count)
        interval = [mean - half, mean + half]
    return {"mean": mean, "interval": interval, "seeds": scores}


def row(name: str, model: Model, task: Task | Sequence, search: Search) -> Json:
    """One model's results on one task, from its finished `search`."""

    def tried(point: Point) -> Json:
        result, entry = search.results[point, 0], dict(point, validation_loss=search.validation_loss(point))
        if isinstance(task, Sequence) and result.validation and result.test:
            entry |= {"validation": result.validation.levels, "test": result.test.levels}
        return entry

    results = [search.results[search.best, seed] for seed in range(search.seeds)]
    finished = [result for result in results if result.test is not None]
    matrices = [x.test.matrix for x in results if x.test and x.test.matrix]
    means = np.array(matrices or [[]], float).mean(0)  # A task that was not yet met has None, so NaN.
    return {
        "name": name,
        **model.identity,
        "budget": model.budget,
        RATE: dict(search.best).get(RATE),
        "edge": search.edges.get(RATE),
        "chosen": {
            setting: {"value": value, "edge": search.edges.get(setting)}
            for setting, value in search.best
            if setting != RATE and search.axes[setting][1:]
        },
        "search": list(map(tried, search.points)),
        "diverged": len(results) - len(finished),
        "seconds": statistics.median(result.cost for result in finished or results),
        "levels": {
            level: summary([None if x.test is None else x.test.levels[level] for x in results])
            for level in task.levels
        },
        **({"matrix": [[None if np.isnan(x) else x for x in row] for row in means]} if matrices else {}),
    }


def write_report(out: Path, tables: list[Json], seeds: int) -> None:
    """Prints `tables`, one for each task, and writes them to `out`."""
    spread = f"mean of {seeds} seeds ± its 95% interval" if seeds > 1 else "one seed"
    markdown = []
    for table in tables:
        title = escaped(f"{table['name']}: {SHOWN[table['metric']][0]} on the test data, {spread}")
        cells, notes = _cells(table), list(map(escaped, _notes(table)))
        print(title, *table_lines(cells, right=range(1, len(cells[0]))), *notes, "", sep="\n")
        markdown += [title, _markdown(cells), *notes]
        markdown += [_markdown(_matrix(table, model)) for model in table["models"] if "matrix" in model]
    write_results(out, "compare", {"seeds": seeds, "tasks": tables}, plot(tables))
    write_whole(out / "compare.md", ("\n\n".join(markdown) + "\n").encode(errors="backslashreplace"))
    print(f"The tables in Markdown: {escaped(out / 'compare.md')}")


def _markdown(cells: list[list[str]]) -> str:
    lines = ["| " + " | ".join(escaped(x).replace("|", r"\|") for x in line) + " |" for line in cells]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(cells[0]) - 1), *lines[1:]])


def _shown(table: Json, *numbers: float | None) -> str:
    _, scale, decimals = SHOWN[table["metric"]]
    return " ± ".join(f"{scale * number:z.{decimals}f}" for number in numbers if number is not None)


def _cells(table: Json) -> list[list[str]]:
    levels = [level or SHOWN[table["metric"]][0] for level in table["models"][0]["levels"]]
    rows = [["model", *levels, "rate", "parameters", "seconds"]]
    for model in table["models"]:
        scores = []
        for level in model["levels"].values():
            shown = _shown(table, level["mean"], level["interval"] and level["interval"][1] - level["mean"])
            scores.append("diverged" if model["diverged"] == len(level["seeds"]) else shown)
        chosen = [f"{model[RATE]:g}{_EDGES[model['edge']]}"] if model[RATE] else []
        chosen += [f"{name}={x['value']}{_EDGES[x['edge']]}" for name, x in model["chosen"].items()]
        costs = f"{model['parameters']:,}", f"{model['seconds']:.0f}"
        rows.append([model["name"], *scores, ", ".join(chosen), *costs])
    return rows


def _matrix(table: Json, model: Json) -> list[list[str]]:
    stages = table["sequence"] if model["matrix"][2:] else ["all"]
    rows = zip(["before", *(f"after {stage}" for stage in stages)], model["matrix"], strict=True)
    cells = [[name, *(_shown(table, x) for x in scores)] for name, scores in rows]
    return [[model["name"], *table["sequence"]], *(line for line in cells if any(line[1:]))]


def _notes(table: Json) -> Iterator[str]:
    if any(x["edge"] for model in table["models"] for x in (model, *model["chosen"].values())):
        yield "(low), (high): the best value is at that edge of the grid; a better one may lie beyond."
    for model in table["models"]:
        name, diverged, budget = model["name"], model["diverged"], model["budget"]
        if diverged and any(level["mean"] is not None for level in model["levels"].values()):
            yield f"{name} diverged with {diverged} of the seeds, which its scores leave out."
        if budget and abs(excess := model["parameters"] / budget - 1) > _UNEQUAL_SHARE:
            yield f"{name} is {excess:+.0%} off the {budget:,} parameters of the preset."
