"""Text from the model in a run's folder."""

import sys
from pathlib import Path

import torch
from transformers import TextStreamer, set_seed

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.pretrained.loading import encode
from fastweights.pretrained.saved import load_model, load_saved_tokenizer
from fastweights.training.backend import use_backend
from fastweights.training.settings import Compute

_GREEDY_BELOW = 1e-6


class Printer(TextStreamer):
    """Prints text as it is made. A pipe gets it exactly, and a terminal gets nothing that could steer it."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escaped(text, keep="\n\t") if sys.stdout.isatty() else text, stream_end)


def check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; set the terminal to UTF-8") from None


def print_continuation(
    folder: Path, prompt: str, tokens: int, temperature: float, seed: int | None, compute: Compute
) -> None:
    """Prints `prompt`, then up to `tokens` more as they are made."""
    check_prompt(prompt)
    model, tokenizer = load_model(folder, compute.device, compute.dtype), load_saved_tokenizer(folder)
    use_backend(model, compute.backend)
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
        max_new_tokens=tokens,
        pad_token_id=tokenizer.eos_token_id,
        use_cache=True,
        streamer=Printer(tokenizer, skip_special_tokens=True),
        **sampling,
    )
