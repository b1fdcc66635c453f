"""One tenant's rows of the store's file."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from sqlite3 import Cursor, Row
from typing import Any, NamedTuple

import numpy as np

from fastweights.store.items import PAUSE, STORED_FIELDS, Record, State, TierName, Trust
from fastweights.store.labels import LABELS, Condition, Indexed, index_entries, label_key, labels_of
from fastweights.store.sqlite.database import Database
from fastweights.store.sqlite.schema import index_words, prefix
from fastweights.store.text import fingerprint

VECTOR = np.dtype("<f4")
_COLUMNS = [name for name in STORED_FIELDS if name not in ("text", *LABELS)]
_NEXT_CHANGE = "(SELECT coalesce(max(change), 0) + 1 FROM items WHERE tenant = :tenant)"
_BACKDATED = (
    "(SELECT max(time) FROM events WHERE events.tenant = items.tenant AND events.id = items.id "
    "AND action = 'backdated')"
)
_COMPUTED = {"backdated": _BACKDATED, "asks": "instr(text, '?') OR instr(text, '？')"}
_JOINED = "LEFT JOIN contents USING (number) LEFT JOIN labels USING (number)"
_CHUNK = 200
_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}


class ChangedRow(NamedTuple):
    """What a `Mirror` needs of an item. `length` and `vector` are None if the item has lost its text."""

    number: int
    change: int
    id: str
    supersedes: str | None
    session: str | None
    asks: bool | None
    state: State
    tier: TierName
    trust: Trust
    source: str
    strength: float
    uses: int
    created: float
    written: float
    last_used: float
    valid_from: float | None
    valid_until: float | None
    length: int | None
    vector: bytes | None
    backdated: float | None


class TenantTables:
    """One tenant's rows, for use inside a transaction. Lists are in the order of writing.

    An item has an `id`, which callers see, and a `number`, which is its row in the items, contents and words
    tables. An event is a dict of `time`, `action`, `id` and `source`.
    """

    def __init__(self, database: Database, tenant: int) -> None:
        self.database, self.tenant = database, tenant

    # Reading items

    def all(self) -> list[Record]:
        return self._records()

    def find(self, id: str) -> Record | None:
        return next(iter(self._records("id = :id", id=id)), None)

    def at(self, number: int | np.integer) -> Record:
        return self._records("number = :number", number=int(number))[0]

    def versions(self, record: Record) -> list[Record]:
        return self._records("first_id = :first", first=record.first_id)

    def current_versions(self, number: int) -> list[int]:
        """The numbers of the current versions of the item in this row."""
        rows = self._run(
            "SELECT number FROM items WHERE tenant = :tenant AND +state = 'current' "
            "AND first_id = (SELECT first_id FROM items WHERE number = :number) ORDER BY +number",
            number=int(number),
        )
        return [number for (number,) in rows]

    def numbers(self, labels: Sequence[Condition] = ()) -> np.ndarray:
        """The numbers of the items that meet all of these conditions, in order."""
        required = [self._meeting(each) for each in labels if each.operator != "$ne"]
        found = reduce(np.intersect1d, required or [self._listed("items WHERE tenant = ?")])
        return reduce(np.setdiff1d, [self._meeting(each) for each in labels if each.operator == "$ne"], found)

    def by_label(self, name: str, numbers: np.ndarray) -> dict[int, Indexed]:
        """By number, the label `name` of those of these items that have it, in the order of its values."""
        query = "SELECT number, value FROM label_index WHERE tenant = :tenant AND name = :name ORDER BY 2, 1"
        allowed = set(numbers.tolist())
        return {number: value for number, value in self._run(query, name=name) if number in allowed}

    def having(
        self,
        numbers: np.ndarray,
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
        expired = f"fingerprint IS NOT NULL AND state != 'quarantined' AND ({old})"
        state = f"CASE WHEN {expired} THEN 'expired' ELSE state END"
        tests = [
            f"({state} IN ({_places(states)}) OR {_BACKDATED} IS NOT NULL) AND ? <= created AND created < ?"
        ]
        values = [*(each for pair in cutoffs.items() for each in pair), *states, *created]
        for column, allowed in choices.items():
            if allowed is not None:
                tests.append(f"{column} IN ({_places(allowed)})")
                values += allowed
        for start in range(0, len(numbers), _CHUNK):
            chunk = numbers[start : start + _CHUNK].tolist()
            query = f"SELECT number FROM items WHERE number IN ({_places(chunk)}) AND {' AND '.join(tests)}"
            passed = {number for (number,) in self.database.execute(query, chunk + values)}
            yield from (self.at(number) for number in chunk if number in passed)

    def in_states(self, states: Collection[str]) -> np.ndarray:
        return self._listed(f"items WHERE tenant = ? AND state IN ({_places(states)})", *states)

    def count_states(self) -> Counter[tuple[str, str]]:
        """By tier and stored state."""
        rows = self._run("SELECT tier, state, count(*) FROM items WHERE tenant = :tenant GROUP BY 1, 2")
        return Counter({(tier, state): count for tier, state, count in rows})

    def written_by(self, tier: str, time: float) -> list[Record]:
        """The items with a text that were last written at this time or before."""
        return self._records("tier = :tier AND written <= :time AND text IS NOT NULL", tier=tier, time=time)

    def number_of(self, record: Record) -> int:
        query = "SELECT number FROM items WHERE tenant = ? AND id = ?"
        return int(self.database.value(query, self.tenant, record.id))

    def later_corrections(self, record: Record) -> list[Record]:
        """The corrections among its versions that were written after it, and are not revoked."""
        return self._records(
            "first_id = :first AND number > :number AND supersedes IS NOT NULL AND state != 'revoked'",
            first=record.first_id,
            number=self.number_of(record),
        )

    def unrevoked_from(self, source: str) -> list[Record]:
        return self._records("source = :source AND state != 'revoked'", source=source)

    def with_fingerprint(self, mark: bytes) -> list[Record]:
        return self._records("fingerprint = :mark", mark=mark)

    def like(self, record: Record, source: str | None, near: float | None) -> Iterator[Record]:
        """The current and quarantined items with the fingerprint of `record`, each read when it is taken.

        Any `source` must be theirs, and episodic ones must have been said within a pause of any time `near`.
        """
        numbers = self._listed(
            "items INDEXED BY items_by_fingerprint WHERE tenant = ? AND fingerprint = ? "
            "AND state != 'superseded' AND coalesce(source = ?, 1) "
            "AND (tier != 'episodic' OR coalesce(abs(created - ?) <= ?, 1))",
            fingerprint_of(record),
            source,
            near,
            PAUSE,
        )
        return map(self.at, numbers)

    def changed_since(self, change: int) -> list[ChangedRow]:
        columns = ", ".join(_COMPUTED.get(name, name) for name in ChangedRow._fields)
        rows = self._run(
            f"SELECT {columns} FROM items INDEXED BY items_by_change {_JOINED} "
            "WHERE tenant = :tenant AND change > :change",
            change=change,
        )
        return sorted(map(ChangedRow._make, rows), key=lambda row: row.number)

    # Writing items

    def insert(self, record: Record, vector: np.ndarray | None) -> None:
        """`vector` is None for an item without a text."""
        number = self._run(
            f"INSERT INTO items (tenant, change, fingerprint, {', '.join(_COLUMNS)}) "
            f"VALUES (:tenant, {_NEXT_CHANGE}, :fingerprint, :{', :'.join(_COLUMNS)})",
            fingerprint=record.text and fingerprint_of(record),
            **vars(record),
        ).lastrowid
        if number and record.text is not None and vector is not None:
            self._put_text(number, record, vector)

    def update(self, record: Record, **values: Any) -> None:
        """Sets some of the row's fields. `record` itself is left as it was."""
        # These never move back, or a clock that is behind would age the item.
        for name in values.keys() & {"written", "last_used"}:
            values[name] = max(values[name], getattr(record, name))
        assignments = ", ".join(f"{name} = :{name}" for name in values)
        self._run(
            f"UPDATE items SET change = {_NEXT_CHANGE}, {assignments} WHERE tenant = :tenant AND id = :id",
            id=record.id,
            **values,
        )

    def move(self, record: Record, state: State, **values: Any) -> None:
        """Changes the state of an item that keeps its text, and indexes it under the new state."""
        self.update(record, state=state, **values)
        index_words(
            self.database.execute, self.number_of(record), prefix(self.tenant, state), record.text or ""
        )

    def rename(self, record: Record, id: str) -> None:
        """Gives the item and its events another id."""
        for table, column in (("items", "id"), ("items", "first_id"), ("events", "id")):
            statement = f"UPDATE {table} SET {column} = :new WHERE tenant = :tenant AND {column} = :old"
            self._run(statement, new=id, old=record.id)

    def relabel(self, record: Record) -> None:
        """Replaces the item's labels with those of `record`."""
        self._delete_labels(number := self.number_of(record))
        self._put_labels(number, record)
        self.update(record, fingerprint=fingerprint_of(record))

    def delete_text(self, record: Record, **values: Any) -> None:
        """Deletes an item's text, vector, terms, labels and fingerprint. Its row stays, with `values`."""
        number = self.number_of(record)
        for table in ("contents", "words"):
            self._run(f"DELETE FROM {table} WHERE rowid = :number", number=number)
        self._delete_labels(number)
        self.update(record, fingerprint=None, **values)

    def restore_text(self, record: Record, vector: np.ndarray) -> None:
        """Undoes `delete_text`: the row takes the text and every other field of `record`."""
        values = {name: getattr(record, name) for name in _COLUMNS if name != "id"}
        self.update(record, fingerprint=fingerprint_of(record), **values)
        self._put_text(self.number_of(record), record, vector)

    # The word index

    def postings(self, term: str, state: State, most: int) -> np.ndarray | None:
        """An item's number for each occurrence of `term` in this state, or None if there are over `most`."""
        ((count, numbers),) = self.database.execute(
            "SELECT count(*), group_concat(doc) FROM (SELECT doc FROM postings WHERE term = ? LIMIT ?)",
            (prefix(self.tenant, state) + term, most + 1),
        )
        return None if count > most else np.fromstring(numbers or "", np.int64, sep=",")

    def texts_of(self, numbers: Iterable[int]) -> dict[int, str]:
        """By number. It is much quicker than reading whole records."""
        chosen = list(map(int, numbers))
        query = f"SELECT number, text FROM contents WHERE number IN ({_places(chosen)})"
        return dict(self.database.execute(query, chosen).fetchall())

    def terms_of(self, numbers: Iterable[int]) -> list[set[str]]:
        """The terms of each of these items, which must be current."""
        chosen = list(map(int, numbers))
        rows = self.database.execute(f"SELECT terms FROM words WHERE rowid IN ({_places(chosen)})", chosen)
        return [set(f" {stored}".split(f" {prefix(self.tenant, 'current')}")[1:]) for (stored,) in rows]

    # The log, and the counts of refused texts

    def add_event(self, *, time: float, action: str, id: str, source: str | None) -> None:
        statement = "INSERT INTO events VALUES (NULL, :tenant, :time, :action, :id, :source)"
        self._run(statement, time=time, action=action, id=id, source=source)

    def events(self) -> list[dict[str, Any]]:
        return self._events()

    def events_of(self, id: str, action: str | None = None) -> list[dict[str, Any]]:
        """One item's events: all of them, or those with this `action`."""
        return self._events("id = :id AND (:action IS NULL OR action = :action)", id=id, action=action)

    def count_quarantined(self, start: float, end: float) -> int:
        """How many texts entered quarantine between these times."""
        condition = "action = 'quarantined' AND time > :start AND time < :end"
        return len(self._events(condition, start=start, end=end))

    def has_events(self) -> bool:
        return bool(self._run("SELECT 1 FROM events WHERE tenant = :tenant LIMIT 1").fetchall())

    def count_refusal(self, tier: str, reason: str, count: int = 1) -> None:
        self._run(
            "INSERT INTO refusals VALUES (:tenant, :tier, :reason, :count) "
            "ON CONFLICT (tenant, tier, reason) DO UPDATE SET count = count + :count",
            tier=tier,
            reason=reason,
            count=count,
        )

    def refusals(self) -> list[dict[str, Any]]:
        return list(map(dict, self._run("SELECT tier, reason, count FROM refusals WHERE tenant = :tenant")))

    # The tenant itself

    def gate(self) -> dict[str, Any]:
        """The fields of its `GateState`. Those that are absent have their defaults."""
        stored = self.database.value("SELECT gate FROM tenants WHERE tenant = ?", self.tenant)
        return json.loads(stored or "{}")

    def save_gate(self, state: dict[str, Any]) -> None:
        self._run("UPDATE tenants SET gate = :gate WHERE tenant = :tenant", gate=json.dumps(state))

    def has_other_tenants(self) -> bool:
        return bool(self._run("SELECT 1 FROM tenants WHERE tenant != :tenant LIMIT 1").fetchall())

    def delete_tenant(self) -> None:
        for table in ("contents", "words", "labels"):
            self._run(f"DELETE FROM {table} WHERE rowid IN (SELECT number FROM items WHERE tenant = :tenant)")
        for table in ("items", "label_index", "events", "refusals", "tenants"):
            self._run(f"DELETE FROM {table} WHERE tenant = :tenant")

    def _run(self, statement: str, **parameters: Any) -> Cursor:
        return self.database.execute(statement, {"tenant": self.tenant, **parameters})

    def _records(self, condition: str = "1", **parameters: Any) -> list[Record]:
        # The + keeps SQLite from choosing an index for the order, in place of one for the condition.
        rows = self._run(
            f"SELECT {', '.join(STORED_FIELDS)}, {_BACKDATED} AS backdated FROM items {_JOINED} "
            f"WHERE tenant = :tenant AND {condition} ORDER BY +number",
            **parameters,
        )
        return list(map(_record, rows))

    def _events(self, condition: str = "1", **parameters: Any) -> list[dict[str, Any]]:
        query = f"SELECT time, action, id, source FROM events WHERE tenant = :tenant AND {condition}"
        return list(map(dict, self._run(f"{query} ORDER BY +event", **parameters)))

    def _meeting(self, condition: Condition) -> np.ndarray:
        """For "$ne", the numbers of the items that have the value, and so fail."""
        name, operator, values = condition
        if operator in _COMPARISONS:
            # SQLite would put every number below every text.
            kinds = "'text'" if isinstance(values[0], str) else "'integer', 'real'"
            test, values = f"value {_COMPARISONS[operator]} ? AND typeof(value) IN ({kinds})", values[:1]
        else:
            test = f"value IN ({_places(values)})"
        return self._listed(f"label_index WHERE tenant = ? AND name = ? AND {test}", name, *values)

    def _listed(self, rows: str, *parameters: Any) -> np.ndarray:
        numbers = self.database.value(f"SELECT group_concat(number) FROM {rows}", self.tenant, *parameters)
        return np.sort(np.fromstring(numbers or "", np.int64, sep=","))

    def _put_text(self, number: int, record: Record, vector: np.ndarray) -> None:
        length = index_words(
            self.database.execute, number, prefix(self.tenant, record.state), record.text or ""
        )
        content = (number, length, record.text, vector.astype(VECTOR).tobytes())
        self.database.execute("INSERT INTO contents VALUES (?, ?, ?, ?)", content)
        self._put_labels(number, record)

    def _put_labels(self, number: int, record: Record) -> None:
        if entries := index_entries(record.session, record.tags, record.metadata):
            tags, metadata = (json.dumps(each, ensure_ascii=False) for each in (record.tags, record.metadata))
            self.database.execute(
                "INSERT INTO labels VALUES (?, ?, ?, ?)", (number, record.session, tags, metadata)
            )
        for entry in entries:
            self.database.execute(
                "INSERT INTO label_index VALUES (?, ?, ?, ?)", (number, self.tenant, *entry)
            )

    def _delete_labels(self, number: int) -> None:
        for table in ("labels", "label_index"):
            self._run(f"DELETE FROM {table} WHERE number = :number", number=number)


def _places(values: Collection[Any]) -> str:
    return ", ".join("?" * len(values))


def fingerprint_of(record: Record) -> bytes:
    return fingerprint(record.text or "", label_key(**labels_of(record)))


def _record(row: Row) -> Record:
    tags, metadata = tuple(json.loads(row["tags"] or "[]")), json.loads(row["metadata"] or "{}")
    fields: dict[str, Any] = {**row, "tags": tags, "metadata": metadata}
    return Record(**fields)
