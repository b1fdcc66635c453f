"""Choosing the hits for a query."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fastweights.store._checks import Time, check_choice, check_count, check_name, check_number, seconds
from fastweights.store._mirror import Mirror
from fastweights.store._ranking import Ranking, best
from fastweights.store._records import Records
from fastweights.store._upkeep import strengths
from fastweights.store._values import TIERS, Hit

Names = str | Collection[str]

# To fill a token budget, recall looks this far down the ranking for texts that still fit.
_SPARE_CANDIDATES = 100
# The best of a list of poor hits has not earned a whole use.
_GOOD_SCORE = 0.2


def estimate_tokens(text: str) -> int:
    """Rather too many for English, and about right for Chinese."""
    return math.ceil(len(text.encode()) / 3)


@dataclass(frozen=True)
class Search:
    """`Tenant.recall` describes the fields."""

    k: int | None
    tier: Names | None
    source: Names | None
    since: Time | None
    until: Time | None
    as_of: Time | None
    max_tokens: int | None
    count_tokens: Callable[[str], int]
    strength_weight: float

    def __post_init__(self) -> None:
        for name in ("k", "max_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=0)
        for name in ("since", "until", "as_of"):
            self._seconds(name)
        for tier in _listed(self.tier):
            check_choice("tier", tier, TIERS)
        for source in _listed(self.source):
            check_name("source", source)
        check_number("strength_weight", self.strength_weight)

    def hits(
        self, records: Records, mirror: Mirror, ranking: Ranking, query: str, vector: np.ndarray
    ) -> list[Hit]:
        if not len(slots := np.flatnonzero(mirror.visible(records.now, self._seconds("as_of")))):
            return []
        # A filter hides items, and changes no score. What passes it is a hit, however poor.
        scores = ranking.scores(records, mirror, slots, query, vector)
        if self.strength_weight:
            scores *= 1 - self.strength_weight / (1 + strengths(mirror, slots, records.now))
        order = np.where(self._allowed(mirror)[slots], scores.clip(1e-300), 0)

        room = math.inf if self.max_tokens is None else self.max_tokens
        most = self.k if self.k is not None else 10 if self.max_tokens is None else self.max_tokens
        hits: list[Hit] = []
        passed_over = 0
        for place in best(order, most + _SPARE_CANDIDATES):
            if len(hits) == most or passed_over == _SPARE_CANDIDATES:
                break
            item = records.item(records.at(mirror["number"][slots[place]]))
            hit = Hit(**vars(item), score=float(scores[place]))
            if (cost := 0 if self.max_tokens is None else self.count_tokens(hit.text)) <= room:
                hits.append(hit)
                room -= cost
            else:
                passed_over += 1
        return hits

    def _allowed(self, mirror: Mirror) -> np.ndarray:
        allowed = np.ones(mirror.size, bool)
        if self.tier is not None:
            allowed &= np.isin(mirror["tier"], list(map(TIERS.index, _listed(self.tier))))
        if self.source is not None:
            allowed &= np.isin(mirror["source"], [mirror.sources.get(s, -1) for s in _listed(self.source)])
        if self.since is not None:
            allowed &= mirror["created"] >= self._seconds("since")
        if self.until is not None:
            allowed &= mirror["created"] < self._seconds("until")
        return allowed

    def _seconds(self, name: str) -> float | None:
        return None if (time := getattr(self, name)) is None else seconds(name, time)


def reinforce(records: Records, hits: list[Hit]) -> None:
    """The best hit gains 1, and the others in proportion, so that what only fills the list gains little."""
    for hit in hits:
        # It may have been corrected or erased since the search.
        for record in records.where("id = :id AND state = 'current'", id=hit.id):
            if hit.score and records.ending(record)[0] > records.now:
                records.strengthen(record, hit.score / max(hits[0].score, _GOOD_SCORE))


def _listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
