"""Recall: from a query to its hits.

`recall` takes the query apart and embeds it. `Ranked` starts from the scores of `scoring`, and then:

1. favours the items of a time that the query names;
2. passes a superseded item's score to its successor;
3. keeps an item that only asks behind the leading statements;
4. lifts the items that share a rare name with the best one, for questions that take two steps;
5. puts an item ahead of one that it ends.

The best items that fit the call's limits are the hits, and `reinforce` counts them as used.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta, tzinfo
from itertools import islice

import numpy as np

from fastweights.common.checks import Count, Share, check
from fastweights.store.index.mirror import CURRENT
from fastweights.store.inputs import check_text
from fastweights.store.items import DAY, Hit
from fastweights.store.lifecycle import Records
from fastweights.store.opened import OpenStore
from fastweights.store.search import changes
from fastweights.store.search.filters import Filter, Span
from fastweights.store.search.pool import Pool, Words
from fastweights.store.search.query import Query
from fastweights.store.search.relevance import Signs, chance_of_answer, relevance, signs_of
from fastweights.store.search.scoring import SIDES, topic_scores
from fastweights.store.texts.passages import estimate_tokens
from fastweights.store.texts.periods import in_years, mentions
from fastweights.store.texts.terms import COMMON, SPEAKER, TIMES, name_terms, search_terms, terms
from fastweights.store.texts.turns import ONLY_ASKS
from fastweights.store.times import Bound, as_datetime, last_instant, local, span

# If the query names a time, this share of a score is for being of that time.
TIME = 0.25
# How far an item is lifted toward the best one, if they alone share a name.
SECOND_STEP = 0.45
# How many of the best items each step looks at.
_READ_FOR_TIMES, _SUPERSEDED = 40, 30
_MAYBE_CHANGED, _MAYBE_CHANGES = 10, 30
_MOST_NAMES, _MOST_NAMESAKES = 8, 12
_LEADING, _SEARCHED = 3, 120
# "Yesterday" and "last Friday" are in items that were written near the day that they mean.
_NEARBY, _WEEK = 8 * DAY, timedelta(7)
# A statement with less than this share of the best one's score is taken to be no answer.
_MAY_ANSWER = 1 / 3
# A question that is longer than the query by more terms than this often has facts in it.
_SPARE_TERMS = 9
_JUST_AHEAD, _LEAST = 1e-6, 1e-300
# Recall gives up after this many items that do not fit its token budget.
_SPARE_CANDIDATES = 100
# A hit with a lower score never gains a whole unit of strength, even if it is the best one.
_GOOD_SCORE = 0.2


@dataclass
class Search(Filter):
    """The arguments of `Tenant.recall`, which describes them."""

    query: str
    k: int | None = None
    _: KW_ONLY
    as_of: Bound | None = None
    min_relevance: float = 0.0
    latest_first: bool = True
    max_tokens: int | None = None
    count_tokens: Callable[[str], int] = estimate_tokens
    strength_weight: float = 0.0
    strengthen: bool = True
    include_faded: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text("the query", self.query)
        check(Count | None, k=self.k, max_tokens=self.max_tokens)
        check(Share, min_relevance=self.min_relevance, strength_weight=self.strength_weight)


def recall(store: OpenStore, tenant: str, search: Search, zone: tzinfo | None) -> list[Hit]:
    """What is embedded depends on the tenant's names, so embedding comes between two transactions."""
    as_of = None if search.as_of is None else last_instant("as_of", search.as_of, zone)
    said, background = search.span(zone), store.background()

    def pool_of(records: Records) -> Pool:
        mirror = records.mirror()
        return Pool(records, mirror, mirror.searched(records.now, as_of, search.include_faded), background)

    with store.records(tenant, write=False) as records:
        today = local(as_datetime(records.now if as_of is None else as_of), zone).date()
        query = Query(search.query, today, pool := pool_of(records))
    query.vector = store.embed([query.gist], query=True)[0]
    if query.wants_profile:
        if store.sides is None:
            store.sides = store.embed(list(SIDES), query=True)
        query.sides = store.sides
    with store.records(tenant, write=False) as records:
        pool = pool if pool.is_current(records) else pool_of(records)
        return Ranked(pool, query, search, said, zone).hits() if len(pool) else []


def reinforce(records: Records, hits: list[Hit]) -> None:
    """Raises each hit's strength by `score / max(best score, 0.2)`, so poor hits gain little."""
    for hit in hits:
        # It may have been corrected or erased since the search.
        record = records.find(hit.id)
        if record and record.state == "current" and hit.score and not records.has_expired(record):
            records.strengthen(record, hit.score / max(hits[0].score, _GOOD_SCORE))


