"""The last turn of a request: what is recalled for it, and storing what is new in it, once.

A client sends the whole chat each time, and sends it again to regenerate an answer or to return a tool's
output. So only the end of a request is stored, and each item is labelled with a hash of its turn's place in
the chat. The store itself thus tells whether a turn is new, also after a restart.

Clients also ask the model for a chat's title, tags and so on. Nothing in the API marks such a side request,
so it is known by its wording, or by its quoting the exchange that has just ended.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from itertools import takewhile
from typing import Any, Self

from fastweights.agents.assistant import recalling
from fastweights.agents.assistant.recalling import FUNCTION_WORDS, Message, excerpts, inert, quoted, text_of
from fastweights.agents.assistant.replies import without_thinking
from fastweights.store import Hit, Item, Tenant
from fastweights.store.items import PAUSE
from fastweights.store.texts.credentials import masked
from fastweights.store.texts.passages import message_entries
from fastweights.store.texts.terms import names_and_numbers, sentences, term_set

Entry = dict[str, Any]
Exchange = tuple[str, str]  # The starts of a user's message and of its answer.

# In characters. A pasted book or a fetched page would keep the embedder from every tenant for minutes.
_LONGEST_MESSAGE, _LONGEST_OUTPUT, _LONGEST_NAME = 20_000, 2000, 100
_PROMPT = 600  # A side request says what it wants within this many characters.
_HASHED = 300  # characters at each end of a message
_QUOTED, _TELLING = 60, 20  # How much of an exchange's two texts is sought, and the least that counts.
_MOST_MESSAGES = 8  # of the user's in a row, and of tools'
_EARLIER_ANSWERS = 2
_TOOLS = ("tool", "function")
_ANSWER = "answer"  # a key of the metadata

_TASK = "### Task:"  # Open WebUI's own prompts begin so.
# A user who asks for "the title" wants one that exists.
_SIDE_REQUEST = re.compile(
    r"\b(?:generate|provide|create|give|write|suggest|reply with)\b[^.?\n]{0,60}"
    r"(?<!the )\b(?:title|tags|follow-up questions)\b[^.?\n]{0,60}"
    r"\b(?:(?:the|this|our|a) (?:following |above )?(?:conversation|chat)\b(?! (?:app|bot))|chat history)"
    r"|\bgive (?:this|the) conversation a (?:name|title)\b",
    re.IGNORECASE,
)
_TRANSCRIPT = [re.compile(rf"^(?:{roles}):", re.I | re.M) for roles in ("user|human", "assistant|ai")]
_QUERY_TAG = re.compile(r"</?user_query>")
_SHORT = 3  # Any two sentences may share stems of this length, such as "can" and "not".


@dataclass(frozen=True)
class Turn:
    """The user's last message in `messages`, which is at `place`, and all that has followed it."""

    messages: Sequence[Message]
    place: int

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self | None:
        """None if the user has no message, or if it is plainly a side request."""
        places = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if not places:
            return None
        said = _own_words(messages[places[-1]])
        if (said.startswith(_TASK) and "<chat_history>" in said) or _SIDE_REQUEST.search(said[:_PROMPT]):
            return None
        # Others ask in a system message of its own, and send the user's words as they were.
        system = text_of(messages[0].get("content")) if len(messages) == 2 else ""
        return None if len(system) <= _PROMPT and _SIDE_REQUEST.search(system) else cls(messages, places[-1])

    @property
    def said(self) -> str:
        return _own_words(self.messages[self.place])

    def recall(self, memory: Tenant, budget: int) -> tuple[list[Hit], list[Message]]:
        """Hits of at most `budget` tokens, and a copy of the messages with those quoted before this turn."""
        messages, now = list(self.messages), recalling.now_of(memory)
        earlier, own = messages[: self.place][-recalling.LOOKED_BACK :], messages[self.place]
        query = self.said or text_of(own.get("content"))
        # An answer that is regenerated must not see the old one.
        in_other_turns = partial(memory.recall, where={self._label(self.place): {"$ne": True}})
        found = recalling.search(in_other_turns, earlier, query, budget).above(recalling.LEAST_RELEVANCE)
        seen_anyway = {text_of(message.get("content")).strip() for message in earlier}
        new = [hit for hit in found.hits if hit.text.strip() not in seen_anyway]
        if hits := recalling.within(budget, new, query, lambda hit: inert(quoted(hit, now))):
            quotes, body = inert(excerpts(hits, now)), own["content"]
            content = quotes + body if isinstance(body, str) else [{"type": "text", "text": quotes}, *body]
            messages[self.place] = {**own, "content": content}
        return hits, messages

    def exchange(self, answer: str) -> Exchange:
        return self.said[:_QUOTED], without_thinking(answer)[:_QUOTED]

    def quotes(self, latest: Exchange | None) -> bool:
        """Whether this is a chat's first message, and holds a transcript or the `latest` exchange."""
        if any(message["role"] == "assistant" for message in self.messages):
            return False
        said = self.said
        if latest and all(latest) and len("".join(latest)) >= _TELLING:
            # The same question again may well contain its own short answer.
            before, question, after = said.partition(latest[0])
            if question and before and latest[1] in after:
                return True
        return all(role.search(said) for role in _TRANSCRIPT)

    def remember(self, memory: Tenant, answer: str, hits: Sequence[Hit]) -> None:
        """Stores what is new of this turn. An `answer` takes the place of an earlier one to the same turn."""
        entries: list[Entry] = []
        in_a_row = takewhile(lambda at: self.messages[at]["role"] == "user", range(self.place, -1, -1))
        for place in sorted(in_a_row)[-_MOST_MESSAGES:]:
            held = self._held(memory, place)  # The last of these is of this turn itself.
            if not held:
                message = self.messages[place]
                entries += _entries("user", _own_words(message), self._label(place), message.get("name"))

        outputs = [message for message in self.messages[self.place :] if message["role"] in _TOOLS]
        later = [
            entry
            for message in outputs[-_MOST_MESSAGES:]
            for entry in _entries("tool", text_of(message.get("content")), self._label(self.place))
        ]
        later += self._answer_entries(answer, hits)
        entries += [entry for entry in later if all(entry["text"] != item.text for item in held)]
        memory.remember_many(entries, session=f"chat-{_hash(_own_words(self._first()))}")
        stale = [item for item in held if all(entry["text"] != item.text for entry in later)]
        if answer and (ids := [item.id for item in stale if _ANSWER in item.metadata]):
            memory.forget(ids)

    def _first(self) -> Message:
        return next(message for message in self.messages if message["role"] == "user")

    def _held(self, memory: Tenant, place: int) -> list[Item]:
        """What is stored of the turn at `place`."""
        # Only the time tells a chat's first message from the same words in a new chat.
        since = memory._store.now() - PAUSE if self.messages[place] is self._first() else None
        where = {self._label(place): True}
        return memory.items(where=where, since=since) + memory.items("quarantined", where=where, since=since)

    def _answer_entries(self, answer: str, hits: Sequence[Hit]) -> list[Entry]:
        last, question = self.messages[-1], self.said
        if answer and last["role"] == "assistant":  # The model was asked to go on with these words.
            answer = text_of(last.get("content")) + answer
        # The latest answers may repeat what was recalled for them.
        earlier = [text_of(m.get("content")) for m in self.messages[: self.place] if m["role"] == "assistant"]
        old_texts = [excerpts([hit], None) for hit in hits] + earlier[-_EARLIER_ANSWERS:]
        news = _news(without_thinking(answer), question, old_texts)
        # A model that has read what strangers wrote may pass it on.
        is_tainted = any(m["role"] in _TOOLS or _has_documents(m) for m in self.messages)
        label = self._label(self.place)
        marks = {"metadata": {label: True, _ANSWER: True}, "trust": "untrusted" if is_tainted else None}
        return [entry | marks for entry in _entries("assistant", news, label)]

    def _label(self, place: int) -> str:
        """System messages do not count, as they may hold the time.

        The hash is a key of the metadata, and not a value. Items with different values under one key are
        taken to be about different things, and a later turn could then not mark an earlier one as changed.
        """
        said = [message for message in self.messages[: place + 1] if message["role"] in ("user", "assistant")]
        return f"turn-{_hash(str(len(said)), *map(_own_words, (said[0], *said[-3:])))}"


