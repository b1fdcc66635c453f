"""Training in one process, or in the several that `torchrun` starts.

`Processes` is the case of one process, where every operation is trivial. `LaunchedProcesses` does the same
operations with `torch.distributed`, so the training loop is written once for both.

The first process, of rank 0, prepares the run and writes all its files. The others wait in `await_start`
until it tells them which step to train from.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from fastweights.common.devices import find_device, own_device
from fastweights.layers import NeuralMemory
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter import AdaptedModel

Trained = CausalLM | AdaptedModel  # what a run trains

_NO_START = -1
# The others wait while the first process tokenizes the text.
_PREPARATION_TIME = timedelta(days=1)


class Processes:
    """A run in this process alone."""

    rank, count = 0, 1

    def __init__(self, device: str = "auto") -> None:
        self.device: torch.device = find_device(device)

    def announce_start(self, step: int) -> None:
        """Lets the other processes begin, from the checkpoint of `step`."""

    def spread(self, model: Trained, parallel: str) -> nn.Module:
        """Puts `model` on the devices, and returns the module to call. Make the optimizer afterwards."""
        return model.to(self.device)

    def accumulating(self, model: nn.Module, more_follow: bool) -> AbstractContextManager:
        """Wraps one forward and backward pass. If `more_follow` in this step, DDP skips its all-reduce."""
        return nullcontext()

    def share_gradients(self) -> None:
        """Ends a step's backward passes. Every parameter must have a gradient by now."""

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` over the processes."""
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        return [value]


class LaunchedProcesses(Processes):
    """One of several processes, with a device each."""

    def __init__(self, device: str = "auto") -> None:
        self.device = own_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(self.device))
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.announced: bool = False
        self._unwrapped: list[nn.Parameter] = []
        self._start_group: Any = dist.new_group(backend="gloo", timeout=_PREPARATION_TIME)

    def announce_start(self, step: int) -> None:
        self.announced = True
        dist.broadcast(torch.tensor(step), 0, self._start_group)

    def await_start(self) -> int | None:
        """The step to begin from, or None if the first process has found nothing to train."""
        dist.broadcast(step := torch.tensor(0), 0, self._start_group)
        return None if step == _NO_START else int(step)

    def spread(self, model: Trained, parallel: str) -> nn.Module:
        self._unwrapped = []
        if parallel == "ddp" and _checkpoints_reentrantly(model):
            # DDP would not see the blocks' parameters in the graph, and would fail when their gradients came.
            self._unwrapped = list(model.to(self.device).parameters())
            for parameter in self._unwrapped:
                dist.broadcast(parameter.detach(), 0)
            return model
        # Parameters can go unused: a batch that carries on a stream has no need of the initial weights.
        if parallel == "ddp":
            return DistributedDataParallel(model.to(self.device), find_unused_parameters=True)
        assert isinstance(model, CausalLM)
        # FSDP warns that changing a block's output in place would be unsafe. Nothing here does so.
        warnings.filterwarnings("ignore", ".*returned a view tensor")
        mesh = init_device_mesh(self.device.type, (self.count,))
        for module in (*model.layers, model):
            sharded = fully_shard(module, mesh=mesh)
        sharded.set_reduce_scatter_unused_params(True)
        return model

    def accumulating(self, model: nn.Module, more_follow: bool) -> AbstractContextManager:
        # FSDP reduces after every batch: to wait, each process would have to hold unsharded gradients.
        local = more_follow and isinstance(model, DistributedDataParallel)
        return model.no_sync() if local else nullcontext()  # type: ignore[operator]

    def share_gradients(self) -> None:
        for parameter in self._unwrapped:
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad.div_(self.count))

    def sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values := values.clone())
        return values

    def gather(self, value: Any) -> list[Any]:
        dist.all_gather_object(values := [None] * self.count, value)
        return values


def _checkpoints_reentrantly(model: Trained) -> bool:
    """Only that kind of activation checkpointing can run a memory that is made from parts."""
    if isinstance(model, AdaptedModel):
        return False
    memories = (module for module in model.modules() if isinstance(module, NeuralMemory))
    from_parts = getattr(model.config, "custom_memory", None) or any(
        not m._update.is_built_in for m in memories
    )
    return any(block.gradient_checkpointing for block in model.layers) and bool(from_parts)


@contextmanager
def joined(device: str = "auto") -> Iterator[LaunchedProcesses]:
    """Joins the process group. If the first process ends without starting a run, the others end too."""
    processes = LaunchedProcesses(device)
    try:
        yield processes
    finally:
        if not processes.rank and not processes.announced:
            processes.announce_start(_NO_START)
    # Not after an error: the others may be waiting in a collective, and this would wait for them.
    dist.destroy_process_group()
