"""Momentum whose memory is a small network: equations 50 and 52."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastweights.common.checks import check_range, check_sizes
from fastweights.layers.base import Level
from fastweights.ops.matrices import as_matrices, norms, orthogonalized, widened
from fastweights.optim.base import Group, NestedOptimizer, slot_level, trained


class DeepMomentum(NestedOptimizer):
    """Momentum that also recalls the past gradients that resemble the new one.

        m(u) = M + h(u) B                 h(u) = SiLU(k A), scaled to unit norm
        m ← α m − ∇ₘ ⟨m(u), u⟩
        W ← W + η σ(m(u))

    u is the gradient, `[rows, columns]`, and k is u scaled so that its rows have a mean square length of 1.
    A vector is one row, and a 3-D parameter is a stack of matrices. M has u's shape, and B is
    `[hidden, columns]`. A, `[columns, hidden]`, decays to its random start; its step is divided by ‖u‖‖B‖.

    Args:
        params: parameters or groups of them.
        lr: η.
        momentum: α.
        hidden: the network's width. With 0 only M is left, which is ordinary momentum.
        newton_schulz_steps: σ is this many steps of Newton–Schulz, as in Muon. With 0, σ does nothing:
            that is equation 50, which trains far worse.
        weight_decay: as in AdamW.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = fw.optim.DeepMomentum(model.parameters(), hidden=8)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 0.03,
        momentum: float = 0.9,
        hidden: int = 32,
        newton_schulz_steps: int = 5,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "hidden": hidden,
            "newton_schulz_steps": newton_schulz_steps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    def memory_levels(self) -> list[Level]:
        """The momentum of each group: M, A and B together."""
        levels = []
        for group in self.param_groups:
            level = slot_level("momentum", group, "gradients", "dot product")
            columns = sum(len(x) * x.shape[2] for x in map(as_matrices, trained(group)))
            size = level.parameters + 2 * group["hidden"] * columns
            levels.append(dataclasses.replace(level, parameters=size))
        return levels

    def _check(self, group: Group) -> None:
        check_range(1, momentum=group["momentum"])
        check_sizes(0, hidden=group["hidden"], newton_schulz_steps=group["newton_schulz_steps"])

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, u = self.state[parameter], widened(as_matrices(grad))
        if not state:
            state.update(_initial_state(parameter, group["hidden"]))
        read = state["momentum"].mul_(group["momentum"]).sub_(grad)
        if group["hidden"]:
            read = read + _write_then_read(state, u, group["momentum"]).view_as(read)
        if steps := group["newton_schulz_steps"]:
            read = orthogonalized(read, steps)
        parameter.add_(read, alpha=group["lr"])


def _initial_state(parameter: Tensor, hidden: int) -> dict[str, Tensor]:
    state = {"momentum": parameter.new_zeros(parameter.shape)}
    if hidden:
        stack, _, columns = as_matrices(parameter).shape
        # A generator of its own leaves the user's random numbers alone, and agrees across replicas.
        start = torch.randn(columns, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
        state["first_start"] = start.to(parameter)
        state["first"] = state["first_start"].repeat(stack, 1, 1)
        state["last"] = parameter.new_zeros(stack, hidden, columns)
    return state


def _write_then_read(state: dict[str, Tensor], u: Tensor, momentum: float) -> Tensor:
    """Takes one step on ⟨h(u) B, u⟩, and returns the new h(u) B."""
    first, last, size = state["first"], state["last"], norms(u)
    unit = u / size
    keys = unit * u.shape[1] ** 0.5
    z = keys @ widened(first)
    active = F.silu(z)
    h = active / norms(active)

    # Dividing by ‖u‖‖B‖ makes the first layer's step independent of the gradient's scale.
    dh = unit @ widened(last).mT / norms(widened(last))
    dactive = (dh - h * (h * dh).sum((1, 2), keepdim=True)) / norms(active)
    gate = z.sigmoid()
    dz = dactive * (gate + active * (1 - gate))
    first.lerp_(state["first_start"], 1 - momentum).sub_(keys.mT @ dz)
    last.mul_(momentum).sub_(h.mT @ u)

    active = F.silu(keys @ widened(first))
    return active / norms(active) @ widened(last)
