"""Training in one process, or in the several that `torchrun` starts. The loop is written once for both.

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

from fastweights.common.devices import find_device, process_group
from fastweights.layers import NeuralMemory
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter.model import AdaptedModel

Trained = CausalLM | AdaptedModel  # what a run trains

_NO_START = -1
_PREPARATION = timedelta(days=1)  # The others wait while the first process tokenizes the text.


class Processes:
    """This process, of so many. Each has a device of its own."""

    def __init__(self, device: str = "auto", rank: int = 0, count: int = 1) -> None:
        self.device, self.rank, self.count = find_device(device), rank, count
        self._alone, self._unwrapped = count == 1, list[nn.Parameter]()
        self._waiting: Any = None if self._alone else dist.new_group(backend="gloo", timeout=_PREPARATION)

    def announce_start(self, step: int) -> None:
        """Lets the other processes begin, from the checkpoint of `step`. Only the first call counts."""
        if self._waiting is not None:
            group, self._waiting = self._waiting, None
            dist.broadcast(torch.tensor(step), 0, group)

    def await_start(self) -> int | None:
        """The step to begin from, or None if the first process has found nothing to train."""
        dist.broadcast(step := torch.tensor(0), 0, self._waiting)
        return None if step == _NO_START else int(step)

    def spread(self, model: Trained, parallel: str) -> nn.Module:
        """Puts `model` on the devices, and returns the module to call. Make the optimizer afterwards."""
        self._unwrapped = []
        if self._alone:
            return model.to(self.device)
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

    def share_gradients(self) -> None:
        """Ends a step's backward passes. Every parameter must have a gradient by now."""
        for parameter in self._unwrapped:
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad.div_(self.count))

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` over the processes, in place."""
        if not self._alone:
            dist.all_reduce(values)
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        values = [value] * self.count
        if not self._alone:
            dist.all_gather_object(values, value)
        return values


def accumulating(model: nn.Module, more_follow: bool) -> AbstractContextManager:
    """Wraps one forward and backward pass. If `more_follow` in this step, DDP skips its all-reduce."""
    # FSDP reduces after every batch: to wait, each process would have to hold unsharded gradients.
    return model.no_sync() if more_follow and isinstance(model, DistributedDataParallel) else nullcontext()


def _checkpoints_reentrantly(model: Trained) -> bool:
    """Only that kind of activation checkpointing can run a memory that is made from parts."""
    if isinstance(model, AdaptedModel) or not any(block.gradient_checkpointing for block in model.layers):
        return False
    updates = [module._update for module in model.modules() if isinstance(module, NeuralMemory)]
    return bool(getattr(model.config, "custom_memory", None)) or not all(x.is_built_in for x in updates)


@contextmanager
def joined(device: str = "auto") -> Iterator[Processes]:
    """Joins the process group. If the first process ends without starting a run, the others end too."""
    with process_group(device) as (own, rank, count):
        processes = Processes(str(own), rank, count)
        try:
            yield processes
        finally:
            if not rank:
                processes.announce_start(_NO_START)
