"""`Tenant`: one user's memory in a store.

A method checks its arguments, embeds any text, and then opens a transaction in which `writing`, `search` or
`lifecycle` does the work. Embedding is slow, so it never happens while the file is locked.
"""

import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields, replace
from datetime import tzinfo
from functools import wraps
from inspect import signature
from itertools import islice
from os import PathLike, fspath
from typing import Any, Concatenate, ParamSpec, TypeVar

from fastweights.common.checks import check
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped, printable
from fastweights.store import lifecycle
from fastweights.store.inputs import check_name, check_text, expanded
from fastweights.store.items import ERASED, TRUSTS, Event, Hit, Item, Remembered, Synced, Trust, new_id
from fastweights.store.labels import Metadata, Names, checked_labels, masked_labels
from fastweights.store.opened import OpenStore
from fastweights.store.search.filters import Listing
from fastweights.store.search.recall import Search, recall, reinforce
from fastweights.store.sqlite.database import ReadOnly
from fastweights.store.texts.credentials import SecretMasked
from fastweights.store.texts.passages import LONGEST_DOCUMENT, NotSynced, document_entries, message_entries
from fastweights.store.times import as_datetime, as_zone, given_time, is_placeholder
from fastweights.store.writing import exports, gate, merge
from fastweights.store.writing.gate import Offer

_LARGEST_BATCH = 10_000
_OFFER_KEYS = tuple(field.name for field in fields(Offer))
P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")


def _takes(kind: Callable[P, A]) -> Callable[[Callable[[Any, A], R]], Callable[Concatenate[Any, P], R]]:
    """Callers and type checkers see the fields of the dataclass `kind`, and the method gets an instance."""

    def decorate(method: Callable[[Any, A], R]) -> Callable[Concatenate[Any, P], R]:
        @wraps(method)
        def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> R:
            return method(self, kind(*arguments, **options))

        own, given = signature(method), signature(kind).parameters
        vars(call)["__signature__"] = own.replace(parameters=[own.parameters["self"], *given.values()])
        call.__annotations__ = {name: each.annotation for name, each in given.items()}
        call.__annotations__["return"] = own.return_annotation
        return call

    return decorate


