"""Forecasts ETTh1, two years of hourly readings from an electricity transformer, with `NeuralMemory`.

    python examples/forecast.py ETTh1.csv

A linear model with a daily cycle makes the forecast, and a memory layer learns to correct it. Beside it stand
that model alone, the same correction trained as long with its writes off, and plain least squares. The split
is the standard one: 12, 4 and 4 months, scaled by the first part, with 96 hours to look back on.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastweights as fw

LOOKBACK, PATCH, WIDTH, BATCH = 96, 8, 32, 128
CHANNELS, DAY = 7, 24
MONTH = 30 * DAY
CANDIDATES = 6
PARTS = {
    "train": (LOOKBACK, 12 * MONTH),
    "validation": (12 * MONTH, 16 * MONTH),
    "test": (16 * MONTH, 20 * MONTH),
}
SOURCE = "a public copy is at https://github.com/zhouhaoyi/ETDataset, as ETT-small/ETTh1.csv"
PAPER = 0.420


class Windows(NamedTuple):
    """Each row is of one channel."""

    past: Tensor  # [rows, LOOKBACK]
    future: Tensor  # [rows, horizon]
    channel: Tensor  # [rows]
    hour: Tensor  # [rows], of the day at which the past starts

    def take(self, rows: Tensor | slice) -> "Windows":
        return Windows(*(field[rows] for field in self))


class Correction(nn.Module):
    """Maps `[batch, LOOKBACK]` hours to `[batch, horizon]`. It starts at zero."""

    def __init__(self, horizon: int, writes: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH, WIDTH)
        self.memory = fw.NeuralMemory(WIDTH, heads=2, chunk_size=LOOKBACK // PATCH, writes=writes)
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Parameter(torch.zeros(WIDTH * LOOKBACK // PATCH, horizon))

    def forward(self, past: Tensor) -> Tensor:
        recalled, _ = self.memory(self.embed(past.unflatten(1, (-1, PATCH))))
        return self.dropout(recalled.flatten(1)) @ self.head


class Forecaster(nn.Module):
    """Takes each channel's daily cycle out of the past, and adds it to a linear forecast of the rest.

    The learned cycle is CycleNet's idea (Lin et al., arXiv 2409.18479).
    """

    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.cycle = nn.Parameter(torch.zeros(CHANNELS, DAY))
        self.linear = nn.Linear(LOOKBACK, horizon)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        self.correction: Correction | None = None

    def forward(self, batch: Windows) -> Tensor:
        level, spread = level_and_spread(batch.past)
        day = self.cycle[batch.channel[:, None], (batch.hour[:, None] + torch.arange(DAY)) % DAY]
        rest = (batch.past - level) / spread - day.repeat(1, LOOKBACK // DAY)
        forecast = self.linear(rest) + day.repeat(1, self.linear.out_features // DAY)
        if self.correction is not None:
            forecast = forecast + self.correction(rest)
        return level + spread * forecast


def level_and_spread(past: Tensor) -> tuple[Tensor, Tensor]:
    """The series drift, so each model sees its past relative to these."""
    return past.mean(1, keepdim=True), past.std(1, keepdim=True) + 1e-3


def read_series(file: Path) -> Tensor:
    """`[channels, hours]`, scaled to the training months."""
    try:
        values = np.loadtxt(
            file, delimiter=",", skiprows=1, usecols=range(1, CHANNELS + 1), encoding="utf-8", ndmin=2
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {file} ({error}); {SOURCE}")
    if len(values) < PARTS["test"][1] or not np.isfinite(values).all():
        sys.exit(f"error: {file} is not 20 whole months of readings; {SOURCE}")
    training = values[: PARTS["train"][1]]
    return torch.from_numpy((values - training.mean(0)) / training.std(0)).float().T


def windows(series: Tensor, part: str, horizon: int) -> Windows:
    """Every past and future of every channel. The futures lie wholly in the part."""
    start, end = PARTS[part]
    rows = series[:, start - LOOKBACK : end].unfold(1, LOOKBACK + horizon, 1)
    channel, first = torch.cartesian_prod(*map(torch.arange, rows.shape[:2])).T
    past, future = rows.flatten(0, 1).split([LOOKBACK, horizon], 1)
    return Windows(past, future, channel, (start - LOOKBACK + first) % DAY)


def least_squares(training: Windows) -> Callable[[Windows], Tensor]:
    """The best linear model without a cycle."""

    def features(past: Tensor) -> Tensor:
        level, spread = level_and_spread(past)
        # The centred hours sum to zero, so one of them says nothing new.
        return torch.cat([(past - level)[:, 1:], spread], 1)

    wanted = training.future - level_and_spread(training.past)[0]
    weights = torch.linalg.lstsq(features(training.past), wanted, driver="gels").solution
    return lambda batch: level_and_spread(batch.past)[0] + features(batch.past) @ weights


def fit(model: Forecaster, training: Windows, validation: Windows, steps: int) -> Forecaster:
    """Of its start and a few points in training, the one that is best on the validation months."""
    optimizer, stage = torch.optim.AdamW(model.parameters(), 4e-3), -(-steps // CANDIDATES)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, CANDIDATES * stage)
    candidates = [copy.deepcopy(model.eval())]
    for _ in range(CANDIDATES):
        model.train()
        for batch in map(training.take, torch.randint(len(training.past), (stage, BATCH))):
            # The series have spikes, and under the squared error those would decide the fit.
            F.smooth_l1_loss(model(batch), batch.future, beta=0.5).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        candidates.append(copy.deepcopy(model.eval()))
    return min(candidates, key=lambda candidate: squared_error(candidate, validation))


def fit_models(series: Tensor, horizon: int, steps: int, seed: int) -> list[Callable[[Windows], Tensor]]:
    """Least squares, the model with a cycle, and that with a correction whose writes are on and off."""
    training = windows(series, "train", horizon)
    validation = windows(series, "validation", horizon).take(slice(None, None, 5))
    torch.manual_seed(seed)
    models = [least_squares(training), linear := fit(Forecaster(horizon), training, validation, 2 * steps)]
    for writes in (True, False):
        torch.manual_seed(seed)
        corrected = copy.deepcopy(linear).requires_grad_(False)
        corrected.correction = Correction(horizon, writes)
        models.append(fit(corrected, training, validation, steps))
    return models


@torch.no_grad()
def squared_error(model: Callable[[Windows], Tensor], data: Windows) -> float:
    batches = map(data.take, torch.arange(len(data.past)).split(BATCH))
    return F.mse_loss(torch.cat([model(batch) for batch in batches]), data.future).item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--horizons", type=int, nargs="+", choices=(96, 192, 336, 720), default=[96, 192, 336, 720]
    )
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=("test", "validation"), default="test", help="the months to score")
    options = parser.parse_args(arguments)
    series, errors = read_series(options.file), []

    def print_row(name: object, *cells: object, style: str = ".3f") -> None:
        print(f"{name:>6}", *(f"{cell:>13{style}}" for cell in cells), flush=True)

    print(f"Mean squared error on the {options.part} months")
    print_row("hours", "least squares", "with a cycle", "and memory", "writes off", style="")
    for horizon in options.horizons:
        scored = windows(series, options.part, horizon)
        errors.append(
            [squared_error(m, scored) for m in fit_models(series, horizon, options.steps, options.seed)]
        )
        print_row(horizon, *errors[-1])
    print_row("mean", *map(fmean, zip(*errors, strict=True)))
    print(f"The Titans paper reports {PAPER:.3f}, as the mean of the four horizons on the test months.")


if __name__ == "__main__":
    main()
