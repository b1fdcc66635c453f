"""Sampling text from a model, and printing it to the terminal as it is made."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.pretrained.context import CachedContext, LanguageModel
from fastweights.pretrained.loading import encode


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is chosen. `Assistant.ask` describes each field."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


def sample(read: Callable[[Tensor], Tensor], prompt: Tensor, sampling: Sampling) -> Iterator[int]:
    """Yields the tokens that follow `prompt` `[time]`, without end.

    `read` is given the prompt and then each new token, and returns the next logits `[vocabulary]`.
    """
    generator = None if sampling.seed is None else torch.Generator().manual_seed(int(sampling.seed))
    unread, made = prompt, torch.empty(0, dtype=torch.long)
    while True:
        unread = next_token(read(unread).cpu().double(), made, sampling, generator)
        made = torch.cat([made, unread])
        yield int(unread)


def next_token(logits: Tensor, made: Tensor, sampling: Sampling, generator: torch.Generator | None) -> Tensor:
    """The token `[1]` to follow the sampled tokens `made` `[time]`, given `logits` `[vocabulary]`."""
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = made.bincount(minlength=len(logits))
        logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    if not sampling.temperature:
        return logits.argmax()[None]
    chances = ((logits - logits.max()) / sampling.temperature).softmax(0)
    if sampling.top_p == 1:
        return torch.multinomial(chances, 1, generator=generator)
    # The nucleus: the likeliest tokens, up to and including the one that brings their sum to top_p.
    chances, tokens = chances.sort(descending=True, stable=True)
    size = int((chances.cumsum(0) < sampling.top_p).sum()) + 1
    return tokens[torch.multinomial(chances[:size], 1, generator=generator)]


class TerminalStreamer(TextStreamer):
    """Prints text as it is made. A terminal gets control characters as escapes; a pipe gets them as is."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escaped(text, keep="\n\t") if sys.stdout.isatty() else text, stream_end)


def print_continuation(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    window: int | None,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
) -> None:
    """Prints `prompt`, then each new token as it is sampled from the model's whole distribution.

    The prompt is read in pieces, so it may have any length. The model sees at most `window` tokens.
    """
    start = [] if model.config.bos_token_id is None else [model.config.bos_token_id]
    ids = torch.tensor([start + encode(tokenizer, prompt)])
    if not ids.numel():
        raise InputError("this model has no start token, so it needs a prompt; give some text")
    ends = getattr(model.generation_config, "eos_token_id", None)
    context, streamer = CachedContext(model, window), TerminalStreamer(tokenizer)

    def read(unread: Tensor) -> Tensor:
        *earlier, last = unread[None].split(context.piece_tokens, 1)
        for piece in earlier:
            context.read(piece, keep=0)
        logits = context.read(last, keep=1)
        assert logits is not None
        return logits[0, 0]

    streamer.put(ids)
    for token in islice(sample(read, ids[0], Sampling(temperature=temperature, seed=seed)), max_new_tokens):
        streamer.put(torch.tensor([token]))
        if token in (ends if isinstance(ends, list) else [ends]):
            break
    streamer.end()
