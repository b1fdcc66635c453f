"""What changes a memory: reading a text, replacing one and forgetting one.

A `Draft` has a log and a state of its own. They reach the folder together, or not at all, so a new version of
a file that is rejected or interrupted leaves the old one in place. Forgetting a whole source needs no model.
"""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property, lru_cache
from os.path import isfile, realpath
from pathlib import Path, PurePath
from typing import Any

import torch

from fastweights.common.errors import InputError
from fastweights.common.integrity import text_digest
from fastweights.data.documents import read_document
from fastweights.pretrained.identity import tensors_digest
from fastweights.reader.answering.answerer import erase_forgotten
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.frozen_model import Text
from fastweights.reader.learning import ModelWithMemory, Reading
from fastweights.reader.log import UNNAMED, Log, LogEntry
from fastweights.reader.memory import ReaderState
from fastweights.reader.slots import without_documents


class RejectedRead(InputError):
    """A guard rejected a read, so the memory is as it was. `reading` has its losses and the verdict."""

    reading: Reading


class Draft:
    """Starts from the current revision of `folder`. To forget a whole source, it needs nothing else."""

    def __init__(self, folder: MemoryFolder, model: Any = None, state: ReaderState | None = None) -> None:
        folder.check_writable()
        self._folder, self._log, self._texts = folder, folder.log, dict[int, str]()
        self._model: ModelWithMemory = model
        if state is not None:
            self.state = state

    @cached_property
    def state(self) -> ReaderState:
        return ReaderState.from_tensors(self._folder.load(self._log.revision) or {}, "cpu")

    def read(
        self, text: Text, source: str | None, margin: float | None, label: str | None, file: str | None
    ) -> Reading:
        """Adds a read of `text`. A rejected one is logged in the folder, and raises."""
        base, settings = self._model.base, self._model.settings
        if not len(ids := base.ids(text)):
            return Reading(torch.empty(0))
        new_document = self._log.starts_document(source)
        reading, after, effects = self._model.attempt(self.state, ids, new_document, margin, label)
        facts: dict[str, Any] = dict(
            source=source,
            verdict=reading.verdict,
            text_hash=base.digest(text),
            tokens=len(ids),
            surprise=reading.loss if math.isfinite(reading.loss) else None,
            probe_margin=margin,
            threads=torch.get_num_threads(),
            **base.arithmetic(),
            **effects,
        )
        if not reading.accepted:
            self._folder.commit(self._folder.log.then("read", **facts))
            remedy = "check the text" + (", or raise the probe's margin" if "probe" in effects else "")
            error = RejectedRead(f"{repr(source) if source else 'the text'} was {reading.verdict}; {remedy}")
            error.reading = reading
            raise error
        self.state, plain = after, base.plain_text(text) if settings.passages else None
        self._log = self._log.then(
            "read",
            memory_hash=tensors_digest(self.state.tensors()),
            passages_hash=None if plain is None else text_digest(plain),
            position=self.state.count - len(ids) if settings.slots else None,
            file=file,
            **facts,
        )
        if plain is not None:
            self._texts[self._log.revision] = plain
        return reading

    def remove(self, reads: Sequence[LogEntry], label: str | None = None) -> None:
        """Takes out `reads`, which have one source. What cannot be parted from them is read again."""
        held, source = self._log.documents(), reads[0].source
        if self._log.settings.kind == "slots":
            spans = [read.span for read in held if read.source == source]
            self.state = without_documents(self.state, spans, self._log.settings.chunk_size)
            digest = tensors_digest(self.state.tensors())
            self._log = self._log.then("forget", source=source, memory_hash=digest)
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

    def forget(self, name: str, hashes: Container[str | None] | None = None) -> int:
        """Erases the reads of a source, or those with one of `hashes`, and returns how many the folder held.

        A second call finishes a first that was cut short.
        """
        log, source = self._log, None if name == UNNAMED else name
        reads = (read for read in log.kept_documents().values() if read.source == source)
        erased = {read.revision for read in reads if hashes is None or read.text_hash in hashes}
        if held := [read for read in log.documents() if read.revision in erased]:
            self.remove(held)
        elif erased or not any((entry.action, entry.source) == ("forget", source) for entry in log.entries):
            self._log = log.then("forget", source=source)
        if self._log is not log:
            self.save(erased)
        self._folder.remove_unkept()  # Here a file that cannot be removed is an error.
        erase_forgotten(self._folder)
        return len(erased)


def forgettable(log: Log, name: str) -> str:
    """The source that `name` is, or whose file it names. Raises unless `Draft.forget` would succeed."""
    known, of_file = log.sources(), file_sources([name], log.revisions().values())[name]
    source = next((each for each in (name, of_file, str(PurePath(name))) if each in known), name)
    if source not in known:
        close = get_close_matches(source, known, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "the log lists its sources"
        raise InputError(f"this memory holds nothing from {source!r:.200}; {remedy}")
    first = next((read for read in log.documents() if read.name == source), None)
    if first and log.settings.kind != "slots":
        raise InputError(
            f"this memory's weights have learned {source!r}, and cannot unlearn one text; roll back to "
            f"revision {first.parent if first.parent in log.kept else 0}, forget it then, and read the later "
            "texts again"
        )
    return source


# Sources that name files.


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
