"""Recall as a table and as heat maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastweights.evals._recall import DEPTHS

# For each model's name, the exact answers by length, then by depth.
Counts = dict[str, list[list[int]]]


def recall_table(counts: Counts, lengths: Sequence[int], samples: int) -> str:
    lines = [f"Exact recall, {samples} keys at each length and depth (depth 0% hides the key at the start)"]
    for name, rows in counts.items():
        lines += ["", name, f"{'bytes':>9}" + "".join(f"{depth:>7.0%}" for depth in DEPTHS) + f"{'all':>8}"]
        for length, shares in zip(lengths, np.array(rows) / samples, strict=True):
            lines.append(
                f"{length:>9,}" + "".join(f"{share:>7.0%}" for share in shares) + f"{shares.mean():>8.0%}"
            )
    return "\n".join(lines)


def plot_recall(counts: Counts, lengths: Sequence[int], samples: int, file: Path) -> None:
    figure = Figure(figsize=(4.2 * len(counts), 3.4), layout="constrained")
    for axes, (name, rows) in zip(
        figure.subplots(1, len(counts), squeeze=False)[0], counts.items(), strict=True
    ):
        shares = np.array(rows).T / samples
        axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        for (row, column), share in np.ndenumerate(shares):
            axes.text(
                column,
                row,
                f"{share:.0%}",
                ha="center",
                va="center",
                color="white" if share > 0.5 else "black",
            )
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(DEPTHS)), [f"{depth:.0%}" for depth in DEPTHS])
        axes.set(title=name, xlabel="length in bytes", ylabel="depth of the key")
    figure.savefig(file, dpi=130)
