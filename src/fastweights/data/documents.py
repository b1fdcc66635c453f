"""Users' files and folders, read as documents.

A file is one document, but in JSON Lines each line is one. Plain text is read in pieces, so its size does not
matter. HTML, PDF and Word files, emails and notebooks go through `conversion` first.

Importing torch takes seconds. This module does without it, so a command can refuse a bad file at once.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import StringIO
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

from wcmatch import glob as wcmatch

from fastweights.common.errors import InputError
from fastweights.common.files import MEMORY_LOCK, open_text
from fastweights.common.integrity import RunPaths
from fastweights.common.options import option
from fastweights.common.terminal import warn
from fastweights.data.conversion import LEAVE_OUT, convert, needs_conversion

# The most text that is held out when the user names none. More would only make scoring slow.
MAX_AUTOMATIC_HELD_OUT_BYTES = 1_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_CHARACTERS = 1 << 16


class NoFiles(InputError):
    """A folder in which a search found nothing."""


def find_files(paths: Iterable[str], glob: str) -> list[Path]:
    """The files in `paths`, and the files that match `glob` at any depth in the folders in `paths`.

    A search skips hidden files, empty files, Word's lock files and the folders of training runs. It follows
    links, and returns a file once however many names it has.
    """
    files = []
    for path in map(Path, paths):
        if path.is_dir():
            if not (found := _search(path, glob)):
                raise NoFiles(
                    f"{path} holds no text in files that match {glob!r}; check the folder and --glob"
                )
            files += found
        elif not path.exists():
            raise InputError(f"{path} does not exist; check the path")
        elif not path.is_file():
            raise InputError(f"{path} is not a regular file; save its text to one")
        elif not path.stat().st_size:
            raise InputError(f"{path} is empty; give a file with text in it")
        elif _is_word_lock(path):
            raise InputError(f"{path} is Word's lock file for an open document; give the document itself")
        else:
            files.append(path)
    return _distinct(files)


def _is_word_lock(path: Path) -> bool:
    return path.name.startswith("~$") and path.stat().st_size < 1000 and b"\0" in path.read_bytes()


def _search(folder: Path, glob: str) -> list[Path]:
    pattern = Path(re.sub(r"(?<![^/])\*\*(?!/)", "**/*", glob or "*"))  # `**.txt` means `**/*.txt`.
    flags = wcmatch.GLOBSTAR | wcmatch.DOTGLOB | wcmatch.BRACE
    matches = wcmatch.compile(f"**/{pattern.as_posix()}", flags=flags).match
    names = [file.relative_to(folder) for file in _files_below(folder, pattern.parts)]
    whole, real = Path(os.path.normpath(folder.absolute())), folder.resolve()
    # A pattern may begin above the folder: `books/*.txt` finds files in the folder /x/books. With `**`, names
    # above the folder count only if nothing matches without them. Otherwise `x/**/*` would match all of
    # /x/books, and not just /x/books/x.
    for start in (Path(whole.name) if "**" in pattern.parts else whole, whole):
        if found := [name for name in names if matches(start / name)]:
            break
    found.sort(key=lambda name: ((real / name).resolve() != real / name, name))  # Real names before links.
    files = _distinct(folder / name for name in found)
    for lock in (locks := set(filter(_is_word_lock, files))):
        warn(f"{lock} is left out, as it is Word's lock file for an open document")
    return sorted(set(files) - locks)


def _files_below(top: Path, pattern: Sequence[str]) -> Iterator[Path]:
    """A walk of our own, as `glob` would go round a cycle of links, and not say what it cannot read."""
    above, entered = top.resolve().parents, set()

    def left_out(error: OSError) -> None:
        if Path(error.filename) == top:
            raise error
        warn(f"{error.filename} is left out, as it cannot be read ({error.strerror})")

    def is_wanted(path: Path) -> bool:
        # As in a shell, a hidden name is found only by a pattern that spells its dot.
        if path != top and path.name[0] == "." and not wcmatch.globmatch(path.name, pattern):
            return False
        try:
            if not path.is_dir():
                return path.stat().st_size > 0 and path.is_file()
            # A folder is entered once, unless the pattern names a part of this other path to it.
            way = (real := path.resolve()), frozenset(pattern).intersection(path.parts)
            if real in above:
                warn(f"{path} is left out, as it leads to a folder that holds {top}")
            elif not (way in entered and path.is_symlink()):
                entered.add(way)
                return not RunPaths(path).holds_run()
        except OSError as error:
            left_out(error)
        return False

    for folder, folders, files in os.walk(top, onerror=left_out, followlinks=True) if is_wanted(top) else ():
        folders[:] = [name for name in sorted(folders) if is_wanted(Path(folder, name))]
        yield from filter(is_wanted, (Path(folder, name) for name in files))


def _distinct(files: Iterable[Path]) -> list[Path]:
    """Each file under the first of its names."""
    first_names: dict[Path, Path] = {}
    for file in files:
        first_names.setdefault(file.resolve(), file)
    return list(first_names.values())


class Piece(NamedTuple):
    """Some of a document's text. Files are read in pieces, so their size does not matter."""

    text: str
    starts_document: bool


