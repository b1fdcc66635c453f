"""The memory beside one attention module, and its place in the model's cache."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import DummyLayer

from fastweights.layers import NeuralMemory
from fastweights.layers.neural_memory import NeuralMemoryState
from fastweights.models.offloading import weights_loaded

# The keyword under which a call's mask, resets and states travel down to each attention module. As an
# argument, it is still there when gradient checkpointing runs a block again.
STREAM = "fastweights_stream"
# A branch's name in its attention module.
BRANCH = "memory_branch"


class MemoryStates(DummyLayer):
    """One more layer at the end of a cache. It holds each branch's state, and follows beams."""

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, NeuralMemoryState] = {}

    @classmethod
    def of(cls, cache: Cache) -> "MemoryStates":
        if not isinstance(cache.layers[-1], cls):
            if cache.get_seq_length():
                raise ValueError(
                    "this cache was filled without the memory, by another model or by prefix tuning; "
                    "start again with an empty one"
                )
            cache.layers.append(cls())
        last: Any = cache.layers[-1]
        return last

    def reset(self) -> None:
        self.states = {}

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a memory cannot unlearn tokens; copy the cache earlier and go on from the copy")

    def batch_select_indices(self, indices: Tensor) -> None:
        self.states = {block: state.select(indices) for block, state in self.states.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if state := next(iter(self.states.values()), None):
            self.batch_select_indices(torch.arange(state._rows()).repeat_interleave(repeats))


class MemoryBranch(nn.Module):
    """y = attention(x) + scale · gate · up(memory(down(norm(x)))), with a gate that starts at zero."""

    scale: Tensor

    def __init__(self, block: int, width: int, dim: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.block = block
        self.norm = nn.LayerNorm(width)
        self.down = nn.Linear(width, dim, bias=False)
        self.memory = NeuralMemory(dim, **options)
        self.up = nn.Linear(dim, width, bias=False)
        self.gate = nn.Parameter(torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        nn.init.normal_(self.down.weight, std=width**-0.5)
        nn.init.normal_(self.up.weight, std=dim**-0.5)

    def forward(
        self, x: Tensor, mask: Tensor | None, reset: Tensor | None, carried: MemoryStates | None
    ) -> Tensor:
        """`x` and the result are `[batch, time, width]`. `carried` is brought up to date."""
        states = {} if carried is None else carried.states
        # A forward hook sees its input from before a device_map moved it.
        device = self.gate.device
        mask, reset = (None if flags is None else flags.to(device) for flags in (mask, reset))
        inputs = self.down(self.norm(x.to(device, self.gate.dtype)))
        read, state = self.memory(inputs, states.get(self.block), mask, reset)
        states[self.block] = state
        return (self.scale * self.gate * self.up(read)).to(x.dtype)


def add_memory(attention: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """A forward hook. It looks the branch up at each call, as peft may have wrapped it."""
    if STREAM not in kwargs:
        raise ValueError("this model does not pass keywords on to its attention, which the memory needs")
    branch = attention.get_submodule(BRANCH)
    offloaded = next(branch.parameters()).is_meta
    if offloaded and branch.training and torch.is_grad_enabled():
        raise ValueError("an offloaded memory cannot train; attach it after the model has its device_map")
    with weights_loaded(branch) if offloaded else nullcontext():
        read = branch(attention_input(args, kwargs), *kwargs[STREAM])
    return output + read if isinstance(output, Tensor) else (output[0] + read, *output[1:])


def attention_input(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]
