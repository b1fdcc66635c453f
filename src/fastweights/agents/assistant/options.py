"""What a caller gives with a question: options and messages, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastweights.common.checks import Amount, Share, Size, Within, check, check_fields
from fastweights.common.errors import InputError
from fastweights.common.options import option

Role = Literal["system", "user", "assistant"]
Chat = list[dict[str, str]]
Messages = str | Sequence[Mapping[str, str]]
Budget = Annotated[int, Within(50)]
ContextLength = Annotated[int, Within(64)]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `ask` and `chat`, and their commands' flags. `Assistant.ask` describes each."""

    max_new_tokens: Size = option(
        512, "The most tokens in an answer.", flag="--tokens", shown="512, or 128 with --memory"
    )
    budget: Budget | None = option(None, "The most tokens of sources.", shown="what suits the model")
    min_score: Share | None = option(
        None,
        "The relevance that a source needs. 0 always asks the model.",
        shown="0.15, or 0.35 for a tiny model",
    )
    temperature: Amount = option(0.0, "Randomness; 0 always takes the likeliest token.")
    seed: Annotated[int, Within(-(2**63), 2**64 - 1)] | None = option(None, "Makes an answer repeatable.")
    top_p: Share = 1.0
    presence_penalty: Annotated[float, Within(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, Within(-2, 2)] = 0.0
    stop: str | Sequence[str] | None = None
    on_text: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not all(self.stops):
            raise InputError(f"stop is {self.stop!r:.40}; give a text that is not empty, or a list of such")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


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
        check(Role, **{f"the role of message {number}": message["role"]})
        check(str, **{f"the content of message {number}": message["content"]})
        try:
            message["content"].encode()
        except UnicodeError:
            raise InputError("a message is not valid Unicode (a lone surrogate); give it as UTF-8") from None
    if messages[-1]["role"] != "user":
        raise InputError("the last message is not the user's, so there is nothing to answer; add one")
    if not messages[-1]["content"].strip():
        raise InputError("the question is empty; give some text")
    return [dict(message) for message in messages]