def read_document(path: str | os.PathLike[str], *, encoding: str = "utf-8", text_key: str = "text") -> str:
    """The text of one file, as `fastweights read` takes it. Raises a ValueError that names any fault.

    Emails and Jupyter notebooks become Markdown. So do HTML, PDF and Word files, with the extra `documents`.
    Any other file is read as it is.

    Args:
        encoding: of a text file without a byte-order mark, and of HTML that declares none.
        text_key: the key of the texts in JSON Lines. They get a blank line between them.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("page.html").write_text("<h1>Whales</h1><script>track()</script><p>They <b>sing</b>.")
        >>> fw.data.read_document("page.html")
        '# Whales\\n\\nThey sing.\\n'
    """
    if (file := Path(path)).is_dir():
        raise InputError(f"{file} is a folder; give one of its files")
    return Texts([str(file)], encoding=encoding, text_key=text_key).text(file)


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """All the text of one file, with no conversion."""
    return "".join(piece.text for piece in Texts([], encoding=encoding, plain=True).pieces_of(path))


def record_text(record: dict[str, Any], key: str, where: str) -> str:
    """The text under `key`. `where` names the record in an error."""
    if not isinstance(text := record.get(key), str):
        held = f"it holds {json.dumps(text, default=str):.40}"
        found = held if key in record else f"its keys are {list(record)[:10]}"
        raise InputError(f"{where}: no text under {key!r} ({found}); fix it, or name the key with --text-key")
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{where}: the text has half of a \\u surrogate pair; fix or remove it") from None
    return text


def _text_pieces(path: Path, file: TextIO) -> Iterator[Piece]:
    first = True
    # Pieces end at a line's end where they can, so that no word is cut for the tokenizer.
    while text := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
        _refuse_binary(path, text)
        yield Piece(text, first)
        first = False


