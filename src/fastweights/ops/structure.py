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
from fastweights.ops.matrices import product
from fastweights.ops.state import Weights

# Marks a tensor whose gradient is wanted, and returns what to use in its place.
Tap = Callable[[Tensor], Tensor]


class Parameters(Protocol):
    """How `Structure.run` reaches its parameters, which are numbered as `split` lists them."""

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        """x W, or x Wᵀ, for x `[..., tokens, in]`."""

    def vector(self, index: int) -> Tensor:
        """A bias or a scale, `[..., tokens, size]`."""


class Use(NamedTuple):
    """One call of `Parameters.product`, or a vector."""

    parameter: int
    transposed: bool

    def output_size(self, parameters: Sequence[Tensor]) -> int:
        return parameters[self.parameter].shape[-2 if self.transposed else -1]


class Structure:
    """A network M.

    Attributes:
        fast: for each parameter, whether it is written.
        vectors: the parameters that `run` takes from `Parameters.vector`.
        fast_uses: each fast vector, and then each product that `run` makes with a fast matrix, in its order.
        fixed: for each of those, whether no fast weight affects its input.
        affine: whether each fast weight has one use, which is fixed and only added to the output.
        misfit: why `run` cannot serve, if it cannot.
    """

    fast: Sequence[bool]
    vectors: Sequence[int] = ()
    fast_uses: Sequence[Use]
    fixed: Sequence[bool]
    affine: bool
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
        """M(x), for x `[..., tokens, size]`. The leading dimensions count memories."""
        raise NotImplementedError


