"""The time of a Hope training step beside a MAG step with as many parameters.

python benchmarks/hope_cost.py
"""

from functools import partial

import torch
from scaling import median_seconds

from fastweights.common.terminal import table_lines
from fastweights.models.presets import build, preset

MODELS = {
    "MAG": {},
    "Hope": dict(model="hope"),
    "Hope, periods 16, 64 and 256": dict(model="hope", continuum_periods=[16, 64, 256]),
    "Hope without self-modification": dict(model="hope", self_modifying=False),
    "Hope without the continuum": dict(model="hope", continuum_periods=[]),
}


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    torch.manual_seed(0)
    ids = torch.randint(256, (4, 512))
    rows = [["preset", "model", "seconds", "in MAGs"]]
    for size in ("tiny", "small"):
        models = [build(preset(size, **changes)) for changes in MODELS.values()]
        jobs = [
            partial(step, model, torch.optim.AdamW(model.parameters(), fused=True), ids) for model in models
        ]
        seconds = median_seconds(jobs, 5)
        for name, each in zip(MODELS, seconds, strict=True):
            rows.append([size, name, f"{each:.3f}", f"{each / seconds[0]:.2f}×"])
    print(*table_lines(rows, right=[2, 3]), sep="\n")
