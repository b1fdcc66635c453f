"""Which files the paths that a user gave stand for."""

import stat
from collections import deque
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import reduce
from pathlib import Path

from fastweights.common.errors import InputError
from fastweights.common.terminal import warn
from fastweights.training.folder import RunFolder

_ANY_DEPTH = "**"
# The places in a pattern that the names of a path have led to.
_Places = frozenset[int]


class _Glob:
    """Matches the end of a path, a name at a time. Before Python 3.13, `Path` takes `**` for one name."""

    def __init__(self, glob: str) -> None:
        parts = []
        for part in Path(glob or "*").parts:
            parts += [_ANY_DEPTH, part] if part.startswith(_ANY_DEPTH) and part != _ANY_DEPTH else [part]
        if not parts:
            raise InputError(f"--glob is {glob!r}, which names no file; give a pattern such as '*.txt'")
        self.any_depth = _ANY_DEPTH in parts
        self._parts = [_ANY_DEPTH, *parts, *["*"] * (parts[-1] == _ANY_DEPTH)]

    def after(self, names: Iterable[str]) -> _Places:
        return reduce(self.step, names, frozenset([0]))

    def step(self, places: _Places, name: str) -> _Places:
        before, after = set(places), set()
        for place, part in enumerate(self._parts):
            if place in before and part == _ANY_DEPTH:
                before.add(place + 1)  # It may stand for no folder at all.
                after.add(place)
            elif place in before and fnmatch(name, part):
                after.add(place + 1)
        return frozenset(after)

    def matches(self, places: _Places) -> bool:
        return len(self._parts) in places

    def hides(self, name: str) -> bool:
        """As in a shell, a name that starts with a dot is found only by a pattern that spells the dot."""
        asked_for = any(part.startswith(".") and fnmatch(name, part) for part in self._parts)
        return name.startswith(".") and not asked_for


def find_files(paths: Iterable[str], glob: str) -> list[Path]:
    """The named files, and each folder's files that match `glob` and are not hidden, empty or a run's.

    A file that links give several names comes once.
    """
    pattern, files = _Glob(glob), []
    for path in map(Path, paths):
        if path.is_dir():
            if not (found := _search(path, pattern)):
                raise InputError(
                    f"{path} holds no text in files that match {glob!r}; check the folder and --glob"
                )
            files += found
        elif not path.exists():
            raise InputError(f"{path} does not exist; check the path")
        elif not path.is_file():
            raise InputError(f"{path} is not a regular file; save its text to one")
        elif not path.stat().st_size:
            raise InputError(f"{path} is empty; give a file with text in it")
        else:
            files.append(path)
    return _distinct(files)


def _distinct(files: Iterable[Path]) -> list[Path]:
    first_names: dict[Path, Path] = {}
    for file in files:
        first_names.setdefault(file.resolve(), file)
    return list(first_names.values())


def _search(folder: Path, glob: _Glob) -> list[Path]:
    # A pattern may take in the folder's own path. With `**` that is the last resort, or `x/**/*` would match
    # all of a folder that lies below some other x.
    names, left_out = folder.absolute().parts, dict[Path, str]()
    for start in dict.fromkeys([glob.after(names[-1:] if glob.any_depth else names), glob.after(names)]):
        if found := sorted(_distinct(_walk(folder, glob, start, left_out))):
            break
    for path, reason in sorted(left_out.items()):
        warn(f"{path} is left out, as {reason}")
    return found


def _walk(top: Path, glob: _Glob, start: _Places, left_out: dict[Path, str]) -> Iterator[Path]:
    """The matching files below `top`. Those behind links come last, so their own names come first."""
    plain, linked = [(top, start)], deque[tuple[Path, _Places]]()
    above, entered = top.resolve().parents, set()
    while plain or linked:
        path, places = plain.pop() if plain else linked.popleft()
        try:
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and status.st_size and glob.matches(places):
                yield path
            # Links can give a folder endless names. Another matters only if it matches differently.
            if not stat.S_ISDIR(status.st_mode) or (real := path.resolve(), places) in entered:
                continue
            entered.add((real, places))
            if real in above:
                left_out[path] = f"it leads to a folder that holds {top}"
            elif not RunFolder(path).holds_run():
                for entry in sorted(path.iterdir(), reverse=True):
                    if not glob.hides(entry.name):
                        pending = linked if entry.is_symlink() else plain
                        pending.append((entry, glob.step(places, entry.name)))
        except OSError as error:
            if path == top:
                raise
            left_out[path] = f"it cannot be read ({error.strerror})"
