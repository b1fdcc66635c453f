"""A copy of one tenant's items as NumPy arrays.

The file stays the truth. Each write gives its row the tenant's next `change` number, and `Mirror.follow`
reads the rows whose number it has not seen. So a mirror keeps up with other processes at little cost.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastweights.store.index.postings import LabelIndex, Postings
from fastweights.store.index.ranks import RoundedVectors, Scores, with_room
from fastweights.store.items import TIERS, TRUSTS, WITH_TEXT, Record
from fastweights.store.labels import label_key
from fastweights.store.sqlite.schema import COUNT_BITS, HASH, MOST_REPEATS, SUMMARY, VECTOR, term_key
from fastweights.store.sqlite.tables import Columns, TenantTables
from fastweights.store.texts.terms import fingerprint, short_hash, terms
from fastweights.store.tiers import Tier, aged_from, lifetime, strength_at

CURRENT, QUARANTINED, SUPERSEDED = map(WITH_TEXT.index, ("current", "quarantined", "superseded"))
_GONE = -1
# The default sources. A query that has the word "chat" or "import" is not asking for one of these.
UNNAMED_SOURCES = ("chat", "cli", "mcp", "import")
_MOST_MIRRORS, _MOST_MIRRORED_ITEMS = 2000, 500_000
# Up to this many numbers in all vectors, comparing each one is quicker than finding those that matter.
_FEW_NUMBERS = 2_000_000
_FEW_GONE = 100
_CODES = {
    column: {name: code for code, name in enumerate(names)}
    for column, names in {"state": WITH_TEXT, "tier": TIERS, "trust": TRUSTS}.items()
}
_REALS = ("created", "written", "last_used", "strength", "valid_from", "valid_until", "backdated")
_TYPES: dict[str, Any] = {
    "number": np.int64,
    "fingerprint": HASH,
    "marks": np.uint8,
    **dict.fromkeys(_CODES, np.int8),
    **dict.fromkeys(("source", "session", "length"), np.int32),
    **dict.fromkeys((*_REALS, "end", "later_end"), float),
}


class Mirror:
    """Arrays by name, as in `mirror["created"]`. An item's index in them is its *slot*, in order of writing.

    Most columns are a `Record`'s fields. `state`, `tier` and `trust` are indices into `WITH_TEXT`, `TIERS`
    and `TRUSTS`, and `source` and `session` are codes. `number` is the item's row in the file, `length` its
    count of terms, `marks` is `turns.marks` of its text, and `fingerprint` a hash of its wording and labels.
    It expires at `end`, or at `later_end` once the clock has reached `backdated`.

    Attributes:
        seen: the last change that it has followed.
        labels: it follows the file apart from the columns, so that a listing need not read vectors.
        sources_by_terms: the sources whose name has these terms.
        repeats: by an item's number, the time and source of each repeat of it.
        corrections: by an id, the number of the latest item that supersedes or amends it.
    """

    def __init__(self, tiers: dict[str, Tier]) -> None:
        self.tiers, self.size, self.seen, self._gone = tiers, 0, 0, 0
        self.sources: dict[str, int] = {}
        self.repeats: dict[int, list[tuple[float, str]]] = {}
        self.corrections: dict[str, int] = {}
        self._sessions: dict[str | None, int] = {}
        self.sources_by_terms: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._columns: dict[str, np.ndarray] = {name: np.empty(0, kind) for name, kind in _TYPES.items()}
        self._lifetimes = np.array([[lifetime(state, tiers[name]) for name in TIERS] for state in WITH_TEXT])
        self.labels, self._postings = LabelIndex(), Postings()
        self._rounded: RoundedVectors | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name][: self.size]

    def is_wasteful(self) -> bool:
        """Whether many slots are of items that are gone."""
        return self._gone > _FEW_GONE + self.size // 5 or self.labels.is_wasteful()

    def follow(self, tables: TenantTables) -> None:
        """Applies the rows that have changed since the last call."""
        if (latest := tables.last_change()) == self.seen:
            return
        last = int(self["number"][-1]) if self.size else 0
        for slot in self.slots(tables.emptied_since(self.seen)) if self.size else ():
            self._erase(slot)
        room = self.size + tables.count_new(self.seen, last)
        for rows in tables.changed_since(self.seen, last):
            known = self.slots(old := [number for number in rows["number"] if number <= last])
            if len(known) < len(old):
                # An import gave an item its text back. Slots are in order, so all are read again.
                vars(self).update(vars(Mirror(self.tiers)))
                return self.follow(tables)
            start = self.size
            if len(known) < len(rows["number"]):
                self._append(rows["vector"][len(known) :], rows["terms"][len(known) :], room)
            self._set(np.concatenate([known, np.arange(start, self.size)]), rows)
            self._link(tables, rows)
        self.seen = latest

    def slots(self, numbers: Any) -> np.ndarray:
        """Of those of these rows that have a text."""
        slots = self["number"].searchsorted(numbers := np.asarray(numbers, np.int64))
        slots = slots[inside := slots < self.size]
        return slots[(self["number"][slots] == numbers[inside]) & (self["state"][slots] != _GONE)]

    def expired(self, now: float) -> np.ndarray:
        """A mask of the items that have expired."""
        # `later_end` is never before `end`, so most calls need only one comparison.
        if (ended := self["end"] <= now).any():
            ended &= ((self["backdated"] > now) | (self["later_end"] <= now)) & (self["state"] != _GONE)
        return ended

    def held(self, tier: str) -> np.ndarray:
        """A mask of the items that take up this tier's capacity."""
        return (self["state"] == CURRENT) & (self["tier"] == TIERS.index(tier))

    def visible(self, now: float, as_of: float | None = None, expired_too: bool = False) -> np.ndarray:
        """A mask of the items that recall can find."""
        if as_of is None:
            found = self["state"] == CURRENT
        else:
            found = (self["valid_from"] <= as_of) & (as_of < self["valid_until"]) & (self["state"] != _GONE)
        return found if expired_too else found & ~self.expired(now)

    def searched(self, now: float, as_of: float | None, expired_too: bool) -> np.ndarray:
        """A mask of what recall scores: the visible items, and superseded ones, which lead to them."""
        found = self.visible(now, as_of, expired_too)
        if as_of is None and (superseded := self["state"] == SUPERSEDED).any():
            found |= superseded if expired_too else superseded & ~self.expired(now)
        return found

    def strengths(self, slots: np.ndarray, now: float) -> np.ndarray:
        """`[slots]`: each item's strength at the time `now`."""
        result = np.empty(len(slots))
        for code, name in enumerate(TIERS):
            own = slots[among := self["tier"][slots] == code]
            used = aged_from(self["last_used"][own], self["backdated"][own], now)
            result[among] = strength_at(now, self["strength"][own], used, self.tiers[name])
        return result

    def cosines(self, vector: np.ndarray) -> Scores:
        """`[slots]`, with a unit `vector`. The mirror must not be empty."""
        vectors = self["vector"]

        def exact(slots: np.ndarray | slice) -> np.ndarray:
            if isinstance(slots, np.ndarray) and 4 * len(slots) > len(vectors):
                return exact(slice(None))[slots]  # It saves a large copy.
            # Not `@`: BLAS's threads would compete with the embedder's, and its rounding depends on a row's
            # position, so equal items would not tie.
            return np.einsum("nd,d->n", vectors[slots], vector)

        # A command searches only once, which would not pay for rounding the vectors.
        if vectors.size <= _FEW_NUMBERS or self._rounded is None:
            self._rounded = RoundedVectors(vectors.shape[1]) if vectors.size > _FEW_NUMBERS else None
            return Scores(exact(slice(None)))
        self._rounded.follow(vectors)
        return Scores(self._rounded.ceilings(vector), exact)

    def occurrences(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        """The slots that have `term`, in order, and how often each has it. They may be of any state."""
        found = self._postings.find(term_key(term))
        return found >> COUNT_BITS, found & MOST_REPEATS

    def like(self, records: Iterable[Record]) -> np.ndarray:
        """The slots of the items that may have the wording and the labels of one of these."""
        marks = [fingerprint(each.text or "") ^ _labels_mark(each) for each in records]
        own = self["fingerprint"]
        return np.flatnonzero(own == marks[0] if len(marks) == 1 else np.isin(own, np.array(marks, HASH)))

    def _append(self, vectors: tuple[bytes, ...], terms: tuple[bytes, ...], room: int) -> None:
        """Makes slots for these items, and room for as many as will come."""
        new = np.frombuffer(b"".join(vectors), VECTOR).reshape(len(vectors), -1)
        self._columns.setdefault("vector", new[:0])
        if room > len(self._columns["number"]):
            for name, column in self._columns.items():
                self._columns[name] = with_room(column, self.size, room)
        start, self.size = self.size, self.size + len(new)
        self["vector"][start:] = new
        keys = np.frombuffer(b"".join(terms), HASH)
        slots = np.arange(start, self.size, dtype=HASH).repeat([len(each) // HASH.itemsize for each in terms])
        self._postings.add(keys, slots << COUNT_BITS | keys & MOST_REPEATS)

    def _set(self, slots: np.ndarray, rows: Columns) -> None:
        for source in sorted(set(rows["source"]).difference(self.sources)):
            if source not in UNNAMED_SOURCES:
                self.sources_by_terms[tuple(terms(source))].append(source)
            self.sources[source] = len(self.sources)
        for session in set(rows["session"]):
            self._sessions.setdefault(session, len(self._sessions))
        new = {name: np.array(rows[name], _TYPES[name]) for name in ("number", *_REALS)}
        codes: dict[str, Any] = _CODES | {"source": self.sources, "session": self._sessions}
        new |= {name: np.fromiter(map(codes[name].get, rows[name]), _TYPES[name]) for name in codes}
        summary = np.frombuffer(b"".join(rows["summary"]), SUMMARY)
        new |= {name: summary[name] for name in ("length", "marks")}
        new["fingerprint"] = summary["fingerprint"] ^ np.frombuffer(b"".join(rows["labels_mark"]), HASH)
        lasts = self._lifetimes[new["state"], new["tier"]]
        new["end"] = new["written"] + lasts
        new["later_end"] = np.maximum(new["written"], new["backdated"]) + lasts
        for name, values in new.items():
            self._columns[name][slots] = values

    def _link(self, tables: TenantTables, rows: Columns) -> None:
        for number, old, id in zip(rows["number"], rows["supersedes"], rows["repeated_id"], strict=True):
            if old:
                self.corrections[old] = max(number, self.corrections.get(old, 0))
            if id:
                self.repeats[number] = [(x["time"], x["source"]) for x in tables.events(id, "repeated")]

    def _erase(self, slot: int) -> None:
        self["state"][slot], self["vector"][slot], self["fingerprint"][slot] = _GONE, 0, 0
        self.repeats.pop(self["number"][slot], None)
        self._gone += 1
        if self._rounded:
            self._rounded.erase(slot)


def _labels_mark(record: Record) -> int:
    return short_hash(key) if (key := label_key(**record.labels)) else 0


class Mirrors(dict[int, Mirror]):
    """By a tenant's number, the mirrors that are kept, the least recently used first."""

    def of(self, tenant: int, tiers: dict[str, Tier]) -> Mirror:
        """It may be empty or behind the file."""
        mirror = self.pop(tenant, None)
        if mirror is None or mirror.tiers != tiers or mirror.is_wasteful():
            mirror = Mirror(tiers)
            # Much less room goes to an item's labels than to its vector.
            sizes = {number: each.size + len(each.labels.entries) // 8 for number, each in self.items()}
            while sum(sizes.values()) > _MOST_MIRRORED_ITEMS or len(self) >= _MOST_MIRRORS:
                oldest = next(iter(self))
                del self[oldest], sizes[oldest]
        self[tenant] = mirror
        return mirror
