"""Finding the best few of many scores, without working all of them out.

`RoundedVectors` bound every cosine from a quarter of the bytes, and `Scores` computes only those that matter.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastweights.store.embedding.runtime import session


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores above 0, best first. A tie goes to the later item."""
    # A sample's best give a floor that at least `count` reach, so that only those above it are sorted.
    sample = scores[:: 1 + math.isqrt(len(scores) // max(1, count)) // 2]
    indices = _reaching(scores, _nth(sample, count))[::-1]
    indices = indices[scores[indices] >= _nth(scores[indices], count)]
    return indices[np.argsort(-scores[indices], kind="stable")][:count]


def distinct(indices: np.ndarray) -> np.ndarray:
    """As `np.unique`, which takes several times as long."""
    indices = np.sort(indices, axis=None)
    return np.concatenate([indices[:1], indices[1:][indices[1:] != indices[:-1]]])


def _nth(scores: np.ndarray, count: int) -> float:
    return np.partition(scores, -count)[-count] if 0 < count < len(scores) else 0


def _reaching(scores: np.ndarray, floor: float) -> np.ndarray:
    return (scores >= floor if floor > 0 else scores > 0).nonzero()[0]


class Scores:
    """A score for each item. It is indexed like an array, and gives what an array of all the scores would.

    With `compute`, which gives the scores at some indices, `values` need only be upper bounds. A score is
    then computed when it is read, or when its bound leaves it a chance of being among the best.
    """

    def __init__(self, values: np.ndarray, compute: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        self._values, self._compute = values, compute
        self._known = np.full(len(values), compute is None)
        # So many of the best are among these indices, whose scores are known. It saves further searches.
        self._ranked, self._leading = 0, np.empty(0, int)

    def __getitem__(self, indices: Any) -> Any:
        if self._compute and not (known := self._known[indices]).all():
            missing = np.asarray(indices)[~known]
            self._values[missing], self._known[missing] = self._compute(missing), True
        return self._values[indices]

    def __setitem__(self, indices: Any, values: Any) -> None:
        if np.any(values < self[indices]):
            self._ranked = 0
        self._values[indices] = values
        self._leading = distinct(np.append(self._leading, indices))

    def then(self, rule: Callable[..., np.ndarray], *columns: np.ndarray) -> "Scores":
        """New scores, `rule(scores, *columns)`. Do not change these ones while the new ones are in use.

        The rule must treat each item alone, and never give less for a higher score.
        """

        def compute(indices: np.ndarray) -> np.ndarray:
            return rule(self[indices], *(column[indices] for column in columns))

        return Scores(rule(self._values, *columns), compute if self._compute else None)

    def best(self, count: int) -> np.ndarray:
        """As the function `best`."""
        if count > self._ranked:
            self._ranked = count
            likely = best(self._values, self._ranked)
            if self._known[likely].all():
                self._leading = np.sort(likely)
            else:
                contenders = _reaching(self._values, self[likely].min())
                self._leading = np.sort(contenders[best(self[contenders], self._ranked)])
        return self._leading[best(self._values[self._leading], count)]


# Vectors are kept in blocks `[dim, 64]`, which ONNX Runtime multiplies at the speed of the memory.
_BLOCK = 64
# An item's numbers go from −127 to 127, and a query's from 0 to 127. With more, a sum of two products could
# overflow the 16 bits in which AVX2 adds them.
_LEVELS = 127
_ROUNDING = 1e-4  # More than float32 loses in a cosine.
_CHUNK = 4 * _BLOCK  # So many vectors stay in the cache while they are rounded.
# NumPy has no fast product of integers. This is a whole ONNX model, of opset 13:
#     g (uint8[] a, int8[] b) => (int32[] c) { c = MatMulInteger(a, b) }
_PRODUCT = (
    b'\x08\x07:>\n\x18\n\x01a\n\x01b\x12\x01c"\rMatMulInteger\x12\x01gZ\t\n\x01a\x12\x04\n\x02\x08\x02'
    b"Z\t\n\x01b\x12\x04\n\x02\x08\x03b\t\n\x01c\x12\x04\n\x02\x08\x06B\x04\n\x00\x10\r"
)


def with_room(array: np.ndarray, used: int, needed: int) -> np.ndarray:
    """`array` if it has `needed` rows. Otherwise a longer one, with its first `used` rows and then zeros."""
    if needed <= len(array):
        return array
    longer = np.zeros((needed * 5 // 4 + 4, *array.shape[1:]), array.dtype)
    longer[:used] = array[:used]
    return longer


class RoundedVectors:
    """Vectors of at most unit length, at a byte a number. They give an upper bound of each cosine.

    With x̂ for a rounded item and q̂ for a rounded query,

        x · q  =  x̂ · q̂ + (x − x̂) · q + x̂ · (q − q̂)  ≤  x̂ · q̂ + ‖x − x̂‖ + (1 + ‖x − x̂‖) ‖q − q̂‖

    Under MiniLM the bound is about 0.02 too high.
    """

    def __init__(self, dim: int) -> None:
        self.size = 0
        self._blocks = np.zeros((0, dim, _BLOCK), np.int8)
        # For each vector, the size of one level, and the sum of x̂'s numbers.
        self._steps, self._sums = np.zeros(0, np.float32), np.zeros(0, np.float32)
        self._error = 0.0  # the largest ‖x − x̂‖

    def follow(self, vectors: np.ndarray) -> None:
        """Takes in those of `vectors` `[items, dim]` that come after the ones it has."""
        self._blocks = with_room(self._blocks, _blocks(self.size), _blocks(len(vectors)))
        self._steps, self._sums = (with_room(x, self.size, len(vectors)) for x in (self._steps, self._sums))
        while self.size < len(vectors):
            # A last block that was not full is written again.
            start = self.size - self.size % _BLOCK
            chunk = vectors[start : start + _CHUNK]
            steps = np.maximum(np.abs(chunk).max(1), 1e-12) / _LEVELS
            levels = np.rint(scaled := chunk * (1 / steps)[:, None])
            scaled -= levels
            errors = steps * np.einsum("nd,nd->n", scaled, scaled) ** 0.5
            self._error = max(self._error, float(errors.max()))
            self.size = start + len(chunk)
            self._steps[start : self.size] = steps
            self._sums[start : self.size] = steps * np.einsum("nd->n", levels)
            for block, rows in enumerate(np.split(levels.astype(np.int8), range(_BLOCK, len(chunk), _BLOCK))):
                self._blocks[start // _BLOCK + block, :, : len(rows)] = rows.T

    def erase(self, index: int) -> None:
        if index < self.size:
            self._blocks[index // _BLOCK, :, index % _BLOCK] = self._sums[index] = 0

    def ceilings(self, query: np.ndarray) -> np.ndarray:
        """`[items]`: at least each vector's product with `query` `[dim]`, which has at most unit length."""
        least = float(query.min())
        step = max(float(query.max()) - least, 1e-12) / _LEVELS
        levels = np.rint((query - least) / step)
        error = float(np.linalg.norm(least + step * levels - query))
        inputs = {"a": levels.astype(np.uint8)[None], "b": self._blocks[: _blocks(self.size)]}
        result = _product().run(None, inputs)[0].ravel()[: self.size].astype(np.float32)
        result *= self._steps[: self.size]
        result *= step
        result += least * self._sums[: self.size]
        result += self._error + (1 + self._error) * error + _ROUNDING
        return result


def _blocks(vectors: int) -> int:
    return -(-vectors // _BLOCK)


@cache
def _product() -> Any:
    return session(_PRODUCT)
