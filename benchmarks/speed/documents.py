"""The text of HTML, Word and PDF files, beside the plain text that the same libraries give."""

import textwrap
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from html import escape
from pathlib import Path

import fastweights as fw
from speed.cases import Bench, Case, Job, Rivals, peer

EXTRA = "'fastweights[documents]'"


def html(file: Path, paragraphs: list[str]) -> Job:
    peer("selectolax", EXTRA)
    from selectolax.lexbor import LexborHTMLParser

    file.write_text("".join(f"<p>{escape(x[:20])}<b>{escape(x[20:])}</b></p>" for x in paragraphs), "utf-8")
    return lambda: LexborHTMLParser(file.read_bytes()).text()


def docx(file: Path, paragraphs: list[str]) -> Job:
    body = "".join(f"<w:p><w:r><w:t>{escape(text)}</w:t></w:r></w:p>" for text in paragraphs)
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        document = f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>'
        archive.writestr("word/document.xml", document)
    return partial(peer("anydoc", EXTRA).to_markdown, str(file))


def pdf(file: Path, paragraphs: list[str]) -> Job:
    from matplotlib import rc_context
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    pdfium = peer("pypdfium2", EXTRA)
    with rc_context({"pdf.use14corefonts": True}), PdfPages(file) as pages:
        for first in range(0, len(paragraphs), 8):
            text = "\n\n".join(map(textwrap.fill, paragraphs[first : first + 8]))
            pages.savefig(Figure((8, 11)).text(0.1, 0.05, text, parse_math=False).figure)

    def plain() -> list[str]:
        with closing(pdfium.PdfDocument(file)) as document:
            return [page.get_textpage().get_text_range() for page in document]

    return plain


def conversions(bench: Bench, write: Callable[..., Job], characters: int) -> Rivals:
    text = " ".join(bench.text[:characters].encode("ascii", "ignore").decode().split())
    file = bench.out / f"document.{write.__name__}"
    return Rivals(partial(fw.data.read_document, file), write(file, textwrap.wrap(text, 400)))


def cases(bench: Bench) -> Iterator[Case]:
    for write, library in {html: "selectolax", docx: "anydoc", pdf: "pypdfium2"}.items():
        for characters in (bench.size(3000), bench.size(200_000)):
            prepare = partial(conversions, bench, write, characters)
            yield Case(
                f"document, {write.__name__}", f"{characters} characters", f"{library}'s text", prepare
            )