def _in_thread(method: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    @wraps(method, assigned=("__module__", "__annotations__"))
    async def call(*arguments: P.args, **options: P.kwargs) -> R:
        import asyncio  # A caller who awaits has imported it already, and the others need not.

        return await asyncio.to_thread(method, *arguments, **options)

    call.__name__, call.__doc__ = f"a{method.__name__}", f"`{method.__name__}`, in a worker thread."
    return call


@dataclass(eq=False, repr=False)
class Tenant:
    """The memory of one user or agent, from `AgentMemory.tenant`.

    A call that raises a ValueError has changed nothing. Each method has an async twin, such as `arecall`.
    """

    _store: OpenStore
    _name: str
    _trust: Trust
    _budget: float | None
    _given_zone: tzinfo | None

    @property
    def _zone(self) -> tzinfo | None:
        """Read it outside a transaction."""
        return self._given_zone or as_zone("the stored zone", self._store.setting(f"zone:{self._name}"))

    @_takes(Offer)
    def remember(self, offer: Offer) -> Remembered:
        """Offers `text`, of up to 20,000 characters, to the write gate, and returns what became of it.

        A text that is stored is on the disk when this returns.

        Args:
            tier: "episodic" by default, or that of the item which it supersedes.
            source: who or what said it. `revoke` and the filters use it.
            supersedes: the id of a current item that this corrects. Its labels carry over, unless given.
            time: when it was said, if not now. A day stands for its start.
            session, tags, metadata: labels, which come back with the item and which filters can test.
                `metadata` is a mapping of JSON values. A text with other labels is no repeat.
            amends: like `supersedes`, but an item that is too trusted to be superseded is not an error. It
                stays current, and recall marks it as older than this one.
            trust: a lower level than this object's, for text that it only passes on, such as a web page's.
                "untrusted" text is quarantined.
            keep_secrets: stores what looks like a key or a password. Otherwise it is masked, in the text and
                the labels, and the result's `warnings` say so.
        """
        return self._write([self._settled(offer, self._trust)])[0]

    def remember_many(self, texts: Iterable[str | Mapping[str, Any]], **shared: Any) -> list[Remembered]:
        """Offers up to 10,000 texts in order, in one transaction, and returns what became of each.

        An entry is a text, or a mapping of the arguments of `remember`. `shared` has their defaults.
        Where both give a `trust`, the lower one counts.
        """
        if isinstance(texts, str | bytes | Mapping):
            raise TypeError("remember_many takes a list of texts; for one, call remember")
        shared |= checked_labels(tags=shared.get("tags"))  # An iterator would serve only one text.
        offers, most = [], self._lowered(shared.get("trust"))
        for number, entry in enumerate(texts, 1):
            if number > _LARGEST_BATCH:
                raise InputError(f"a batch has over {_LARGEST_BATCH:,} texts; send it in parts")
            arguments = shared | (dict(entry) if isinstance(entry, Mapping) else {"text": entry})
            try:
                for name in arguments.keys() - _OFFER_KEYS:
                    check(_OFFER_KEYS, key=name)
                offers.append(self._settled(Offer(**arguments), most))
            except InputError as error:
                raise InputError(f"text {number}: {error}") from None
        return self._write(offers)

    def remember_messages(self, messages: Iterable[Any], **shared: Any) -> list[Remembered]:
        """Offers a chat's messages, as OpenAI, Anthropic and LangChain write them, with `remember_many`.

        A message's `name`, or else its role, is its source, and a long one becomes several passages. System
        messages and parts that are not text are left out. A tool's output is untrusted, and so is any
        kind of message or part that is not known to be the user's or the assistant's own.
        """
        if isinstance(messages, str | Mapping):
            raise TypeError("remember_messages takes a list of messages")
        keep_secrets = shared.get("keep_secrets", False)
        entries = (entry for message in messages for entry in message_entries(message, keep_secrets))
        overridden = {name: shared[name] for name in ("source", "time") if name in shared}
        return self.remember_many((entry | overridden for entry in entries), **shared)

    def remember_document(self, text: str, **shared: Any) -> list[Remembered]:
        """Cuts a text of up to 2,000,000 characters into passages, and offers them with `remember_many`.

        Each passage begins with the `source`, such as a file's name, and with the headings above it, which
        are also its `metadata["heading"]`. The default tier is "semantic".
        """
        check_text("the document", text, LONGEST_DOCUMENT)
        check_name("source", shared.get("source", "chat"))
        own = checked_labels(metadata=shared.get("metadata")).get("metadata", {})
        entries = document_entries(text, shared.get("source", ""), shared.get("keep_secrets", False))
        entries = [entry | {"metadata": entry["metadata"] | own} for entry in entries]
        return self.remember_many(entries, **{"tier": "semantic"} | shared)

    def sync(
        self,
        folder: str | PathLike[str],
        *,
        glob: str = "*",
        encoding: str = "utf-8",
        keep_secrets: bool = False,
        allow_empty: bool = False,
    ) -> Synced:
        """Makes the passages from `folder` equal to its documents, and touches no other item.

        Only new passages are embedded, and those that are gone are erased as by `forget`. A file that cannot
        be read keeps its passages, with a warning. If a call is interrupted, the next one finishes its work.

        Args:
            glob: which files to add, at any depth. A file that is synced already stays so while it exists.
            encoding: of text files without a byte-order mark.
            keep_secrets: stores keys and passwords. Otherwise they are masked, with a warning.
            allow_empty: lets a missing or empty folder erase all of its passages. Otherwise it is an error.
        """
        from fastweights.store.writing.folders import Sync  # Few callers need the readers of files.

        self._check_trusted("sync a folder")
        check_text("the folder's path", printable(fspath(folder)))
        run = Sync(self._store, self._name, expanded(folder), glob, encoding, keep_secrets)
        result = run.run(allow_empty)
        for message in run.masks:
            warnings.warn(message, SecretMasked, stacklevel=2)
        for message in result.failed.values():
            warnings.warn(escaped(message), NotSynced, stacklevel=2)
        return result

    def update(
        self,
        id: str,
        text: str | None = None,
        *,
        source: str | None = None,
        session: str | None = None,
        tags: Names | None = None,
        metadata: Metadata | None = None,
        keep_secrets: bool = False,
    ) -> Item:
        """Replaces what is given of a current item, and returns it. It keeps its id.

        An old text stays in `history`, under a new id. `source` is the new text's writer, if another.
        An empty label clears it. Secrets are masked as in `remember`, and the returned item shows the masks.
        """
        labels = checked_labels(None if session == "" else session, tags, metadata)
        labels = labels if keep_secrets else masked_labels(labels)
        labels |= {"session": None} if session == "" else {}
        if text is None and (source is not None or not labels):
            raise InputError("update needs a text, or else labels alone, such as tags; give one")
        if text is not None:
            writer = self.get(id).source if source is None else source
            offer = self._settled(Offer(text, source=writer, keep_secrets=keep_secrets), self._trust)
            offer.labels, text = labels, offer.text
            vector, background = self._store.embed([text])[0], self._store.background()
        with self._records(write=True) as records:
            (record := records.get(id)).check_yields_to(self._trust, "update")
            records.check_current(record)
            if text not in (None, record.text):
                # It is a correction, in which the new version takes over the id, and the old gets another.
                offer.supersedes = new_id()
                records.rename(record, offer.supersedes)
                records.add_event(records.now, "updated", offer.supersedes, offer.source)
                gate.write(records, offer, vector, background, self._budget, id)
            elif labels:
                records.relabel(replace(record, **labels))
                records.log("labelled", record, source)
            return records.item(records.get(id))

    def get(self, id: str) -> Item:
        """The item with this id, in any state. An unknown id is a ValueError."""
        with self._records(write=False) as records:
            return records.item(records.get(id))

    @_takes(Search)
    def recall(self, search: Search) -> list[Hit]:
        """The items that best match `query`, best first. The query is plain text, with no operators.

        A time in it, such as "last Tuesday", favours the items of that time.

        Args:
            k: the most hits. The default is 10, or with `max_tokens` as many as fit.
            tier, source: only items with this name, or with one of these.
            since, until: only items that were created or repeated in this period. A date, or a text such as
                "2025-03-01", includes all of that day. A datetime or a number is an instant, and the period
                is then `since ≤ time < until`.
            session, tags: only items of this session or one of these, and with all of these tags.
            where: only items whose metadata has these values, as in `{"project": "atlas"}`. In place of a
                value, a mapping may have "$ne", "$in", "$gt", "$gte", "$lt" or "$lte".
            min_relevance: leaves out the hits whose `relevance` is lower, so that the result may be empty.
                `fastweights.store.USUAL_THRESHOLD` suits the default embedder.
            latest_first: whether an item goes ahead of one that it says has changed, which is then marked.
            as_of: answers from the items that were current then. Those erased since are not found.
            max_tokens: a limit on the total size of the hits' texts. A hit that does not fit is skipped.
            count_tokens: gives a text's size. The default is a third of a text's UTF-8 bytes.
            strength_weight: w, from 0 to 1. A score is multiplied by `1 − w / (1 + strength)`, which favours
                items that are recent or often used.
            strengthen: whether the hits gain strength. They never do with `as_of`, for an untrusted caller,
                or in a store that cannot be written.
            include_faded: finds items that have expired too. They stay hidden until `revive`.
        """
        hits = recall(self._store, self._name, search, self._zone)
        if hits and search.strengthen and search.as_of is None and self._trust != "untrusted":
            # A little strength is not worth a wait for the disk.
            with suppress(ReadOnly, Unavailable), self._records(write=True, synced=False) as records:
                reinforce(records, hits)
        return hits

    def revive(self, id: str) -> Item:
        """Brings back an item that has expired, as if it were written now, and returns it."""
        with self._records(write=True) as records:
            (record := records.get(id)).check_yields_to(self._trust, "revive")
            if record.text is None:
                remedy = "write it again" if record.state in ERASED else "import a backup that has it"
                raise record.unfit(f"its text is gone, so {remedy}")
            if records.has_expired(record):
                records.revive(record)
            return records.item(records.get(id))

    def forget(self, id: str | Iterable[str], *more: str) -> int:
        """Erases these items' texts from the file's bytes, and returns how many texts went.

        Their earlier versions go too, and a later correction stays. If the disk is full, or another program
        keeps reading the file, it may raise an OSError: the texts are then out of every result, and
        `AgentMemory.erasure_unfinished` is true.
        """
        ids = (*id, *more) if isinstance(id, Iterable) and not isinstance(id, str) else (id, *more)
        with self._records(write=True) as records:
            count = lifecycle.forget(records, ids, self._trust)
        self._store.database.scrub()
        return count

    def revoke(self, source: str) -> int:
        """Forgets all that `source` wrote, restores what it superseded, and returns how many texts went."""
        self._check_trusted("revoke a source")
        check_name("source", source)
        with self._records(write=True) as records:
            count = lifecycle.revoke(records, source)
        self._store.database.scrub()
        return count

    def approve(self, id: str) -> None:
        """Lets recall find an item that is in quarantine. It is still marked as untrusted."""
        self._check_trusted("approve an item")
        with self._records(write=True) as records:
            lifecycle.approve(records, records.get(id))

    def history(self, id: str) -> list[Item]:
        """Every version of an item, oldest first. Any version's id will do."""
        with self._records(write=False) as records:
            return list(map(records.item, records.versions(records.get(id))))

    @_takes(Listing)
    def items(self, listing: Listing) -> list[Item]:
        """The items in a state, in the order of writing. "quarantined" lists those that wait for approval.

        For pages, give a `limit`, and the id of the previous page's last item as `after`. The filters are
        those of `recall`.
        """
        said = listing.span(self._zone)
        with self._records(write=False) as records:
            return list(islice(listing.items(records, [listing.state], said), listing.limit))

    def log(self, id: str | None = None) -> list[Event]:
        """The audit log of the tenant, or of one item, oldest first."""
        with self._records(write=False) as records:
            events = records.events(None if id is None else records.get(id).id)
        return [Event(time=as_datetime(event.pop("time")), **event) for event in events]

    def stats(self) -> dict[str, dict[str, Any]]:
        """By tier: its limits, and its counts of "current", "quarantined" and "superseded" items.

        Each tier also has "forgot", which counts the other items by state, and "refused", which counts the
        texts that were not stored by reason.
        """
        with self._records(write=False) as records:
            return lifecycle.stats(records)

    def consolidate(self) -> dict[str, int]:
        """Logs what has expired, promotes items that qualify, and returns the count of each."""
        with self._records(write=True) as records:
            counts = {"expired": lifecycle.log_expired(records), "promoted": lifecycle.promote(records)}
        return {action: count for action, count in counts.items() if count}

    def export_file(self, path: str | PathLike[str]) -> int:
        """Writes all of this tenant as JSON Lines, and returns the number of items."""
        self._check_trusted("export")
        return exports.write_export(self._store, self._name, expanded(path))

    def import_file(
        self, path: str | PathLike[str], *, encoding: str = "utf-8", keep_secrets: bool = False
    ) -> int:
        """Adds an export, or lines such as `{"text": "..."}`, and returns how many items came or came back.

        The file is imported whole or not at all, and its texts do not pass the gate. An item that has
        expired or been evicted since the export comes back. One that this tenant already has, or has
        forgotten, is skipped. One that the export shows as forgotten or revoked is erased here too.
        Secrets in plain lines are masked, with a warning, unless `keep_secrets` is set.
        """
        self._check_trusted("import")
        export = exports.read_export(expanded(path), encoding, self._store.now(), self._zone)
        masks = () if keep_secrets else export.mask_secrets()
        count = merge.import_export(self._store, self._name, export)
        for message in masks:
            warnings.warn(message, SecretMasked, stacklevel=2)
        return count

    aremember = _in_thread(remember)
    aremember_many = _in_thread(remember_many)
    aremember_messages = _in_thread(remember_messages)
    aremember_document = _in_thread(remember_document)
    async_ = _in_thread(sync)  # `async` is a keyword.
    aupdate = _in_thread(update)
    aget = _in_thread(get)
    arecall = _in_thread(recall)
    arevive = _in_thread(revive)
    aforget = _in_thread(forget)
    arevoke = _in_thread(revoke)
    aapprove = _in_thread(approve)
    ahistory = _in_thread(history)
    aitems = _in_thread(items)
    alog = _in_thread(log)
    astats = _in_thread(stats)
    aconsolidate = _in_thread(consolidate)
    aexport_file = _in_thread(export_file)
    aimport_file = _in_thread(import_file)

    def _records(self, write: bool, **how: bool) -> AbstractContextManager[lifecycle.Records]:
        return self._store.records(self._name, write, **how)

    def _settled(self, offer: Offer, most: Trust) -> Offer:
        offer.writer = min(most, self._lowered(offer.trust), key=TRUSTS.index)
        if offer.time is not None:
            said = given_time("time", offer.time, self._store.now(), self._zone)
            offer.said = None if is_placeholder(said) else said
        return offer

    def _lowered(self, trust: Trust | None) -> Trust:
        if trust is not None:
            check(TRUSTS[: TRUSTS.index(self._trust) + 1], trust=trust)
        return trust or self._trust

    def _write(self, offers: list[Offer]) -> list[Remembered]:
        if not offers:
            return []
        vectors, background = self._store.embed([offer.text for offer in offers]), self._store.background()
        with self._records(write=True, create=True) as records:
            pairs = zip(offers, vectors, strict=True)
            return [gate.write(records, offer, vector, background, self._budget) for offer, vector in pairs]

    def _check_trusted(self, action: str) -> None:
        if self._trust != "trusted":
            raise InputError(f"an {self._trust} caller cannot {action}; open the tenant as trusted")
