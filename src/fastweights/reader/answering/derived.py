"""The files that answering adds to a memory's folder: the index of its passages, and the saved chats.

They are in no revision, and have a lock of their own, so they can be written beside the folder's writer. That
writer may forget a text at any time. So whoever saves one of them takes the lock, reads the latest log, and
leaves out what is forgotten; and `forget` changes the log first, and then takes the lock to erase.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fastweights.common.files import alone_in, remove_abandoned
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import read_log


def forgotten_reads(folder: MemoryFolder) -> set[int]:
    """The revisions of the reads that no kept revision holds any more, by the log as it is on the disk now.

    Those are the ones that `forget` took, and those that were rolled back and have since been dropped.
    """
    log = read_log(folder.log_file)
    return log.revisions().keys() - log.kept_documents().keys()


@contextmanager
def changing(folder: MemoryFolder) -> Iterator[set[int]]:
    """Holds the lock, and yields the `forgotten_reads`."""
    with alone_in(folder.path):
        remove_abandoned(folder.path)  # The draft of a killed save holds text too.
        yield forgotten_reads(folder)
