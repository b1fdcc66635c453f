"""The files that answering adds to a memory's folder: the index of its passages, and the saved chats.

They are in no revision, and have a lock of their own, so they can be written beside the folder's writer. That
writer may forget a text at any time. So whoever saves one of them takes the lock, reads the latest log, and
leaves out what is forgotten; and `forget` changes the log first, and then takes the lock to erase.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastweights.common.files import alone_in, remove_abandoned, replacing
from fastweights.reader.folder import MemoryFolder


def forgotten_reads(folder: MemoryFolder) -> set[int]:
    """The revisions of the reads that are forgotten by now, which may be later than `folder` was opened."""
    forgotten: set[int] = set()
    sources: set[str | None] = set()
    for entry in reversed(MemoryFolder.open(folder.path, read_only=True).log.entries):
        if entry.action == "forget":
            sources.add(entry.source)
        elif entry.action == "read" and entry.memory_hash and entry.source in sources:
            forgotten.add(entry.revision)
    return forgotten


@contextmanager
def changing(folder: MemoryFolder) -> Iterator[set[int]]:
    """Holds the lock, and yields the `forgotten_reads`."""
    with alone_in(folder.path):
        remove_abandoned(folder.path)  # The draft of a killed save holds text too.
        yield forgotten_reads(folder)


@contextmanager
def saving(folder: MemoryFolder, file: Path) -> Iterator[Path]:
    """Yields a path to write the new `file` to. Use it inside `changing`."""
    with replacing(file) as draft:
        yield draft
    folder.make_as_private_as_log(file)
