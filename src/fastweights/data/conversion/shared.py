"""What the converters share: limits, refusals, and how raised, lowered and struck text is written."""

import re
from pathlib import Path

from fastweights.common.errors import InputError

# A file is converted in RAM. Much of a large one is pictures, which are never unpacked.
MAX_FILE_BYTES = 500_000_000
# Parsed markup takes some tens of times its size. This also bounds the text of a PDF, in characters.
MAX_MARKUP_BYTES = 50_000_000
LEAVE_OUT = "leave it out (in a folder, choose files with --glob '*.txt')"
DAMAGED = "get a whole copy, or check that its name has the right ending"
ENCRYPTED = "is encrypted; save a copy without its password"
# The container of Word 97's files, and of later ones that have a password.
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
BOXES = {False: "☐", True: "☒"}
# A converter puts one of these on each side of a text, for `finished`. Unicode reserves them for such use.
RAISED, LOWERED, STRUCK = "\ufdd0", "\ufdd1", "\ufdd2"

# These would keep a search from finding a word: a soft hyphen, no-break forms and ligatures.
_PLAIN = {"\xad": "", "\xa0": " ", "‑": "-", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
# Raised digits and then lowered ones, but not after a letter as in x₁².
_FRACTION = re.compile(rf"{RAISED}(?<![^\W\d].)(\d+){RAISED}[ /⁄]?{LOWERED}(\d+){LOWERED}")
_CODE_OR_TABLE = re.compile(r"^(`{3,})(?s:.*?)^\1|^\| .* \|\n\| --- .*\n(?:\| .* \|\n)*", re.MULTILINE)
_BARE_ROW = re.compile(r"(?!\d+[.)] )(\w|--- ).*\| ")
_READS_THE_SAME_UNRAISED = re.compile(r"st|nd|rd|th|er?|re|ème|[®™©°*†‡]+|\[.*\]")
# The fonts Symbol and Wingdings have their own codes.
_SYMBOLS = {
    "Symbol": dict(
        zip(
            "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-\xa3\xa5\xae\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb",
            "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ−≤∞→°±≥×•÷≠≈",
            strict=True,
        )
    ),
    "Wingdings": dict(zip("opq\xa8x\xfd\xfe\xfb\xfc\xe0\xa7\xd8", "☐☐☐☐☒☒☒✗✓→••", strict=True)),
}


def symbol(font: str, character: str) -> str:
    """What `character` shows in `font`. Files give a symbol font's codes as they are, or from U+F000 on."""
    if not (name := re.search("Symbol$|SymbolMT|Wingdings", font)):
        return character
    family, code = name[0].removesuffix("MT"), chr(ord(character) % 0xF000)
    is_as_in_ascii = family == "Symbol" and code <= "?"  # That is, its digits and punctuation.
    return _SYMBOLS[family].get(code, code if is_as_in_ascii else "\ufffd")


def check_size(path: Path, size: int, what: str = "", *, is_markup: bool = True) -> None:
    if size > (limit := MAX_MARKUP_BYTES if is_markup else MAX_FILE_BYTES):
        raise InputError(
            f"{path} is too large to convert (over {limit / 1e6:g} MB{what}); split it, or save it as text"
        )


def finished(text: str) -> str:
    """A converter's text, with its marks written out: 10^-3, 2^(n+1), x_i, H2O and ~~30~~."""
    for special, plain in _PLAIN.items():
        text = text.replace(special, plain)
    text = _FRACTION.sub(lambda m: " " * m.string[m.start() - 1].isdigit() + f"{m[1]}/{m[2]}", text)
    for mark in (STRUCK, LOWERED, RAISED):
        if mark in text:
            # Neighbours with the same mark are one text.
            text = re.sub(f"{mark}( *)([^{mark}]*){mark}", _written, text.replace(2 * mark, ""))
    return _CODE_OR_TABLE.sub(_without_outer_bars, text + "\n").strip()


def _without_outer_bars(match: re.Match[str]) -> str:
    """Markdown needs them only around one column or an empty cell, or if a row would start like a list."""
    rows = [row[2:-2] for row in match[0].splitlines()]
    if match[1] or not all(_BARE_ROW.match(row) and row.rstrip()[-1] != "|" for row in rows):
        return match[0]
    return "\n".join(rows) + "\n"


def _written(match: re.Match[str]) -> str:
    """One marked text. It gets brackets if a reader could not tell where it ends."""
    mark, text, start, end = match[0][0], match[2].rstrip(), match.start(), match.end()
    before, after = match.string[start - 1 : start], (match[2][len(text) :] or match.string[end : end + 1])
    if not text or (mark == RAISED and _READS_THE_SAME_UNRAISED.fullmatch(text)):
        written = text
    elif mark == STRUCK:
        written = f"~~{text}~~"
    elif mark == LOWERED and before.isalpha() and text.isdigit() and not after.isdigit():
        written = text  # People search for CO2.
    else:
        has_clear_end = re.fullmatch(r"[-+−–]?[\w.,]*[-+−]?", text) and not after.isalnum()
        written = ("^" if mark == RAISED else "_") + (text if has_clear_end else f"({text})")
    return match[1] + written + match[2][len(text) :]
