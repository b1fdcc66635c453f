"""`fastweights memory`: each command opens a store, calls a method of `Tenant`, and prints the result.

Only the commands that embed text (add, search, import and serve) load a model, so the others start quickly.
"""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastweights.cli.options import Encoding
from fastweights.common.errors import InputError
from fastweights.common.terminal import printable, table_lines
from fastweights.store import AgentMemory, Item
from fastweights.store.inputs import check_name, check_text, expanded, local, span
from fastweights.store.items import TierName, Trust
from fastweights.store.sqlite.database import UnfinishedErasure
from fastweights.store.transfer import read_export

memory_app = typer.Typer(help="An agent's memory, in one SQLite file.")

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


@memory_app.command()
def add(
    text: Annotated[str, Argument(help="What to remember.", metavar="TEXT")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    tier: Annotated[TierName | None, Option(help="How long it lasts.", show_default="episodic")] = None,
    source: SourceOption = "cli",
    trust: TrustOption = "trusted",
    supersedes: Annotated[str | None, Option(help="The item that this corrects.", metavar="ID")] = None,
    budget: BudgetOption = None,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Offer a text to the write gate, and say what became of it."""
    check_text("the text", text)
    check_name("--tenant", tenant)
    check_name("--source", source)
    with _open(store, embedder, embeds=True, creates=True) as opened:
        memory = opened.tenant(tenant, trust=trust, budget=budget)
        result = memory.remember(text, tier, source, supersedes)
    if as_json:
        return _print_json(asdict(result))
    verdict = "Stored" if result.stored else "Not stored"
    verdict += f" ({result.reason}, surprise {result.surprise:.2f})"
    print(f"{verdict}: {printable(result.id)}" if result.id else verdict)
    for item in result.conflicts:
        print(f"May conflict with {printable(item.id)}: {printable(item.text or '')}")


@memory_app.command()
def search(
    query: Annotated[str, Argument(help="Plain text.", metavar="QUERY")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    k: Annotated[int | None, Option("-k", "--k", min=1, help="The most hits.", show_default="10")] = None,
    tier: Annotated[list[str] | None, Option(help="Only from this tier. May repeat.")] = None,
    source: Annotated[list[str] | None, Option(help="Only from this source. May repeat.")] = None,
    since: Annotated[
        str | None, Option(help="Written in this day or time, or later.", metavar="TIME")
    ] = None,
    until: Annotated[
        str | None, Option(help="Written in this day or time, or earlier.", metavar="TIME")
    ] = None,
    as_of: Annotated[str | None, Option(help="As the memory stood then.", metavar="TIME")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in all the hits.")] = None,
    include_faded: Annotated[bool, Option("--include-faded", help="Faded and expired items too.")] = False,
    embedder: EmbedderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find items, best first. TIME is as in 2025-03-01 or 2025-03-01T09:30Z, and local unless it says."""
    times: dict[str, Any] = dict(since=since, until=until, as_of=as_of)
    for name, time in times.items():
        if time is not None:
            span(f"--{name.replace('_', '-')}", time)  # Refused before a model is loaded.
    with _open(store, embedder, embeds=True) as opened:
        memory = opened.tenant(tenant)
        hits = memory.recall(
            query,
            k,
            tier=tier or None,
            source=source or None,
            max_tokens=max_tokens,
            include_faded=include_faded,
            **times,
        )
    _print_items(list(hits), ["score", "state"] if include_faded else ["score"], as_json)


@memory_app.command()
def forget(
    ids: Annotated[list[str] | None, Argument(help="The items to erase.", metavar="[ID]...")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    source: Annotated[str | None, Option(help="Erase all that this source wrote.")] = None,
    everything: Annotated[bool, Option("--everything", help="Erase the tenant, and its log.")] = False,
) -> None:
    """Erase items for good, so that their texts are no longer in the file's bytes."""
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
        _print_items(memory.items("quarantined") if id is None else memory.history(id), ["state"], as_json)


@memory_app.command()
def revive(
    id: Annotated[str | None, Argument(help="An item that has faded or expired.", metavar="[ID]")] = None,
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    as_json: JsonOption = False,
) -> None:
    """Bring back an item that time has hidden. Without an id, list those that can come back."""
    with _open(store) as opened:
        memory = opened.tenant(tenant)
        items = [*memory.items("faded"), *memory.items("expired")] if id is None else [memory.revive(id)]
    _print_items([item for item in items if item.text is not None], ["state"], as_json)


@memory_app.command()
def history(
    id: Annotated[str, Argument(help="Any version of an item.", metavar="ID")],
    store: StoreOption = _STORE,
    tenant: TenantOption = _TENANT,
    as_json: JsonOption = False,
) -> None:
    """List an item's versions, oldest first."""
    with _open(store) as opened:
        _print_items(opened.tenant(tenant).history(id), ["state"], as_json)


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
) -> None:
    """Add the items of a JSON Lines file, all or none. Faded items come back, and erased ones do not."""
    check_name("--tenant", tenant)
    file = expanded(file)
    # Check the file before making a store, so that a bad one leaves nothing behind. A pipe cannot be read
    # twice, so it is not checked here.
    if not (expanded(store).exists() or file.is_fifo() or file.is_char_device()):
        read_export(file, encoding, now=datetime.now().timestamp(), zone=None)
    with _open(store, embedder, embeds=True, creates=True) as opened:
        print(f"Items imported: {opened.tenant(tenant).import_file(file, encoding=encoding):,}")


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
    embedder: EmbedderOption = None,
) -> None:
    """Serve one tenant, at one level of trust, over MCP on standard input and output."""
    if not find_spec("mcp"):
        raise InputError("the server needs the MCP SDK; run pip install 'fastweights[mcp]'")
    from fastweights.store.server import make_server

    check_name("--tenant", tenant)
    check_name("--source", source)
    with _open(store, embedder, creates=True) as opened:
        make_server(opened.tenant(tenant, trust=trust, budget=budget), source).run()


@contextmanager
def _open(
    path: Path, embedder: str | None = None, embeds: bool = False, creates: bool = False
) -> Iterator[AgentMemory]:
    """Opens the store. `embeds` says that a model will be loaded, and `creates` that it may be new."""
    if not (creates or expanded(path).exists()):
        raise InputError(f"{printable(str(path))} does not exist; name the store with --store")

    if embeds:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UnfinishedErasure)
        store = AgentMemory(path, embedder=embedder)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    with store:
        yield store


def _print_items(items: list[Item], first: list[str], as_json: bool) -> None:
    """As JSON, or as a table that begins with the columns `first`."""
    if as_json:
        return _print_json(list(map(asdict, items)))
    columns = (*first, "id", "created", "tier", "source", "trust", "text")
    rows = [[_cell(getattr(item, name)) for name in columns] for item in items]
    print(*(table_lines([[name.title() for name in columns], *rows]) if rows else ["No items."]), sep="\n")


def _cell(value: str | float | datetime | None) -> str:
    if isinstance(value, datetime):
        return local(value).replace(tzinfo=None).isoformat(" ", "minutes")
    return f"{value:.3f}" if isinstance(value, float) else printable(value or "")


def _print_json(value: object) -> None:
    print(json.dumps(value, default=datetime.isoformat))