class Ranked:
    """A pool's items in order for a query.

    Attributes:
        scores: `[slots]`. It is 0 for an item that cannot be a hit, and above 0 for the others.
        newer: by an item's slot, that of the latest item which amends or ends it.
    """

    def __init__(self, pool: Pool, query: Query, search: Search, said: Span, zone: tzinfo | None) -> None:
        self._pool, self._query, self._search = pool, query, search
        self.newer: dict[int, int] = {}
        # By slot, the items whose match an item has inherited.
        self._stands_for: dict[int, list[int]] = {}
        self._signs: dict[int, list[Signs]] = {}
        self._in_time = np.zeros(len(pool.members), bool)
        allowed = search.mask(pool.records, pool.mirror, said) & pool.members
        self.scores = self._for_topic = topic_scores(pool, query, allowed)
        if query.periods:
            self._find_in_time(zone)
            self.scores = self.scores.then(lambda x, timely: (1 - TIME) * x + TIME * timely, self._in_time)
        if search.strength_weight:
            strengths = pool.mirror.strengths(np.arange(len(pool.members)), pool.records.now)
            self.scores = self.scores.then(np.multiply, 1 - search.strength_weight / (1 + strengths))
        # Filters come after scoring, so that they change no statistic.
        if search.as_of is None:
            self._pass_to_successors()
            allowed &= pool["state"] == CURRENT
        self.scores = self.scores.then(lambda x, kept: np.where(kept, np.maximum(x, _LEAST), 0), allowed)
        # As many as the steps below and most callers will ask for, so that the scores are searched once.
        leading = self.scores.best(_SEARCHED)
        if self._say_nothing(leading[:_LEADING]).any():
            self._hold_back_questions()
        if len(leading) and not (query.periods or query.wants_profile or pool.is_passage(leading[0])):
            self._take_second_step(self.scores.best(_SEARCHED)[0])
        if search.latest_first:
            self._find_changes(self.scores.best(_MAYBE_CHANGES))

    def hits(self) -> list[Hit]:
        pool, search, hits = self._pool, self._search, list[Hit]()
        room = math.inf if search.max_tokens is None else search.max_tokens
        most = search.k if search.k is not None else 10 if search.max_tokens is None else search.max_tokens
        slots = self.scores.best(most + _SPARE_CANDIDATES)
        chance, too_long, weak = chance_of_answer(self.judged()), 0, 0
        for slot in slots:
            if len(hits) + weak == most or too_long == _SPARE_CANDIDATES:
                break
            score, signs = float(self.scores[slot]), self.signs(slot)
            own = relevance(chance, chance_of_answer(signs), score / self.scores[slots[0]]) if signs else 0.0
            if own < search.min_relevance:
                weak += 1
            elif (cost := 0 if search.max_tokens is None else search.count_tokens(pool.text(slot))) > room:
                too_long += 1
            else:
                item = pool.records.item(pool.record(slot))
                newer = pool.record(self.newer[slot]).id if slot in self.newer else None
                hits.append(Hit(**vars(item), score=score * (score > _LEAST), relevance=own, newer=newer))
                room -= cost
        return hits

    def judged(self) -> list[Signs]:
        """The signs of the best few items, from which comes the chance that the hits hold an answer."""
        leading = islice(filter(None, map(self.signs, self.scores.best(10))), _LEADING)
        return [each for signs in leading for each in signs]

    def signs(self, slot: int) -> list[Signs]:
        """Of relevance, for an item and for those that it stands for."""
        if slot not in self._signs:
            slots = () if self._say_nothing(slot) else (slot, *self._stands_for.get(slot, ()))
            self._signs[slot] = [
                signs_of(self._pool, self._query, each, self._for_topic[each], self._in_time[each])
                for each in slots
            ]
        return self._signs[slot]

    def _find_in_time(self, zone: tzinfo | None) -> None:
        """An item is of a period if it was written in it, or if its own text names a time in it."""
        pool, periods, nearby = self._pool, self._query.periods, np.zeros_like(self._in_time)
        for period in periods:
            start, end = span("the time", period.first, zone)[0], span("the time", period.last, zone)[1]
            self._in_time |= Filter().mask(pool.records, pool.mirror, (start, end))
            nearby |= (start - _NEARBY <= pool["created"]) & (pool["created"] < end + _NEARBY)
        # Reading is slow, so only the likeliest texts are read: by topic, nearness and the date's words.
        days = " ".join(f"{each.first:%B %b} {each.first.day} {each.first}" for each in periods)
        dated = Words(pool, set(terms(days))).scores
        unknown = pool.members & ~self._in_time
        chosen = (
            self.scores.then(lambda x, among: (x + 1e-9) * among, unknown),
            self.scores.then(lambda x, among: (x + 1e-9) * among, unknown & nearby),
            self.scores.then(lambda x, more, among: (x + 1e-9 + more) * among, dated, unknown & (dated > 0)),
        )
        pool.fetch(slots := {slot for each in chosen for slot in each.best(_READ_FOR_TIMES)})
        for slot in slots:
            self._in_time[slot] = self._names_the_time(slot, zone)

    def _names_the_time(self, slot: int, zone: tzinfo | None) -> bool:
        written = local(as_datetime(self._pool["created"][slot]), zone).date()
        for mention in mentions(self._pool.text(slot), written):
            for named in mention.readings:
                periods, year = list(self._query.periods), named.first.year
                # A document may be of any year, so "6 March" may mean that of the dates in it.
                for in_year in self._query.in_year if self._pool.is_passage(slot) else ():
                    periods += in_years(in_year, year, year)
                for asked in filter(named.overlaps, periods):
                    # "This year" does not put an item on a given day.
                    if mention.is_range or named.last - named.first <= max(asked.last - asked.first, _WEEK):
                        return True
        return False

    def _pass_to_successors(self) -> None:
        if not (superseded := (self._pool["state"] != CURRENT) & self._pool.members).any():
            return
        for old in self.scores.then(np.multiply, superseded).best(_SUPERSEDED):
            if (new := self._current_version(self._pool["number"][old])) is not None:
                self.scores[new] = max(self.scores[new], self.scores[old])
                self._stands_for.setdefault(new, []).append(old)

    def _current_version(self, number: int) -> int | None:
        """The slot of the current version of the item in this row, if that is in the pool."""
        slots = self._pool.mirror.slots(self._pool.records.current_versions(number))
        slots = slots[self._pool.members[slots]]
        return int(slots[-1]) if len(slots) else None

    def _say_nothing(self, slots: np.ndarray | slice | int) -> np.ndarray:
        """Whether these items only ask, and are too short to tell much that the query does not."""
        longest = -1 if self._query.seeks_questions else len(search_terms(self._query.topic)) + _SPARE_TERMS
        return (self._pool["marks"][slots] & ONLY_ASKS > 0) & (self._pool["length"][slots] <= longest)

    def _hold_back_questions(self) -> None:
        """A copy of the query matches better than any answer does."""
        only_asks = self._say_nothing(slice(None))
        best = self.scores[self.scores.then(np.multiply, ~only_asks).best(_LEADING)]
        if len(best := best[best > max(_LEAST, _MAY_ANSWER * best.max(initial=0))]):
            self.scores = self.scores.then(
                lambda x, asks: np.where(asks, np.minimum(x, best[-1] * (0.9 + 0.1 * x)), x), only_asks
            )

    def _take_second_step(self, first: int) -> None:
        """If the best item says that the landlady is Odile, lifts the items that speak of Odile."""
        pool, links = self._pool, dict[int, float]()
        names = sorted(name_terms(pool.text(first)) - COMMON - SPEAKER - TIMES - self._query.terms)
        for name in names[:_MOST_NAMES]:
            found = pool.occurrences(name, 3 * _MOST_NAMESAKES)
            if found is None or not 1 < len(slots := found[0]) <= _MOST_NAMESAKES:
                continue
            link = pool.rarity(len(slots)) / pool.rarity(2)
            for slot in slots[(self.scores[slots] > 0) & (slots != first)]:
                # A sentence's first word is no name if the other item has it in small letters.
                if name in name_terms(pool.text(slot)):
                    links[slot] = max(link, links.get(slot, 0))
        for slot, link in links.items():
            self.scores[slot] += SECOND_STEP * link * (self.scores[first] - self.scores[slot])

    def _find_changes(self, leading: np.ndarray) -> None:
        pool, maybe_changed = self._pool, leading[:_MAYBE_CHANGED]
        pool.fetch(leading)
        for old, score in zip(maybe_changed.tolist(), self.scores[maybe_changed], strict=True):
            if (new := self._amendment(old)) is None:
                new = changes.replacement(pool, old, leading)
            if new is None:
                continue
            self.newer[old] = new
            if not changes.asks_for_the_past(self._query, pool.text(old)):
                self.scores[new] = min(1.0, max(self.scores[new], score + _JUST_AHEAD))
                self._stands_for.setdefault(new, []).append(old)

    def _amendment(self, slot: int) -> int | None:
        """The slot of the item that amends this one, if there is one and it can be a hit."""
        number = self._pool.mirror.corrections.get(self._pool.record(slot).id, 0)
        new = self._current_version(number) if number > self._pool["number"][slot] else None
        return new if new is not None and new != slot and self.scores[new] else None
