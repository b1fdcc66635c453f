"""Sampling text from a model, and printing it to the terminal as it is made."""

import sys

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer, set_seed

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.pretrained.context import CachedContext, LanguageModel
from fastweights.pretrained.loading import encode

# Dividing the logits by a smaller temperature could overflow, so the likeliest token is taken instead.
_GREEDY_BELOW = 1e-6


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
    if seed is not None:
        set_seed(seed)
    start = [] if model.config.bos_token_id is None else [model.config.bos_token_id]
    ids = torch.tensor([start + encode(tokenizer, prompt)])
    if not ids.numel():
        raise InputError("this model has no start token, so it needs a prompt; give some text")
    ends = getattr(model.generation_config, "eos_token_id", None)
    context, streamer = CachedContext(model, window), TerminalStreamer(tokenizer)
    streamer.put(ids)
    *earlier, unread = ids.split(context.piece_tokens, 1)
    for piece in earlier:
        context.read(piece, keep=0)
    for _ in range(max_new_tokens):
        logits = context.read(unread, keep=1)
        assert logits is not None
        if temperature < _GREEDY_BELOW:
            unread = logits.argmax(-1)
        else:
            unread = torch.multinomial((logits[0] / temperature).softmax(-1), 1)
        streamer.put(unread.cpu())
        if unread.item() in (ends if isinstance(ends, list) else [ends]):
            break
    streamer.end()
