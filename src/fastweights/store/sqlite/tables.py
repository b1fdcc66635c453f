"""One tenant's rows of the store's file."""

import heapq
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from operator import itemgetter
from sqlite3 import Cursor, Row
from typing import Any

import numpy as np

from fastweights.store.items import STORED_FIELDS, Record, State
from fastweights.store.labels import LABELS
from fastweights.store.sqlite import schema
from fastweights.store.sqlite.database import Database
from fastweights.store.sqlite.schema import HASH, MOST_REPEATS, VECTOR, add_content, add_labels, term_key

_COLUMNS = [name for name in STORED_FIELDS if name not in ("text", *LABELS)]
_NEXT_CHANGE = "(SELECT coalesce(max(change), 0) + 1 FROM items WHERE tenant = :tenant)"
_OWN_EVENTS = "events.tenant = items.tenant AND events.id = items.id"
_BACKDATED = (
    f"(SELECT max(time) FROM events INDEXED BY backdated_by_id WHERE {_OWN_EVENTS} AND action = 'backdated')"
)
_REPEATS = f"SELECT 1 FROM events WHERE {_OWN_EVENTS} AND action = 'repeated'"
_JOINED = "LEFT JOIN contents USING (content) LEFT JOIN labels USING (labelling)"
_RECORDS = f"SELECT {', '.join(STORED_FIELDS)}, {_BACKDATED} FROM items {_JOINED}"
_CHANGED = "items INDEXED BY items_by_change WHERE tenant = :tenant AND change > :change"
_ONE = "WHERE tenant = :tenant AND id = :id"
_CHUNK = 200
# What a `Mirror` needs of an item, by name.
_MIRRORED = {
    **{name: name for name in ("number", "supersedes", "session", "state", "tier", "trust", "source")},
    **{name: name for name in ("strength", "created", "written", "last_used", "summary")},
    **{name: f"coalesce({name}, 9e999)" for name in ("valid_from", "valid_until")},
    # These never change, so they are not read for an item that the mirror has.
    **{name: f"CASE WHEN number > :last THEN {name} END" for name in ("terms", "vector")},
    "repeated_id": f"CASE WHEN uses AND EXISTS ({_REPEATS}) THEN id END",
    "backdated": f"coalesce({_BACKDATED}, -9e999)",
    "labels_mark": "coalesce(fingerprint, zeroblob(8))",
}
Columns = dict[str, tuple[Any, ...]]


