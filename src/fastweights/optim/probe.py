"""The levels of an optimizer that declares none, so that `describe_levels` takes any optimizer.

A copy takes steps on tiny stand-ins for the parameters. A slot of its state is a memory if other gradients
leave other values in it. If gradients −2 times as large make a slot −2 times as large, it compresses
gradients; if 4 times, their squares.
"""

import math
from collections import defaultdict
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastweights.layers.base import Level
from fastweights.optim.base import trained

_STEPS = 130
# Each axis of a stand-in has a size of its own, so that a slot's shape shows which axes it follows.
_AXES = (3, 5, 7, 2, 4, 6)
_FACTOR = -2.0
_BY_ANSWER = {
    _FACTOR: ("gradients", "dot product"),
    _FACTOR**2: ("squared gradients", "squared error"),
    abs(_FACTOR): ("gradient magnitudes", "not known"),
}
_OTHER = ("a function of the gradients", "not known")

# For a kind of parameter and the name of a slot, the slot's value by step. It may appear late.
_History = dict[tuple[int, str], dict[int, Tensor]]


def probe_levels(optimizer: Optimizer) -> list[Level]:
    """One level for each slot and kind of parameter. A kind is a group and a number of dimensions."""
    by_kind = defaultdict(list)
    for index, group in enumerate(optimizer.param_groups):
        for parameter in trained(group):
            by_kind[index, parameter.ndim].append(parameter)
    kinds = list(by_kind.values())
    try:
        history, scaled, other = (
            _watch(optimizer, kinds, seed, factor) for seed, factor in ((0, 1.0), (0, _FACTOR), (1, 1.0))
        )
    except Exception as error:
        raise ValueError(
            f"cannot find the levels of {type(optimizer).__name__} by stepping a copy of it ({error}); "
            "give it a method memory_levels()"
        ) from error

    levels = []
    for (kind, name), values in history.items():
        others = other[kind, name]
        written = next((step for step, x in values.items() if not torch.equal(x, others.get(step, x))), None)
        if written is None:
            continue  # a counter or a constant
        compresses, objective = _content(values[written], scaled[kind, name].get(written, values[written]))
        changes = [step for last, step in pairwise(values) if not torch.equal(values[last], values[step])]
        levels.append(
            Level(
                name=name,
                parameters=sum(_real_size(values[written], parameter) for parameter in kinds[kind]),
                compresses=compresses,
                objective=objective,
                period=math.gcd(*(step - written for step in changes)) or written,
                unit="step",
            )
        )
    return levels


def _watch(optimizer: Optimizer, kinds: list[list[Tensor]], seed: int, factor: float) -> _History:
    """Steps a fresh copy on random gradients. The first parameter of each kind stands for the rest."""
    copy, stand_ins = _fresh_copy(optimizer)
    watched = [stand_ins[id(parameters[0])] for parameters in kinds]
    generator = torch.Generator().manual_seed(seed)
    history: _History = defaultdict(dict)
    with torch.random.fork_rng(devices=[]):  # The optimizer may draw noise.
        for step in range(1, _STEPS + 1):
            for x in watched:
                x.grad = factor * torch.randn(x.shape, generator=generator, device="cpu").to(x)
            copy.step()
            for kind, x in enumerate(watched):
                slots = {name: slot for part in _parts(copy) for name, slot in part.state[x].items()}
                for name, slot in slots.items():
                    if isinstance(slot, Tensor):
                        history[kind, name][step] = slot.detach().clone()
    return history


def _fresh_copy(optimizer: Optimizer) -> tuple[Optimizer, dict[int, Any]]:
    """A copy without state or hooks, and what it has in place of each parameter, by the parameter's id."""
    # Stand-ins start at zero, so that weight decay adds nothing to the first gradient.
    stand_ins: dict[int, Any] = {
        id(p): nn.Parameter(torch.zeros(_AXES[: p.ndim], device="cpu" if p.is_meta else p.device))
        for group in optimizer.param_groups
        for p in group["params"]
    }
    replaced = {**stand_ins, **{id(part.state): defaultdict(dict) for part in _parts(optimizer)}}
    # A scheduler leaves a `step` on the instance that would step the original.
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.endswith("_hooks")
    }
    copy = object.__new__(type(optimizer))
    Optimizer.__setstate__(copy, deepcopy(attributes, replaced))
    for group in copy.param_groups:
        if group.get("lr") == 0:  # A warm-up starts here, and a slot may be written in proportion to it.
            group["lr"] = 1e-3
    return copy, stand_ins


def _parts(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that this one is built on, then itself."""
    return [*(value for value in vars(optimizer).values() if isinstance(value, Optimizer)), optimizer]


def _content(value: Tensor, scaled: Tensor) -> tuple[str, str]:
    """What a slot compresses and its objective, from its first write under both scales of gradient."""
    for answer, content in _BY_ANSWER.items():
        if value.any() and torch.allclose(scaled.double(), answer * value.double(), rtol=1e-3, atol=0):
            return content
    return _OTHER


def _real_size(slot: Tensor, parameter: Tensor) -> int:
    """The numbers that a stand-in's `slot` would hold for `parameter`."""
    axes = _AXES[: parameter.ndim]
    sizes = {math.prod(axes): parameter.numel(), **dict(zip(axes, parameter.shape, strict=True))}
    return math.prod(sizes.get(size, size) for size in slot.shape)
