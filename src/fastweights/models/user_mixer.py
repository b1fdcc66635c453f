"""A user's own mixer in a block of ours.

It is made as `make(dim, heads)` and called like our layers, as `y, state = mixer(x, state, mask, reset)`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fastweights.common.errors import InputError
from fastweights.layers.neural_memory import MemoryLayer
from fastweights.models.base import Mixed, SelfInitialised, remember
from fastweights.ops.state import State

MakeMixer = Callable[[int, int], nn.Module]


@dataclass(frozen=True, eq=False)
class UserState(State):
    """A user's tuples, lists and dicts, flattened so that a cache can reach the tensors in them."""

    leaves: tuple[Tensor | State | None, ...]
    tree: pytree.TreeSpec


class UserMixer(SelfInitialised):
    """Gives the user's `module` the interface of our mixers, and keeps the weights that it starts with."""

    def __init__(self, name: str, make: MakeMixer, dim: int, heads: int) -> None:
        super().__init__()
        self.name, self._make = name, partial(make, dim, heads)
        self.module = self._make()
        if not isinstance(self.module, nn.Module):
            raise InputError(
                f"the mixer {name} made a {type(self.module).__name__}; return a torch.nn.Module"
            )
        for part in self.module.modules():
            # Loading builds on the meta device, where such a tensor would stay.
            if loose := [key for key, value in vars(part).items() if isinstance(value, Tensor)]:
                raise InputError(f"the mixer {name} has a plain tensor, {loose[0]}; use register_buffer")
            vars(part)["_is_hf_initialized"] = True  # Otherwise transformers draws its weights as ours.

    def description(self) -> dict[str, Any]:
        """What a config records about the mixer."""
        bounded = getattr(self.module, "state_is_bounded", isinstance(self.module, MemoryLayer))
        return {"class": type(self.module).__name__, "state_is_bounded": bool(bounded)}

    def _first_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        # No checkpoint holds a buffer that is not persistent, and only the constructor knows its values.
        fresh = self._make()
        values = dict(chain(fresh.named_parameters(), fresh.named_buffers()))
        for name, tensor in chain(self.module.named_parameters(), self.module.named_buffers()):
            if name in values:  # An adapter may have added others.
                yield tensor, values[name]

    def forward(
        self,
        x: Tensor,
        state: UserState | None,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: None,
        traced: bool,
    ) -> Mixed:
        own = None if state is None else pytree.tree_unflatten(state.leaves, state.tree)
        if isinstance(self.module, MemoryLayer):
            y, own, trace = remember(self.module, x, own, mask, reset, None, traced)
        else:
            (y, own), trace = self._checked_pair(self.module(x, own, mask, reset), x), None
        leaves, tree = pytree.tree_flatten(own)
        for leaf in leaves:
            self._check_leaf(leaf, len(x))
        return y, UserState(tuple(leaves), tree), trace

    def _checked_pair(self, result: Any, x: Tensor) -> tuple[Tensor, Any]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise InputError(f"the mixer {self.name} returned no pair; return y, state")
        if result[0].shape != x.shape:
            raise InputError(
                f"the mixer {self.name} maps {list(x.shape)} to {list(result[0].shape)}; keep the shape"
            )
        return result

    def _check_leaf(self, leaf: Any, rows: int) -> None:
        """Beam search reorders a state by its tensors' first dimension, and would miss anything else."""
        is_tensor = isinstance(leaf, Tensor)
        if leaf is None or isinstance(leaf, State) or (is_tensor and leaf.shape[:1] == (rows,)):
            return
        found = f"tensor of shape {list(leaf.shape)}" if is_tensor else f"value of type {type(leaf).__name__}"
        raise InputError(
            f"the state of the mixer {self.name} holds a {found}; keep it in tensors whose first dimension "
            "is the batch, alone or in tuples, lists and dicts"
        )
