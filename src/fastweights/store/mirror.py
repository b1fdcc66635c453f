"""A copy of one tenant's items as NumPy arrays, so that a search is a few vector operations and not a query.

The file stays the truth. Each write gives its row the tenant's next `change` number, and `Mirror.follow`
reads the rows whose number it has not seen. So a mirror keeps up with other processes at little cost.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from fastweights.store.items import TIERS, TRUSTS, WITH_TEXT, Tier, aged_from, ending, strength_at
from fastweights.store.sqlite.tables import VECTOR, ChangedRow, TenantTables
from fastweights.store.text import terms
from fastweights.store.vectors import SKETCH_WORDS, sketch_distances, sketches

CURRENT, QUARANTINED = WITH_TEXT.index("current"), WITH_TEXT.index("quarantined")
_SUPERSEDED, _GONE = WITH_TEXT.index("superseded"), -1
# The default sources. A query that has the word "chat" or "import" is not asking for one of these.
UNNAMED_SOURCES = ("chat", "cli", "mcp", "import")
_MOST_MIRRORS, _MOST_MIRRORED_ITEMS = 1000, 500_000
_TYPES = {
    "number": np.int64,
    **dict.fromkeys(("state", "tier", "trust", "asks"), np.int8),
    **dict.fromkeys(("source", "session", "length"), np.int32),
    **dict.fromkeys(("created", "written", "last_used", "strength", "valid_from", "valid_until"), float),
    **dict.fromkeys(("backdated", "end", "later_end"), float),
}


class Mirror:
    """Arrays by name, as in `mirror["created"]`. An item's index in them is its *slot*, in order of writing.

    Most columns are a `Record`'s fields. `state`, `tier` and `trust` are indices into `WITH_TEXT`, `TIERS`
    and `TRUSTS`, and `source` is a value of `sources`. `number` is the item's row in the file, and `length`
    its count of terms. `session` is a code, and `asks` whether its text has a question mark.
    `end` is when it will lapse; once the clock reaches `backdated`, `later_end` is.

    Attributes:
        sources_by_terms: the sources whose name has these terms.
        repeats: by an item's number, the time and source of each repeat of it.
        corrections: by an id, the number of the latest item that supersedes or amends it.
    """

    def __init__(self, tiers: dict[str, Tier]) -> None:
        self.tiers, self.size, self._seen = tiers, 0, 0
        self.sources: dict[str, int] = {}
        self.repeats: dict[int, list[tuple[float, str]]] = {}
        self.corrections: dict[str, int] = {}
        self._sessions: dict[str | None, int] = {}
        self.sources_by_terms: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._columns: dict[str, np.ndarray] = {name: np.empty(0, kind) for name, kind in _TYPES.items()}
        self._columns["vector"] = np.empty((0, 0), VECTOR)
        self._columns["sketch"] = np.empty((0, SKETCH_WORDS), np.uint64)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name][: self.size]

    def follow(self, tables: TenantTables) -> None:
        """Applies the rows that have changed since the last call."""
        rows = tables.changed_since(self._seen)
        last = self["number"][-1] if self.size else 0
        if any(row.number <= last and row.vector is not None and self._lacks(row.number) for row in rows):
            # An import gave an item its text back. Slots are in the order of writing, so all are read again.
            self.size = self._seen = 0
            return self.follow(tables)
        for row in rows:
            self.repeats.pop(row.number, None)
            if row.supersedes and row.vector is not None:
                self.corrections[row.supersedes] = max(row.number, self.corrections.get(row.supersedes, 0))
            if row.uses and row.vector is not None and (said := tables.events_of(row.id, "repeated")):
                self.repeats[row.number] = [(event["time"], event["source"]) for event in said]
            if row.number <= last and (slot := self["number"].searchsorted(row.number)) < self.size:
                if row.vector is not None:
                    for name, value in zip(_TYPES, self._values(row), strict=True):
                        self._columns[name][slot] = value
                elif self["number"][slot] == row.number:
                    self["state"][slot] = _GONE
                    self["vector"][slot], self["sketch"][slot] = 0, 0
        if new := [row for row in rows if row.number > last and row.vector is not None]:
            self._append(new)
        self._seen = max((row.change for row in rows), default=self._seen)

    def lapsed(self, now: float) -> np.ndarray:
        """A mask of the items that have expired."""
        # `later_end` is never before `end`, so most calls need only one comparison.
        if (ended := self["end"] <= now).any():
            ended &= ((self["backdated"] > now) | (self["later_end"] <= now)) & (self["state"] != _GONE)
        return ended

    def held(self, tier: str) -> np.ndarray:
        """A mask of the items that take up this tier's capacity."""
        return (self["state"] == CURRENT) & (self["tier"] == TIERS.index(tier))

    def visible(self, now: float, as_of: float | None = None, lapsed_too: bool = False) -> np.ndarray:
        """A mask of the items that recall can find."""
        if as_of is None:
            found = self["state"] == CURRENT
        else:
            found = (self["valid_from"] <= as_of) & (as_of < self["valid_until"]) & (self["state"] != _GONE)
        return found if lapsed_too else found & ~self.lapsed(now)

    def searched(self, now: float, as_of: float | None, lapsed_too: bool) -> np.ndarray:
        """The slots that recall scores: the visible items, and the superseded ones, which lead to them."""
        found = self.visible(now, as_of, lapsed_too)
        if as_of is None and (superseded := self["state"] == _SUPERSEDED).any():
            found |= superseded if lapsed_too else superseded & ~self.lapsed(now)
        return np.flatnonzero(found)

    def strengths(self, slots: np.ndarray, now: float) -> np.ndarray:
        """`[slots]`: each item's strength at the time `now`."""
        result = np.empty(len(slots))
        for code, name in enumerate(TIERS):
            own = slots[among := self["tier"][slots] == code]
            used = aged_from(self["last_used"][own], self["backdated"][own], now)
            result[among] = strength_at(now, self["strength"][own], used, self.tiers[name])
        return result

    def cosines(self, vector: np.ndarray, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        # Not `@`: BLAS's threads would compete with the embedder's, and its rounding depends on a row's
        # position, so equal items would not tie.
        return np.einsum("nd,d->n", self["vector"][slots], vector) if self.size else np.empty(0, VECTOR)

    def near(self, vector: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
        """The `count` of `slots` whose sketches are nearest to that of `vector`, and as many that tie."""
        if len(slots) <= count:
            return slots
        distances = sketch_distances(self["sketch"], vector)[slots]
        farthest = np.partition(distances, count - 1)[count - 1]
        # Every copy of one text ties, and there may be thousands.
        return np.union1d(slots[distances < farthest], slots[distances == farthest][-count:])

    def _lacks(self, number: int) -> bool:
        slot = self["number"].searchsorted(number)
        return bool(self["number"][slot] != number or self["state"][slot] == _GONE)

    def _values(self, row: ChangedRow) -> tuple[Any, ...]:
        """One value for each column, in the order of `_TYPES`."""
        tier = self.tiers[row.tier]
        backdated = -math.inf if row.backdated is None else row.backdated
        if row.source not in self.sources:
            if row.source not in UNNAMED_SOURCES:
                self.sources_by_terms[tuple(terms(row.source))].append(row.source)
            self.sources[row.source] = len(self.sources)
        return (
            row.number,
            WITH_TEXT.index(row.state),
            TIERS.index(row.tier),
            TRUSTS.index(row.trust),
            row.asks,
            self.sources[row.source],
            self._sessions.setdefault(row.session, len(self._sessions)),
            row.length,
            row.created,
            row.written,
            row.last_used,
            row.strength,
            math.inf if row.valid_from is None else row.valid_from,
            math.inf if row.valid_until is None else row.valid_until,
            backdated,
            ending(row.state, row.written, tier),
            ending(row.state, max(row.written, backdated), tier),
        )

    def _append(self, rows: list[ChangedRow]) -> None:
        new: dict[str, Any] = dict(zip(_TYPES, zip(*map(self._values, rows), strict=True), strict=True))
        vectors = b"".join(row.vector for row in rows if row.vector)
        new["vector"] = np.frombuffer(vectors, VECTOR).reshape(len(rows), -1)
        new["sketch"] = sketches(new["vector"])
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


class MirrorCache:
    """The mirrors of the tenants that were used most recently. One that was dropped is read again on need."""

    def __init__(self) -> None:
        self._mirrors: dict[int, Mirror] = {}  # the least recently used first

    def get(self, tables: TenantTables, tiers: dict[str, Tier]) -> Mirror:
        """The tenant's mirror, brought up to date."""
        mirror = self._mirrors.pop(tables.tenant, None)
        if mirror is None or mirror.tiers != tiers:
            mirror = Mirror(tiers)
            room = _MOST_MIRRORED_ITEMS - sum(other.size for other in self._mirrors.values())
            while room < 0 or len(self._mirrors) >= _MOST_MIRRORS:
                room += self._mirrors.pop(next(iter(self._mirrors))).size
        mirror.follow(tables)
        self._mirrors[tables.tenant] = mirror
        return mirror

    def drop(self, tenant: int) -> None:
        self._mirrors.pop(tenant, None)

    def clear(self) -> None:
        self._mirrors.clear()
