"""A memory that minimises its objective exactly, where the others take one gradient step toward that.

With φ the features of a key, and c the weight of a pair:

    W = argmin Σ c ‖φW − v‖² + λ‖W‖² = (A + λI)⁻¹ B,    where A = Σ c φᵀφ and B = Σ c φᵀv

The state is A and B. They are sums, so order does not matter, erasing subtracts, and merging adds.

Solving for W takes O(size³), and even adding one pair to A copies all of it. So a few pairs wait beside the
sums, and correct the last solution by Woodbury's identity in O(size²). When too many wait, they join the
sums, and the next read solves afresh. No rounding of the corrections outlives that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.common.checks import Count, Positive, Share, Size, check, check_arguments
from fastweights.layers.base import Writer, check_owner
from fastweights.ops.state import State

_MOST_WAITING = 512
_BLOCK = 512  # rows of A in one product
_BATCH = 2048  # keys whose features are held at once
_MOST_LABELS = 2**16  # A larger label is probably an id, and its columns would fill the machine's memory.


class Pairs(NamedTuple):
    """Each row of `features` and `values` is scaled by the root of its weight. `sign` is −1 to erase."""

    features: Tensor
    values: Tensor
    sign: int


class Solution(NamedTuple):
    """W, and the means to correct it: (A + λI)⁻¹ = (L Lᵀ)⁻¹ − Uᵀ diag(signs) U."""

    weights: Tensor  # W, `[size, columns]`
    factor: Tensor  # L, from before the corrections
    gains: Tensor  # U, with a row for each pair since then
    signs: Tensor

    @classmethod
    def of(cls, gram: Tensor, cross: Tensor, ridge: float) -> Self:
        ridged = gram.clone()
        ridged.diagonal().add_(ridge)
        factor = _cholesky(ridged)
        return cls(_solve(factor, cross), factor, gram[:0].clone(), gram.new_zeros(0))

    def corrected(self, pairs: Pairs) -> "Solution":
        k, v, sign = pairs
        weights = _widened(self.weights, v.shape[1])
        gain = _solve(self.factor, k.T).T - (k @ self.gains.T * self.signs) @ self.gains
        root = _cholesky(torch.eye(len(k)).to(k) + sign * gain @ k.T)
        gain, error = (torch.linalg.solve_triangular(root, x, upper=False) for x in (gain, v - k @ weights))
        gains, signs = torch.cat([self.gains, gain]), F.pad(self.signs, (0, len(k)), value=sign)
        return Solution(torch.addmm(weights, gain.T, error, alpha=sign), self.factor, gains, signs)


@dataclass(frozen=True, eq=False)
class LeastSquaresState(State):
    """The sums of all the pairs that were written. It has no batch dimension."""

    _projection: Tensor  # It is kept here, so a saved state does not depend on torch's random numbers.
    _gram: Tensor  # A. It is symmetric, so only its lower triangle counts.
    _cross: Tensor  # B
    _owner: str
    _waiting: tuple[Pairs, ...] = ()  # not yet in A and B
    _solved: dict[float, Solution] = field(default_factory=dict, repr=False)  # for the last ridge that read

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        raise ValueError("a least-squares state has no rows; keep a state for each stream")

    def _columns(self) -> int:
        return (self._waiting[-1].values if self._waiting else self._cross).shape[1]

    def _settled(self) -> Self:
        """The same state, in its sums alone."""
        if not self._waiting:
            return self
        columns = self._columns()
        features = torch.cat([pairs.features for pairs in self._waiting])
        signed = torch.cat([pairs.sign * pairs.features for pairs in self._waiting]).T
        values = torch.cat([_widened(pairs.values, columns) for pairs in self._waiting])
        gram, cross = self._gram.clone(), torch.addmm(_widened(self._cross, columns), signed, values)
        for start in range(0, len(gram), _BLOCK):
            end = start + _BLOCK
            gram[start:end, :end].addmm_(signed[start:end], features[:, :end])
        return type(self)(self._projection, gram, cross, self._owner)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Whatever copies, moves or stores a state sees the sums, and no single pair."""
        sums = self._settled()
        projection, gram, cross = map(function, (sums._projection, sums._gram, sums._cross))
        return type(self)(projection, gram, cross, sums._owner)

    def _with(self, pairs: Pairs) -> Self:
        state = replace(self, _waiting=(*self._waiting, pairs), _solved={})
        if sum(pairs.features.shape[0] for pairs in state._waiting) > _MOST_WAITING:
            return state._settled()
        state._solved.update({ridge: old.corrected(pairs) for ridge, old in self._solved.copy().items()})
        return state

    @torch.inference_mode(False)  # A later read may need gradients.
    def _solution(self, ridge: float) -> Solution:
        if (solution := self._solved.get(ridge)) is None:
            sums = self._settled()
            self._solved.clear()
            solution = self._solved[ridge] = Solution.of(sums._gram, sums._cross, ridge)
        return solution


