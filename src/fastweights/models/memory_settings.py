"""How a config's settings reach a memory: the built-in one, a shipped one or a user's own.

The last two are usually a `functools.partial` of `NeuralMemory`, which fixes some of its arguments.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from fastweights.layers import NeuralMemory
from fastweights.memories import MEMORIES
from fastweights.models.config import Config

MakeMemory = Callable[..., NeuralMemory]

# Each setting's name as an argument of `NeuralMemory`.
_ARGUMENTS = {
    "memory_head_size": "head_size",
    "memory_depth": "depth",
    "memory_expansion": "expansion",
    "chunk_size": "chunk_size",
    "memory_objective": "objective",
    "memory_rule": "rule",
    "memory_decay_to": "decay_to",
    "memory_momentum": "momentum",
    "memory_decay": "decay",
    "memory_rate": "rate",
    "convolution_size": "convolution_size",
    "memory_writes": "writes",
}


def make_memory(config: Config, make: MakeMemory) -> NeuralMemory:
    """One block's memory, with each setting that `make` leaves open."""
    if isinstance(make, nn.Module) or not callable(make):
        raise ValueError(
            f"memory is a {type(make).__name__}, but each block makes its own; pass a function of "
            "(dim, heads, **settings), such as partial(NeuralMemory, rule=..., structure=...)"
        )
    settings = {
        argument: getattr(config, name) for name, argument in _ARGUMENTS.items() if _is_open(make, argument)
    }
    # A user's function may not know the later arguments, which are None unless they are set.
    settings = {argument: value for argument, value in settings.items() if value is not None}
    if config.memory_starts_empty and make not in MEMORIES.values():
        settings["starts_empty"] = True
    memory = make(config.hidden_size, config.memory_heads or config.num_attention_heads, **settings)
    if not isinstance(memory, NeuralMemory):
        raise ValueError(
            f"the memory is a {type(memory).__name__}, not a NeuralMemory; give any other layer as a mixer"
        )
    return memory


def check_followed(config: Config, memories: Mapping[str, MakeMemory], also: Collection[str] = ()) -> None:
    """Refuses a changed setting that none of `memories` follows. Other layers follow those in `also`."""
    for name, argument in _ARGUMENTS.items():
        value = getattr(config, name)
        if name in also or value == getattr(type(config), name):
            continue
        if not any(_is_open(m, argument) or _fixed(m).get(argument) == value for m in memories.values()):
            raise ValueError(
                f"{name}={value!r} would have no effect on {' or '.join(memories)}; leave the setting out"
            )


def _fixed(make: MakeMemory) -> dict[str, Any]:
    return make.keywords if isinstance(make, partial) else {}


def _is_open(make: MakeMemory, argument: str) -> bool:
    fixed = _fixed(make)
    if argument in ("depth", "expansion") and fixed.get("structure") is not None:
        return False
    if argument == "decay_to" and not getattr(fixed.get("rule"), "uses_decay", True):
        return False
    return argument not in fixed and not (argument == "expansion" and fixed.get("depth") == 1)
