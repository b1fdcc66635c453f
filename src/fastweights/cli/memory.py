"""`fastweights memory`: each command opens a store, calls a method of `Tenant`, and prints the result.

Only the commands that embed text load a model, so the others start quickly.
"""

import gc
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastweights.cli.options import Encoding
from fastweights.common.errors import InputError, Unavailable, require
from fastweights.common.terminal import printable, table_lines
from fastweights.store import USUAL_THRESHOLD, AgentMemory, Item, Tenant
from fastweights.store.inputs import check_name, check_text, expanded
from fastweights.store.items import TierName, Trust
from fastweights.store.labels import checked_labels
from fastweights.store.sqlite.database import UnfinishedErasure
from fastweights.store.texts.credentials import SecretMasked, mask_warnings
from fastweights.store.texts.passages import NotSynced
from fastweights.store.times import as_zone, local, span

memory_app = typer.Typer(
    help="An agent's memory, in one SQLite file.", add_completion=False, pretty_exceptions_enable=False
)

_STORE, _TENANT = Path("memory.db"), "default"
StoreOption = Annotated[Path, Option(help="The store's file.", metavar="FILE", envvar="FASTWEIGHTS_STORE")]
TenantOption = Annotated[str, Option(help="Whose memory.", metavar="NAME", envvar="FASTWEIGHTS_TENANT")]
EmbedderOption = Annotated[
    str | None,
    Option(
        help="A Hugging Face name or a folder.", show_default="the store's; all-MiniLM-L6-v2 for a new one"
    ),
]
TrustOption = Annotated[Trust, Option(help="Untrusted text is quarantined.")]
SourceOption = Annotated[str, Option(help="Who or what said it.")]
BudgetOption = Annotated[
    float | None, Option(min=0, max=1, help="The share of new texts to keep.", show_default="all")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, with every field.")]
ZoneOption = Annotated[
    str | None,
    Option(
        help="The user's time zone, such as Europe/Oslo. A command that writes keeps it in the store.",
        envvar="FASTWEIGHTS_ZONE",
        show_default="the tenant's, or else this machine's",
    ),
]
SecretsOption = Annotated[
    bool, Option("--keep-secrets", help="Store keys and passwords, which are otherwise masked.")
]
SessionOption = Annotated[str | None, Option(help="The conversation or task.", metavar="NAME")]
TagOption = Annotated[list[str] | None, Option("--tag", help="A tag. May repeat.", metavar="NAME")]
MetadataOption = Annotated[
    str | None, Option(help='An object, as in \'{"project": "atlas"}\'.', metavar="JSON")
]
WhereOption = Annotated[str | None, Option(help="Values that the metadata must have.", metavar="JSON")]
TiersOption = Annotated[list[str] | None, Option(help="Only from this tier. May repeat.")]
SourcesOption = Annotated[list[str] | None, Option(help="Only from this source. May repeat.")]
SinceOption = Annotated[str | None, Option(help="Written in this day or time, or later.", metavar="TIME")]
UntilOption = Annotated[str | None, Option(help="Written in this day or time, or earlier.", metavar="TIME")]


@memory_app.command()
def add(
    text: Annotated[str, Argument(help="What to remember.", metavar="TEXT")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    tier: Annotated[TierName | None, Option(help="How long it lasts.", show_default="episodic")] = None,
    source: SourceOption = "cli",
    trust: TrustOption = "trusted",
    supersedes: Annotated[str | None, Option(help="The item that this corrects.", metavar="ID")] = None,
    time: Annotated[
        str | None, Option("--time", help="When it was said.", metavar="TIME", show_default="now")
    ] = None,
    session: SessionOption = None,
    tags: TagOption = None,
    metadata: MetadataOption = None,
    zone: ZoneOption = None,
    budget: BudgetOption = None,
    keep_secrets: SecretsOption = False,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Offer a text to the write gate, and say what became of it."""
    check_text("the text", text)
    check_name("--tenant", tenant)
    check_name("--source", source)
    labels = checked_labels(session, tags or None, _parsed("--metadata", metadata))
    _check_times(own_zone := as_zone("--zone", zone), time=time)
    with _open(store, embedder, creates=True) as opened:
        memory = opened.tenant(tenant, trust=trust, budget=budget, zone=own_zone)
        result = memory.remember(
            text, tier, source, supersedes, time=time, keep_secrets=keep_secrets, **labels
        )
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        return _print_json(asdict(result))
    verdict = "Stored" if result.stored else "Not stored"
    verdict += f" ({result.reason}, surprise {result.surprise:.2f})"
    print(f"{verdict}: {printable(result.id)}" if result.id else verdict)
    for item in result.conflicts:
        print(f"May conflict with {printable(item.id)}: {printable(item.text or '')}")


@memory_app.command()
def sync(
    folder: Annotated[str, Argument(help="Text, Markdown, CSV, HTML, PDF and Word files.", metavar="FOLDER")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    glob: Annotated[str, Option(help="Which files to add, at any depth.", metavar="PATTERN")] = "*",
    encoding: Encoding = "utf-8",
    keep_secrets: SecretsOption = False,
    allow_empty: Annotated[
        bool, Option("--allow-empty", help="Let a missing or empty folder erase its passages.")
    ] = False,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make the passages from a folder equal to its documents. If a file fails, the status is 1."""
    check_name("--tenant", tenant)
    # A folder that is not there leaves no new store behind.
    if not (allow_empty or expanded(store).exists() or expanded(folder).is_dir()):
        raise InputError(f"{printable(folder)} is not a folder; check the path")
    with _open(store, embedder, creates=True) as opened, _printing_warnings():
        result = opened.tenant(tenant).sync(
            folder, glob=glob, encoding=encoding, keep_secrets=keep_secrets, allow_empty=allow_empty
        )
    if as_json:
        _print_json(asdict(result))
    else:
        for change in ("added", "updated", "removed"):
            for name in getattr(result, change):
                print(f"{change.title()}: {printable(name)}")
        print("Files:", ", ".join(f"{len(names):,} {change}" for change, names in vars(result).items()))
    if result.failed:
        raise typer.Exit(1)


@memory_app.command()
def search(
    query: Annotated[str, Argument(help="Plain text.", metavar="QUERY")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    k: Annotated[int | None, Option("-k", "--k", min=1, help="The most hits.", show_default="10")] = None,
    tier: TiersOption = None,
    source: SourcesOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    session: SessionOption = None,
    tags: TagOption = None,
    where: WhereOption = None,
    min_relevance: Annotated[
        float, Option(min=0, max=1, help=f"Leave out weaker hits. Try {USUAL_THRESHOLD}.")
    ] = 0,
    zone: ZoneOption = None,
    as_of: Annotated[str | None, Option(help="As the memory stood then.", metavar="TIME")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in all the hits.")] = None,
    include_faded: Annotated[bool, Option("--include-faded", help="Expired items too.")] = False,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find items, best first. TIME is as in 2025-03-01 or 2025-03-01T09:30Z, and local unless it says."""
    times: dict[str, Any] = dict(since=since, until=until, as_of=as_of)
    _check_times(own_zone := as_zone("--zone", zone), **times)
    labels: dict[str, Any] = dict(session=session, tags=tags, where=_parsed("--where", where))
    with _open(store, embedder) as opened:
        memory = _looking(opened, tenant, own_zone)
        hits = memory.recall(
            query,
            k,
            tier=tier or None,
            source=source or None,
            max_tokens=max_tokens,
            include_faded=include_faded,
            min_relevance=min_relevance,
            **times,
            **labels,
        )
        _print_items(memory, list(hits), ["score", "state"] if include_faded else ["score"], as_json)
    for hit in () if as_json else hits:
        if hit.newer:
            print(f"{printable(hit.id)} may be out of date: see {printable(hit.newer)}.")


@memory_app.command("list")
def list_items(
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    limit: Annotated[int, Option(min=1, help="The most items.")] = 20,
    after: Annotated[str | None, Option(help="The last item of the previous page.", metavar="ID")] = None,
    tier: TiersOption = None,
    source: SourcesOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    session: SessionOption = None,
    tags: TagOption = None,
    where: WhereOption = None,
    zone: ZoneOption = None,
    as_json: JsonOption = False,
) -> None:
    """List current items, newest first."""
    _check_times(own_zone := as_zone("--zone", zone), since=since, until=until)
    filters: dict[str, Any] = dict(tier=tier or None, source=source or None, since=since, until=until)
    filters |= dict(session=session, tags=tags, where=_parsed("--where", where))
    with _open(store) as opened:
        memory = _looking(opened, tenant, own_zone)
        _print_items(
            memory, memory.items(limit=limit, after=after, newest_first=True, **filters), [], as_json
        )


@memory_app.command()
def update(
    id: Annotated[str, Argument(help="A current item.", metavar="ID")],
    text: Annotated[str | None, Argument(help="Its new text.", metavar="[TEXT]")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    session: SessionOption = None,
    tags: TagOption = None,
    metadata: MetadataOption = None,
    keep_secrets: SecretsOption = False,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace an item's text or labels. It keeps its id, and `history` has the old text.

    To clear a label, give --tag '', --session '' or --metadata '{}'.
    """
    labels = checked_labels(None, [] if tags == [""] else tags or None, _parsed("--metadata", metadata))
    with _open(store, embedder) as opened:
        memory = opened.tenant(tenant)
        item = memory.update(id, text, session=session, keep_secrets=keep_secrets, **labels)
        _print_items(memory, [item], [], as_json)
    given = (getattr(item, name) for name in labels)
    for warning in mask_warnings(text and item.text, session and item.session, *given):
        print(f"warning: {warning}", file=sys.stderr)


@memory_app.command()
def forget(
    ids: Annotated[list[str] | None, Argument(help="The items to erase.", metavar="[ID]...")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    source: Annotated[str | None, Option(help="Erase all that this source wrote.")] = None,
    everything: Annotated[bool, Option("--everything", help="Erase the tenant, and its log.")] = False,
) -> None:
    """Erase items and their earlier versions, so that their texts are no longer in the file's bytes."""
    if bool(ids) + (source is not None) + everything != 1:
        raise InputError("forget takes ids, --source or --everything; give one of them")
    with _open(store) as opened:
        if tenant not in opened.tenants():
            raise InputError(f"{printable(str(store))} has no tenant {tenant!r}; check --tenant")
        if ids:
            count = opened.tenant(tenant).forget(ids)
        elif source is None:
            count = opened.erase_tenant(tenant)
        elif not (count := opened.tenant(tenant).revoke(source)):
            raise InputError(f"the tenant holds no text from the source {source!r}; check --source")
    print(f"Items erased: {count:,}")


@memory_app.command()
def approve(
    id: Annotated[str | None, Argument(help="An item in quarantine.", metavar="[ID]")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    as_json: JsonOption = False,
) -> None:
    """Let an item out of quarantine. Without an id, list the items that wait there."""
    with _open(store) as opened:
        memory = opened.tenant(tenant)
        if id is not None:
            memory.approve(id)
        _print_items(
            memory, memory.items("quarantined") if id is None else memory.history(id), ["state"], as_json
        )


@memory_app.command()
def revive(
    id: Annotated[str | None, Argument(help="An item that has expired.", metavar="[ID]")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    as_json: JsonOption = False,
) -> None:
    """Bring back an item that time has hidden. Without an id, list those that can come back."""
    with _open(store) as opened:
        memory = opened.tenant(tenant)
        items = memory.items("expired") if id is None else [memory.revive(id)]
        _print_items(memory, [item for item in items if item.text is not None], ["state"], as_json)


@memory_app.command()
def history(
    id: Annotated[str, Argument(help="Any version of an item.", metavar="ID")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    as_json: JsonOption = False,
) -> None:
    """List an item's versions, oldest first."""
    with _open(store) as opened:
        memory = opened.tenant(tenant)
        _print_items(memory, memory.history(id), ["state"], as_json)


@memory_app.command()
def stats(store: StoreOption = _STORE, tenant: TenantOption = _TENANT, as_json: JsonOption = False) -> None:
    """Show what each tier holds, and what it forgot or refused, and why."""
    with _open(store) as opened:
        tiers = opened.tenant(tenant).stats()
    if as_json:
        return _print_json(tiers)
    counts, reasons = ("current", "capacity", "quarantined", "superseded"), ("forgot", "refused")
    rows = [
        [name, *(f"{tier[key]:,}" for key in counts)]
        + [", ".join(f"{printable(reason)} {n:,}" for reason, n in tier[key].items()) for key in reasons]
        for name, tier in tiers.items()
    ]
    print(*table_lines([[name.title() for name in ("tier", *counts, *reasons)], *rows]), sep="\n")


@memory_app.command("import")
def import_file(
    file: Annotated[Path, Argument(help='An export, or lines such as {"text": "..."}.', metavar="FILE")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    embedder: EmbedderOption = None,
    encoding: Encoding = "utf-8",
    zone: ZoneOption = None,
    keep_secrets: SecretsOption = False,
) -> None:
    """Add the items of a JSON Lines file, all or none. Expired items come back, and erased ones do not."""
    from fastweights.store.writing.exports import read_export

    check_name("--tenant", tenant)
    file, own_zone = expanded(file), as_zone("--zone", zone)
    # Check the file before making a store, so that a bad one leaves nothing behind. A pipe cannot be read
    # twice, so it is not checked here.
    if not (expanded(store).exists() or file.is_fifo() or file.is_char_device()):
        read_export(file, encoding, now=datetime.now().timestamp(), zone=own_zone)
    with _open(store, embedder, creates=True) as opened, _printing_warnings():
        memory = opened.tenant(tenant, zone=own_zone)
        count = memory.import_file(file, encoding=encoding, keep_secrets=keep_secrets)
    print(f"Items imported: {count:,}")


@memory_app.command()
def export(
    file: Annotated[Path, Argument(help="The JSON Lines file to write.", metavar="FILE")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
) -> None:
    """Write a tenant's items, versions and log."""
    with _open(store) as opened:
        print(f"Items exported: {opened.tenant(tenant).export_file(file):,}")


@memory_app.command()
def serve(
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    trust: TrustOption = "ordinary",
    source: SourceOption = "mcp",
    budget: BudgetOption = None,
    keep_secrets: SecretsOption = False,
    embedder: EmbedderOption = None,
    zone: ZoneOption = None,
    min_relevance: Annotated[float, Option(min=0, max=1, help="Leave out weaker hits.")] = 0,
) -> None:
    """Serve one tenant, at one level of trust, over MCP on standard input and output."""
    require("the server", "mcp", extra="mcp")
    check_name("--tenant", tenant)
    check_name("--source", source)
    own_zone = as_zone("--zone", zone)
    with _open(store, embedder, creates=True) as opened:
        # The model loads while the SDK is imported, which makes so many classes that collecting them is slow.
        Thread(target=_prepare, args=(opened.load_embedder,)).start()
        gc.disable()
        from fastweights.agents.mcp import make_server

        memory = opened.tenant(tenant, trust=trust, budget=budget, zone=own_zone)
        server = make_server(memory, source, min_relevance, keep_secrets)
        gc.freeze()
        gc.enable()
        # A first search reads the tenant, which is then done before the model asks.
        Thread(target=_prepare, args=(partial(memory.recall, "?", 0),)).start()
        server.run()


def _prepare(step: Callable[[], object]) -> None:
    # The first call that needs it tries again, and reports the error.
    with suppress(ValueError, Unavailable):
        step()


def _parsed(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"""{name} is not JSON; give an object, as in '{{"project": "atlas"}}'""") from None


def _check_times(zone: tzinfo | None, **times: str | None) -> None:
    """So that a mistake is refused before a model is loaded, and under the option's name."""
    for name, time in times.items():
        if time is not None:
            span(f"--{name.replace('_', '-')}", time, zone)


@contextmanager
def _open(path: Path, embedder: str | None = None, creates: bool = False) -> Iterator[AgentMemory]:
    """Opens the store. `creates` says that it may be new."""
    if not (creates or expanded(path).exists()):
        raise InputError(f"{printable(str(path))} does not exist; name the store with --store")
    with _printing_warnings():
        store = AgentMemory(path, embedder=embedder)
    with store:
        yield store


@contextmanager
def _printing_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        for category in (UnfinishedErasure, SecretMasked, NotSynced):
            warnings.simplefilter("always", category)
        yield
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)


def _looking(store: AgentMemory, tenant: str, zone: tzinfo | None) -> Tenant:
    """For a command that only looks: its zone is for this once, and leaves the tenant's own as it is."""
    memory = store.tenant(tenant)
    memory._given_zone = zone
    return memory


def _print_items(memory: Tenant, items: list[Item], first: list[str], as_json: bool) -> None:
    """As JSON, or as a table that begins with the columns `first`."""
    if as_json:
        return _print_json(list(map(asdict, items)))
    columns, zone = (*first, "id", "created", "tier", "source", "trust", "text"), memory._zone
    rows = [[_cell(getattr(item, name), zone) for name in columns] for item in items]
    print(*(table_lines([[name.title() for name in columns], *rows]) if rows else ["No items."]), sep="\n")


def _cell(value: str | float | datetime | None, zone: tzinfo | None) -> str:
    if isinstance(value, datetime):
        return local(value, zone).replace(tzinfo=None).isoformat(" ", "minutes")
    return f"{value:.3f}" if isinstance(value, float) else printable(value or "")


def _print_json(value: object) -> None:
    print(json.dumps(value, default=datetime.isoformat))
