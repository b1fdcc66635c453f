"""The store's data: what callers get back, an item as it is stored, and the tiers that set how items age.

An item is in one `State`. "current", "quarantined" and "superseded" items hold a text. "evicted", "forgotten"
and "revoked" ones have lost it. "expired" is worked out from the clock whenever an item is read, and we say
that such an item has *lapsed*: it is hidden, but keeps its text until its room is needed. "faded" is found
only in older files, on items that lost their text when disuse still hid an item.
"""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from typing import Any, Literal, get_args

import numpy as np

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.inputs import check_count, check_number

TierName = Literal["working", "episodic", "semantic", "procedural"]
Trust = Literal["untrusted", "ordinary", "trusted"]
State = Literal["current", "quarantined", "superseded", "expired", "faded", "evicted", "forgotten", "revoked"]

# Tiers go from the shortest-lived to the longest-lived, and trusts from the least to the most.
TIERS: tuple[TierName, ...] = get_args(TierName)
TRUSTS: tuple[Trust, ...] = get_args(Trust)
STATES: tuple[State, ...] = get_args(State)
WITH_TEXT: tuple[State, ...] = ("current", "quarantined", "superseded")
GONE = tuple(state for state in STATES if state not in WITH_TEXT)
ERASED: tuple[State, ...] = ("forgotten", "revoked")

HOUR, DAY = 3600.0, 86400.0
# Texts that are more seconds apart than this belong to different episodes.
PAUSE = 1800.0
# The source of the items that hold a LangGraph store's values.
GRAPH_SOURCE = "LangGraphStore"


@dataclass(frozen=True, kw_only=True)
class Item:
    """One text, and what became of it. Times are in UTC.

    Attributes:
        text: None once the item is erased or evicted. An item that has expired keeps its text, until a
            full tier needs the room.
        state: "current", "quarantined" or "superseded", or else why it is hidden or gone.
        surprise: the gate's score when it was written, from 0 to 1.
        strength: 1 when written. Use adds to it, and it halves with each half-life of its tier.
        uses: how often it was recalled or repeated.
        supersedes: the id of the item that it corrects.
        valid_from, valid_until: the period in which it was current, which `recall(as_of=...)` tests.
        session, tags, metadata: as its writer gave them. They go when its text does.

    Example:
        >>> with fw.AgentMemory("items.db") as store:
        ...     _ = store.tenant("ada").remember("Ada lives in Oslo.")
        ...     (item,) = store.tenant("ada").items()
        >>> item.text, item.tier, item.state
        ('Ada lives in Oslo.', 'episodic', 'current')
    """

    id: str
    text: str | None
    tier: TierName
    source: str
    trust: Trust
    state: State
    surprise: float
    strength: float
    uses: int
    supersedes: str | None
    created: datetime
    last_used: datetime
    valid_from: datetime | None
    valid_until: datetime | None
    session: str | None = None
    tags: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Hit(Item):
    """An item that recall found.

    Attributes:
        score: from 0 to 1. It orders one query's hits.
        relevance: from 0 to 1: how likely this hit is to answer the query.
        newer: the id of a later item that amends this one, or says that it no longer holds.

    Example:
        >>> with fw.AgentMemory("hits.db") as store:
        ...     _ = store.tenant("ada").remember("Ada lives in Oslo.")
        ...     (hit,) = store.tenant("ada").recall("Where does Ada live?")
        >>> hit.text, 0 < hit.score <= 1
        ('Ada lives in Oslo.', True)
    """

    text: str
    score: float
    relevance: float = 0.0
    newer: str | None = None


