"""The store's SQLite file. All of the store's SQL is here, behind named methods.

`Database` is the connection: it opens the file, runs transactions, turns SQLite's errors into messages with a
remedy, and *scrubs* the file, which rewrites it so that deleted text is gone from its bytes. `TenantTables`
reads and writes one tenant's rows. Neither decides what is kept. docs/formats.md describes the tables.
"""

import json
import os
import sqlite3
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import printable
from fastweights.store.items import STORED_FIELDS, Record, State, TierName, Trust
from fastweights.store.text import fingerprint, item_terms, terms

_APPLICATION_ID = int.from_bytes(b"fwAM")
_SCHEMA_VERSION = 1

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_SCHEMA_VERSION};

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- Numbers are never used again, so no process can take its copy of an erased tenant for a new one.
CREATE TABLE tenants (
    tenant INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    gate TEXT NOT NULL
);

-- An item that is gone keeps this row, without its fingerprint.
CREATE TABLE items (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant INTEGER NOT NULL,
    change INTEGER NOT NULL,
    id TEXT NOT NULL,
    first_id TEXT NOT NULL,
    supersedes TEXT,
    tier TEXT NOT NULL,
    source TEXT NOT NULL,
    trust TEXT NOT NULL,
    state TEXT NOT NULL,
    surprise REAL NOT NULL,
    strength REAL NOT NULL,
    uses INTEGER NOT NULL,
    created REAL NOT NULL,
    written REAL NOT NULL,
    last_used REAL NOT NULL,
    valid_from REAL,
    valid_until REAL,
    fingerprint BLOB
);
CREATE UNIQUE INDEX items_by_id ON items (tenant, id);
CREATE INDEX items_by_change ON items (tenant, change);
CREATE INDEX items_by_first_id ON items (tenant, first_id);
CREATE INDEX items_by_fingerprint ON items (tenant, fingerprint);

CREATE TABLE contents (
    number INTEGER PRIMARY KEY,
    length INTEGER NOT NULL,
    text TEXT NOT NULL,
    vector BLOB NOT NULL
);

CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = ascii, columnsize = 0);
CREATE VIRTUAL TABLE postings USING fts5vocab (words, instance);

CREATE TABLE events (
    event INTEGER PRIMARY KEY,
    tenant INTEGER NOT NULL,
    time REAL NOT NULL,
    action TEXT NOT NULL,
    id TEXT NOT NULL,
    source TEXT
);
CREATE INDEX events_by_id ON events (tenant, id);
CREATE INDEX quarantined_by_time ON events (tenant, time) WHERE action = 'quarantined';

-- Refused texts are only counted, so that a flood of them cannot fill the file.
CREATE TABLE refusals (
    tenant INTEGER NOT NULL,
    tier TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (tenant, tier, reason)
);
"""


# The connection


# How many seconds to wait for another process's lock. Opening a store waits less when it finishes an earlier
# erasure, as this caller did not ask for that.
_PATIENCE, _OPENING_PATIENCE = 120.0, 1.0
_OLDEST_SQLITE = (3, 24)  # for ON CONFLICT
_REMEDIES = {
    sqlite3.SQLITE_NOTADB: "is not a fastweights store; choose another file",
    sqlite3.SQLITE_CORRUPT: "is damaged; restore it from a copy or an export",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check the path and its permissions",
    sqlite3.SQLITE_READONLY: "is read-only; check its permissions, and its folder's",
}
_TEMPORARY_FAULTS = {
    sqlite3.SQLITE_BUSY: "is held by another program; close that one, and try again",
    sqlite3.SQLITE_FULL: "cannot grow; free some disk space",
    sqlite3.SQLITE_IOERR: "cannot be read or written; check the disk and its free space",
}
# How opening fails when the journal's files cannot be made.
_NO_JOURNAL = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_PRAGMAS = (
    # A write is on the disk before it is acknowledged. On macOS only a full sync goes that far.
    "synchronous = FULL",
    "fullfsync = ON",
    "checkpoint_fullfsync = ON",
    # Deleted text must not survive in a freed page or a temporary file.
    "secure_delete = ON",
    "temp_store = MEMORY",
    "trusted_schema = OFF",
)


class ReadOnly(InputError):
    """A write to a store that can only be read."""


class UnfinishedErasure(RuntimeWarning):
    """Erased text can no longer be recalled, but is still in the file's bytes."""


