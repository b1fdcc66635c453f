"""Text for a terminal: users' text made safe, tables, warnings and progress bars."""

import os
import shlex
import sys
import unicodedata
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_JOINERS = "\u200c\u200d"  # Emoji and Persian are spelled with them.


def printable(text: str) -> str:
    """A text cannot then add a line to a table, or steer the terminal. Emoji keep their joiners."""
    return text if text.replace("\u200d", "").isprintable() else repr(text)


def escaped(text: object, keep: str = "") -> str:
    """`text` without quotes, and with an escape for each character that could steer the terminal."""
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
    # In this form, bash and zsh read escapes.
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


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
