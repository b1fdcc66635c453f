"""Finding the best few of many scores, without working all of them out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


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
