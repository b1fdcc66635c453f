"""A memory's network: the built-in MLP, or any module, run with each row's and head's own weights."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastweights.ops.state import Weights


def mlp_weights(heads: int, size: int, depth: int, expansion: int) -> nn.ParameterList:
    """One undrawn `[heads, in, out]` parameter for each layer."""
    sizes = [size, *[size * expansion] * (depth - 1), size]
    return nn.ParameterList(torch.empty(heads, *shape) for shape in pairwise(sizes))


def draw_mlp(weights: Sequence[Tensor] | nn.ParameterList) -> Iterator[tuple[Tensor, Tensor]]:
    *hidden, last = weights
    for w in hidden:
        # SiLU halves small inputs, so this keeps a unit key near unit length in every layer.
        yield w, 2 * w.shape[-1] ** -0.5 * torch.randn_like(w)
    yield last, 0.1 * last.shape[-1] ** -0.5 * torch.randn_like(last)


class ModuleStructure:
    """A module as a function of its parameters, which lie end to end in one `[..., 1, count]` tensor."""

    def __init__(self, make: Callable[[int], nn.Module], size: int) -> None:
        if isinstance(make, nn.Module) or not callable(make):
            raise ValueError("structure must make a module from a head's size; pass its class or a function")
        self.make, self.size, self.module = make, size, make(size).eval()
        self.name = type(self.module).__name__
        self.shapes = {name: p.shape for name, p in self.module.named_parameters()}
        self.counts = [shape.numel() for shape in self.shapes.values()]
        # Any other tensor would be shared by all heads, and left out of a checkpoint.
        tensors = [x for m in self.module.modules() for x in vars(m).values() if isinstance(x, Tensor)]
        tensors += [*self.module.buffers(), *(p for p in self.module.parameters() if not p.requires_grad)]
        if tensors or not self.shapes:
            raise ValueError(
                f"the structure {self.name} must have parameters, and no buffers, frozen parameters or "
                "other tensors"
            )
        shape = self.module(next(self.module.parameters()).new_zeros(1, size)).shape
        if shape != (1, size):
            raise ValueError(
                f"the structure {self.name} must keep the shape, but maps {[1, size]} to {list(shape)}"
            )

    def draw(self, heads: int) -> Tensor:
        """Each head's first weights, as the module's own constructor draws them."""
        modules = (self.make(self.size) for _ in range(heads))
        return torch.stack([nn.utils.parameters_to_vector(m.parameters())[None] for m in modules])

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        """M(x), for x `[batch, heads, time, size]`."""
        return torch.vmap(torch.vmap(self._one_memory))(x, weights[0])

    def _one_memory(self, x: Tensor, flat: Tensor) -> Tensor:
        pieces = zip(self.shapes.items(), flat[0].split(self.counts), strict=True)
        return torch.func.functional_call(
            self.module, {name: w.view(shape) for (name, shape), w in pieces}, x
        )
