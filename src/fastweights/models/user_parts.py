"""A user's own memory and mixers in a model of ours.

A checkpoint holds no code. Its config describes the code that it was made with, and the model refuses to be
built without that.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, get_args

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fastweights.common.errors import InputError
from fastweights.layers.base import has_writes
from fastweights.layers.neural_memory import MemoryLayer, NeuralMemory
from fastweights.memories import MEMORIES
from fastweights.models.blocks import Call, Mixed, remember
from fastweights.models.settings import BUILT_IN_MIXERS, WITH_MEMORY, MakeMemory, TitansConfig
from fastweights.ops.rules import RuleName
from fastweights.ops.state import State

# From `(dim, heads)` to a module that is called like our layers: `y, state = mixer(x, state, mask, reset)`.
MakeMixer = Callable[[int, int], nn.Module]
Part = Literal["memory", "rule", "mixer"]


class CodeError(InputError):
    """A model lacks its author's code, or was given other code. A command names its flag as the `remedy`."""

    def __init__(self, cause: str, remedy: str = "", part: Part | None = None, name: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)  # Unpickling gives only the message.
        self.cause, self.remedy, self.part, self.name = cause, remedy, part, name


def make_memory(config: TitansConfig, make: MakeMemory) -> NeuralMemory:
    """One block's memory: the built-in one, a shipped one or a user's."""
    heads = config.memory_heads or config.num_attention_heads
    memory = make(config.hidden_size, heads, **config._memory_arguments(make))
    if not isinstance(memory, NeuralMemory):
        raise ValueError(f"the memory is a {type(memory).__name__}, not a NeuralMemory; give it as a mixer")
    return memory


def with_parts_recorded(
    config: TitansConfig, memory: MakeMemory | None, mixers: Mapping[str, MakeMixer]
) -> TitansConfig:
    """`config`, or a copy that describes `memory` and `mixers`. Raises unless they fit it."""
    config._check()
    if memory is not None or mixers:
        config = copy.deepcopy(config)
    if memory is not None:
        if not config._is_saved:
            config.memory_starts_empty = False  # A user's memory chooses for itself.
        _check_memory(config, memory)
    config.custom_memory = _memory_record(config, memory)
    config.custom_mixers = _mixer_records(config, mixers)
    return config


def _check_memory(config: TitansConfig, memory: MakeMemory) -> None:
    if isinstance(memory, str):
        raise ValueError(f"memory= takes code; choose a shipped memory with memory_type={memory!r}")
    if isinstance(memory, nn.Module) or not callable(memory):
        raise ValueError(
            f"memory is a {type(memory).__name__}, but each block makes its own; pass a function of "
            "(dim, heads, **settings), such as partial(NeuralMemory, rule=..., structure=...)"
        )
    if config.memory_type is not None:
        raise ValueError("there are both a memory_type and a memory of your own; leave one out")
    if not config._has_default_memory():
        raise ValueError(f"no block would use your memory; choose a variant from {', '.join(WITH_MEMORY)}")
    config._refuse(config._idle_settings(memory))


def _memory_record(config: TitansConfig, memory: MakeMemory | None) -> dict[str, Any] | None:
    given = None if memory is None else make_memory(config, memory)._parts
    if not (stored := config.custom_memory):
        return given
    built_in = {"structure": None, "objective": config.memory_objective, "rate": 1}
    is_rule_alone = built_in.items() <= stored.items() and stored["rule"] not in get_args(RuleName)
    part: Part = "rule" if is_rule_alone else "memory"
    if given is None:
        about = (f"{name} {stored[name]}" for name in ("structure", "objective", "rule") if stored.get(name))
        cause = f"this model has a memory of its author's making ({', '.join(about)})"
        raise CodeError(cause, "pass it as memory=", part)
    for name, value in ({"starts_empty": None} | stored).items():
        if given.get(name) != value:
            cause = f"this model's memory has {name} {value!r}, not {given.get(name)!r}"
            raise CodeError(cause, "pass the same memory, or set custom_memory=None to change it", part)
    return given


