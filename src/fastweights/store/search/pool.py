"""The items that one search ranks, and how well each matches by meaning and by words."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from fastweights.store.embedding.embedder import Background
from fastweights.store.index.mirror import CURRENT, SUPERSEDED, Mirror
from fastweights.store.items import GRAPH_SOURCE, TIERS, Record
from fastweights.store.lifecycle import Records

_SATURATION, _LENGTH_WEIGHT = 0.6, 0.2  # BM25's k₁ and b
# A term with more occurrences than this is skipped: it says little.
_MOST_POSTINGS = 4000
_MOST_TERMS = 64


class Pool:
    """The items that one search ranks: the slots of a mirror that the mask `members` has.

    Statistics, such as a term's frequency, count these items alone, and so does `len`. Columns and scores
    have every slot of the mirror, so that none has to be copied.
    """

    def __init__(self, records: Records, mirror: Mirror, members: np.ndarray, background: Background) -> None:
        self.records, self.mirror, self.members, self.background = records, mirror, members, background
        self._count, self._seen = int(np.count_nonzero(members)), mirror.seen
        self._records: dict[int, Record] = {}
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> np.ndarray:
        """`[slots]`: a column of the mirror."""
        return self.mirror[name]

    def is_current(self, records: Records) -> bool:
        """Whether it still holds in a later transaction."""
        return records.mirror() is self.mirror and self.mirror.seen == self._seen

    def record(self, slot: int) -> Record:
        if slot not in self._records:
            self._records[slot] = self.records.at(self["number"][slot])
        return self._records[slot]

    def text(self, slot: int) -> str:
        if slot not in self._texts:
            self.fetch([slot])
        return self._texts[slot]

    def fetch(self, slots: Iterable[int]) -> None:
        """Reads the texts of these slots together, which is quicker than one by one."""
        numbers = {slot: int(self["number"][slot]) for slot in map(int, slots) if slot not in self._texts}
        texts = self.records.texts_of(numbers.values()) if numbers else {}
        self._texts |= {slot: texts[number] for slot, number in numbers.items()}

    def vectors(self, slots: np.ndarray | int) -> np.ndarray:
        return self.mirror["vector"][slots]

    def latest(self, count: int) -> np.ndarray:
        """The slots of the last `count` members."""
        start = max(0, len(self) - count)
        return start + np.flatnonzero(self.members[start:])[-count:]

    def is_passage(self, slot: int) -> bool:
        """Whether it was cut from a document."""
        return "heading" in self.record(slot).metadata

    @cached_property
    def events(self) -> np.ndarray:
        """A mask of what may be turns of a chat. A graph's values may be, as it cannot choose a tier."""
        found = self["tier"] <= TIERS.index("episodic")
        if GRAPH_SOURCE in self.mirror.sources:
            found |= self["source"] == self.mirror.sources[GRAPH_SOURCE]
        return found & self.members

    @cached_property
    def mean_length(self) -> float:
        others = self["length"][~self.members].sum() if len(self) < len(self.members) else 0
        return float((self["length"].sum() - others) / len(self)) or 1

    def events_with(self, term: str) -> np.ndarray:
        """The slots of the events that have `term`, however many."""
        slots, _ = self.mirror.occurrences(term)
        return slots[self.events[slots]]

    def spoken(self, sources: list[str], labels: list[str]) -> np.ndarray:
        """A mask of the members that have one of these sources, or that begin with one of these labels."""
        found = np.zeros_like(self.members)
        for code in {self.mirror.sources[name] for name in sources if name in self.mirror.sources}:
            found |= (self["source"] == code) & self.members
        for label in labels:
            found[self.events_with(label)] = True
        return found

    def occurrences(self, term: str, most: int | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        """The slots of the members that have `term`, and how often each has it. None if it is too frequent.

        Each state is counted apart, so that no hidden item can make a term look frequent.
        """
        (slots, counts), most = self.mirror.occurrences(term), most or _MOST_POSTINGS
        kept = self.members[slots]
        if counts.sum() > most:
            states = self["state"][slots]
            if counts[states == CURRENT].sum() > most:
                return None
            if counts[states == SUPERSEDED].sum() > most:
                kept &= states == CURRENT
        return slots[kept], counts[kept]

    def rarity(self, count: int) -> float:
        """BM25's idf of a term that `count` items have."""
        return math.log(1 + (len(self) - count + 0.5) / (count + 0.5))


class Words:
    """BM25 of a pool's items, as a share of the most that these terms could score:

        Σ idf² · tf / (tf + k₁ (1 − b + b · length / mean length))  /  Σ idf²

    The idf is squared, as in TF-IDF's cosine. An embedder already has the common words, and misses rare ones.

    Attributes:
        scores: `[slots]`, from 0 to 1.
    """

    def __init__(self, pool: Pool, terms: Collection[str], most_postings: int | None = None) -> None:
        longest = sorted(terms, key=lambda term: (-len(term), term))[:_MOST_TERMS]
        found = [where for term in longest if (where := pool.occurrences(term, most_postings)) is not None]
        total = sum(pool.rarity(len(slots)) ** 2 for slots, _ in found)
        self.scores, self._parts = np.zeros(len(pool.members)), []
        for slots, counts in found:
            damping = _SATURATION * (1 + _LENGTH_WEIGHT * (pool["length"][slots] / pool.mean_length - 1))
            self.scores[slots] += (part := pool.rarity(len(slots)) ** 2 / total * counts / (counts + damping))
            if len(slots):
                self._parts.append((slots, part))

    def by_term(self, wanted: np.ndarray) -> np.ndarray:
        """`[terms, wanted]`: each term's part of the scores at the slots `wanted`."""
        parts = np.zeros((len(self._parts), len(wanted)))
        for row, (slots, part) in zip(parts, self._parts, strict=True):
            at = np.minimum(slots.searchsorted(wanted), len(slots) - 1)
            row += part[at] * (slots[at] == wanted)
        return parts
