"""The SQLite file: opening it, transactions, and taking erased text out of its bytes."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

from fastweights._errors import InputError, Unavailable
from fastweights.store._schema import APPLICATION_ID, SCHEMA, SCHEMA_VERSION

_PATIENCE = 120.0  # seconds, for another process's write or erasure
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


class Database:
    """One connection. Threads take turns at it."""

    def __init__(self, path: Path) -> None:
        self.path, self.turn, self._closed = path, RLock(), False
        with self._using():
            self._connection = sqlite3.connect(path, _PATIENCE, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            self.execute = self._connection.execute
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self.turn:
            self._closed = True
            self._connection.close()

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        with self._using():
            try:
                self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield
                self._connection.commit()
            finally:
                self._connection.rollback()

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
        with self.transaction(write=True):
            erasures = self.setting("erasures", 0)
            self.execute("INSERT INTO words (words) VALUES ('rebuild')")
        with self._using():
            self.execute("VACUUM")
            if not _eventually(lambda: not self.value("PRAGMA wal_checkpoint(TRUNCATE)")):
                raise Unavailable(
                    f"another program is reading {self.path}, so erased text is still in the file's bytes; "
                    "close that one, and open the store again"
                )
        with self.transaction(write=True):
            self.set("scrubbed", max(erasures, self.setting("scrubbed", 0)))

    def _prepare(self) -> None:
        with self.transaction(write=False):
            is_new = self._is_new()
        # A write is on the disk before it is acknowledged, and no temporary file holds text.
        for pragma in (
            "synchronous = FULL",
            "secure_delete = ON",
            "temp_store = MEMORY",
            "trusted_schema = OFF",
        ):
            self.execute(f"PRAGMA {pragma}")
        if not _eventually(self._use_wal):
            raise Unavailable(f"{self.path} {_PASSING_TROUBLES[sqlite3.SQLITE_BUSY]}")
        if is_new:
            with self.transaction(write=True):
                for statement in SCHEMA.split(";") if self._is_new() else ():
                    self.execute(statement)

    def _is_new(self) -> bool:
        if self.value("PRAGMA application_id") == APPLICATION_ID:
            if self.value("PRAGMA user_version") > SCHEMA_VERSION:
                raise InputError(f"{self.path} has a newer schema than {SCHEMA_VERSION}; upgrade fastweights")
            return False
        # SQLite takes a file of one byte for an empty one.
        if (
            self.value("PRAGMA application_id")
            or self.value("SELECT 1 FROM sqlite_master")
            or self._is_byte()
        ):
            raise InputError(f"{self.path} {_REMEDIES[sqlite3.SQLITE_NOTADB]}")
        return True

    def _is_byte(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == 1

    def _use_wal(self) -> bool:
        try:
            self.value("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            # SQLite does not wait here when two processes make a file at once.
            if _primary_code(error) == sqlite3.SQLITE_BUSY:
                return False
            raise
        return True

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self.turn:
            if self._closed:
                raise ValueError("this store is closed; open its file again")
            try:
                yield
            except sqlite3.DatabaseError as error:
                for kind, remedies in ((InputError, _REMEDIES), (Unavailable, _PASSING_TROUBLES)):
                    if remedy := remedies.get(_primary_code(error)):
                        raise kind(f"{self.path} {remedy}") from error
                raise


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _eventually(succeeds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while not succeeds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
