"""HTML, PDF and Word files as Markdown, through the libraries of the extra `documents`.

html, word, pdf   one format each
layout            a PDF's words as lines, paragraphs, headings and tables
shared            their limits and refusals, and how raised, lowered and struck text is written

Only the file's own bytes are used: no link, image or style sheet is fetched, and no script runs.

A memory's log holds the hash of each text, and a run those of its tokens. So if the same file comes to give
other text, `read` takes it for an edited file, and neither `verify` nor an extension accepts it.
"""

from importlib import import_module
from pathlib import Path

from fastweights.common.errors import InputError
from fastweights.data.conversion import shared
from fastweights.data.conversion.shared import LEAVE_OUT

__all__ = ["LEAVE_OUT", "convert", "needs_conversion"]

_FORMATS = {".html": "html", ".htm": "html", ".xhtml": "html", ".pdf": "pdf", ".docx": "word", ".doc": "word"}


def needs_conversion(path: Path) -> bool:
    if (suffix := path.suffix.lower()) == ".doc":  # Some plain texts have this ending too.
        with path.open("rb") as file:
            return file.read(len(shared.OLE)) == shared.OLE
    return suffix in _FORMATS


def convert(path: Path, encoding: str) -> str:
    """The text of a file that `needs_conversion`. `encoding` is for HTML that declares none."""
    kind = _FORMATS[path.suffix.lower()]
    shared.check_size(path, path.stat().st_size, is_markup=kind == "html")
    try:
        converter = import_module(f"{__name__}.{kind}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"reading {path} needs the package {error.name}; run pip install 'fastweights[documents]'"
        ) from None
    text = converter.markdown(path, encoding) if kind == "html" else converter.markdown(path)
    if not (text := shared.finished(text)):
        raise InputError(f"{path} has no text, apart from any in scripts, styles and pictures; {LEAVE_OUT}")
    return text + "\n"
