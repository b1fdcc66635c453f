"""Choosing the hits for a query."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.background import Background
from fastweights.store.checks import check_choice, check_count, check_name, check_number
from fastweights.store.mirror import Mirror
from fastweights.store.ranking import Ranking, best
from fastweights.store.records import Records
from fastweights.store.times import MICROSECOND, Bound, is_written, seconds, span
from fastweights.store.upkeep import strengths
from fastweights.store.values import TIERS, Hit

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
        # Programs compute instants, and an empty period between them is no mistake.
        if start >= end and is_written(self.until):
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
        # A filter hides items, and changes no score. What passes it is a hit, however poor.
        scores = ranking.scores(records, mirror, slots, query, vector, background)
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
        """From its start, and up to but without its end. The same instant twice means that instant."""
        start = -math.inf if self.since is None else span("since", self.since)[0]
        end = math.inf if self.until is None else span("until", self.until)[1]
        return start, math.nextafter(end, math.inf) if start == end and not is_written(self.until) else end

    def _as_of(self) -> float | None:
        """A day or a minute is taken at its last instant, so that what was written in it is found."""
        if self.as_of is None:
            return None
        start, end = span("as_of", self.as_of)
        return max(start, seconds("as_of", end - MICROSECOND))


def reinforce(records: Records, hits: list[Hit]) -> None:
    """The best hit gains 1, and the others in proportion, so that what only fills the list gains little."""
    for hit in hits:
        # It may have been corrected or erased since the search.
        for record in records.where("id = :id AND state = 'current'", id=hit.id):
            if hit.score and not records.lapse(record):
                records.strengthen(record, hit.score / max(hits[0].score, _GOOD_SCORE))


def _listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
