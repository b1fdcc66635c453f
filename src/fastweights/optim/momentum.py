"""Optimizers whose momentum is a better memory of the gradients: equations 47–52 and Algorithm 1.

A gradient is a matrix, `[rows, columns]`. A vector is one row, and a 3-D parameter is a stack of matrices.
Each optimizer takes parameters or groups of them, and a `weight_decay` like AdamW's.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastweights.common.checks import Amount, Count, Decay, Positive, Size, check_arguments
from fastweights.layers.base import Level
from fastweights.ops.matrices import as_matrices, norms, orthogonalized, product, widened
from fastweights.optim.base import GRADIENTS, SQUARES, Group, NestedOptimizer, slot_level, trained


class DeltaMomentum(NestedOptimizer):
    """Momentum that erases what it holds along the new gradient g, then adds g: equations 47–49.

        m ← m (α I − λ gᵀg / max(1, λ‖g‖²)) − η P g
        W ← W + m

    Args:
        lr, momentum: η and α.
        erasure: λ. With 1 this is equation 49 for as long as ‖g‖ ≤ 1, and with 0 it is equation 47.
        precondition: P divides by each entry's root mean square, as Adam does. Otherwise P = I.
        square_decay, eps: the share of that mean square that a step keeps, and what is added to its root.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: Amount = 1e-3,
        momentum: Decay = 0.9,
        erasure: Amount = 1.0,
        precondition: bool = False,
        square_decay: Decay = 0.95,
        eps: Positive = 1e-8,
        weight_decay: Amount = 0.0,
    ) -> None:
        rule = dict(lr=lr, momentum=momentum, erasure=erasure, weight_decay=weight_decay)
        super().__init__(params, dict(rule, precondition=precondition, square_decay=square_decay, eps=eps))

    def _check(self, group: Group) -> None:
        check_arguments(DeltaMomentum.__init__, group)

    def _levels(self, group: Group) -> list[Level]:
        objective = "squared error" if group["erasure"] else "dot product"
        momentum = slot_level("momentum", group, "gradients", objective)
        return [slot_level("squares", group, *SQUARES), momentum] if group["precondition"] else [momentum]

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum"] = parameter.new_zeros(parameter.shape)
        momentum = state["momentum"]
        if erasure := group["erasure"]:
            m, g = widened(as_matrices(momentum)), widened(as_matrices(grad))
            erased = product(m, product(g.mT, g)) if g.shape[1] > g.shape[2] else product(product(m, g.mT), g)
            # Unbounded, the term overshoots and grows once λ‖g‖² passes 1 + α.
            erased /= norms(g).square().clamp(min=1 / erasure)
            momentum.mul_(group["momentum"]).sub_(erased.view_as(momentum))
        else:
            momentum.mul_(group["momentum"])
        if group["precondition"]:
            grad = grad / _root_mean_square(state, grad, group["square_decay"]).add_(group["eps"])
        parameter.add_(momentum.sub_(grad, alpha=group["lr"]))


