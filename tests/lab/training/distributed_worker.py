"""Run by `torchrun`: saves the gradients of each prepared run in a folder. See test_distributed.py."""

import sys
from pathlib import Path

from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.loop import Loop
from fastweights.lab.training.prepared import Prepared
from fastweights.lab.training.processes import joined


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(run, processes):
    """Those of the first two steps. The second goes on from the state that the first leaves."""
    loop, found = Loop(Prepared(RunFolder(run), processes), 0), {}
    for step in range(2):
        loop.progress.global_step = step
        loop.accumulate_gradients()
        found |= {f"{step}.{name}": whole(p.grad).clone() for name, p in loop.model.named_parameters()}
        loop.model.zero_grad()
    return found


if __name__ == "__main__":
    with joined() as processes:
        processes.announce_start(0)
        for run in sorted(Path(sys.argv[1]).glob("run-*")):
            save_file(gradients(run, processes), run / f"gradients-{processes.rank}.safetensors")
