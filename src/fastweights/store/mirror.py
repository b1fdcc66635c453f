"""A tenant's items as arrays in this process, so that a search is a few passes over memory."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from fastweights.store import sketch
from fastweights.store.records import BACKDATED, VECTOR, Records
from fastweights.store.tiers import Tier, ending
from fastweights.store.values import TIERS, TRUSTS, WITH_TEXT
from fastweights.store.words import terms

CURRENT, QUARANTINED = WITH_TEXT.index("current"), WITH_TEXT.index("quarantined")
_GONE = -1
# The defaults. A query about a chat or an import does not mean one of these.
_UNNAMED_SOURCES = ("chat", "cli", "mcp", "import")
_CHANGES = f"""
SELECT number, change, state, tier, trust, source, length, created, written, last_used, strength,
    valid_from, valid_until, {BACKDATED}, id, uses, vector
FROM items INDEXED BY items_by_change LEFT JOIN contents USING (number)
WHERE tenant = :tenant AND change > :seen
"""
_TYPES = {
    "number": np.int64,
    **dict.fromkeys(("state", "tier", "trust"), np.int8),
    **dict.fromkeys(("source", "length"), np.int32),
    **dict.fromkeys(("created", "written", "last_used", "strength", "valid_from", "valid_until"), float),
    **dict.fromkeys(("backdated", "end", "later_end"), float),
}


class Mirror:
    """Columns by name, with a slot for each item in the order of writing. `follow` brings it up to date.

    `state`, `tier`, `trust` and `source` are codes. `end` is when an item will expire or fade, and
    `later_end` is the same once the clock has got to `backdated`. `repeats` has, by an item's number, each
    time at which it was said again, and by whom.
    """

    def __init__(self, tiers: dict[str, Tier]) -> None:
        self.tiers, self.size, self._seen = tiers, 0, 0
        self.sources: dict[str, int] = {}
        self.repeats: dict[int, list[tuple[float, str]]] = {}
        self.sources_by_terms: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._columns: dict[str, np.ndarray] = {name: np.empty(0, kind) for name, kind in _TYPES.items()}
        self._columns["vector"] = np.empty((0, 0), VECTOR)
        self._columns["sketch"] = np.empty((0, sketch.WORDS), np.uint64)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name][: self.size]

    def follow(self, records: Records) -> None:
        rows = sorted(records.run(_CHANGES, seen=self._seen), key=lambda row: row["number"])
        last = self["number"][-1] if self.size else 0
        if any(row["number"] <= last and row["vector"] is not None and self._lacks(row) for row in rows):
            # An import gave an item its text back. Slots are in the order of writing, so all are read again.
            self.size = self._seen = 0
            return self.follow(records)
        for row in rows:
            self.repeats.pop(row["number"], None)
            if row["uses"] and row["vector"] is not None:
                said = records.events("id = :id AND action = 'repeated'", id=row["id"])
                if said:
                    self.repeats[row["number"]] = [(event["time"], event["source"]) for event in said]
            if row["number"] <= last and (slot := self["number"].searchsorted(row["number"])) < self.size:
                if row["vector"] is not None:
                    for name, value in zip(_TYPES, self._values(row), strict=True):
                        self._columns[name][slot] = value
                elif self["number"][slot] == row["number"]:
                    self["state"][slot] = _GONE
                    self["vector"][slot], self["sketch"][slot] = 0, 0
        if new := [row for row in rows if row["number"] > last and row["vector"] is not None]:
            self._append(new)
        self._seen = max((row["change"] for row in rows), default=self._seen)

    def lapsed(self, now: float) -> np.ndarray:
        """A mask of the items that have faded or expired."""
        ends = np.where(self["backdated"] <= now, self["later_end"], self["end"])
        return (ends <= now) & (self["state"] != _GONE)

    def visible(self, now: float, as_of: float | None = None, lapsed_too: bool = False) -> np.ndarray:
        """A mask of the items that recall can find."""
        if as_of is None:
            found = self["state"] == CURRENT
        else:
            found = (self["valid_from"] <= as_of) & (as_of < self["valid_until"]) & (self["state"] != _GONE)
        return found if lapsed_too else found & ~self.lapsed(now)

    def cosines(self, vector: np.ndarray, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        # BLAS's threads would fight with torch's, and its last bits depend on a row's place.
        return np.einsum("nd,d->n", self["vector"][slots], vector) if self.size else np.empty(0, VECTOR)

    def near(self, vector: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
        """The `count` of `slots` whose sketches are nearest to that of `vector`, and any that tie."""
        if len(slots) <= count:
            return slots
        distances = sketch.distances(self["sketch"], vector)[slots]
        return slots[distances <= np.partition(distances, count - 1)[count - 1]]

    def _lacks(self, row: Any) -> bool:
        slot = self["number"].searchsorted(row["number"])
        return bool(self["number"][slot] != row["number"] or self["state"][slot] == _GONE)

    def _values(self, row: Any) -> tuple[Any, ...]:
        """In the order of `_TYPES`."""
        number, _, state, tier, trust, source, length, created, written, used, strength, *valid = row[:13]
        end = later_end = ending(state, strength, used, written, self.tiers[tier])[0]
        if (backdated := row["backdated"]) is not None:
            later_end = ending(
                state, strength, max(used, backdated), max(written, backdated), self.tiers[tier]
            )[0]
        if source not in self.sources:
            if source not in _UNNAMED_SOURCES:
                self.sources_by_terms[tuple(terms(source))].append(len(self.sources))
            self.sources[source] = len(self.sources)
        return (
            *(number, WITH_TEXT.index(state), TIERS.index(tier), TRUSTS.index(trust), self.sources[source]),
            *(length, created, written, used, strength, *(math.inf if x is None else x for x in valid)),
            *(-math.inf if backdated is None else backdated, end, later_end),
        )

    def _append(self, rows: list[Any]) -> None:
        new: dict[str, Any] = dict(zip(_TYPES, zip(*map(self._values, rows), strict=True), strict=True))
        new["vector"] = np.frombuffer(b"".join(row["vector"] for row in rows), VECTOR).reshape(len(rows), -1)
        new["sketch"] = sketch.sketches(new["vector"])
        if self.size + len(rows) > len(self._columns["number"]):
            # Growing also drops the slots of items that are gone.
            held = np.flatnonzero(self["state"] != _GONE)
            room = (len(held) + len(rows)) * 5 // 4 + 16
            for name, old in self._columns.items():
                self._columns[name] = np.empty((room, *np.shape(new[name][0])), old.dtype)
                if len(held):
                    self._columns[name][: len(held)] = old[held]
            self.size = len(held)
        for name, values in new.items():
            self._columns[name][self.size : self.size + len(rows)] = values
        self.size += len(rows)
