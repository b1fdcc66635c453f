"""Text for a terminal: users' text made safe, tables, warnings and progress bars.

A file's name or a stored text may hold line breaks or escape sequences, which could forge a line of output or
send commands to the terminal. `printable`, `escaped` and `shell_path` are three ways to show such text.
"""

import os
import shlex
import sys
import unicodedata
from collections.abc import Container, Iterator, Sequence
from itertools import starmap

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_JOINERS = "\u200c\u200d"  # Zero-width, but harmless: emoji and Persian are spelled with them.


def printable(text: str) -> str:
    """`text` as it is, or its `repr`, in quotes, if any character is not printable. Emoji stay whole."""
    return text if text.replace("\u200d", "").isprintable() else repr(text)


def escaped(text: object, keep: str = "") -> str:
    """`text` with each control character as a backslash escape, except those in `keep`. Adds no quotes."""
    return "".join(c if c in keep or _harmless(c) else ascii(c)[1:-1] for c in str(text))


def warn(message: str) -> None:
    print(f"Warning: {escaped(message)}", file=sys.stderr)


def shell_path(path: os.PathLike[str] | str) -> str:
    """`path` as one word of a suggested command, which a shell reads back as that path."""
    text = os.fspath(path)
    if text.startswith("-"):  # It would be taken for an option.
        text = f".{os.sep}{text}"
    if all(map(_harmless, text)):
        return shlex.quote(text)
    # Inside $'...', bash and zsh turn \xNN back into the byte.
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"


def table_lines(rows: Sequence[Sequence[str]], *, right: Container[int] = ()) -> Iterator[str]:
    """`rows` as one line each, in columns two spaces apart. The columns numbered in `right` align right.

    Cells are plain text: they are `escaped`, and never read as markup, wrapped or cut, whatever the
    terminal's width. A wide character, as in Chinese, counts as two places.
    """
    cells = [list(map(escaped, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right else cell + padding

    return ("  ".join(starmap(padded, enumerate(row))).rstrip() for row in cells)


def _harmless(character: str) -> bool:
    return character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"


def progress_bars(transient: bool = False, hidden: bool = False) -> Progress:
    """Bars on standard error. A `transient` one leaves nothing behind, so that an error stands alone."""
    console = Console(stderr=True, quiet=hidden, markup=False, emoji=False)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        transient=transient,
        disable=transient and not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
    )
