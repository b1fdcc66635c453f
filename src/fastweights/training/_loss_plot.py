"""The plot that a run leaves in its folder."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_loss(metrics: dict[str, Any], file: Path) -> None:
    """Training bits per byte by step, with the held-out results as level lines."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        *zip(*metrics["training_bits_per_byte"], strict=True), color="0.45", linewidth=1, label="training"
    )
    writing, not_writing = metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"]
    if not_writing is not None:
        axes.axhline(
            not_writing, color="C1", linestyle="--", label=f"held out, memory not writing: {not_writing:.3f}"
        )
    label = "held out" if not_writing is None else "held out, memory writing"
    axes.axhline(writing, color="C0", label=f"{label}: {writing:.3f}")
    axes.set(
        xlabel="step",
        ylabel="bits per byte",
        title=f"{metrics['variant']}, {metrics['parameters']:,} parameters",
    )
    axes.legend()
    figure.savefig(file, dpi=130)