@dataclass(frozen=True, kw_only=True)
class Remembered:
    """What the gate did with a text.

    Attributes:
        stored: whether there is a new item. It may be in quarantine.
        id: the new item's, or for a repeat that of the item which is there. Otherwise None.
        reason: "new", "correction", "changed" or "quarantined" if it was stored, and "repeat", "budget",
            "rate_limited" or "full" if not.
        surprise: from 0 to 1. `signals` are its parts.
        conflicts: current items that say nearly the same, which the text may be correcting.
        warnings: sentences for the writer, such as that a secret key was masked.

    Example:
        >>> with fw.AgentMemory("offers.db") as store:
        ...     results = [store.tenant("ada").remember("Ada lives in Oslo.") for _ in range(2)]
        >>> [(result.stored, result.reason) for result in results]
        [(True, 'new'), (False, 'repeat')]
    """

    stored: bool
    id: str | None
    reason: str
    surprise: float
    signals: dict[str, float] = field(default_factory=dict)
    conflicts: tuple[Item, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Synced:
    """What `sync` did with each file, by its path in the folder. A renamed file is removed and added.

    Attributes:
        failed: why each of these files was not read or did not fit. Its earlier passages stay.

    Example:
        >>> from pathlib import Path
        >>> Path("fleet").mkdir()
        >>> _ = Path("fleet/boats.md").write_text("The skiff leaks.")
        >>> with fw.AgentMemory("fleet.db") as store:
        ...     store.tenant("ada").sync("fleet")
        Synced(added=['boats.md'], updated=[], removed=[], unchanged=[], failed={})
    """

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Event:
    """A line of the audit log. It holds no text.

    Attributes:
        action: "stored", "repeated", "approved", "promoted", "restored", "revived", "labelled", "updated" or
            "imported", or the state that the item entered. "backdated" says that the clock had stepped back
            before the item was written, and its `time` is what the clock read before that step.
        source: who wrote or repeated the item, or its correction.

    Example:
        >>> with fw.AgentMemory("events.db") as store:
        ...     memory = store.tenant("ada")
        ...     _ = memory.forget(memory.remember("Ada lives in Oslo.").id)
        ...     [event.action for event in memory.log()]
        ['stored', 'forgotten']
    """

    time: datetime
    action: str
    id: str
    source: str | None


@dataclass(kw_only=True)
class Record:
    """An item as it is stored. It differs from an `Item` in that nothing here depends on the present time.

    Times are in seconds since 1970. An item that has lapsed keeps its stored `state`, such as "current".

    Attributes:
        first_id: the id of the item's oldest version, which all of its versions share.
        strength: its value at `last_used`. `strength_at` gives the value at a later time.
        written: when it was last written, repeated or promoted. The time to live counts from here.
        backdated: set if the clock had stepped back before the item was written. See `aged_from`.
    """

    id: str
    text: str | None
    first_id: str
    supersedes: str | None = None
    tier: TierName
    source: str
    trust: Trust
    state: State
    surprise: float = 0.0
    strength: float = 1.0
    uses: int = 0
    created: float
    written: float
    last_used: float
    valid_from: float | None
    valid_until: float | None = None
    backdated: float | None = None
    session: str | None = None
    tags: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def new(cls, text: str, tier: TierName, source: str, trust: Trust, now: float) -> "Record":
        """A first version with a random id. Untrusted text starts in quarantine."""
        held, id = trust == "untrusted", new_id()
        times: dict[str, Any] = dict(
            created=now, written=now, last_used=now, valid_from=None if held else now
        )
        state: State = "quarantined" if held else "current"
        return cls(id=id, text=text, first_id=id, tier=tier, source=source, trust=trust, state=state, **times)


def new_id() -> str:
    return secrets.token_hex(8)


# What an export holds of an item.
STORED_FIELDS = [field.name for field in fields(Record) if field.name != "backdated"]


def may_change(trust: Trust, record: Record) -> bool:
    """Whether a writer with this `trust` may supersede, revive or forget `record`."""
    return trust != "untrusted" and TRUSTS.index(trust) >= TRUSTS.index(record.trust)


def check_may_change(trust: Trust, record: Record, verb: str) -> None:
    if not may_change(trust, record):
        raise InputError(
            f"an {trust} source cannot {verb} the {record.trust} item {printable(record.id)}; "
            "ask a trusted one to"
        )


# Tiers and ageing


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A tier's limits. Times are in seconds, and None is never.

    Attributes:
        half_life: the time in which an item's strength halves. A weak item is not hidden.
        ttl: the time to live: how long recall sees an item after it was last written. Recall does not
            extend it.
        capacity: the most items in each tenant, counting those that have expired.

    Example:
        >>> brief = fw.store.Tier(half_life=60, ttl=600, capacity=20)
        >>> with fw.AgentMemory("tiers.db", tiers={"working": brief}) as store:
        ...     store.tenant("ada").stats()["working"]["capacity"]
        20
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
    "episodic": Tier(half_life=60 * DAY, ttl=None, capacity=200_000),
    "semantic": Tier(half_life=365 * DAY, ttl=None, capacity=200_000),
    "procedural": Tier(half_life=None, ttl=None, capacity=1000),
}

TierChanges = Mapping[str, Tier | Mapping[str, Any]]


def changed_tiers(tiers: dict[str, Tier], changes: TierChanges) -> dict[str, Tier]:
    """A copy of `tiers` with `changes`, each of which is a whole `Tier` or some of its limits by name."""
    tiers = dict(tiers)
    for name, change in changes.items():
        check_choice("tier", name, TIERS)
        for limit in () if isinstance(change, Tier) else change:
            check_choice("a tier's limit", limit, list(vars(tiers[name])))
        tiers[name] = change if isinstance(change, Tier) else replace(tiers[name], **change)
    if tiers["procedural"].half_life or tiers["procedural"].ttl:
        raise InputError("procedural items do not decay; set only that tier's capacity")
    return tiers


def without_imposed_lifetime(tiers: dict[str, Any]) -> dict[str, Any]:
    """The limits from a store or export before version 3, less the time to live that was the default."""
    episodic = tiers.get("episodic", {})
    return tiers | {"episodic": episodic | {"ttl": None}} if episodic.get("ttl") == 730 * DAY else tiers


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
