"""`AgentMemory`: a store's file, and the tenants in it."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import tzinfo
from os import PathLike
from typing import Self

from fastweights.common.checks import Count, Share, check
from fastweights.common.errors import Unavailable
from fastweights.store.embedding import Embedder, EmbedderSource
from fastweights.store.inputs import check_name, expanded
from fastweights.store.items import WITH_TEXT, Trust
from fastweights.store.opened import OpenStore
from fastweights.store.sqlite.database import Database, ReadOnly
from fastweights.store.tenant import Tenant
from fastweights.store.tiers import DEFAULT_TIERS, TierChanges, changed_tiers, keep_limits
from fastweights.store.times import Time, as_zone, zone_name


class AgentMemory:
    """Opens the store at `path`, or makes a private one. Threads can share it, and processes each open it.

    The file remembers its `embedder`, `tiers` and `untrusted_per_hour`. Leave one out to keep the file's own
    value, or for a new file the default.

    Args:
        embedder: a Hugging Face name or folder, which is run with its own pooling, prompts and length, or a
            function from a list of texts to `[texts, dim]`. The default is all-MiniLM-L6-v2. One that differs
            from the file's is refused.
        tiers: changes to the limits, for all tenants, as in `{"working": {"ttl": 600}}`. See `Tier`.
        untrusted_per_hour: how many untrusted texts each tenant takes into quarantine. The default is 60.
        clock: gives the time, as a datetime or in seconds since 1970.

    Example:
        >>> with fw.AgentMemory("memory.db") as store:
        ...     store.tenant("ada").remember("Ada lives in Oslo.").stored
        ...     store.tenant("bo").recall("Where does Ada live?")
        ...     store.tenants()
        True
        []
        ['ada']
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        embedder: EmbedderSource | None = None,
        tiers: TierChanges | None = None,
        untrusted_per_hour: int | None = None,
        clock: Callable[[], Time] = time.time,
    ) -> None:
        # Arguments are checked before the file is opened, so that a mistake leaves no empty store behind.
        changed_tiers(DEFAULT_TIERS, tiers := tiers or {})
        check(Count | None, untrusted_per_hour=untrusted_per_hour)
        path = expanded(path)
        if embedder is not None and not path.exists():
            embedder = Embedder.of(embedder)
            _ = embedder.identity  # This runs it once.

        with ExitStack() as on_failure:
            database = on_failure.enter_context(closing(Database(path)))
            self._store = OpenStore(database, clock)
            if embedder is not None:
                self._store.adopt(embedder)
            keep_limits(database, tiers, untrusted_per_hour)
            database.resume_scrub()
            on_failure.pop_all()

    @property
    def erasure_unfinished(self) -> bool:
        """Whether erased text may still be in the file's bytes. Each opening tries to finish, or warns."""
        with (database := self._store.database).transaction(write=False):
            return database.needs_scrub()

    def tenant(
        self,
        name: str,
        *,
        trust: Trust = "trusted",
        budget: float | None = None,
        zone: str | tzinfo | None = None,
    ) -> Tenant:
        """The memory of one user, agent or customer. It shares nothing with the others.

        Args:
            trust: the highest level of trust that calls through the returned object can have.
            budget: the share of new texts to keep, the most surprising first. None drops only repeats.
            zone: the user's time zone, such as "Europe/Oslo", in which "yesterday" and times without a zone
                are read. The file keeps it. Until one is given, it is this machine's.
        """
        check_name("the tenant's name", name)
        check(Trust, trust=trust)
        check(Share | None, budget=budget)
        given, database, key = as_zone("zone", zone), self._store.database, f"zone:{name}"
        if given and zone_name(given) not in (None, self._store.setting(key)):
            # A store that cannot be written can still be searched.
            with suppress(ReadOnly, Unavailable), database.transaction(write=True):
                database.save_setting(key, zone_name(given))
        return Tenant(self._store, name, trust, budget, given)

    def load_embedder(self) -> None:
        """Loads the embedder now, so that the first call which needs it does not wait."""
        self._store.background()

    def tenants(self) -> list[str]:
        """The names of the tenants that have written, sorted."""
        with (database := self._store.database).transaction(write=False):
            return database.tenant_names()

    def erase_tenant(self, name: str) -> int:
        """Erases a tenant's items, log and name by rewriting the file. Returns how many texts it held."""
        check_name("the tenant's name", name)
        with self._store.records(name, write=True) as records:
            count = sum(n for (_, state), n in records.count_states().items() if state in WITH_TEXT)
            records.delete_tenant()
            records.database.save_setting(f"zone:{name}", None)
            self._store.mirrors.pop(records.tenant, None)
        self._store.database.scrub()
        return count

    def close(self) -> None:
        """Closes the file. Nothing is lost without this, as every write is saved when it returns."""
        with (database := self._store.database).lock, closing(database):
            self._store.mirrors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
