"""Making room, and promoting what lasts.

Time only hides an item. Nothing is deleted by it, as no reading of a clock can be known to be right.
"""

from collections import Counter
from typing import Any

import numpy as np

from fastweights.store.mirror import CURRENT, Mirror
from fastweights.store.records import Records
from fastweights.store.tiers import aged_from, strength_at
from fastweights.store.times import seconds
from fastweights.store.values import GONE, TIERS, TRUSTS, WITH_TEXT, TierName, Trust

_PROMOTIONS: dict[TierName, TierName] = {"episodic": "semantic", "working": "episodic"}
# An item that is a half-life old, and still this strong, has lasted.
_LASTING_STRENGTH = 2.0
# A step back of the clock counts if it is of more seconds than this, and for this many writes after it.
_CLOCK_JITTER, _RECENT_WRITES = 60, 1000


def earlier_reading(records: Records, mirror: Mirror) -> float | None:
    """If the clock has stepped back, what it read at the last write that now lies in the future."""
    written = mirror["written"][-_RECENT_WRITES:]
    ahead = written[written > records.now + _CLOCK_JITTER]
    return float(ahead[-1]) if len(ahead) else None


def log_lapses(records: Records, mirror: Mirror) -> Counter[str]:
    """Logs and counts the items that have faded or expired since this was last done."""
    done: Counter[str] = Counter()
    for record in map(records.at, mirror["number"][mirror.lapsed(records.now)]):
        end, reason = records.ending(record)
        event = dict(time=seconds("the time", end), action=reason, id=record.id, source=None)
        if event not in records.events("id = :id", id=record.id):
            records.add_event(**event)
            done[reason] += 1
    return done


def promote(records: Records, mirror: Mirror) -> Counter[str]:
    """Moves what has lasted up a tier, and counts it."""
    done: Counter[str] = Counter()
    strong = np.flatnonzero((mirror["strength"] >= _LASTING_STRENGTH) & mirror.visible(records.now))
    for tier, higher in _PROMOTIONS.items():
        slots = strong[(mirror["tier"][strong] == TIERS.index(tier)) & (mirror["trust"][strong] > 0)]
        slots = slots[records.now - mirror["created"][slots] >= (records.tiers[tier].half_life or np.inf)]
        slots = slots[strengths(mirror, slots, records.now) >= _LASTING_STRENGTH]
        for record in map(records.at, mirror["number"][slots]):
            if make_room(records, mirror, higher, record.trust):
                # It must be used again before it can rise again.
                records.update(record, tier=higher, written=records.now, last_used=records.now, strength=1.0)
                records.log("promoted", record)
                mirror.follow(records)
                done["promoted"] += 1
    return done


def make_room(records: Records, mirror: Mirror, tier: TierName, trust: Trust) -> bool:
    """Evicts from a full tier: hidden items first, then those of at most `trust`, if there are enough."""
    return _shrink(records, mirror, tier, records.tiers[tier].capacity - 1, TRUSTS.index(trust))


def trim(records: Records, mirror: Mirror, tier: TierName) -> None:
    """Brings a tier back to its capacity, if its hidden items are enough for that."""
    _shrink(records, mirror, tier, records.tiers[tier].capacity, most_trust=-1)


def _shrink(records: Records, mirror: Mirror, tier: TierName, size: int, most_trust: int) -> bool:
    held = (mirror["state"] == CURRENT) & (mirror["tier"] == TIERS.index(tier))
    if (excess := np.count_nonzero(held) - size) <= 0:
        return True
    lapsed = mirror.lapsed(records.now)
    slots = np.flatnonzero(held & (lapsed | (mirror["trust"] <= most_trust)))
    if tier == "procedural" or len(slots) < excess:
        return False
    order = np.lexsort((strengths(mirror, slots, records.now), mirror["trust"][slots], ~lapsed[slots]))
    for record in map(records.at, mirror["number"][slots[order[:excess]]]):
        records.remove(record, records.lapse(record) or "evicted")
    mirror.follow(records)
    return True


def strengths(mirror: Mirror, slots: np.ndarray, now: float) -> np.ndarray:
    result = np.empty(len(slots))
    for code, name in enumerate(TIERS):
        own = slots[among := mirror["tier"][slots] == code]
        used = aged_from(mirror["last_used"][own], mirror["backdated"][own], now)
        result[among] = strength_at(now, mirror["strength"][own], used, mirror.tiers[name])
    return result


def stats(records: Records) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        tier: dict.fromkeys(WITH_TEXT, 0) | vars(records.tiers[tier]) | {"forgot": {}, "refused": {}}
        for tier in TIERS
    }
    states: Counter[tuple[str, str]] = Counter()
    for record in records.where():
        states[record.tier, records.lapse(record) or record.state] += 1
    for (tier, state), count in sorted(states.items()):
        (found[tier]["forgot"] if state in GONE else found[tier])[state] = count
    for refusal in records.refusals():
        found[refusal["tier"]]["refused"][refusal["reason"]] = refusal["count"]
    return found
