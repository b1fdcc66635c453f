"""PDF as Markdown. PDFium gives characters at places on a page, and `layout` makes paragraphs of the words.

This module finds the words as a reader sees them: with their accents, strokes and the values of a form.
"""

import ctypes
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from threading import Lock

from pypdfium2 import PdfDocument, PdfiumError, PdfPage, PdfTextPage, raw

from fastweights.common.errors import InputError
from fastweights.common.terminal import warn
from fastweights.data.conversion import layout
from fastweights.data.conversion.layout import Box, Word
from fastweights.data.conversion.shared import BOXES, DAMAGED, ENCRYPTED, STRUCK, check_size, symbol

_LOCK = Lock()  # PDFium is not thread-safe.
_BROKEN_WORD = "\x02"  # What PDFium puts for a hyphen and the line end after it.
_ACCENTS = dict(
    zip(
        "`´ˆ^˜~¯˘˙¨˚˝ˇ¸˛",
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_ARABIC_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB50, 0xFEFD)}
_PASSWORD_FLAG = 1 << 13


def markdown(path: Path) -> str:
    pages, scans, unmapped, size = [], [], [], 0
    try:
        with _LOCK, closing(PdfDocument(path.read_bytes())) as document:
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise InputError(f"{path} is a form that only Adobe's programs show; print it to a new PDF")
            document.init_forms()
            # Unless they are told to, word processors and browsers break a word only at its own hyphen.
            hyphenates = not re.search("Microsoft|Office|Skia", document.get_metadata_value("Producer"))
            for number, page in enumerate(document, 1):
                with closing(page), closing(page.get_textpage()) as text:
                    check_size(path, size := size + text.count_chars(), " of text")
                    paths = [
                        each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1)
                    ]
                    if _is_unmapped(text):
                        unmapped.append(number)
                    if lines := layout.lines(_words(page, text, paths), _fields(page), paths):
                        pages.append(lines)
                    elif any(page.get_objects()):
                        scans.append(number)
    except PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError(f"{path} {ENCRYPTED}") from None
        raise InputError(f"{path} is damaged, or is no PDF; {DAMAGED}") from None
    if not (pages or scans):
        raise InputError(f"{path} has no text, as its pages are blank or damaged; {DAMAGED}")
    if not pages:
        raise InputError(f"{path} has no text, so it may be a scan; add its text with OCR, as ocrmypdf does")
    if scans:
        warn(f"{path} has pictures but no text on {len(scans)} of its pages, first on page {scans[0]}")
    if unmapped:
        warn(f"{path} may be garbled, as a font on page {unmapped[0]} names no letters; OCR would help")
    return layout.markdown(pages, hyphenates=hyphenates)


def _is_unmapped(text: PdfTextPage) -> bool:
    sample = range(0, text.count_chars(), 20)
    return sum(raw.FPDFText_HasUnicodeMapError(text.raw, index) == 1 for index in sample) > len(sample) / 3


def _words(page: PdfPage, text: PdfTextPage, paths: list[Box]) -> Iterator[Word]:
    """In the order in which they were drawn. A word is cut where its size or its baseline may change."""
    handle, box = text.raw, raw.FS_RECTF()
    codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(text.count_chars()))
    drawn = "".join(chr(min(code, 0x10FFFF)) for code in codes)
    seen = list(drawn)
    for match in re.finditer("[\uf020-\uf0ff]", drawn):
        raw.FPDFText_GetFontInfo(handle, match.start(), font := ctypes.create_string_buffer(256), 256, None)
        seen[match.start()] = symbol(font.value.decode("latin-1"), match[0])
    _order_ligatures(text, drawn, seen)
    _place_accents(text, drawn, seen)
    _strike(page, text, paths, seen)

    def drawing(index: int) -> bytes:
        """The address of the command that drew a character."""
        return bytes(raw.FPDFText_GetTextObject(handle, index))

    frames: dict[bytes, tuple[float, float, float]] = {}
    for match in re.finditer(rf"[^\s{_BROKEN_WORD}]+{_BROKEN_WORD}?|{_BROKEN_WORD}", drawn):
        indices = [index for index in range(*match.span()) if seen[index]]
        whole = indices and (key := drawing(indices[0])) == drawing(indices[-1])
        spaced = bool(seen[match.start() - 1])
        for command, group in [(key, indices)] if whole else groupby(indices, drawing):
            part, edges = list(group), []
            size, cos, sin = frames.get(command) or frames.setdefault(command, _frame(text, part[0]))
            for index in (part[0], part[-1]):
                raw.FPDFText_GetLooseCharBox(handle, index, box)
                edges += [box.left * cos + box.bottom * sin, box.right * cos + box.top * sin]
            if size < (box.top - box.bottom) / 4:  # A bitmap font may state any size.
                size = box.top - box.bottom
            if not (letters := "".join([seen[index] for index in part])).isascii():
                # A character beyond 16 bits may come as two halves.
                letters = letters.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
            if not letters.isprintable():
                letters = re.sub(r"[\0-\x1f\ufffe]", "", letters.replace(_BROKEN_WORD, "-"))
            if letters:
                x, y = _origin(text, part[0])
                yield Word(letters, min(edges), max(edges), y * cos - x * sin, size or 1, spaced)
                spaced = False


def _frame(text: PdfTextPage, index: int) -> tuple[float, float, float]:
    """A character's size in points, and the cosine and sine of the direction of its line."""
    raw.FPDFText_GetMatrix(text.raw, index, matrix := raw.FS_MATRIX())
    size, angle = raw.FPDFText_GetFontSize(text.raw, index), math.atan2(matrix.b, matrix.a)
    cos, sin = math.cos(angle), math.sin(angle)
    return abs(size * (matrix.d * cos - matrix.c * sin)), cos, sin


