"""An inverted index in memory, as sorted arrays."""

import numpy as np

_VALUE_BITS = 28
_VALUES = (1 << _VALUE_BITS) - 1
_KEY = np.uint64(2**64 - 1 - _VALUES)


class Postings:
    """From hashes to the values that were added under them. A value is below 2²⁸.

    An entry is one integer: the top 36 bits of its hash, and then its value. So among a million hashes, one
    look-up in 70,000 also gets another hash's values.
    """

    def __init__(self) -> None:
        # New entries are sorted into a short array, so that most look-ups leave the long one alone.
        self._older, self._recent = np.empty(0, np.uint64), np.empty(0, np.uint64)
        self._unsorted: list[np.ndarray] = []

    def add(self, hashes: np.ndarray, values: np.ndarray) -> None:
        """Both are `[entries]`. The values must be above all that were added before."""
        self._unsorted.append(hashes & _KEY | values.astype(np.uint64))

    def find(self, key: int) -> np.ndarray:
        """The values of this hash, in order."""
        if self._unsorted:
            self._sort()
        ends = np.array([key & ~_VALUES, key | _VALUES], np.uint64)
        found = [
            entries[slice(*entries.searchsorted(ends).tolist())] for entries in (self._older, self._recent)
        ]
        return np.concatenate(found).view(np.int64) & _VALUES

    def _sort(self) -> None:
        self._recent, self._unsorted = np.concatenate([self._recent, *self._unsorted]), []
        self._recent.sort()
        if len(self._recent) ** 2 > 100 * len(self._older):
            self._older, self._recent = np.concatenate([self._older, self._recent]), np.empty(0, np.uint64)
            self._older.sort(kind="stable")  # It merges the two runs.
