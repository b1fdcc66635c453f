"""One tenant's rows, inside a transaction. Every statement here is bound to that tenant."""

import json
import secrets
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.checks import check_name
from fastweights.store.database import Database
from fastweights.store.gate import GateState
from fastweights.store.index import Index, item_terms
from fastweights.store.repeats import fingerprint, wording
from fastweights.store.tiers import Tier, aged_from, ending, strength_at
from fastweights.store.times import moment
from fastweights.store.values import Item, State, TierName, Trust

VECTOR = np.dtype("<f4")
_NEXT_CHANGE = "(SELECT coalesce(max(change), 0) + 1 FROM items WHERE tenant = :tenant)"
BACKDATED = (
    "(SELECT max(time) FROM events WHERE events.tenant = items.tenant AND events.id = items.id "
    "AND action = 'backdated') AS backdated"
)


@dataclass(kw_only=True)
class Record:
    """An item as it is stored: times are seconds, and `strength` is as of `last_used`.

    `first_id` is that of the oldest version. The time to live counts from `written`. Time changes no
    row: an item that has faded or expired is still "current" here. `backdated` comes from the log.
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

    @classmethod
    def new(cls, text: str, tier: TierName, source: str, trust: Trust, now: float) -> "Record":
        held, id = trust == "untrusted", secrets.token_hex(8)
        times: dict[str, Any] = dict(
            created=now, written=now, last_used=now, valid_from=None if held else now
        )
        state: State = "quarantined" if held else "current"
        return cls(id=id, text=text, first_id=id, tier=tier, source=source, trust=trust, state=state, **times)


STORED_FIELDS = [field.name for field in fields(Record) if field.name != "backdated"]
_COLUMNS = [name for name in STORED_FIELDS if name != "text"]


class Records:
    """`tenant` is 0 for one that has written nothing. `now` is the time of the whole transaction."""

    def __init__(self, database: Database, tenant: int, tiers: dict[str, Tier], now: float) -> None:
        self.database, self.tenant, self.tiers, self.now = database, tenant, tiers, now
        self.index = Index(database, tenant)

    def run(self, statement: str, **parameters: Any) -> list[Any]:
        return self.database.execute(statement, {"tenant": self.tenant, **parameters}).fetchall()

    def where(self, condition: str = "1", **parameters: Any) -> list[Record]:
        """In the order of writing."""
        rows = self.run(
            f"SELECT text, {', '.join(_COLUMNS)}, {BACKDATED} FROM items LEFT JOIN contents USING (number) "
            f"WHERE tenant = :tenant AND {condition} ORDER BY +number",
            **parameters,
        )
        return [Record(**row) for row in rows]

    def saying(self, text: str, condition: str = "1", **parameters: Any) -> list[Record]:
        """The items that have the wording of `text`."""
        found = self.where(f"fingerprint = :mark AND {condition}", mark=fingerprint(text), **parameters)
        own = wording(text)
        return [record for record in found if record.text == text or wording(record.text or "") == own]

    def at(self, number: Any) -> Record:
        return self.where("number = :number", number=int(number))[0]

    def get(self, id: str) -> Record:
        check_name("the id", id)
        if found := self.where("id = :id", id=id):
            return found[0]
        raise InputError(f"this tenant has no item with the id {id!r:.40}; use an id that it gave out")

    def versions(self, record: Record) -> list[Record]:
        return self.where("first_id = :first", first=record.first_id)

    def item(self, record: Record) -> Item:
        """As of now."""
        shown = {field.name: getattr(record, field.name) for field in fields(Item)}
        if reason := self.lapse(record):
            shown |= {"state": reason, "valid_until": self._last_seen(record)}
        for name in ("created", "last_used", "valid_from", "valid_until"):
            shown[name] = None if shown[name] is None else moment(shown[name])
        shown["strength"] = self.strength(record)
        return Item(**shown)

    def strength(self, record: Record) -> float:
        used = self._aged_from(record.last_used, record)
        return float(strength_at(self.now, record.strength, used, self.tiers[record.tier]))

    def ending(self, record: Record) -> tuple[float, Any]:
        used, written = (self._aged_from(time, record) for time in (record.last_used, record.written))
        return ending(record.state, record.strength, used, written, self.tiers[record.tier])

    def lapse(self, record: Record) -> State | None:
        """Why time hides an item that still has its text, if it does."""
        end, reason = self.ending(record)
        return reason if record.text is not None and end <= self.now else None

    def insert(self, record: Record, vector: np.ndarray | None) -> None:
        text = record.text
        self.run(
            f"INSERT INTO items (tenant, change, fingerprint, {', '.join(_COLUMNS)}) "
            f"VALUES (:tenant, {_NEXT_CHANGE}, :fingerprint, :{', :'.join(_COLUMNS)})",
            fingerprint=text and fingerprint(text),
            **vars(record),
        )
        if text is not None and vector is not None:
            self._put_content(self.database.value("SELECT last_insert_rowid()"), record, vector)

    def refill(self, record: Record, vector: np.ndarray) -> None:
        """Gives a row that has lost its text all that `record` has."""
        values = {name: getattr(record, name) for name in _COLUMNS if name != "id"}
        self.update(record, fingerprint=fingerprint(record.text or ""), **values)
        self._put_content(self._number(record), record, vector)

    def backdate(self, record: Record, reading: float | None) -> None:
        """Notes a later time that the clock had read before `record` was written. See `aged_from`."""
        if reading is not None:
            self.add_event(time=reading, action="backdated", id=record.id, source=None)

    def update(self, record: Record, **values: Any) -> None:
        """A clock that is behind must not age an item, so its times only move forward."""
        for name in values.keys() & {"written", "last_used"}:
            values[name] = max(values[name], getattr(record, name))
        assignments = ", ".join(f"{name} = :{name}" for name in values)
        statement = (
            f"UPDATE items SET change = {_NEXT_CHANGE}, {assignments} WHERE tenant = :tenant AND id = :id"
        )
        self.run(statement, id=record.id, **values)

    def move(self, record: Record, state: State, **values: Any) -> None:
        """To another state in which it keeps its text."""
        self.update(record, state=state, **values)
        self.index.put(self._number(record), item_terms(record.text or "", record.created), state)

    def strengthen(self, record: Record, gain: float, **values: Any) -> None:
        strength = self.strength(record) + gain
        self.update(record, strength=strength, last_used=self.now, uses=record.uses + 1, **values)

    def revive(self, record: Record) -> None:
        self.update(record, strength=max(1.0, self.strength(record)), written=self.now, last_used=self.now)
        self.log("revived", record)

    def supersede(self, old: Record, new: Record) -> None:
        self.move(old, "superseded", valid_until=new.created)
        self.log("superseded", old, new.source)

    def remove(self, record: Record, reason: State) -> None:
        number = self._number(record)
        for table in ("contents", "words"):
            self.run(f"DELETE FROM {table} WHERE rowid = :number", number=number)
        self.update(record, state=reason, fingerprint=None, valid_until=self._last_seen(record))
        self.log(reason, record)

    def remove_tenant(self) -> None:
        for table in ("contents", "words"):
            self.run(f"DELETE FROM {table} WHERE rowid IN (SELECT number FROM items WHERE tenant = :tenant)")
        for table in ("items", "events", "refusals", "tenants"):
            self.run(f"DELETE FROM {table} WHERE tenant = :tenant")

    def log(self, action: str, record: Record, source: str | None = None) -> None:
        self.add_event(time=self.now, action=action, id=record.id, source=source)

    def add_event(self, **event: Any) -> None:
        self.run("INSERT INTO events VALUES (NULL, :tenant, :time, :action, :id, :source)", **event)

    def events(self, condition: str = "1", **parameters: Any) -> list[dict[str, Any]]:
        query = f"SELECT time, action, id, source FROM events WHERE tenant = :tenant AND {condition}"
        return list(map(dict, self.run(f"{query} ORDER BY +event", **parameters)))

    def has_history(self) -> bool:
        return bool(self.run("SELECT 1 FROM events WHERE tenant = :tenant LIMIT 1"))

    def count_refusal(self, tier: str, reason: str, count: int = 1) -> None:
        self.run(
            "INSERT INTO refusals VALUES (:tenant, :tier, :reason, :count) "
            "ON CONFLICT (tenant, tier, reason) DO UPDATE SET count = count + :count",
            tier=tier,
            reason=reason,
            count=count,
        )

    def refusals(self) -> list[dict[str, Any]]:
        return list(map(dict, self.run("SELECT tier, reason, count FROM refusals WHERE tenant = :tenant")))

    def gate(self) -> GateState:
        rows = self.run("SELECT gate FROM tenants WHERE tenant = :tenant")
        return GateState(**json.loads(rows[0][0] if rows else "{}"))

    def save_gate(self, state: GateState) -> None:
        self.run("UPDATE tenants SET gate = :gate WHERE tenant = :tenant", gate=json.dumps(asdict(state)))

    def _put_content(self, number: int, record: Record, vector: np.ndarray) -> None:
        words = item_terms(record.text or "", record.created)
        content = (number, len(words), record.text, vector.astype(VECTOR).tobytes())
        self.database.execute("INSERT INTO contents VALUES (?, ?, ?, ?)", content)
        self.index.put(number, words, record.state)

    def _aged_from(self, time: float, record: Record) -> float:
        return time if record.backdated is None else float(aged_from(time, record.backdated, self.now))

    def _last_seen(self, record: Record) -> float:
        return min(self.now, self.ending(record)[0]) if record.valid_until is None else record.valid_until

    def _number(self, record: Record) -> int:
        return int(
            self.run("SELECT number FROM items WHERE tenant = :tenant AND id = :id", id=record.id)[0][0]
        )
