"""Inverted indexes in memory, of terms and of labels. The file has none: see `sqlite.schema`."""

import json

import numpy as np

from fastweights.store.index.ranks import with_room
from fastweights.store.labels import ORDERS, Condition, Indexed, entry_key, indexed
from fastweights.store.sqlite.schema import HASH
from fastweights.store.sqlite.tables import TenantTables

_VALUE_BITS = 28
_VALUES = (1 << _VALUE_BITS) - 1
_KEY = np.uint64(2**64 - 1 - _VALUES)
_MOST_ORDERED = 8  # keys of metadata whose values are kept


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
        found = [each[slice(*each.searchsorted(ends).tolist())] for each in (self._older, self._recent)]
        return np.concatenate(found).view(np.int64) & _VALUES

    def _sort(self) -> None:
        self._recent, self._unsorted = np.concatenate([self._recent, *self._unsorted]), []
        self._recent.sort()
        if len(self._recent) ** 2 > 100 * len(self._older):
            self._older, self._recent = np.concatenate([self._older, self._recent]), np.empty(0, np.uint64)
            self._older.sort(kind="stable")  # It merges the two runs.


class LabelIndex:
    """It follows the file as a `Mirror` does, with an *entry* for each label: its key, and its item's number.

    Attributes:
        entries: by the number of each item that has labels, where its entries are.
    """

    def __init__(self) -> None:
        self._seen = self._count = self._unused = 0
        self._keys, self._numbers = np.zeros((0, 2), HASH), np.zeros(0, np.int64)
        self.entries: dict[int, slice] = {}
        self._postings = Postings()
        # By a key of metadata, the last change that was seen, and the items' values.
        self._values: dict[str, tuple[int, dict[int, Indexed]]] = {}

    def is_wasteful(self) -> bool:
        return self._unused > 1000 + self._count // 2

    def follow(self, tables: TenantTables) -> None:
        """Applies the rows that have changed since the last call. Later calls read through `tables`."""
        self._tables = tables
        if (latest := tables.last_change()) == self._seen:
            return
        for numbers, stored in tables.labels_since(self._seen, "keys", b""):
            keys, start = np.frombuffer(b"".join(stored), HASH).reshape(-1, 2), self._count
            counts = [len(each) // (2 * HASH.itemsize) for each in stored]
            for number, count in zip(numbers, counts, strict=True):
                if old := self.entries.pop(number, None):
                    self._keys[old] = 0
                    self._unused += old.stop - old.start
                if count:
                    self.entries[number] = slice(self._count, self._count + count)
                    self._count += count
            self._keys = with_room(self._keys, start, self._count)
            self._numbers = with_room(self._numbers, start, self._count)
            self._keys[start : self._count] = keys
            self._numbers[start : self._count] = np.repeat(numbers, counts)
            self._postings.add(keys[:, 0], np.arange(start, self._count))
        self._seen = latest

    def meeting(self, condition: Condition) -> np.ndarray:
        """The numbers of the items that pass, in any order. For "$ne", of those that fail."""
        name, test, values = condition
        if compare := ORDERS.get(test):
            kinds, bound = (str,) if isinstance(values[0], str) else (int, float), values[0]
            found = self.values(name.removeprefix("metadata.")).items()
            return np.array([n for n, x in found if type(x) in kinds and compare(x, bound)], np.int64)
        return np.concatenate([self._numbers[:0], *(self._having(entry_key(name, each)) for each in values)])

    def values(self, key: str) -> dict[int, Indexed]:
        """By number, what the items' metadata has under `key`. The first call for a key reads all of it."""
        seen, values = self._values.pop(key, (0, {}))
        for numbers, stored in self._tables.labels_since(seen, "metadata", "{}"):
            # Parsing many at once is several times as fast.
            for number, metadata in zip(numbers, json.loads(f"[{','.join(stored)}]"), strict=True):
                if key in metadata:
                    values[number] = indexed(metadata[key])
                else:
                    values.pop(number, None)
        self._values = dict(list(self._values.items())[1 - _MOST_ORDERED :]) | {key: (self._seen, values)}
        return values

    def _having(self, key: bytes) -> np.ndarray:
        first, second = np.frombuffer(key, HASH)
        entries = self._postings.find(int(first))
        return self._numbers[entries[(self._keys[entries, 0] == first) & (self._keys[entries, 1] == second)]]
