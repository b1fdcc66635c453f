"""`fastweights revisions` and `forget`: a memory's log and revisions. Only a replay loads the model."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fastweights.cli.options import (
    BaseModel,
    Device,
    Dtype,
    Encoding,
    Glob,
    Memory,
    MixerCode,
    ModelMemoryCode,
    RuleCode,
    TextKey,
)
from fastweights.cli.read import model_code, open_reader, texts_for
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.data.documents import Texts

if TYPE_CHECKING:
    from fastweights.models.user_code import UserCode
    from fastweights.reader.folder import MemoryFolder

revisions_app = typer.Typer(help="Look at, take back, copy or check what a memory has read.")


@revisions_app.command()
def log(
    memory: Memory,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, with every field and hash.")] = False,
) -> None:
    """List every read, rejected read, rollback, fork and forgetting, oldest first."""
    from fastweights.reader.log import log_table

    stored = _open_folder(memory, read_only=True).log
    print(*(map(json.dumps, stored.records()) if as_json else log_table(stored)), sep="\n")


@revisions_app.command()
def rollback(
    revision: Annotated[int, Argument(min=0, help="A kept revision, or 0 for none.", metavar="REVISION")],
    memory: Memory,
) -> None:
    """Make another revision the current one. The log keeps all that happened."""
    with closing(_open_folder(memory, read_only=False)) as folder:
        folder.rollback(revision)
    print(f"{escaped(memory)} is at revision {revision}")


@revisions_app.command()
def fork(
    new: Annotated[Path, Argument(help="A new or empty folder.", metavar="NEW")],
    memory: Memory,
    revision: Annotated[int | None, Option(min=0, help="Where to start.", show_default="the current")] = None,
) -> None:
    """Copy the log and one revision to a new folder, which then goes its own way."""
    with closing(_open_folder(memory, read_only=True).fork(new, revision)) as forked:
        print(f"{escaped(new)} is at revision {forked.log.revision}")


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
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Check the log and the kept revisions against their hashes. With files, read them again and compare.

    Here --device and --dtype default to those that the texts were read with.
    """
    if not files and (device, dtype) != ("auto", "auto"):
        raise InputError("--device and --dtype are for a replay; give the files, or leave them out")
    if not files and (model_memory or rule or mixers):
        raise InputError("the model's code is for a replay; give the files, or leave it out")
    texts = texts_for(memory, Texts(files or [], glob, encoding, text_key))
    folder = _open_folder(memory, read_only=True)
    folder.check_kept()
    if files:
        _replay(folder, texts, model, model_code(model_memory, rule, mixers), device, dtype)
    else:
        print("The log and the kept revisions match their hashes. To replay the texts too, give their files.")


def forget(
    sources: Annotated[
        list[str], Argument(help="Files, as `revisions log` names them.", metavar="SOURCE...")
    ],
    memory: Memory,
) -> None:
    """Erase documents from a memory, with the older revisions that hold them. It cannot be undone."""
    from fastweights.reader import forgetting

    with closing(_open_folder(memory, read_only=False)) as folder:
        for name in [forgetting.forgettable(folder, name) for name in sources]:
            outcome = "forgotten" if forgetting.forget(folder, name) else "already gone"
            print(f"{escaped(name)}: {outcome}; revision {folder.log.revision}")


def _replay(
    folder: "MemoryFolder", texts: Texts, model: str | None, code: "UserCode", device: str, dtype: str
) -> None:
    from fastweights.reader.frozen_model import DTYPES

    # Another device or type would give other bits, so "auto" follows the first read. If that was on a GPU,
    # the device stays "auto", which finds this machine's.
    for entry in folder.documents()[:1]:
        device = "cpu" if (device, entry.device) == ("auto", "cpu") else device
        dtype = entry.dtype if dtype == "auto" and entry.dtype in DTYPES else dtype
    given = [texts.text(Path(file)) for file in texts.paths]
    with open_reader(folder.path, model, code, device, dtype, read_only=True) as reader:
        count = reader.verify(given, progress=True)
    print(f"Revision {reader.revision} equals a replay, bit for bit. Texts replayed: {count}.")


def _open_folder(path: Path, read_only: bool) -> "MemoryFolder":
    from fastweights.reader.folder import MemoryFolder

    return MemoryFolder.open(path, read_only=read_only)
