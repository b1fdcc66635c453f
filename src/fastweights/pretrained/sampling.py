"""Sampling text from a model, and printing it to the terminal as it is made."""

import sys

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer, set_seed

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.models.base import CausalLM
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
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
) -> None:
    """Prints `prompt`, then each new token as it is sampled from the model's whole distribution."""
    if seed is not None:
        set_seed(seed)
    start = [] if model.config.bos_token_id is None else [model.config.bos_token_id]
    ids = torch.tensor([start + encode(tokenizer, prompt)], device=model.device)
    if not ids.numel():
        raise InputError("this model has no start token, so it needs a prompt; give some text")
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature >= _GREEDY_BELOW else {}
    )
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        pad_token_id=tokenizer.eos_token_id,
        use_cache=True,
        streamer=TerminalStreamer(tokenizer),
        **sampling,
    )
