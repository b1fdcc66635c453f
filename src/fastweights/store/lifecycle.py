"""What happens to an item after it is written: it ages, and may be promoted, evicted or erased.

    quarantined ─ approve ─▶ current ─ correction ─▶ superseded
                             current ◀─ revive ─ time ─▶ expired             hidden; the text stays
                             current ─ a full tier ─▶ evicted                as below, with its versions
                             any     ─ forget, revoke ─▶ forgotten, revoked  deleted, and scrubbed

Time never deletes an item, because the clock may be wrong. `Records` is a tenant's items at one instant, with
the changes of state that are logged. The functions below it decide which items change.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.index.mirror import Mirror, Mirrors
from fastweights.store.index.postings import LabelIndex
from fastweights.store.inputs import check_name
from fastweights.store.items import ERASED, TIERS, TRUSTS, WITH_TEXT, Item, Record, State, TierName, Trust
from fastweights.store.sqlite.database import Database
from fastweights.store.sqlite.tables import TenantTables
from fastweights.store.texts.credentials import with_masks
from fastweights.store.texts.terms import wording
from fastweights.store.tiers import aged_from, lifetime, stored_tiers, strength_at
from fastweights.store.times import as_datetime, seconds

_SHOWN = [field.name for field in fields(Item)]
_PROMOTIONS: dict[TierName, TierName] = {"episodic": "semantic", "working": "episodic"}
# An item is promoted if it is at least a half-life old, and still this strong.
_LASTING_STRENGTH = 2.0
# The clock has stepped back if one of the last 1,000 items was written over 60 seconds in the future.
_CLOCK_JITTER, _RECENT_WRITES = 60, 1000


class Records(TenantTables):
    """A tenant's items during one transaction, all of which happens at the time `now`."""

    def __init__(self, database: Database, tenant: int, now: float, mirrors: Mirrors) -> None:
        super().__init__(database, tenant)
        self.now, self.tiers, self._mirrors = now, stored_tiers(database), mirrors
        self.needs_scrub = False  # of an erasure that the caller did not ask for

    def mirror(self) -> Mirror:
        """The tenant's mirror, brought up to date. Call it again to see later changes."""
        mirror = self._mirrors.of(self.tenant, self.tiers)
        mirror.follow(self)
        return mirror

    def labels(self) -> LabelIndex:
        """The same for the index of its labels."""
        index = self._mirrors.of(self.tenant, self.tiers).labels
        index.follow(self)
        return index

    def room(self, tier: TierName) -> int:
        """How many more items the tier takes. It is below 0 after a capacity was lowered."""
        return self.tiers[tier].capacity - int(np.count_nonzero(self.mirror().held(tier)))

    def get(self, id: str) -> Record:
        """Like `find`, for an id that a caller gave: an unknown one is an error."""
        check_name("the id", id)
        if record := self.find(id):
            return record
        raise InputError(f"this tenant has no item with the id {id!r:.40}; use an id that it gave out")

    def check_current(self, record: Record) -> None:
        """For an item that a caller wants to correct or change."""
        if record.state != "current":
            current = [printable(each.id) for each in self.versions(record) if each.state == "current"]
            raise record.unfit(f"use {current[0]}, its current version" if current else "write a new item")
        if self.has_expired(record):
            raise replace(record, state="expired").unfit("revive it, or write a new item")

    def item(self, record: Record) -> Item:
        """`record` as a caller sees it, with its state and strength at this time."""
        shown = {name: getattr(record, name) for name in _SHOWN}
        if self.has_expired(record):
            shown |= {"state": "expired", "valid_until": self._last_seen(record)}
        for name in ("created", "last_used", "valid_from", "valid_until"):
            shown[name] = None if shown[name] is None else as_datetime(shown[name])
        shown["strength"] = self.strength(record)
        return Item(**shown)

    def strength(self, record: Record) -> float:
        used = self._aged_from(record.last_used, record)
        return float(strength_at(self.now, record.strength, used, self.tiers[record.tier]))

    def ending(self, record: Record) -> float:
        """When `record` expires, unless it is written again."""
        return self._aged_from(record.written, record) + lifetime(record.state, self.tiers[record.tier])

    def has_expired(self, record: Record) -> bool:
        """Whether time now hides an item that has its text."""
        return record.text is not None and self.ending(record) <= self.now

    def cutoffs(self) -> dict[str, float]:
        """By tier, the last time of writing that has expired, for an item that is not backdated."""
        return {name: self.now - tier.ttl for name, tier in self.tiers.items() if tier.ttl}

    def log(self, action: str, record: Record, source: str | None = None) -> None:
        self.add_event(self.now, action, record.id, source)

    def reading_before_step_back(self) -> float | None:
        """If the clock has stepped back, what it read at the last write before that. See `aged_from`."""
        written = self.mirror()["written"][-_RECENT_WRITES:]
        ahead = written[written > self.now + _CLOCK_JITTER]
        return float(ahead[-1]) if len(ahead) else None

    def strengthen(self, record: Record, gain: float, **values: Any) -> None:
        """Counts one use, which adds `gain` to its strength."""
        strength = self.strength(record) + gain
        self.update(record, strength=strength, last_used=self.now, uses=record.uses + 1, **values)

    def revive(self, record: Record) -> None:
        self.update(record, strength=max(1.0, self.strength(record)), written=self.now, last_used=self.now)
        self.log("revived", record)

    def supersede(self, old: Record, new: Record) -> None:
        self.update(old, state="superseded", valid_until=new.valid_from or new.created)
        self.log("superseded", old, new.source)

    def remove(self, record: Record, reason: State) -> None:
        self.delete_text(record, state=reason, valid_until=self._last_seen(record))
        self.log(reason, record)

    def evict(self, record: Record) -> None:
        """Removes an item with the versions that it replaced, which nothing would ever remove otherwise."""
        replaced = [each for each in self.versions(record) if each.state == "superseded"]
        for each in (*replaced, record):
            self.remove(each, "expired" if self.has_expired(each) else "evicted")
        self._scrub_afterwards()

    def relabel(self, record: Record) -> None:
        super().relabel(record)
        if self.database.is_wasteful():
            self._scrub_afterwards()

    def _scrub_afterwards(self) -> None:
        self.database.note_erasure()
        self.needs_scrub = True

    def _aged_from(self, time: float, record: Record) -> float:
        return time if record.backdated is None else float(aged_from(time, record.backdated, self.now))

    def _last_seen(self, record: Record) -> float:
        """The last time at which recall could find it."""
        return min(self.now, self.ending(record)) if record.valid_until is None else record.valid_until