def _origin(text: PdfTextPage, index: int) -> tuple[float, float]:
    raw.FPDFText_GetCharOrigin(text.raw, index, x := ctypes.c_double(), y := ctypes.c_double())
    return x.value, y.value


def _order_ligatures(text: PdfTextPage, drawn: str, seen: list[str]) -> None:
    """PDFium reverses right-to-left text letter by letter, even the letters of one glyph."""
    for match in re.finditer("[\u0590-\u08ff]{2,}", drawn):
        for _, group in groupby(range(*match.span()), text.get_charbox):
            glyph = list(group)
            letters = drawn[glyph[0] : glyph[-1] + 1]
            # A ligature that the font names by one code is in the right order already.
            if letters not in _ARABIC_LIGATURES or letters[::-1] in _ARABIC_LIGATURES:
                seen[glyph[0] : glyph[-1] + 1] = letters[::-1]


def _place_accents(text: PdfTextPage, drawn: str, seen: list[str]) -> None:
    """Moves each accent that is drawn over a letter into that letter."""
    for match in re.finditer(f"[{re.escape(''.join(_ACCENTS))}]", drawn):
        left, bottom, right, top = text.get_charbox(at := match.start())
        reach = 3 if match[0].isascii() else 100  # PDFium may move a capital's accent along its line.
        for index in sorted(
            range(max(0, at - reach), min(len(drawn), at + reach)), key=lambda n: abs(n - at)
        ):
            if drawn[index].isalpha() and drawn[index] not in _ACCENTS:
                start, low, end, high = text.get_charbox(index, loose=True)
                if start < (left + right) / 2 < end and low < top and bottom < high + (high - low) / 5:
                    letter = seen[index].replace("ı", "i") + _ACCENTS[match[0]]
                    seen[index], seen[at] = unicodedata.normalize("NFC", letter), ""
                    if abs(index - at) == 2 and drawn[between := (index + at) // 2] == " ":
                        seen[between] = ""
                    break


def _strike(page: PdfPage, text: PdfTextPage, paths: list[Box], seen: list[str]) -> None:
    """Marks the characters under each thin stroke that starts and ends in the middle of a line of text."""
    strokes = [(left, right, (low + high) / 2) for left, low, right, high in paths if high - low < 2.5]
    for note in _annotations(page, raw.FPDF_ANNOT_STRIKEOUT):
        for number in range(raw.FPDFAnnot_CountAttachmentPoints(note)):
            raw.FPDFAnnot_GetAttachmentPoints(note, number, corners := raw.FS_QUADPOINTSF())
            strokes.append((corners.x1, corners.x2, (corners.y1 + corners.y3) / 2))
    for left, right, y in strokes:
        ends = [text.get_index(x, y, 8, 0) for x in (left + 2, right - 2) if right - left > 3]
        if ends and all(
            n is not None and 0.15 < (y - _origin(text, n)[1]) / (_frame(text, n)[0] or 1) < 0.5 for n in ends
        ):
            for index in range(min(ends), max(ends) + 1):
                start, low, end, high = text.get_charbox(index, loose=True)
                if left < (start + end) / 2 < right and low < y < high and STRUCK not in seen[index]:
                    seen[index] = seen[index] and STRUCK + seen[index] + STRUCK


def _annotations(page: PdfPage, *kinds: int) -> Iterator["raw.FPDF_ANNOTATION"]:
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, number)
        hidden = raw.FPDFAnnot_GetFlags(note) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        if raw.FPDFAnnot_GetSubtype(note) in kinds and not hidden:
            yield note
        raw.FPDFPage_CloseAnnot(note)


def _fields(page: PdfPage) -> Iterator[Word]:
    """What was entered in a form, or typed onto the page."""
    form = page.formenv.raw if page.formenv else None
    for note in _annotations(page, raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
        kind = raw.FPDFAnnot_GetFormFieldType(form, note)
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            # `FPDFAnnot_IsChecked` misses LibreOffice's boxes. A radio button's value is that of its group.
            keys = (b"AS", b"V") if kind == raw.FPDF_FORMFIELD_CHECKBOX else (b"AS",)
            state = next(filter(None, (_string(raw.FPDFAnnot_GetStringValue, note, key) for key in keys)), "")
            value = BOXES[state != "Off" if state else bool(raw.FPDFAnnot_IsChecked(form, note))]
        elif kind < 0:
            key = b"V" if raw.FPDFAnnot_GetSubtype(note) == raw.FPDF_ANNOT_WIDGET else b"Contents"
            value = _string(raw.FPDFAnnot_GetStringValue, note, key)
        elif (
            kind == raw.FPDF_FORMFIELD_TEXTFIELD
            and raw.FPDFAnnot_GetFormFieldFlags(form, note) & _PASSWORD_FLAG
        ):
            continue
        else:  # A list shows its options' labels, which may differ from their values.
            options = range(raw.FPDFAnnot_GetOptionCount(form, note))
            chosen = [n for n in options if raw.FPDFAnnot_IsOptionSelected(form, note, n)]
            value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, note, n) for n in chosen)
            value = value or _string(raw.FPDFAnnot_GetFormFieldValue, form, note)
        if value := " ".join(value.split()):
            raw.FPDFAnnot_GetRect(note, box := raw.FS_RECTF())
            baseline = max((box.top + box.bottom) / 2 - 3, max(box.top, box.bottom) - 16)
            yield Word(value, box.left, box.right, baseline, 10, True)


def _string(get: Callable[..., int], *arguments: object) -> str:
    """PDFium first tells a string's size, and then fills a buffer with it."""
    buffer = ctypes.create_string_buffer(size := get(*arguments, None, 0))
    get(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "ignore").rstrip("\0")