def _json_pieces(path: Path, file: TextIO, key: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        _refuse_binary(path, line)
        # Files joined with `cat` have a byte-order mark at each seam.
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deep")
            # A .json file in a folder of texts is more often metadata than JSON Lines.
            otherwise = f", or {LEAVE_OUT}" if path.suffix.lower() == ".json" else ""
            raise InputError(
                f"{where}: not valid JSON ({reason}); put one whole object on each line{otherwise}"
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{where}: not a JSON object; write each line as {{"{key}": "..."}}')
        text = record_text(record, key, where)
        for start in range(0, len(text), _PIECE_CHARACTERS):
            yield Piece(text[start : start + _PIECE_CHARACTERS], start == 0)


def _refuse_binary(path: Path, text: str) -> None:
    if "\0" in text:
        raise InputError(f"{path} is binary (it holds NUL bytes); {LEAVE_OUT}, or try --encoding utf-16-le")


@dataclass(frozen=True)
class Texts:
    """The files and folders that a user named, and the options for reading them.

    With `plain`, no file is converted, so HTML keeps its markup. With no `text_key`, JSON is plain text.
    """

    paths: list[str]
    glob: str = "*"
    encoding: str = "utf-8"
    text_key: str = "text"
    plain: bool = False

    @cached_property
    def files(self) -> list[Path]:
        """The search runs once, so that every pass reads the same files and no warning is repeated."""
        return find_files(self.paths, self.glob)

    @cached_property
    def _converted(self) -> dict[Path, str]:
        """A command passes over its files several times, and a conversion can take seconds."""
        return {}

    def only(self, paths: Iterable[str | Path]) -> Self:
        """Other paths with these options. The two share what either has converted."""
        other = replace(self, paths=list(map(str, paths)))
        vars(other)["_converted"] = self._converted
        return other

    def pieces(self) -> Iterator[Piece]:
        for file in self.files:
            yield from self.pieces_of(file)

    def pieces_of(self, path: Path) -> Iterator[Piece]:
        """The text of one file, with "\\n" for every line end and without byte-order marks."""
        encoding = self.encoding
        try:
            if not self.plain and needs_conversion(path):
                if path not in self._converted:
                    self._converted[path] = convert(path, self.encoding)
                yield from _text_pieces(path, StringIO(self._converted[path]))
                return
            with open_text(path, encoding) as file:
                encoding = file.encoding.removesuffix("-sig")
                if path.suffix.lower() in JSON_SUFFIXES and self.text_key:
                    yield from _json_pieces(path, file, self.text_key)
                else:
                    yield from _text_pieces(path, file)
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding.upper()} text; name its encoding with --encoding "
                f"(such as cp1252 or utf-16), or if it is binary, {LEAVE_OUT}"
            ) from None
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is not a text encoding; try utf-8, cp1252 or utf-16"
            ) from None

    def text(self, file: Path) -> str:
        """All of one file. The documents of JSON Lines get a blank line between them."""
        return "\n\n".join(map("".join, self.only([file]).documents()))

    def documents(self) -> Iterator[Iterator[str]]:
        """Each document, as an iterator of its pieces. Taking the next one skips the rest of this one."""
        started = 0

        def document(piece: Piece) -> int:
            nonlocal started
            started += piece.starts_document
            return started

        return ((piece.text for piece in pieces) for _, pieces in groupby(self.pieces(), document))

    def outside(self, memory: Path) -> Self:
        """These texts as a list of files, less the files in `memory` or in any other memory folder."""
        others = (file.resolve().parent for file in self.files if (file.parent / MEMORY_LOCK).exists())
        memories = {memory.resolve(), *others}
        files = [file for file in self.files if memories.isdisjoint(file.resolve().parents)]
        if self.files and not files:
            raise InputError("every file lies in a memory's own folder; keep the texts and --memory apart")
        return self.only(files)

    def as_learned(self, is_learned: Callable[[str], bool]) -> Self:
        """Leaves a file unconverted if a memory has learned it so, as earlier releases read HTML and emails.

        `is_learned` is asked about the plain text of each file that would be converted.
        """
        for file in filter(needs_conversion, self.files):
            with suppress(InputError):
                if is_learned(text := read_text(file, self.encoding)):
                    self._converted[file] = text
        return self

    def checked(self) -> Self:
        """Reads every file, so that a bad one is reported before a model is loaded."""
        if self.files and not sum(not piece.text.isspace() for piece in self.pieces()):
            raise InputError(f"{', '.join(self.paths)} is empty but for blank space; give some text")
        return self


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The options of `Texts`, for the commands that read files."""

    glob: str = option(Texts.glob, "Which files to take from folders. ** is any depth.", panel="Text")
    encoding: str = option(Texts.encoding, "The files' encoding.", panel="Text")
    text_key: str = option(Texts.text_key, "The key of the text in JSON Lines.", panel="Text")
    plain: bool = option(Texts.plain, "Convert no file, so that HTML keeps its markup.", panel="Text")

    def texts_at(self, paths: Iterable[str]) -> Texts:
        return Texts(list(paths), self.glob, self.encoding, self.text_key, self.plain)


@dataclass(frozen=True)
class FileSplit:
    """The text of some files, cut in two. Its first `train_bytes`, in UTF-8, are for training."""

    files: list[Path]
    texts: Texts
    held_out: Texts
    train_bytes: int
    total_bytes: int

    @classmethod
    def plan(cls, texts: Texts, held_out: Texts, held_out_share: float, out: Path) -> Self:
        """Holds out the files of `held_out` or, if there are none, the last `held_out_share` of `texts`.

        Files in the folder `out` are skipped. Every other file is read, so bad input is refused here.
        """
        excluded, out = {file.resolve() for file in held_out.files}, out.resolve()
        files = [
            file
            for file in texts.files
            if file.resolve() not in excluded and not file.resolve().is_relative_to(out)
        ]
        if not files:
            raise InputError("every file is held out or inside --out; give other text to train on")
        train_bytes = _count_bytes(files, texts)
        total_bytes = train_bytes + _count_bytes(held_out.files, held_out)
        if not held_out.files:
            train_bytes -= min(round(total_bytes * held_out_share), MAX_AUTOMATIC_HELD_OUT_BYTES)
        return cls(files, texts, held_out, train_bytes, total_bytes)

    def pieces(self) -> Iterator[tuple[bool, Piece]]:
        """Yields `(is_held_out, piece)`. The held-out text starts a new document, wherever the cut falls."""
        remaining, holding_out = self.train_bytes, False
        own = chain.from_iterable(map(self.texts.pieces_of, self.files))
        for piece in chain(own, self.held_out.pieces()):
            if holding_out:
                yield True, piece
                continue
            data = piece.text.encode()
            # If the cut falls inside a character, ignoring the error moves it back to the character's start.
            if head := data[:remaining].decode(errors="ignore"):
                yield False, Piece(head, piece.starts_document)
            if holding_out := len(data) > remaining:
                yield True, Piece(piece.text[len(head) :], True)
            remaining -= len(data)


def _count_bytes(files: list[Path], texts: Texts) -> int:
    """The size of the text in `files`, which are some of `texts`. A blank file is refused if it was named."""
    total, named = 0, set(map(Path, texts.paths))
    for file in files:
        blank = True
        for piece in texts.pieces_of(file):
            total += len(piece.text.encode())
            blank = blank and piece.text.isspace()
        if blank and file in named:
            raise InputError(f"{file} is empty but for blank space; give a file with text in it")
    return total