# Ageing, promotion and eviction


def log_expired(records: Records) -> int:
    """Logs and counts the items that have expired since this was last done."""
    mirror, count = records.mirror(), 0
    for record in map(records.at, mirror["number"][mirror.expired(records.now)]):
        end = seconds("the time", records.ending(record))
        if all(event["time"] != end for event in records.events(record.id, "expired")):
            records.add_event(end, "expired", record.id)
            count += 1
    return count


def promote(records: Records) -> int:
    """Moves each item that is a half-life old and has a strength of 2 up one tier, and counts them."""
    mirror, now, count = records.mirror(), records.now, 0
    if not (is_strong := mirror["strength"] >= _LASTING_STRENGTH).any():
        return 0
    strong = np.flatnonzero(is_strong & mirror.visible(now))
    strong = strong[mirror["trust"][strong] > TRUSTS.index("untrusted")]
    for tier, higher in _PROMOTIONS.items():
        slots = strong[mirror["tier"][strong] == TIERS.index(tier)]
        slots = slots[now - mirror["created"][slots] >= (records.tiers[tier].half_life or np.inf)]
        slots = slots[mirror.strengths(slots, now) >= _LASTING_STRENGTH]
        for record in map(records.at, mirror["number"][slots]):
            if make_room(records, higher, record.trust):
                # Its strength starts again at 1, so that a second promotion takes further use.
                records.update(record, tier=higher, written=now, last_used=now, strength=1.0)
                records.log("promoted", record)
                count += 1
    return count


