"""What a store hands back."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, get_args

TierName = Literal["working", "episodic", "semantic", "procedural"]
Trust = Literal["untrusted", "ordinary", "trusted"]
State = Literal["current", "quarantined", "superseded", "expired", "faded", "evicted", "forgotten", "revoked"]

# Both are in rising order: of how long an item lasts, and of what a writer may do.
TIERS: tuple[TierName, ...] = get_args(TierName)
TRUSTS: tuple[Trust, ...] = get_args(Trust)
STATES: tuple[State, ...] = get_args(State)
WITH_TEXT, GONE = STATES[:3], STATES[3:]


@dataclass(frozen=True, kw_only=True)
class Item:
    """One text, and what became of it. Times are in UTC.

    Attributes:
        text: None once the item is erased, or has given up its room. One that faded or expired keeps it.
        state: "current", "quarantined" or "superseded", or else why it is hidden or gone.
        surprise: the gate's score when it was written, from 0 to 1.
        strength: 1 when written. Use adds to it, and it halves with each half-life of its tier.
        uses: how often it was recalled or repeated.
        supersedes: the id of the item that it corrects.
        valid_from, valid_until: when recall began and ceased to see it.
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


@dataclass(frozen=True, kw_only=True)
class Hit(Item):
    """An item that recall found. `score` is from 0 to 1, and higher is better."""

    text: str
    score: float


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
    """

    stored: bool
    id: str | None
    reason: str
    surprise: float
    signals: dict[str, float] = field(default_factory=dict)
    conflicts: tuple[Item, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Event:
    """A line of the audit log. It holds no text.

    Attributes:
        action: "stored", "repeated", "approved", "promoted", "restored", "revived" or "imported", or the
            state that the item entered. "backdated" has the later time that the clock had read before.
        source: who wrote or repeated the item, or its correction.
    """

    time: datetime
    action: str
    id: str
    source: str | None
