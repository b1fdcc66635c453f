"""A step of each optimizer of `fastweights train`, beside torch's nearest one."""

from collections.abc import Iterator
from functools import partial

import torch

from fastweights.lab.training.optimizers import make_optimizer
from fastweights.lab.training.settings import OPTIMIZERS
from fastweights.models.presets import build, preset
from speed.cases import Bench, Case, Job, Rivals, Timing

ORTHOGONAL = ("muon", "m3", "deep-momentum")


def torch_muon(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Muon([parameter for parameter in model.parameters() if parameter.ndim == 2])


def steps(bench: Bench, name: str, size: str, width: int) -> Rivals:
    def job(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Job:
        def step() -> Timing:
            ids = torch.randint(256, (1, 64))
            model(ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            start = bench.clock()
            optimizer.step()
            optimizer.zero_grad()
            return Timing(bench.clock() - start)

        return step

    ours, theirs = (build(preset(size, hidden_size=width)) for _ in range(2))
    rival = torch_muon(theirs) if name in ORTHOGONAL else torch.optim.AdamW(theirs.parameters())
    return Rivals(job(ours, make_optimizer(name, ours, None)), job(theirs, rival))


def cases(bench: Bench) -> Iterator[Case]:
    for size, width in [("tiny", bench.size(128, 64)), ("small", bench.size(256, 64))]:
        for name in (name for name in OPTIMIZERS if name != "sgd" and not name.endswith("-paper")):
            rival = "torch's Muon, matrices only" if name in ORTHOGONAL else "torch's AdamW"
            prepare = partial(steps, bench, name, size, width)
            yield Case(f"optimizer, {name}", f"{size}, width {width}", rival, prepare, repeats=3)
