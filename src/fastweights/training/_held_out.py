"""Scoring the held-out text."""

import math

import torch
import torch.nn.functional as F

from fastweights._progress import progress_bars
from fastweights.models._causal_lm import CausalLM
from fastweights.training._corpus import TokenFile

_PIECE_TOKENS = 2048


@torch.no_grad()
def count_bits(model: CausalLM, tokens: TokenFile, training_length: int, label: str) -> float:
    """The bits that `model` needs for the text in `tokens`, each document read as one stream.

    Full attention would grow without bound, so such a model starts afresh every `training_length` tokens.
    """
    carried = model.config.variant not in ("full", "attention")
    size = _PIECE_TOKENS if carried else training_length
    nats, cache = 0.0, None
    with progress_bars(transient=True) as bars:
        for start in bars.track(range(0, len(tokens) - 1, size), description=label):
            ids, positions = (x.to(model.device) for x in tokens.read(start, size + 1))
            output = model(ids[None, :-1], cache=cache, position_ids=positions[None, :-1], use_cache=carried)
            cache = output.cache
            # A separator is not text, so it costs nothing.
            nats += F.cross_entropy(
                output.logits[0], ids[1:], ignore_index=tokens.separator, reduction="sum"
            ).item()
    return nats / math.log(2)
