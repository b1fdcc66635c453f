"""The store's data: what callers get back, and an item as it is stored.

"current", "quarantined" and "superseded" items hold a text, and "evicted", "forgotten" and "revoked" ones
have lost it. "expired" is worked out from the clock whenever an item is read: the item is hidden, but keeps
its text until its room is needed. "faded" is found only in older files, on items that have no text.
"""

import secrets
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from fastweights.common.checks import Positive, Share, Within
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
        text: None once the item is erased or evicted.
        state: "current", "quarantined" or "superseded", or else why it is hidden or gone.
        surprise: the gate's score when it was written, from 0 to 1.
        strength: 1 when written. Use adds to it, and it halves with each half-life of its tier.
        uses: how often it was recalled or repeated.
        supersedes: the id of the item that it corrects.
        valid_from, valid_until: the period in which it was current, which `recall(as_of=...)` tests.
        session, tags, metadata: as its writer gave them. They go when its text does.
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
    """

    time: datetime
    action: str
    id: str
    source: str | None


@dataclass(kw_only=True)
class Record:
    """An item as it is stored. It differs from an `Item` in that nothing here depends on the present time.

    Times are in seconds since 1970. An item that has expired keeps its stored `state`, such as "current".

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
            item = f"the {self.trust} item {printable(self.id)}"
            raise InputError(f"an {trust} source cannot {verb} {item}; ask a trusted one to")

    def unfit(self, remedy: str) -> InputError:
        """The error for a call that its state does not allow."""
        return InputError(f"the item {printable(self.id)} is {self.state}; {remedy}")

    def outlasts(self, other: "Record") -> bool:
        return TIERS.index(self.tier) > TIERS.index(other.tier)


def new_id() -> str:
    return secrets.token_hex(8)


# What an export holds of an item.
STORED_FIELDS = [field.name for field in fields(Record) if field.name != "backdated"]
