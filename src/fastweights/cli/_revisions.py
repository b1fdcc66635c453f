"""`fastweights revisions`. Only a replay needs the base model."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fastweights.cli._options import BaseModel, Encoding, Glob, Memory, TextKey
from fastweights.evals._settings import Texts

if TYPE_CHECKING:
    from fastweights.reader._folder import MemoryFolder

revisions_app = typer.Typer(help="Look at, take back, copy or check what a memory has read.")


@revisions_app.command()
def log(
    memory: Memory,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, with every field and hash.")] = False,
) -> None:
    """List every read, rejected read, rollback and fork, oldest first."""
    from fastweights.reader._log_table import log_table

    stored = _open(memory, read_only=True).log
    print(*(map(json.dumps, stored.records()) if as_json else log_table(stored)), sep="\n")


@revisions_app.command()
def rollback(
    revision: Annotated[int, Argument(min=0, help="A kept revision, or 0 for none.", metavar="REVISION")],
    memory: Memory,
) -> None:
    """Make another revision the current one. The log keeps all that happened."""
    with closing(_open(memory, read_only=False)) as folder:
        folder.rollback(revision)
    print(f"{memory} is at revision {revision}")


@revisions_app.command()
def fork(
    new: Annotated[Path, Argument(help="A new or empty folder.", metavar="NEW")],
    memory: Memory,
    revision: Annotated[int | None, Option(min=0, help="Where to start.", show_default="the current")] = None,
) -> None:
    """Copy the log and one revision to a new folder, which then goes its own way."""
    with closing(_open(memory, read_only=True).fork(new, revision)) as forked:
        print(f"{new} is at revision {forked.log.revision}")


@revisions_app.command()
def verify(
    memory: Memory,
    files: Annotated[
        list[str] | None, Argument(help="The texts that it read, in any order.", metavar="[FILE]...")
    ] = None,
    model: BaseModel = None,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
) -> None:
    """Check the log and the kept revisions against their hashes. With files, read them again and compare."""
    texts = Texts(files or [], glob, encoding, text_key).outside(memory).checked()
    folder = _open(memory, read_only=True)
    folder.check_kept()
    if files:
        from fastweights.evals._reading import verify_files

        verify_files(texts, memory, model)
    else:
        print("The log and the kept revisions match their hashes. To replay the texts too, give their files.")


def _open(path: Path, read_only: bool) -> "MemoryFolder":
    from fastweights.reader._folder import MemoryFolder

    return MemoryFolder.open(path, read_only=read_only)
