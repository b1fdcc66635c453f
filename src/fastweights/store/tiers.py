"""How long each tier keeps its items."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.checks import check_choice, check_count, check_number
from fastweights.store.values import TIERS

HOUR, DAY = 3600.0, 86400.0
# An item that is not used is hidden after this many half-lives.
_FADES_AFTER = 10


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A tier's limits. Times are in seconds, and None is never.

    Attributes:
        half_life: the time in which an item's strength halves.
        ttl: how long recall sees an item after it was last written, however much it is recalled.
        capacity: the most items in each tenant, counting those that have faded or expired.
    """

    half_life: float | None
    ttl: float | None
    capacity: int

    def __post_init__(self) -> None:
        check_count("capacity", self.capacity)
        object.__setattr__(self, "capacity", int(self.capacity))
        for name in ("half_life", "ttl"):
            if (time := getattr(self, name)) is not None:
                time = time.total_seconds() if isinstance(time, timedelta) else time
                check_number(name, time, math.inf)
                if not time:
                    raise InputError(f"{name} is 0; give a positive number of seconds, or None for never")
                object.__setattr__(self, name, float(time))


DEFAULT_TIERS: dict[str, Tier] = {
    "working": Tier(half_life=HOUR, ttl=DAY, capacity=200),
    "episodic": Tier(half_life=60 * DAY, ttl=730 * DAY, capacity=200_000),
    "semantic": Tier(half_life=365 * DAY, ttl=None, capacity=200_000),
    "procedural": Tier(half_life=None, ttl=None, capacity=1000),
}
QUARANTINE = Tier(half_life=None, ttl=30 * DAY, capacity=1000)

TierChanges = Mapping[str, Tier | Mapping[str, Any]]


def changed_tiers(tiers: dict[str, Tier], changes: TierChanges) -> dict[str, Tier]:
    tiers = dict(tiers)
    for name, change in changes.items():
        check_choice("tier", name, TIERS)
        for limit in () if isinstance(change, Tier) else change:
            check_choice("a tier's limit", limit, list(vars(tiers[name])))
        tiers[name] = change if isinstance(change, Tier) else replace(tiers[name], **change)
    if tiers["procedural"].half_life or tiers["procedural"].ttl:
        raise InputError("procedural items do not decay; set only that tier's capacity")
    return tiers


def aged_from(time: Any, backdated: Any, now: float) -> Any:
    """When an item's age counts from, for numbers or arrays. `backdated` is -inf for most items.

    If the clock steps back before a write, nothing tells which of its readings was wrong. So the item ages
    from its own `time` until the clock gets to the other reading, `backdated`, and from that one afterwards.
    """
    return np.maximum(time, np.where(backdated <= now, backdated, -math.inf))


def strength_at(now: float, strength: Any, last_used: Any, tier: Tier) -> Any:
    """For numbers or arrays. A clock that goes back strengthens nothing."""
    idle = (now - last_used) * (now > last_used)
    return strength * 0.5 ** (idle / (tier.half_life or math.inf))


def ending(state: str, strength: float, last_used: float, written: float, tier: Tier) -> tuple[float, str]:
    """When an item will be hidden if nothing more happens to it, and why."""
    tier = QUARANTINE if state == "quarantined" else tier
    expires = (written + (tier.ttl or math.inf), "expired")
    if state != "current" or not tier.half_life:
        return expires
    return min(expires, (last_used + tier.half_life * max(0, _FADES_AFTER + math.log2(strength)), "faded"))
