"""`fastweights memory`: each command opens a store, calls a method of `Tenant`, and prints the result.

Arguments are checked first, so that a mistake loads no model and leaves no new store behind.
"""

import gc
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from fastweights.cli.options import Encoding, Given, with_options
from fastweights.common.checks import Share, Size
from fastweights.common.errors import InputError, Unavailable, require
from fastweights.common.options import option
from fastweights.common.terminal import printable, table_lines, warn
from fastweights.store import USUAL_THRESHOLD, AgentMemory, Item, Tenant
from fastweights.store.inputs import check_name, expanded
from fastweights.store.items import TierName, Trust
from fastweights.store.sqlite.database import UnfinishedErasure
from fastweights.store.texts.credentials import SecretMasked, mask_warnings
from fastweights.store.texts.passages import NotSynced
from fastweights.store.times import as_zone, local, span
from fastweights.store.writing.exports import read_export
from fastweights.store.writing.gate import Offer

memory_app = Typer(
    help="An agent's memory, in one SQLite file.", add_completion=False, pretty_exceptions_enable=False
)


def _time(flag: str, text: str) -> str:
    span(flag, text)
    return text


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"""{flag} is not JSON; give an object, as in '{{"project": "atlas"}}'""") from None


_time_option = partial(option, None, metavar="TIME", parse=_time)
_json_option = partial(option, None, metavar="JSON", parse=_json)


@dataclass(frozen=True, kw_only=True)
class Place:
    """The tenant that a command works on, and how it prints."""

    store: Path = option(Path("memory.db"), "The store's file.", metavar="FILE", envvar="FASTWEIGHTS_STORE")
    tenant: str = option("default", "Whose memory.", metavar="NAME", envvar="FASTWEIGHTS_TENANT")
    embedder: str | None = option(
        None, "A Hugging Face name or a folder.", shown="the store's; all-MiniLM-L6-v2 for a new one"
    )
    zone: tzinfo | None = option(
        None,
        "The user's time zone, such as Europe/Oslo. A command that writes keeps it in the store.",
        envvar="FASTWEIGHTS_ZONE",
        shown="the tenant's, or else this machine's",
        parse=as_zone,
    )
    as_json: bool = option(False, "Print JSON, with every field.", flag="--json")

    @contextmanager
    def opened(self, creates: bool = False) -> Iterator[AgentMemory]:
        check_name("--tenant", self.tenant)
        if not (creates or expanded(self.store).exists()):
            raise InputError(f"{printable(str(self.store))} does not exist; name the store with --store")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            for category in (UnfinishedErasure, SecretMasked, NotSynced):
                warnings.simplefilter("always", category)
            with AgentMemory(self.store, embedder=self.embedder) as store:
                yield store

    @contextmanager
    def existing(self) -> Iterator[Tenant]:
        """The zone is for this once, and leaves the tenant's own as it is."""
        with self.opened() as store:
            (memory := store.tenant(self.tenant))._given_zone = self.zone
            yield memory

    def show(self, memory: Tenant, items: Sequence[Item], *first: str) -> None:
        """As JSON, or as a table that begins with the columns `first`."""
        if self.as_json:
            return _print_json(list(map(asdict, items)))
        columns, zone = (*first, "id", "created", "tier", "source", "trust", "text"), memory._zone
        rows = [[_cell(getattr(item, name), zone) for name in columns] for item in items]
        print(*(table_lines([list(map(str.title, columns)), *rows]) if rows else ["No items."]), sep="\n")


@dataclass(kw_only=True)
class Labels:
    session: str | None = option(None, "The conversation or task.", metavar="NAME")
    tags: list[str] = option([], "A tag. May repeat.", flag="--tag", metavar="NAME")
    metadata: Any = _json_option("""An object, as in '{"project": "atlas"}'.""")


@dataclass(kw_only=True)
class Note(Labels):
    tier: TierName | None = option(None, "How long it lasts.", shown="episodic")
    supersedes: str | None = option(None, "The item that this corrects.", metavar="ID")
    time: str | None = _time_option("When it was said.", shown="now")


@dataclass(kw_only=True)
class Filters(Labels):
    where: Any = _json_option("Values that the metadata must have.")
    tier: list[TierName] = option([], "Only from this tier. May repeat.", metavar="NAME")
    source: list[str] = option([], "Only from this source. May repeat.", metavar="NAME")
    since: str | None = _time_option("Written in this day or time, or later.")
    until: str | None = _time_option("Written in this day or time, or earlier.")


@dataclass(kw_only=True)
class Searching(Filters):
    min_relevance: Share = option(0, f"Leave out weaker hits. Try {USUAL_THRESHOLD}.")
    as_of: str | None = _time_option("As the memory stood then.")
    max_tokens: Size | None = option(None, "The most tokens in all the hits.")
    include_faded: bool = option(False, "Expired items too.")


TrustOption = Annotated[Trust, Option(help="Untrusted text is quarantined.")]
Source = Annotated[str, Option(help="Who or what said it.")]
Budget = Annotated[float | None, Option(min=0, max=1, help="The share of new texts to keep.")]
Secrets = Annotated[bool, Option("--keep-secrets", help="Store keys and passwords, and do not mask them.")]


