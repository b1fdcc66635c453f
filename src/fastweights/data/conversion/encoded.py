"""Emails and Jupyter notebooks as Markdown. Both are text files, but their words are encoded in them."""

import email.policy
import json
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.files import open_text
from fastweights.data.conversion.shared import LEAVE_OUT


def mail_text(path: Path) -> str:
    """An email's subject, people, date and plain text, without its attachments."""
    mail = email.message_from_bytes(path.read_bytes().removeprefix(BOM_UTF8), policy=email.policy.default)
    try:
        part: Any = mail.get_body(["plain"])
        # An email that names no charset is mostly UTF-8, though the standard says ASCII.
        body = part.get_payload(decode=True).decode(part.get_content_charset("utf-8"))
    except (AttributeError, LookupError, UnicodeError):
        raise InputError(
            f"{path} has no plain text in a known encoding; save it as .html, or {LEAVE_OUT}"
        ) from None
    about = "".join(f"{name}: {mail[name]}\n" for name in ("From", "To", "Cc", "Date") if name in mail)
    return f"# {mail['Subject'] or 'No subject'}\n\n{about}\n{body}".replace("\r\n", "\n")


def notebook_text(path: Path, encoding: str) -> str:
    """A notebook's cells and what they printed, without pictures. Any other text is returned as it is."""
    with open_text(path, encoding) as file:
        text = file.read()
    try:
        return "\n\n".join(map(_cell_text, json.loads(text)["cells"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text


def _cell_text(cell: dict[str, Any]) -> str:
    shown = (
        each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.get("outputs", ())
    )
    text = "\n\n".join(filter(None, map("".join, (cell["source"], *shown))))
    text = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair.
    return f"```\n{text}\n```" if text and cell["cell_type"] == "code" else text
