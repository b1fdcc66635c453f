"""A comparison's picture, made from its JSON: a panel for each level, and for a sequence some more."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastweights.lab.compare.sequences import FORGETTING, LEARNING
from fastweights.lab.compare.settings import RATE
from fastweights.lab.compare.tasks import ACCURACY, BITS_PER_BYTE
from fastweights.lab.plots import Json, literal, style_of

# Each metric's name, its scale and its decimals.
SHOWN = {ACCURACY: ("accuracy in %", 100, 1), BITS_PER_BYTE: ("bits per byte", 1, 3)}
_PANELS_IN_ROW = 6


def plot(tables: list[Json]) -> Figure:
    levels = [(table, level) for table in tables for level in table["models"][0]["levels"]]
    names = [model["name"] for model in tables[0]["models"]]
    # Each band is a height and the panels of one row.
    bands: list[tuple[float, list[Callable[[Axes], None]]]] = [
        (1.6 + 0.27 * len(names), [partial(_scores, *x) for x in panels]) for panels in _in_rows(levels)
    ]
    for table in tables:
        if in_turn := [model for model in table["models"] if model.get("matrix", [])[2:]]:
            bands.append((4, [partial(_trade_off, table)]))
            bands += [(2.7, [partial(_matrix, table, x) for x in panels]) for panels in _in_rows(in_turn)]
    heights = [height for height, _ in bands]
    width = max(2.5, 0.6 + 0.09 * max(map(len, names))) + 2 * max(len(x) for _, x in bands)
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(bands), squeeze=False, height_ratios=heights).flat
    for band, (_, panels) in zip(subfigures, bands, strict=True):
        for axes, draw in zip(band.subplots(1, len(panels), squeeze=False).flat, panels, strict=True):
            draw(axes)
    return figure


def _in_rows(panels: list[Any]) -> list[list[Any]]:
    size = math.ceil(len(panels) / math.ceil(len(panels) / _PANELS_IN_ROW))
    return [panels[start : start + size] for start in range(0, len(panels), size)]


def _title(name: str) -> str:
    """It fits a panel. A long one keeps its end, where names tend to differ."""
    lines = textwrap.wrap(name, 21, break_on_hyphens=False)
    return "\n".join(map(literal, [lines[0] + "…", *lines[-3:]] if lines[4:] else lines))


def _scores(table: Json, level: str, axes: Axes) -> None:
    """A model has its mean and interval, and a grey dot for each seed."""
    unit, scale, _ = SHOWN[table["metric"]]
    names = [literal(model["name"]) if axes is axes.figure.axes[0] else "" for model in table["models"]]
    axes.set(xlabel=unit, ylim=(len(names) - 0.5, -0.5))
    axes.set_title(f"{_title(table['name'])}\n{literal(level)}", fontsize=9)
    axes.set_yticks(range(len(names)), names)
    axes.grid(color="0.92")
    if table["metric"] == ACCURACY:
        # Forgetting is below 0 if the earlier tasks got better.
        lowest = min(x or 0 for model in table["models"] for x in model["levels"][level]["seeds"])
        axes.set_xlim(scale * min(lowest, 0) - 4, 104)
    for place, model in enumerate(table["models"]):
        scores = model["levels"][level]
        seeds = [scale * score for score in scores["seeds"] if score is not None]
        axes.plot(seeds, [place] * len(seeds), ".", color="0.6")
        if scores["interval"]:
            axes.plot(scale * np.array(scores["interval"]), [place] * 2, color="C0")
        if scores["mean"] is not None:
            axes.plot(scale * scores["mean"], place, "o", color="C0", markersize=4)


def _trade_off(table: Json, axes: Axes) -> None:
    """Seed 0 at every point of the search. A line joins the rates, with the other settings held."""
    unit, scale, _ = SHOWN[table["metric"]]
    keys = {}
    for number, model in enumerate(table["models"]):
        lines = defaultdict(list)
        for tried in model["search"]:
            if "test" in tried and tried["test"][LEARNING] is not None:
                held = tuple(tried[name] for name in model["chosen"] if RATE in tried)
                lines[held].append([scale * tried["test"][name] for name in (LEARNING, FORGETTING)])
        for points in lines.values():
            (keys[literal(model["name"])],) = axes.plot(*np.array(points).T, marker=".", **style_of(number))
    axes.set(xlabel=f"{LEARNING}: {unit} on a task just after it", ylabel=f"{FORGETTING}: {unit}")
    axes.set_title(f"{literal(table['name'][:60])}: over the rates", fontsize=10)
    axes.grid(color="0.92")
    axes.legend(keys.values(), keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _matrix(table: Json, model: Json, axes: Axes) -> None:
    """All of a table's matrices have one scale, on which bright is good."""
    known = [x for one in table["models"] for row in one.get("matrix", [])[1:] for x in row if x is not None]
    count, colours = len(table["sequence"]), "viridis" if table["metric"] == ACCURACY else "viridis_r"
    scale, edges = SHOWN[table["metric"]][1], (0.5, count + 0.5, count + 0.5, 0.5)
    scores = scale * np.array(model["matrix"][1:], float)
    image = axes.imshow(scores, colours, extent=edges, aspect="auto")
    image.set_clim(scale * min(known), scale * max(known))
    axes.set(xlabel="score on task", ylabel="after task")
    axes.set_title(_title(model["name"]), fontsize=9)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    if (place := axes.get_subplotspec()) and place.is_last_col():
        axes.figure.colorbar(image, ax=axes, shrink=0.7)
