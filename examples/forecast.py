"""Forecasts ETTh1, two years of hourly readings from an electricity transformer, with `NeuralMemory`.

    python examples/forecast.py ETTh1.csv

Beside it stand a linear model, and the same network trained as long with its writes off. The split is the
standard one: 12, 4 and 4 months, scaled by the first part, with 96 hours to look back on.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastweights as fw

LOOKBACK, PATCH, WIDTH, BATCH = 96, 8, 32, 128
MONTH = 30 * 24
PARTS = {
    "train": (LOOKBACK, 12 * MONTH),
    "validation": (12 * MONTH, 16 * MONTH),
    "test": (16 * MONTH, 20 * MONTH),
}
SOURCE = "a public copy is at https://github.com/zhouhaoyi/ETDataset, as ETT-small/ETTh1.csv"
PAPER = 0.420


class Forecaster(nn.Module):
    """Maps `[batch, LOOKBACK]` hours of one channel to the next `[batch, horizon]`."""

    def __init__(self, horizon: int, writes: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH, WIDTH)
        self.memory = fw.NeuralMemory(WIDTH, heads=2, chunk_size=LOOKBACK // PATCH, writes=writes)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(0.2), nn.Linear(WIDTH * LOOKBACK // PATCH, horizon)
        )

    def forward(self, past: Tensor) -> Tensor:
        level, spread = level_and_spread(past)
        tokens = self.embed(((past - level) / spread).unflatten(1, (-1, PATCH)))
        recalled, _ = self.memory(tokens)
        return level + spread * self.head(tokens + recalled)


def level_and_spread(past: Tensor) -> tuple[Tensor, Tensor]:
    """The series drift, so each model sees its past relative to these."""
    return past.mean(1, keepdim=True), past.std(1, keepdim=True) + 1e-3


def read_series(file: Path) -> Tensor:
    """`[channels, hours]`, scaled to the training months."""
    try:
        values = np.loadtxt(file, delimiter=",", skiprows=1, usecols=range(1, 8), encoding="utf-8", ndmin=2)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {file} ({error}); {SOURCE}")
    if len(values) < PARTS["test"][1] or not np.isfinite(values).all():
        sys.exit(f"error: {file} is not 20 whole months of readings; {SOURCE}")
    training = values[: PARTS["train"][1]]
    return torch.from_numpy((values - training.mean(0)) / training.std(0)).float().T


def windows(series: Tensor, part: str, horizon: int) -> tuple[Tensor, Tensor]:
    """Every past and future of every channel. The futures lie wholly in the part."""
    start, end = PARTS[part]
    rows = series[:, start - LOOKBACK : end].unfold(1, LOOKBACK + horizon, 1).flatten(0, 1)
    return rows[:, :LOOKBACK], rows[:, LOOKBACK:]


def fit_linear(past: Tensor, future: Tensor) -> Callable[[Tensor], Tensor]:
    """The best linear model of this form, by least squares."""

    def features(past: Tensor) -> Tensor:
        level, spread = level_and_spread(past)
        # The centred hours sum to zero, so one of them says nothing new.
        return torch.cat([(past - level)[:, 1:], spread], 1)

    weights = torch.linalg.lstsq(features(past), future - level_and_spread(past)[0], driver="gels").solution
    return lambda past: level_and_spread(past)[0] + features(past) @ weights


def fit_network(series: Tensor, horizon: int, writes: bool, steps: int, seed: int) -> nn.Module:
    """Of three points in training, the one that is best on the validation months."""
    torch.manual_seed(seed)
    (past, future), model = windows(series, "train", horizon), Forecaster(horizon, writes)
    validation = [x[::5] for x in windows(series, "validation", horizon)]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 3 * (third := -(-steps // 3)))
    candidates = []
    for _ in range(3):
        model.train()
        for rows in torch.randint(len(past), (third, BATCH)):
            F.mse_loss(model(past[rows]), future[rows]).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        candidates.append(copy.deepcopy(model.eval()))
    return min(candidates, key=lambda candidate: squared_error(candidate, *validation))


@torch.no_grad()
def squared_error(model: Callable[[Tensor], Tensor], past: Tensor, future: Tensor) -> float:
    return F.mse_loss(torch.cat([model(rows) for rows in past.split(BATCH)]), future).item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--horizons", type=int, nargs="+", choices=(96, 192, 336, 720), default=[96, 192, 336, 720]
    )
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    series, errors = read_series(options.file), []
    print(f"Mean squared error on the test months\n{'hours':>6}{'linear':>9}{'memory':>9}{'writes off':>12}")
    for horizon in options.horizons:
        models = [fit_linear(*windows(series, "train", horizon))]
        models += [
            fit_network(series, horizon, writes, options.steps, options.seed) for writes in (True, False)
        ]
        errors.append([squared_error(model, *windows(series, "test", horizon)) for model in models])
        print("{:>6}{:9.3f}{:9.3f}{:12.3f}".format(horizon, *errors[-1]), flush=True)
    print("{:>6}{:9.3f}{:9.3f}{:12.3f}".format("mean", *map(fmean, zip(*errors, strict=True))))
    print(f"The Titans paper reports {PAPER:.3f}, as the mean of the four horizons.")


if __name__ == "__main__":
    main()