def make_room(records: Records, tier: TierName, trust: Trust | None, places: int = 1) -> bool:
    """Evicts items until `tier` has these free places, or none if it cannot. Returns whether it has them.

    Expired items go first, then the least trusted, then the weakest. A visible item is never evicted for a
    less trusted writer, or for a `trust` of None. A procedural item is never evicted.
    """
    if (excess := places - records.room(tier)) <= 0:
        return True
    mirror, most_trust = records.mirror(), TRUSTS.index(trust) if trust else -1
    expired = mirror.expired(records.now)
    slots = np.flatnonzero(mirror.held(tier) & (expired | (mirror["trust"] <= most_trust)))
    if tier == "procedural" or len(slots) < excess:
        return False
    ranks = mirror["trust"][slots] + np.int8(len(TRUSTS)) * ~expired[slots]
    strengths = mirror.strengths(slots, records.now)
    # Only the weakest of each rank can go, so the others need no sorting.
    likely = np.zeros(len(slots), bool)
    for rank in np.flatnonzero(np.bincount(ranks)):
        own = strengths[ranks == rank]
        last = min(excess, len(own)) - 1
        likely |= (ranks == rank) & (strengths <= np.partition(own, last)[last])
    order = np.lexsort((strengths[likely], ranks[likely]))
    for record in map(records.at, mirror["number"][slots[likely][order[:excess]]]):
        records.evict(record)
    return True


def approve(records: Records, record: Record) -> None:
    if record.state != "quarantined":
        raise record.unfit("it is not quarantined, so there is nothing to approve")
    if not make_room(records, record.tier, record.trust):
        raise InputError(f"the {record.tier} tier is full of more trusted items; raise its capacity")
    now = records.now
    records.update(record, state="current", valid_from=now, written=now, last_used=now)
    records.log("approved", record)


def stats(records: Records) -> dict[str, dict[str, Any]]:
    """See `Tenant.stats`."""
    found: dict[str, dict[str, Any]] = {
        tier: dict.fromkeys(WITH_TEXT, 0) | vars(records.tiers[tier]) | {"forgot": {}, "refused": {}}
        for tier in TIERS
    }
    states = records.count_states()
    for tier, time in records.cutoffs().items():
        for record in filter(records.has_expired, records.written_by(tier, time)):
            states += Counter({(tier, record.state): -1, (tier, "expired"): 1})
    for (tier, state), count in sorted(states.items()):
        (found[tier] if state in WITH_TEXT else found[tier]["forgot"])[state] = count
    for refusal in records.refusals():
        found[refusal["tier"]]["refused"][refusal["reason"]] = refusal["count"]
    return found


# Erasing on request. After the transaction, the caller must run `Database.scrub`.


def forget(records: Records, ids: Iterable[str], trust: Trust) -> int:
    """Erases these items with their earlier versions, and returns how many texts went.

    An evicted item can be forgotten too, so that no backup brings it back.
    """
    named = list(map(records.get, ids))
    for record in named:
        record.check_yields_to(trust, "forget")
    found = [each for each in with_earlier_versions(records, named) if each.yields_to(trust)]
    return erase(records, found, "forgotten")


def with_earlier_versions(records: Records, named: list[Record]) -> list[Record]:
    """Those of these items and their earlier versions that are not erased yet.

    A later version with the same wording and labels would keep the text in the file, so it counts as named.
    """
    ids, found = {record.id for record in named}, list[Record]()
    said = {(record.first_id, record.saying) for record in named if record.text}
    for record in {record.first_id: record for record in named}.values():
        reached = False
        for version in reversed(records.versions(record)):
            is_named = version.id in ids or (version.first_id, version.saying) in said
            reached |= is_named
            if version.state not in ERASED and (is_named or (reached and version.state != "current")):
                found.append(version)
    return found[::-1]


def revoke(records: Records, source: str) -> int:
    return sum(erase(records, records.unrevoked_from(each), "revoked") for each in with_masks([source]))


def erase(records: Records, found: list[Record], reason: State) -> int:
    """Deletes these items' texts, and notes that a scrub is due. Returns how many still had a text."""
    for record in found:
        records.remove(record, reason)
    if reason == "revoked":
        for record in {record.first_id: record for record in found}.values():
            _restore(records, record)
    if found:
        records.save_gate({})  # The gate's state was computed from the erased texts.
        records.database.note_erasure()
    return sum(record.text is not None for record in found)


def _restore(records: Records, revoked: Record) -> None:
    """Undoes a revoked correction: the latest version that is not revoked becomes current again.

    So do the other occurrences of that text, which the same correction superseded.
    """
    others = [version for version in records.versions(revoked) if version.state != "revoked"]
    if not others or (last := others[-1]).state != "superseded":
        return
    for twin in others:
        hidden_with_it = (twin.state, twin.valid_until) == ("superseded", last.valid_until)
        if hidden_with_it and wording(twin.text or "") == wording(last.text or ""):
            # It could not be used while it was hidden, so that time does not weaken it.
            records.update(twin, state="current", valid_until=None, last_used=records.now)
            records.log("restored", twin)
