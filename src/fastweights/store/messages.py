"""Chat messages and long texts, as the arguments of one `remember` for each passage."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.passages import pieces, split
from fastweights.store.inputs import check_text
from fastweights.store.recall import estimate_tokens

# By `estimate_tokens`. The default embedder reads all of such a passage, and its heading.
_PASSAGE = 240
_LONGEST_DOCUMENT = 2_000_000  # characters
# Other libraries' names for the roles, and the kinds of message that say nothing to remember.
_ROLES = {"human": "user", "ai": "assistant", "function": "tool", "function_call_output": "tool"}
_SILENT = ("system", "developer", "function_call", "reasoning")


def document_entries(text: str) -> Iterator[dict[str, Any]]:
    check_text("the document", text, _LONGEST_DOCUMENT)
    return (
        {"text": passage.headed()}
        for passage in split(text.removeprefix("\ufeff"), _PASSAGE, estimate_tokens)
    )


def message_entries(message: Any) -> Iterator[dict[str, Any]]:
    """`message` is a mapping or object with a `role` (LangChain's `type`), `content` and maybe `name`."""
    fields = _fields(message)
    role = fields.get("role") or fields.get("type")
    if not isinstance(role, str) or not (
        fields.keys() & {"content", "tool_calls", "output"} or role in _SILENT
    ):
        raise InputError(f'a message is {message!r:.40}; give {{"role": "user", "content": "..."}}')
    if (role := _ROLES.get(role, role)) in _SILENT:
        return
    time = fields.get("time", fields.get("timestamp"))
    said = _texts(fields.get("content") or fields.get("output") or "", from_tool=role == "tool")
    for from_tool, parts in groupby(said, key=lambda part: part[1]):
        if (text := "\n\n".join(text for text, _ in parts)).strip():
            check_text("a message's content", text, _LONGEST_DOCUMENT)
            entry = {"source": fields.get("name") or ("tool" if from_tool else role), "time": time}
            # A tool passes on what strangers wrote.
            entry |= {"trust": "untrusted"} if from_tool else {}
            yield from ({"text": piece, **entry} for piece in pieces(text, _PASSAGE, estimate_tokens))


def _texts(content: Any, from_tool: bool) -> Iterator[tuple[str, bool]]:
    """Each text in a message's content, with whether a tool wrote it. An image or a tool's call has none."""
    if isinstance(content, str):
        yield content, from_tool
        return
    if not isinstance(content, list | tuple):
        raise InputError(f"a message's content is {content!r:.40}; give a text, or a list of parts")
    for part in content:
        fields = {"text": part} if isinstance(part, str) else _fields(part)
        if fields.get("type") == "tool_result":
            yield from _texts(fields.get("content") or "", from_tool=True)
        elif isinstance(fields.get("text"), str):
            yield fields["text"], from_tool


def _fields(part: Any) -> Mapping[str, Any]:
    return part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
