"""Hiding a recall problem in filler text, and scoring a model's answers.

A sample is a given number of tokens, laid out as

    filler   fact   filler   fact   filler   question   answer

`Haystack` yields it as short `Span`s, and `Scorer` feeds those to a model as they come. So a sample of
millions of tokens takes no more memory than a short one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from itertools import chain, groupby, takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.data.problems import Problem, Task
from fastweights.pretrained.context import CachedContext, LanguageModel
from fastweights.pretrained.loading import encode

_NOISE = " The tide comes in. The tide goes out. The gulls fly by. All is as it was. On it goes."
_SPAN_TOKENS = 4096
_LONGEST_WORD = 24  # in tokens
_FEWEST_FITTING, _TRIALS = 10, 500
_REPLY_ANSWERS = 2  # A reply may be this many times as long as the answer, which leaves room for other words.


class Role(IntEnum):
    """What a token is to the task."""

    FILLER = 0  # the haystack, the question, and the words around a value
    VALUE = 1  # the part of a fact that is worth remembering
    ANSWER = 2
    TEXT = 3  # any token of a language-modelling sample


class Span(NamedTuple):
    """Consecutive tokens with one role."""

    ids: np.ndarray
    role: Role = Role.FILLER


def join(spans: Iterable[Span]) -> np.ndarray:
    """The ids of `spans`, and each one's role, `[2, time]`."""
    ids, roles = zip(*spans, strict=True)
    return np.array([np.concatenate(ids), np.repeat(np.array(roles), [len(each) for each in ids])], np.int64)


class _Tokenized(NamedTuple):
    """A problem as tokens. `ending` is its question and answer, and `size` its length without filler."""

    facts: list[list[Span]]
    ending: list[Span]
    size: int


class Sample(NamedTuple):
    """A problem, the spans that hide it, and how many of their last tokens are its answer."""

    problem: Problem
    spans: Iterator[Span]
    answer_tokens: int


