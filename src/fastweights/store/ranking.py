"""How well each item answers a query. docs/agent-memory.md has the equations."""

import math
from dataclasses import dataclass

import numpy as np

from fastweights.store.background import Background
from fastweights.store.embedder import unit
from fastweights.store.gate import PAUSE
from fastweights.store.mirror import CURRENT, Mirror
from fastweights.store.records import Records
from fastweights.store.values import TIERS
from fastweights.store.words import COMMON, terms

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.2  # BM25's k₁ and b
# A more frequent term says little, and its list takes long to read.
_MOST_POSTINGS = 4000
_MOST_TERMS = 64
_CENTRE_ITEMS, _CENTRE_PRIOR = 512, 50
_LONGEST_SOURCE = 3  # in terms


@dataclass(frozen=True)
class Ranking:
    """The weights of a score's parts.

    Attributes:
        meaning: the embedding's share. BM25 has the rest.
        context: by place from an item, how far a better neighbour lifts it toward its own score. They sum to
            at most 1, so an item never passes the neighbours that lift it.
        other_sources: what is left of a score when the query names a source, and the item has another.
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
        """`[slots]`, from 0 to 1. The items in `slots` are all that any statistic counts."""
        words = terms(query)
        # What all of a tenant's items share says nothing about any one of them.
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
        """An answer often lacks the words of its question. Facts and procedures have no neighbours."""
        events = np.flatnonzero(tiers <= TIERS.index("episodic"))
        own, times = scores[events], created[events]
        lifted = own.copy()
        for place, weight in self.context:
            early, late = slice(None, -abs(place)), slice(abs(place), None)
            item, neighbour = (early, late) if place > 0 else (late, early)
            together = np.abs(times[early] - times[late]) <= PAUSE
            lifted[item] += weight * together * (own[neighbour] - own[item]).clip(0)
        scores[events] = lifted
        return scores


def bm25(records: Records, mirror: Mirror, slots: np.ndarray, words: list[str]) -> np.ndarray:
    """`[slots]`: BM25 as a share of the most that these words could score.

    FTS5's own would count other tenants' items, and those in quarantine.
    """
    numbers, lengths = mirror["number"][slots], mirror["length"][slots]
    scores, most, mean_length = np.zeros(len(slots)), 0.0, lengths.mean()
    chosen = sorted(set(words) - COMMON or set(words), key=lambda word: (-len(word), word))
    states = ["current"] if (mirror["state"][slots] == CURRENT).all() else ["current", "superseded"]
    for word in chosen[:_MOST_TERMS]:
        if (postings := records.index.postings(word, states, _MOST_POSTINGS)) is None:
            continue
        found, counts = np.unique(postings, return_counts=True)
        places = numbers.searchsorted(found).clip(max=len(slots) - 1)
        seen = numbers[places] == found
        places, counts = places[seen], counts[seen]
        rarity = math.log(1 + (len(slots) - len(places) + 0.5) / (len(places) + 0.5))
        damping = _SATURATION * (1 + _LENGTH_WEIGHT * (lengths[places] / mean_length - 1))
        scores[places] += rarity * counts / (counts + damping)
        most += rarity
    return scores / (most or 1)


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores above 0, best first. Of equal ones, the later comes first."""
    positive = scores[scores > 0]
    floor = np.partition(positive, -count)[-count] if count < len(positive) else 0
    places = np.flatnonzero((scores >= floor) & (scores > 0))[::-1]
    return places[np.argsort(-scores[places], kind="stable")][:count]
