"""A PDF's words as lines, paragraphs, headings and tables.

Words keep the order in which they were drawn. Libraries that order them by place tear rows and sentences
apart on some pages, and nothing in their text shows it.
"""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from fastweights.data.conversion.shared import LOWERED, RAISED, STRUCK

_LIST_MARK = re.compile(r"[^\w\s]|\(?\w{1,3}[.)]|\d+(\.\d+)+\.?")
_BROKEN = re.compile(r"(?<![\w-])([\w-]*[^\W_])-\n(?!(?:and|or|to|und|oder) )([^\W_]+)")
_COMPOUND = re.compile(r"(self|well|non|half)-\w{4,}|\w{3,}-(time|term|based|known|level|specific|related)")


class Word(NamedTuple):
    """Some text on one baseline, in points along and across its line. `spaced`: a space may precede it."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    spaced: bool


# A line is a list of cells: stretches of words with wide gaps between them.
Line = list[Word]
Box = tuple[float, float, float, float]  # left, bottom, right, top


def lines(words: Iterable[Word], fields: Iterable[Word], paths: list[Box]) -> list[Line]:
    """The lines of a page. A form's `fields` are drawn apart, so each joins the nearest word.

    `paths` are the bounds of what else is drawn. The upright rules among them divide cells.
    """
    rows: list[list[Word]] = []
    main = None  # The largest word of the last row. A raised or lowered word stays within its reach.
    for word in words:
        reach = 0.6 * min(max(word.size, main.size), 1.7 * word.size) if main else 0
        if not main or abs(word.baseline - main.baseline) > reach:
            rows.append([])
            main = word
        rows[-1].append(word)
        main = word if word.size > main.size else main
    for field in fields:
        places = [(_distance(field, word), r, n) for r, row in enumerate(rows) for n, word in enumerate(row)]
        if not places:
            rows.append([field])
            continue
        _, r, n = min(places)
        if abs((near := rows[r][n]).baseline - field.baseline) > near.size:
            rows.insert(r + (field.baseline < near.baseline), [field])
        else:
            at = n + (field.left > near.left)
            following = [word._replace(spaced=True) for word in rows[r][at : at + 1]]
            rows[r][at : at + 1] = [field._replace(baseline=near.baseline, size=near.size), *following]
    rules = [
        ((left + right) / 2, low, high)
        for left, low, right, high in paths
        if right - left < 3 and high - low > 8
    ]
    return [
        _cells(row, sorted(x for x, low, high in rules if low < row[0].baseline + 1 < high)) for row in rows
    ]


def _gap(first: Word, second: Word) -> float:
    """In either direction of writing. It is negative if they overlap."""
    return max(second.left - first.right, first.left - second.right)


def _distance(field: Word, word: Word) -> float:
    return max(_gap(field, word), 0) + 20 * max(abs(field.baseline - word.baseline) - 5, 0)


def _cells(words: list[Word], rules: list[float]) -> Line:
    """Joins a line's words, and marks those that are raised or lowered beside the word that they touch."""
    starts_with_note = len(words) > 1 and words[0].size < 0.85 * words[1].size
    cells: list[list[Word]] = []
    texts: list[str] = []
    base, last, mark = words[starts_with_note], words[0], ""
    for word in words:
        gap, rise = _gap(last, word) / base.size, (word.baseline - base.baseline) / base.size
        is_small = word.size < 0.9 * base.size
        after_mark = bool(mark)
        is_logo = gap < -0.1 and last.text.isupper() and word.text.isupper()  # As in LaTeX's A and E.
        is_exponent = gap < 0.1 and rise > 0.28 and base.text.isdigit()  # It may be of full size.
        if is_logo:
            mark = ""
        elif is_exponent or (gap < 0.5 and is_small and abs(rise) > 0.08):
            mark = RAISED if rise > 0 else LOWERED
        else:
            base, mark = word, ""
        text = mark + word.text + mark
        ruled = rules and gap > 0.1 and bisect(rules, last.left + 1) != bisect(rules, word.left + 1)
        if not cells or ruled or (gap > 1.1 and not (len(cells) == 1 and _LIST_MARK.fullmatch(texts[0]))):
            cells.append([base._replace(left=word.left, right=word.right)])
            texts.append(text)
        else:
            has_space = gap > 0.4 or (word.spaced and (gap > 0.1 or not (mark or after_mark)))
            cells[-1].append(word)
            texts[-1] += f" {text}" if has_space else text
        last = word
    return [
        Word(
            re.sub(f"([{RAISED}{LOWERED}{STRUCK}]) \\1", " ", text),
            min(word.left for word in cell),
            max(word.right for word in cell),
            cell[0].baseline,
            sorted(word.size for word in cell)[len(cell) // 2],
            True,
        )
        for cell, text in zip(cells, texts, strict=True)
    ]


def markdown(pages: list[list[Line]], *, hyphenates: bool) -> str:
    """`hyphenates` says whether the program that made the pages breaks words at the ends of lines."""
    sizes = Counter[int]()
    for cell in (cell for page in pages for line in page for cell in line):
        sizes[round(cell.size)] += len(cell.text)
    headings = sorted((size for size in sizes if size > 1.15 * sizes.most_common(1)[0][0]), reverse=True)
    text = "\n\n".join(_rejoined([list(_blocks(page, headings)) for page in pages]))
    return _mended(text, hyphenates) if "-\n" in text else text


def _rejoined(pages: list[list[str]]) -> list[str]:
    """A sentence may go on in the next column, or on the next page, whose number and head then follow it."""
    seen = Counter(
        each for page in pages for each in {re.sub(r"\d+", "0", block) for block in page[:2] + page[-2:]}
    )
    blocks, last = list[str](), None  # `last` is the place of the latest block of prose.
    for page in pages:
        for n, block in enumerate(page):
            repeats = seen[re.sub(r"\d+", "0", block)] > max(2, len(pages) / 3)
            if repeats and not 2 <= n < len(page) - 2 and "\n" not in block:  # A running head or number.
                blocks.append(block)
            elif last is not None and block[0].islower() and blocks[last][-1] not in ".:!?":
                blocks[last] += "\n" + block
            else:
                last = None if block[0] in "#|" else len(blocks)
                blocks.append(block)
    return blocks


def _blocks(page: list[Line], headings: list[int]) -> Iterator[str]:
    """A paragraph starts after a wider step than the page's usual one, with an indent, or in another size."""
    steps = [_step(*pair) for pair in pairwise(page)]
    downward = sorted(step for step in steps if step > 0.8)
    # Double spacing is about 2.3 sizes. So a page of one-line paragraphs is told from it.
    widest = min(1.2 * downward[len(downward) // 4], 2.6) if downward else 2.6
    for is_table, group in groupby(range(len(page)), _table_rows(page).__contains__):
        numbers = list(group)
        if is_table and (table := _table([page[n] for n in numbers])):
            yield table
            continue
        paragraphs = [[page[numbers[0]]]]
        for n in numbers[1:]:
            above, first = page[n - 1], page[n][0]
            indented = first.left - above[0].left > 0.8 * first.size and above[-1].text[-1] in '.!?"”'
            resized = abs(first.size - above[0].size) > 0.1 * first.size
            if indented or resized or not -1 < steps[n - 1] <= widest:
                paragraphs.append([])
            paragraphs[-1].append(page[n])
        for paragraph in paragraphs:
            text = "\n".join(" ".join(cell.text for cell in line) for line in paragraph)
            size = round(paragraph[0][0].size)
            in_contents = ". . ." in text
            if size in headings and len(text) < 150 and re.search(r"[^\W\d]{2}", text) and not in_contents:
                yield f"{'#' * min(headings.index(size) + 1, 6)} {' '.join(text.split())}"
            else:
                yield re.sub(r"(?m)^(?=#|```|~~~)", r"\\", text)


def _step(above: Line, line: Line) -> float:
    """How far down `line` is, in sizes of its type."""
    return (above[0].baseline - line[0].baseline) / line[0].size


def _drops(lines: list[Line]) -> list[float]:
    """How far each line after the first is below all that came before it."""
    lowest = accumulate((line[0].baseline for line in lines), min)
    return [(low - line[0].baseline) / line[0].size for low, line in zip(lowest, lines[1:], strict=False)]


def _table_rows(page: list[Line]) -> set[int]:
    """The lines with several cells, and those between two of them that go on with a cell or span rows."""
    rows = {n for n, line in enumerate(page) if len(line) > 1}
    for upper, lower in pairwise(sorted(rows)):
        drops = _drops(page[upper : lower + 1])
        near = (
            len(drops) < 13 and _step(page[upper], page[lower]) > -0.1 and (max(drops) < 2 or drops[-1] < 0)
        )
        between = (line[0] for line in page[upper + 1 : lower])
        if near and all(sum(_gap(cell, other) < 0 for other in page[upper]) <= 1 for cell in between):
            rows.update(range(upper, lower))
    for n, (above, line) in enumerate(pairwise(page), 1):  # The last row's last cell may wrap too.
        if n - 1 in rows and 0 < _step(above, line) < 1.5 and abs(line[0].left - above[-1].left) < 1:
            rows.add(n)
    return rows


def _table(lines: list[Line]) -> str | None:
    """A column ends where no line has text. So a value stays in its column even after an empty cell."""
    steps = [0, *(_step(*pair) for pair in pairwise(lines))]
    widest = max(2.8, 1.6 * min((step for step in steps if step > 0.8), default=0))
    if apart := [n for n, drop in enumerate(_drops(lines), 1) if drop > widest]:
        tables = [_table(lines[start:end]) or "" for start, end in pairwise([0, *apart, len(lines)])]
        if all(tables):
            return "\n\n".join(tables)
    starts, end = list[float](), -float("inf")
    for cell in sorted((cell for line in lines for cell in line), key=lambda cell: cell.left):
        if cell.left > end:
            starts.append(cell.left)
        end = max(end, cell.right)
    rows, last = list[list[str]](), -1
    for line, step in zip(lines, steps, strict=True):
        columns = [bisect(starts, cell.left) - 1 for cell in line]
        wraps = columns == [last] and step < 1.5 and any(map(str.isalpha, line[0].text))
        if not (wraps or (step < -0.3 and columns[0] > last)):  # A row goes on beside a tall cell.
            rows.append([""] * len(starts))
        for last, cell in zip(columns, line, strict=True):
            is_broken = wraps and _BROKEN.search(f"{rows[-1][last].rpartition(' ')[2]}\n{cell.text}")
            rows[-1][last] += ("\n" if is_broken else " ") + cell.text.replace("|", r"\|")
    if len(rows) < 2 or len(starts) < 2:
        return None
    rows.insert(1, [" ---"] * len(starts))
    return "\n".join("|" + " |".join(row) + " |" for row in rows)


def _mended(text: str, hyphenates: bool) -> str:
    """Joins the words that are broken at a line's end. Their spelling elsewhere in `text` decides first."""
    lower = _BROKEN.sub(" ", text).lower()
    words, compounds = set(re.findall(r"\w+", lower)), set(re.findall(r"\b(?=(\w+-\w+))", lower))

    def mended(match: re.Match[str]) -> str:
        start, end = match[1].rpartition("-")[2].lower(), match[2].lower()
        if f"{start}-{end}" in compounds or not (start[-1] + end[0]).isalpha():
            keeps_hyphen = True
        elif start + end in words:
            keeps_hyphen = False
        else:
            is_name = match[2][0].isupper() != match[1][-1].isupper()
            are_words = min(len(start), len(end)) > 3 and {start, end} <= words
            is_compound = "-" in match[1] or are_words or bool(_COMPOUND.fullmatch(f"{start}-{end}"))
            keeps_hyphen = is_name or is_compound or not hyphenates
        return match[1] + "-" * keeps_hyphen + match[2]

    return _BROKEN.sub(mended, text)
