"""Hiding a recall problem in filler text. A sample is a given number of tokens, laid out as

    filler   fact   filler   fact   filler   question   answer

It comes as short `Span`s, so a sample of millions of tokens takes no more memory than a short one.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.data.problems import Problem, Task
from fastweights.pretrained.loading import encode

_NOISE = " The tide comes in. The tide goes out. The gulls fly by. All is as it was. On it goes."
_SPAN_TOKENS = 4096
_LONGEST_WORD = 24  # in tokens
_FEWEST_FITTING, _TRIALS = 10, 500


class Role(IntEnum):
    """What a token is to the task."""

    FILLER = 0  # the haystack, the question, and the words around a value
    VALUE = 1  # the part of a fact that is worth remembering
    ANSWER = 2
    TEXT = 3  # any token of a language-modelling sample


class Span(NamedTuple):
    ids: np.ndarray
    role: Role = Role.FILLER


class Sample(NamedTuple):
    problem: Problem
    spans: Iterator[Span]
    answer_tokens: int


def join(spans: Iterable[Span]) -> np.ndarray:
    """The ids of `spans`, and each one's role, `[2, time]`."""
    ids, roles = zip(*spans, strict=True)
    return np.array([np.concatenate(ids), np.repeat(np.array(roles), [len(each) for each in ids])], np.int64)


class Haystack:
    """Makes samples whose filler is the text `ids`. Each starts at a random place, and wraps around."""

    def __init__(self, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._encode = lru_cache(1024)(lambda text: np.array(encode(tokenizer, text), np.int64))
        self._text, self._noise, self._space = ids, self._encode(_NOISE), self._encode(" ")
        # Some models expect a token before every text.
        self._start = np.array([x for x in tokenizer.encode("")[:1] if x == tokenizer.bos_token_id], np.int64)
        names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self._starts_word = np.array([str(name).startswith((" ", "Ġ", "▁")) for name in names])

    def check_fits(self, name: str, task: Task, length: int) -> None:
        """Refuses a `length` that under about 2% of the task's problems fit in."""
        rng, sizes = np.random.default_rng(0), []
        for _ in range(_TRIALS):
            sizes.append(self._tokenized(task(rng, 0))[1])
            if sum(size <= length for size in sizes) == _FEWEST_FITTING:
                return
        typical = np.median(sizes)
        raise InputError(f"a sample of {length} tokens is too short for {name}; use {typical:.0f} or more")

    def sample(self, task: Task, rng: Generator, length: int, depth: float) -> Sample:
        """One of `length` tokens. Problems are drawn until one fits, so call `check_fits` first."""
        while True:
            parts, size = self._tokenized(problem := task(rng, depth))
            if size <= length:
                answer = parts[-1][-1].ids
                return Sample(problem, self._spread(problem, parts, length - size, rng), len(answer))

    def row(self, task: Task, rng: Generator, length: int) -> np.ndarray:
        """A sample to train on, at a random depth, as `join` gives it."""
        return join(self.sample(task, rng, length, rng.random()).spans)

    def _tokenized(self, problem: Problem) -> tuple[list[list[Span]], int]:
        """The spans of each fact and then of the question with its answer, and the length without filler."""
        parts = []
        for before, value, after in (map(self._encode, fact) for fact in problem.facts):
            # If a value's leading space is a token of its own, that counts as filler.
            space = int(np.array_equal(value[:1], self._space))
            parts.append([Span(before), Span(value[:space]), Span(value[space:], Role.VALUE), Span(after)])
        parts.append([Span(self._encode(problem.question)), Span(self._encode(problem.answer), Role.ANSWER)])
        return parts, len(self._start) + sum(len(span.ids) for spans in parts for span in spans)

    def _spread(self, problem: Problem, parts: list[list[Span]], room: int, rng: Generator) -> Iterator[Span]:
        """Yields the `parts` at their depths, with `room` tokens of filler among them."""
        yield Span(self._start)
        text = self._noise if problem.in_noise else self._text
        start, used = int(rng.integers(len(text))), 0
        for depth, spans in zip([*problem.depths, 1.0], parts, strict=True):
            goal = round(depth * room)
            while used < goal:
                spacing = rng.integers(2 * problem.spacing) if problem.distractor else _SPAN_TOKENS
                wanted = min(goal - used, int(spacing))
                at_goal = used + wanted == goal
                ids = text[start : start + wanted + 1]
                if len(ids) <= wanted:
                    ids = text[np.arange(start, start + wanted + 1) % len(text)]
                # Filler stops between words, except before the question, where it makes the length exact.
                count = wanted if at_goal and spans is parts[-1] else self._whole_words(ids)
                yield Span(ids[:count])
                start, used = (start + count) % len(text), used + count
                if at_goal:
                    break
                if problem.distractor and len(extra := self._encode(problem.distractor(rng))) <= goal - used:
                    yield Span(extra)
                    used += len(extra)
            yield from spans

    def _whole_words(self, ids: np.ndarray) -> int:
        """How many of `ids` come before the start of the last word. Without spaces, all but the last."""
        return len(ids) - 1 - int(self._starts_word[ids[: -_LONGEST_WORD - 1 : -1]].argmax())
