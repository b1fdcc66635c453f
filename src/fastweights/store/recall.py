"""Recall: scoring a tenant's items against a query, and choosing the hits.

    meaning = max(0, cosine(item, query − centre))      the centre is about the mean of the latest vectors
    words   = BM25 / the most that the query's terms could score
    own     = 0.3 · meaning + 0.7 · words
    score   = own + Σ weight · max(0, a neighbour's own − own)

`Ranking` computes the scores. `Search` applies one call's filters and limits, and `reinforce` then counts the
hits as used. docs/agent-memory.md has the details.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError
from fastweights.store.embedding import Background, unit
from fastweights.store.inputs import (
    MICROSECOND,
    Bound,
    check_count,
    check_name,
    check_number,
    names_a_period,
    seconds,
    span,
)
from fastweights.store.items import PAUSE, TIERS, Hit, State
from fastweights.store.lifecycle import Records
from fastweights.store.mirror import CURRENT, Mirror
from fastweights.store.text import COMMON, terms

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.2  # BM25's k₁ and b
# A term with more occurrences than this is skipped: it says little, and its postings are slow to read.
_MOST_POSTINGS = 4000
_MOST_TERMS = 64
# The centre is the mean of the latest 512 vectors and of 50 copies of the embedder's background vector.
_CENTRE_ITEMS, _CENTRE_PRIOR = 512, 50
_LONGEST_SOURCE = 3  # A query can name a source of up to this many terms.


@dataclass(frozen=True)
class Ranking:
    """The weights of a score's parts.

    Attributes:
        meaning: the embedding's share. BM25 has the rest.
        context: pairs of a neighbour's offset and its weight; −1 is the item written just before. The weights
            sum to at most 1, so an item never overtakes the neighbours that lift it.
        other_sources: if the query names a source, the factor on the scores of the other sources' items.
    """

    meaning: float = 0.3
    context: tuple[tuple[int, float], ...] = ((-1, 0.4), (-2, 0.3), (1, 0.15), (2, 0.1))
    other_sources: float = 0.75

    def scores(
        self,
        records: Records,
        mirror: Mirror,
        slots: np.ndarray,
        query: str,
        vector: np.ndarray,
        background: Background,
    ) -> np.ndarray:
        """`[slots]`, from 0 to 1. Statistics, such as a term's frequency, count only the items in `slots`."""
        words = terms(query)
        # The direction that all of a tenant's items share cannot tell them apart, so the query loses it.
        latest = mirror["vector"][slots[-_CENTRE_ITEMS:]]
        centre = (latest.sum(0) + _CENTRE_PRIOR * background.centre) / (len(latest) + _CENTRE_PRIOR)
        centred = unit(vector - centre)
        scores = self.meaning * background.products(mirror.cosines(centred)[slots], centred).clip(0, 1)
        scores = scores + (1 - self.meaning) * bm25(records, mirror, slots, words)
        scores = self._in_context(scores, mirror["created"][slots], mirror["tier"][slots])
        phrases = (words[i : i + n] for i in range(len(words)) for n in range(1, _LONGEST_SOURCE + 1))
        codes = {code for phrase in phrases for code in mirror.sources_by_terms.get(tuple(phrase), ())}
        if codes and (named := np.isin(mirror["source"][slots], list(codes))).any():
            scores *= np.where(named, 1, self.other_sources)
        return scores

    def _in_context(self, scores: np.ndarray, created: np.ndarray, tiers: np.ndarray) -> np.ndarray:
        """Lifts each event toward its better-scoring neighbours in the same episode.

        In a conversation, the query's words are often in the turn before the answer. Only working and
        episodic items are events; facts and procedures have no neighbours.
        """
        events = np.flatnonzero(tiers <= TIERS.index("episodic"))
        own, times = scores[events], created[events]
        lifted = own.copy()
        for offset, weight in self.context:
            early, late = slice(None, -abs(offset)), slice(abs(offset), None)
            item, neighbour = (early, late) if offset > 0 else (late, early)
            together = np.abs(times[early] - times[late]) <= PAUSE
            lifted[item] += weight * together * (own[neighbour] - own[item]).clip(0)
        scores[events] = lifted
        return scores