class MLP(Structure):
    """The built-in network: xW at depth 1, and x + MLP(x) above it."""

    def __init__(self, depth: int) -> None:
        self.fast, self.fast_uses = [True] * depth, [Use(index, False) for index in range(depth)]
        self.fixed, self.affine = [index == 0 for index in range(depth)], depth == 1

    def apply(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.run(x, Constant(parameters, x.shape[-2]))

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
        self.rows = [len(p) if p.ndim > 1 else 1 for p in self.parameters.values()]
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
        batch, heads = weights[0].shape[:2]
        pieces = zip(weights[0].split_with_sizes(self.counts, -1), self.rows, strict=True)
        return tuple([w.reshape(batch, heads, rows, -1) for w, rows in pieces])

    def join(self, parameters: Sequence[Tensor]) -> Weights:
        return (torch.cat([p.flatten(2) for p in parameters], -1)[:, :, None],)

    def apply(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return torch.vmap(torch.vmap(self._one_memory))(x, tuple(parameters))

    def run(self, x: Tensor, parameters: Parameters) -> Tensor:
        with _Redirect(list(self.parameters.values()), parameters, x.shape[:-2]):
            y = self.module(x.flatten(0, -2))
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
        """Finds how `run` uses the weights, and holds it to `apply` on a few memories of one token each."""
        with torch.device("cpu"), torch.no_grad():  # A model may be built on the meta device.
            numbers = torch.Generator().manual_seed(0)
            drawn = torch.randn(7, 1, 1, self.size + sum(self.counts), generator=numbers, dtype=torch.float32)
            x, flat = (drawn * self.size**-0.5).split([self.size, sum(self.counts)], -1)
            parameters = self.split((flat,))
            try:
                theirs = self.apply(x, parameters)[:, 0]
                ours = self._probe(x[:, 0], [p[:, 0] for p in parameters])
            except Exception as error:  # The token loop may still be able to run the module.
                return f"the structure {self.name} has no chunked form ({first_line(error)})"
        if not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
            return f"the structure {self.name} mixes tokens, or sums over a bias or a scale"
        return None

    def _probe(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Sets `fast_uses`, `fixed` and `affine`, by running with the fast weights scaled. Returns M(x)."""

        def scaled(factor: float) -> tuple[Tensor, Tapped]:
            weights = [factor * p if fast else p for p, fast in zip(parameters, self.fast, strict=True)]
            tapped = Tapped(Constant(weights, 1), self)
            return self.run(x.clone(), tapped), tapped

        def only_adds(y: Tensor, tapped: Tapped) -> bool:
            if any(output.shape != y.shape for output in tapped.outputs):
                return False
            return bool((y - scaled(0)[0] - sum(tapped.outputs)).norm() < 1e-6 * y.norm())

        y, drawn = scaled(1)
        self.fast_uses = drawn.uses
        inputs = zip(drawn.inputs, scaled(torch.nan)[1].inputs, strict=True)
        self.fixed = [ours is None or torch.equal(ours, spoiled) for ours, spoiled in inputs]
        once = len({use.parameter for use in drawn.uses}) == len(drawn.uses)
        # The huge factor finds a bound, such as a clamp, that the drawn weights stay within.
        self.affine = once and all(self.fixed) and only_adds(y, drawn) and only_adds(*scaled(1e12))
        return y


class Constant:
    """`Parameters` that are the same for all of a memory's tokens."""

    def __init__(self, parameters: Sequence[Tensor], tokens: int) -> None:
        self.parameters, self.tokens = parameters, tokens

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        return product(x, self.parameters[index].mT if transposed else self.parameters[index])

    def vector(self, index: int) -> Tensor:
        row = self.parameters[index]
        return row.expand(*row.shape[:-2], self.tokens, -1)


class Tapped:
    """`Parameters` that note each use of a fast weight, with its input and output, and then `tap` the output.

    A vector's input is None. The default tap makes a copy, which the module may change in place.
    """

    def __init__(self, source: Parameters, structure: Structure, tap: Tap = Tensor.clone) -> None:
        self.source, self.fast, self.tap = source, structure.fast, tap
        self.uses: list[Use] = []
        self.inputs: list[Any] = []
        self.outputs: list[Tensor] = []
        fast_vectors = (index for index in structure.vectors if self.fast[index])
        self.vectors = {i: self._note(Use(i, False), None, source.vector(i)) for i in fast_vectors}

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        y = self.source.product(x, index, transposed)
        return self._note(Use(index, transposed), x, y) if self.fast[index] else y

    def vector(self, index: int) -> Tensor:
        return self.vectors[index] if self.fast[index] else self.source.vector(index)

    def _note(self, use: Use, x: Tensor | None, y: Tensor) -> Tensor:
        self.uses.append(use)
        self.inputs.append(x)
        self.outputs.append(y)
        return self.tap(y)


_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t}  # type: ignore[attr-defined]
_SIZES = {Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim, Tensor.__len__}  # type: ignore[attr-defined]


class _Redirect(TorchFunctionMode):
    """While a module runs on `[memories × tokens, size]`, its parameters come from a `Parameters`.

    A vector becomes `[memories × tokens, size]`, which broadcasts as it did. A matrix may only be multiplied.
    """

    def __init__(self, own: Sequence[Tensor], source: Parameters, memories: Sequence[int]) -> None:
        super().__init__()
        self.source, self.memories = source, memories
        self.vectors = {id(p): index for index, p in enumerate(own) if p.ndim < 2}
        self.matrices = {id(p): Use(index, False) for index, p in enumerate(own) if p.ndim >= 2}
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
            self.matrices[id(view)] = Use(matrix.parameter, not matrix.transposed)
            return view
        return func(*map(self._redirect, args), **{name: self._redirect(x) for name, x in kwargs.items()})

    def _redirect(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._redirect, x))
        if id(x) in self.matrices:
            raise ValueError("it uses a matrix other than in F.linear or x @ W")
        return self.source.vector(self.vectors[id(x)]).flatten(0, -2) if id(x) in self.vectors else x

    def _product(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        if x.ndim != 2 or weight.ndim != 2 or id(weight) not in self.matrices:
            raise ValueError("a linear layer's weight is no parameter, or its input is not one row a token")
        matrix, x = self.matrices[id(weight)], self._redirect(x).reshape(*self.memories, -1, x.shape[1])
        return self.source.product(x, matrix.parameter, matrix.transposed != transposed).flatten(0, -2)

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
