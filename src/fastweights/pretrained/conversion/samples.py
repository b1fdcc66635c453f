"""Cutting the user's texts into samples to train on, and others to hold out."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.pretrained.conversion.settings import ConversionSettings
from fastweights.pretrained.loading import encode

# Texts are cut by characters, so that only what is used is tokenized. Few tokens are longer on average.
_CHARACTERS_A_TOKEN = 5
_HELD_OUT = 4


def draw_samples(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], held_out: list[str], plan: ConversionSettings
) -> tuple[list[Tensor], list[Tensor]]:
    """The plan's `tokens` to train on, and a few samples to hold out. Each has two windows up to `length`.

    Without `held_out` texts, a fifth of the samples at most are held out: whole texts, if there are several.
    """
    assert plan.length is not None
    length, least = plan.length, min(2 * plan.window, plan.length)

    def samples(documents: Sequence[str]) -> Iterator[tuple[int, Tensor]]:
        # A model that is used both with and without its start token must learn both kinds of sink.
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        is_usual = tokenizer.encode("a")[:1] == start
        for count, (number, piece) in enumerate(_pieces(documents, length * _CHARACTERS_A_TOKEN, plan.seed)):
            ids = (start if is_usual or count % 2 else []) + encode(tokenizer, piece)
            if len(ids) >= least:
                yield number, torch.tensor(ids[:length])

    drawn, total = [], 0
    for sample in samples(texts):
        drawn.append(sample)
        if (total := total + len(sample[1])) >= plan.tokens + (0 if held_out else _HELD_OUT * length):
            break
    if len(drawn) < (1 if held_out else 2):
        raise InputError(
            f"the texts are too short: a memory learns from samples of {least} to {length} tokens, and they "
            f"hold {len(drawn)}; give longer texts, or lower the window and the length"
        )
    if held_out:
        if not (kept := [ids for _, ids in islice(samples(held_out), _HELD_OUT)]):
            raise InputError(f"no held-out text has {least} tokens; give a longer one")
        return [ids for _, ids in drawn], kept
    count = min(_HELD_OUT, math.ceil(len(drawn) / 5))
    held, rest = drawn[:count], drawn[count:]
    apart = [(number, ids) for number, ids in rest if number not in dict(held)]
    # The held-out samples' texts are left out of training, unless that would lose half of it.
    training = apart if 2 * len(apart) > len(rest) else rest
    return [ids for _, ids in training], [ids for _, ids in held]


def _pieces(texts: Sequence[str], size: int, seed: int) -> Iterator[tuple[int, str]]:
    """All pieces of `size` characters, each with its text's number, in a random order.

    A text's share of the first pieces grows as the root of its length. So neither one long book nor many
    short notes crowd out the rest.
    """
    rng, order = random.Random(seed), []
    for number, text in enumerate(texts):
        rng.shuffle(starts := list(range(0, len(text), size)))
        starts.sort(key=lambda start: start + size > len(text))  # A short last piece comes last.
        offset, pace = rng.random(), math.sqrt(len(text) + 1)
        order += [((turn + offset) / pace, number, start) for turn, start in enumerate(starts)]
    return ((number, texts[number][start : start + size]) for _, number, start in sorted(order))
