"""Cutting a document into passages that fit a window, at the places where a person would.

A passage is a paragraph, or some rows of a table under its header. Short paragraphs are joined, and a long
one is halved, again and again, at the best break near its middle. No passage crosses a heading, or a
term such as a FAQ's question. Each cut depends only on the text near it, so an edit changes few passages.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from zlib import crc32

import regex

from fastweights.data.tables import FENCED, Rows, csv_rows, prose_and_tables

CountTokens = Callable[[str], int]

# A longer text is taken not to fit, and is not tokenized. No prose has so many characters in a token.
_CHARACTERS_A_TOKEN = 16

_PARAGRAPH_BREAK = regex.compile(r"\n[^\S\n]*+\n|[\f\u2029]")
_RULE = r"""(?P<mark>[-=~^"'+*#_.:]|`(?=````))(?P=mark){2,}+"""
# Fenced code is matched too, so that its comments are not taken for headings.
_HEADING = regex.compile(
    r"^(?P<hashes>#{1,6})[ \t]++(?P<title>.{1,200}+)$"
    rf"|(?<=\A|\n\n|[=~^*-]{{3}}\n)(?:(?P<over>{_RULE})[ \t]*+\n[ \t]*+)?"
    r"(?P<title>(?!```|~~~)(?=.*\w)\S.{0,200}+)\n"
    rf"(?(over)(?P=over)|{_RULE})[ \t]*+$"
    rf"|{FENCED}",
    regex.MULTILINE,
)
# A term is a paragraph that names the text below it, though nothing marks it as a heading.
_DIRECTIVE = r"(?:\w++:)?(?:class|command|data|envvar|exception|function|macro|method|option|variable)"
_QUESTION = r"\w.{0,100}+(?:\n.{1,100}+)?(?<=\?)"
_CLAUSE = r"\d++(?:\.\d++)*+\.? ++\p{Lu}.{0,80}+(?<![,;:])"  # as in "4.1. Fees"
_FEW_WORDS = r"^(?!.*\w\w\. \p{Lu})\p{L}[^|=\n]{1,50}+(?<=[\w)])"  # not indented, and no sentence
_TERM = regex.compile(
    rf"^\.\. {_DIRECTIVE}:: ++(?P<term>.{{1,100}}+)$"  # An entry of a manual in reStructuredText.
    r"|^(?=[^:\s])(?<=\A\s*|\n\n)(?P<term>.{1,200}+)(?=\n\n?:\s)"  # A line above its ": definition".
    r"|^(?P<indent> {0,4}+)(?=\w)(?<=\A\s*|[^:\s]\s*\n[ \t]*\n *)"  # A paragraph that follows no colon,
    rf"(?P<term>(?P<title>(?:{_QUESTION}|{_CLAUSE}|{_FEW_WORDS})(?=\n[ \t]*+\n)))"  # looks like a title,
    r"(?=\s*\n(?P=indent) *+(?!(?&title)|```|~~~)(?=.*\p{L})\S)"  # and is above words that do not.
    rf"|{FENCED}",
    regex.MULTILINE,
)
_EMBEDDED_FILE = regex.compile(r"data:[\w/.+-]{1,80}+;base64,\K[A-Za-z0-9+/=]{200,}+")
_FRONT_MATTER = regex.compile(r"---\n(?:.*+\n){1,100}?---\n")
_TABLE_SUFFIXES, _MOST_TITLE_ROWS = (".csv", ".tsv"), 6
# In these, a line that begins with # is a comment.
_CODE = regex.compile(
    r"(?i)(?:\.(?:py|(?:ba|z)?sh|ps1|r|rb|pl|jl|ya?ml|toml|ini|cfg|conf|properties|env|tf|mk|cmake)"
    r"|makefile|dockerfile|cmakelists\.txt|requirements\.txt)$"
)
# What only leads elsewhere: a label, a table of contents, a badge, a rule, or a link within the same site.
_SIGNPOST = regex.compile(
    r"^\.\. _[^:\n]++:[ \t]*+$|^\.\. (?:contents|toctree)::.*+|^[-=*_~ ]{30,}+$"
    r"|\[!\[[^][]*+\](?:\([^()]*+\)\]\([^()]*+\)|\[[^][]*+\]\]\[[^][]*+\])"
    r"|(?P<link>(?<!!)\[[^][]{0,80}+\]\((?!\w++:)[^()]*+\))"
    r"|^\[[^][]++\]: (?:[#./]|[\w/-]++\.(?:md|html))\S*+$",
    regex.MULTILINE,
)
# What a menu has beside its entries: their numbers, the pages after dots, and a directive's options.
_TRIMMINGS = regex.compile(
    r"(?m)^[ \t]*+\d++(?:\.\d++)*+[.)]?(?=\s)|\. ?\. ?\.++[ \t]*+\d++$|^[ \t]++:[\w-]++:.*+"
)
_LINK_TARGET = regex.compile(r"(?m)^\[[^][]++\]: \S")
# The stop after an initial, a title or an item's number, or before a small letter, ends no sentence.
_STOP = r"\.(?<!\b(?:\p{L}|Mr|Mrs|Ms|Dr|Prof|St|No|vs)\.|\n[ \t]*\d+\.)|[!?…؟।]"
_SENTENCE_END = rf"""(?:{_STOP})["'”’)\]]*+(?=\s++[^\p{{Ll}}])|[。！？][」』”）]*+"""
# From the best place for a cut to the worst. A line's end comes late, as text may be hard-wrapped.
_BREAKS = (
    regex.compile(rf"(?:{_SENTENCE_END})(?=[ \t\r]*+\n)|\n(?=[ \t]*+(?:[-*+•|]|\d+[.)])[ \t])"),
    regex.compile(_SENTENCE_END),
    *map(regex.compile, (r"[.!?](?=\s)", r"\n\n", r"\n", r"[;:,](?=\s)|[，、；]", r"\s")),
    regex.compile(r"(?s).(?=[^\p{M}\u200d])"),  # Anywhere but before an accent or a joiner.
)


@dataclass(frozen=True)
class Passage:
    """A part of a document.

    Attributes:
        text: prose letter for letter, or a table's header and some of its rows, with | between the cells.
        heading: one line, with the titles above it, as in "Setup > Linux".
    """

    text: str
    heading: str = ""

    def headed(self, name: str = "") -> str:
        """What is searched and shown to a model. A paragraph often leaves its subject to these titles."""
        titles = " > ".join(filter(None, (name, self.heading)))
        return f"{titles}\n{self.text}" if titles else self.text


def split(text: str, size: int, count: CountTokens, name: str = "") -> Iterator[Passage]:
    """The passages of `text` in order, each of at most `size` tokens without its titles and table's header.

    The ending of the file's `name` tells CSV and code from Markdown, reStructuredText and plain text.
    """
    text, is_code = regex.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), _CODE.search(name)
    text = _EMBEDDED_FILE.sub("…", text)
    if name.lower().endswith(_TABLE_SUFFIXES) and len(rows := csv_rows(text)) > 1:
        yield from map(Passage, _table(rows, "", size, count))
        return
    sections = [([], text)] if is_code else _sections(text, name.lower().endswith(".rst"))
    known = {_name(title) for titles, _ in sections for title in titles} - {""}
    for titles, section in sections:
        for term, parts in [("", [section])] if is_code else _entries(section, known):
            # The first passage has the term in its text.
            for number, each in enumerate(_entry(parts, known, size, count)):
                yield Passage(each, _heading([*titles, term] if number and term else titles, size, count))


def pieces(text: str, size: int, count: CountTokens) -> Iterator[str]:
    """`text` whole if it has at most `size` tokens, and otherwise the pieces of its two halves."""
    if not (text := text.strip()):
        return
    if len(text) == 1 or fits(text, size, count):
        yield text
        return
    middle, margin = len(text) // 2, len(text) // 8
    breaks = (
        [end for found in pattern.finditer(text, margin) if (end := found.end()) < len(text) - margin]
        for pattern in _BREAKS
    )
    cut = min(next(filter(None, breaks), [middle]), key=lambda end: abs(end - middle))
    yield from pieces(text[:cut], size, count)
    yield from pieces(text[cut:], size, count)


def sentences(text: str) -> list[str]:
    """Of edited prose. Chats often lack capitals, so the store splits those at every stop."""
    ends = [0, *(found.end() for found in regex.finditer(_SENTENCE_END, text)), len(text)]
    return [sentence for start, end in pairwise(ends) if (sentence := text[start:end].strip())]


def fits(text: str, size: int, count: CountTokens) -> bool:
    """Whether `text` has at most `size` tokens. It is quick for a text of any length."""
    return len(text) <= size * _CHARACTERS_A_TOKEN and count(text) <= size


def _sections(text: str, is_rst: bool) -> list[tuple[list[str], str]]:
    """Each stretch between two headings, with the titles above it, the outermost first."""
    front = _FRONT_MATTER.match(text)
    headings = [found for found in _HEADING.finditer(text, front.end() if front else 0) if not found["fence"]]
    # Markdown fixes the levels of its two underlines. In reStructuredText, they go by first use.
    marks = [(found["mark"], bool(found["over"])) for found in headings]
    fixed = [("=", False), ("-", False)]
    is_markdown = any(found["hashes"] for found in headings) or (set(marks) <= set(fixed) and not is_rst)
    styles = list(dict.fromkeys((fixed if is_markdown else []) + [mark for mark in marks if mark[0]]))
    titles: dict[int, str] = {}  # by level
    sections: list[tuple[list[str], str]] = []
    start, own, bare = 0, "", ""  # `own` is the latest title, and `bare` those that had nothing under them.
    for found in (*headings, None):
        level = len(found["hashes"] or "") if found else 0
        if found and not level:
            level = 1 + styles.index((found["mark"], bool(found["over"])))
        if (section := text[start : found.start() if found else None]).strip():
            sections.append((list(titles.values()), bare + section.lstrip("\n")))
            bare = ""
        elif level <= max(titles, default=-1):
            bare += f"{own}\n\n"  # A heading with nothing under it is kept with what follows.
            sections.insert(0, ([own], ""))  # It gives no passage, but is known as a title.
        if found:
            own = " ".join(found["title"].split()).rstrip(" #")
            titles = {above: title for above, title in titles.items() if above < level} | {level: own}
            start = found.end()
    if bare:
        above, section = sections.pop() if sections[-1][1] else (list(titles.values())[:-1], "")
        sections.append((above, f"{section}\n\n{bare}"))
    return sections


def _heading(titles: list[str], size: int, count: CountTokens) -> str:
    """As many of the innermost `titles` as fit half a passage."""
    while len(titles) > 1 and not fits(" > ".join(titles), size // 2, count):
        titles = titles[1:]
    return " > ".join(titles)


def _entries(section: str, titles: set[str]) -> Iterator[tuple[str, list[str | Rows]]]:
    """Each term of a section, with the prose and tables from it up to the next. The first term is empty."""
    term, parts = "", list[str | Rows]()
    for part in prose_and_tables(section):
        start = 0
        for found in _TERM.finditer(part) if isinstance(part, str) else ():
            if found["term"] and not _is_running_head(found["term"], titles):
                yield term, [*parts, part[start : found.start()]]
                term, parts, start = " ".join(found["term"].split()), [], found.start()
        parts.append(part[start:])
    yield term, parts


def _is_running_head(line: str, titles: set[str]) -> bool:
    """Whether it repeats one of the `titles`, or ends with one and a page's number."""
    bare = (name := _name(line)).rstrip("0123456789")
    return name in titles or (bare != name and any(bare[start:] in titles for start in range(len(bare))))


def _entry(parts: Sequence[str | Rows], titles: set[str], size: int, count: CountTokens) -> Iterator[str]:
    """The texts of its passages. A label, such as "Example:" or a caption, stays with what it names."""
    short = ""
    for part in parts:
        if isinstance(part, list):
            if _LINK_TARGET.search(short):  # That is no caption.
                yield short
                short = ""
            yield from _table(part, short, size, count)
            short = ""
            continue
        *whole, short = _paragraphs(part, titles, size, count)
        if whole and short and fits(short, size // 8, count) and part is parts[-1]:
            whole[-1], short = f"{whole[-1]}\n\n{short}", ""
        yield from (piece for paragraph in whole for piece in pieces(paragraph, size, count))
    if short:
        yield short


def _paragraphs(prose: str, titles: set[str], size: int, count: CountTokens) -> Iterator[str]:
    """Paragraphs that are long enough to stand alone, and lastly a short or empty rest."""
    joined = ""
    kept = [each for each in _PARAGRAPH_BREAK.split(prose) if each.strip() and not _is_menu(each, titles)]
    for paragraph, following in pairwise([*kept, ""]):
        joined = f"{joined}\n\n{paragraph.rstrip()}".lstrip()
        is_label = joined.endswith(":") or (
            _indent(following) > _indent(paragraph) and fits(paragraph.strip(), size // 8, count)
        )
        if not fits(joined, size if is_label else size // 3, count):
            yield joined
            joined = ""
    yield joined


def _indent(paragraph: str) -> int:
    return len(line := paragraph.lstrip("\n")) - len(line.lstrip())


def _is_menu(paragraph: str, titles: set[str]) -> bool:
    """Whether it has only signposts, or only the document's own `titles`. A price list is no menu."""
    if len(lines := paragraph.strip().split("\n")) > 2 and all(_name(line) in titles for line in lines):
        return True
    signs = list(_SIGNPOST.finditer(paragraph))
    if not signs or (len(signs) == 1 and signs[0]["link"]):
        return False
    return not _name(_SIGNPOST.sub("-", paragraph))


def _name(text: str) -> str:
    """What a title and its entry in a menu have in common."""
    return regex.sub(r"[^\w\p{So}]++|_", "", _TRIMMINGS.sub("", text)).casefold()


def _table(rows: Rows, caption: str, size: int, count: CountTokens) -> Iterator[str]:
    """Rows under the caption and the header. A row that is too wide for that has each cell after its name."""
    # Above its header, a sheet may have a title, notes or groups of columns. Such rows are half empty.
    first, width = rows[:-1][:_MOST_TITLE_ROWS], max(map(len, rows))
    top = next((at for at, row in enumerate(first) if not row[0] or 2 * sum(map(bool, row)) > width), 0)
    titled = "\n".join([caption, *(" | ".join(row).rstrip(" |") for row in rows[:top])])
    if top and fits(titled, size // 2, count):
        caption, rows = titled, rows[top:]
    names, above = rows[0], f"{caption}\n".lstrip()
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    narrow, has_room = list[str](), fits(header, size // 2, count)
    for row, line in zip(rows[1:], lines, strict=True):
        if has_room and fits(line, size, count):
            narrow.append(line)
            continue
        yield from (f"{above}{header}\n{each}" for each in _runs(narrow, size, count))
        narrow = []
        key, *cells = [
            f"{name:.200}: {piece}".removeprefix(": ")
            for name, cell in zip_longest(names, row, fillvalue="")
            for piece in pieces(cell, max(1, size // 2), count)
        ]
        yield from (f"{above}{key}\n{each}".rstrip() for each in _runs(cells or [""], size, count))
    yield from (f"{above}{header}\n{each}" for each in _runs(narrow, size, count))


def _runs(lines: list[str], size: int, count: CountTokens) -> Iterator[str]:
    """Whole lines that fit together. Cuts go by the lines' hashes, so that a new line moves no others."""
    hashes = [crc32(line.encode()) for line in lines]
    pending = [(0, len(lines))] if lines else []
    while pending:
        start, end = pending.pop()
        if end - start <= size and fits(run := "\n".join(lines[start:end]), size, count):
            yield run
        elif end - start == 1:
            yield lines[start]
        else:
            cut = min(range(start + 1, end), key=lambda at: (hashes[at], abs(2 * at - start - end)))
            pending += [(cut, end), (start, cut)]
