"""The text of HTML, PDF and Word files, through the libraries of the extra `documents`.

Each gives plain text in reading order. A blank line ends a paragraph, a table has a line for each row, and a
heading starts with # as in Markdown. Passages are cut at those places.

Only the file's own bytes are used: no link, image or style sheet is fetched, and no script runs.

A memory's log holds the hash of each text, and a run those of its tokens. So if the same file came to give
other text, a folder would fail `verify` and a run could not be extended.
"""

import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import warn

if TYPE_CHECKING:
    from pypdfium2 import PdfTextPage
    from selectolax.lexbor import LexborNode

# A file is converted in RAM. Much of a large one is pictures, which are never unpacked.
MAX_FILE_BYTES = 500_000_000
# Parsed markup takes some tens of times its size. This also bounds the text of a PDF, in characters.
MAX_MARKUP_BYTES = 50_000_000
LEAVE_OUT = "leave it out (in a folder, choose files with --glob '*.txt')"
_HTML_SUFFIXES = (".html", ".htm")
# The container of Word 97's files, and of later ones that have a password.
_OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_DAMAGED = "get a whole copy, or check that its name has the right ending"


def needs_conversion(path: Path) -> bool:
    if (suffix := path.suffix.lower()) == ".doc":  # Some plain texts have this ending too.
        with path.open("rb") as file:
            return file.read(len(_OLE)) == _OLE
    return suffix in (*_HTML_SUFFIXES, ".pdf", ".docx")


def convert(path: Path, encoding: str) -> str:
    """The text of a file that `needs_conversion`. `encoding` is for HTML that declares none."""
    suffix = path.suffix.lower()
    _check_size(path, path.stat().st_size, MAX_MARKUP_BYTES if suffix in _HTML_SUFFIXES else MAX_FILE_BYTES)
    content = path.read_bytes()
    try:
        if suffix == ".pdf":
            text = _pdf_text(path, content)
        else:
            html = (
                _decoded(path, content, encoding) if suffix in _HTML_SUFFIXES else _word_html(path, content)
            )
            text = _html_text(html)
    except ModuleNotFoundError as error:
        raise InputError(
            f"reading {path} needs the package {error.name}; run pip install 'fastweights[documents]'"
        ) from None
    if not text.strip():
        raise InputError(f"{path} has no text, apart from any in scripts, styles and pictures; {LEAVE_OUT}")
    # A soft hyphen is invisible, yet it would keep a search from finding its word.
    return text.replace("\xad", "") + "\n"


def _check_size(path: Path, size: int, limit: int, what: str = "") -> None:
    if size > limit:
        raise InputError(
            f"{path} is too large to convert (over {limit / 1e6:g} MB{what}); split it, or save it as text"
        )


# HTML.

_UNSEEN = re.compile("script|style|template|noscript|noembed|noframes|iframe|svg|datalist|rp|rt")
_BLOCKS = re.compile(
    "address|article|aside|blockquote|body|center|details|dialog|div|dl|fieldset|figcaption|figure|footer|"
    "form|h[1-6]|header|hgroup|hr|legend|main|menu|nav|ol|p|pre|section|summary|table|title|ul"
)
_LINES = re.compile("caption|dd|dt|li|option")
# A row of data is one line. A row with a longer cell than this, or only one, lays out a page's paragraphs.
_MAX_CELL_CHARACTERS = 1000
_HIDING_STYLE = re.compile(r"display\s*:\s*none", re.IGNORECASE)
# While a text is gathered, these stand for blank space that merges with its neighbours: a space, the end of
# a line and the end of a paragraph. The spaces and line ends of a <pre> stay themselves.
_SPACE, _LINE, _PARAGRAPH = "\r", "\v", "\f"


def _decoded(path: Path, content: bytes, encoding: str) -> str:
    """As in a browser, a byte-order mark comes first, and then what the page declares."""
    from w3lib.encoding import html_body_declared_encoding, read_bom

    declared = read_bom(content)[0] or html_body_declared_encoding(content)
    try:
        html = content.decode(declared or encoding)
    except (UnicodeError, LookupError):
        if not declared:
            raise
        raise InputError(
            f"{path} declares the encoding {declared}, but is in another; correct its <meta charset>"
        ) from None
    if "\0" in html:
        raise UnicodeError  # It is binary, or UTF-16 without a mark.
    return html.removeprefix("\ufeff")


