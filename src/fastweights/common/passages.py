"""Cutting a document into passages that fit a window, at the places where a person would.

A passage is a paragraph. Short paragraphs are joined, and a long one is halved, again and again, at the best
break near its middle. No passage crosses a Markdown heading. Nothing here needs a model.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex

CountTokens = Callable[[str], int]

# A longer text is taken not to fit, and is not tokenized. No prose has so many characters in a token.
_CHARACTERS_A_TOKEN = 16

_PARAGRAPH_BREAK = regex.compile(r"\n[^\S\n]*+\n|[\f\u2029]")
# Fenced code is matched too, so that its comments are not taken for headings.
_HEADING = regex.compile(
    r"^(?P<fence>```|~~~)(?s:.*?)^(?P=fence)"
    r"|^(?P<hashes>#{1,6})[ \t]++(?P<title>.{1,200}+)$"
    r"|(?<=\A|\n\r?\n)(?P<title>\S.{0,200}+)\n(?P<line>={3,}|-{3,})[ \t\r]*+$",
    regex.MULTILINE,
)
# The stop after an initial, a title or an item's number, or before a small letter, ends no sentence.
_STOP = r"\.(?<!\b(?:\p{L}|Mr|Mrs|Ms|Dr|Prof|St|No|vs)\.|\n[ \t]*\d+\.)|[!?…؟।]"
_SENTENCE_END = rf"""(?:{_STOP})["'”’)\]]*+(?=\s++[^\p{{Ll}}])|[。！？][」』”）]*+"""
# From the best place for a cut to the worst. A line's end comes late, as text may be hard-wrapped.
_BREAKS = tuple(
    map(
        regex.compile,
        (
            rf"(?:{_SENTENCE_END})(?=[ \t\r]*+\n)|\n(?=[ \t]*+(?:[-*+•|]|\d+[.)])[ \t])",
            _SENTENCE_END,
            r"[.!?](?=\s)",
            r"\n",
            r"[;:,](?=\s)|[，、；]",
            r"\s",
            r"(?s).(?=[^\p{M}\u200d])",
        ),
    )
)


@dataclass(frozen=True)
class Passage:
    """`text` is a part of a document, letter for letter. `heading` is one line: the titles above it."""

    text: str
    heading: str = ""

    def headed(self) -> str:
        """What is searched and shown to the model. A paragraph often leaves its subject to its heading."""
        return f"{self.heading}\n{self.text}" if self.heading else self.text


def split(text: str, size: int, count: CountTokens) -> Iterator[Passage]:
    """The passages of `text` in order, each of at most `size` tokens without its heading."""
    for heading, section in _sections(text):
        heading = next(pieces(heading, max(1, size // 4), count), "")
        for paragraph in _paragraphs(section, size, count):
            yield from (Passage(piece, heading) for piece in pieces(paragraph, size, count))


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
    """Its sentences, and the items of its lists. The end of a hard-wrapped line is no break."""
    ends = sorted(
        {found.end() for pattern in (_PARAGRAPH_BREAK, *_BREAKS[:2]) for found in pattern.finditer(text)}
    )
    parts = (text[start:end].strip() for start, end in pairwise([0, *ends, len(text)]))
    return [part for part in parts if part]


def fits(text: str, size: int, count: CountTokens) -> bool:
    """Whether `text` has at most `size` tokens. It is quick for a text of any length."""
    return len(text) <= size * _CHARACTERS_A_TOKEN and count(text) <= size


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """Each stretch between two headings, with the titles above it, the nearest first."""
    titles: dict[int, str] = {}  # by level
    start, own = 0, ""
    for found in (*(found for found in _HEADING.finditer(text) if not found["fence"]), None):
        section = text[start : found.start() if found else None]
        level = (
            0 if found is None else len(found["hashes"]) if found["hashes"] else 1 + ("-" in found["line"])
        )
        # A heading with nothing under it is a passage itself, as it may be all that says something.
        if section.strip() or level <= max(titles, default=0):
            yield ", ".join(reversed(titles.values())), section.strip() or own
        if found:
            titles = {above: title for above, title in titles.items() if above < level}
            titles[level] = " ".join(found["title"].split()).rstrip(" #")
            start, own = found.end(), found[0]


def _paragraphs(section: str, size: int, count: CountTokens) -> Iterator[str]:
    """Its paragraphs. One that is too short to stand alone, such as a title, is joined to the next."""
    start = 0
    for found in _PARAGRAPH_BREAK.finditer(section):
        if not fits(paragraph := section[start : found.start()].strip(), size // 4, count):
            yield paragraph
            start = found.end()
    yield section[start:]