class TenantTables:
    """One tenant's rows, for use inside a transaction. Lists are in the order of writing.

    An item has an `id`, which callers see, and a `number`, which is its row in the table of items. An event
    is a dict of `time`, `action`, `id` and `source`.
    """

    def __init__(self, database: Database, tenant: int) -> None:
        self.database, self.tenant = database, tenant

    # Reading items

    def all(self) -> list[Record]:
        return self._records("1")

    def find(self, id: str) -> Record | None:
        return next(iter(self._records("id = :id", id=id)), None)

    def at(self, number: int | np.integer) -> Record:
        return self._records("number = :number", number=int(number))[0]

    def versions(self, record: Record) -> list[Record]:
        return self._records("first_id = :first", first=record.first_id)

    def current_versions(self, number: int) -> list[int]:
        """The numbers of the current versions of the item in this row."""
        query = (
            "SELECT number FROM items WHERE tenant = :tenant AND +state = 'current' "
            "AND first_id = (SELECT first_id FROM items WHERE number = :number) ORDER BY +number"
        )
        return [number for (number,) in self._run(query, number=int(number))]

    def having(
        self,
        numbers: Iterable[int],
        states: Collection[State],
        cutoffs: Mapping[str, float],
        choices: Mapping[str, Collection[str] | None],
        created: tuple[float, float],
    ) -> Iterator[Record]:
        """Those of these items that pass, in the order of `numbers`. Only those that are taken are read.

        Args:
            states: an item must be in one of these. Whether a backdated one has expired is not tested.
            cutoffs: by tier, the last time of writing that has expired.
            choices: by a column's name, the values that it may have, or None for any.
            created: the start and the end of a period.
        """
        old = " OR ".join(["0", *["tier = ? AND written <= ?"] * len(cutoffs)])
        expired = f"content IS NOT NULL AND state != 'quarantined' AND ({old})"
        state = f"CASE WHEN {expired} THEN 'expired' ELSE state END"
        tests = [f"({state} IN ({_places(states)}) OR {_BACKDATED} IS NOT NULL)"]
        tests.append("? <= created AND created < ?")
        values = [*(each for pair in cutoffs.items() for each in pair), *states, *created]
        for column, allowed in choices.items():
            if allowed is not None:
                tests.append(f"{column} IN ({_places(allowed)})")
                values += allowed
        remaining = map(int, numbers)
        while chunk := list(islice(remaining, _CHUNK)):
            query = f"SELECT number FROM items WHERE number IN ({_places(chunk)}) AND {' AND '.join(tests)}"
            passed = {number for (number,) in self.database.execute(query, chunk + values)}
            yield from (self.at(number) for number in chunk if number in passed)

    def in_states(self, states: Collection[str], after: int = 0, back: bool = False) -> Iterator[int]:
        """The numbers of the items in these stored states, from `after` on, read as they are taken."""
        query = (
            "SELECT number FROM items WHERE tenant = :tenant AND state = :state "
            f"AND number {'<' if back else '>'} :last ORDER BY number {'DESC' * back} LIMIT {_CHUNK}"
        )

        def walk(state: str) -> Iterator[int]:
            last = after or (2**63 - 1 if back else 0)
            while rows := self._run(query, state=state, last=last).fetchall():
                yield from (number for (number,) in rows)
                (last,) = rows[-1]

        return heapq.merge(*map(walk, states), reverse=back)

    def count_states(self) -> Counter[tuple[str, str]]:
        """By tier and stored state."""
        rows = self._run("SELECT tier, state, count(*) FROM items WHERE tenant = :tenant GROUP BY 1, 2")
        return Counter({(tier, state): count for tier, state, count in rows})

    def written_by(self, tier: str, time: float) -> list[Record]:
        """The items with a text that were last written at this time or before."""
        return self._records("tier = :tier AND written <= :time AND content NOTNULL", tier=tier, time=time)

    def number_of(self, record: Record) -> int:
        return int(self._value(f"SELECT number FROM items {_ONE}", id=record.id))

    def later_corrections(self, record: Record) -> list[Record]:
        """The corrections among its versions that were written after it, and are not revoked."""
        condition = "first_id = :first AND number > :number AND supersedes IS NOT NULL AND state != 'revoked'"
        return self._records(condition, first=record.first_id, number=self.number_of(record))

    def unrevoked_from(self, source: str) -> list[Record]:
        return self._records("source = :source AND state != 'revoked'", source=source)

    def texts_of(self, numbers: Iterable[int]) -> dict[int, str]:
        """By number. It is much quicker than reading whole records."""
        return dict(self._contents("number, text", numbers).fetchall())

    def count_having(self, numbers: Iterable[int], terms: Collection[str]) -> dict[str, int]:
        """By term, how many of these items have it."""
        stored = np.sort(np.frombuffer(b"".join(map(itemgetter(0), self._contents("terms", numbers))), HASH))
        keys = np.array(list(map(term_key, terms)), HASH)
        counts = stored.searchsorted(keys | MOST_REPEATS, "right") - stored.searchsorted(keys)
        return dict(zip(terms, counts.tolist(), strict=True))

    # Following changes. Each write gives its row the tenant's next `change` number.

    def last_change(self) -> int:
        return self._value("SELECT max(change) FROM items WHERE tenant = :tenant") or 0

    def count_new(self, change: int, last: int) -> int:
        """How many of the changed items have a text, and come after the number `last`."""
        query = f"SELECT count(content) FROM {_CHANGED} AND number > :last"
        return int(self._value(query, change=change, last=last))

    def emptied_since(self, change: int) -> list[int]:
        """The numbers of the changed items that have no text."""
        rows = self._run(f"SELECT number FROM {_CHANGED} AND content IS NULL", change=change)
        return [number for (number,) in rows]

    def changed_since(self, change: int, last: int) -> Iterator[Columns]:
        """In order of writing, a few at a time. The caller has the items up to the number `last`."""
        query = (
            f"SELECT {', '.join(_MIRRORED.values())} FROM items {_JOINED} "
            f"WHERE number IN (SELECT number FROM {_CHANGED}) AND content IS NOT NULL ORDER BY number"
        )
        for columns in self._columns(query, change=change, last=last):
            yield dict(zip(_MIRRORED, columns, strict=True))

    def labels_since(self, change: int, column: str, default: object) -> Iterator[Iterable[tuple[Any, ...]]]:
        """The numbers of some changed items, and this column of their labels, or else `default`."""
        value = f"coalesce((SELECT {column} FROM labels WHERE labels.labelling = items.labelling), :default)"
        query = f"SELECT number, {value} FROM {_CHANGED} AND (:change OR labelling IS NOT NULL)"
        return self._columns(query, change=change, default=default)

    # Writing items

    def insert(self, record: Record, vector: np.ndarray | None) -> None:
        """`vector` is None for an item without a text."""
        values = self._row(record, vector)
        statement = f"INSERT INTO items (tenant, change, {', '.join(values)})"
        self._run(f"{statement} VALUES (:tenant, {_NEXT_CHANGE}, :{', :'.join(values)})", **values)

    def update(self, record: Record, **values: Any) -> None:
        """Sets some of the row's fields. `record` itself is left as it was."""
        # These never move back, or a clock that is behind would age the item.
        for name in values.keys() & {"written", "last_used"}:
            values[name] = max(values[name], getattr(record, name))
        assignments = ", ".join(f"{name} = :{name}" for name in values)
        values["id"] = record.id
        self._run(f"UPDATE items SET change = {_NEXT_CHANGE}, {assignments} {_ONE}", **values)

    def rename(self, record: Record, id: str) -> None:
        """Gives the item and its events another id."""
        for table, column in (("items", "id"), ("items", "first_id"), ("events", "id")):
            statement = f"UPDATE {table} SET {column} = :new WHERE tenant = :tenant AND {column} = :old"
            self._run(statement, new=id, old=record.id)

    def relabel(self, record: Record) -> None:
        """Replaces the item's labels with those of `record`."""
        self._zero(record, "labelling")
        self.update(record, labelling=add_labels(self.database.connection, **record.labels))

    def delete_text(self, record: Record, **values: Any) -> None:
        """Erases an item's text, vector, terms, labels and fingerprint. Its row stays, with `values`."""
        self._zero(record, *schema.TABLES)
        self.update(record, content=None, labelling=None, **values)

    def restore_text(self, record: Record, vector: np.ndarray) -> None:
        """Undoes `delete_text`: the row takes the text and every other field of `record`."""
        self.update(record, **self._row(record, vector))

    # The log, and the counts of refused texts

    def add_event(self, time: float, action: str, id: str, source: str | None = None) -> None:
        values = self.tenant, time, action, id, source
        self.database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", values)

    def events(self, id: str | None = None, action: str | None = None) -> list[dict[str, Any]]:
        """All of the tenant's events, or one item's: all of those, or those with this `action`."""
        condition = "1" if id is None else "id = :id AND (:action IS NULL OR action = :action)"
        query = f"SELECT time, action, id, source FROM events WHERE tenant = :tenant AND {condition}"
        return list(map(dict, self._run(f"{query} ORDER BY +event", id=id, action=action)))

    def count_quarantined(self, start: float, end: float) -> int:
        """How many texts entered quarantine between these times."""
        query = "SELECT count(*) FROM events WHERE tenant = :tenant AND action = 'quarantined'"
        return int(self._value(f"{query} AND time > :start AND time < :end", start=start, end=end))

    def has_events(self) -> bool:
        return bool(self._value("SELECT 1 FROM events WHERE tenant = :tenant LIMIT 1"))

    def count_refusal(self, tier: str, reason: str, count: int = 1) -> None:
        statement = (
            "INSERT INTO refusals VALUES (:tenant, :tier, :reason, :count) "
            "ON CONFLICT (tenant, tier, reason) DO UPDATE SET count = count + :count"
        )
        self._run(statement, tier=tier, reason=reason, count=count)

    def refusals(self) -> list[dict[str, Any]]:
        return list(map(dict, self._run("SELECT tier, reason, count FROM refusals WHERE tenant = :tenant")))

    # The tenant itself

    def gate(self) -> dict[str, Any]:
        """The fields of its `GateState`. Those that are absent have their defaults."""
        return json.loads(self._value("SELECT gate FROM tenants WHERE tenant = :tenant") or "{}")

    def save_gate(self, state: dict[str, Any]) -> None:
        self._run("UPDATE tenants SET gate = :gate WHERE tenant = :tenant", gate=json.dumps(state))

    def has_other_tenants(self) -> bool:
        return bool(self._value("SELECT 1 FROM tenants WHERE tenant != :tenant LIMIT 1"))

    def delete_tenant(self) -> None:
        """The file must then be rewritten, which also takes the rows that the items pointed to."""
        for table in ("items", "events", "refusals", "tenants"):
            self._run(f"DELETE FROM {table} WHERE tenant = :tenant")
        self.database.note_erasure(rewrite=True)

    def _run(self, statement: str, **parameters: Any) -> Cursor:
        return self.database.execute(statement, {"tenant": self.tenant, **parameters})

    def _records(self, condition: str, **parameters: Any) -> list[Record]:
        # The + keeps SQLite from choosing an index for the order, in place of one for the condition.
        rows = self._run(f"{_RECORDS} WHERE tenant = :tenant AND {condition} ORDER BY +number", **parameters)
        return list(map(_record, rows))

    def _value(self, query: str, **parameters: Any) -> Any:
        return self.database.value(query, {"tenant": self.tenant, **parameters})

    def _columns(self, query: str, **parameters: Any) -> Iterator[Iterable[tuple[Any, ...]]]:
        """A query's result, some rows at a time, as a tuple for each column."""
        cursor = self._run(query, **parameters)
        cursor.row_factory = None
        while rows := cursor.fetchmany(_CHUNK):
            yield zip(*rows, strict=True)

    def _contents(self, columns: str, numbers: Iterable[int]) -> Cursor:
        chosen, query = list(map(int, numbers)), f"SELECT {columns} FROM items JOIN contents USING (content)"
        return self.database.execute(f"{query} WHERE number IN ({_places(chosen)})", chosen)

    def _row(self, record: Record, vector: np.ndarray | None) -> dict[str, Any]:
        """Stores the item's text and labels, and returns its own row, which points to those."""
        values, connection = {name: getattr(record, name) for name in _COLUMNS}, self.database.connection
        if record.text is not None and vector is not None:
            values["content"] = add_content(connection, record.text, vector.astype(VECTOR).tobytes())
            values["labelling"] = add_labels(connection, **record.labels)
        return values

    def _zero(self, record: Record, *pointers: str) -> None:
        rows = self._run(f"SELECT content, labelling FROM items {_ONE}", id=record.id).fetchone()
        for pointer in pointers:
            if rows[pointer] is not None:
                zeroed = schema.zero(self.database.connection, pointer, rows[pointer])
                self.database.save_setting("zeroed", self.database.setting("zeroed", 0) + zeroed)


def _places(values: Collection[Any]) -> str:
    return ", ".join("?" * len(values))


def _record(row: Row) -> Record:
    fields = dict(zip([*STORED_FIELDS, "backdated"], row, strict=True))
    tags, metadata = fields.pop("tags"), fields.pop("metadata")
    if tags is not None:
        fields |= {"tags": tuple(json.loads(tags)), "metadata": json.loads(metadata)}
    return Record(**fields)
