"""Users' text, and tables, as lines for a terminal."""

from collections.abc import Iterator, Sequence


def printable(text: str) -> str:
    """A text cannot then add a line to a table, or steer the terminal. Emoji keep their joiners."""
    return text if text.replace("\u200d", "").isprintable() else repr(text)


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
