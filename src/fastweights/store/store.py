"""The store: one file, with any number of tenants."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from typing import Self

from fastweights.store.checks import check_choice, check_count, check_name, check_number, expanded
from fastweights.store.database import Database
from fastweights.store.embedder import Embedder, EmbedderSource
from fastweights.store.gate import Gate
from fastweights.store.shared import Shared
from fastweights.store.tenant import Tenant
from fastweights.store.tiers import DEFAULT_TIERS, TierChanges, changed_tiers
from fastweights.store.times import Time
from fastweights.store.values import TRUSTS, Trust


class AgentMemory:
    """Opens the store at `path`, or makes one. Threads can share it, and processes can each open the file.

    The file keeps its embedder, tiers and rate, so None is the file's own setting, or else the default.

    Args:
        embedder: a Hugging Face name or folder, which is run with its own pooling, prompts and length, or a
            function from a list of texts to `[texts, dim]`; all-MiniLM-L6-v2. One that differs from the
            file's is refused.
        tiers: changes to the limits, for all tenants, as in `{"working": {"ttl": 600}}`. See `Tier`.
        untrusted_per_hour: how many untrusted texts each tenant takes into quarantine; 60.
        clock: gives the time, as a datetime or in seconds since 1970.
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
        # What can be refused without the file is, so that a mistake leaves none behind.
        changed_tiers(DEFAULT_TIERS, tiers or {})
        if untrusted_per_hour is not None:
            check_count("untrusted_per_hour", untrusted_per_hour, least=0)
        path = expanded(path)
        if embedder is not None and not path.exists():
            embedder = Embedder.of(embedder)
            _ = embedder.identity

        with ExitStack() as on_failure:
            database = Database(path)
            on_failure.callback(database.close)
            self._shared = Shared(database, clock)
            if embedder is not None:
                self._shared.adopt(embedder)
            with database.transaction(write=False):
                changes = self._shared.changes(tiers or {}, untrusted_per_hour)
            if changes:
                with database.transaction(write=True):
                    self._shared.configure(tiers or {}, untrusted_per_hour)
            database.resume_scrub()
            on_failure.pop_all()

    @property
    def erasure_unfinished(self) -> bool:
        """Whether erased text may still be in the file's bytes. Each opening tries to finish, or warns."""
        with (database := self._shared.database).transaction(write=False):
            return database.needs_scrub()

    def tenant(self, name: str, *, trust: Trust = "trusted", budget: float | None = None) -> Tenant:
        """The memory of one user, agent or customer. It shares nothing with the others.

        Args:
            trust: the most that calls through this object can claim.
            budget: the share of new texts to keep, the most surprising first. None drops only repeats.
        """
        check_name("the tenant's name", name)
        check_choice("trust", trust, TRUSTS)
        if budget is not None:
            check_number("budget", budget)
        return Tenant(self._shared, name, trust, Gate(budget))

    def tenants(self) -> list[str]:
        """The names of those that have written."""
        with (database := self._shared.database).transaction(write=False):
            return [name for (name,) in database.execute("SELECT name FROM tenants ORDER BY name")]

    def erase_tenant(self, name: str) -> int:
        """Takes a tenant's items, log and name out of the file's bytes. Returns how many texts it held."""
        check_name("the tenant's name", name)
        with self._shared.records(name, write=True) as records:
            count = sum(record.text is not None for record in records.where())
            records.remove_tenant()
            records.database.note_erasure()
            self._shared.mirrors.pop(records.tenant, None)
        self._shared.database.scrub()
        return count

    def close(self) -> None:
        """Every write is already saved."""
        with self._shared.database.turn:
            self._shared.database.close()
            self._shared.mirrors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
