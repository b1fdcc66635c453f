"""A memory's folder: a log, a file for each kept revision and each kept text, and a lock for the one writer.

A change takes three steps: write the new files, replace the log by one rename, and remove the files that the
log no longer lists. Only the rename makes anything take effect. So a kill or a full disk at any moment leaves
the old revision or the new one, and a read-only user needs no lock. The next opening tidies up.

The texts can be read without torch, as they are for a served model.
"""

import re
import stat
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock, Timeout

from fastweights.common.checks import check
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.files import DRAFT, MEMORY_LOCK, alone_in, remove_abandoned, replacing, sync
from fastweights.common.integrity import text_digest
from fastweights.common.terminal import escaped
from fastweights.reader.log import Log, LogEntry, read_log

if TYPE_CHECKING:
    from fastweights.reader.memory import Tensors

_LOG, _REVISION, _TEXT = "log.jsonl", "revision-{:06}.safetensors", "text-{:06}.txt"
# The first release wrote a draft beside its file, where a kill may have left it.
_ANY_REVISION = re.compile(rf"revision-\d{{6,}}\.safetensors({re.escape(DRAFT)})?")
_ANY_TEXT = re.compile(r"text-\d{6,}\.txt")

_Texts = Iterable[tuple[int, str]]  # each with the revision that its read made


class _Dropped(InputError):
    """A file that was kept when the folder was opened, and is no longer."""


def holds_memory(path: Path) -> bool:
    return (path / _LOG).exists()


