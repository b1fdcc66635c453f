"""Taking a document out of a memory's folder. This is `Reader.forget`, and it needs no model."""

from difflib import get_close_matches

import torch

from fastweights.common.errors import InputError
from fastweights.reader.answering.answerer import erase_forgotten
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import span
from fastweights.reader.memory import ReaderState, Tensors
from fastweights.reader.settings import ReaderSettings
from fastweights.reader.slots import without_documents


def sources(folder: MemoryFolder) -> set[str]:
    """All that was ever read. A text that no revision holds any more may be in the index or in a chat."""
    return {entry.source for entry in folder.log.revisions().values() if entry.source is not None}


def check_can_forget(folder: MemoryFolder, source: str) -> None:
    folder.check_writable()
    if source not in (known := sources(folder)):
        close = get_close_matches(source, known, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "the log lists its sources"
        raise InputError(f"this memory holds nothing from {source!r}; {remedy}")
    first = next((read for read in folder.documents() if read.source == source), None)
    if first and _settings(folder).kind != "slots":
        before = first.parent if first.parent in folder.log.kept else 0
        raise InputError(
            f"this memory's weights have learned {source!r}, and cannot unlearn one text; roll back to "
            f"revision {before}, forget it then, and read the later texts again"
        )


def forget(folder: MemoryFolder, source: str) -> int:
    """Erases every read of `source`, and returns how many the folder held. A second call finishes a first."""
    check_can_forget(folder, source)
    count = sum(read.source == source for read in folder.log.kept_documents().values())
    if count or not any((entry.action, entry.source) == ("forget", source) for entry in folder.log.entries):
        folder.record_forget(source, _revision_without(folder, source))
    folder.remove_unkept()  # Here a file that cannot be removed is an error.
    erase_forgotten(folder)
    return count


def _revision_without(folder: MemoryFolder, source: str) -> Tensors | None:
    """The current revision's tensors less `source`, or None if it does not hold that."""
    spans = [span(read) for read in folder.documents() if read.source == source]
    if not spans or (tensors := folder.load(folder.log.revision)) is None:
        return None
    state = ReaderState.from_tensors(tensors, torch.device("cpu"))
    return without_documents(state, spans, _settings(folder).periods[0]).tensors()


def _settings(folder: MemoryFolder) -> ReaderSettings:
    return ReaderSettings(**folder.log.header["settings"])
