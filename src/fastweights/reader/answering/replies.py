"""Making an answer from a prompt: sampling a token at a time, and passing on the text that is final."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.pretrained.sampling import Sampling, sample
from fastweights.reader.learning import ModelWithMemory
from fastweights.reader.memory import Tensors

FinishReason = Literal["stop", "length"]

# What a decoder gives for a character whose bytes have not all come yet.
_UNFINISHED = "\ufffd"


class AnswerOptions(TypedDict, total=False):
    """The keywords of `Reader.ask` and `Reader.chat`. `Options` has their defaults."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float
    frequency_penalty: float
    min_score: float
    on_text: Callable[[str], None] | None


@dataclass(frozen=True, kw_only=True)
class Options(Sampling):
    """`Reader.ask` describes each. Making one checks them."""

    max_new_tokens: int = 128
    stop: str | Sequence[str] | None = None
    min_score: float = 0.43
    on_text: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        self._check("max_new_tokens", Integral, 1, math.inf)
        self._check("temperature", Real, 0, math.inf)
        for name in ("top_p", "min_score"):
            self._check(name, Real, 0, 1)
        for name in ("presence_penalty", "frequency_penalty"):
            self._check(name, Real, -2, 2)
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


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason = "stop"
    new_tokens: int = 0


def reply(
    model: ModelWithMemory,
    learned: Tensors,
    prompt: list[int],
    options: Options,
    stops: Sequence[str],
    capital: bool,
) -> Reply:
    """Continues `prompt` within the window, until an end token or one of `stops` or `options.stops`.

    `capital` gives the text a capital, for a prompt that ends in the middle of a sentence.
    """
    tokenizer, ends, stops = model.base.tokenizer, model.base.stop_tokens(), (*stops, *options.stops)
    most = min(options.max_new_tokens, model.settings.window - len(prompt))
    made: list[int] = []
    text = sent = ""
    reason: FinishReason = "length"
    cache = None

    def read(ids: Tensor) -> Tensor:
        nonlocal cache
        with model.computing():
            logits, cache = model.memory.predict(learned, ids, 1, cache)
        return logits[0]

    def send(final: str) -> None:
        nonlocal sent
        if len(final) > len(sent):
            piece, sent = final[len(sent) :], sent + final[len(sent) :]
            if options.on_text:
                options.on_text(piece)

    for token in islice(sample(read, torch.tensor(prompt), options), most):
        if token in ends:
            reason = "stop"
            break
        made.append(token)
        text = str(
            tokenizer.decode(made, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ).lstrip()
        text = text[:1].upper() + text[1:] if capital else text
        if places := [text.index(stop) for stop in stops if stop in text]:
            text, reason = text[: min(places)], "stop"
            break
        send(_settled(text, stops))
    send(text.rstrip())
    return Reply(sent, reason, len(made))


def _settled(text: str, stops: Sequence[str]) -> str:
    """`text` without an end that may yet become another character, a stop or trailing space."""
    text = text.rstrip(_UNFINISHED)
    starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
    return text[: next(starts, None)].rstrip()
