"""Plots of runs' curves, from what `metrics.json` holds. This module imports no torch."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_BITS, _ANSWERS = "bits per byte", "nats per token of an answer"


def plot_run(metrics: dict[str, Any]) -> Figure:
    """One run's curves, with its final bits per byte as horizontal lines."""
    figure, panels = _panels([metrics], "step")
    figure.suptitle(f"{metrics['variant']}, {metrics['parameters']:,} parameters")
    for label, (training, validation) in _curves(metrics).items():
        _draw(panels[label], training, color="0.45", linewidth=1, label="training")
        _draw(panels[label], validation, color="C2", marker=".", label="validation")

    writing, not_writing = metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"]
    if writing is not None and _BITS in panels:
        if not_writing is not None:
            label = f"held out, memory not writing: {not_writing:.3f}"
            panels[_BITS].axhline(not_writing, color="C1", linestyle="--", label=label)
        label = "held out" if not_writing is None else "held out, memory writing"
        panels[_BITS].axhline(writing, color="C0", label=f"{label}: {writing:.3f}")
    for axes in panels.values():
        axes.legend()
    return figure


def plot_runs(
    runs: Mapping[str, dict[str, Any]], tokens: Mapping[str, list[int]] | None, from_step: int
) -> Figure:
    """Each of `runs`, by name, in a colour of its own, from the step `from_step` on.

    `tokens` has each run's count of tokens after each step, to plot against in place of the steps.
    """
    figure, panels = _panels(list(runs.values()), "training tokens" if tokens else "step")
    figure.suptitle("Lines: training. Dots: validation.", fontsize="medium")
    keys = []
    for number, (name, metrics) in enumerate(runs.items()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        for label, curves in _curves(metrics).items():
            training, validation = (
                [(tokens[name][step] if tokens else step, y) for step, y in curve if step >= from_step]
                for curve in curves
            )
            _draw(panels[label], training, linewidth=1, alpha=0.5, **style)
            _draw(panels[label], validation, marker="o", markersize=4, **style)
        keys += figure.axes[0].plot([], **style)
    figure.legend(keys, list(map(_literal, runs)), loc="outside lower center", ncols=2)
    return figure


def _curves(metrics: dict[str, Any]) -> dict[str, tuple[list, list]]:
    """The training curve and the validation curve of each panel."""
    curves = {
        _BITS: (metrics["training_bits_per_byte"], metrics["validation_bits_per_byte"]),
        _ANSWERS: (metrics["training_answer_loss"], []),
        **{f"recall of {task}": ([], x) for task, x in metrics["validation_recall"].items()},
    }
    return {label: pair for label, pair in curves.items() if any(pair)}


def _panels(runs: list[dict[str, Any]], x_label: str) -> tuple[Figure, dict[str, Axes]]:
    labels = list(dict.fromkeys(label for metrics in runs for label in _curves(metrics)))
    figure, panels = Figure(figsize=(7, 1 + 3 * len(labels)), layout="constrained"), {}
    for row, label in enumerate(labels, 1):
        first = figure.axes[0] if figure.axes else None
        panels[label] = figure.add_subplot(
            len(labels), 1, row, xlabel=x_label, ylabel=_literal(label), sharex=first
        )
        if label not in (_BITS, _ANSWERS):
            panels[label].set_ylim(-0.03, 1.03)
    return figure, panels


def _draw(axes: Axes, points: list, **style: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), **style)


def _literal(text: str) -> str:
    """matplotlib would read what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
