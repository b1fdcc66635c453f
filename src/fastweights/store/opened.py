"""What an `AgentMemory` and its tenants use together, while this process has the file open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Lock
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.embedding.embedder import (
    DEFAULT_EMBEDDER,
    Background,
    Embedder,
    EmbedderSource,
    same_embedder,
)
from fastweights.store.index.mirror import Mirrors
from fastweights.store.lifecycle import Records
from fastweights.store.sqlite.database import Database, ReadOnly
from fastweights.store.times import Time, seconds


class OpenStore:
    """The connection, clock, embedder and mirrors."""

    def __init__(self, database: Database, clock: Callable[[], Time]) -> None:
        self.database, self._clock = database, clock
        self._embedder: Embedder | None = None
        self._embedder_lock = Lock()
        self.sides: np.ndarray | None = None  # the vectors of `scoring.SIDES`, once a query has needed them
        self.mirrors = Mirrors()

    @contextmanager
    def records(self, name: str, write: bool, create: bool = False, synced: bool = True) -> Iterator[Records]:
        """A transaction on the tenant `name`. Unless `create` is set, one that does not exist is empty."""
        database, tenant = self.database, 0
        with database.lock:
            changes = database.changes()
            try:
                with database.transaction(write, synced):
                    tenant = database.tenant_number(name, create)
                    yield (records := Records(database, tenant, self.now(), self.mirrors))
            except BaseException as error:
                # The mirror may hold changes that were rolled back, or be half updated.
                if database.changes() != changes or not isinstance(error, InputError):
                    self.mirrors.pop(tenant, None)
                raise
            if records.needs_scrub:
                database.resume_scrub()  # The write is done, so a failure only warns.

    def setting(self, name: str) -> Any:
        """Call this outside a transaction."""
        with self.database.transaction(write=False):
            return self.database.setting(name)

    def now(self) -> float:
        return seconds("the clock's time", self._clock())

    def embedder(self) -> Embedder:
        """The file's embedder, loaded on first use. Call this outside a transaction."""
        with self._embedder_lock:
            if self._embedder is not None:
                return self._embedder
            own = self.setting("embedder") or {"name": DEFAULT_EMBEDDER, "is_model": True}
            if not own["is_model"]:
                raise InputError(
                    f"{self.database.name} was made with the embedder {printable(own['name'])}, a Python "
                    "function; open it with embedder= that function"
                )
            return self.adopt(own["name"])

    def embed(self, texts: list[str], query: bool = False) -> np.ndarray:
        """`[texts, dim]`, of unit length."""
        embedder = self.embedder()
        # A caller's function may not be safe for threads.
        with nullcontext() if embedder.is_model else self._embedder_lock:
            return embedder(texts, query)

    def background(self) -> Background:
        embedder = self.embedder()
        with self._embedder_lock:
            return embedder.background

    def adopt(self, source: EmbedderSource) -> Embedder:
        """Starts to use this embedder. A new file records it, and a file with another one refuses it."""
        embedder = Embedder.of(source, own := self.setting("embedder"))
        identity = embedder.identity
        if own is None:
            # A file without an embedder has no vectors. So if it is read-only, any embedder can search it.
            with suppress(ReadOnly), self.database.transaction(write=True):
                self.database.save_setting("embedder", own := self.database.setting("embedder", identity))
        if own is not None and not same_embedder(own, identity):
            raise InputError(
                f"{self.database.name} was made with another embedder ({printable(own['name'])}), whose "
                f"vectors differ from this one's ({printable(embedder.name)}); use that one, or export and "
                "import into a new store"
            )
        self._embedder = embedder
        return embedder