def _command(name: str, but: Sequence[str] = ()) -> Callable[[Callable[..., None]], object]:
    return lambda function: memory_app.command(name)(with_options(but)(function))


@_command("add")
def add(
    text: Annotated[str, Argument(help="What to remember.", metavar="TEXT")],
    place: Place,
    note: Given[Note],
    source: Source = "cli",
    trust: TrustOption = "trusted",
    budget: Budget = None,
    keep_secrets: Secrets = False,
) -> None:
    """Offer a text to the write gate, and say what became of it."""
    note.update(text=text, source=source, keep_secrets=keep_secrets)
    Offer(**note)  # This checks them.
    with place.opened(creates=True) as store:
        result = store.tenant(place.tenant, trust=trust, budget=budget, zone=place.zone).remember(**note)
    for warning in result.warnings:
        warn(warning)
    if place.as_json:
        return _print_json(asdict(result))
    verdict = "Stored" if result.stored else "Not stored"
    verdict += f" ({result.reason}, surprise {result.surprise:.2f})"
    print(f"{verdict}: {printable(result.id)}" if result.id else verdict)
    for item in result.conflicts:
        print(f"May conflict with {printable(item.id)}: {printable(item.text or '')}")


@_command("sync", but=["zone"])
def sync(
    folder: Annotated[str, Argument(help="Text, Markdown, CSV, HTML, PDF and Word files.", metavar="FOLDER")],
    place: Place,
    glob: Annotated[str, Option(help="Which files to add, at any depth.", metavar="PATTERN")] = "*",
    encoding: Encoding = "utf-8",
    keep_secrets: Secrets = False,
    empty: Annotated[bool, Option("--allow-empty", help="Let an empty folder erase its passages.")] = False,
) -> None:
    """Make the passages from a folder equal to its documents. If a file fails, the status is 1."""
    if not (empty or expanded(place.store).exists() or expanded(folder).is_dir()):
        raise InputError(f"{printable(folder)} is not a folder; check the path")
    with place.opened(creates=True) as store:
        result = store.tenant(place.tenant).sync(
            folder, glob=glob, encoding=encoding, keep_secrets=keep_secrets, allow_empty=empty
        )
    if place.as_json:
        _print_json(asdict(result))
    else:
        for change in ("added", "updated", "removed"):
            for name in getattr(result, change):
                print(f"{change.title()}: {printable(name)}")
        print("Files:", ", ".join(f"{len(names):,} {change}" for change, names in vars(result).items()))
    if result.failed:
        raise Exit(1)


@_command("search", but=["metadata"])
def search(
    query: Annotated[str, Argument(help="Plain text.", metavar="QUERY")],
    place: Place,
    given: Given[Searching],
    k: Annotated[int | None, Option("-k", "--k", min=1, help="The most hits.", show_default="10")] = None,
) -> None:
    """Find items, best first. TIME is as in 2025-03-01 or 2025-03-01T09:30Z, and local unless it says."""
    with place.existing() as memory:
        hits = memory.recall(query, k, **given)
        place.show(memory, hits, *(["score", "state"] if given.get("include_faded") else ["score"]))
    for hit in hits:
        if hit.newer and not place.as_json:
            print(f"{printable(hit.id)} may be out of date: see {printable(hit.newer)}.")


@_command("list", but=["metadata", "embedder"])
def list_items(
    place: Place,
    filters: Given[Filters],
    limit: Annotated[int, Option(min=1, help="The most items.")] = 20,
    after: Annotated[str | None, Option(help="The last item of the previous page.", metavar="ID")] = None,
) -> None:
    """List current items, newest first."""
    with place.existing() as memory:
        place.show(memory, memory.items(limit=limit, after=after, newest_first=True, **filters))


@_command("update", but=["zone"])
def update(
    id: Annotated[str, Argument(help="A current item.", metavar="ID")],
    place: Place,
    labels: Given[Labels],
    text: Annotated[str | None, Argument(help="Its new text.", metavar="[TEXT]")] = None,
    keep_secrets: Secrets = False,
) -> None:
    """Replace an item's text or labels. It keeps its id, and `history` has the old text.

    To clear a label, give --tag '', --session '' or --metadata '{}'.
    """
    if labels.get("tags") == [""]:
        labels["tags"] = []
    with place.existing() as memory:
        place.show(memory, [item := memory.update(id, text, keep_secrets=keep_secrets, **labels)])
    for warning in mask_warnings(text and item.text, *(getattr(item, name) for name in labels)):
        warn(warning)