def _own_words(message: Message) -> str:
    """A message's text, less the instructions and documents that Open WebUI puts before a user's."""
    text = text_of(message.get("content")).strip()
    return _QUERY_TAG.sub("", text.rpartition("</context>")[2]).strip() if _has_documents(message) else text


def _has_documents(message: Message) -> bool:
    return (text := text_of(message.get("content"))).startswith(_TASK) and "</context>" in text


def _entries(role: str, text: str, label: str, name: object = None) -> list[Entry]:
    """The arguments of `remember` for each passage of a message. A tool's are untrusted."""
    message = {
        "role": role,
        "content": _masked_start(text, _LONGEST_OUTPUT if role in _TOOLS else _LONGEST_MESSAGE),
        "name": _masked_start(name, _LONGEST_NAME).strip() if isinstance(name, str) else None,
    }
    return [entry | {"metadata": {label: True}} for entry in message_entries(message, keep_secrets=False)]


def _news(answer: str, question: str, old_texts: list[str]) -> str:
    """`answer`, less each sentence that draws on one of `old_texts`.

    A copy would outlive its original when that is forgotten, and be found beside it. A sentence draws on
    another if they share a name, a number, two long words, or half of its words. Those of the `question` do
    not count, since any answer has them.
    """
    given = term_set(question[:_LONGEST_MESSAGE]) | FUNCTION_WORDS
    old = {
        (term_set(sentence), names_and_numbers(sentence))
        for text in old_texts
        for line in text[: 2 * _LONGEST_MESSAGE].splitlines()
        for sentence in sentences(line)
    }

    def is_new(sentence: str) -> bool:
        words, names = term_set(sentence) - given, names_and_numbers(sentence)
        for its_words, its_names in old:
            shared = words & its_words
            if 2 * len(shared) >= len(words) or sum(len(word) > _SHORT for word in shared) >= 2:
                return False
            if any(len(name) > 1 for name in shared & (names | its_names)):
                return False
        return True

    lines = _masked_start(answer, _LONGEST_MESSAGE).splitlines()
    return "\n".join(" ".join(filter(is_new, sentences(line))) for line in lines).strip()


def _masked_start(text: str, longest: int) -> str:
    """Secrets are masked before the cut, as the first half of one may not look like one."""
    valid = text[: 2 * longest].encode(errors="replace").decode()  # JavaScript may cut an emoji in two.
    return str(masked(valid))[:longest]


def _hash(*texts: str) -> str:
    """Of masked text, or a password could be guessed from it. A long text counts by its ends."""
    ends = [_masked_start(text[:_HASHED] + text[_HASHED:][-_HASHED:], 2 * _HASHED) for text in texts]
    return blake2b(json.dumps(ends).encode(), digest_size=6).hexdigest()
