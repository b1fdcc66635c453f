"""What all of a store's tenants share in one process: the file, the clock, the embedder and the mirrors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.background import Background
from fastweights.store.database import Database, ReadOnly
from fastweights.store.embedder import DEFAULT_EMBEDDER, Embedder, EmbedderSource, same_embedder
from fastweights.store.mirror import Mirror
from fastweights.store.records import Records
from fastweights.store.tiers import DEFAULT_TIERS, Tier, TierChanges, changed_tiers
from fastweights.store.times import Time, seconds

_UNTRUSTED_PER_HOUR = 60
# Past either, the tenant that was used longest ago is dropped, and is read again when it is next needed.
_MOST_MIRRORS, _MOST_MIRRORED_ITEMS = 1000, 500_000


class Shared:
    def __init__(self, database: Database, clock: Callable[[], Time]) -> None:
        self.database, self._clock = database, clock
        self._embedder: Embedder | None = None
        self._embedding = Lock()
        self.mirrors: dict[int, Mirror] = {}

    @contextmanager
    def records(self, name: str, write: bool, create: bool = False) -> Iterator[Records]:
        """A transaction on a tenant."""
        database, tenant = self.database, 0
        with database.turn:
            changes = database.changes()
            try:
                with database.transaction(write):
                    tenant = database.value("SELECT tenant FROM tenants WHERE name = ?", name) or 0
                    if create and not tenant:
                        database.execute("INSERT INTO tenants VALUES (NULL, ?, '{}')", (name,))
                        tenant = database.value("SELECT last_insert_rowid()")
                    yield Records(database, tenant, self.tiers(), self.now())
            except BaseException as error:
                # The mirror may hold changes that were rolled back, or be half updated.
                if database.changes() != changes or not isinstance(error, InputError):
                    self.mirrors.pop(tenant, None)
                raise

    def mirror(self, records: Records) -> Mirror:
        mirror = self.mirrors.pop(records.tenant, None)
        if mirror is None or mirror.tiers != records.tiers:
            mirror = Mirror(records.tiers)
            room = _MOST_MIRRORED_ITEMS - sum(other.size for other in self.mirrors.values())
            while room < 0 or len(self.mirrors) >= _MOST_MIRRORS:
                room += self.mirrors.pop(next(iter(self.mirrors))).size
        mirror.follow(records)
        self.mirrors[records.tenant] = mirror
        return mirror

    def now(self) -> float:
        return seconds("the clock's time", self._clock())

    def configure(self, tiers: TierChanges, untrusted_per_hour: int | None) -> None:
        """Defaults are stored too, so that a later release's do not change what a file forgets."""
        for name, value in self.changes(tiers, untrusted_per_hour).items():
            self.database.set(name, value)

    def changes(self, tiers: TierChanges, untrusted_per_hour: int | None) -> dict[str, Any]:
        """The settings that `configure` would write."""
        if untrusted_per_hour is None:
            untrusted_per_hour = self.database.setting("untrusted_per_hour", _UNTRUSTED_PER_HOUR)
        wanted = {
            "tiers": {name: vars(tier) for name, tier in changed_tiers(self.tiers(), tiers).items()},
            "untrusted_per_hour": int(untrusted_per_hour),
        }
        return {name: value for name, value in wanted.items() if value != self.database.setting(name)}

    def has_defaults(self) -> bool:
        return (self.tiers(), self.database.setting("untrusted_per_hour")) == (
            DEFAULT_TIERS,
            _UNTRUSTED_PER_HOUR,
        )

    def tiers(self) -> dict[str, Tier]:
        stored = self.database.setting("tiers")
        return {name: Tier(**limits) for name, limits in stored.items()} if stored else DEFAULT_TIERS

    def embedder(self) -> Embedder:
        """It is loaded when it is first needed. Call this outside a transaction."""
        with self._embedding:
            if self._embedder is not None:
                return self._embedder
            own = self._stored_embedder() or {"name": DEFAULT_EMBEDDER, "is_model": True}
            if not own["is_model"]:
                raise InputError(
                    f"{self.database.name} was made with the embedder {printable(own['name'])}, a Python "
                    "function; open it with embedder= that function"
                )
            return self.adopt(own["name"])

    def embed(self, texts: list[str], query: bool = False) -> np.ndarray:
        """`[texts, dim]`."""
        embedder = self.embedder()
        with self._embedding:
            return embedder(texts, query)

    def background(self) -> Background:
        embedder = self.embedder()
        with self._embedding:
            return embedder.background

    def adopt(self, source: EmbedderSource) -> Embedder:
        embedder = Embedder.of(source, own := self._stored_embedder())
        identity = embedder.identity
        if own is None:
            # A store that cannot be written has no vectors either, and can still be searched.
            with suppress(ReadOnly), self.database.transaction(write=True):
                self.database.set("embedder", own := self.database.setting("embedder", identity))
        if own is not None and not same_embedder(own, identity):
            raise InputError(
                f"{self.database.name} was made with another embedder ({printable(own['name'])}), whose "
                f"vectors differ from this one's ({printable(embedder.name)}); use that one, or export and "
                "import into a new store"
            )
        self._embedder = embedder
        return embedder

    def _stored_embedder(self) -> Any:
        with self.database.transaction(write=False):
            return self.database.setting("embedder")
