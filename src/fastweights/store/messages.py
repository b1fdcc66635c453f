"""Chat messages and long texts, as the arguments of one `remember` for each passage."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.passages import pieces, split
from fastweights.store.inputs import check_text
from fastweights.store.recall import estimate_tokens

# By `estimate_tokens`. The default embedder reads all of such a passage, and its heading.
_PASSAGE = 240
_LONGEST_DOCUMENT = 2_000_000  # characters
# LangChain's names for the roles, and the roles that instruct the model and say nothing to remember.
_ROLES = {"human": "user", "ai": "assistant", "function": "tool"}
_INSTRUCTING = ("system", "developer")


def document_entries(text: str) -> Iterator[dict[str, Any]]:
    check_text("the document", text, _LONGEST_DOCUMENT)
    return (
        {"text": passage.headed()}
        for passage in split(text.removeprefix("\ufeff"), _PASSAGE, estimate_tokens)
    )


def message_entries(message: Any) -> Iterator[dict[str, Any]]:
    """`message` is a mapping or object with a `role` (LangChain's `type`), `content` and maybe `name`."""
    fields = message if isinstance(message, Mapping) else getattr(message, "__dict__", {})
    role = fields.get("role") or fields.get("type")
    if not isinstance(role, str) or not ("content" in fields or "tool_calls" in fields):
        raise InputError(f'a message is {message!r:.40}; give {{"role": "user", "content": "..."}}')
    role, content = _ROLES.get(role, role), fields.get("content") or ""
    if isinstance(content, list):
        content = "\n\n".join(filter(None, map(_text_of, content)))
    if role in _INSTRUCTING or (isinstance(content, str) and not content.strip()):
        return
    check_text("a message's content", content, _LONGEST_DOCUMENT)
    # A tool passes on what strangers wrote.
    entry = {"source": fields.get("name") or role} | ({"trust": "untrusted"} if role == "tool" else {})
    yield from ({"text": piece, **entry} for piece in pieces(content, _PASSAGE, estimate_tokens))


def _text_of(part: Any) -> str | None:
    """None for an image, a tool's call and so on."""
    return (
        part
        if isinstance(part, str)
        else part.get("text")
        if isinstance(part, Mapping)
        else getattr(part, "text", None)
    )
