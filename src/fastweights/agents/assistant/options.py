"""What a caller gives with a question: options and messages, checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

from fastweights.common.errors import InputError

Role = Literal["system", "user", "assistant"]
Chat = list[dict[str, str]]
Messages = str | Sequence[Mapping[str, str]]


class AnswerOptions(TypedDict, total=False):
    """The keywords of `ask` and `chat`. `Options` has their defaults."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float
    frequency_penalty: float
    min_score: float | None
    budget: int | None
    on_text: Callable[[str], None] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Assistant.ask` describes each. Making one checks them."""

    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_score: float | None = None
    budget: int | None = None
    on_text: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        self._check("max_new_tokens", Integral, 1, math.inf)
        self._check("temperature", Real, 0, math.inf)
        self._check("top_p", Real, 0, 1)
        if self.min_score is not None:
            self._check("min_score", Real, 0, 1)
        for name in ("presence_penalty", "frequency_penalty"):
            self._check(name, Real, -2, 2)
        if self.budget is not None:
            self._check("budget", Integral, 50, math.inf)
        if self.seed is not None:
            self._check("seed", Integral, -(2**63), 2**64 - 1)
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(s, str) and s for s in self.stops
        ):
            raise InputError(f"stop is {self.stop!r:.40}; give a text that is not empty, or a list of such")
        if not (self.on_text is None or callable(self.on_text)):
            raise InputError(f"on_text is {self.on_text!r:.40}; give a function that takes a str")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def _check(self, name: str, kind: Any, least: float, most: float) -> None:
        value = getattr(self, name)
        if (
            isinstance(value, bool)
            or not isinstance(value, kind)
            or not least <= value <= most
            or value == math.inf
        ):
            number, limit = (
                "whole number" if kind is Integral else "number",
                f" to {most}" * (most < math.inf),
            )
            raise InputError(f"{name} is {value!r:.40}; give a {number} from {least}{limit}")


def checked_messages(messages: Any) -> Chat:
    """A caller's messages, which end with the user's. A str is one message from the user."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(
            f'messages is {messages!r:.40}; give a list such as [{{"role": "user", "content": "Hi"}}]'
        )
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
            raise InputError(f"message {number} is {message!r:.60}; give a dict of just role and content")
        if message["role"] not in get_args(Role):
            raise InputError(
                f"message {number} has the role {message['role']!r:.40}; use system, user or assistant"
            )
        if not isinstance(message["content"], str):
            raise InputError(f"the content of message {number} is {message['content']!r:.40}; give a str")
        try:
            message["content"].encode()
        except UnicodeError:
            raise InputError(
                "a message is not valid Unicode (it has a lone surrogate); give it as UTF-8"
            ) from None
    if messages[-1]["role"] != "user":
        raise InputError("the last message is not the user's, so there is nothing to answer; add one")
    if not messages[-1]["content"].strip():
        raise InputError("the question is empty; give some text")
    return [dict(message) for message in messages]
