"""Momentum that is written by the delta rule: equations 47 to 49."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastweights.common.checks import check_flags, check_range
from fastweights.layers.base import Level
from fastweights.ops.matrices import as_matrices, norms, product, widened
from fastweights.optim.base import Group, NestedOptimizer, slot_level


class DeltaMomentum(NestedOptimizer):
    """Momentum that erases what it holds along the new gradient, then adds that gradient.

        m ← m (α I − λ gᵀg / max(1, λ‖g‖²)) − η P g
        W ← W + m

    g and m are `[rows, columns]`. A vector is one row, and a 3-D parameter is a stack of matrices.

    Args:
        params: parameters or groups of them.
        lr: η.
        momentum: α.
        erasure: λ. With 1 this is equation 49 for as long as ‖g‖ ≤ 1, and with 0 it is equation 47.
        precondition: P divides by each entry's root mean square, as Adam does. Otherwise P = I.
        square_decay: the share of that mean square that a step keeps.
        eps: added to its root.
        weight_decay: as in AdamW.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = fw.optim.DeltaMomentum(model.parameters(), precondition=True)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 1e-3,
        momentum: float = 0.9,
        erasure: float = 1.0,
        precondition: bool = False,
        square_decay: float = 0.95,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "erasure": erasure,
            "precondition": precondition,
            "square_decay": square_decay,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    def memory_levels(self) -> list[Level]:
        """The momentum of each group, after the preconditioner that it depends on."""
        levels = []
        for group in self.param_groups:
            if group["precondition"]:
                levels.append(slot_level("squares", group, "squared gradients", "squared error"))
            objective = "squared error" if group["erasure"] else "dot product"
            levels.append(slot_level("momentum", group, "gradients", objective))
        return levels

    def _check(self, group: Group) -> None:
        check_range(1, momentum=group["momentum"], square_decay=group["square_decay"])
        check_range(math.inf, erasure=group["erasure"], eps=group["eps"])
        check_flags(precondition=group["precondition"])
        if not group["eps"]:
            raise ValueError("eps must be above 0, or an entry without a gradient becomes NaN")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum"] = parameter.new_zeros(parameter.shape)
        momentum = state["momentum"]
        m, g = widened(as_matrices(momentum)), widened(as_matrices(grad))
        if erasure := group["erasure"]:
            erased = product(m, product(g.mT, g)) if g.shape[1] > g.shape[2] else product(product(m, g.mT), g)
            # Unbounded, the term overshoots and grows once λ‖g‖² passes 1 + α.
            erased /= norms(g).square().clamp(min=1 / erasure)
            momentum.mul_(group["momentum"]).sub_(erased.view_as(momentum))
        else:
            momentum.mul_(group["momentum"])
        if group["precondition"]:
            grad = grad / _root_mean_square(state, grad, group["square_decay"]).add_(group["eps"])
        parameter.add_(momentum.sub_(grad, alpha=group["lr"]))


def _root_mean_square(state: dict[str, Tensor], grad: Tensor, decay: float) -> Tensor:
    if "squares" not in state:
        state.update(step=torch.tensor(0), squares=widened(grad.new_zeros(grad.shape)))
    state["step"] += 1
    state["squares"].lerp_(widened(grad).square(), 1 - decay)
    return (state["squares"] / (1 - decay ** int(state["step"]))).sqrt_()
