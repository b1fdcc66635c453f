"""Taking a document out of a memory's folder. This is `Reader.forget`, and a whole source needs no model."""

from collections.abc import Container
from difflib import get_close_matches
from pathlib import PurePath

import torch

from fastweights.common.errors import InputError
from fastweights.pretrained.identity import tensors_digest
from fastweights.reader.answering.answerer import erase_forgotten
from fastweights.reader.drafts import Draft, file_sources
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import UNNAMED, span
from fastweights.reader.memory import ReaderState
from fastweights.reader.settings import ReaderSettings
from fastweights.reader.slots import without_documents


def sources(folder: MemoryFolder) -> set[str]:
    """All that was ever read. A text that no revision holds any more may be in the index or in a chat."""
    return {entry.name for entry in folder.log.revisions().values()}


def forgettable(folder: MemoryFolder, name: str) -> str:
    """The source that `name` is, or whose file it names. Raises unless `forget` would succeed."""
    known, of_file = sources(folder), file_sources([name], folder.log.revisions().values())[name]
    source = next((each for each in (name, of_file, str(PurePath(name))) if each in known), name)
    if source not in known:
        close = get_close_matches(source, known, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "the log lists its sources"
        raise InputError(f"this memory holds nothing from {source!r:.200}; {remedy}")
    first = next((read for read in folder.documents() if read.name == source), None)
    if first and _settings(folder).kind != "slots":
        before = first.parent if first.parent in folder.log.kept else 0
        raise InputError(
            f"this memory's weights have learned {source!r}, and cannot unlearn one text; roll back to "
            f"revision {before}, forget it then, and read the later texts again"
        )
    return source


def forget(folder: MemoryFolder, name: str) -> int:
    """Erases every read of a source, and returns how many the folder held. A second call finishes a first."""
    source = forgettable(folder, name)
    log, logged = folder.log, None if source == UNNAMED else source
    erased = {revision for revision, read in log.kept_documents().items() if read.source == logged}
    spans = [span(read) for read in log.documents() if read.source == logged]
    if spans and (current := folder.load(log.revision)):
        state = ReaderState.from_tensors(current, torch.device("cpu"))
        tensors = without_documents(state, spans, _settings(folder).periods[0]).tensors()
        folder.commit(
            log.then("forget", source=logged, memory_hash=tensors_digest(tensors)), tensors, (), erased
        )
    elif erased or not any((entry.action, entry.source) == ("forget", logged) for entry in log.entries):
        folder.commit(log.then("forget", source=logged), erased=erased)
    _finish(folder)
    return len(erased)


def forget_text(folder: MemoryFolder, draft: Draft, hashes: Container[str | None]) -> int:
    """Erases the reads of one text that has no source, and returns how many the folder held."""
    reads = folder.log.kept_documents().values()
    erased = {read.revision for read in reads if read.source is None and read.text_hash in hashes}
    if held := [read for read in folder.documents() if read.revision in erased]:
        draft.remove(held)
        draft.save(erased)
    elif erased:
        folder.commit(folder.log.then("forget"), erased=erased)
    _finish(folder)
    return len(erased)


def _finish(folder: MemoryFolder) -> None:
    folder.remove_unkept()  # Here a file that cannot be removed is an error.
    erase_forgotten(folder)


def _settings(folder: MemoryFolder) -> ReaderSettings:
    return ReaderSettings(**folder.log.header["settings"])
