"""The store's public interface. `AgentMemory` is a file, and a `Tenant` is one user's memory in it.

A method checks its arguments, embeds any text, and then opens a transaction in which `gate`, `recall`,
`lifecycle` or `transfer` does the work. Embedding is slow, so it never happens while the file is locked.
`OpenStore`, at the end, holds what an `AgentMemory` and its tenants use together.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from threading import Lock
from typing import Any, Self

import numpy as np

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.files import write_whole
from fastweights.common.terminal import printable
from fastweights.store import lifecycle
from fastweights.store.embedding import DEFAULT_EMBEDDER, Background, Embedder, EmbedderSource, same_embedder
from fastweights.store.gate import Gate, Offer, Outcome, caller_signals, write
from fastweights.store.inputs import (
    Bound,
    Time,
    as_datetime,
    check_count,
    check_name,
    check_number,
    check_text,
    expanded,
    seconds,
)
from fastweights.store.items import (
    DEFAULT_TIERS,
    ERASED,
    STATES,
    TIERS,
    TRUSTS,
    Event,
    Hit,
    Item,
    Remembered,
    State,
    TierChanges,
    TierName,
    Trust,
    changed_tiers,
    check_may_change,
)
from fastweights.store.lifecycle import Records
from fastweights.store.mirror import MirrorCache
from fastweights.store.recall import Names, Ranking, Search, estimate_tokens, reinforce
from fastweights.store.sqlite import Database, ReadOnly
from fastweights.store.transfer import Export, Merge, can_export_to, read_export


class AgentMemory:
    """Opens the store at `path`, or makes one. Threads can share it, and processes can each open the file.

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
        changed_tiers(DEFAULT_TIERS, tiers or {})
        if untrusted_per_hour is not None:
            check_count("untrusted_per_hour", untrusted_per_hour, least=0)
        path = expanded(path)
        if embedder is not None and not path.exists():
            embedder = Embedder.of(embedder)
            _ = embedder.identity  # This runs it once.

        with ExitStack() as on_failure:
            database = Database(path)
            on_failure.callback(database.close)
            self._store = OpenStore(database, clock)
            if embedder is not None:
                self._store.adopt(embedder)
            with database.transaction(write=False):
                changes = lifecycle.changed_limits(database, tiers or {}, untrusted_per_hour)
            if changes:
                with database.transaction(write=True):
                    lifecycle.save_limits(database, tiers or {}, untrusted_per_hour)
            database.resume_scrub()
            on_failure.pop_all()

    @property
    def erasure_unfinished(self) -> bool:
        """Whether erased text may still be in the file's bytes. Each opening tries to finish, or warns."""
        with (database := self._store.database).transaction(write=False):
            return database.needs_scrub()

    def tenant(self, name: str, *, trust: Trust = "trusted", budget: float | None = None) -> "Tenant":
        """The memory of one user, agent or customer. It shares nothing with the others.

        Args:
            trust: the highest level of trust that calls through the returned object can have.
            budget: the share of new texts to keep, the most surprising first. None drops only repeats.
        """
        check_name("the tenant's name", name)
        check_choice("trust", trust, TRUSTS)
        if budget is not None:
            check_number("budget", budget)
        return Tenant(self._store, name, trust, Gate(budget))

    def tenants(self) -> list[str]:
        """The names of the tenants that have written, sorted."""
        with (database := self._store.database).transaction(write=False):
            return database.tenant_names()

    def erase_tenant(self, name: str) -> int:
        """Erases a tenant's items, log and name from the file's bytes. Returns how many texts it held."""
        check_name("the tenant's name", name)
        with self._store.records(name, write=True) as records:
            count = sum(record.text is not None for record in records.all())
            records.delete_tenant()
            records.database.note_erasure()
            self._store.mirrors.drop(records.tenant)
        self._store.database.scrub()
        return count

    def close(self) -> None:
        """Closes the file. Nothing is lost without this, as every write is saved when it returns."""
        with self._store.database.lock:
            self._store.database.close()
            self._store.mirrors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Tenant:
    """The memory of one user or agent, from `AgentMemory.tenant`.

    A call that raises a ValueError has changed nothing.

    Example:
        >>> with fw.AgentMemory("tenants.db") as store:
        ...     memory = store.tenant("ada")
        ...     old = memory.remember("Ada lives in Oslo.", tier="semantic")
        ...     new = memory.remember("Ada lives in Lima.", supersedes=old.id)
        ...     [hit.text for hit in memory.recall("Where does Ada live?")]
        ['Ada lives in Lima.']
    """

    def __init__(self, store: "OpenStore", name: str, trust: Trust, gate: Gate) -> None:
        self._store, self._name, self._trust = store, name, trust
        self._gate, self._ranking = gate, Ranking()

    def remember(
        self,
        text: str,
        tier: TierName | None = None,
        source: str = "chat",
        supersedes: str | None = None,
        *,
        trust: Trust | None = None,
        prediction: Outcome | None = None,
        outcome: Outcome | None = None,
        uncertainty: float | None = None,
    ) -> Remembered:
        """Offers `text`, of up to 20,000 characters, to the write gate, and returns what became of it.

        A text that is stored is on the disk when this returns.

        Args:
            tier: "episodic" by default, or that of the item which it supersedes.
            source: who or what said it. `revoke` and the filters use it.
            supersedes: the id of a current item that this corrects.
            trust: a lower level than this object's, for text that it only passes on, such as a web page's.
                "untrusted" text is quarantined.
            prediction, outcome: what was expected and what came, as two texts or two numbers. The more
                they differ, the more surprising the text is.
            uncertainty: how unsure the caller was, from 0 to 1. It also raises the surprise.
        """
        check_text("the text", text)
        check_name("source", source)
        if tier is not None:
            check_choice("tier", tier, TIERS)
        trust = self._trust if trust is None else trust
        check_choice("trust", trust, TRUSTS[: TRUSTS.index(self._trust) + 1])
        signals = caller_signals(prediction, outcome, uncertainty, self._store.similarity)
        vector, background = self._store.embed([text])[0], self._store.background()
        offer = Offer(text, vector, background, tier, source, trust, supersedes, signals)
        with self._store.records(self._name, write=True, create=True) as records:
            return write(records, self._gate, offer)

    def recall(
        self,
        query: str,
        k: int | None = None,
        *,
        tier: Names | None = None,
        source: Names | None = None,
        since: Bound | None = None,
        until: Bound | None = None,
        as_of: Bound | None = None,
        max_tokens: int | None = None,
        count_tokens: Callable[[str], int] = estimate_tokens,
        strength_weight: float = 0.0,
        strengthen: bool = True,
        include_faded: bool = False,
    ) -> list[Hit]:
        """The items that best match `query`, best first. The query is plain text, with no operators.

        Args:
            k: the most hits. The default is 10, or with `max_tokens` as many as fit.
            tier, source: only items with this name, or with one of these.
            since, until: only items that were created or repeated in this period. A date, or a text such as
                "2025-03-01", includes all of that day. A datetime or a number is an instant, and the period
                is then `since ≤ time < until`.
            as_of: answers from the items that were current then. Those erased since are not found.
            max_tokens: a limit on the total size of the hits' texts. A hit that does not fit is skipped.
            count_tokens: gives a text's size. The default is a third of a text's UTF-8 bytes.
            strength_weight: w, from 0 to 1. A score is multiplied by `1 − w / (1 + strength)`, which favours
                items that are recent or often used.
            strengthen: whether the hits gain strength. They never do with `as_of`, for an untrusted caller,
                or in a store that cannot be written.
            include_faded: finds items that have faded or expired too. They stay hidden until `revive`.
        """
        check_text("the query", query)
        search = Search(
            k, tier, source, since, until, as_of, max_tokens, count_tokens, strength_weight, include_faded
        )
        vector, background = self._store.embed([query], query=True)[0], self._store.background()
        with self._store.records(self._name, write=False) as records:
            hits = search.hits(records, records.mirror(), self._ranking, query, vector, background)
        if hits and strengthen and as_of is None and self._trust != "untrusted":
            with suppress(ReadOnly, Unavailable), self._store.records(self._name, write=True) as records:
                reinforce(records, hits)
        return hits

    def revive(self, id: str) -> Item:
        """Brings back an item that has faded or expired, as if it were written now, and returns it."""
        with self._store.records(self._name, write=True) as records:
            record = records.get(id)
            check_may_change(self._trust, record, "revive")
            if record.text is None:
                remedy = "write it again" if record.state in ERASED else "import a backup that has it"
                raise InputError(
                    f"the item {printable(id)} is {record.state}, and its text is gone; {remedy}"
                )
            if records.lapse(record):
                records.revive(record)
            return records.item(records.get(id))

    def forget(self, id: str | Iterable[str], *more: str) -> int:
        """Erases these items' texts from the file's bytes, and returns how many texts went.

        It rewrites the whole file, so give many ids at once. An item's versions with another text stay, and
        an item that it superseded stays superseded. Without disk space for the rewrite it raises an OSError:
        the texts are then out of every result, and `AgentMemory.erasure_unfinished` is true.
        """
        ids = (id, *more) if isinstance(id, str) else (*id, *more)
        with self._store.records(self._name, write=True) as records:
            count = lifecycle.forget(records, ids, self._trust)
        self._store.database.scrub()
        return count

    def revoke(self, source: str) -> int:
        """Forgets all that `source` wrote, restores what it superseded, and returns how many texts went."""
        self._check_trusted("revoke a source")
        check_name("source", source)
        with self._store.records(self._name, write=True) as records:
            count = lifecycle.revoke(records, source)
        self._store.database.scrub()
        return count

    def approve(self, id: str) -> None:
        """Lets recall find an item that is in quarantine. It is still marked as untrusted."""
        self._check_trusted("approve an item")
        with self._store.records(self._name, write=True) as records:
            mirror = records.mirror()
            if (record := records.get(id)).state != "quarantined":
                raise InputError(
                    f"the item {printable(id)} is {record.state}, not quarantined; "
                    "there is nothing to approve"
                )
            if not lifecycle.make_room(records, mirror, record.tier, record.trust):
                raise InputError(f"the {record.tier} tier is full of more trusted items; raise its capacity")
            now = records.now
            records.move(record, "current", valid_from=now, written=now, last_used=now)
            records.log("approved", record)

    def history(self, id: str) -> list[Item]:
        """Every version of an item, oldest first. Any version's id will do."""
        with self._store.records(self._name, write=False) as records:
            return list(map(records.item, records.versions(records.get(id))))

    def items(self, state: State = "current") -> list[Item]:
        """All the items in a state, oldest first. "quarantined" lists those that wait for approval."""
        check_choice("state", state, STATES)
        with self._store.records(self._name, write=False) as records:
            return [item for item in map(records.item, records.all()) if item.state == state]

    def log(self, id: str | None = None) -> list[Event]:
        """The audit log of the tenant, or of one item, oldest first."""
        with self._store.records(self._name, write=False) as records:
            events = records.events() if id is None else records.events_of(records.get(id).id)
        return [Event(time=as_datetime(event.pop("time")), **event) for event in events]

    def stats(self) -> dict[str, dict[str, Any]]:
        """By tier: its limits, and its counts of "current", "quarantined" and "superseded" items.

        Each tier also has "forgot", which counts the other items by state, and "refused", which counts the
        texts that were not stored by reason.
        """
        with self._store.records(self._name, write=False) as records:
            return lifecycle.stats(records)

    def consolidate(self) -> dict[str, int]:
        """Logs what has faded or expired, promotes items that qualify, and returns the count of each."""
        with self._store.records(self._name, write=True) as records:
            mirror = records.mirror()
            return dict(lifecycle.log_lapses(records, mirror) + lifecycle.promote(records, mirror))

    def export_file(self, path: str | PathLike[str]) -> int:
        """Writes all of this tenant as JSON Lines, and returns the number of items."""
        self._check_trusted("export")
        file, database = expanded(path), self._store.database
        if not can_export_to(file, database.path):
            raise InputError(f"{printable(str(file))} exists, and is not an export; choose another name")
        with self._store.records(self._name, write=False) as records:
            if not records.tenant:
                raise InputError(f"{database.name} has no tenant {self._name!r:.40}; check the name")
            export = Export.of(records)
        write_whole(file, export.to_bytes())
        return len(export.items)

    def import_file(self, path: str | PathLike[str], *, encoding: str = "utf-8") -> int:
        """Adds an export, or lines such as `{"text": "..."}`, and returns how many items came or came back.

        The file is imported whole or not at all, and its texts do not pass the gate. An item that has faded,
        expired or been evicted since the export comes back. One that this tenant already has, or has
        forgotten, is skipped. One that the export shows as forgotten or revoked is erased here too.
        """
        self._check_trusted("import")
        export = read_export(expanded(path), encoding, self._store.now())
        # A first plan finds which texts need vectors, so that they are embedded without holding a lock.
        with self._store.records(self._name, write=False) as records:
            missing = Merge(records, export).texts()
        vectors: dict[str, np.ndarray] = {}
        while True:
            if missing:
                vectors |= zip(missing, self._store.embed(missing), strict=True)
            with self._store.records(self._name, write=True, create=True) as records:
                merge = Merge(records, export)
                # Another writer may have changed the tenant meanwhile, so that more texts need vectors.
                if not (missing := [text for text in merge.texts() if text not in vectors]):
                    count = merge.apply(vectors)
                    break
        if merge.erased:
            self._store.database.scrub()
        return count

    def _check_trusted(self, action: str) -> None:
        if self._trust != "trusted":
            raise InputError(f"an {self._trust} caller cannot {action}; open the tenant as trusted")


