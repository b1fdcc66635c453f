"""The figures of `train`, `plot`, `eval` and `demo`, from their results, and the parts that `compare` shares.

This module imports no torch.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastweights.common.terminal import escaped

Json = dict[str, Any]
_BITS, _ANSWERS = "bits per byte", "nats per token of an answer"
_HEAT_MAPS_IN_A_ROW = 3


def save_figure(figure: Figure, file: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A model's name may be in any script.
        figure.savefig(file, dpi=130)


def literal(name: str) -> str:
    """A user's name as a label. matplotlib would read what stands between dollar signs as a formula."""
    return escaped(name).replace("$", r"\$")


def style_of(number: int) -> Json:
    """One that tells 30 lines apart."""
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}


def _stacked(labels: Iterable[str], x_label: str, height: float = 3) -> tuple[Figure, dict[str, Axes]]:
    """A panel for each different label, on one horizontal axis."""
    labels = dict.fromkeys(labels)
    figure = Figure(figsize=(7, 1 + height * len(labels)), layout="constrained")
    panels = dict(zip(labels, figure.subplots(len(labels), sharex=True, squeeze=False).flat, strict=True))
    for label, axes in panels.items():
        axes.set_ylabel(literal(label))
        if label.startswith("recall"):
            axes.set_ylim(-0.03, 1.03)
    figure.axes[-1].set_xlabel(x_label)
    return figure, panels


def _draw(axes: Axes, points: list, **style: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), **style)


def _curves(metrics: Json) -> dict[str, tuple[list, list]]:
    """The training curve and the validation curve of each panel of a run."""
    curves = {
        _BITS: (metrics["training_bits_per_byte"], metrics["validation_bits_per_byte"]),
        _ANSWERS: (metrics["training_answer_loss"], []),
        **{f"recall of {task}": ([], x) for task, x in metrics["validation_recall"].items()},
    }
    return {label: pair for label, pair in curves.items() if any(pair)}


def plot_run(metrics: Json) -> Figure:
    """One run's curves, with its final bits per byte as horizontal lines."""
    figure, panels = _stacked(_curves(metrics), "step")
    figure.suptitle(f"{metrics['variant']}, {metrics['parameters']:,} parameters")
    for label, (training, validation) in _curves(metrics).items():
        _draw(panels[label], training, color="0.45", linewidth=1, label="training")
        _draw(panels[label], validation, color="C2", marker=".", label="validation")
    for ending, label, style in (("", "held out", "C0"), ("_without_writes", "held out, no writes", "C1")):
        if (bits := metrics[f"bits_per_byte{ending}"]) is not None and _BITS in panels:
            panels[_BITS].axhline(bits, color=style, linestyle="--", label=f"{label}: {bits:.3f}")
    for axes in panels.values():
        axes.legend()
    return figure


def plot_runs(runs: Mapping[str, Json], tokens: Mapping[str, list[int]] | None, from_step: int) -> Figure:
    """Several runs' curves. `tokens` has each run's count after each step, to plot in place of the steps."""
    labels = (label for metrics in runs.values() for label in _curves(metrics))
    figure, panels = _stacked(labels, "training tokens" if tokens else "step")
    figure.suptitle("Lines: training. Dots: validation.", fontsize="medium")
    keys = []
    for number, (name, metrics) in enumerate(runs.items()):
        for label, curves in _curves(metrics).items():
            training, validation = (
                [(tokens[name][step] if tokens else step, y) for step, y in curve if step >= from_step]
                for curve in curves
            )
            _draw(panels[label], training, linewidth=1, alpha=0.5, **style_of(number))
            _draw(panels[label], validation, marker="o", markersize=4, **style_of(number))
        keys += figure.axes[0].plot([], **style_of(number))
    figure.legend(keys, list(map(literal, runs)), loc="outside lower center", ncols=2)
    return figure


def plot_by_position(bands: list[Json], short_past: str | None) -> Figure:
    """The loss in each band, and if a `short_past` is named, the loss with that and the gain over it."""

    def draw(axes: Axes, points: list[Json], value: str, interval: str, label: str = "") -> None:
        errors = [abs(point[value] - point[interval][0]) if point[interval] else 0 for point in points]
        axes.errorbar([x["below"] for x in bands], [x[value] for x in points], errors, fmt="o-", label=label)

    labels = ["loss in nats per token", "perplexity gain from older text"][: 2 if short_past else 1]
    figure, _ = _stacked(labels, "position in the document, up to")
    loss, gain = figure.axes[0], figure.axes[-1]
    loss.set_xscale("log", base=2)
    draw(loss, bands, "loss", "interval", "in the stream")
    if short_past:
        draw(loss, short := [x["short_past"] for x in bands], "loss", "interval", f"with only {short_past}")
        draw(gain, short, "gain", "gain_interval")
        loss.legend()
        gain.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_by_token(values: Mapping[str, np.ndarray]) -> Figure:
    figure, panels = _stacked(values, "token", height=1.6)
    for name, series in values.items():
        panels[name].plot(series, linewidth=0.5)
    return figure


def plot_by_length(scores: list[Json]) -> Figure:
    """Each task's accuracy, with its interval shaded."""
    figure, panels = _stacked(["recall"], "tokens")
    (axes := panels["recall"]).set_xscale("log")
    for task, own in groupby(scores, lambda score: score["task"]):
        points = [(score["length"], score["accuracy"], *score["interval"]) for score in own]
        lengths, shares, lows, highs = zip(*points, strict=True)
        axes.plot(lengths, shares, "o-", label=task)
        axes.fill_between(lengths, lows, highs, alpha=0.15)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.legend()
    return figure


def plot_by_depth(panels: Mapping[str, list[list[float]]], lengths: list[int], depths: list[str]) -> Figure:
    """A heat map for each of `panels`, which has its accuracies `[lengths, depths]` under its title."""
    rows, columns = math.ceil(len(panels) / _HEAT_MAPS_IN_A_ROW), min(len(panels), _HEAT_MAPS_IN_A_ROW)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    for number, (title, shares) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="tokens", ylabel="depth")
        axes.set_title(literal(title))
        axes.imshow(np.transpose(shares), vmin=0, vmax=1, cmap="Blues", aspect="auto")
        for (column, row), share in np.ndenumerate(shares):
            label, color = "" if np.isnan(share) else f"{share:.0%}", "white" if share > 0.5 else "black"
            axes.text(column, row, label, ha="center", va="center", color=color)
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), depths)
    return figure
