"""The plot that a run leaves in its folder."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_CURVES = {"training_bits_per_byte": "bits per byte", "training_answer_loss": "nats per token of an answer"}


def plot_loss(metrics: dict[str, Any], file: Path) -> None:
    """The losses by step, with the held-out bits per byte as level lines."""
    curves = {label: metrics[name] for name, label in _CURVES.items() if metrics[name]}
    figure = Figure(figsize=(7, 1 + 3 * len(curves)), layout="constrained")
    figure.suptitle(f"{metrics['variant']}, {metrics['parameters']:,} parameters")
    for row, (label, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(len(curves), 1, row, xlabel="step", ylabel=label)
        axes.plot(*zip(*points, strict=True), color="0.45", linewidth=1, label="training")

    writing, not_writing = metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"]
    if writing is not None:
        axes = figure.axes[0]
        if not_writing is not None:
            label = f"held out, memory not writing: {not_writing:.3f}"
            axes.axhline(not_writing, color="C1", linestyle="--", label=label)
        label = "held out" if not_writing is None else "held out, memory writing"
        axes.axhline(writing, color="C0", label=f"{label}: {writing:.3f}")
        axes.legend()
    figure.savefig(file, dpi=130)
