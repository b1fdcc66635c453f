"""Equation 53 of Nested Learning, a valley that winds: momentum beside delta momentum.

    python benchmarks/toy_problem.py --plot toy.png

The paper gives the start but not k, α, ω or the rates. So this tries several valleys, and gives each
optimizer its best rate from one grid. A run ends when it has come within 0.05 of the minimum to stay.
"""

import argparse
import math
from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure

from fastweights.optim import DeltaMomentum

START, STEPS, NEAR = (-3.5, 2.0), 500, 0.05
VALLEYS = list(product((1, 5), (0.3, 0.8), (2, 6)))  # k, α, ω
RATES = torch.logspace(-3.5, -0.5, 25).tolist()
OPTIMIZERS = {
    "momentum 0.9": dict(momentum=0.9, erasure=0.0),
    "delta momentum 0.9": dict(momentum=0.9),
    "momentum 0.7": dict(momentum=0.7, erasure=0.0),
    "delta momentum 0.7": dict(momentum=0.7),
}


def psi(r, theta, k, alpha, omega):
    return r**2 + k * (r - theta + alpha * torch.sin(omega * r)) ** 2


def best_run(valley, options):
    """The steps that the best rate needs, or infinity, and its path `[steps, 2]`."""
    points = [torch.tensor(START, dtype=torch.float64, requires_grad=True) for _ in RATES]
    groups = [{"params": [point], "lr": lr} for point, lr in zip(points, RATES, strict=True)]
    optimizer, paths = DeltaMomentum(groups, **options), []
    for _ in range(STEPS):
        paths.append(torch.stack(points))
        optimizer.zero_grad()
        psi(*paths[-1].T, *valley).sum().backward()
        optimizer.step()
    paths = torch.stack(paths, 1).detach()
    far = ~(paths.norm(dim=-1) < NEAR)
    steps, best = (far * torch.arange(1, STEPS + 1)).amax(1).min(0)
    return int(steps) if steps < STEPS else math.inf, paths[best, : steps + 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = torch.meshgrid(torch.linspace(-4, 3, 200), torch.linspace(-4, 3, 200), indexing="xy")
    print("k, α, ω", *OPTIMIZERS, sep=" | ")
    for valley, axes in zip(VALLEYS, figure.subplots(2, 4, sharex=True, sharey=True).flat, strict=True):
        runs = {name: best_run(valley, options) for name, options in OPTIMIZERS.items()}
        print(valley, *(steps for steps, _ in runs.values()), sep=" | ", flush=True)
        axes.contour(*grid, psi(*grid, *valley).log1p(), 8, colors="0.85", linewidths=0.6)
        for name in list(runs)[:2]:
            axes.plot(*runs[name][1].T, label=name, linewidth=1)
        axes.set(title="k={}, α={}, ω={}".format(*valley), xlim=(-4, 3), ylim=(-4, 3))
    figure.supxlabel("r")
    figure.supylabel("θ")
    axes.legend(fontsize=8, frameon=False)
    figure.savefig(arguments.plot, dpi=80)


if __name__ == "__main__":
    main()
