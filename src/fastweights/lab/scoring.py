"""Scoring any causal model on a stream of any length, which it reads in pieces.

`token_losses` is for text. `Scorer` is for recall, in training's validation, `eval` and `compare` alike.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweights.data.problems import Task
from fastweights.lab.samples.haystack import Haystack, Sample
from fastweights.models.base import CausalLM
from fastweights.ops.losses import cross_entropies
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.context import CachedContext, LanguageModel

_REPLY_ANSWERS = 2  # A reply may be this many times as long as the answer, which leaves room for other words.
_FOR_SCORING = 1  # Training seeds a sample with [seed, number]. A longer seed that ends in this gives others.


def state_is_bounded(model: LanguageModel) -> bool:
    """Whether the model's cache stops growing, however long the text."""
    if isinstance(model, AdaptedModel):
        return model.window is not None
    return isinstance(model, CausalLM) and model.config._state_is_bounded()


def pieces(parts: Iterable[Any], size: int, first: int | None = None) -> Iterator[Tensor]:
    """Cuts a stream of ids anew, into pieces of `size`. The `first` and the last may be shorter.

    Each has one id more, which is its last target and the next piece's first input.
    """
    unread, count, wanted = [], 0, first or size
    for part in parts:
        unread.append(np.asarray(part, np.int64))
        count += len(part)
        while count > wanted:
            ids = np.concatenate(unread) if unread[1:] else unread[0]
            yield torch.from_numpy(ids[: wanted + 1])
            unread, count, wanted = [ids[wanted:]], count - wanted, size
    if count > 1:
        yield torch.from_numpy(np.concatenate(unread))


def token_losses(model: LanguageModel, document: Iterable[list[int]], window: int | None) -> Iterator[Tensor]:
    """The loss in nats on each id of a document but the first, as consecutive `[tokens]` tensors."""
    context = CachedContext(model, window)
    for ids in pieces(document, context.piece_tokens):
        logits: Any = context.read(ids[None, :-1], keep=len(ids) - 1)
        yield cross_entropies(logits[0], ids[1:].to(logits.device)).cpu()


@dataclass(frozen=True)
class Scorer:
    """Tests a model on samples from a haystack."""

    model: LanguageModel
    haystack: Haystack
    seed: int
    rows: int  # the samples that are read at once
    advance: Callable[[int], None] = lambda tokens: None  # moves a progress bar
    window: int | None = None  # the most tokens that the model may see

    def score(self, task: Task, length: int, count: int) -> list[float]:
        """The score of each of `count` samples, whose depths rise evenly from 0 to 1.

        It is True or False for an exact answer, and the share that was found of any `expected` values.
        """
        scores: list[float] = []
        for first in range(0, count, self.rows):
            samples = []
            for number in range(first, min(first + self.rows, count)):
                rng = np.random.default_rng([self.seed, length, number, _FOR_SCORING])
                samples.append(self.haystack.sample(task, rng, length, number / max(count - 1, 1)))
            for is_listing, group in groupby(samples, lambda sample: bool(sample.problem.expected)):
                scores += (self._found if is_listing else self._answered)(list(group), length)
        return scores

    def _answered(self, samples: list[Sample], length: int) -> list[float]:
        """Whether greedy decoding would give each answer. It would if each of its tokens is the likeliest one
        after those before it, so one pass over the whole sample is enough."""
        tail = max(sample.answer_tokens for sample in samples)
        _, predicted, endings = self._read(samples, length, tail, keep=tail)
        rows = zip(samples, predicted == endings, strict=True)
        return [bool(right[-sample.answer_tokens :].all()) for sample, right in rows]

    def _found(self, samples: list[Sample], length: int) -> list[float]:
        """The share of each sample's expected values in the reply that greedy decoding gives.

        The questions end at different places. So the rows are read together up to the earliest end, and then
        a token at a time: a row takes the rest of its question, and after that its own predictions.
        """
        tail = max(sample.answer_tokens for sample in samples)
        context, predicted, endings = self._read(samples, length, tail, keep=1)
        starts, tokens = torch.tensor([[tail - sample.answer_tokens] for sample in samples]), []
        for place in range(_REPLY_ANSWERS * tail):
            tokens.append(torch.where(place < starts, endings[:, min(place, tail - 1), None], predicted))
            predicted = context.read(tokens[-1], keep=1).argmax(-1).cpu()
        tokenizer, shares = self.haystack.tokenizer, []
        for sample, row in zip(samples, torch.cat(tokens, 1).tolist(), strict=True):
            reply = row[tail - sample.answer_tokens :][: _REPLY_ANSWERS * sample.answer_tokens]
            reply = list(takewhile(lambda token: token != tokenizer.eos_token_id, reply))
            shares.append(_share_found(sample.problem.expected, str(tokenizer.decode(reply))))
        return shares

    def _read(self, samples: list[Sample], length: int, tail: int, keep: int) -> tuple[Any, Tensor, Tensor]:
        """Reads the samples as far as it takes to predict the first `keep` of their last `tail` tokens.

        Gives the context, the predictions `[rows, keep]`, and those last tokens `[rows, tail]`.
        """
        context, unread = CachedContext(self.model, self.window), length - 1 - tail + keep
        predicted = endings = torch.empty(len(samples), 0, dtype=torch.long)
        # The first piece is the short one, so that the answer has a whole piece before it.
        size, first = context.piece_tokens, (length - 2) % context.piece_tokens + 1
        streams = [pieces((span.ids for span in sample.spans), size, first) for sample in samples]
        for ids in map(torch.stack, zip(*streams, strict=True)):
            if count := min(unread, ids.shape[1] - 1):
                unread -= count
                logits = context.read(ids[:, :count], min(count, max(0, keep - unread)))
                if logits is not None:
                    predicted = torch.cat([predicted, logits.argmax(-1).cpu()], 1)
            endings = torch.cat([endings, ids[:, 1:]], 1)[:, -tail:]
            self.advance(ids[:, 1:].numel())
        self.advance(len(samples))
        return context, predicted, endings


def _share_found(expected: Sequence[str], reply: str) -> float:
    """RULER's score: a value counts if it stands anywhere in the reply as a whole word, in either case."""
    found = (re.search(rf"(?<!\w){re.escape(x.strip())}(?!\w)", reply, re.IGNORECASE) for x in expected)
    return sum(map(bool, found)) / len(expected)
