"""State as a value: nothing in the library changes a state that it was given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, Self

import torch
from torch import Tensor

from fastweights.ops.layout import first_position

Weights = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class State:
    """A tree of tensors whose first dimension is the batch."""

    def detach(self) -> Self:
        """The same values, cut from the autograd graph."""
        return self._map(lambda x: x.detach() if x.is_floating_point() else x)

    def to(self, target: torch.device | str | torch.dtype) -> Self:
        """The state on another device, or with its floating-point tensors in another type."""
        if isinstance(target, torch.dtype):
            return self._map(lambda x: x.to(target) if x.dtype != target and x.is_floating_point() else x)
        return self._map(lambda x: x.to(target))

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """The given rows, in the given order. A row may repeat."""
        index = torch.as_tensor(rows)
        return self._map(lambda x: x[index.reshape(-1).to(x.device)])

    def _dense(self) -> Self:
        """The state with the strides that new tensors of its shapes would have."""
        return self._map(_dense)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*[map_tensors(function, getattr(self, name)) for name in self.__dataclass_fields__])


def _dense(x: Tensor) -> Tensor:
    # `is_contiguous` overlooks the stride of a dimension of size 1, but the compiler's guards do not.
    expected = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if stride != expected:
            return x.clone(memory_format=torch.contiguous_format)
        expected = expected * max(size, 1)
    return x


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through tuples and states."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        return _like(value, [map_tensors(function, item) for item in value])
    return value._map(function) if isinstance(value, State) else value


def split_tensors(split: Callable[[Tensor], Iterable[Tensor]], value: Any) -> Iterable[Any]:
    """`value` for each part, where `split` cuts a tensor into its parts. It goes through tuples and dicts."""
    if isinstance(value, Tensor):
        return split(value)
    if not value:
        return repeat(value)
    if isinstance(value, dict):
        return (dict(zip(value, part, strict=True)) for part in split_tensors(split, (*value.values(),)))
    return (_like(value, part) for part in zip(*[split_tensors(split, x) for x in value], strict=False))


def where_rows(rows: Tensor, chosen: Any, others: Any) -> Any:
    """`chosen` where `rows` `[batch]` is set, and `others` in the rest. It goes through tuples and states."""
    if isinstance(chosen, Tensor) and chosen is not others:
        return torch.where(rows.view(-1, *[1] * (chosen.ndim - 1)), chosen, others)
    if isinstance(chosen, tuple):
        return _like(chosen, [where_rows(rows, *pair) for pair in zip(chosen, others, strict=True)])
    if isinstance(chosen, State):
        pairs = [(getattr(chosen, name), getattr(others, name)) for name in chosen.__dataclass_fields__]
        return type(chosen)(*[where_rows(rows, *pair) for pair in pairs])
    return others


def _like(original: tuple[Any, ...], items: Sequence[Any]) -> Any:
    """`items` in the same kind of tuple."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


@dataclass(frozen=True, eq=False)
class MemoryState(State):
    """All that a memory carries between calls. Make one with `MemoryState.initial`.

    The first four tuples hold one `[batch, heads, in, out]` tensor for each layer of the memory.

    Attributes:
        weights: W, after the last token.
        momentum: S, after the last token.
        anchor: the weights at the start of the unfinished chunk.
        initial_weights: where a reset returns to, and where decay leads by default.
        position: `[batch]`, the real tokens in the unfinished chunk.
        rule_state: each parameter's `FastWeight.state`, under a rule that keeps one.
        recent: under a block rule, the tokens that its next step will cover.
    """

    weights: Weights
    momentum: Weights
    anchor: Weights
    initial_weights: Weights
    position: Tensor
    rule_state: tuple[Weights, ...] = ()
    recent: Tensor | None = None

    @classmethod
    def initial(cls, weights: Sequence[Tensor]) -> Self:
        """The state of a memory that has read nothing, from one `[batch, heads, in, out]` tensor a layer."""
        shapes = [tuple(w.shape) for w in weights]
        if not shapes or any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
            raise ValueError(f"weights must be a list of [batch, heads, in, out] tensors, got {shapes}")
        if any(a[3] != b[2] for a, b in pairwise(shapes)):
            raise ValueError(f"each layer's output size must be the next one's input size, got {shapes}")
        if len(shapes) > 1 and shapes[0][2] != shapes[-1][3]:
            raise ValueError(f"a deep memory is residual, so it must end at its input size, got {shapes}")
        start = tuple(w.to(state_dtype(w.dtype)) for w in weights)
        position = first_position(shapes[0][0], start[0].device)
        return cls(start, tuple(map(torch.zeros_like, start)), start, start, position)

    def _wide_enough(self, activations: torch.dtype) -> Self:
        """The state in the wider of its weights' type and `state_dtype(activations)`."""
        dtype = torch.promote_types(state_dtype(activations), self.weights[0].dtype)
        matrices = *self.weights, *self.momentum, *self.anchor, *self.initial_weights
        return self if all(w.dtype == dtype for w in matrices) else self.to(dtype)


def state_dtype(activations: torch.dtype) -> torch.dtype:
    """Small writes vanish in half precision, so state is float32 or wider."""
    return torch.float64 if activations == torch.float64 else torch.float32
