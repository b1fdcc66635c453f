"""Each token's gradient in a layered structure, without a matrix for each token.

For a matrix it is an outer product xᵀδ, of the layer's input and the error at its output. Below, n counts
memories and t tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fastweights.ops.matrices import product
from fastweights.ops.network import Update, error_and_loss
from fastweights.ops.structure import Parameters, Structure, Tapped, Use
from fastweights.ops.tapping import Tap, differentiate


class Write(NamedTuple):
    """Each token's gradient for one use of a parameter, as leftᵀ right. Both are `[n, t, size]`."""

    left: Tensor | None  # None for a vector, whose gradient is `right`
    right: Tensor

    def total(self) -> Tensor:
        """The sum over the tokens, `[n, rows, columns]`."""
        if self.left is None:
            return self.right.sum(1, keepdim=True)
        # BLAS is slow at a product of one term.
        return self.left.mT * self.right if self.left.shape[1] == 1 else product(self.left.mT, self.right)


class Gradients(NamedTuple):
    """For each of `Structure.fast_uses`, its input and the error at its output; and each token's loss."""

    inputs: Sequence[Tensor | None]  # None for a vector
    errors: Sequence[Tensor]
    loss: Tensor

    def writes(self, structure: Structure) -> list[list[Write]]:
        """Those of each parameter."""
        writes: list[list[Write]] = [[] for _ in structure.fast]
        for use, x, delta in zip(structure.fast_uses, self.inputs, self.errors, strict=True):
            swap = x is not None and use.transposed
            writes[use.parameter].append(Write(delta, x) if swap else Write(x, delta))  # type: ignore[arg-type]
        return writes


def backpropagate(
    k: Tensor,
    v: Tensor,
    source: Parameters,
    like: Sequence[Tensor],
    adjust: Callable[[Tensor], Tensor],
    update: Update,
) -> Gradients:
    """For pairs `[n, t, size]`, at the weights of `source`.

    `like` has each parameter, `[n, rows, columns]`. `adjust` makes what is backpropagated from ∂loss/∂M(k).
    """
    structure = update.network(tuple(like))

    def predict(tap: Tap) -> list[Tensor]:
        tapped = Tapped(source, structure, tap)
        return [structure.run(k, tapped), *tapped.inputs]

    shapes = [(*k.shape[:2], output_size(use, like[use.parameter])) for use in structure.fast_uses]
    (prediction, *inputs), pull_back = differentiate(predict, shapes, k, *like)
    error, loss = error_and_loss(update.objective, prediction, v)
    errors = pull_back(adjust(error))
    return Gradients([*[None] * (len(errors) - len(inputs)), *inputs], errors, loss)


def output_size(use: Use, parameter: Tensor) -> int:
    return parameter.shape[-2 if use.transposed else -1]
