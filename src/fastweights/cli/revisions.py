"""`fastweights revisions` and `forget`: a memory's log and revisions. Only a replay loads the model."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast, get_args

from typer import Argument, Option, Typer

from fastweights.cli.options import Memory, ModelCode, with_options
from fastweights.cli.read import BaseOptions, texts_for
from fastweights.common.errors import InputError
from fastweights.common.options import DtypeName
from fastweights.common.terminal import escaped, table_lines
from fastweights.data.documents import TextOptions
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import Log

_HEADER = ("Time", "Action", "Revision", "Tokens", "Surprise", "Change", "Probe", "Text", "Source", "Verdict")

revisions_app = Typer(help="Look at, take back, copy or check what a memory has read.")


@revisions_app.command()
def log(
    memory: Memory,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, with every field and hash.")] = False,
) -> None:
    """List every read, rejected read, rollback, fork and forgetting, oldest first."""
    stored = MemoryFolder.open(memory, read_only=True).log
    print(*(map(json.dumps, stored.records()) if as_json else _table(stored)), sep="\n")


@revisions_app.command()
def rollback(
    revision: Annotated[int, Argument(min=0, help="A kept revision, or 0 for none.", metavar="REVISION")],
    memory: Memory,
) -> None:
    """Make another revision the current one. The log keeps all that happened."""
    with closing(MemoryFolder.open(memory, read_only=False)) as folder:
        folder.rollback(revision)
    print(f"{escaped(memory)} is at revision {revision}")


@revisions_app.command()
def fork(
    new: Annotated[Path, Argument(help="A new or empty folder.", metavar="NEW")],
    memory: Memory,
    revision: Annotated[int | None, Option(min=0, help="Where to start.", show_default="the current")] = None,
) -> None:
    """Copy the log and one revision to a new folder, which then goes its own way."""
    with closing(MemoryFolder.open(memory, read_only=True).fork(new, revision)) as forked:
        print(f"{escaped(new)} is at revision {forked.log.revision}")


@revisions_app.command()
@with_options(but=["plain"])
def verify(
    memory: Memory,
    files: Annotated[
        list[str] | None, Argument(help="The texts that it read, in any order.", metavar="[FILE]...")
    ] = None,
    *,
    text: TextOptions,
    base: BaseOptions,
) -> None:
    """Check the log and the kept revisions against their hashes. With files, read them again and compare.

    Here --device and --dtype default to those that the texts were read with.
    """
    if not files and (base.device, base.dtype, base.code) != ("auto", "auto", ModelCode()):
        raise InputError(
            "--device, --dtype and your code are for a replay; give the files, or leave them out"
        )
    texts, folder = texts_for(memory, text.texts_at(files or [])), MemoryFolder.open(memory, read_only=True)
    folder.check_kept()
    if not files:
        print("The log and the kept revisions match their hashes. To replay the texts too, give their files.")
        return
    # Another device or type would give other bits, so "auto" follows the first read. If that was on a GPU,
    # the device stays "auto", which finds this machine's.
    for first in folder.log.documents()[:1]:
        if base.device == "auto" and first.device == "cpu":
            base = replace(base, device="cpu")
        if base.dtype == "auto" and first.dtype in get_args(DtypeName):
            base = replace(base, dtype=cast(DtypeName, first.dtype))
    given = [texts.text(Path(file)) for file in texts.paths]
    with base.open_reader(memory, read_only=True) as reader:
        count = reader.verify(given, progress=True)
    print(f"Revision {reader.revision} equals a replay, bit for bit. Texts replayed: {count}.")


def forget(
    sources: Annotated[
        list[str], Argument(help="Files, as `revisions log` names them.", metavar="SOURCE...")
    ],
    memory: Memory,
) -> None:
    """Erase documents from a memory, with the older revisions that hold them. It cannot be undone."""
    from fastweights.reader.changes import Draft, forgettable

    with closing(MemoryFolder.open(memory, read_only=False)) as folder:
        for name in [forgettable(folder.log, name) for name in sources]:
            outcome = "forgotten" if Draft(folder).forget(name) else "already gone"
            print(f"{escaped(name)}: {outcome}; revision {folder.log.revision}")


def _table(log: Log) -> Iterator[str]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = [
        (
            entry.time,
            entry.action,
            f"{entry.parent} > {entry.revision}" if entry.parent != entry.revision else str(entry.revision),
            figure(entry.tokens, ","),
            figure(entry.surprise, ".3f"),
            figure(entry.change, ".2%"),
            figure(entry.probe, "+.3f"),
            (entry.text_hash or "")[:8],
            "" if entry.action == "rollback" else entry.name,
            entry.verdict if entry.action == "read" else "",
        )
        for entry in log.entries
    ]
    yield from table_lines([_HEADER, *rows])
    yield f"Current revision: {log.revision}. Kept: {', '.join(map(str, (0, *log.kept)))}."
    keep, margin = ("none" if limit is None else limit for limit in (log.keep, log.probe_margin))
    yield f"Limit on kept revisions: {keep}. Probe margin: {margin}."
    if log.entries:
        yield f"Hash of the last entry: {log.hashed_entries()[-1].hash}"
