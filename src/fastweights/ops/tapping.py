"""A gradient inside a forward pass, which the outer autograd can differentiate in turn.

`torch.func.vjp` does so under any transform. Where there is none, plain autograd does it in half the time.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fastweights.ops.fusing import wrapper_misfit

# Marks a tensor whose gradient is wanted, and returns what to use in its place.
Tap = Callable[[Tensor], Tensor]
PullBack = Callable[[Tensor], Sequence[Tensor]]


def differentiate(
    function: Callable[[Tap], list[Tensor]], shapes: Sequence[Sequence[int]], *inputs: Tensor
) -> tuple[list[Tensor], PullBack]:
    """`function`'s results, and the map from the first one's gradient to those of the tapped tensors.

    The map serves once. `shapes` are those tensors', in their order. The first result is made from `inputs`.
    """
    if not _suits_plain_autograd(inputs):
        return _under_torch_func(function, shapes, inputs[0])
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


def _under_torch_func(
    function: Callable[[Tap], list[Tensor]], shapes: Sequence[Sequence[int]], like: Tensor
) -> tuple[list[Tensor], PullBack]:
    def with_added(*zeros: Tensor) -> tuple[Tensor, list[Tensor]]:
        left = list(zeros)
        first, *others = function(lambda y: y + left.pop(0))
        return first, others

    zeros = [like.new_zeros(()).expand(*shape) for shape in shapes]
    first, pull_back, *others = torch.func.vjp(with_added, *zeros, has_aux=True)
    return [first, *others[0]], pull_back
