"""The connection to a store's file: opening it, transactions, errors that name a remedy, and *scrubbing*.

A scrub takes erased text out of the file's bytes, and its journal's.
"""

import json
import os
import sqlite3
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from threading import Lock, RLock
from typing import Any

from fastweights.common.checks import check_format
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import printable
from fastweights.store.sqlite import schema
from fastweights.store.sqlite.migration import migrate

# How many seconds to wait for another process's lock. Opening a store waits less when it finishes an earlier
# erasure, as this caller did not ask for that.
_PATIENCE, _OPENING_PATIENCE = 120.0, 1.0
# The room of erased rows is taken back once they are this share of the file, and this many bytes.
_MOST_ZEROED, _FEW_BYTES = 1 / 3, 1_000_000
_CREATING = Lock()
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
    # A recall writes about 20 pages, and fewer than one in a hundred should wait for a checkpoint.
    "wal_autocheckpoint = 2500",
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
    checks after each transaction that the file has not changed. An older file that cannot be upgraded now is
    a snapshot too, of a copy that is upgraded in memory. A write, or a change of the file, opens it anew.
    """

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < (3, 24):  # for ON CONFLICT, and for updates in place
            found = sqlite3.sqlite_version
            raise InputError(f"the store needs SQLite 3.24 or later, not {found}; use a Python that has it")
        self.path, self.name = Path(os.path.realpath(path)), printable(str(path))
        self.lock, self._closed = RLock(), False
        self._journal = Path(f"{self.path}-wal")
        self._snapshot: list[tuple[int, ...]] | None = None  # the file's `_signature`, if this is one
        self._obstacle = sqlite3.SQLITE_READONLY  # why it is a snapshot
        with self._using():
            self._open(_OPENING_PATIENCE)

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.connection.close()

    def execute(self, statement: str, parameters: Any = ()) -> sqlite3.Cursor:
        return self.connection.execute(statement, parameters)

    @contextmanager
    def transaction(self, write: bool, synced: bool = True) -> Iterator[None]:
        """Commits if the block ends normally, and otherwise rolls back.

        A write that is not `synced` does not wait for the disk, so a power cut may undo it.
        """
        with self._using():
            # The obstacle may have gone, which is worth a try for a write that matters. Or the file changed.
            if self._snapshot and ((write and synced) or self._snapshot != self._signature()):
                self.connection.close()
                self._open(_PATIENCE if write else _OPENING_PATIENCE)
            if self._snapshot and write:
                raise self._explained(self._obstacle)
            try:
                if not synced:
                    self.execute("PRAGMA synchronous = NORMAL")
                self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                # A later release may have upgraded the file since it was opened.
                check_format(self.value("PRAGMA user_version"), schema.VERSION, self.name)
                yield
                self.connection.commit()
            finally:
                self.connection.rollback()
                if not synced:
                    self.execute("PRAGMA synchronous = FULL")
                if self._snapshot and self._snapshot[0] != self._signature()[0]:
                    raise Unavailable(f"another program changed {self.name} while it was read; try again")

    def copy_from(self, file: Path) -> None:
        """Takes the content of `file`, which must never be changed in place, as it is read without locks."""
        with self._using(), closing(_connection(file.absolute(), "mode=ro&immutable=1")) as source:
            source.backup(self.connection)
            if not self._version() or self.value("PRAGMA quick_check") != "ok":
                raise self._explained(sqlite3.SQLITE_CORRUPT)
            self._upgrade()

    def copy_to(self, file: Path) -> None:
        """Writes the whole store to `file`, which must be new."""
        with self._using(), closing(_connection(file.absolute(), "mode=rwc", "journal_mode = OFF")) as target:
            self.connection.backup(target)

    def owns(self, file: Path) -> bool:
        """Whether it is the store or its journal. Never open those: closing one would drop SQLite's locks."""
        return os.path.realpath(file) in [f"{self.path}{end}" for end in ("", "-wal", "-shm", "-journal")]

    def changes(self) -> int:
        """How many rows this connection has written, counting those that were rolled back."""
        with self._using():
            return self.connection.total_changes

    def value(self, query: str, parameters: Any = ()) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def setting(self, name: str, default: Any = None) -> Any:
        return default if (stored := self.setting_text(name)) is None else json.loads(stored)

    def setting_text(self, name: str) -> Any:
        return self.value("SELECT value FROM settings WHERE name = ?", [name])

    def save_setting(self, name: str, value: Any) -> None:
        """None removes it."""
        if value is None:
            self.execute("DELETE FROM settings WHERE name = ?", (name,))
        else:
            self.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def tenant_names(self) -> list[str]:
        return [name for (name,) in self.execute("SELECT name FROM tenants ORDER BY name")]

    def tenant_number(self, name: str, create: bool) -> int:
        """The tenant's key in the tables. If there is no such tenant, it is 0, which no row has."""
        number = self.value("SELECT tenant FROM tenants WHERE name = ?", [name])
        if create and not number:
            number = self.execute("INSERT INTO tenants VALUES (NULL, ?, '{}')", (name,)).lastrowid
        return number or 0

    def is_wasteful(self) -> bool:
        size = self.value("PRAGMA page_count") * self.value("PRAGMA page_size")
        return bool(self.setting("zeroed", 0) > max(_FEW_BYTES, _MOST_ZEROED * size))

    def note_erasure(self, rewrite: bool = False) -> None:
        """Records that a scrub is due. Call it in the transaction that erases, in case of a kill.

        `rewrite` says that zeroing rows was not enough, so that the scrub must rewrite the file.
        """
        self.save_setting("erasures", count := self.setting("erasures", 0) + 1)
        if rewrite:
            self.save_setting("rewrite", count)

    def needs_scrub(self) -> bool:
        return bool(self.setting("erasures", 0) > self.setting("scrubbed", 0))

    def scrub(self) -> None:
        """Finishes the erasures that are due. Call it outside a transaction.

        Mostly it only has to move the zeros from the journal to the file, and to empty the journal.
        """
        with self.transaction(write=False):
            if not self.needs_scrub():
                return
            erasures = self.setting("erasures")
            rewrite = (
                self.setting("rewrite", 0) > self.setting("scrubbed", 0)
                or self.setting("layout") != self.value("PRAGMA schema_version")
                or self.is_wasteful()
            )
        try:
            self._finish(self._rewrite() if rewrite else erasures)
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

    def _rewrite(self) -> int:
        """Returns the count of the erasures that it covers."""
        with self.transaction(write=True):
            schema.delete_unused(self.connection)
            self.save_setting("zeroed", 0)
            self.note_erasure(rewrite=True)
            erasures = self.setting("erasures")
        with self._using():
            self.execute("VACUUM")
        with self.transaction(write=True, synced=False):
            schema.note_own_layout(self.connection)
        return int(erasures)

    def _finish(self, erasures: int) -> None:
        with self._using():
            if self._snapshot:
                raise self._explained(self._obstacle)
            patience = self.value("PRAGMA busy_timeout") / 1000
            if not _eventually(lambda: not self.value("PRAGMA wal_checkpoint(TRUNCATE)"), patience):
                raise Unavailable(f"another program is reading {self.name}; close that one")
        with self.transaction(write=True, synced=False):
            self.save_setting("scrubbed", max(erasures, self.setting("scrubbed", 0)))

    def _open(self, patience: float) -> None:
        """Connects, and gives the file today's tables. An upgrade waits `patience` seconds for its lock."""
        with ExitStack() as on_failure:
            # No file has this signature, so the next transaction tries again.
            on_failure.callback(setattr, self, "_snapshot", [()])
            self.connection = self._connect()
            on_failure.callback(lambda: self.connection.close())
            with self.connection:
                self.execute("BEGIN")
                version = self._version()
            if not (self._snapshot or _eventually(self._use_wal, _PATIENCE)):
                raise self._explained(sqlite3.SQLITE_BUSY)
            if 0 < version < schema.VERSION:
                self._upgrade_or_copy(patience)
            elif not version:
                if self._snapshot:
                    raise self._explained(self._obstacle)
                self._upgrade()
            on_failure.pop_all()

    def _upgrade(self) -> None:
        """Brings an empty or older file to today's version, unless another process has just done so."""
        with self.connection:
            self.execute("BEGIN IMMEDIATE")
            if (version := self._version()) < schema.VERSION:
                (migrate if version else schema.create)(self.connection)
                self.execute(f"PRAGMA user_version = {schema.VERSION}")

    def _upgrade_or_copy(self, patience: float) -> None:
        if not self._snapshot:
            with self._waiting(patience):
                try:
                    return self._upgrade()
                except sqlite3.OperationalError as error:
                    if _primary_code(error) not in (*_NO_JOURNAL, sqlite3.SQLITE_BUSY):
                        raise
                    self._obstacle = _primary_code(error)
        self._snapshot = self._snapshot or self._signature()
        with closing(self.connection) as file:
            self.connection = _connection(Path(":memory:"), "")
            file.backup(self.connection)
        self._upgrade()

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

    def _version(self) -> int:
        """0 for an empty file. Raises unless it is that, or a store which this release can read."""
        if (owner := self.value("PRAGMA application_id")) == schema.APPLICATION_ID:
            check_format(version := self.value("PRAGMA user_version"), schema.VERSION, self.name)
            return int(version)
        # SQLite takes a file of one byte for an empty one.
        is_byte = self.path.is_file() and self.path.stat().st_size == 1
        if owner or is_byte or self.value("SELECT 1 FROM sqlite_master"):
            raise self._explained(sqlite3.SQLITE_NOTADB)
        return 0

    def _use_wal(self) -> bool:
        """Switches to WAL mode. Returns False if the file was busy, and the call should be repeated."""
        try:
            self.value("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            # A read-only copy that is not in WAL mode can be read as it is.
            if _primary_code(error) not in (*_NO_JOURNAL, sqlite3.SQLITE_BUSY):
                raise
            # SQLite does not wait here when two processes make a file at once.
            return _primary_code(error) != sqlite3.SQLITE_BUSY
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
        is_readable = self.path.is_file() and os.access(self.path, os.R_OK)
        if code == sqlite3.SQLITE_READONLY or (code == sqlite3.SQLITE_CANTOPEN and is_readable):
            return ReadOnly(f"{self.name} {_REMEDIES[sqlite3.SQLITE_READONLY]}")
        return InputError(f"{self.name} {_REMEDIES[code]}")


def _connection(path: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    address = f"{path.as_uri()}?{options}" if path.name != ":memory:" else path.name
    if options == "mode=rwc" and path.name != ":memory:":
        # SQLite would let everyone read a new file. It gives the journals this one's mode, and reports any
        # fault itself. The lock keeps other threads from opening it first: our close would drop their locks.
        with _CREATING, suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    connection = sqlite3.connect(address, _PATIENCE, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.row_factory = sqlite3.Row
        for pragma in (*pragmas, *_PRAGMAS, "schema_version"):  # The last one makes it read the file.
            connection.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _eventually(succeeds: Callable[[], bool], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not succeeds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
