"""torch's Muon, in the precision that the processor is fast at."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon
from torch.optim.optimizer import ParamsT

from fastweights.common.devices import is_fast_at_bfloat16
from fastweights.ops.matrices import newton_schulz
from fastweights.optim.base import Group, step_each

_CPU_HAS_BF16 = is_fast_at_bfloat16(torch.device("cpu"))


class PortableMuon(Muon):
    """Muon with Nesterov's momentum, and steps scaled to the size of AdamW's. Its state is torch's.

    torch runs Newton–Schulz in bfloat16. A CPU without those instructions emulates them, several times
    slower than it works in float32, so there this takes the same step in float32.
    """

    def __init__(self, params: ParamsT, *, lr: float, weight_decay: float) -> None:
        super().__init__(params, lr=lr, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        on_cpu = all(parameter.is_cpu for group in self.param_groups for parameter in group["params"])
        return step_each(self, closure) if on_cpu and not _CPU_HAS_BF16 else super().step(closure)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, lr = self.state[parameter], group["lr"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        momentum = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        direction = newton_schulz(grad.lerp(momentum, group["momentum"]), group["ns_steps"])
        parameter.add_(direction, alpha=-lr * 0.2 * max(parameter.shape) ** 0.5)