@_command("forget", but=["zone", "embedder", "as_json"])
def forget(
    place: Place,
    ids: Annotated[list[str] | None, Argument(help="The items to erase.", metavar="[ID]...")] = None,
    source: Annotated[str | None, Option(help="Erase all that this source wrote.")] = None,
    everything: Annotated[bool, Option("--everything", help="Erase the tenant, and its log.")] = False,
) -> None:
    """Erase items and their earlier versions, so that their texts are no longer in the file's bytes."""
    if bool(ids) + (source is not None) + everything != 1:
        raise InputError("forget takes ids, --source or --everything; give one of them")
    with place.opened() as store:
        if (tenant := place.tenant) not in store.tenants():
            raise InputError(f"{printable(str(place.store))} has no tenant {tenant!r}; check --tenant")
        if ids:
            count = store.tenant(tenant).forget(ids)
        elif source is None:
            count = store.erase_tenant(tenant)
        elif not (count := store.tenant(tenant).revoke(source)):
            raise InputError(f"the tenant holds no text from the source {source!r}; check --source")
    print(f"Items erased: {count:,}")


@_command("approve", but=["zone", "embedder"])
def approve(place: Place, id: Annotated[str | None, Argument(metavar="[ID]")] = None) -> None:
    """Let an item out of quarantine. Without an id, list the items that wait there."""
    with place.existing() as memory:
        if id is not None:
            memory.approve(id)
        place.show(memory, memory.items("quarantined") if id is None else memory.history(id), "state")


@_command("revive", but=["zone", "embedder"])
def revive(place: Place, id: Annotated[str | None, Argument(metavar="[ID]")] = None) -> None:
    """Bring back an item that has expired. Without an id, list those that can come back."""
    with place.existing() as memory:
        items = memory.items("expired") if id is None else [memory.revive(id)]
        place.show(memory, [item for item in items if item.text is not None], "state")


@_command("history", but=["zone", "embedder"])
def history(id: Annotated[str, Argument(help="Any version of an item.", metavar="ID")], place: Place) -> None:
    """List an item's versions, oldest first."""
    with place.existing() as memory:
        place.show(memory, memory.history(id), "state")


@_command("stats", but=["zone", "embedder"])
def stats(place: Place) -> None:
    """Show what each tier holds, and what it forgot or refused, and why."""
    with place.existing() as memory:
        tiers = memory.stats()
    if place.as_json:
        return _print_json(tiers)
    counts, reasons = ("current", "capacity", "quarantined", "superseded"), ("forgot", "refused")
    rows = [
        [name, *(f"{tier[key]:,}" for key in counts)]
        + [", ".join(f"{printable(reason)} {n:,}" for reason, n in tier[key].items()) for key in reasons]
        for name, tier in tiers.items()
    ]
    print(*table_lines([[name.title() for name in ("tier", *counts, *reasons)], *rows]), sep="\n")


@_command("import", but=["as_json"])
def import_file(
    file: Annotated[Path, Argument(help='An export, or lines such as {"text": "..."}.', metavar="FILE")],
    place: Place,
    encoding: Encoding = "utf-8",
    keep_secrets: Secrets = False,
) -> None:
    """Add the items of a JSON Lines file, all or none. Expired items come back, and erased ones do not."""
    file = expanded(file)
    if not (expanded(place.store).exists() or file.is_fifo() or file.is_char_device()):
        read_export(file, encoding, datetime.now().timestamp(), place.zone)  # A pipe cannot be read twice.
    with place.opened(creates=True) as store:
        memory = store.tenant(place.tenant, zone=place.zone)
        print(f"Items imported: {memory.import_file(file, encoding=encoding, keep_secrets=keep_secrets):,}")


@_command("export", but=["zone", "embedder", "as_json"])
def export(file: Annotated[Path, Argument(metavar="FILE")], place: Place) -> None:
    """Write a tenant's items, versions and log to a JSON Lines file."""
    with place.existing() as memory:
        print(f"Items exported: {memory.export_file(file):,}")


@_command("serve", but=["as_json"])
def serve(
    place: Place,
    trust: TrustOption = "ordinary",
    source: Source = "mcp",
    budget: Budget = None,
    keep_secrets: Secrets = False,
    min_relevance: Annotated[float, Option(min=0, max=1, help="Leave out weaker hits.")] = 0,
) -> None:
    """Serve one tenant, at one level of trust, over MCP on standard input and output."""
    require("the server", "mcp", extra="mcp")
    check_name("--source", source)
    with place.opened(creates=True) as store:
        # The model loads while the SDK is imported, which makes so many classes that collecting them is slow.
        Thread(target=_prepare, args=(store.load_embedder,)).start()
        gc.disable()
        from fastweights.agents.mcp import make_server

        memory = store.tenant(place.tenant, trust=trust, budget=budget, zone=place.zone)
        server = make_server(memory, source, min_relevance, keep_secrets)
        gc.freeze()
        gc.enable()
        # A first search reads the tenant, which is then done before the model asks.
        Thread(target=_prepare, args=(partial(memory.recall, "?", 0),)).start()
        server.run()


def _prepare(step: Callable[[], object]) -> None:
    with suppress(ValueError, Unavailable):  # The first call that needs it tries again, and says why.
        step()


def _cell(value: str | float | datetime | None, zone: tzinfo | None) -> str:
    if isinstance(value, datetime):
        return local(value, zone).replace(tzinfo=None).isoformat(" ", "minutes")
    return f"{value:.3f}" if isinstance(value, float) else printable(value or "")


def _print_json(value: object) -> None:
    print(json.dumps(value, default=datetime.isoformat))
