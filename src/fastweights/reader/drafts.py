"""A change to a memory that is not saved yet: a read, and the removal of the texts that it replaces.

A `Draft` has a log and a state of its own. They reach the folder together, or not at all, so a new version of
a file that is rejected or interrupted leaves the old one in place.
"""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from os.path import isfile, realpath
from pathlib import Path
from typing import Any

import torch

from fastweights.common.errors import InputError
from fastweights.common.integrity import text_digest
from fastweights.data.documents import read_document
from fastweights.pretrained.identity import tensors_digest
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.frozen_model import Text
from fastweights.reader.learning import ModelWithMemory, Reading
from fastweights.reader.log import LogEntry, span
from fastweights.reader.memory import ReaderState
from fastweights.reader.slots import without_documents


class RejectedRead(InputError):
    """A guard rejected a read, so the memory is as it was. `reading` has its losses and the verdict."""

    reading: Reading


class Draft:
    """Starts from the current revision of `folder`, whose state is `state`."""

    def __init__(self, folder: MemoryFolder, model: ModelWithMemory, state: ReaderState) -> None:
        self._folder, self._model, self._log, self.state = folder, model, folder.log, state
        self._texts: dict[int, str] = {}

    def read(
        self, text: Text, source: str | None, margin: float | None, label: str | None, file: str | None
    ) -> Reading:
        """Adds a read of `text`. A rejected one is logged in the folder, and raises."""
        base, settings = self._model.base, self._model.settings
        if not len(ids := base.ids(text)):
            return Reading(torch.empty(0))
        attempt = self._model.attempt(self.state, ids, self._log.starts_document(source), margin, label)
        reading = attempt.reading
        facts: dict[str, Any] = dict(
            source=source,
            verdict=reading.verdict,
            text_hash=base.digest(text),
            tokens=len(ids),
            surprise=reading.loss if math.isfinite(reading.loss) else None,
            change=attempt.change,
            probe=attempt.probe,
            probe_margin=margin,
            threads=torch.get_num_threads(),
            **base.arithmetic(),
        )
        if not reading.accepted:
            self._folder.commit(self._folder.log.then("read", **facts))
            remedy = "check the text" + (", or raise the probe's margin" if attempt.probe else "")
            error = RejectedRead(f"{repr(source) if source else 'the text'} was {reading.verdict}; {remedy}")
            error.reading = reading
            raise error
        self.state, plain = attempt.state, base.plain_text(text) if settings.passages else None
        self._log = self._log.then(
            "read",
            memory_hash=tensors_digest(self.state.tensors()),
            passages_hash=None if plain is None else text_digest(plain),
            position=self.state.count - len(ids) if settings.slots else None,
            file=file if self._log.version >= 3 else None,
            **facts,
        )
        if plain is not None:
            self._texts[self._log.revision] = plain
        return reading

    def remove(self, reads: Sequence[LogEntry], label: str | None = None) -> None:
        """Takes out `reads`, which have one source. What cannot be parted from them is read again."""
        held, source = self._log.documents(), reads[0].source
        if slots := self._model.slots_alone:
            spans = [span(read) for read in held if read.source == source]
            self.state = without_documents(self.state, spans, slots.chunk_size)
            self._log = self._log.then(
                "forget", source=source, memory_hash=tensors_digest(self.state.tensors())
            )
            remedy = "take back all texts without a source, with forget(None)"
        else:
            earlier = {read.revision for read in held[: held.index(reads[0])]}
            start = max(earlier.intersection(self._log.kept), default=0)
            self.state = self._model.stored_state(self._folder.load(start))
            self._log = self._log.then("rollback", start)
            remedy = f"roll back to revision {start}, and read the later texts again"
        settled = {read.revision for read in (*self._log.documents(), *reads)}
        others = [read for read in held if read.revision not in settled]
        if any(read.passages_hash != read.text_hash for read in others):
            raise InputError(
                f"{repr(source) if source else 'the text'} was learned together with others, of which the "
                f"folder has no exact copy; {remedy}"
            )
        for read in others:
            self.read(self._folder.text(read), read.source, None, label, read.file)

    def save(self, erased: Container[int] = ()) -> None:
        """Makes the draft current. Each kept revision that holds one of the `erased` reads is deleted."""
        is_new = self._log.revision not in (0, *self._folder.log.revisions())
        self._folder.commit(self._log, self.state.tensors() if is_new else None, self._texts.items(), erased)


def file_of(source: str | None) -> str | None:
    """The real path of the file that `source` names, if it names one."""
    return realpath(source) if source and isfile(source) else None  # noqa: PTH113 (any text may be a source)


def file_sources(paths: Iterable[str], earlier: Iterable[LogEntry]) -> dict[str, str]:
    """The source for each of `paths`. A file keeps the one that it has, however it is spelled this time.

    One whose name another file has taken goes by its full path. If that file is gone, it has moved here.
    """
    sources = {path: path for path in paths}
    if files := {path: file for path in sources if (file := file_of(path))}:
        latest = {read.source: read.file or file_of(read.source) for read in earlier if read.source}
        known = {file: source for source, file in latest.items()}
        for path, file in files.items():
            sources[path] = known.get(file, file if file_of(latest.get(path)) else path)
    return sources


def is_edited_file(file: str | None, text: Text, earlier: Sequence[LogEntry]) -> bool:
    """Whether `text` is all that `file` holds now, and the `earlier` reads of it are outdated."""
    if not (file and earlier and isinstance(text, str)):
        return False
    digest, status = text_digest(text), Path(file).stat()
    is_outdated = any(read.text_hash != digest for read in earlier)
    return is_outdated and digest in _digests(file, status.st_ctime_ns, status.st_size)


@lru_cache(1)  # A file that is read in pieces is converted only once.
def _digests(file: str, *version: int) -> set[str]:
    """Of the texts that a program may have taken from `file`."""
    found = set()
    for read in (read_document, lambda file: Path(file).read_text("utf-8")):
        with suppress(OSError, ValueError):
            found.add(text_digest(read(file)))
    return found
