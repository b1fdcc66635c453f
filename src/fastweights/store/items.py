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
from typing import Annotated, Any, Literal, get_args

import numpy as np

from fastweights.common.checks import Positive, Share, Size, Within, check, check_fields
from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.labels import label_key
from fastweights.store.texts.terms import wording

TierName = Literal["working", "episodic", "semantic", "procedural"]
Trust = Literal["untrusted", "ordinary", "trusted"]
State = Literal["current", "quarantined", "superseded", "expired", "faded", "evicted", "forgotten", "revoked"]

# Tiers go from the shortest-lived to the longest-lived, and trusts from the least to the most.
TIERS: tuple[TierName, ...] = get_args(TierName)
TRUSTS: tuple[Trust, ...] = get_args(Trust)
WITH_TEXT: tuple[State, ...] = ("current", "quarantined", "superseded")
ERASED: tuple[State, ...] = ("forgotten", "revoked")
StoredCount = Annotated[int, Within(0, 2**53)]  # SQLite and JSON hold no larger number exactly.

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
    surprise: Share = 0.0
    strength: Positive = 1.0
    uses: StoredCount = 0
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
    def new(cls, text: str, tier: TierName, source: str, trust: Trust, now: float, **more: Any) -> "Record":
        """A first version with a random id. Untrusted text starts in quarantine. `more` sets other fields."""
        held, id = trust == "untrusted", new_id()
        values: dict[str, Any] = dict(id=id, first_id=id, text=text, tier=tier, source=source, trust=trust)
        values |= dict(created=now, written=now, last_used=now, valid_from=None if held else now)
        values["state"] = "quarantined" if held else "current"
        record = cls(**values | more)
        if record.tier == "procedural" and record.trust != "trusted":
            raise InputError("only a trusted source can write a procedural item; choose another tier")
        return record

    @property
    def labels(self) -> dict[str, Any]:
        return {"session": self.session, "tags": self.tags, "metadata": self.metadata}

    @property
    def saying(self) -> tuple[str, str]:
        """What is equal for an item and its repeats: the wording of its text, and its labels."""
        return wording(self.text or ""), label_key(**self.labels)

    def yields_to(self, trust: Trust) -> bool:
        """Whether a writer with this `trust` may supersede, revive or forget it."""
        return trust != "untrusted" and TRUSTS.index(trust) >= TRUSTS.index(self.trust)

    def check_yields_to(self, trust: Trust, verb: str) -> None:
        if not self.yields_to(trust):
            raise InputError(
                f"an {trust} source cannot {verb} the {self.trust} item {printable(self.id)}; "
                "ask a trusted one to"
            )

    def outlasts(self, other: "Record") -> bool:
        return TIERS.index(self.tier) > TIERS.index(other.tier)


def new_id() -> str:
    return secrets.token_hex(8)


# What an export holds of an item.
STORED_FIELDS = [field.name for field in fields(Record) if field.name != "backdated"]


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

    half_life: Positive | None
    ttl: Positive | None
    capacity: Size

    def __post_init__(self) -> None:
        limits = vars(self)
        for name in ("half_life", "ttl"):
            if isinstance(limits[name], timedelta):
                limits[name] = limits[name].total_seconds()
        check_fields(self)
        # They are stored as JSON, which does not take NumPy's numbers.
        limits |= {name: float(limits[name]) for name in ("half_life", "ttl") if limits[name]}
        limits["capacity"] = int(self.capacity)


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
        check(TierName, tier=name)
        limits = vars(change) if isinstance(change, Tier) else change
        for limit in limits:
            check(list(vars(tiers[name])), limit=limit)
        tiers[name] = replace(tiers[name], **limits)
    if tiers["procedural"].half_life or tiers["procedural"].ttl:
        raise InputError("procedural items do not decay; set only that tier's capacity")
    return tiers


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
