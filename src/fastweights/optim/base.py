"""What our optimizers share: the loop over parameters, and how they describe their levels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweights.common.checks import check_range
from fastweights.layers.base import Level
from fastweights.ops.matrices import widened

Group = dict[str, Any]


class NestedOptimizer(torch.optim.Optimizer):
    """A subclass checks a group in `_check`, and moves one parameter in `_update`."""

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else.
            group = {**self.defaults, **param_group}
            check_range(math.inf, lr=group["lr"], weight_decay=group["weight_decay"])
            self._check(group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch casts each slot to its parameter's type, in which the squares can underflow.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                if (squares := state_dict["state"].get(index, {}).get("squares")) is not None:
                    self.state[parameter]["squares"] = squares.to(widened(parameter.detach()))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Calls `closure` first, and returns its loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(p, p.grad, group) for group in self.param_groups for p in group["params"]]
        if any(grad is not None and (grad.is_sparse or grad.is_complex()) for _, grad, _ in work):
            raise ValueError(f"{type(self).__name__} needs dense, real gradients; use another optimizer")
        for parameter, grad, group in work:
            if grad is None or not grad.numel():
                continue
            if group["weight_decay"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
            self._update(parameter, grad, group)
        return loss

    def _check(self, group: Group) -> None:
        raise NotImplementedError

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError


def trained(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.requires_grad]


def slot_level(name: str, group: Group, compresses: str, objective: str, period: int = 1) -> Level:
    """A level that holds one number for each trained number of `group`."""
    size = sum(parameter.numel() for parameter in trained(group))
    return Level(
        name=name, parameters=size, compresses=compresses, objective=objective, period=period, unit="step"
    )
