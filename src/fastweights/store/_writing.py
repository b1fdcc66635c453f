"""Deciding what becomes of a text that is offered."""

from dataclasses import dataclass

import numpy as np

from fastweights._errors import InputError
from fastweights.store._gate import WINDOW, Gate, GateState
from fastweights.store._mirror import QUARANTINED, Mirror
from fastweights.store._ranking import best, bm25
from fastweights.store._records import Record, Records
from fastweights.store._repeats import fingerprint, nearly_repeats
from fastweights.store._signals import asks, memory_error, text_signals
from fastweights.store._tiers import HOUR, QUARANTINE
from fastweights.store._upkeep import consolidate, make_room
from fastweights.store._values import TIERS, TRUSTS, Item, Remembered, TierName, Trust
from fastweights.store._words import COMMON, terms

_CANDIDATES, _MOST_CONFLICTS = 10, 5
_LOOKUP_TERMS = 6


@dataclass(frozen=True)
class Offer:
    """`signals` are the caller's."""

    text: str
    vector: np.ndarray
    tier: TierName | None
    source: str
    trust: Trust
    supersedes: str | None
    signals: dict[str, float]


def write(records: Records, mirror: Mirror, gate: Gate, offer: Offer) -> Remembered:
    consolidate(records, mirror)
    old = _corrected(records, offer)
    tier = offer.tier or (old.tier if old else "episodic")
    if tier == "procedural" and offer.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    new = Record.new(offer.text, tier, offer.source, offer.trust, records.now)

    slots, state = np.flatnonzero(mirror.visible(records.now)), records.gate()
    state.resume(records.now)
    conflicts = _conflicts(records, mirror, slots, offer)
    if same := None if old else _repeated(records, mirror, new):
        reason, signals = "repeat", {}
    else:
        window = slots[-WINDOW:]
        signals = text_signals(offer.text, records.terms_of(mirror["number"][window]), state.asked)
        signals["memory"] = memory_error(offer.vector, mirror["vector"][window])
        new.surprise = gate.surprise(signals, offer.signals, state.surprise)
        if offer.trust == "untrusted":
            reason = _quarantine(records, mirror)
        else:
            reason = _admit(records, mirror, gate, state, new, old, bool(conflicts))

    if stored := reason in ("new", "correction", "changed", "quarantined"):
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
        id=new.id if stored else same.id if same else None,
        reason=reason,
        surprise=new.surprise,
        signals=signals | offer.signals,
        conflicts=conflicts,
    )


def _corrected(records: Records, offer: Offer) -> Record | None:
    if offer.supersedes is None:
        return None
    old = records.get(offer.supersedes)
    check_may_change(offer.trust, old, "supersede")
    if old.state != "current":
        current = [record.id for record in records.versions(old) if record.state == "current"]
        remedy = f"supersede {current[0]}, its current version" if current else "write the text as a new item"
        raise InputError(f"the item {old.id} is {old.state}; {remedy}")
    return old


def check_may_change(trust: Trust, record: Record, verb: str) -> None:
    if trust == "untrusted" or TRUSTS.index(trust) < TRUSTS.index(record.trust):
        raise InputError(
            f"an {trust} source cannot {verb} the {record.trust} item {record.id}; ask a trusted one to"
        )


def _repeated(records: Records, mirror: Mirror, new: Record) -> Record | None:
    """The item that already says this, which is reinforced. A less trusted one cannot stand in for it."""
    for same in records.where(
        "fingerprint = :print AND state != 'superseded'", print=fingerprint(new.text or "")
    ):
        if new.trust == "untrusted":
            # Each source has its own place in quarantine, so that revoking one leaves the others'.
            if same.state == "current" or same.source == new.source:
                return same
        elif TRUSTS.index(same.trust) >= TRUSTS.index(new.trust):
            rises = same.trust == new.trust and TIERS.index(new.tier) > TIERS.index(same.tier)
            if rises and not make_room(records, mirror, new.tier, new.trust):
                return None
            if TIERS.index(new.tier) > TIERS.index(same.tier) and not rises:
                continue
            records.strengthen(same, 1.0, written=records.now, tier=new.tier if rises else same.tier)
            records.log("repeated", same, new.source)
            return same
    return None


def _conflicts(records: Records, mirror: Mirror, slots: np.ndarray, offer: Offer) -> tuple[Item, ...]:
    if not len(slots):
        return ()
    cosines = mirror.cosines(offer.vector)[slots]
    # An embedder may miss what differs by one word, so the index is asked too.
    words = sorted(set(terms(offer.text)) - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    places = {*best(cosines + 1, _CANDIDATES), *best(bm25(records, mirror, slots, words), _CANDIDATES)}
    own, found = fingerprint(offer.text), []
    for place in sorted(places, key=lambda place: (-cosines[place], -place)):
        record = records.at(mirror["number"][slots[place]])
        text = record.text or ""
        if (
            record.id != offer.supersedes
            and fingerprint(text) != own
            and nearly_repeats(offer.text, text, cosines[place])
        ):
            found.append(records.item(record))
        if len(found) == _MOST_CONFLICTS:
            break
    return tuple(found)


def _quarantine(records: Records, mirror: Mirror) -> str:
    """The rate is the whole tenant's, as a writer can make up sources."""
    recent = records.events("action = 'quarantined' AND time > :start", start=records.now - HOUR)
    if len(recent) >= records.database.setting("untrusted_per_hour"):
        return "rate_limited"
    return (
        "full" if np.count_nonzero(mirror["state"] == QUARANTINED) >= QUARANTINE.capacity else "quarantined"
    )


def _admit(
    records: Records,
    mirror: Mirror,
    gate: Gate,
    state: GateState,
    new: Record,
    old: Record | None,
    changed: bool,
) -> str:
    needed = bool(old) or changed or new.tier == "procedural"
    if gate.budget is not None and not state.admits(new.surprise, gate.budget, needed):
        return "budget"
    # A correction within a tier takes the old item's place.
    if not (old and old.tier == new.tier) and not make_room(records, mirror, new.tier, new.trust):
        return "full"
    if old:
        new.supersedes, new.first_id = old.id, old.first_id
        records.supersede(old, new)
        _absorb_twin(records, new)
    return "correction" if old else "changed" if changed else "new"


def _absorb_twin(records: Records, new: Record) -> None:
    """A caller who learns of a conflict sends the text again as a correction. Its first copy gives way."""
    condition = "fingerprint = :print AND state = 'current' AND first_id = id"
    for twin in records.where(condition, print=fingerprint(new.text or "")):
        if (twin.source, twin.trust) == (new.source, new.trust) and TIERS.index(twin.tier) <= TIERS.index(
            new.tier
        ):
            records.update(twin, first_id=new.first_id)
            records.supersede(twin, new)