class DeepMomentum(NestedOptimizer):
    """Momentum that also recalls the past gradients that resemble the new one, u: equations 50 and 52.

        m(u) = M + h(u) B                 h(u) = SiLU(k A), scaled to unit norm
        m ← α m − ∇ₘ ⟨m(u), u⟩
        W ← W + η σ(m(u))

    k is u, scaled so that its rows have a mean square length of 1. M has u's shape, and B is
    `[hidden, columns]`. A, `[columns, hidden]`, decays to its random start; its step is divided by ‖u‖‖B‖.

    Args:
        lr, momentum: η and α.
        hidden: the network's width. With 0 only M is left, which is ordinary momentum.
        newton_schulz_steps: σ is this many steps of Newton–Schulz, as in Muon. With 0, σ does nothing:
            that is equation 50, which trains far worse.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: Amount = 0.03,
        momentum: Decay = 0.9,
        hidden: Count = 32,
        newton_schulz_steps: Count = 5,
        weight_decay: Amount = 0.0,
    ) -> None:
        rule = dict(lr=lr, momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, dict(rule, hidden=hidden, newton_schulz_steps=newton_schulz_steps))

    def _check(self, group: Group) -> None:
        check_arguments(DeepMomentum.__init__, group)

    def _levels(self, group: Group) -> list[Level]:
        """M, A and B together."""
        level = slot_level("momentum", group, *GRADIENTS)
        columns = sum(len(x) * x.shape[2] for x in map(as_matrices, trained(group)))
        return [replace(level, parameters=level.parameters + 2 * group["hidden"] * columns)]

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, u, hidden = self.state[parameter], widened(as_matrices(grad)), group["hidden"]
        if not state:
            state["momentum"] = parameter.new_zeros(parameter.shape)
            state |= _new_network(as_matrices(parameter), hidden) if hidden else {}
        read = state["momentum"].mul_(group["momentum"]).sub_(grad)
        if hidden:
            read = read + _write_then_read(state, u, group["momentum"]).view_as(read)
        if steps := group["newton_schulz_steps"]:
            read = orthogonalized(read, steps)
        parameter.add_(read, alpha=group["lr"])


def _new_network(matrices: Tensor, hidden: int) -> dict[str, Tensor]:
    """A as "first", and B as "last"."""
    stack, _, columns = matrices.shape
    # A generator of its own leaves the user's random numbers alone, and agrees across replicas.
    A = torch.randn(columns, hidden, generator=torch.Generator().manual_seed(0), device="cpu").to(matrices)
    return {"first_start": A, "first": A.repeat(stack, 1, 1), "last": A.new_zeros(stack, hidden, columns)}


def _write_then_read(state: dict[str, Tensor], u: Tensor, momentum: float) -> Tensor:
    """Takes one step on ⟨h(u) B, u⟩, and returns the new h(u) B."""
    first, last, unit = state["first"], state["last"], u / norms(u)
    keys = unit * u.shape[1] ** 0.5
    z = keys @ widened(first)
    active, gate = F.silu(z), z.sigmoid()
    h = active / norms(active)

    # Dividing by ‖u‖‖B‖ makes the first layer's step independent of the gradient's scale.
    dh = unit @ widened(last).mT / norms(widened(last))
    dactive = (dh - h * (h * dh).sum((1, 2), keepdim=True)) / norms(active)
    dz = dactive * (gate + active * (1 - gate))
    first.lerp_(state["first_start"], 1 - momentum).sub_(keys.mT @ dz)
    last.mul_(momentum).sub_(h.mT @ u)

    active = F.silu(keys @ widened(first))
    return active / norms(active) @ widened(last)


class M3(NestedOptimizer):
    """Muon with Adam's denominator, and a second momentum that is written once a period: Algorithm 1.

        M₁ ← β₁ M₁ + (1 − β₁) g           V ← β₂ V + (1 − β₂) g², corrected for its start at zero
        W  ← W − η (NS(M₁) + α NS(M₂)) / (√V + ε)
        M₂ ← β₃ M₂ + (1 − β₃) Σ g         after each `period` of steps, over its gradients

    Args:
        lr, betas, slow_weight: η, the three βs, and α.
        newton_schulz_steps: the iterations in NS, which is Newton–Schulz.
        eps: ε. NS fills entries whose gradient is near zero, and those move by up to η / ε. With
            Adam's 1e-8, one step can wreck a model.
        averages: False gives the paper's sums, M ← M + β g, which never forget.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: Amount = 3e-4,
        betas: tuple[Decay, Decay, Decay] = (0.9, 0.999, 0.9),
        slow_weight: Amount = 0.25,
        period: Size = 8,
        newton_schulz_steps: Size = 5,
        eps: Positive = 1e-3,
        averages: bool = True,
        weight_decay: Amount = 0.0,
    ) -> None:
        memories = dict(betas=betas, period=period, averages=averages, slow_weight=slow_weight)
        step = dict(lr=lr, newton_schulz_steps=newton_schulz_steps, eps=eps, weight_decay=weight_decay)
        super().__init__(params, {**memories, **step})

    def _check(self, group: Group) -> None:
        check_arguments(M3.__init__, group)
        if len(group["betas"]) != 3:
            raise ValueError(f"betas must be three numbers, got {group['betas']!r}")
        if not (group["averages"] or group["betas"][1]):
            raise ValueError("betas[1] must be above 0 when averages is False, or V stays at zero")

    def _levels(self, group: Group) -> list[Level]:
        slow = slot_level("slow_momentum", group, "sums of gradients", "dot product", group["period"])
        return [slot_level("momentum", group, *GRADIENTS), slot_level("squares", group, *SQUARES), slow]

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, (fast, square, slow) = self.state[parameter], group["betas"]
        averages, steps = group["averages"], group["newton_schulz_steps"]
        if not state:
            slots = "momentum", "pending", "slow_momentum", "slow_direction"
            state |= {slot: parameter.new_zeros(parameter.shape) for slot in slots}
        direction = orthogonalized(_write(state["momentum"], grad, fast, averages), steps)
        direction.add_(state["slow_direction"], alpha=group["slow_weight"])
        root = _root_mean_square(state, grad, square, averages)
        parameter.addcdiv_(direction, root.add_(group["eps"]), value=-group["lr"])

        pending = state["pending"].add_(grad)
        if state["step"] % group["period"] == 0:
            slow_momentum = _write(state["slow_momentum"], pending, slow, averages)
            state["slow_direction"].copy_(orthogonalized(slow_momentum, steps))
            pending.zero_()


def _write(memory: Tensor, value: Tensor, beta: float, averages: bool) -> Tensor:
    return memory.lerp_(value, 1 - beta) if averages else memory.add_(value, alpha=beta)


def _root_mean_square(state: dict[str, Tensor], grad: Tensor, beta: float, averages: bool = True) -> Tensor:
    """Adam's √V, in float32 or wider. This also counts the step."""
    if "squares" not in state:
        state.update(step=torch.tensor(0), squares=widened(grad.new_zeros(grad.shape)))
    step = int(state["step"].add_(1))
    squares = _write(state["squares"], widened(grad).square(), beta, averages)
    return (squares / (1 - beta**step if averages else 1)).sqrt_()
