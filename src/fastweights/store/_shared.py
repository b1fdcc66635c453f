"""What all of a store's tenants share in one process: the file, the clock, the embedder and the mirrors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

import numpy as np

from fastweights._errors import InputError
from fastweights.store._checks import Time, seconds
from fastweights.store._database import Database
from fastweights.store._embedder import DEFAULT_EMBEDDER, Embedder, same_embedder
from fastweights.store._mirror import Mirror
from fastweights.store._records import Records
from fastweights.store._tiers import DEFAULT_TIERS, Tier, TierChanges, changed_tiers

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
                        tenant = database.value(
                            "INSERT INTO tenants VALUES (NULL, ?, '{}') RETURNING tenant", name
                        )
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
        database = self.database
        database.set("tiers", {name: vars(t) for name, t in changed_tiers(self.tiers(), tiers).items()})
        if untrusted_per_hour is None:
            untrusted_per_hour = database.setting("untrusted_per_hour", _UNTRUSTED_PER_HOUR)
        database.set("untrusted_per_hour", int(untrusted_per_hour))

    def has_defaults(self) -> bool:
        return (self.tiers(), self.database.setting("untrusted_per_hour")) == (
            DEFAULT_TIERS,
            _UNTRUSTED_PER_HOUR,
        )

    def tiers(self) -> dict[str, Tier]:
        stored = self.database.setting("tiers")
        return {name: Tier(**limits) for name, limits in stored.items()} if stored else DEFAULT_TIERS

    def embed(self, texts: list[str]) -> np.ndarray:
        """`[texts, dim]`. The embedder is loaded when it is first needed. Call it outside a transaction."""
        with self._embedding:
            if self._embedder is None:
                with self.database.transaction(write=False):
                    own = self.database.setting("embedder", {"name": DEFAULT_EMBEDDER, "is_model": True})
                if not own["is_model"]:
                    raise InputError(
                        f"{self.database.path} was made with the embedder {own['name']}, a Python function; "
                        "open it with embedder= that function"
                    )
                embedder = Embedder.of(own["name"])
                self.adopt(embedder, embedder.identity())
                return embedder(texts)
            return self._embedder(texts)

    def adopt(self, embedder: Embedder, identity: dict[str, object]) -> None:
        with self.database.transaction(write=False):
            own = self.database.setting("embedder")
        if own is None:
            with self.database.transaction(write=True):
                self.database.set("embedder", own := self.database.setting("embedder", identity))
        if not same_embedder(own, identity):
            raise InputError(
                f"{self.database.path} was made with another embedder ({own['name']}), whose vectors differ "
                f"from this one's ({embedder.name}); use that one, or export and import into a new store"
            )
        self._embedder = embedder
