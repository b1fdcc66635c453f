"""What our optimizers share: the loop over parameters, and how they describe their levels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweights.layers.base import Level
from fastweights.ops.matrices import widened

Group = dict[str, Any]
# What a slot of an optimizer's state compresses, and under which objective.
GRADIENTS, SQUARES = ("gradients", "dot product"), ("squared gradients", "squared error")


class NestedOptimizer(torch.optim.Optimizer):
    """A subclass checks a group in `_check`, lists its `_levels`, and moves one parameter in `_update`."""

    _check: Callable[[Group], None]
    _levels: Callable[[Group], list[Level]]
    _update: Callable[[Tensor, Tensor, Group], None]

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else.
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch casts each slot to its parameter's type, in which the squares can underflow.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                if (squares := state_dict["state"].get(index, {}).get("squares")) is not None:
                    self.state[parameter]["squares"] = squares.to(widened(parameter.detach()))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Calls `closure` first, and returns its loss."""
        return step_each(self, closure)

    def memory_levels(self) -> list[Level]:
        """The memories of each group. See `describe_levels`."""
        return [level for group in self.param_groups for level in self._levels(group)]


@torch.no_grad()
def step_each(optimizer: Any, closure: Callable[[], Any] | None) -> Any:
    """AdamW's weight decay and then `optimizer._update`, for each parameter that has a gradient."""
    with torch.enable_grad():
        loss = None if closure is None else closure()
    work = [(p, group) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if any(parameter.grad.is_sparse or parameter.is_complex() for parameter, _ in work):
        raise ValueError(f"{type(optimizer).__name__} needs dense, real gradients; use another optimizer")
    for parameter, group in work:
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        if parameter.numel():
            optimizer._update(parameter, parameter.grad, group)
    return loss


def trained(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.requires_grad]


def slot_level(name: str, group: Group, compresses: str, objective: str, period: int = 1) -> Level:
    """A level that holds one number for each trained number of `group`."""
    return Level(name, sum(p.numel() for p in trained(group)), compresses, objective, period, "step")