def check_vacant(path: Path) -> None:
    """Raises unless a new memory can be made at `path`."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{escaped(path)} is not a folder; choose another path for the memory")
    names = {file.name for file in path.glob("[!.]*")} - {MEMORY_LOCK, _LOG + DRAFT}
    if _LOG in names:
        raise InputError(f"{escaped(path)} already holds a memory; choose another folder")
    if any(map(_ANY_REVISION.fullmatch, names)):
        raise InputError(
            f"{escaped(path)} has revisions but its {_LOG} is missing; restore the folder from a copy, "
            "or delete it if it is a fork that was cut short"
        )
    if names:
        raise InputError(f"{escaped(path)} holds other files, and no memory; choose a new or empty folder")


class MemoryFolder:
    """An open folder. Only a writer holds the lock, so others can look at it meanwhile."""

    def __init__(self, path: Path, log: Log) -> None:
        self.path, self.log, self._latest = path.absolute(), log, (object(), log)
        self._lock = FileLock(self.path / MEMORY_LOCK, mode=_allowed_mode(path) | 0o600, thread_local=False)

    @classmethod
    def open(cls, path: Path, *, read_only: bool) -> Self:
        if not holds_memory(path):
            raise InputError(
                f"{escaped(path)} holds no memory ({_LOG} is missing); give a folder that a reader wrote"
            )
        folder = cls(path, read_log(path / _LOG))  # A folder that is not ours gets no lock file.
        if read_only:
            with suppress(OSError, InputError):  # It may not be ours to change, or a writer is at work.
                remove_abandoned(path)
                if folder._unkept():
                    with alone_in(path), closing(folder):
                        folder._claim_and_tidy()
        else:
            with alone_in(path):  # A read-only user holds the writer's lock while it tidies. Wait for that.
                folder._claim_and_tidy()
        return folder

    @classmethod
    def create(cls, path: Path, log: Log, tensors: "Tensors | None" = None, texts: _Texts = ()) -> Self:
        """A new folder, with the `tensors` and the `texts` of the log's current revision."""
        check_vacant(path)
        path.mkdir(0o700, parents=True, exist_ok=True)
        sync(path.absolute().parent)
        with (folder := cls(path, log))._claiming():
            check_vacant(path)
            try:
                folder._write(log, tensors, texts)
            except BaseException:
                if not holds_memory(path):
                    cls(path, replace(log, kept=())).remove_unkept()
                raise
        return folder

    def _claim_and_tidy(self) -> None:
        with self._claiming():
            self.log = read_log(self.path / _LOG)  # Another writer may have just left.
            with suppress(OSError):  # Only `forget` reports a file that cannot be removed.
                self.remove_unkept()

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        """Takes the writer's lock. It stays held after the block, unless the block raises."""
        try:
            self._lock.acquire(blocking=False)
            yield
        except Timeout:
            problem = f"{escaped(self.path)} is in use by another writer; close that one, or fork the folder"
            raise InputError(problem) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    @property
    def writable(self) -> bool:
        return self._lock.is_locked

    def check_writable(self) -> None:
        if not self.writable:
            raise InputError(f"{escaped(self.path)} is open read-only; to change it, leave out read_only")

    # Reading.

    def latest_log(self) -> Log:
        """The log on the disk now, which a writer may have changed. It is the same object until one does."""
        status = (self.path / _LOG).stat()
        if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._latest[0]:
            self._latest = stamp, read_log(self.path / _LOG)
        return self._latest[1]

    def load(self, revision: int) -> "Tensors | None":
        """The tensors of a kept revision, checked against the log. Revision 0 has none."""
        check(int, revision=revision)
        if revision == 0:
            return None
        if revision not in self.log.kept:
            fate = "is no longer kept" if revision in self.log.revisions() else "does not exist"
            choices = ", ".join(map(str, (0, *self.log.kept)))
            raise InputError(f"revision {revision} {fate} in {escaped(self.path)}; choose one of {choices}")
        from safetensors import SafetensorError
        from safetensors.torch import load

        from fastweights.pretrained.identity import tensors_digest

        name = _REVISION.format(revision)
        with suppress(SafetensorError, KeyError):  # KeyError is for a type that torch does not have.
            tensors = load(self._content(name))
            if tensors_digest(tensors) == self.log.revisions()[revision].memory_hash:
                return tensors
        raise self._broken(name)

    def text(self, read: LogEntry) -> str:
        """The folder's copy of the text of a `read` that has a `passages_hash`, checked against that."""
        text = self._content(name := _TEXT.format(read.revision)).decode(errors="replace")
        if text_digest(text) != read.passages_hash:
            raise self._broken(name)
        return text

    def check_kept(self) -> None:
        """Checks the file of every kept revision and text against its hash in the log."""
        for revision in self.log.kept:
            with suppress(_Dropped):
                self.load(revision)
        for read in self.log.kept_documents().values() if self.log.settings.passages else ():
            with suppress(_Dropped):
                self.text(read)

    def _content(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            if name in _listed(self.latest_log()):
                raise self._broken(name) from None
            problem = f"a writer has since dropped {escaped(self.path / name)}; open the folder again"
            raise _Dropped(problem) from None

    def _broken(self, name: str) -> InputError:
        file = self.path / name
        fault = "is damaged: it does not match its hash in the log" if file.exists() else "is missing"
        remedy = "restore it from a copy, or run fastweights revisions rollback"
        return InputError(f"{escaped(file)} {fault}; {remedy}")

    # Writing.

    def rollback(self, revision: int) -> None:
        self.load(revision)
        self.commit(self.log.then("rollback", revision))

    def fork(self, path: Path, revision: int | None) -> Self:
        """A new folder with this one's log, and the tensors and texts of one revision."""
        revision = self.log.revision if revision is None else revision
        tensors = self.load(revision)
        log = self.log.then("fork", revision, source=str(self.path))
        log = replace(log, kept=(log.revision,) if tensors else ())
        texts = ((read.revision, self.text(read)) for read in log.documents() if read.passages_hash)
        return self.create(path, log, tensors, texts)

    def commit(
        self, log: Log, tensors: "Tensors | None" = None, texts: _Texts = (), erased: Container[int] = ()
    ) -> None:
        """Goes on to `log`, with the files of the revision that its new entries make, if any.

        Each kept revision that holds one of the `erased` reads is deleted.
        """
        self.check_writable()
        kept = [n for n in log.kept if not any(read.revision in erased for read in log.documents(n))]
        if tensors is not None:
            # The oldest go first, except for the current one, so that this change can be rolled back.
            kept = [*sorted(kept, key=lambda revision: revision == self.log.revision), log.revision]
            kept = sorted(kept[-(log.keep or len(kept)) :])
        try:
            self._write(log := replace(log, kept=kept), tensors, texts)
            self.log = log
        except BaseException:
            self.log = self.latest_log()  # An interrupt may have come just after the log was replaced.
            raise
        finally:
            with suppress(OSError):  # The next write tries again.
                self.remove_unkept()

    def remove_unkept(self) -> None:
        """Removes the revisions and texts that the log no longer needs, and what a killed writer left."""
        remove_abandoned(self.path)
        for file in self._unkept():
            file.unlink()

    def _unkept(self) -> list[Path]:
        ours = (_ANY_REVISION, _ANY_TEXT) if self.log.settings.passages else (_ANY_REVISION,)
        unlisted = {file.name for file in self.path.iterdir()} - _listed(self.log)
        return [self.path / name for name in unlisted if any(pattern.fullmatch(name) for pattern in ours)]

    def _write(self, log: Log, tensors: "Tensors | None", texts: _Texts) -> None:
        def write(name: str, content: bytes) -> None:
            with saving(self.path / name) as draft:
                draft.write_bytes(content)

        try:
            for revision, text in texts:
                write(_TEXT.format(revision), text.encode())
            if tensors is not None:
                from safetensors.torch import save

                write(_REVISION.format(log.revision), save(tensors))
            write(_LOG, log.to_bytes())
        except OSError as error:
            failure = Unavailable(
                f"cannot write to {escaped(self.path)} ({error.strerror or error}), where all that was saved "
                "before is whole; free some space or check its permissions, and try again"
            )
            failure.errno = error.errno
            raise failure from error

    # The index and the chats. They are in no revision, and can be saved beside the folder's writer.

    def forgotten_reads(self) -> set[int]:
        """The revisions of the reads that no kept revision holds any more, by the log on the disk now."""
        log = self.latest_log()
        return log.revisions().keys() - log.kept_documents().keys()

    @contextmanager
    def changing_extras(self) -> Iterator[set[int]]:
        """Holds the lock of the index and the chats, and yields the `forgotten_reads`, to leave out.

        `forget` changes the log first, and then takes this lock to erase. So no save can bring a text back.
        """
        with alone_in(self.path):
            remove_abandoned(self.path)  # The draft of a killed save holds text too.
            yield self.forgotten_reads()


def _listed(log: Log) -> set[str]:
    """The names of the revisions and texts that `log` needs."""
    return {*map(_REVISION.format, log.kept), *map(_TEXT.format, log.kept_documents())}


@contextmanager
def saving(file: Path) -> Iterator[Path]:
    """Yields a path to write a memory's `file` to. It gets no permission that the log does not have."""
    allowed = _allowed_mode(file.parent)
    with replacing(file, allowed) as draft:
        yield draft
    if (own := stat.S_IMODE(file.stat().st_mode)) & ~allowed:  # An older file has passed on its own mode.
        with suppress(PermissionError):  # A file system may have one mode for all.
            file.chmod(own & allowed)


def _allowed_mode(path: Path) -> int:
    """A new memory is its owner's alone. To share one, its owner changes the log's mode."""
    return stat.S_IMODE((path / _LOG).stat().st_mode) if holds_memory(path) else 0o600
