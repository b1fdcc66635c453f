"""Finding the tables in Markdown, reStructuredText and CSV, as rows of cells."""

import csv
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from itertools import groupby, pairwise
from textwrap import dedent

import regex

Rows = list[list[str]]  # The first is the header.

FENCED = r"^(?P<fence>```|~~~)(?![`~]{3,}+[ \t]*+$)(?s:.*?)^(?P=fence)"
_SIMPLE_BORDER = r"[ \t]*+={2,}+(?: ++={2,}+)++[ \t]*+"
# Fenced code is matched too, so that a table in it stays code.
_TABLE = regex.compile(
    rf"{FENCED}"
    r"|(?P<pipes>^(?=.*\|).++\n(?=.*\|)[ \t]*+\|?(?:[ \t]*+:?-++:?[ \t]*+(?:\||$))++[ \t]*+"
    r"(?:\n(?=.*\|).++)++)"
    r"|(?P<grid>^[ \t]*+(?:\+-++)++\+[ \t]*+(?:\n[ \t]*+[+|].*+){2,}+)"
    rf"|(?P<simple>^{_SIMPLE_BORDER}\n(?:(?!{_SIMPLE_BORDER}$).++\n){{1,9}}+{_SIMPLE_BORDER}\n"
    rf"(?=.)(?:(?!{_SIMPLE_BORDER}$).*+\n)++{_SIMPLE_BORDER}$)"
    r"|^(?P<indent>[ \t]*+)\.\. (?P<directive>list|csv)-table::(?P<title>.*+)(?P<options>\n[ \t]++:.*+)*+"
    r"(?P<body>(?:(?:\n[ \t]*+$)*+\n(?P=indent)[ \t].*+)++)",
    regex.MULTILINE,
)


def prose_and_tables(text: str) -> Iterator[str | Rows]:
    """The parts of `text` in order. What cannot be read as a table with a header stays prose."""
    start = 0
    for found in _TABLE.finditer(text):
        if not found["fence"] and len(rows := _tidied(_rows(found))) > 1:
            yield text[start : found.start()] + (found["title"] or "")
            yield rows
            start = found.end()
    yield text[start:]


def csv_rows(text: str) -> Rows:
    """The separator is the one that cuts most lines alike. The result is empty if the text is not CSV."""
    if stated := regex.match(r"sep=(.)\n", text):  # Excel may state it.
        text = text[stated.end() :]
    start = regex.sub(r'"[^"]*+"', "", text[:20_000]).split("\n")[:50]

    def agreement(separator: str) -> tuple[int, int]:
        counts = Counter(line.count(separator) for line in start if separator in line)
        return max(((lines, each) for each, lines in counts.items()), default=(0, 0))

    separator = stated[1] if stated else max(",;\t|", key=agreement)
    try:
        return _tidied(list(csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)))
    except csv.Error:
        return []


def _tidied(rows: Rows) -> Rows:
    return [cells for row in rows if any(cells := [" ".join(cell.split()) for cell in row])]


def _rows(found: regex.Match) -> Rows:
    if found["pipes"]:
        header, _, *lines = found["pipes"].split("\n")
        return list(map(_cells, (header, *lines)))
    if found["grid"]:
        return _grid_rows(found["grid"])
    if found["simple"]:
        return _simple_rows(dedent(found["simple"]))
    if found["directive"] == "list":
        lead, *items = regex.split(r"(?m)^[*-](?=\s)", dedent(found["body"]))
        rows = [regex.split(r"(?m)^[*-](?=\s|$)", dedent(f" {item}")) for item in items]
        return [] if lead.strip() or any(row[0].strip() for row in rows) else [row[1:] for row in rows]
    headers = (option.partition(":header:")[2] for option in found.captures("options"))
    return csv_rows(f"{''.join(headers).strip()}\n{dedent(found['body']).strip()}")


def _cells(line: str) -> list[str]:
    return regex.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))


def _grid_rows(table: str) -> Rows:
    """A row lies between two rules. Without inner rules, as databases print tables, each line is one."""
    lines = map(str.strip, table.split("\n"))
    rows = [list(map(_cells, own)) for rule, own in groupby(lines, lambda line: line[0] == "+") if not rule]
    if len(rows) == 2 and "+=" not in table:
        rows[1:] = ([line] for line in rows[1])
    return list(map(_joined, rows))


def _simple_rows(table: str) -> Rows:
    """The border's runs of = mark the columns. A line without a first cell continues the row above."""
    border, *lines = table.split("\n")
    starts = [0, *(run.end() for run in regex.finditer(r"= ++(?==)", border)), None]
    rows: list[Rows] = [[]]
    in_header = True
    for line in lines:
        if not line.strip("=- \t"):
            in_header &= "=" not in line
            continue
        cells = [line[start:end] for start, end in pairwise(starts)]
        # Wide letters, or a cell over two columns, would be cut inside a word.
        if any(line[start - 1 : start].strip() for start in starts[1:-1] if start):
            cells = regex.split(r" {2,}", line)
        if not in_header and (cells[0].strip() or len(rows) == 1):
            rows.append([])
        rows[-1].append(cells)
    return list(map(_joined, rows))


def _joined(lines: Rows) -> list[str]:
    """One row from the cells of its lines."""
    width = max(map(len, lines), default=0)
    return [" ".join(line[column] for line in lines if column < len(line)) for column in range(width)]