def _html_text(html: str) -> str:
    from selectolax.lexbor import LexborHTMLParser

    def gap(match: re.Match[str]) -> str:
        if _PARAGRAPH in match[0] or match[0].count("\n") > 1:
            return "\n" * max(2, match[0].count("\n"))
        return "\n" if _LINE in match[0] or "\n" in match[0] else " "

    root = LexborHTMLParser(html).root
    assert root is not None
    # Unclosed tags nest deeper than Python may recurse. Each open element has its children and their texts.
    opened, preformatted = [(root, root.iter(include_text=True), list[str]())], 0
    while True:
        element, children, texts = opened[-1]
        if (child := next(children, None)) is None:
            opened.pop()
            preformatted -= element.tag == "pre"
            if not opened:
                # Most gaps are one space, which needs no call.
                text = re.sub(r"[\r\v\f\n]{2,}|[\v\f]", gap, "".join(texts)).replace(_SPACE, " ")
                return text.lstrip("\n").rstrip()
            opened[-1][2].append(_laid_out(element.tag or "", texts))
        elif child.is_text_node:
            text = (child.text_content or "").replace("\xa0", " ")
            if element.tag != "tr":  # The space between cells is not one of them.
                texts.append(text if preformatted else re.sub(r"[ \t\n\r\v\f]+", _SPACE, text))
        elif child.is_element_node and not _unseen(child):
            opened.append((child, child.iter(include_text=True), []))
            preformatted += child.tag == "pre"


def _unseen(element: "LexborNode") -> bool:
    if element.tag == "body":  # Some pages hide it until a script has run.
        return False
    attributes = element.attributes
    hidden = "hidden" in attributes and attributes["hidden"] != "until-found"
    return bool(
        hidden or _UNSEEN.fullmatch(element.tag or "") or _HIDING_STYLE.search(attributes.get("style") or "")
    )


def _laid_out(tag: str, texts: list[str]) -> str:
    """An element's text with the gaps around it, from the `texts` of its children."""
    if tag == "br":
        return "\n"
    if tag == "tr":
        cells = [cell.strip() for cell in texts]
        if len(cells) < 2 or max(map(len, cells)) > _MAX_CELL_CHARACTERS:
            return _PARAGRAPH.join(["", *cells, ""])
        row = " | ".join(" ".join(cell.split()) for cell in cells)
        return _LINE + row.strip() + _LINE if any(cells) else ""
    text = "".join(texts)
    if _LINES.fullmatch(tag) and (text := text.strip()):
        return _LINE + "- " * (tag == "li") + text + _LINE
    if re.fullmatch("h[1-6]", tag) and text.strip():
        text = f"{'#' * int(tag[1])} {' '.join(text.split())}"
    if tag == "sup" and text[:1].isdigit():  # 10² is not 102.
        return "^" + text
    return _PARAGRAPH + text + _PARAGRAPH if _BLOCKS.fullmatch(tag) else text


# Word.


def _word_html(path: Path, content: bytes) -> str:
    if content.startswith(_OLE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise InputError(f"{path} is encrypted; save a copy without its password")
        raise InputError(f"{path} is in Word's old .doc format; save it as .docx")
    import mammoth

    try:
        with zipfile.ZipFile(BytesIO(content)) as archive:
            # `zipfile` yields no more than a part's stated size. Markup may have any name, but starts with <.
            markup = 0
            for part in archive.infolist():
                with archive.open(part) as file:
                    start = file.read(64).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")
                markup += part.file_size if start[:1] in b"<" else 0
        _check_size(path, markup, MAX_MARKUP_BYTES, " of unpacked markup")
        result = mammoth.convert_to_html(
            BytesIO(content),
            convert_image=lambda image: [],
            include_embedded_style_map=False,
            external_file_access=False,
        )
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, expat and mammoth each raise their own kinds.
        raise InputError(f"{path} is damaged, or is no Word file ({first_line(error)}); {_DAMAGED}") from None
    return re.sub(r'<a href="#(?:foot|end)note-ref-[^"]*">↑</a>', "", result.value)


# PDF. It has no paragraphs, only characters at places on a page.

_PDFIUM_LOCK = Lock()  # PDFium is not thread-safe.
_BROKEN_WORD = "\x02"  # What PDFium puts for a hyphen and the line end after it.
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "\xa0": " "})


