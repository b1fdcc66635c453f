"""Writing a file or a folder so that a kill, a power cut or a full disk leaves the old one or the new one.

Each writer makes a draft in a hidden folder of its own beside the target, syncs it to the disk, and renames
it into place. It locks that folder meanwhile, so a later writer can tell an abandoned draft and remove it.
"""

import errno
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import TextIOWrapper
from pathlib import Path

DRAFT = ".draft"
_DRAFT_PREFIX = ".fastweights-"
# The lock file of a `Reader`'s folder. A search for text knows such a folder by it.
MEMORY_LOCK = "memory.lock"


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIOWrapper]:
    """Opens a user's file or pipe in the encoding of its byte-order mark, or else in `encoding`."""
    with path.open("rb") as file:
        marked = json.detect_encoding(file.peek(4))
        with TextIOWrapper(file, marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding) as text:
            yield text


def write_whole(file: Path, content: bytes, *, private: bool = False) -> None:
    """Makes `content` the content of `file`, as `replacing` does. A pipe or a device is simply written to."""
    if file.exists() and not file.is_file():
        file.write_bytes(content)
        return
    with replacing(file, 0o600 if private else 0o777) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(file: Path, allowed: int = 0o777) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `file` unless the block fails.

    The file is on the disk when the block is over. An existing file keeps its mode, a new one gets the
    umask's within `allowed`, and a link is written through. Of two writers at once both succeed, and the
    later one stays.
    """
    with _drafts(_behind_links(file).parent, file) as drafts:
        yield (draft := drafts / file.name)
        _move(draft, file, _new_mode(drafts) & allowed)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files go to `folder` unless the block fails.

    A new folder appears whole, by one rename. In an existing one, each file is replaced as by `replacing`,
    one after another, and the other files stay.
    """
    target = _behind_links(folder)
    with _drafts(target if target.exists() else target.parent, folder) as drafts:
        (draft := drafts / "folder").mkdir()
        yield draft
        _move(draft, target, _new_mode(drafts))


@contextmanager
def alone_in(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Locks the folder itself, so that no lock file is left in it, and yields whether that worked.

    Where folders cannot be locked, as on Windows, nobody waits.
    """
    from filelock import lock_descriptor  # It is slow to import, and many commands write nothing.

    with ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            is_locked = lock_descriptor(descriptor, blocking=wait, poll_interval=0.002)
        except OSError:
            is_locked = False
        yield is_locked


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():  # Windows cannot open a folder.
        return
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR))
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            # macOS's fsync stops at the drive's cache. F_FULLFSYNC goes on, but network volumes lack it.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise


def _move(draft: Path, target: Path, new_mode: int) -> None:
    """Syncs a file or a folder, and renames it to `target`. Two folders are merged file by file."""
    target = _behind_links(target)
    if draft.is_dir() and target.is_dir():
        for child in sorted(draft.iterdir()):
            _move(child, target / child.name, new_mode)
        return
    for path in (*draft.rglob("*"), draft):
        if path.is_file():
            _set_mode(path, new_mode)
        sync(path)
    if draft.is_file() and target.exists():
        _inherit(draft, target)
    try:
        draft.replace(target)
    except OSError:
        if not (draft.is_dir() and target.is_dir()):
            raise
        _move(draft, target, new_mode)  # Another writer made the folder meanwhile.
    sync(target.parent)  # Without this, a power cut could undo the rename.


def _inherit(draft: Path, file: Path) -> None:
    """Gives `draft` the mode of the file that it replaces, and the owner too where that is allowed."""
    if not file.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(file))
    old = file.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    _set_mode(draft, stat.S_IMODE(old.st_mode))


def _set_mode(file: Path, mode: int) -> None:
    if stat.S_IMODE(file.stat().st_mode) != mode:  # File systems that have one mode for all refuse a chmod.
        file.chmod(mode)


def _new_mode(drafts: Path) -> int:
    """The mode that a new file gets here. We make one to see, as `os.umask` reads only by changing it."""
    (probe := drafts / drafts.name).touch()
    return stat.S_IMODE(probe.stat().st_mode)


def _behind_links(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    return target


@contextmanager
def _drafts(parent: Path, target: Path) -> Iterator[Path]:
    """A private folder in `parent`, removed afterwards. Errors name `target`, which the user knows."""
    try:
        remove_abandoned(parent)
        while True:
            drafts = Path(tempfile.mkdtemp(DRAFT, _DRAFT_PREFIX, parent))
            try:
                with alone_in(drafts):
                    if drafts.exists():  # Another writer may have removed it before it was locked.
                        yield drafts
                        return
            finally:
                shutil.rmtree(drafts, ignore_errors=True)
    except OSError as error:
        if error.errno and (error.filename is None or _DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def remove_abandoned(parent: Path) -> None:
    """Removes the drafts of killed writers. A live writer's folder is locked, and stays."""
    for drafts in parent.glob(f"{_DRAFT_PREFIX}*{DRAFT}"):
        with alone_in(drafts, wait=False) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(drafts, ignore_errors=True)
