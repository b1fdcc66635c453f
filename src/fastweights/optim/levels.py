"""A model and its optimizer as one list of memories, from the fastest to the slowest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastweights.common.terminal import table_lines
from fastweights.layers.base import Level
from fastweights.optim.base import GRADIENTS, SQUARES, slot_level, trained
from fastweights.optim.muon import PortableMuon

# torch's optimizers cannot declare their own levels. These are the slots of each one's state that are
# memories, as: the slot's name, the option that switches it on if any, and what it holds.
_ADAM = [("exp_avg", None, GRADIENTS), ("exp_avg_sq", None, SQUARES)]
_AMSGRAD = [*_ADAM, ("max_exp_avg_sq", "amsgrad", SQUARES)]
_TORCH_SLOTS: dict[type[Optimizer], Sequence[tuple[str, str | None, tuple[str, str]]]] = {
    torch.optim.SGD: [("momentum_buffer", "momentum", GRADIENTS)],
    torch.optim.Muon: [("momentum_buffer", None, GRADIENTS)],
    PortableMuon: [("momentum_buffer", None, GRADIENTS)],
    torch.optim.Adam: _AMSGRAD,
    torch.optim.AdamW: _AMSGRAD,
    torch.optim.NAdam: _ADAM,
    torch.optim.RAdam: _ADAM,
    torch.optim.Adagrad: [("sum", None, SQUARES)],
}


class Levels(tuple[Level, ...]):
    """A tuple of levels that prints as a table."""

    def __repr__(self) -> str:
        rows = [("level", "parameters", "updated", "compresses", "objective")]
        rows += [(x.name, f"{x.parameters:,}", _rate(x), x.compresses, x.objective) for x in self]
        return "\n".join(table_lines(rows, right=[1]))


def describe_levels(model: nn.Module, optimizer: Optimizer | None = None) -> Levels:
    """The memories of `model` and `optimizer`, the most often updated first: a tuple that prints as a table.

    A module or an optimizer declares its own in a method `memory_levels()`. Those of torch's SGD, Adam,
    AdamW, NAdam, RAdam, Adagrad and Muon are known. Neither argument changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    declared = ((path, module) for path, module in model.named_modules() if hasattr(module, "memory_levels"))
    levels = [level for path, module in declared for level in _within(path, module.memory_levels())]
    weights: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if optimizer is not None:
        optimizer = _unwrapped(optimizer)
        weights = [parameter for group in optimizer.param_groups for parameter in trained(group)]
        if weights and set(weights).isdisjoint(model.parameters()):
            raise ValueError("the optimizer trains none of this model's parameters; give the model's own")
        levels += _within("optimizer", (level for level in optimizer_levels(optimizer) if level.parameters))
    if weights:
        # They come after the optimizer's levels of the same rate, which they depend on (Definition 2).
        size = sum(parameter.numel() for parameter in weights)
        levels.append(Level("weights", size, "the training data", "the training loss", 1, "step"))
    return Levels(sorted(_merged(levels), key=lambda level: (level.unit == "step", level.period)))


def optimizer_levels(optimizer: Optimizer) -> list[Level]:
    if hasattr(optimizer, "memory_levels"):
        return optimizer.memory_levels()
    if type(optimizer) not in _TORCH_SLOTS:  # A subclass may keep more than its base does.
        raise ValueError(
            f"the levels of {type(optimizer).__name__} are not known; give it a method memory_levels(), "
            "or leave the optimizer out"
        )
    return [
        slot_level(name, group, *content)
        for group in optimizer.param_groups
        for name, option, content in _TORCH_SLOTS[type(optimizer)]
        if option is None or group[option]
    ]


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """What is inside a wrapper that has no state of its own, such as Accelerate's."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, Optimizer) and "state" not in vars(optimizer):
        return _unwrapped(inner)
    return optimizer


def _within(path: str, levels: Iterable[Level]) -> list[Level]:
    return [replace(level, name=".".join(filter(None, (path, level.name)))) for level in levels]


def _merged(levels: list[Level]) -> list[Level]:
    """Levels that differ only in size and in the indices in their names become one, as `layers.*.memory`."""
    alike = defaultdict(list)
    for level in levels:
        pattern = ".".join("*" if part.isdigit() else part for part in level.name.split("."))
        alike[replace(level, name=pattern, parameters=0)].append(level)
    merged = []
    for kind, members in alike.items():
        columns = zip(*(member.name.split(".") for member in members), strict=True)
        name = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
        merged.append(replace(kind, name=name, parameters=sum(member.parameters for member in members)))
    return merged


def _rate(level: Level) -> str:
    return f"every {level.unit}" if level.period == 1 else f"every {level.period:,} {level.unit}s"
