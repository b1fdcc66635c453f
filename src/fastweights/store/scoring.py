"""Scoring items against a query's topic: by meaning, by words, and by the turns around them.

    meaning = max(0, cosine(item, query − centre))      the centre is about the mean of the latest vectors
    words   = BM25 / the most that the query's terms could score
    own     = 0.55 · meaning + 0.45 · words
    score   = own + Σ weight · link · max(0, a neighbour's own − own) + 0.2 · the words that neighbours add

docs/agent-memory.md has the details.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastweights.store.embedding import Background
from fastweights.store.items import PAUSE, TIERS, Record, State
from fastweights.store.lifecycle import Records
from fastweights.store.mirror import CURRENT, Mirror
from fastweights.store.query import Query
from fastweights.store.vectors import unit

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.2  # BM25's k₁ and b
# A term with more occurrences than this is skipped: it says little, and its postings are slow to read.
_MOST_POSTINGS = 4000
_MOST_TERMS = 64
# The centre is the mean of the latest 512 vectors and of 50 copies of the embedder's background vector.
_CENTRE_ITEMS, _CENTRE_PRIOR = 512, 50
# Only this many of the best events lift their neighbours.
_LIFTING = 100
# Two events in a row are not linked below the first similarity, and fully from the second.
_UNRELATED, _RELATED = 0.3, 0.45


class Pool:
    """The items that one search ranks. An item's *place* is its index in `slots`, and in every score.

    Statistics, such as a term's frequency, count these items alone.
    """

    def __init__(self, records: Records, mirror: Mirror, slots: np.ndarray, background: Background) -> None:
        self.records, self.mirror, self.slots, self.background = records, mirror, slots, background
        self._columns: dict[str, np.ndarray] = {}
        self._records: dict[int, Record] = {}
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, name: str) -> np.ndarray:
        """`[places]`: a column of the mirror."""
        if name not in self._columns:
            column = self.mirror[name]
            self._columns[name] = column if len(column) == len(self) else column[self.slots]
        return self._columns[name]

    def record(self, place: int) -> Record:
        if place not in self._records:
            self._records[place] = self.records.at(self["number"][place])
        return self._records[place]

    def text(self, place: int) -> str:
        if place not in self._texts:
            (self._texts[place],) = self.records.texts_of([self["number"][place]]).values()
        return self._texts[place]

    def vectors(self, places: np.ndarray | int | slice) -> np.ndarray:
        return self.mirror["vector"][self.slots[places]]

    def places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of those of these rows that are in the pool, and a mask of which those are."""
        places = self["number"].searchsorted(numbers).clip(max=len(self) - 1)
        present = self["number"][places] == numbers
        return places[present], present

    @cached_property
    def centre(self) -> np.ndarray:
        """`[dim]`: what the items have in common, which cannot tell them apart."""
        latest = self.vectors(slice(-_CENTRE_ITEMS, None))
        return (latest.sum(0) + _CENTRE_PRIOR * self.background.centre) / (len(latest) + _CENTRE_PRIOR)

    def meaning(self, vector: np.ndarray, centred: bool = True) -> np.ndarray:
        """`[places]`, from 0 to 1."""
        vector = unit(vector - (self.centre if centred else self.background.centre))
        return self.background.products(self.mirror.cosines(vector)[self.slots], vector).clip(0, 1)

    def occurrences(self, term: str, most: int | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        """The places of the items that have `term`, and how often each has it. None if it is too frequent."""
        current, *hidden = (
            self.records.postings(term, state, most or _MOST_POSTINGS) for state in self._states
        )
        if current is None:
            return None
        found, counts = np.unique(
            np.hstack([current, *(x for x in hidden if x is not None)]), return_counts=True
        )
        places, present = self.places(found)
        return places, counts[present]

    def rarity(self, count: int) -> float:
        """BM25's idf of a term that `count` items have."""
        return math.log(1 + (len(self) - count + 0.5) / (count + 0.5))

    @cached_property
    def _states(self) -> list[State]:
        return ["current", "superseded"] if (self["state"] != CURRENT).any() else ["current"]


class Words:
    """BM25 of a pool's items, as a share of the most that these terms could score:

        Σ idf · tf / (tf + k₁ (1 − b + b · length / mean length))  /  Σ idf

    FTS5's own `bm25()` is not used, as its statistics would count other tenants and the quarantine.

    Attributes:
        scores: `[places]`, from 0 to 1.
        rarities: each term's idf, as a share of their sum.
    """

    def __init__(self, pool: Pool, terms: Collection[str], most_postings: int | None = None) -> None:
        longest = sorted(terms, key=lambda term: (-len(term), term))[:_MOST_TERMS]
        found = {
            term: where for term in longest if (where := pool.occurrences(term, most_postings)) is not None
        }
        total = sum(pool.rarity(len(places)) for places, _ in found.values())
        self.rarities = {term: pool.rarity(len(places)) / total for term, (places, _) in found.items()}
        self.scores, self._parts = np.zeros(len(pool)), []
        mean_length = pool["length"].mean() or 1
        for term, (places, counts) in found.items():
            damping = _SATURATION * (1 + _LENGTH_WEIGHT * (pool["length"][places] / mean_length - 1))
            self.scores[places] += (part := self.rarities[term] * counts / (counts + damping))
            if len(places):
                self._parts.append((places, part))

    def by_term(self, wanted: np.ndarray) -> np.ndarray:
        """`[terms, wanted]`: each term's part of the scores at the places `wanted`."""
        parts = np.zeros((len(self._parts), len(wanted)))
        for row, (places, part) in zip(parts, self._parts, strict=True):
            at = places.searchsorted(wanted).clip(max=len(places) - 1)
            row += part[at] * (places[at] == wanted)
        return parts


@dataclass(frozen=True)
class Ranking:
    """The weights of a score's parts.

    Attributes:
        meaning: the embedding's share. BM25 has the rest.
        context: pairs of a neighbour's offset and its weight; −1 is the event written just before.
        nearby_words: the weight of the query's terms that an event lacks and its neighbours have.
        other_sources: if the query names a source, the factor on the scores of the other sources' items.
        time: if the query names a time, the share of a score that is for being of that time.
        second_step: how far an item is lifted toward the best one, if they alone share a name.
        latest_first: whether an item goes ahead of one that it seems to change.
    """

    meaning: float = 0.55
    context: tuple[tuple[int, float], ...] = ((-1, 0.45), (-2, 0.25), (1, 0.1), (2, 0.15))
    nearby_words: float = 0.2
    other_sources: float = 0.75
    time: float = 0.25
    second_step: float = 0.45
    latest_first: bool = True

    def scores(self, pool: Pool, query: Query, words: Words) -> np.ndarray:
        """`[places]`, from 0 to 1, for the query's topic and sources."""
        # A speaker's name is most of what turns have in common, so a query without it needs no centring.
        meaning = pool.meaning(query.vector, centred=not query.speaker_terms)
        scores = self._in_context(pool, self.meaning * meaning + (1 - self.meaning) * words.scores, words)
        codes = [pool.mirror.sources.get(name, -1) for name in query.sources]
        if codes and (named := np.isin(pool["source"], codes)).any():
            scores *= np.where(named, 1, self.other_sources)
        return scores

    def _in_context(self, pool: Pool, own: np.ndarray, words: Words) -> np.ndarray:
        """Lifts each event toward the better-scoring turns around it.

        In a conversation, the query's words are often in the turn before the answer. Only working and
        episodic items are events; facts and procedures have no neighbours.
        """
        events = np.flatnonzero((pool["tier"] <= TIERS.index("episodic")) & (pool["state"] == CURRENT))
        reach = max((abs(offset) for offset, _ in self.context), default=0)
        around = np.unique(best(own[events], _LIFTING)[:, None] + np.arange(-reach, reach + 1))
        if len(around := around[(around >= 0) & (around < len(events))]) < 2:
            return own
        places = events[around]
        links = _links(pool, places) * (np.diff(around) == 1)
        before, terms = own[places], words.by_term(places)
        lifted, nearby = before.copy(), terms.copy()
        for offset, weight in self.context:
            if abs(offset) >= len(places):
                continue
            early, late = slice(None, -abs(offset)), slice(abs(offset), None)
            item, neighbour = (early, late) if offset > 0 else (late, early)
            link = np.lib.stride_tricks.sliding_window_view(links, abs(offset)).prod(1)
            lifted[item] += weight * link * (before[neighbour] - before[item]).clip(0)
            nearby[:, item] = np.maximum(nearby[:, item], link * terms[:, neighbour])
        own[places] = (lifted + self.nearby_words * (nearby - terms).sum(0)).clip(max=1)
        return own


def _links(pool: Pool, places: np.ndarray) -> np.ndarray:
    """`[places − 1]`, from 0 to 1: how far each event goes on from the one before it.

    It does if it is of the same session and episode, and is either alike in meaning or follows a question.
    """
    vectors, first, second = pool.vectors(places), places[:-1], places[1:]
    similarity = pool.background.similarity(np.einsum("nd,nd->n", vectors[:-1], vectors[1:]))
    related = ((similarity - _UNRELATED) / (_RELATED - _UNRELATED)).clip(0, 1)
    together = np.abs(pool["created"][second] - pool["created"][first]) <= PAUSE
    together &= pool["session"][first] == pool["session"][second]
    return together * np.maximum(related, pool["asks"][first])


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores above 0, best first. A tie goes to the later item."""
    # A sample's best give a floor that at least `count` reach, so that only those above it are sorted.
    sample = scores[:: 1 + len(scores) // (1000 * max(1, math.isqrt(count)))]
    floor = np.partition(sample, -count)[-count] if 0 < count < len(sample) else 0
    places = np.flatnonzero(scores >= floor if floor > 0 else scores > 0)[::-1]
    return places[np.argsort(-scores[places], kind="stable")][:count]