class LeastSquaresMemory(Writer):
    """Ridge regression from keys to values, over all the pairs so far, in a state of fixed size.

    It has no parameters. Keys, queries and values are tensors or arrays, and their leading dimensions count
    pairs. Gradients reach a read's queries, and nothing that was written.

    Args:
        key_size: the size of a key or a query.
        value_size: the size of a value. With labels, the columns to start from.
        features: how many random features stand beside the key. With 0, the memory is linear.
        width: the distance over which keys count as alike. The default suits embeddings of unit length.
        ridge: λ. A state does not depend on it, so a memory with another can read the same state.
        seed: of the random features.
    """

    def __init__(
        self,
        key_size: Size,
        value_size: Size = 1,
        *,
        features: Count = 4096,
        width: Positive = 0.6,
        ridge: Positive = 0.05,
        seed: Count = 0,
    ) -> None:
        check_arguments(LeastSquaresMemory.__init__, locals())
        if features % 2:
            raise ValueError(f"features must be even, as each has a sine and a cosine; got {features}")
        super().__init__()
        self.key_size, self.value_size, self.ridge, self.writes = key_size, value_size, ridge, True
        self._features, self._width, self._seed = features, width, seed
        self._description = f"key_size={key_size}, features={features}, width={float(width)}, seed={seed}"

    def extra_repr(self) -> str:
        return f"{self._description}, value_size={self.value_size}, ridge={self.ridge}"

    def write(
        self, keys: Any, values: Any, state: LeastSquaresState | None = None, *, weights: Any = 1.0
    ) -> LeastSquaresState:
        """`state` with these pairs too.

        Args:
            keys: `[..., key_size]`.
            values: `[..., value_size]`, or integer labels `[...]`, which stand for one-hot values. A label
                beyond the last column adds columns.
            weights: one number, or `[...]`. A pair of weight 2 counts as if it were written twice.
        """
        return self._add(keys, values, weights, state, 1)

    def erase(
        self, keys: Any, values: Any, state: LeastSquaresState, *, weights: Any = 1.0
    ) -> LeastSquaresState:
        """`state` as if these pairs had never been written. After `decay`, give the weights they have now."""
        state = self._add(keys, values, weights, state, -1)
        state._solution(self.ridge)  # A state that cannot be solved is refused now, and not at its next read.
        return state

    def read(self, queries: Any, state: LeastSquaresState | None) -> Tensor:
        """The values `[..., columns]` of `queries` `[..., key_size]`, in float32, or float64 if they are."""
        queries = self._as_keys(queries, "queries")
        dtype = torch.promote_types(queries.dtype, torch.float32)
        if state is None:
            return queries.new_zeros(*queries.shape[:-1], self.value_size, dtype=dtype)
        weights = self._checked(state)._solution(self.ridge).weights
        batches = queries.reshape(-1, self.key_size).split(_BATCH)
        values = torch.cat([_features(batch, state._projection) @ weights for batch in batches])
        return values.view(*queries.shape[:-1], weights.shape[1]).to(queries.device, dtype)

    forward = read

    def merge(self, first: LeastSquaresState, second: LeastSquaresState) -> LeastSquaresState:
        """The state that has the pairs of both."""
        a, b = self._checked(first)._settled(), self._checked(second).to(first._gram.device)
        if not torch.allclose(a._projection, b._projection, rtol=0, atol=1e-9 / self._width):
            raise ValueError("the states drew other random features; start both from one saved, empty state")
        columns = max(a._columns(), b._columns())
        cross = _widened(a._cross, columns) + _widened(b._cross, columns)
        return LeastSquaresState(a._projection, a._gram + b._gram, cross, a._owner)

    def decay(self, retention: float, state: LeastSquaresState) -> LeastSquaresState:
        """`state` with each pair's weight times `retention`. Called at intervals, it forgets by age."""
        check(Share, retention=retention)
        sums, kept = self._checked(state)._settled(), retention if self.writes else 1
        return LeastSquaresState(sums._projection, kept * sums._gram, kept * sums._cross, sums._owner)

    def feature_map(self, keys: Any) -> Tensor:
        """φ `[..., key_size + features]` of `keys` `[..., key_size]`, in float64."""
        keys = self._as_keys(keys, "keys")
        return _features(keys, self._projection.to(keys.device))

    @cached_property
    def _projection(self) -> Tensor:
        with torch.inference_mode(False):
            shape, generator = (self.key_size, self._features // 2), torch.Generator().manual_seed(self._seed)
            return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") / self._width

    @torch.inference_mode(False)
    def _add(
        self, keys: Any, values: Any, weights: Any, state: LeastSquaresState | None, sign: int
    ) -> LeastSquaresState:
        keys = self._as_keys(keys, "keys").detach()
        state = self._empty(keys.device) if state is None else self._checked(state)
        values = self._as_values(values, keys.shape[:-1]).to(state._gram.device)
        roots = _as_tensor(weights, "weights", torch.float64).to(values.device).detach().sqrt()
        if roots.shape not in ((), keys.shape[:-1]):
            raise ValueError(f"weights must be a number or {list(keys.shape[:-1])}, got {list(roots.shape)}")
        # One NaN would spoil the sums for good, as it could not be erased.
        if not all(x.double().square().sum().isfinite() for x in (keys, values, roots)):
            raise ValueError("keys and values must be finite, and weights finite and at least 0")
        if not keys.numel() or (sign > 0 and not self.writes):
            return state
        rows = keys.reshape(-1, self.key_size), values, roots.expand(keys.shape[:-1]).reshape(-1, 1)
        columns = max(state._columns(), values.shape[1] if values.ndim == 2 else int(values.max()) + 1)
        for k, v, root in zip(*(x.split(_BATCH) for x in rows), strict=True):
            v = _widened(v, columns) if v.ndim == 2 else F.one_hot(v, columns)
            state = state._with(Pairs(root * _features(k, state._projection), root * v, sign))
        return state

    def _empty(self, device: torch.device) -> LeastSquaresState:
        projection, size = self._projection.to(device), self.key_size + self._features
        gram, cross = projection.new_zeros(size, size), projection.new_zeros(size, self.value_size)
        return LeastSquaresState(projection, gram, cross, self._description)

    def _checked(self, state: Any) -> LeastSquaresState:
        check_owner(state, self._description)
        if state._gram.dtype != torch.float64:
            raise ValueError(f"the state must stay in float64, as {state._gram.dtype} cannot hold its sums")
        return state

    def _as_keys(self, keys: Any, name: str) -> Tensor:
        if (keys := _as_tensor(keys, name)).shape[-1:] != (self.key_size,):
            raise ValueError(f"{name} must be [..., {self.key_size}], got {list(keys.shape)}")
        return keys

    def _as_values(self, values: Any, pairs: torch.Size) -> Tensor:
        """Values `[pairs, value_size]`, or labels `[pairs]`."""
        values = _as_tensor(values, "values and labels").detach()
        if values.shape == (*pairs, self.value_size):
            return values.reshape(-1, self.value_size)
        if values.shape != pairs or (values.is_floating_point() and values.numel()):
            raise ValueError(
                f"values must be {[*pairs, self.value_size]}, or integer labels {list(pairs)}; "
                f"got {list(values.shape)} in {values.dtype}"
            )
        labels, most = values.reshape(-1).long(), max(self.value_size, _MOST_LABELS)
        if ((labels < 0) | (labels >= most)).any():
            raise ValueError(f"labels must be from 0 to {most - 1}; number the classes as they come")
        return labels


def _as_tensor(x: Any, name: str, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(x, Tensor) and hasattr(x, "__array__"):
        x = x.__array__().copy()  # torch cannot share an array that is reversed or read-only.
    try:
        return torch.as_tensor(x, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in a tensor, an array or lists ({error})") from None


def _features(keys: Tensor, projection: Tensor) -> Tensor:
    """The key, and then random features whose dot product tends to exp(−‖a − b‖² / 2 width²)."""
    keys = keys.to(projection)
    angles, scale = keys @ projection, max(projection.shape[1], 1) ** -0.5
    return torch.cat([keys, scale * angles.cos(), scale * angles.sin()], -1)


def _widened(x: Tensor, columns: int) -> Tensor:
    return F.pad(x, (0, columns - x.shape[1])) if columns > x.shape[1] else x


def _cholesky(x: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(x)
    if failed:
        raise ValueError(
            "the memory has no solution: either more was erased than it holds, so give the keys and weights "
            "that it has now, or the ridge is too small for keys of this length"
        )
    return factor


def _solve(factor: Tensor, x: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹ x. `torch.cholesky_solve` would first copy L."""
    half = torch.linalg.solve_triangular(factor, x, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)
