"""Keeping a named chat in a memory's folder.

A saved message lists the reads whose text it may repeat, so that `forget` can blank it. docs/formats.md
describes the file.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from fastweights.agents.assistant.options import Role
from fastweights.common.checks import check_format
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.reader.folder import MemoryFolder, saving
from fastweights.store.texts.terms import COMMON, term_set, terms

# Pieces of text, each with the revision of the read that it is from.
_Quotes = Sequence[tuple[int, str]]

FORMAT_VERSION = 1
FORGOTTEN = "[forgotten]"
_QUOTE_WORDS = 4
_NAME = re.compile(r"\w[\w.-]{0,49}")


@dataclass(frozen=True)
class Message:
    """`reads` are the revisions of the reads whose text it may repeat."""

    role: Role
    content: str
    reads: tuple[int, ...] = ()


_STORED = TypeAdapter(list[Message])


class SavedChat:
    """The chat `name` in a folder. One that was never saved is empty."""

    def __init__(self, folder: MemoryFolder, name: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(
                f"the chat's name is {name!r:.60}; use up to 50 letters, digits, dots and dashes"
            )
        self._folder, self._file = folder, folder.path / f"chat-{name}.json"

    def check_writable(self) -> None:
        if not os.access(path := self._folder.path, os.W_OK):
            raise InputError(
                f"a chat is saved in {escaped(path)}, which cannot be written; fork it, or use ask"
            )

    def messages(self) -> list[Message]:
        return _load(self._file)

    def append(self, messages: Sequence[Message]) -> None:
        with self._folder.changing_extras() as forgotten:
            # It is read again, as another process may have added to it.
            _save(self._file, blanked(continued(self.messages(), messages), forgotten))

    def delete(self) -> None:
        with self._folder.changing_extras():
            self._file.unlink(missing_ok=True)


def continued(earlier: Sequence[Message], new: Sequence[Message]) -> list[Message]:
    """`earlier` and then `new`. A new system message takes the place of the old one."""
    if not (system := [message for message in new if message.role == "system"]):
        return [*earlier, *new]
    return system + [message for message in (*earlier, *new) if message.role != "system"]


def with_reads(
    earlier: Sequence[Message], new: Sequence[Message], answer: str, shown: _Quotes, recalled: _Quotes
) -> list[Message]:
    """The `new` messages and their `answer`, each with the reads whose text it may repeat.

    A new message repeats what it shares a run of words with: a `recalled` passage, or an earlier message.
    The answer repeats the passages that the model was `shown`, and each message that gave it another word.
    """
    said = [(read, message.content) for message in earlier for read in message.reads]
    marked = []
    for message in new:
        own = _runs(message.content)
        reads = {read for read, text in (*recalled, *said) if own and own & _runs(text)}
        marked.append(Message(message.role, message.content, tuple(sorted(reads))))
    said += [(read, message.content) for message in marked for read in message.reads]
    unexplained = term_set(answer).difference(COMMON, *(terms(text) for _, text in shown))
    reads = {read for read, _ in shown} | {read for read, text in said if unexplained & term_set(text)}
    return [*marked, Message("assistant", answer, tuple(sorted(reads)))]


def _runs(text: str) -> set[tuple[str, ...]]:
    words = terms(text)
    return {tuple(words[start : start + _QUOTE_WORDS]) for start in range(len(words) - _QUOTE_WORDS + 1)}


def blanked(messages: Sequence[Message], reads: set[int]) -> list[Message]:
    """`messages`, with `FORGOTTEN` in place of each that may repeat one of `reads`."""
    return [Message(each.role, FORGOTTEN) if reads.intersection(each.reads) else each for each in messages]


def erase_from_chats(folder: MemoryFolder, forgotten: set[int]) -> None:
    """Call it inside `changing_extras`. A chat that cannot be read is reported once the others are done."""
    failures = []
    for file in sorted(folder.path.glob("chat-*.json")):
        try:
            if (after := blanked(before := _load(file), forgotten)) != before:
                _save(file, after)
        except InputError as error:
            failures.append(error)
    if failures:
        raise InputError(f"a chat may still quote what was forgotten, as {failures[0]}, and forget it again")


def _load(file: Path) -> list[Message]:
    try:
        stored = json.loads(file.read_bytes())
        check_format(stored["format_version"], FORMAT_VERSION, escaped(file))
        return _STORED.validate_python(stored["messages"])
    except FileNotFoundError:
        return []
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{escaped(file)} is damaged; restore it from a copy, or delete it") from None


def _save(file: Path, messages: Sequence[Message]) -> None:
    lines = ",\n".join(json.dumps(asdict(message), ensure_ascii=False) for message in messages)
    with saving(file) as draft:
        draft.write_bytes(f'{{"format_version": {FORMAT_VERSION}, "messages": [\n{lines}\n]}}\n'.encode())
