"""Gradients inside a forward pass, which the outer autograd can differentiate in turn.

In a layered structure, a token's gradient for a matrix is an outer product xᵀδ, of the layer's input and the
error at its output. So no token needs a matrix of its own. Vectors are `[..., tokens, size]`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fastweights.ops.fusing import wrapper_misfit
from fastweights.ops.matrices import product
from fastweights.ops.network import Objective, Update, surprise
from fastweights.ops.structure import Parameters, Structure, Tap, Tapped


class Write(NamedTuple):
    """Each token's gradient for one use of a parameter, as leftᵀ right."""

    left: Tensor | None  # None for a vector, whose gradient is `right`
    right: Tensor

    def total(self) -> Tensor:
        """The sum over the tokens, `[..., rows, columns]`."""
        if self.left is None:
            return self.right.sum(-2, keepdim=True)
        # BLAS is slow at a product of one term.
        return self.left.mT * self.right if self.left.shape[-2] == 1 else product(self.left.mT, self.right)


class Gradients(NamedTuple):
    """For each of `Structure.fast_uses`, its input and the error at its output; and each token's loss."""

    inputs: Sequence[Any]  # None for a vector
    errors: Sequence[Tensor]
    loss: Tensor

    def writes(self, structure: Structure) -> list[list[Write]]:
        """Those of each parameter."""
        writes: list[list[Write]] = [[] for _ in structure.fast]
        for use, x, delta in zip(structure.fast_uses, self.inputs, self.errors, strict=True):
            writes[use.parameter].append(Write(delta, x) if use.transposed else Write(x, delta))
        return writes


def backpropagate(
    k: Tensor,
    v: Tensor,
    source: Parameters,
    like: Sequence[Tensor],
    adjust: Callable[[Tensor], Tensor],
    update: Update,
) -> Gradients:
    """At the weights of `source`, shaped `like` these. `adjust` makes what is propagated from ∂loss/∂M(k)."""
    structure = update.network(like)

    def predict(tap: Tap) -> list[Tensor]:
        tapped = Tapped(source, structure, tap)
        return [structure.run(k, tapped), *tapped.inputs[len(tapped.vectors) :]]

    shapes = [(*k.shape[:-1], use.output_size(like)) for use in structure.fast_uses]
    (prediction, *inputs), pull_back = _differentiate(predict, shapes, k, *like)
    error, loss = error_and_loss(update.objective, prediction, v)
    errors = pull_back(adjust(error))
    return Gradients([None] * (len(errors) - len(inputs)) + inputs, errors, loss)


def error_and_loss(objective: Objective, prediction: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's gradient with respect to M(k), and each pair's loss without gradient."""
    if objective == "squared_error":
        miss = prediction - v
        return miss, surprise(miss)
    if objective == "dot_product":
        return -v, -torch.linalg.vecdot(prediction.detach(), v.detach())
    (loss,), pull_back = _differentiate(lambda tap: [objective(tap(prediction), v)], [v.shape], prediction, v)
    if loss.shape != v.shape[:-1]:
        raise ValueError(
            f"the objective must give one loss for each pair, {list(v.shape[:-1])}, got {list(loss.shape)}; "
            "reduce over the last dimension alone"
        )
    return pull_back(torch.ones_like(loss))[0], loss.detach()


def _differentiate(
    function: Callable[[Tap], list[Tensor]], shapes: Sequence[Sequence[int]], *inputs: Tensor
) -> tuple[list[Tensor], Callable[[Tensor], Sequence[Tensor]]]:
    """`function`'s results, and the map from the first one's gradient to those of the tapped tensors.

    The map serves once. `shapes` are those tensors', in their order. The first result is made from `inputs`.
    `torch.func.vjp` works under any transform. Where there is none, plain autograd takes half the time.
    """
    if not _suits_plain_autograd(inputs):

        def with_added(*zeros: Tensor) -> tuple[Tensor, list[Tensor]]:
            left = list(zeros)
            first, *others = function(lambda y: y + left.pop(0))
            return first, others

        zeros = [inputs[0].new_zeros(()).expand(*shape) for shape in shapes]
        first, vjp, *others = torch.func.vjp(with_added, *zeros, has_aux=True)
        return [first, *others[0]], vjp

    recorded, edges = torch.is_grad_enabled(), list[GradientEdge]()

    def tap(y: Tensor) -> Tensor:
        # An edge outlasts a change in place, which a leaf would refuse.
        y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_().clone()
        edges.append(get_gradient_edge(y))
        return y

    with torch.enable_grad():
        results = function(tap)
        total = results[0].sum()

    def pull_back(gradient: Tensor) -> Sequence[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(edges)
        if edges and total.grad_fn is not None:
            # Passing it as `grad_outputs` would import SymPy, which takes longer than a small job.
            total.grad_fn.register_hook(lambda *_: (gradient,))
            found = torch.autograd.grad(total, edges, create_graph=recorded, allow_unused=True)
        return [gradient.new_zeros(s) if d is None else d for d, s in zip(found, shapes, strict=True)]

    return results if recorded else [x.detach() for x in results], pull_back


def _suits_plain_autograd(inputs: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_inference_mode_enabled():
        return False
    # A non-reentrant checkpoint would run again for each gradient. torch has no public way to ask about one.
    if wrapper_misfit(*inputs) or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    if any(x.is_inference() for x in inputs):
        return False
    # Otherwise a tap would make the results require a gradient that nobody asked for.
    return not torch.is_grad_enabled() or any(x.requires_grad for x in inputs)
