"""What all layers that learn while they read have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Learner(nn.Module):
    """A layer whose `writes` can be switched off, and which chooses some of its submodules' first values."""

    writes: bool
    _description: str  # the settings that give a state its meaning

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the parameters that this layer chooses. Other submodules reset themselves."""
        for parameter, value in self._draw_parameters():
            parameter.copy_(value)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return self._description


def has_writes(module: nn.Module) -> bool:
    return any(isinstance(m, Learner) and m.writes for m in module.modules())


@contextmanager
def writes_disabled(module: nn.Module) -> Iterator[None]:
    """Inside the block, no memory in `module` writes or decays. Reads go on."""
    memories = [(m, m.writes) for m in module.modules() if isinstance(m, Learner)]
    for memory, _ in memories:
        memory.writes = False
    try:
        yield
    finally:
        for memory, writes in memories:
            memory.writes = writes
