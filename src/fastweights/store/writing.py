"""Deciding what becomes of a text that is offered."""

from dataclasses import dataclass

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store import matching
from fastweights.store.background import Background
from fastweights.store.gate import PAUSE, WINDOW, Gate
from fastweights.store.mirror import QUARANTINED, Mirror
from fastweights.store.records import Record, Records
from fastweights.store.repeats import wording
from fastweights.store.signals import asks, memory_error, text_signals
from fastweights.store.tiers import HOUR, QUARANTINE
from fastweights.store.upkeep import earlier_reading, make_room, promote
from fastweights.store.values import TIERS, TRUSTS, Remembered, TierName, Trust

_STORED = ("new", "correction", "changed", "quarantined")


@dataclass(frozen=True)
class Offer:
    """`signals` are the caller's."""

    text: str
    vector: np.ndarray
    background: Background
    tier: TierName | None
    source: str
    trust: Trust
    supersedes: str | None
    signals: dict[str, float]


def write(records: Records, mirror: Mirror, gate: Gate, offer: Offer) -> Remembered:
    promote(records, mirror)
    old = _corrected(records, offer)
    tier = offer.tier or (old.tier if old else "episodic")
    if tier == "procedural" and offer.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    new = Record.new(offer.text, tier, offer.source, offer.trust, records.now)

    slots, state = np.flatnonzero(mirror.visible(records.now)), records.gate()
    state.resume(records.now)
    said = matching.copies(records, offer.text, offer.source)
    copies = [copy for copy in said if records.lapse(copy) != "expired" and not _recurs(records, copy, new)]
    conflicts = matching.conflicts(
        records, mirror, slots, offer.text, offer.vector, offer.background, old.text if old else None
    )
    same = None if old else next((copy for copy in copies if _stands_in(copy, new)), None)
    if same:
        reason, signals = _reinforce(records, mirror, same, new), {}
    else:
        window = slots[-WINDOW:]
        signals = text_signals(offer.text, records.index.terms_of(mirror["number"][window]), state.asked)
        signals["memory"] = (
            memory_error(*map(offer.background.removed, (offer.vector, mirror["vector"][window])))
            if len(window)
            else 1.0
        )
        new.surprise = gate.surprise(signals, offer.signals, state.surprise)
        if not old and (old := _less_trusted(copies, new)):
            new.tier = max(new.tier, old.tier, key=TIERS.index)
        needed = bool(old or conflicts or said) or tier == "procedural"
        if offer.trust == "untrusted":
            reason = _quarantine(records, mirror)
        elif gate.budget is not None and not state.admits(new.surprise, gate.budget, needed):
            reason = "budget"
        # A correction within a tier takes the old item's place.
        elif (old and old.tier == new.tier) or make_room(records, mirror, new.tier, new.trust):
            reason = "correction" if old else "changed" if conflicts else "new"
        else:
            reason = "full"

    if stored := reason in _STORED:
        if old:
            _replace(records, old, new)
        records.backdate(new, earlier_reading(records, mirror))
        records.insert(new, offer.vector)
        records.log("quarantined" if reason == "quarantined" else "stored", new, offer.source)
    else:
        records.count_refusal(tier, reason)
    # Untrusted text must not steer what is kept after it.
    if offer.trust != "untrusted":
        state.surprise, state.asked = new.surprise, asks(offer.text)
        records.save_gate(state)
    return Remembered(
        stored=stored,
        id=new.id if stored else same.id if same and reason == "repeat" else None,
        reason=reason,
        surprise=new.surprise,
        signals=signals | offer.signals,
        conflicts=conflicts,
    )


def may_change(trust: Trust, record: Record) -> bool:
    return trust != "untrusted" and TRUSTS.index(trust) >= TRUSTS.index(record.trust)


def check_may_change(trust: Trust, record: Record, verb: str) -> None:
    if not may_change(trust, record):
        raise InputError(
            f"an {trust} source cannot {verb} the {record.trust} item {printable(record.id)}; "
            "ask a trusted one to"
        )


