"""The arguments by which `recall` and `items` choose among a tenant's items."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import tzinfo
from functools import partial, reduce
from itertools import filterfalse

import numpy as np

from fastweights.common.checks import Count, check
from fastweights.common.errors import InputError
from fastweights.store.index.mirror import Mirror
from fastweights.store.index.ranks import distinct
from fastweights.store.inputs import check_name
from fastweights.store.items import TIERS, Item, State, TierName
from fastweights.store.labels import Metadata, Names, conditions, listed
from fastweights.store.lifecycle import Records
from fastweights.store.texts.credentials import with_masks
from fastweights.store.times import Bound, names_a_period, span

Span = tuple[float, float]  # of times: `start ≤ time < end`
ALWAYS = (-math.inf, math.inf)


@dataclass(kw_only=True)
class Filter:
    """`Tenant.recall` describes these."""

    tier: Names | None = None
    source: Names | None = None
    since: Bound | None = None
    until: Bound | None = None
    session: Names | None = None
    tags: Names | None = None
    where: Metadata | None = None

    def __post_init__(self) -> None:
        self._tiers = None if self.tier is None else listed(self.tier)
        for name in self._tiers or ():
            check(TierName, tier=name)
        self._sources = None if self.source is None else with_masks(listed(self.source))
        for name in self._sources or ():
            check_name("source", name)
        self._labels = conditions(self.session, self.tags, self.where)

    def span(self, zone: tzinfo | None) -> Span:
        """From `since` to `until`. The methods below take it, as it depends on the tenant's zone."""
        start = -math.inf if self.since is None else span("since", self.since, zone)[0]
        end = math.inf if self.until is None else span("until", self.until, zone)[1]
        # Typed days in the wrong order are a mistake. Computed instants may rightly give an empty period.
        if start >= end and names_a_period(self.until):
            raise InputError(f"since ({self.since!r:.60}) is after until ({self.until!r:.60}); swap them")
        return start, math.nextafter(end, math.inf) if start == end else end

    def mask(self, records: Records, mirror: Mirror, said: Span) -> np.ndarray:
        """The slots that pass. Here an item also passes by the time and source of any repeat of it."""
        (start, end), sources, allowed = said, self._sources, np.ones(mirror.size, bool)
        if said != ALWAYS:
            allowed = (start <= mirror["created"]) & (mirror["created"] < end)
        if sources is not None:
            allowed &= np.isin(mirror["source"], [mirror.sources.get(name, -1) for name in sources])
        if mirror.repeats and not allowed.all():
            repeated = [
                number
                for number, repeats in mirror.repeats.items()
                if any(start <= time < end and (sources is None or by in sources) for time, by in repeats)
            ]
            allowed[mirror.slots(repeated)] = True
        if self._tiers is not None:
            allowed &= np.isin(mirror["tier"], [TIERS.index(name) for name in self._tiers])
        for test in self._labels:
            allowed &= np.isin(mirror["number"], records.labels().meeting(test)) != (test.operator == "$ne")
        return allowed


@dataclass
class Listing(Filter):
    """The arguments of `Tenant.items`."""

    state: State = "current"
    _: KW_ONLY
    limit: int | None = None
    after: str | None = None
    newest_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(State, state=self.state)
        check(Count | None, limit=self.limit)

    def items(
        self, records: Records, states: Collection[State], said: Span = ALWAYS, by: str | None = None
    ) -> Iterator[Item]:
        """All items in these states that pass, in the order of writing or of their metadata's text `by`.

        An item is read only when it is taken, so a page costs little in a large tenant.
        """
        last = 0 if self.after is None else records.number_of(records.get(self.after))
        back = self.newest_first
        numbers: Iterable[int]
        if required := [records.labels().meeting(each) for each in self._labels if each.operator != "$ne"]:
            chosen = reduce(partial(np.intersect1d, assume_unique=True), map(distinct, required))
            if last:
                chosen = chosen[chosen < last if back else chosen > last]
            numbers = map(int, chosen[::-1] if back else chosen)
        else:
            stored = {*states, *(("current", "superseded") if "expired" in states else ())}
            numbers = records.in_states(stored, last, back)
        for test in self._labels:
            if test.operator == "$ne":
                numbers = filterfalse(set(records.labels().meeting(test).tolist()).__contains__, numbers)
        if by is not None:
            values = records.labels().values(by)
            texts = (number for number in numbers if isinstance(values.get(number), str))
            numbers = sorted(texts, key=values.__getitem__, reverse=back)
        choices = {"tier": self._tiers, "source": self._sources}
        found = records.having(numbers, states, records.cutoffs(), choices, said)
        return (item for item in map(records.item, found) if item.state in states)
