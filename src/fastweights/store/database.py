"""The SQLite file: opening it, transactions, and taking erased text out of its bytes."""

import json
import os
import sqlite3
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any

from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import printable
from fastweights.store.schema import APPLICATION_ID, SCHEMA, SCHEMA_VERSION

_PATIENCE = 120.0  # seconds, for another process's write or erasure
_OPENING_PATIENCE = 1.0  # for an erasure that this caller did not ask for
_OLDEST_SQLITE = (3, 24)  # for ON CONFLICT
_REMEDIES = {
    sqlite3.SQLITE_NOTADB: "is not a fastweights store; choose another file",
    sqlite3.SQLITE_CORRUPT: "is damaged; restore it from a copy or an export",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check the path and its permissions",
    sqlite3.SQLITE_READONLY: "is read-only; check its permissions, and its folder's",
}
_PASSING_TROUBLES = {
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
    # Neither a freed page nor a temporary file holds text.
    "secure_delete = ON",
    "temp_store = MEMORY",
    "trusted_schema = OFF",
)


class ReadOnly(InputError):
    """A write to a store that can only be read."""


class UnfinishedErasure(RuntimeWarning):
    """Erased text can no longer be recalled, but is still in the file's bytes."""


class Database:
    """One connection. Threads take turns at it. `name` is the path, for messages.

    Even a reader needs to make the journal's files, which hold the locks. Where it cannot, as in a read-only
    folder or on a full disk, it reads a snapshot: the file without locks, as long as it does not change.
    """

    def __init__(self, path: Path) -> None:
        _check_sqlite()
        self.path, self.name = Path(os.path.realpath(path)), printable(str(path))
        self.turn, self._closed = RLock(), False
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
        with self.turn:
            self._closed = True
            self._connection.close()

    def execute(self, statement: str, parameters: Any = ()) -> sqlite3.Cursor:
        return self._connection.execute(statement, parameters)

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        with self._using():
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

    def set(self, name: str, value: Any) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def note_erasure(self) -> None:
        """Call it in the transaction that deletes. If the process is killed, the next one scrubs."""
        self.set("erasures", self.setting("erasures", 0) + 1)

    def needs_scrub(self) -> bool:
        return bool(self.setting("erasures", 0) > self.setting("scrubbed", 0))

    def scrub(self) -> None:
        """Deleted text lingers in the index's old segments, in unused parts of pages, and in the journal."""
        with self.transaction(write=False):
            if not self.needs_scrub():
                return
        try:
            self._rewrite()
        except (Unavailable, ReadOnly, MemoryError) as error:
            # A rewrite that failed leaves a journal which takes all the room that there was.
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
            self.set("scrubbed", max(erasures, self.setting("scrubbed", 0)))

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
            # It holds the latest writes. In this mode, SQLite keeps the journal's index in its own memory.
            system = "win32" if os.name == "nt" else "unix"
            return _connection(self.path, f"mode=ro&vfs={system}-none", "locking_mode = EXCLUSIVE")
        return _connection(self.path, "mode=ro&immutable=1")

    def _signature(self) -> list[tuple[int, ...]]:
        """Of the file, and then of its journal."""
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
                for statement in SCHEMA.split(";") if self._is_new() else ():
                    self.execute(statement)

    def _is_new(self) -> bool:
        if self.value("PRAGMA application_id") == APPLICATION_ID:
            if self.value("PRAGMA user_version") > SCHEMA_VERSION:
                raise InputError(f"{self.name} has a newer schema than {SCHEMA_VERSION}; upgrade fastweights")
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
        try:
            if not self._snapshot:
                self.value("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            # SQLite does not wait here when two processes make a file at once.
            if _primary_code(error) == sqlite3.SQLITE_BUSY:
                return False
            # A copy in another mode can be read as it is.
            if _primary_code(error) not in _NO_JOURNAL:
                raise
        return True

    @contextmanager
    def _waiting(self, patience: float) -> Iterator[None]:
        """A shorter wait for other processes."""
        with self._using():
            before = self.value("PRAGMA busy_timeout")
            self.execute(f"PRAGMA busy_timeout = {min(before, int(1000 * patience))}")
            try:
                yield
            finally:
                self.execute(f"PRAGMA busy_timeout = {before}")

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self.turn:
            if self._closed:
                raise ValueError("this store is closed; open its file again")
            try:
                yield
            except sqlite3.DatabaseError as error:
                if (code := _primary_code(error)) in _REMEDIES | _PASSING_TROUBLES:
                    raise self._explained(code) from error
                raise

    def _explained(self, code: int) -> Exception:
        if code in _PASSING_TROUBLES:
            return Unavailable(f"{self.name} {_PASSING_TROUBLES[code]}")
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
