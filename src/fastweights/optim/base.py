"""What our optimizers share: the loop over parameters, and operations on stacks of matrices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweights.common.checks import check_range
from fastweights.layers.base import Level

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


# Muon's polynomial. It gives up convergence for a steep slope at zero.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def as_matrices(x: Tensor) -> Tensor:
    """`[stack, rows, columns]`. A vector is one row, and a convolution's kernel has a row for each output."""
    if x.ndim == 3:
        return x
    return x.flatten(1)[None] if x.ndim >= 2 else x.reshape(1, 1, -1)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 or wider: in half precision, the square of a gradient can underflow."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def norms(x: Tensor) -> Tensor:
    """The Frobenius norm of each matrix, `[stack, 1, 1]`. It is safe to divide by."""
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny ** 0.5)


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """`x` with the singular values of each matrix brought close to 1. Zero stays zero."""
    y = widened(as_matrices(x))
    tall = y.shape[1] > y.shape[2]
    y = (y.mT if tall else y) / norms(y)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = y @ y.mT
        y = torch.baddbmm(y, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), y, beta=a)
    return (y.mT if tall else y).reshape(x.shape).to(x.dtype)
