"""An answer: its record, the model that makes it, and which part of that model's output it is.

A reasoning model first thinks, between tags such as <think> and </think>. Its chat template may have opened
the tag already. The answer is what follows, up to a stop.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from fastweights.agents.assistant.options import Chat, Options

THINKING_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
THINKING_END = re.compile("|".join(map(re.escape, THINKING_TAGS.values())))
# The most tokens of thinking. They come on top of the answer's.
THINKING_TOKENS = 8192
# What a decoder gives for a character whose bytes have not all come yet.
_UNFINISHED = "\ufffd"


@dataclass(frozen=True)
class Source:
    """A passage or a note that an `Answer` was made from.

    Attributes:
        source: the file's name, or else who said it. In a reader's chat, the user's words are from "chat".
        text: what the model was shown of it, without the file's name and the headings.
        score: its relevance to the question, from 0 to 1.
        heading: the headings above it, as in "Setup > Linux".
        revision: in a reader's folder, the one that reading its text made.
        id: in a tenant, its item's.
    """

    source: str | None
    text: str
    score: float
    heading: str = ""
    revision: int | None = None
    id: str | None = None


@dataclass(frozen=True)
class Answer:
    """What `ask` and `chat` return.

    Attributes:
        sources: what the model was shown, best first.
        finish_reason: "length" if `max_new_tokens` or the context cut it short, and otherwise "stop".
        prompt_tokens, new_tokens: how many the model read and made, with its thinking. Both are 0 if it was
            not asked.

    Example:
        >>> with fw.Reader.open("answers") as reader:
        ...     answer = reader.ask("Who won?")
        >>> answer.text, answer.sources
        ('I have read nothing that answers this.', [])
    """

    text: str
    sources: list[Source]
    finish_reason: Literal["stop", "length"] = "stop"
    prompt_tokens: int = 0
    new_tokens: int = 0


class ChatModel(ABC):
    """A model that answers messages. Hold `lock` while using it.

    Attributes:
        context: the most tokens in a prompt and its reply together, if that is known.
        parameters: how many it has, if that is known.
    """

    context: int | None
    parameters: float | None
    lock: AbstractContextManager[Any] = nullcontext()
    follows_instructions = True

    @abstractmethod
    def count(self, text: str) -> int:
        """How many tokens `text` takes in a message."""

    @abstractmethod
    def size(self, messages: Chat) -> int:
        """How many tokens the prompt of `messages` takes."""

    @abstractmethod
    def reply(self, messages: Chat, options: Options, lead_in: str = "") -> Answer:
        """An answer without sources. If it can, the model goes on from `lead_in`, which is left out of it."""


def without_thinking(output: str) -> str:
    """For a whole reply. A template may have opened the tag, and a reply that was cut may never close it."""
    answer = THINKING_END.split(output)[-1].strip()
    return "" if answer.startswith(tuple(THINKING_TAGS)) else answer


class AnswerText:
    """Follows a model's output as it grows, and passes on each piece of the answer once that is final.

    Args:
        opened: whether the prompt has opened a tag of thinking.
        capital: gives the answer a capital, for a prompt that ends in the middle of a sentence.

    Attributes:
        thinks: whether the output is inside its thinking now. `has_thought` says whether it ever was.
        may_think: whether the output is so far only the start of a tag.
        stopped: whether the answer has come to a stop.
    """

    def __init__(
        self, options: Options, stops: Sequence[str] = (), opened: bool = False, capital: bool = False
    ) -> None:
        self._on_text, self._stops, self._capital = options.on_text, (*stops, *options.stops), capital
        self.thinks = self.has_thought = opened
        self.may_think = self.stopped = False
        self.sent = self._answer = ""

    def update(self, output: str) -> None:
        """`output` is all that the model has made so far."""
        answer = output.lstrip()
        self.has_thought |= answer.startswith(tuple(THINKING_TAGS))
        if self.has_thought:
            end = THINKING_END.search(answer)
            self.thinks, answer = not end, answer[end.end() :].lstrip() if end else ""
        self.may_think = (
            bool(answer) and not self.has_thought and any(tag.startswith(answer) for tag in THINKING_TAGS)
        )
        answer = answer[:1].upper() + answer[1:] if self._capital else answer
        if not self.may_think and (places := [answer.index(stop) for stop in self._stops if stop in answer]):
            answer, self.stopped = answer[: min(places)], True
        self._answer = answer
        if not self.may_think:
            self._send(self._settled(answer))

    def finished(self) -> str:
        self._send(self._answer.rstrip())
        return self.sent

    def _settled(self, text: str) -> str:
        """`text` without an end that may yet become another character, a stop or trailing space."""
        text = text.rstrip(_UNFINISHED)
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        unsure = (start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops))
        return text[: next(unsure, None)].rstrip()

    def _send(self, final: str) -> None:
        if piece := final[len(self.sent) :]:
            self.sent += piece
            if self._on_text:
                self._on_text(piece)