def _mixer_records(config: TitansConfig, mixers: Mapping[str, MakeMixer]) -> dict[str, Any] | None:
    stored, known, records = config.custom_mixers or {}, [*BUILT_IN_MIXERS, *mixers], {}
    for name in sorted(config._mixers().difference(known)):
        if name in stored:
            cause = f"this model has a mixer of its author's making, {name} (class {stored[name]['class']})"
        elif name in MEMORIES:
            raise ValueError(f"in layer_pattern, {name} is a memory; give it a variant, as in lmm:{name}")
        else:
            cause = f"layer_pattern has {name!r}, which is none of {', '.join(known)}"
        raise CodeError(cause, f'pass it as mixers={{"{name}": ...}}', "mixer", name)
    for name, make in mixers.items():
        if name in BUILT_IN_MIXERS:
            raise ValueError(f"{name} is the name of a built-in mixer; call yours something else")
        if name not in config._mixers():
            raise ValueError(f"no block would use the mixer {name}; put it in layer_pattern, or leave it out")
        mixer = UserMixer(config, name, make)
        kind = type(mixer.module).__name__
        if name in stored and stored[name]["class"] != kind:
            cause = f"this model's mixer {name} is a {stored[name]['class']}, not a {kind}"
            raise CodeError(cause, "pass the same one, or set custom_mixers=None to change it", "mixer", name)
        bounded = getattr(mixer.module, "state_is_bounded", mixer.has_trace)
        records[name] = {"class": kind, "state_is_bounded": bool(bounded)}
    return records or None


@dataclass(frozen=True, eq=False)
class UserState(State):
    """A user's tuples, lists and dicts, flattened so that a cache can reach the tensors in them."""

    leaves: tuple[Tensor | State | None, ...]
    tree: pytree.TreeSpec


class UserMixer(nn.Module):
    """Gives the user's `module` the interface of our mixers, and keeps the weights that it starts with."""

    def __init__(self, config: TitansConfig, name: str, make: MakeMixer) -> None:
        super().__init__()
        self.name, self._make = name, partial(make, config.hidden_size, config.num_attention_heads)
        self.module = self._make()
        if not isinstance(self.module, nn.Module):
            raise self._fault(f"made a {type(self.module).__name__}; return a torch.nn.Module")
        if not (config.memory_writes or config._is_saved) and has_writes(self.module):
            raise ValueError(f"memory_writes=False does not reach the mixer {name}; give it writes=False")
        for part in self.module.modules():
            # Loading builds on the meta device, where such a tensor would stay.
            if loose := [key for key, value in vars(part).items() if isinstance(value, Tensor)]:
                raise self._fault(f"has a plain tensor, {loose[0]}; use register_buffer")
            vars(part)["_is_hf_initialized"] = True  # Otherwise transformers draws its weights as ours.
        self.has_trace = isinstance(self.module, MemoryLayer)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        # No checkpoint holds a buffer that is not persistent, and only the constructor knows its values.
        fresh = self._make()
        values = dict(chain(fresh.named_parameters(), fresh.named_buffers()))
        for name, tensor in chain(self.module.named_parameters(), self.module.named_buffers()):
            if name in values:  # An adapter may have added others.
                yield tensor, values[name]

    def forward(self, x: Tensor, state: UserState | None, prefix: None, call: Call) -> Mixed:
        own = None if state is None else pytree.tree_unflatten(state.leaves, state.tree)
        if self.has_trace:
            y, own, trace = remember(self.module, x, own, None, call)
        else:
            result, trace = self.module(x, own, call.mask, call.reset), None
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
                raise self._fault("returned no pair; return y, state")
            y, own = result
        if y.shape != x.shape:
            raise self._fault(f"maps {list(x.shape)} to {list(y.shape)}; keep the shape")
        leaves, tree = pytree.tree_flatten(own)
        for leaf in leaves:
            self._check_leaf(leaf, len(x))
        return y, UserState(tuple(leaves), tree), trace

    def _check_leaf(self, leaf: Any, rows: int) -> None:
        """Beam search reorders a state by its tensors' first dimension, and would miss anything else."""
        is_tensor = isinstance(leaf, Tensor)
        if leaf is None or isinstance(leaf, State) or (is_tensor and leaf.shape[:1] == (rows,)):
            return
        found = f"tensor of shape {list(leaf.shape)}" if is_tensor else f"value of type {type(leaf).__name__}"
        raise self._fault(
            f"has a {found} in its state; keep that in tensors whose first dimension is the batch, alone or "
            "in tuples, lists and dicts"
        )

    def _fault(self, what: str) -> InputError:
        return InputError(f"the mixer {self.name} {what}")


def checkpoint_reentrantly(checkpoint: Callable, block: Callable, *inputs: Any) -> Mixed:
    """A user's memory needs `torch.func`, which runs only inside this kind of activation checkpointing.

    It follows only the tensors that are returned as such, so a trace is unpacked.
    """

    def unpacked(*inputs: Any) -> tuple[Any, ...]:
        x, state, trace = block(*inputs)
        return x, state, type(trace), *(() if trace is None else vars(trace).values())

    x, state, kind, *fields = checkpoint(unpacked, *inputs, use_reentrant=True)
    return x, state, kind(fields[0].detach(), *fields[1:]) if fields else None
