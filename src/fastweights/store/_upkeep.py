"""Forgetting by time and by capacity, and promoting what lasts."""

from collections import Counter
from typing import Any

import numpy as np

from fastweights.store._mirror import CURRENT, Mirror
from fastweights.store._records import Records
from fastweights.store._tiers import strength_at
from fastweights.store._values import GONE, TIERS, TRUSTS, WITH_TEXT, TierName, Trust

_PROMOTIONS: dict[TierName, TierName] = {"episodic": "semantic", "working": "episodic"}
# An item that is a half-life old, and still this strong, has lasted.
_LASTING_STRENGTH = 2.0


def consolidate(records: Records, mirror: Mirror) -> Counter[str]:
    """Removes what is due and promotes what has lasted, and counts each."""
    done: Counter[str] = Counter()
    for record in map(records.at, mirror.due(records.now)):
        records.remove(record, reason := records.ending(record)[1])
        done[reason] += 1
    mirror.follow(records)
    strong = np.flatnonzero((mirror["strength"] >= _LASTING_STRENGTH) & (mirror["state"] == CURRENT))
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
    """Evicts a full tier's least trusted, then weakest, items of at most `trust`, if there are enough."""
    held = (mirror["state"] == CURRENT) & (mirror["tier"] == TIERS.index(tier))
    if (excess := np.count_nonzero(held) + 1 - records.tiers[tier].capacity) <= 0:
        return True
    slots = np.flatnonzero(held & (mirror["trust"] <= TRUSTS.index(trust)))
    if tier == "procedural" or len(slots) < excess:
        return False
    weakest = np.lexsort((strengths(mirror, slots, records.now), mirror["trust"][slots]))[:excess]
    for number in mirror["number"][slots[weakest]]:
        records.remove(records.at(number), "evicted")
    mirror.follow(records)
    return True


def strengths(mirror: Mirror, slots: np.ndarray, now: float) -> np.ndarray:
    result = np.empty(len(slots))
    for code, name in enumerate(TIERS):
        own = slots[among := mirror["tier"][slots] == code]
        result[among] = strength_at(
            now, mirror["strength"][own], mirror["last_used"][own], mirror.tiers[name]
        )
    return result


def stats(records: Records) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        tier: dict.fromkeys(WITH_TEXT, 0) | vars(records.tiers[tier]) | {"forgot": {}, "refused": {}}
        for tier in TIERS
    }
    states: Counter[tuple[str, str]] = Counter()
    for record in records.where():
        end, reason = records.ending(record)
        states[record.tier, reason if record.text is not None and end <= records.now else record.state] += 1
    for (tier, state), count in sorted(states.items()):
        (found[tier]["forgot"] if state in GONE else found[tier])[state] = count
    for refusal in records.refusals():
        found[refusal["tier"]]["refused"][refusal["reason"]] = refusal["count"]
    return found
