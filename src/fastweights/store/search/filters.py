"""The arguments by which `recall` and `items` choose among a tenant's items."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial, reduce
from itertools import filterfalse

import numpy as np

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError
from fastweights.store.index.mirror import Mirror
from fastweights.store.index.ranks import distinct
from fastweights.store.inputs import Bound, check_name, names_a_period, span
from fastweights.store.items import TIERS, Item, State
from fastweights.store.labels import Condition, Metadata, Names, conditions, listed
from fastweights.store.lifecycle import Records
from fastweights.store.texts.credentials import with_masks


@dataclass(frozen=True)
class Filter:
    """`tiers` and `sources` are None for any. An item's time must be in `[start, end)`."""

    tiers: list[str] | None
    sources: list[str] | None
    start: float
    end: float
    labels: list[Condition]

    @classmethod
    def of(
        cls,
        tier: Names | None = None,
        source: Names | None = None,
        since: Bound | None = None,
        until: Bound | None = None,
        session: Names | None = None,
        tags: Names | None = None,
        where: Metadata | None = None,
        zone: tzinfo | None = None,
    ) -> "Filter":
        """Checks a caller's arguments, which `Tenant.recall` describes."""
        start = -math.inf if since is None else span("since", since, zone)[0]
        end = math.inf if until is None else span("until", until, zone)[1]
        # Typed days in the wrong order are a mistake. Computed instants may rightly give an empty period.
        if start >= end and names_a_period(until):
            raise InputError(f"since ({since!r:.60}) is after until ({until!r:.60}); swap them")
        if start == end:
            end = math.nextafter(end, math.inf)
        tiers, sources = (None if names is None else listed(names) for names in (tier, source))
        for name in tiers or ():
            check_choice("tier", name, TIERS)
        for name in sources or ():
            check_name("source", name)
        return cls(tiers, sources and with_masks(sources), start, end, conditions(session, tags, where))

    def items(
        self,
        records: Records,
        states: Collection[State],
        after: str | None = None,
        newest_first: bool = False,
        by: str | None = None,
    ) -> Iterator[Item]:
        """The items in these states that pass, in the order of writing or of their metadata's text `by`.

        An item is read only when it is taken, so a page costs little in a large tenant.
        """
        last = None if after is None else records.number_of(records.get(after))
        numbers: Iterable[int]
        if required := [records.meeting(each) for each in self.labels if each.operator != "$ne"]:
            chosen = reduce(partial(np.intersect1d, assume_unique=True), map(distinct, required))
            if last is not None:
                chosen = chosen[chosen < last if newest_first else chosen > last]
            numbers = map(int, chosen[::-1] if newest_first else chosen)
        else:
            stored = {*states, *(("current", "superseded") if "expired" in states else ())}
            numbers = records.in_states(stored, last, back=newest_first)
        for condition in self.labels:
            if condition.operator == "$ne":
                numbers = filterfalse(set(records.meeting(condition).tolist()).__contains__, numbers)
        if by is not None:
            values = records.metadata_values(by)
            texts = (number for number in numbers if isinstance(values.get(number), str))
            numbers = sorted(texts, key=values.__getitem__, reverse=newest_first)
        found = records.having(
            numbers,
            states,
            records.cutoffs(),
            {"tier": self.tiers, "source": self.sources},
            (self.start, self.end),
        )
        return (item for item in map(records.item, found) if item.state in states)

    def mask(self, records: Records, mirror: Mirror) -> np.ndarray:
        """The slots that pass. Here an item also passes by the time and source of any repeat of it."""
        allowed = np.ones(mirror.size, bool)
        if (self.start, self.end) != (-math.inf, math.inf):
            allowed = (self.start <= mirror["created"]) & (mirror["created"] < self.end)
        if self.sources is not None:
            allowed &= np.isin(mirror["source"], [mirror.sources.get(name, -1) for name in self.sources])
        if mirror.repeats and not allowed.all():
            repeated = [
                n for n, repeats in mirror.repeats.items() if any(self._has(*each) for each in repeats)
            ]
            allowed[mirror.slots(repeated)] = True
        if self.tiers is not None:
            allowed &= np.isin(mirror["tier"], [TIERS.index(name) for name in self.tiers])
        for condition in self.labels:
            allowed &= np.isin(
                mirror["number"], records.meeting(condition), invert=condition.operator == "$ne"
            )
        return allowed

    def _has(self, time: float, source: str) -> bool:
        return self.start <= time < self.end and (self.sources is None or source in self.sources)
