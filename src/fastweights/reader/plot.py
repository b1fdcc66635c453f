"""The plot that `fastweights read` leaves in a memory's folder."""

from itertools import accumulate
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

_POINTS = 40


def plot_reading(files: list[Tensor], without_memory: list[Tensor], out: Path) -> None:
    """Draws the loss with and without the memory, and below it the gain. Dotted lines part the files.

    `files` and `without_memory` hold each file's losses `[tokens]`.
    """
    count = sum(map(len, files))
    middles, learning, frozen = (
        torch.stack([part.mean() for part in x.tensor_split(min(_POINTS, count))])
        for x in (torch.arange(1.0, count + 1), torch.cat(files), torch.cat(without_memory))
    )
    figure = Figure(figsize=(7, 6), layout="constrained")
    losses, gains = figure.subplots(2, sharex=True)
    losses.plot(middles, frozen, color="0.55", label="without memory")
    losses.plot(middles, learning, color="C0", label="with memory")
    losses.set(ylabel="loss (nats a token)")
    losses.legend()
    # The text's own ups and downs dwarf the gap between the two curves, so the gap gets a panel of its own.
    gains.plot(middles, -100 * (learning - frozen).expm1(), color="C0")
    gains.axhline(0, color="0.55", linewidth=1)
    gains.set(xlabel="tokens read", ylabel="fall in perplexity (%)")
    if len(files) <= _POINTS:
        for end in accumulate(map(len, files[:-1])):
            gains.axvline(end, color="0.8", linestyle=":")
    figure.savefig(out, dpi=130)
