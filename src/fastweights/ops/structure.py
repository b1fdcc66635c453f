"""A memory's network, as a function of each row's and head's own parameters.

There are two ways to run one. `apply` takes one set of parameters for all of a memory's tokens. `run` leaves
the parameters to the caller, who may then give every token its own: that is what the chunked form needs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastweights.common.errors import first_line
from fastweights.ops.state import Weights


class Parameters(Protocol):
    """How `Structure.run` reaches its parameters, which are numbered as `split` lists them."""

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        """x W, or x Wᵀ, for x `[memories, tokens, in]`."""

    def vector(self, index: int) -> Tensor:
        """A bias or a scale, `[memories, tokens, size]`."""


class Product(NamedTuple):
    """One call of `Parameters.product`."""

    parameter: int
    transposed: bool


class Structure:
    """A network M.

    Attributes:
        fast: for each parameter, whether it is written.
        products: the calls of `Parameters.product` that `run` makes, in their order.
        vectors: the parameters that `run` takes from `Parameters.vector`.
        misfit: why `run` cannot serve, if it cannot.
    """

    fast: Sequence[bool]
    products: Sequence[Product]
    vectors: Sequence[int] = ()
    misfit: str | None = None

    def split(self, weights: Weights) -> Weights:
        """From a state's tensors to one `[batch, heads, rows, columns]` tensor for each parameter."""
        return weights

    def join(self, parameters: Sequence[Tensor]) -> Weights:
        """The inverse of `split`."""
        return tuple(parameters)

    def apply(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """M(x), for x `[batch, heads, tokens, size]`."""
        raise NotImplementedError

    def run(self, x: Tensor, parameters: Parameters) -> Tensor:
        """M(x), for x `[memories, tokens, size]`."""
        raise NotImplementedError


class MLP(Structure):
    """The built-in network: xW at depth 1, and x + MLP(x) above it."""

    def __init__(self, depth: int) -> None:
        self.fast = [True] * depth
        self.products = [Product(index, False) for index in range(depth)]

    def apply(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.run(x, _Constant(parameters, x.shape[-2]))

    def run(self, x: Tensor, parameters: Parameters) -> Tensor:
        y = parameters.product(x, 0, False)
        for index in range(1, len(self.fast)):
            y = parameters.product(F.silu(y), index, False)
        return y if len(self.fast) == 1 else x + y


class ModuleStructure(Structure):
    """A user's module. In a state, its parameters lie end to end in one `[batch, heads, 1, count]` tensor."""

    def __init__(self, make: Callable[[int], nn.Module], size: int) -> None:
        if isinstance(make, nn.Module) or not callable(make):
            raise ValueError("structure must make a module from a head's size; pass its class or a function")
        self.make, self.size, self.module = make, size, make(size).eval()
        self.name = type(self.module).__name__
        self.parameters = dict(self.module.named_parameters())
        self.counts = [p.numel() for p in self.parameters.values()]
        slow = set(getattr(self.module, "slow_weights", ()))
        self.fast = [name not in slow for name in self.parameters]
        self._check(slow)
        self.vectors = [index for index, p in enumerate(self.parameters.values()) if p.ndim < 2]
        self.misfit = self._try_run()

    def draw(self, heads: int) -> Tensor:
        """Each head's first weights, as the module's own constructor draws them."""
        modules = (self.make(self.size) for _ in range(heads))
        return torch.stack([nn.utils.parameters_to_vector(m.parameters())[None] for m in modules])

    def split(self, weights: Weights) -> Weights:
        pieces = zip(weights[0].split(self.counts, -1), self.parameters.values(), strict=True)
        return tuple([w.reshape(*w.shape[:2], len(p) if p.ndim > 1 else 1, -1) for w, p in pieces])

    def join(self, parameters: Sequence[Tensor]) -> Weights:
        return (torch.cat([p.flatten(2) for p in parameters], -1)[:, :, None],)

    def apply(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return torch.vmap(torch.vmap(self._one_memory))(x, tuple(parameters))

    def run(self, x: Tensor, parameters: Parameters) -> Tensor:
        with _Redirect(list(self.parameters.values()), parameters, len(x)):
            y = self.module(x.flatten(0, 1))
        return y.reshape(x.shape)

    def _one_memory(self, x: Tensor, parameters: Weights) -> Tensor:
        pairs = zip(self.parameters.items(), parameters, strict=True)
        return torch.func.functional_call(
            self.module, {name: w.reshape(p.shape) for (name, p), w in pairs}, x
        )

    def _check(self, slow: set[str]) -> None:
        # Any other tensor would be shared by all heads, and left out of a checkpoint.
        tensors = [x for m in self.module.modules() for x in vars(m).values() if isinstance(x, Tensor)]
        tensors += [*self.module.buffers(), *(p for p in self.module.parameters() if not p.requires_grad)]
        if tensors or not self.parameters:
            raise ValueError(
                f"the structure {self.name} must have parameters, and no buffers, frozen parameters or "
                "other tensors"
            )
        if not slow < self.parameters.keys():
            raise ValueError(
                f"the slow_weights of {self.name} must be some of {', '.join(self.parameters)}, but not all; "
                f"got {sorted(slow)}"
            )
        shape = self.module(next(self.module.parameters()).new_zeros(1, self.size)).shape
        if shape != (1, self.size):
            raise ValueError(
                f"the structure {self.name} must keep the shape, but maps {[1, self.size]} to {list(shape)}"
            )

    def _try_run(self) -> str | None:
        """Finds `products`, and holds `run` to `apply` on a few memories of one token each."""
        with torch.device("cpu"), torch.no_grad():  # A model may be built on the meta device.
            numbers = torch.Generator().manual_seed(0)
            drawn = torch.randn(7, 1, 1, self.size + sum(self.counts), generator=numbers, dtype=torch.float32)
            x, flat = (drawn * self.size**-0.5).split([self.size, sum(self.counts)], -1)
            parameters = self.split((flat,))
            constant = _Constant([p[:, 0] for p in parameters], 1)
            try:
                ours, theirs = self.run(x[:, 0], constant), self.apply(x, parameters)[:, 0]
            except Exception as error:  # Whatever it is, the token loop may not meet it.
                return f"the structure {self.name} has no chunked form ({first_line(error)})"
        self.products = constant.calls
        if not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
            return f"the structure {self.name} mixes tokens, or sums over a bias or a scale"
        return None


class _Constant:
    """`Parameters` that are the same for all of a memory's tokens."""

    def __init__(self, parameters: Sequence[Tensor], tokens: int) -> None:
        self.parameters, self.tokens = parameters, tokens
        self.calls: list[Product] = []

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        self.calls.append(Product(index, transposed))
        return x @ (self.parameters[index].mT if transposed else self.parameters[index])

    def vector(self, index: int) -> Tensor:
        return self.parameters[index].expand(-1, self.tokens, -1)


_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t}  # type: ignore[attr-defined]
_SIZES = {Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim, Tensor.__len__}  # type: ignore[attr-defined]


class _Redirect(TorchFunctionMode):
    """While a module runs on `[memories × tokens, size]`, its parameters come from a `Parameters`.

    A vector becomes `[memories × tokens, size]`, which broadcasts as it did. A matrix may only be multiplied.
    """

    def __init__(self, own: Sequence[Tensor], source: Parameters, memories: int) -> None:
        super().__init__()
        self.source, self.memories = source, memories
        self.vectors = {id(p): index for index, p in enumerate(own) if p.ndim < 2}
        self.matrices = {id(p): Product(index, False) for index, p in enumerate(own) if p.ndim >= 2}
        self.views: list[Tensor] = []  # kept alive, so that their ids stay theirs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SIZES:
            return func(*args, **kwargs)
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func in (F.layer_norm, F.rms_norm):
            return self._norm(func, *args, **kwargs)
        if func in _PRODUCTS and id(args[1]) in self.matrices:
            return self._product(args[0], args[1], transposed=False)
        if func in _TRANSPOSES and (matrix := self.matrices.get(id(args[0]))):
            self.views.append(view := func(*args))
            self.matrices[id(view)] = Product(matrix.parameter, not matrix.transposed)
            return view
        return func(*self._redirect(args), **{name: self._redirect(x) for name, x in kwargs.items()})

    def _redirect(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._redirect, x))
        if id(x) in self.matrices:
            raise ValueError("it uses a matrix other than in F.linear or x @ W")
        return self.source.vector(self.vectors[id(x)]).flatten(0, 1) if id(x) in self.vectors else x

    def _product(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        if x.ndim != 2 or weight.ndim != 2 or id(weight) not in self.matrices:
            raise ValueError("a linear layer's weight is no parameter, or its input is not one row a token")
        matrix, x = self.matrices[id(weight)], self._redirect(x).unflatten(0, (self.memories, -1))
        return self.source.product(x, matrix.parameter, matrix.transposed != transposed).flatten(0, 1)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._product(input, weight, transposed=True)
        return y if bias is None else y + self._redirect(bias)

    def _norm(
        self, norm: Any, input: Tensor, normalized_shape: Any, weight: Any = None, **options: Any
    ) -> Tensor:
        bias = options.pop("bias", None)
        y = norm(input, normalized_shape, **options)
        y = y if weight is None else y * self._redirect(weight)
        return y if bias is None else y + self._redirect(bias)
