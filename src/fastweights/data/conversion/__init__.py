"""Files that are not plain text, as Markdown.

html, word, pdf   one format each, through the libraries of the extra `documents`
layout            a PDF's words as lines, paragraphs, headings and tables
encoded           emails and notebooks
shared            their limits and refusals, and how raised, lowered and struck text is written

Only the file's own bytes are used: no link, image or style sheet is fetched, and no script runs.

A memory's log holds the hash of each text, and a run those of its tokens. So if the same file comes to give
other text, `read` takes it for an edited file, and neither `verify` nor an extension accepts it.
"""

from importlib import import_module
from pathlib import Path

from fastweights.common.errors import InputError, missing_package
from fastweights.data.conversion import encoded, shared
from fastweights.data.conversion.shared import LEAVE_OUT

__all__ = ["LEAVE_OUT", "convert", "needs_conversion"]

_FORMATS = {".html": "html", ".htm": "html", ".xhtml": "html", ".pdf": "pdf", ".docx": "word", ".doc": "word"}


def needs_conversion(path: Path) -> bool:
    if (suffix := path.suffix.lower()) == ".doc":  # Some plain texts have this ending too.
        with path.open("rb") as file:
            return file.read(len(shared.OLE)) == shared.OLE
    return suffix in (*_FORMATS, ".eml", ".ipynb")


def convert(path: Path, encoding: str) -> str:
    """The text of a file that `needs_conversion`. `encoding` is for a file that declares none."""
    if (suffix := path.suffix.lower()) == ".eml":
        return encoded.mail_text(path)
    if suffix == ".ipynb":
        return encoded.notebook_text(path, encoding)
    kind = _FORMATS[suffix]
    shared.check_size(path, path.stat().st_size, is_markup=kind == "html")
    try:
        converter = import_module(f"{__name__}.{kind}")
    except ModuleNotFoundError as error:
        raise missing_package(f"reading {path}", str(error.name), "documents") from None
    text = converter.markdown(path, encoding) if kind == "html" else converter.markdown(path)
    if not (text := shared.finished(text)):
        raise InputError(f"{path} has no text, apart from any in scripts, styles and pictures; {LEAVE_OUT}")
    return text + "\n"