class _Line(NamedTuple):
    """A line of a page, in points. If a broken word joins two, `last_baseline` is the lower one's."""

    text: str
    left: float
    baseline: float
    last_baseline: float
    height: float


def _pdf_text(path: Path, content: bytes) -> str:
    import pypdfium2 as pdfium

    pages, scans, size = [], [], 0
    try:
        with _PDFIUM_LOCK, closing(pdfium.PdfDocument(content)) as document:
            for number, page in enumerate(document, 1):
                with closing(page), closing(page.get_textpage()) as characters:
                    _check_size(path, size := size + characters.count_chars(), MAX_MARKUP_BYTES, " of text")
                    if lines := list(_lines(characters)):
                        pages.append(_page_text(lines))
                    elif any(page.get_objects()):
                        scans.append(number)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{path} is encrypted; save a copy without its password") from None
        raise InputError(f"{path} is damaged, or is no PDF; {_DAMAGED}") from None
    if not (pages or scans):
        raise InputError(f"{path} has no text, as its pages are blank or damaged; {_DAMAGED}")
    if not pages:
        raise InputError(f"{path} has no text, so it may be a scan; add its text with OCR, as ocrmypdf does")
    if scans:
        warn(f"{path} has pictures but no text on {len(scans)} of its pages, first on page {scans[0]}")
    return pages[0] + "".join(_gap_before(page) + page for page in pages[1:])


def _lines(characters: "PdfTextPage") -> Iterator[_Line]:
    """A page's lines, in the order in which they were drawn. So columns follow each other, and rows too."""
    from pypdfium2.raw import FPDFText_GetUnicode

    codes = (FPDFText_GetUnicode(characters.raw, index) for index in range(characters.count_chars()))
    for match in re.finditer(r"\S(?:[^\r\n]*\S)?", "".join(chr(min(code, 0x10FFFF)) for code in codes)):
        left, baseline, _, top = characters.get_charbox(match.start(), loose=True)
        last_baseline = characters.get_charbox(match.end() - 1, loose=True)[1]
        # A character beyond 16 bits may come as two halves.
        text = match[0].encode("utf-16", "surrogatepass").decode("utf-16", "ignore").translate(_LIGATURES)
        text = re.sub(rf"(?<=[^\W\d_]){_BROKEN_WORD}(?=([^\W\d_]))", lambda m: "-" * m[1].isupper(), text)
        if text := re.sub(r"[\0-\x08\x0b-\x1f\ufffe]", "", text.replace(_BROKEN_WORD, "-")):
            yield _Line(text, left, baseline, last_baseline, max(top - baseline, 1))


def _page_text(lines: list[_Line]) -> str:
    """A paragraph starts after a wider step than the page's usual one, or with an indent."""
    steps = [(above.last_baseline - line.baseline) / line.height for above, line in pairwise(lines)]
    downward = sorted(step for step in steps if step > 0.7)
    # Double spacing is about two heights. So a page of one-line paragraphs is told from it.
    widest = min(1.2 * downward[len(downward) // 4], 2.3) if downward else 2.3
    parts = [lines[0].text]
    for (above, line), step in zip(pairwise(lines), steps, strict=True):
        indented = line.left - above.left > 0.7 * line.height and above.text.endswith(tuple('.!?"”'))
        if step < -1:  # The next column.
            parts.append(_gap_before(line.text))
        elif step < 0.5:  # PDFium also ends a line at a raised or lowered character.
            parts.append(" ")
        else:
            parts.append("\n\n" if step > widest or indented else "\n")
        parts.append(line.text)
    return "".join(parts)


def _gap_before(text: str) -> str:
    """A sentence may go on in the next column, or on the next page."""
    return "\n" if text[0].islower() else "\n\n"
