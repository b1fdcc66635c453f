"""Delta gradient descent: equation 57."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.optim.optimizer import ParamsT

from fastweights.common.checks import Amount, Share, check_arguments
from fastweights.layers.base import Level
from fastweights.ops.matrices import product, widened
from fastweights.optim.base import Group, NestedOptimizer


class DeltaGD(NestedOptimizer):
    """Gradient descent in which a linear layer first erases part of its answer to the inputs it just saw.

        W ← W (I − η′ λ C) − η′ ∇W        η′ = η / (1 + η)

    W is an `nn.Linear`'s weight, `[out, in]`. C, `[in, in]`, is the mean of xxᵀ over the inputs that were
    backpropagated since the last step, each scaled to unit length. Other parameters have C = 0.

    Args:
        model: its linear layers are watched for as long as the optimizer exists.
        params: parameters or groups of them. The default is all of the model's.
        lr: η. The default makes η′ 0.75, which suits gradients that are clipped to a norm of 1.
        erasure: λ, from 0 to 1. The paper has 1, which trains far worse.
        weight_decay: as in AdamW.
    """

    def __init__(
        self,
        model: nn.Module,
        params: ParamsT | None = None,
        *,
        lr: Amount = 3.0,
        erasure: Share = 0.01,
        weight_decay: Amount = 0.0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("DeltaGD needs the layers' inputs; give it the model, as in DeltaGD(model)")
        self._layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        self._inputs: dict[Tensor, _Inputs] = {}
        defaults = {"lr": lr, "erasure": erasure, "weight_decay": weight_decay}
        super().__init__(model.parameters() if params is None else params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        added = set(self.param_groups[-1]["params"])
        for layer in self._layers:
            if layer.weight in added:
                inputs = self._inputs.setdefault(layer.weight, _Inputs(layer.weight))
                weakref.finalize(self, layer.register_forward_hook(inputs, with_kwargs=True).remove)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        self._forget_inputs()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, and the inputs that came with them."""
        super().zero_grad(set_to_none)
        self._forget_inputs()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a copy of DeltaGD would not see the model's inputs; save its state_dict() instead")

    def _forget_inputs(self) -> None:
        for inputs in self._inputs.values():
            inputs.total = None

    def _check(self, group: Group) -> None:
        check_arguments(DeltaGD.__init__, group)

    def _levels(self, group: Group) -> list[Level]:
        return []  # The rule keeps nothing from step to step but the weights.

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        rate = group["lr"] / (1 + group["lr"])
        if group["erasure"] and parameter in self._inputs:
            erased = product(widened(parameter), self._inputs[parameter].mean())
            parameter.sub_(erased, alpha=rate * group["erasure"])
        parameter.sub_(grad, alpha=rate)


class _Inputs:
    """A forward hook that sums xxᵀ over the unit inputs of the layers that use `weight`."""

    def __init__(self, weight: Tensor | None = None) -> None:
        self.weight = weight
        self.total: Tensor | None = None

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        # Under `functional_call` the layer runs with another weight.
        if layer.weight is not self.weight or not (output.requires_grad and layer.weight.requires_grad):
            return output
        return _RecordOnBackward.apply(output, (*args, *kwargs.values())[0].detach(), self)

    def __reduce__(self) -> Any:
        return _Inputs, ()  # A copy of the model is not the optimizer's, so its hooks do nothing.

    @torch.no_grad()
    def add(self, x: Tensor, surprise: Tensor) -> None:
        # An input with no gradient, such as padding, wrote nothing, so it erases nothing.
        x = F.normalize(widened(x), dim=-1).where(surprise.any(-1, keepdim=True), 0).reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            self.total = product(x.T, x) if self.total is None else self.total.add_(product(x.T, x))

    def mean(self) -> Tensor:
        assert self.weight is not None
        width = self.weight.shape[1]
        total = widened(self.weight.new_zeros(width, width)) if self.total is None else self.total
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(total)  # Otherwise the replicas would drift apart.
        return total / total.trace().clamp(min=1)  # Each unit input adds 1 to the trace.


class _RecordOnBackward(torch.autograd.Function):
    """The identity. Recording on the way back skips evaluation, and counts a recomputed pass once."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, inputs: _Inputs) -> Tensor:
        ctx.inputs = inputs
        ctx.save_for_backward(x)
        return output.clone()  # Autograd would forbid in-place changes to a view.

    @staticmethod
    def backward(ctx: Any, surprise: Tensor) -> tuple[Tensor, None, None]:
        ctx.inputs.add(*ctx.saved_tensors, surprise)
        return surprise, None, None
