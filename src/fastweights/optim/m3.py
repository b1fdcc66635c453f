"""Multi-scale momentum Muon: Algorithm 1."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastweights.common.checks import check_flags, check_range, check_sizes
from fastweights.layers.base import Level
from fastweights.ops.matrices import orthogonalized, widened
from fastweights.optim.base import Group, NestedOptimizer, slot_level

_SLOTS = ("momentum", "squares", "pending", "slow_momentum", "slow_direction")


class M3(NestedOptimizer):
    """Muon with Adam's denominator, and a second momentum that is written once in `period` steps.

        M₁ ← β₁ M₁ + (1 − β₁) g           V ← β₂ V + (1 − β₂) g²
        W  ← W − η (NS(M₁) + α NS(M₂)) / (√V + ε)
        M₂ ← β₃ M₂ + (1 − β₃) Σ g         after each period, over that period's gradients

    NS is Newton–Schulz on `[rows, columns]`. A vector is one row, and a 3-D parameter is a stack of
    matrices. V is corrected for its start at zero, as in Adam.

    Args:
        params: parameters or groups of them.
        lr: η.
        betas: β₁, β₂ and β₃.
        slow_weight: α.
        period: the steps from one write of M₂ to the next.
        newton_schulz_steps: the iterations in NS.
        eps: ε. NS fills entries whose gradient is near zero, and those move by up to η / ε. With
            Adam's 1e-8, one step can wreck a model.
        averages: False gives the paper's sums, M ← M + β g, which never forget.
        weight_decay: as in AdamW.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = fw.optim.M3(model.parameters(), period=16)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 3e-4,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9),
        slow_weight: float = 0.25,
        period: int = 8,
        newton_schulz_steps: int = 5,
        eps: float = 1e-3,
        averages: bool = True,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "slow_weight": slow_weight,
            "period": period,
            "newton_schulz_steps": newton_schulz_steps,
            "eps": eps,
            "averages": averages,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    def memory_levels(self) -> list[Level]:
        """The three memories of each group."""
        levels = []
        for group in self.param_groups:
            levels += [
                slot_level("momentum", group, "gradients", "dot product"),
                slot_level("squares", group, "squared gradients", "squared error"),
                slot_level("slow_momentum", group, "sums of gradients", "dot product", group["period"]),
            ]
        return levels

    def _check(self, group: Group) -> None:
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 3:
            raise ValueError(f"betas must be three numbers, got {betas!r}")
        check_range(1, **{f"betas[{index}]": beta for index, beta in enumerate(betas)})
        check_range(math.inf, slow_weight=group["slow_weight"], eps=group["eps"])
        check_sizes(1, period=group["period"], newton_schulz_steps=group["newton_schulz_steps"])
        check_flags(averages=group["averages"])
        if not group["eps"]:
            raise ValueError("eps must be above 0, or an entry without a gradient becomes NaN")
        if not (group["averages"] or betas[1]):
            raise ValueError("betas[1] must be above 0 when averages is False, or V stays at zero")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state = self.state[parameter]
        if not state:
            state.update(
                {slot: parameter.new_zeros(parameter.shape) for slot in _SLOTS}, step=torch.tensor(0)
            )
            state["squares"] = widened(state["squares"])
        step = int(state["step"].add_(1))
        fast, square, slow = group["betas"]
        iterations = group["newton_schulz_steps"]

        def write(slot: str, value: Tensor, beta: float) -> Tensor:
            memory = state[slot]
            return memory.lerp_(value, 1 - beta) if group["averages"] else memory.add_(value, alpha=beta)

        direction = orthogonalized(write("momentum", grad, fast), iterations)
        direction.add_(state["slow_direction"], alpha=group["slow_weight"])
        correction = 1 - square**step if group["averages"] else 1
        root = (write("squares", widened(grad).square(), square) / correction).sqrt_()
        parameter.addcdiv_(direction, root.add_(group["eps"]), value=-group["lr"])

        state["pending"].add_(grad)
        if step % group["period"] == 0:
            state["slow_direction"].copy_(
                orthogonalized(write("slow_momentum", state["pending"], slow), iterations)
            )
            state["pending"].zero_()
