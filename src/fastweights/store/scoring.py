"""Scoring items against a query's topic: by meaning, by words, and by the turns around them.

    meaning = max(0, cosine(item, query − centre))      the centre is about the mean of the latest vectors
    words   = BM25 / the most that the query's terms could score
    own     = 0.55 · meaning + 0.45 · words
    score   = own + Σ weight · link · max(0, a neighbour's own − own) + 0.2 · the words that neighbours add

docs/agent-memory.md has the details.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastweights.store.embedding import Background
from fastweights.store.items import PAUSE, TIERS, Record
from fastweights.store.lifecycle import Records
from fastweights.store.mirror import CURRENT, SUPERSEDED, Mirror
from fastweights.store.query import Query
from fastweights.store.ranks import Scores, distinct
from fastweights.store.vectors import unit

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.2  # BM25's k₁ and b
# A term with more occurrences than this is skipped: it says little.
_MOST_POSTINGS = 4000
_MOST_TERMS = 64
# The centre is the mean of the latest 512 vectors and of 50 copies of the embedder's background vector.
_CENTRE_ITEMS, _CENTRE_PRIOR = 512, 50
# Only this many of the best events lift their neighbours.
_LIFTING = 100
# Two events in a row are not linked below the first similarity, and fully from the second.
_UNRELATED, _RELATED = 0.3, 0.45


class Pool:
    """The items that one search ranks: the slots of a mirror that the mask `members` has.

    Statistics, such as a term's frequency, count these items alone, and so does `len`. Columns and scores
    have every slot of the mirror, so that none has to be copied.
    """

    def __init__(self, records: Records, mirror: Mirror, members: np.ndarray, background: Background) -> None:
        self.records, self.mirror, self.members, self.background = records, mirror, members, background
        self._count = int(np.count_nonzero(members))
        self._records: dict[int, Record] = {}
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> np.ndarray:
        """`[slots]`: a column of the mirror."""
        return self.mirror[name]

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

    def following(self, slot: int) -> int | None:
        """The slot of the next member."""
        later = self.members[slot + 1 :]
        return slot + 1 + int(later.argmax()) if later.any() else None

    @cached_property
    def centre(self) -> np.ndarray:
        """`[dim]`: what the items have in common, which cannot tell them apart."""
        latest = self.vectors(self.latest(_CENTRE_ITEMS))
        return (latest.sum(0) + _CENTRE_PRIOR * self.background.centre) / (len(latest) + _CENTRE_PRIOR)

    @cached_property
    def mean_length(self) -> float:
        others = self["length"][~self.members].sum() if len(self) < len(self.members) else 0
        return float((self["length"].sum() - others) / len(self)) or 1

    def meaning(self, vector: np.ndarray, centred: bool = True) -> Scores:
        """`[slots]`, from 0 to 1."""
        vector = unit(vector - (self.centre if centred else self.background.centre))
        return self.mirror.cosines(vector).then(
            lambda each: self.background.products(each, vector).clip(0, 1)
        )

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

        Σ idf · tf / (tf + k₁ (1 − b + b · length / mean length))  /  Σ idf

    Attributes:
        scores: `[slots]`, from 0 to 1.
        rarities: each term's idf, as a share of their sum.
    """

    def __init__(self, pool: Pool, terms: Collection[str], most_postings: int | None = None) -> None:
        longest = sorted(terms, key=lambda term: (-len(term), term))[:_MOST_TERMS]
        found = {
            term: where for term in longest if (where := pool.occurrences(term, most_postings)) is not None
        }
        total = sum(pool.rarity(len(slots)) for slots, _ in found.values())
        self.rarities = {term: pool.rarity(len(slots)) / total for term, (slots, _) in found.items()}
        self.scores, self._parts = np.zeros(len(pool.members)), []
        for term, (slots, counts) in found.items():
            damping = _SATURATION * (1 + _LENGTH_WEIGHT * (pool["length"][slots] / pool.mean_length - 1))
            self.scores[slots] += (part := self.rarities[term] * counts / (counts + damping))
            if len(slots):
                self._parts.append((slots, part))

    def by_term(self, wanted: np.ndarray) -> np.ndarray:
        """`[terms, wanted]`: each term's part of the scores at the slots `wanted`."""
        parts = np.zeros((len(self._parts), len(wanted)))
        for row, (slots, part) in zip(parts, self._parts, strict=True):
            at = np.minimum(slots.searchsorted(wanted), len(slots) - 1)
            row += part[at] * (slots[at] == wanted)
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

    def scores(self, pool: Pool, query: Query, words: Words) -> Scores:
        """`[slots]`, from 0 to 1, for the query's topic and sources."""
        # A speaker's name is most of what turns have in common, so a query without it needs no centring.
        meaning = pool.meaning(query.vector, centred=not query.speaker_terms)
        scores = meaning.then(lambda x, words: self.meaning * x + (1 - self.meaning) * words, words.scores)
        self._lift_in_context(pool, scores, words)
        codes = [pool.mirror.sources.get(name, -1) for name in query.sources]
        if codes and (named := np.isin(pool["source"], codes) & pool.members).any():
            return scores.then(np.multiply, np.where(named, 1, self.other_sources))
        return scores

    def _lift_in_context(self, pool: Pool, own: Scores, words: Words) -> None:
        """Lifts each event toward the better-scoring turns around it.

        In a conversation, the query's words are often in the turn before the answer. Only working and
        episodic items are events; facts and procedures have no neighbours.
        """
        is_event = (pool["tier"] <= TIERS.index("episodic")) & (pool["state"] == CURRENT) & pool.members
        if len(events := np.flatnonzero(is_event)) < 2:
            return
        leading = (own if is_event.all() else own.then(np.multiply, is_event)).best(_LIFTING)
        reach = max((abs(offset) for offset, _ in self.context), default=0)
        around = distinct(events.searchsorted(leading)[:, None] + np.arange(-reach, reach + 1))
        if len(around := around[(around >= 0) & (around < len(events))]) < 2:
            return
        slots = events[around]
        links = _links(pool, slots) * (np.diff(around) == 1)
        before, terms = own[slots], words.by_term(slots)
        lifted, nearby = before.copy(), terms.copy()
        for offset, weight in self.context:
            if abs(offset) >= len(slots):
                continue
            early, late = slice(None, -abs(offset)), slice(abs(offset), None)
            item, neighbour = (early, late) if offset > 0 else (late, early)
            link = math.prod(links[step:][: len(slots) - abs(offset)] for step in range(abs(offset)))
            lifted[item] += weight * link * np.maximum(before[neighbour] - before[item], 0)
            nearby[:, item] = np.maximum(nearby[:, item], link * terms[:, neighbour])
        own[slots] = (lifted + self.nearby_words * (nearby - terms).sum(0)).clip(max=1)


def _links(pool: Pool, slots: np.ndarray) -> np.ndarray:
    """`[slots − 1]`, from 0 to 1: how far each event goes on from the one before it.

    It does if it is of the same session and episode, and is either alike in meaning or follows a question.
    """
    vectors, first, second = pool.vectors(slots), slots[:-1], slots[1:]
    similarity = pool.background.similarity(np.einsum("nd,nd->n", vectors[:-1], vectors[1:]))
    related = ((similarity - _UNRELATED) / (_RELATED - _UNRELATED)).clip(0, 1)
    together = np.abs(pool["created"][second] - pool["created"][first]) <= PAUSE
    together &= pool["session"][first] == pool["session"][second]
    return together * np.maximum(related, pool["asks"][first])
