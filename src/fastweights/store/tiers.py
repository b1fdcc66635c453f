"""The tiers: their limits, which a file keeps for all of its tenants, and how items age under them."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

import numpy as np

from fastweights.common.checks import Positive, Size, check, check_fields
from fastweights.common.errors import InputError
from fastweights.store.items import DAY, HOUR, TierName
from fastweights.store.sqlite.database import Database


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A tier's limits. Times are in seconds, and None is never.

    Attributes:
        half_life: the time in which an item's strength halves. A weak item is not hidden.
        ttl: the time to live: how long recall sees an item after it was last written. Recall does not
            extend it.
        capacity: the most items in each tenant, counting those that have expired.
    """

    half_life: Positive | None
    ttl: Positive | None
    capacity: Size

    def __post_init__(self) -> None:
        limits = vars(self)
        limits |= {name: each.total_seconds() for name, each in limits.items() if isinstance(each, timedelta)}
        check_fields(self)
        # They are stored as JSON, which does not take NumPy's numbers.
        limits |= {name: (int if name == "capacity" else float)(x) for name, x in limits.items() if x}


DEFAULT_TIERS: dict[str, Tier] = {
    "working": Tier(half_life=HOUR, ttl=DAY, capacity=200),
    "episodic": Tier(half_life=60 * DAY, ttl=None, capacity=200_000),
    "semantic": Tier(half_life=365 * DAY, ttl=None, capacity=200_000),
    "procedural": Tier(half_life=None, ttl=None, capacity=1000),
}
DEFAULT_LIMITS = {"tiers": {name: vars(x) for name, x in DEFAULT_TIERS.items()}, "untrusted_per_hour": 60}
TierChanges = Mapping[str, Tier | Mapping[str, Any]]


def changed_tiers(tiers: dict[str, Tier], changes: TierChanges) -> dict[str, Tier]:
    """A copy of `tiers` with `changes`, each of which is a whole `Tier` or some of its limits by name."""
    tiers = dict(tiers)
    for name, change in changes.items():
        check(TierName, tier=name)
        limits = vars(change) if isinstance(change, Tier) else change
        for limit in limits:
            check(list(vars(tiers[name])), limit=limit)
        tiers[name] = replace(tiers[name], **limits)
    if tiers["procedural"].half_life or tiers["procedural"].ttl:
        raise InputError("procedural items do not decay; set only that tier's capacity")
    return tiers


def stored_tiers(database: Database) -> dict[str, Tier]:
    return _tiers_in(database.setting_text("tiers"))


@lru_cache(16)  # Every transaction asks.
def _tiers_in(stored: str | None) -> dict[str, Tier]:
    return {name: Tier(**limits) for name, limits in json.loads(stored).items()} if stored else DEFAULT_TIERS


def stored_limits(database: Database) -> dict[str, Any]:
    """As the file and an export hold them. Each is None in a new file."""
    return {name: database.setting(name) for name in DEFAULT_LIMITS}


def _changed_limits(database: Database, tiers: TierChanges, untrusted_per_hour: int | None) -> dict[str, Any]:
    """The file's limits, or else the defaults, with these changes."""
    if untrusted_per_hour is None:
        untrusted_per_hour = database.setting("untrusted_per_hour", DEFAULT_LIMITS["untrusted_per_hour"])
    limits = {name: vars(tier) for name, tier in changed_tiers(stored_tiers(database), tiers).items()}
    return {"tiers": limits, "untrusted_per_hour": int(untrusted_per_hour)}


def save_limits(database: Database, tiers: TierChanges, untrusted_per_hour: int | None) -> None:
    """Defaults are saved too, so that new defaults in a later release do not change what a file forgets."""
    for name, value in _changed_limits(database, tiers, untrusted_per_hour).items():
        database.save_setting(name, value)


def keep_limits(database: Database, tiers: TierChanges, untrusted_per_hour: int | None) -> None:
    """`save_limits` in a transaction of its own, which takes no lock if nothing changes."""
    with database.transaction(write=False):
        if _changed_limits(database, tiers, untrusted_per_hour) == stored_limits(database):
            return
    with database.transaction(write=True):
        save_limits(database, tiers, untrusted_per_hour)


def aged_from(time: Any, backdated: Any, now: float) -> Any:
    """The time from which an item's age counts: `max(time, backdated)` once `now ≥ backdated`, else `time`.

    It takes numbers or arrays, and `backdated` is −∞ for most items. Say the clock read 2026, stepped back to
    1970, and an item was then written. Either reading may be the wrong one. So the item ages from 1970 while
    the clock stays there, and from 2026 (`backdated`) once the clock is back, rather than being 56 years old.
    """
    return np.maximum(time, np.where(backdated <= now, backdated, -math.inf))


def strength_at(now: float, strength: Any, last_used: Any, tier: Tier) -> Any:
    """`strength · 2^(−max(0, now − last_used) / half_life)`, for numbers or arrays."""
    idle = (now - last_used) * (now > last_used)
    return strength * 0.5 ** (idle / (tier.half_life or math.inf))


def lifetime(state: str, tier: Tier) -> float:
    """How long after its writing an item expires. That time does not run while it waits in quarantine."""
    return tier.ttl if tier.ttl and state != "quarantined" else math.inf