def bm25(records: Records, mirror: Mirror, slots: np.ndarray, words: list[str]) -> np.ndarray:
    """`[slots]`: BM25 as a share of the most that these words could score, from 0 to 1.

        Σ idf · tf / (tf + k₁ (1 − b + b · length / mean length))  /  Σ idf

    FTS5's own `bm25()` is not used, as its statistics would count other tenants and the quarantine.
    """
    numbers, lengths = mirror["number"][slots], mirror["length"][slots]
    scores, most, mean_length = np.zeros(len(slots)), 0.0, lengths.mean()
    chosen = sorted(set(words) - COMMON or set(words), key=lambda word: (-len(word), word))
    states: list[State] = ["current"]
    if (mirror["state"][slots] != CURRENT).any():
        states.append("superseded")
    for word in chosen[:_MOST_TERMS]:
        if (postings := records.postings(word, states, _MOST_POSTINGS)) is None:
            continue
        found, counts = np.unique(postings, return_counts=True)
        places = numbers.searchsorted(found).clip(max=len(slots) - 1)
        seen = numbers[places] == found
        places, counts = places[seen], counts[seen]
        idf = math.log(1 + (len(slots) - len(places) + 0.5) / (len(places) + 0.5))
        damping = _SATURATION * (1 + _LENGTH_WEIGHT * (lengths[places] / mean_length - 1))
        scores[places] += idf * counts / (counts + damping)
        most += idf
    return scores / (most or 1)


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores above 0, best first. A tie goes to the later item."""
    positive = scores[scores > 0]
    floor = np.partition(positive, -count)[-count] if count < len(positive) else 0
    places = np.flatnonzero((scores >= floor) & (scores > 0))[::-1]
    return places[np.argsort(-scores[places], kind="stable")][:count]


# Choosing the hits


Names = str | Collection[str]

# When it fills a token budget, recall gives up after this many texts that do not fit.
_SPARE_CANDIDATES = 100
# A hit with a lower score never gains a whole unit of strength, even if it is the best one.
_GOOD_SCORE = 0.2


def estimate_tokens(text: str) -> int:
    """A third of the UTF-8 bytes: an overestimate for English, and about right for Chinese."""
    return math.ceil(len(text.encode()) / 3)


@dataclass(frozen=True)
class Search:
    """The options of one call of `Tenant.recall`, which describes them. Making one checks them."""

    k: int | None
    tier: Names | None
    source: Names | None
    since: Bound | None
    until: Bound | None
    as_of: Bound | None
    max_tokens: int | None
    count_tokens: Callable[[str], int]
    strength_weight: float
    include_faded: bool

    def __post_init__(self) -> None:
        for name in ("k", "max_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=0)
        self._as_of()
        start, end = self._period()
        # Typed days in the wrong order are a mistake. Computed instants may rightly give an empty period.
        if start >= end and names_a_period(self.until):
            raise InputError(f"since ({self.since!r:.60}) is after until ({self.until!r:.60}); swap them")
        for tier in _listed(self.tier):
            check_choice("tier", tier, TIERS)
        for source in _listed(self.source):
            check_name("source", source)
        check_number("strength_weight", self.strength_weight)

    def hits(
        self,
        records: Records,
        mirror: Mirror,
        ranking: Ranking,
        query: str,
        vector: np.ndarray,
        background: Background,
    ) -> list[Hit]:
        if not len(slots := np.flatnonzero(mirror.visible(records.now, self._as_of(), self.include_faded))):
            return []
        scores = ranking.scores(records, mirror, slots, query, vector, background)
        if self.strength_weight:
            scores *= 1 - self.strength_weight / (1 + mirror.strengths(slots, records.now))
        # Filters come after scoring, so they change no score. `best` drops zeros, so an item that passes is
        # ranked as just above 0 at least.
        order = np.where(self._allowed(mirror)[slots], scores.clip(1e-300), 0)

        room = math.inf if self.max_tokens is None else self.max_tokens
        most = self.k if self.k is not None else 10 if self.max_tokens is None else self.max_tokens
        hits: list[Hit] = []
        passed_over = 0
        for place in best(order, most + _SPARE_CANDIDATES):
            if len(hits) == most or passed_over == _SPARE_CANDIDATES:
                break
            item = records.item(records.at(int(mirror["number"][slots[place]])))
            hit = Hit(**vars(item), score=float(scores[place]))
            if (cost := 0 if self.max_tokens is None else self.count_tokens(hit.text)) <= room:
                hits.append(hit)
                room -= cost
            else:
                passed_over += 1
        return hits

    def _allowed(self, mirror: Mirror) -> np.ndarray:
        """A mask of the items that pass the filters on time, source and tier."""
        start, end = self._period()
        allowed = (start <= mirror["created"]) & (mirror["created"] < end)
        sources = _listed(self.source)
        if self.source is not None:
            allowed &= np.isin(mirror["source"], [mirror.sources.get(name, -1) for name in sources])
        if mirror.repeats and not allowed.all():
            # An item also passes by the time and source of any repeat.
            repeated = [
                number
                for number, repeats in mirror.repeats.items()
                if any(start <= time < end and (self.source is None or by in sources) for time, by in repeats)
            ]
            allowed |= np.isin(mirror["number"], repeated)
        if self.tier is not None:
            allowed &= np.isin(mirror["tier"], list(map(TIERS.index, _listed(self.tier))))
        return allowed

    def _period(self) -> tuple[float, float]:
        """The half-open interval `[start, end)`. If `since` and `until` are one instant, it holds that."""
        start = -math.inf if self.since is None else span("since", self.since)[0]
        end = math.inf if self.until is None else span("until", self.until)[1]
        return start, math.nextafter(end, math.inf) if start == end and not names_a_period(
            self.until
        ) else end

    def _as_of(self) -> float | None:
        """`as_of` in seconds. A day or a minute stands for its end, so what was written in it is found."""
        if self.as_of is None:
            return None
        start, end = span("as_of", self.as_of)
        return max(start, seconds("as_of", end - MICROSECOND))


def reinforce(records: Records, hits: list[Hit]) -> None:
    """Raises each hit's strength by `score / max(best score, 0.2)`, so poor hits gain little."""
    for hit in hits:
        # It may have been corrected or erased since the search.
        record = records.find(hit.id)
        if record and record.state == "current" and hit.score and not records.lapse(record):
            records.strengthen(record, hit.score / max(hits[0].score, _GOOD_SCORE))


def _listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
