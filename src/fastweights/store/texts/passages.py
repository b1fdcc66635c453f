"""A document or a chat as items: the one way in which the store and a reader's index cut a text."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from fastweights.common.errors import InputError
from fastweights.data.passages import pieces, split
from fastweights.store.inputs import check_text
from fastweights.store.texts.credentials import masked, masked_keys

# By `estimate_tokens`. Passages of 100 or of 240 were found less often.
PASSAGE = 160
LONGEST_DOCUMENT = 2_000_000  # characters, of a text that passes the gate


class NotSynced(UserWarning):
    """About a file that `sync` left as it was."""


def estimate_tokens(text: str) -> int:
    """A third of the UTF-8 bytes: an overestimate for English, and about right for Chinese."""
    return math.ceil(len(text.encode()) / 3)


def document_entries(text: str, name: str = "", keep_secrets: bool = False) -> list[dict[str, Any]]:
    """The `text` and `metadata` of an item for each passage, in order. Its `source` should be the `name`.

    A text's first line has the file's name and the headings above it, which `metadata["heading"]` has alone.
    """
    if not keep_secrets:
        # Before the text is cut, as the second half of a key no longer looks like one.
        text, name = masked(text), masked_keys(name)
    return [
        {"text": passage.headed(" ".join(name.split())), "metadata": {"heading": passage.heading}}
        for passage in split(text, PASSAGE, estimate_tokens, name)
    ]


_PIECE = 240  # By `estimate_tokens`. The default embedder reads all of such a text.
# The kinds of message that a speaker writes, under each library's names. Any other kind is untrusted.
_SPEAKERS = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant"}
_WRAPPERS = ("message", "chat")  # These types leave it to the role.
_OWN_PARTS = (None, "text", "input_text", "output_text")
_HOLDERS = ("content", "text", "output", "stdout", "results")  # The fields that may hold text.
# These say nothing to remember.
_SILENT = ("system", "developer", "function_call", "reasoning")


def message_entries(message: Any, keep_secrets: bool) -> Iterator[dict[str, Any]]:
    """`message` is a mapping or object with a `role` (LangChain's `type`), `content` and maybe `name`."""
    fields = _fields(message)
    given = [kind for kind in (fields.get("role"), fields.get("type")) if kind and isinstance(kind, str)]
    kinds = [kind.removesuffix("MessageChunk").lower() for kind in given]
    if kinds and kinds[0] in _SILENT:
        return
    speaker = _SPEAKERS.get(kinds[0]) if kinds else None
    is_own = speaker and {*kinds} <= {*_SPEAKERS, *_WRAPPERS} and not fields.get("tool_call_id")
    holders = ("content",) if is_own else _HOLDERS
    # An event such as "mcp_list_tools" need have no text.
    if not kinds or not (fields.keys() & {"tool_calls", *holders} or "_" in kinds[0]):
        raise InputError(f'a message is {message!r:.40}; give {{"role": "user", "content": "..."}}')
    is_tool = speaker or kinds[0] in ("tool", "function") or "_call" in kinds[0]
    content = next(filter(None, map(fields.get, holders)), "")
    if is_own and not isinstance(content, str | list | tuple):
        raise InputError(f"a message's content is {content!r:.40}; give a text, or a list of parts")
    time = fields.get("time", fields.get("timestamp"))
    for own, parts in groupby(_texts(content, bool(is_own)), key=lambda part: part[1]):
        if (text := "\n\n".join(text for text, _ in parts)).strip():
            check_text("a message's content", text, LONGEST_DOCUMENT)
            text = text if keep_secrets else masked(text)  # As for a document, before it is cut.
            source = fields.get("name") or (speaker if own else "tool" if is_tool else given[0])
            # A tool passes on what strangers wrote.
            entry = {"source": source, "time": time} | ({} if own else {"trust": "untrusted"})
            yield from ({"text": piece, **entry} for piece in pieces(text, _PIECE, estimate_tokens))


def _texts(content: Any, own: bool) -> Iterator[tuple[str, bool]]:
    """Each text in a message's content, with whether its speaker wrote it. An image or a call has none."""
    if isinstance(content, str):
        yield content, own
    elif isinstance(content, list | tuple):
        for part in content:
            yield from _texts(part, own)
    elif (fields := _fields(content)) and fields.get("type") not in _SILENT:
        for name in _HOLDERS:
            yield from _texts(fields.get(name), own and name == "text" and fields.get("type") in _OWN_PARTS)


def _fields(part: Any) -> Mapping[str, Any]:
    return part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