class OpenStore:
    """A store's file while this process has it open: the connection, clock, embedder and mirrors."""

    def __init__(self, database: Database, clock: Callable[[], Time]) -> None:
        self.database, self._clock = database, clock
        self._embedder: Embedder | None = None
        self._embedder_lock = Lock()
        self.mirrors = MirrorCache()

    @contextmanager
    def records(self, name: str, write: bool, create: bool = False) -> Iterator[Records]:
        """A transaction on the tenant `name`. Unless `create` is set, one that does not exist is empty."""
        database, tenant = self.database, 0
        with database.lock:
            changes = database.changes()
            try:
                with database.transaction(write):
                    tenant = database.tenant_number(name, create)
                    yield Records(database, tenant, self.now(), self.mirrors)
            except BaseException as error:
                # The mirror may hold changes that were rolled back, or be half updated.
                if database.changes() != changes or not isinstance(error, InputError):
                    self.mirrors.drop(tenant)
                raise

    def now(self) -> float:
        return seconds("the clock's time", self._clock())

    def embedder(self) -> Embedder:
        """The file's embedder, loaded on first use. Call this outside a transaction."""
        with self._embedder_lock:
            if self._embedder is not None:
                return self._embedder
            own = self.stored_embedder() or {"name": DEFAULT_EMBEDDER, "is_model": True}
            if not own["is_model"]:
                raise InputError(
                    f"{self.database.name} was made with the embedder {printable(own['name'])}, a Python "
                    "function; open it with embedder= that function"
                )
            return self.adopt(own["name"])

    def embed(self, texts: list[str], query: bool = False) -> np.ndarray:
        """`[texts, dim]`, of unit length."""
        embedder = self.embedder()
        with self._embedder_lock:
            return embedder(texts, query)

    def background(self) -> Background:
        embedder = self.embedder()
        with self._embedder_lock:
            return embedder.background

    def similarity(self, one: str, other: str) -> float:
        """About 0 for unrelated texts, and 1 for equal ones."""
        return self.background().similarity(np.dot(*self.embed([one, other])))

    def adopt(self, source: EmbedderSource) -> Embedder:
        """Starts to use this embedder. A new file records it, and a file with another one refuses it."""
        embedder = Embedder.of(source, own := self.stored_embedder())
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

    def stored_embedder(self) -> Any:
        with self.database.transaction(write=False):
            return self.database.setting("embedder")