class Haystack:
    """Makes samples whose filler is the text `ids`. Each starts at a random place, and wraps around."""

    def __init__(self, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._encode = lru_cache(1024)(partial(_encode, tokenizer))
        self._text, self._noise = ids, self._encode(_NOISE)
        self._space = self._encode(" ")
        # Some models expect a token before every text.
        start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        self._start = Span(np.array(start, np.int64))
        names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self._starts_word = np.array([str(name).startswith((" ", "Ġ", "▁")) for name in names])

    def check_fits(self, name: str, task: Task, length: int) -> None:
        """Refuses a `length` that under about 2% of the task's problems fit in."""
        rng, fitting = np.random.default_rng(0), 0
        sizes: list[int] = []
        while fitting < _FEWEST_FITTING:
            if len(sizes) == _TRIALS:
                raise InputError(
                    f"a sample of {length} tokens is too short for {name}; use {np.median(sizes):.0f} or more"
                )
            sizes.append(self._tokenized(task(rng, 0)).size)
            fitting += sizes[-1] <= length

    def sample(self, task: Task, rng: Generator, length: int, depth: float) -> Iterator[Span]:
        """One sample of `length` tokens. Problems are drawn until one fits, so call `check_fits` first."""
        return self.draw(task, rng, length, depth).spans

    def draw(self, task: Task, rng: Generator, length: int, depth: float) -> Sample:
        """As `sample`, with the problem that was drawn."""
        while True:
            facts, ending, size = self._tokenized(problem := task(rng, depth))
            if size <= length:
                spans = chain([self._start], self._spread(problem, facts, ending, length - size, rng))
                return Sample(problem, spans, len(ending[-1].ids))

    def _tokenized(self, problem: Problem) -> _Tokenized:
        facts = [
            [Span(self._encode(fact.before)), *self._value(fact.value), Span(self._encode(fact.after))]
            for fact in problem.facts
        ]
        ending = [Span(self._encode(problem.question)), Span(self._encode(problem.answer), Role.ANSWER)]
        size = sum(len(span.ids) for spans in ([self._start], *facts, ending) for span in spans)
        return _Tokenized(facts, ending, size)

    def _value(self, text: str) -> list[Span]:
        """A value's tokens. If its leading space is a token of its own, that counts as filler."""
        ids = self._encode(text)
        spaces = int(np.array_equal(ids[:1], self._space))
        return [Span(ids[:spaces]), Span(ids[spaces:], Role.VALUE)]

    def _spread(
        self, problem: Problem, facts: list[list[Span]], ending: list[Span], room: int, rng: Generator
    ) -> Iterator[Span]:
        """Yields the facts at their depths and then the ending, with `room` tokens of filler among them."""
        text = self._noise if problem.in_noise else self._text
        start, used = int(rng.integers(len(text))), 0
        for depth, spans in zip([*problem.depths, 1.0], [*facts, ending], strict=True):
            goal = round(depth * room)
            while used < goal:
                spacing = rng.integers(2 * problem.spacing) if problem.distractor else _SPAN_TOKENS
                wanted = min(goal - used, int(spacing))
                at_goal = used + wanted == goal
                ids = _in_a_circle(text, start, wanted + 1)
                # Filler stops between words, except before the question, where it makes the length exact.
                count = wanted if at_goal and spans is ending else self._whole_words(ids)
                yield Span(ids[:count])
                start, used = start + count, used + count
                if at_goal:
                    break
                if problem.distractor and len(extra := self._encode(problem.distractor(rng))) <= goal - used:
                    yield Span(extra)
                    used += len(extra)
            yield from spans

    def _whole_words(self, ids: np.ndarray) -> int:
        """How many of `ids` come before the start of the last word. Without spaces, all but the last."""
        return len(ids) - 1 - int(self._starts_word[ids[: -_LONGEST_WORD - 1 : -1]].argmax())


def _in_a_circle(text: np.ndarray, start: int, count: int) -> np.ndarray:
    start %= len(text)
    if start + count <= len(text):
        return text[start : start + count]
    return text[np.arange(start, start + count) % len(text)]


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    return np.array(encode(tokenizer, text), np.int64)


# Training seeds a sample with [seed, number]. A longer seed that ends in this gives other samples.
_FOR_SCORING = 1


@dataclass(frozen=True)
class Scorer:
    """Tests a model on samples from a haystack.

    Attributes:
        rows: how many samples are read at once.
        advance: called with the number of tokens just read, for a progress bar.
        window: the most tokens that the model may see, or None for no limit.
    """

    model: LanguageModel
    haystack: Haystack
    seed: int
    rows: int
    advance: Callable[[int], None]
    window: int | None = None

    def score(self, task: Task, length: int, count: int) -> list[float]:
        """The score of each of `count` samples, whose depths rise evenly from 0 to 1.

        It is True or False for an exact answer, and the share that was found of any `expected` values.
        """
        results: list[float] = []
        for first in range(0, count, self.rows):
            samples = []
            for number in range(first, min(first + self.rows, count)):
                rng = np.random.default_rng([self.seed, length, number, _FOR_SCORING])
                samples.append(self.haystack.draw(task, rng, length, number / max(count - 1, 1)))
            for listing, group in groupby(samples, lambda sample: bool(sample.problem.expected)):
                if listing:
                    results += self._found(list(group), length)
                else:
                    results += self._answered([sample.spans for sample in group], length)
        return results

    def _found(self, samples: list[Sample], length: int) -> list[float]:
        """The share of each sample's expected values in the reply that greedy decoding gives.

        The questions end at different places. So the rows are read together up to the earliest end, and then
        a token at a time: a row takes the rest of its question, and after that its own predictions.
        """
        stream, tail = CachedContext(self.model, self.window), max(sample.answer_tokens for sample in samples)
        unread, endings = length - tail, torch.empty(len(samples), 0, dtype=torch.long)
        for rows in zip(
            *(_pieces(sample.spans, length, stream.piece_tokens) for sample in samples), strict=True
        ):
            ids = torch.stack(rows)[:, 0]
            count = min(unread, ids.shape[1] - 1)
            if count:
                logits = stream.read(ids[:, :count], keep=int(count == unread))
                unread -= count
            endings = torch.cat([endings, ids[:, 1:]], 1)[:, -tail:]
            self.advance(ids[:, 1:].numel())
        self.advance(len(samples))

        starts = torch.tensor([tail - sample.answer_tokens for sample in samples])
        tokens = []
        for place in range(_REPLY_ANSWERS * tail):
            assert logits is not None
            tokens.append(
                torch.where(place < starts, endings[:, min(place, tail - 1)], logits[:, -1].argmax(-1).cpu())
            )
            logits = stream.read(tokens[-1][:, None], keep=1)
        tokenizer, shares = self.haystack.tokenizer, []
        for sample, row, start in zip(samples, torch.stack(tokens, 1).tolist(), starts.tolist(), strict=True):
            reply = row[start : start + _REPLY_ANSWERS * sample.answer_tokens]
            reply = list(takewhile(lambda token: token != tokenizer.eos_token_id, reply))
            shares.append(_share_found(sample.problem.expected, str(tokenizer.decode(reply))))
        return shares

    def _answered(self, samples: list[Iterator[Span]], length: int) -> list[bool]:
        """Whether greedy decoding would give each sample's answer.

        It would if every token of the answer is the likeliest one after those before it. So one pass over the
        sample, answer included, is enough.
        """
        stream, right = CachedContext(self.model, self.window), torch.ones(len(samples), dtype=torch.bool)
        for rows in zip(*(_pieces(spans, length, stream.piece_tokens) for spans in samples), strict=True):
            ids, roles = torch.stack(rows, 1)
            asked = roles[:, 1:] == Role.ANSWER
            keep = int(asked.any(0).sum())
            if (logits := stream.read(ids[:, :-1], keep)) is not None:
                right &= ((logits.argmax(-1).cpu() == ids[:, -keep:]) | ~asked[:, -keep:]).all(1)
            self.advance(asked.numel())
        self.advance(len(samples))
        return right.tolist()


def _share_found(expected: Sequence[str], reply: str) -> float:
    """RULER's score: a value counts if it stands anywhere in the reply as a whole word, in either case."""
    found = (re.search(rf"(?<!\w){re.escape(x.strip())}(?!\w)", reply, re.IGNORECASE) for x in expected)
    return sum(map(bool, found)) / len(expected)


def _pieces(spans: Iterator[Span], length: int, size: int) -> Iterator[Tensor]:
    """Cuts a sample into pieces of `size` tokens. The first is the shorter one, so that the last is full.

    Each is ids and roles, `[2, size + 1]`, as it also holds the next piece's first token, to be predicted.
    """
    unused, wanted = np.empty((2, 0), np.int64), (length - 2) % size + 1
    gathered, count = [], 0
    for span in spans:
        gathered.append(span)
        count += len(span.ids)
        if count > wanted:  # Joining after every span would be slow, as most are short.
            unused, gathered = np.concatenate([unused, join(gathered)], 1), []
            while unused.shape[1] > wanted:
                yield torch.from_numpy(unused[:, : wanted + 1])
                unused, wanted = unused[:, wanted:], size
            count = unused.shape[1]