class Database:
    """One connection to a store's file. Threads share it, under `lock`. `name` is the path, for messages.

    In WAL mode even a reader must create the journal's files (-wal and -shm), which hold the locks. Where it
    cannot, as in a read-only folder or on a full disk, this opens a *snapshot*: it reads without locks, and
    checks after each transaction that the file has not changed.
    """

    def __init__(self, path: Path) -> None:
        _check_sqlite()
        self.path, self.name = Path(os.path.realpath(path)), printable(str(path))
        self.lock, self._closed = RLock(), False
        self._journal = Path(f"{self.path}-wal")
        self._snapshot: list[tuple[int, ...]] | None = None
        self._obstacle = sqlite3.SQLITE_READONLY  # why it is a snapshot
        with self._using():
            self._connection = self._connect()
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._connection.close()

    def execute(self, statement: str, parameters: Any = ()) -> sqlite3.Cursor:
        return self._connection.execute(statement, parameters)

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        """Commits if the block ends normally, and otherwise rolls back."""
        with self._using():
            # The obstacle may have gone, or the snapshot may be out of date.
            if self._snapshot and (write or self._snapshot != self._signature()):
                self._connection.close()
                self._connection = self._connect()
            if self._snapshot and write:
                raise self._explained(self._obstacle)
            try:
                self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield
                self._connection.commit()
            finally:
                self._connection.rollback()
                if self._snapshot and self._snapshot[0] != self._signature()[0]:
                    raise Unavailable(f"another program changed {self.name} while it was read; try again")

    def copy_from(self, file: Path) -> None:
        """Takes the content of `file`, which must never be changed in place, as it is read without locks."""
        with self._using(), closing(_connection(file.absolute(), "mode=ro&immutable=1")) as source:
            source.backup(self._connection)
            if self._is_new() or self.value("PRAGMA quick_check") != "ok":
                raise self._explained(sqlite3.SQLITE_CORRUPT)

    def copy_to(self, file: Path) -> None:
        """Writes the whole store to `file`, which must be new."""
        with self._using(), closing(_connection(file.absolute(), "mode=rwc", "journal_mode = OFF")) as target:
            self._connection.backup(target)

    def changes(self) -> int:
        """How many rows this connection has written, counting those that were rolled back."""
        with self._using():
            return self._connection.total_changes

    def value(self, query: str, *parameters: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def setting(self, name: str, default: Any = None) -> Any:
        stored = self.value("SELECT value FROM settings WHERE name = ?", name)
        return default if stored is None else json.loads(stored)

    def save_setting(self, name: str, value: Any) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def tenant_names(self) -> list[str]:
        return [name for (name,) in self.execute("SELECT name FROM tenants ORDER BY name")]

    def tenant_number(self, name: str, create: bool) -> int:
        """The tenant's key in the tables. If there is no such tenant, it is 0, which no row has."""
        number = self.value("SELECT tenant FROM tenants WHERE name = ?", name)
        if create and not number:
            number = self.execute("INSERT INTO tenants VALUES (NULL, ?, '{}')", (name,)).lastrowid
        return number or 0

    def note_erasure(self) -> None:
        """Records that a scrub is due. Call it in the transaction that deletes, in case of a kill."""
        self.save_setting("erasures", self.setting("erasures", 0) + 1)

    def needs_scrub(self) -> bool:
        return bool(self.setting("erasures", 0) > self.setting("scrubbed", 0))

    def scrub(self) -> None:
        """Rewrites the file, if an erasure is due. Call it outside a transaction.

        Deleting a row is not enough: its text lingers in the word index's old segments, in unused parts of
        pages, and in the journal.
        """
        with self.transaction(write=False):
            if not self.needs_scrub():
                return
        try:
            self._rewrite()
        except (Unavailable, ReadOnly, MemoryError) as error:
            # A failed rewrite leaves a journal that fills the disk, so free that space.
            with suppress(Unavailable, ReadOnly), self._waiting(0):
                self.value("PRAGMA wal_checkpoint(TRUNCATE)")
            cause = str(error) or f"{self.name} does not fit in memory; free some"
            raise Unavailable(
                f"an erasure is unfinished, so erased text is hidden but still in the file's bytes: {cause}. "
                "Opening the store again finishes it"
            ) from error

    def resume_scrub(self) -> None:
        """Finishes an erasure that was killed or had no room, or warns that it still cannot."""
        try:
            with self._waiting(_OPENING_PATIENCE):
                self.scrub()
        except Unavailable as error:
            warnings.warn(str(error), UnfinishedErasure, stacklevel=3)

    def _rewrite(self) -> None:
        with self.transaction(write=True):
            erasures = self.setting("erasures", 0)
            self.execute("INSERT INTO words (words) VALUES ('rebuild')")
        with self._using():
            self.execute("VACUUM")
            patience = self.value("PRAGMA busy_timeout") / 1000
            if not _eventually(lambda: not self.value("PRAGMA wal_checkpoint(TRUNCATE)"), patience):
                raise Unavailable(f"another program is reading {self.name}; close that one")
        with self.transaction(write=True):
            self.save_setting("scrubbed", max(erasures, self.setting("scrubbed", 0)))

    def _connect(self) -> sqlite3.Connection:
        self._obstacle = sqlite3.SQLITE_READONLY
        # SQLite would leave read-only journals beside a read-only file, and they would block later writes.
        has_journals = self._journal.exists() and Path(f"{self.path}-shm").exists()
        if not self.path.is_file() or os.access(self.path, os.W_OK) or has_journals:
            try:
                connection, self._snapshot = _connection(self.path, "mode=rwc"), None
                return connection
            except sqlite3.DatabaseError as error:
                if _primary_code(error) not in _NO_JOURNAL or not self.path.is_file():
                    raise
                self._obstacle = _primary_code(error)
        self._snapshot = self._signature()
        if self._journal.exists() and self._journal.stat().st_size:
            # The journal holds the latest writes. With these options, SQLite reads it without an -shm file.
            system = "win32" if os.name == "nt" else "unix"
            return _connection(self.path, f"mode=ro&vfs={system}-none", "locking_mode = EXCLUSIVE")
        return _connection(self.path, "mode=ro&immutable=1")

    def _signature(self) -> list[tuple[int, ...]]:
        """The inode, size and modification time of the file, and then of its journal."""
        found: list[tuple[int, ...]] = [(), ()]
        for place, file in enumerate((self.path, self._journal)):
            with suppress(FileNotFoundError):
                found[place] = ((status := file.stat()).st_ino, status.st_size, status.st_mtime_ns)
        return found

    def _prepare(self) -> None:
        with self.transaction(write=False):
            is_new = self._is_new()
        if not _eventually(self._use_wal, _PATIENCE):
            raise self._explained(sqlite3.SQLITE_BUSY)
        if is_new:
            with self.transaction(write=True):
                for statement in _SCHEMA.split(";") if self._is_new() else ():
                    self.execute(statement)

    def _is_new(self) -> bool:
        if self.value("PRAGMA application_id") == _APPLICATION_ID:
            if self.value("PRAGMA user_version") > _SCHEMA_VERSION:
                raise InputError(
                    f"{self.name} has a newer schema than {_SCHEMA_VERSION}; upgrade fastweights"
                )
            return False
        # SQLite takes a file of one byte for an empty one.
        if (
            self.value("PRAGMA application_id")
            or self.value("SELECT 1 FROM sqlite_master")
            or self._is_byte()
        ):
            raise self._explained(sqlite3.SQLITE_NOTADB)
        return True

    def _is_byte(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == 1

    def _use_wal(self) -> bool:
        """Switches to WAL mode. Returns False if the file was busy, and the call should be repeated."""
        try:
            if not self._snapshot:
                self.value("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            # SQLite does not wait here when two processes make a file at once.
            if _primary_code(error) == sqlite3.SQLITE_BUSY:
                return False
            # A read-only copy that is not in WAL mode can be read as it is.
            if _primary_code(error) not in _NO_JOURNAL:
                raise
        return True

    @contextmanager
    def _waiting(self, patience: float) -> Iterator[None]:
        """Within the block, waits at most `patience` seconds for other processes' locks."""
        with self._using():
            before = self.value("PRAGMA busy_timeout")
            self.execute(f"PRAGMA busy_timeout = {min(before, int(1000 * patience))}")
            try:
                yield
            finally:
                self.execute(f"PRAGMA busy_timeout = {before}")

    @contextmanager
    def _using(self) -> Iterator[None]:
        """Holds the lock, and turns SQLite's errors into messages with a remedy."""
        with self.lock:
            if self._closed:
                raise ValueError("this store is closed; open its file again")
            try:
                yield
            except sqlite3.DatabaseError as error:
                if (code := _primary_code(error)) in _REMEDIES | _TEMPORARY_FAULTS:
                    raise self._explained(code) from error
                raise

    def _explained(self, code: int) -> Exception:
        if code in _TEMPORARY_FAULTS:
            return Unavailable(f"{self.name} {_TEMPORARY_FAULTS[code]}")
        if code == sqlite3.SQLITE_READONLY or (code == sqlite3.SQLITE_CANTOPEN and self._is_readable()):
            return ReadOnly(f"{self.name} {_REMEDIES[sqlite3.SQLITE_READONLY]}")
        return InputError(f"{self.name} {_REMEDIES[code]}")

    def _is_readable(self) -> bool:
        return self.path.is_file() and os.access(self.path, os.R_OK)


def _connection(path: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    address = f"{path.as_uri()}?{options}" if path.name != ":memory:" else path.name
    connection = sqlite3.connect(address, _PATIENCE, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.row_factory = sqlite3.Row
        for pragma in (*pragmas, *_PRAGMAS, "schema_version"):  # The last one makes it read the file.
            connection.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def _check_sqlite() -> None:
    with closing(sqlite3.connect(":memory:")) as probe, suppress(sqlite3.OperationalError):
        probe.execute("CREATE VIRTUAL TABLE words USING fts5 (terms)")
        if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
            return
    raise InputError(
        f"the store needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, with FTS5, and this "
        f"Python has {sqlite3.sqlite_version}; use a Python with such a build"
    )


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _eventually(succeeds: Callable[[], bool], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not succeeds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


# One tenant's rows

VECTOR = np.dtype("<f4")
_COLUMNS = [name for name in STORED_FIELDS if name != "text"]
_NEXT_CHANGE = "(SELECT coalesce(max(change), 0) + 1 FROM items WHERE tenant = :tenant)"
_BACKDATED = (
    "(SELECT max(time) FROM events WHERE events.tenant = items.tenant AND events.id = items.id "
    "AND action = 'backdated') AS backdated"
)
# How often a term is indexed for one item. BM25 gives little for more, and without a limit one text could
# make a term look too frequent to search for.
_MOST_REPEATS = 3


class ChangedRow(NamedTuple):
    """What a `Mirror` needs of an item. `length` and `vector` are None if the item has lost its text."""

    number: int
    change: int
    id: str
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

    def later_corrections(self, record: Record) -> list[Record]:
        """The corrections among its versions that were written after it, and are not revoked."""
        return self._records(
            "first_id = :first AND number > :number AND supersedes IS NOT NULL AND state != 'revoked'",
            first=record.first_id,
            number=self._number(record),
        )

    def unrevoked_from(self, source: str) -> list[Record]:
        return self._records("source = :source AND state != 'revoked'", source=source)

    def with_fingerprint(self, mark: bytes, *, superseded_too: bool) -> list[Record]:
        condition = "fingerprint = :mark AND (:superseded_too OR state != 'superseded')"
        return self._records(condition, mark=mark, superseded_too=superseded_too)

    def changed_since(self, change: int) -> list[ChangedRow]:
        columns = ", ".join(_BACKDATED if name == "backdated" else name for name in ChangedRow._fields)
        rows = self._run(
            f"SELECT {columns} FROM items INDEXED BY items_by_change LEFT JOIN contents USING (number) "
            "WHERE tenant = :tenant AND change > :change",
            change=change,
        )
        return sorted(map(ChangedRow._make, rows), key=lambda row: row.number)

    # Writing items

    def insert(self, record: Record, vector: np.ndarray | None, *, dated: bool = True) -> None:
        """`vector` is None for an item without a text. A `dated` item is also found by its month and year."""
        number = self._run(
            f"INSERT INTO items (tenant, change, fingerprint, {', '.join(_COLUMNS)}) "
            f"VALUES (:tenant, {_NEXT_CHANGE}, :fingerprint, :{', :'.join(_COLUMNS)})",
            fingerprint=record.text and fingerprint(record.text),
            **vars(record),
        ).lastrowid
        if number and record.text is not None and vector is not None:
            self._put_text(number, record, vector, dated)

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
        self._index(self._number(record), item_terms(record.text or "", record.created), state)

    def delete_text(self, record: Record, **values: Any) -> None:
        """Deletes an item's text, vector, terms and fingerprint. Its row stays, with these `values`."""
        number = self._number(record)
        for table in ("contents", "words"):
            self._run(f"DELETE FROM {table} WHERE rowid = :number", number=number)
        self.update(record, fingerprint=None, **values)

    def restore_text(self, record: Record, vector: np.ndarray) -> None:
        """Undoes `delete_text`: the row takes the text and every other field of `record`."""
        values = {name: getattr(record, name) for name in _COLUMNS if name != "id"}
        self.update(record, fingerprint=fingerprint(record.text or ""), **values)
        self._put_text(self._number(record), record, vector)

    # The word index
    #
    # A term is stored with a prefix of its tenant's number and its item's state: "7cwhale" is "whale" in a
    # current item of tenant 7. So a search reads only postings that it may see, and neither another tenant
    # nor the quarantine can make a term look frequent.

    def postings(self, term: str, states: Iterable[State], most: int) -> np.ndarray | None:
        """An item's number for each occurrence of `term`, or None if one of `states` has over `most`."""
        found = []
        for state in states:
            ((count, numbers),) = self.database.execute(
                "SELECT count(*), group_concat(doc) FROM (SELECT doc FROM postings WHERE term = ? LIMIT ?)",
                (self._prefix(state) + term, most + 1),
            )
            if count > most:
                return None
            found.append(np.fromstring(numbers or "", np.int64, sep=","))
        return np.concatenate(found)

    def terms_of(self, numbers: Iterable[int]) -> list[set[str]]:
        """The terms of each of these items, which must be current."""
        chosen = list(map(int, numbers))
        places = ", ".join("?" * len(chosen))
        rows = self.database.execute(f"SELECT terms FROM words WHERE rowid IN ({places})", chosen)
        return [set(f" {stored}".split(f" {self._prefix('current')}")[1:]) for (stored,) in rows]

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
        for table in ("contents", "words"):
            self._run(f"DELETE FROM {table} WHERE rowid IN (SELECT number FROM items WHERE tenant = :tenant)")
        for table in ("items", "events", "refusals", "tenants"):
            self._run(f"DELETE FROM {table} WHERE tenant = :tenant")

    def _run(self, statement: str, **parameters: Any) -> sqlite3.Cursor:
        return self.database.execute(statement, {"tenant": self.tenant, **parameters})

    def _records(self, condition: str = "1", **parameters: Any) -> list[Record]:
        # The + keeps SQLite from choosing an index for the order, in place of one for the condition.
        rows = self._run(
            f"SELECT text, {', '.join(_COLUMNS)}, {_BACKDATED} FROM items LEFT JOIN contents USING (number) "
            f"WHERE tenant = :tenant AND {condition} ORDER BY +number",
            **parameters,
        )
        return [Record(**row) for row in rows]

    def _events(self, condition: str = "1", **parameters: Any) -> list[dict[str, Any]]:
        query = f"SELECT time, action, id, source FROM events WHERE tenant = :tenant AND {condition}"
        return list(map(dict, self._run(f"{query} ORDER BY +event", **parameters)))

    def _number(self, record: Record) -> int:
        query = "SELECT number FROM items WHERE tenant = ? AND id = ?"
        return int(self.database.value(query, self.tenant, record.id))

    def _put_text(self, number: int, record: Record, vector: np.ndarray, dated: bool = True) -> None:
        words = item_terms(record.text or "", record.created) if dated else terms(record.text or "")
        content = (number, len(words), record.text, vector.astype(VECTOR).tobytes())
        self.database.execute("INSERT INTO contents VALUES (?, ?, ?, ?)", content)
        self._index(number, words, record.state)

    def _index(self, number: int, words: list[str], state: State) -> None:
        counts, prefix = Counter(words), self._prefix(state)
        stored = [prefix + term for term, count in counts.items() for _ in range(min(count, _MOST_REPEATS))]
        self.database.execute("REPLACE INTO words (rowid, terms) VALUES (?, ?)", (number, " ".join(stored)))

    def _prefix(self, state: State) -> str:
        return f"{self.tenant}{state[0]}"