def _corrected(records: Records, offer: Offer) -> Record | None:
    if offer.supersedes is None:
        return None
    old = records.get(offer.supersedes)
    check_may_change(offer.trust, old, "supersede")
    if old.state != "current":
        current = [printable(record.id) for record in records.versions(old) if record.state == "current"]
        remedy = f"supersede {current[0]}, its current version" if current else "write the text as a new item"
        raise InputError(f"the item {printable(old.id)} is {old.state}; {remedy}")
    if records.lapse(old) == "expired":
        raise InputError(
            f"the item {printable(old.id)} is expired; revive it, or write the text as a new item"
        )
    return old


def _recurs(records: Records, copy: Record, new: Record) -> bool:
    """Whether `new` is another occurrence of the event `copy`, with a time and a source of its own."""
    if new.tier != "episodic" or new.trust == "untrusted" or abs(new.created - copy.created) <= PAUSE:
        return False
    # An event that was recalled often may have been promoted.
    return copy.tier == "episodic" or bool(records.events("id = :id AND action = 'promoted'", id=copy.id))


def _stands_in(copy: Record, new: Record) -> bool:
    """Whether `new` only repeats `copy`."""
    if new.trust == "untrusted":
        # Each source has its own place in quarantine, so that revoking one leaves the others'.
        return copy.state == "current" or copy.source == new.source
    if copy.state != "current":
        return False
    # A writer who cannot change the copy, and asks for a longer life, needs an item of its own.
    return copy.trust == new.trust or not (may_change(new.trust, copy) or _outlasts(new, copy))


def _less_trusted(copies: list[Record], new: Record) -> Record | None:
    """A copy that `new` replaces, or it would outlive a correction of `new`."""
    return next((copy for copy in copies if copy.state == "current" and may_change(new.trust, copy)), None)


def _outlasts(one: Record, other: Record) -> bool:
    return TIERS.index(one.tier) > TIERS.index(other.tier)


def _reinforce(records: Records, mirror: Mirror, same: Record, new: Record) -> str:
    if new.trust == "untrusted":
        return "repeat"
    tier = max(new.tier, same.tier, key=TIERS.index)
    if tier != same.tier and not make_room(records, mirror, tier, new.trust):
        return "full"
    written = records.now if may_change(new.trust, same) else same.written
    records.strengthen(same, 1.0, written=written, tier=tier)
    records.log("repeated", same, new.source)
    return "repeat"


def _quarantine(records: Records, mirror: Mirror) -> str:
    """The rate is the whole tenant's, as a writer can make up sources."""
    # Writes from a clock that was far ahead must not fill every hour until then.
    condition = "action = 'quarantined' AND time > :start AND time < :end"
    recent = records.events(condition, start=records.now - HOUR, end=records.now + HOUR)
    if len(recent) >= records.database.setting("untrusted_per_hour"):
        return "rate_limited"
    held = mirror["state"] == QUARANTINED
    excess = max(0, int(held.sum()) + 1 - QUARANTINE.capacity)
    if len(expired := mirror["number"][held & mirror.lapsed(records.now)]) < excess:
        return "full"
    for record in map(records.at, expired[:excess]):
        records.remove(record, "expired")
    return "quarantined"


def _replace(records: Records, old: Record, new: Record) -> None:
    new.supersedes, new.first_id = old.id, old.first_id
    records.supersede(old, new)
    # A fact that was said on several days is wrong on each of them.
    if wording(old.text or "") != wording(new.text or ""):
        for twin in matching.copies(records, old.text or "", old.source):
            if twin.state == "current" and may_change(new.trust, twin) and not _outlasts(twin, old):
                for version in records.versions(twin) if twin.first_id != new.first_id else ():
                    records.update(version, first_id=new.first_id)
                records.supersede(twin, new)
    # A caller who learns of a conflict sends the text again as a correction. Its first copy gives way.
    for twin in matching.copies(records, new.text or "", new.source):
        own = (twin.source, twin.trust, twin.state) == (new.source, new.trust, "current")
        if own and twin.first_id == twin.id and not (_outlasts(twin, new) or _recurs(records, twin, new)):
            records.update(twin, first_id=new.first_id)
            records.supersede(twin, new)
