"""Hiding a problem in filler, as tokens. A sample comes in pieces, so its length is not bounded by memory."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.data.tasks.problem import Problem, Task
from fastweights.pretrained.loading import encode

_NOISE = " The tide comes in. The tide goes out. The gulls fly by. All is as it was. On it goes."
_RUN_TOKENS, _LONGEST_WORD = 4096, 24
_FEWEST_FITTING, _TRIALS = 10, 500


class Role(IntEnum):
    """What a token is to the task."""

    FILLER = 0
    VALUE = 1
    ANSWER = 2
    TEXT = 3  # a token of a sample that is language alone


class Run(NamedTuple):
    ids: np.ndarray
    role: Role = Role.FILLER


def join(runs: Iterable[Run]) -> np.ndarray:
    """The ids of `runs`, and each one's role, `[2, time]`."""
    ids, roles = zip(*runs, strict=True)
    return np.array([np.concatenate(ids), np.repeat(np.array(roles), [len(each) for each in ids])], np.int64)


class Haystack:
    """Makes samples from the tokens of a text, which it reads in a circle from a random place."""

    def __init__(self, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> None:
        self._encode = lru_cache(1024)(partial(_encode, tokenizer))
        self._text, self._noise = ids, self._encode(_NOISE)
        self._space = self._encode(" ")
        # Some models expect a token before every text.
        start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        self._start = Run(np.array(start, np.int64))
        names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self._starts_word = np.array([str(name).startswith((" ", "Ġ", "▁")) for name in names])

    def check_fits(self, name: str, task: Task, length: int) -> None:
        """Refuses a length that hardly any of the task's problems fit."""
        rng, fitting = np.random.default_rng(0), 0
        sizes: list[int] = []
        while fitting < _FEWEST_FITTING:
            if len(sizes) == _TRIALS:
                raise InputError(
                    f"a sample of {length} tokens is too short for {name}; use {np.median(sizes):.0f} or more"
                )
            sizes.append(self._tokenized(task(rng, 0))[2])
            fitting += sizes[-1] <= length

    def sample(self, task: Task, rng: Generator, length: int, depth: float) -> Iterator[Run]:
        """Runs of `length` tokens in all, ending with the answer. The length must pass `check_fits`."""
        while True:
            facts, ending, size = self._tokenized(problem := task(rng, depth))
            if size <= length:
                return chain([self._start], self._spread(problem, facts, ending, length - size, rng))

    def _tokenized(self, problem: Problem) -> tuple[list[list[Run]], list[Run], int]:
        """Each fact, the question and answer, and the size of a sample without filler."""
        facts = [
            [Run(self._encode(fact.before)), *self._value(fact.value), Run(self._encode(fact.after))]
            for fact in problem.facts
        ]
        ending = [Run(self._encode(problem.question)), Run(self._encode(problem.answer), Role.ANSWER)]
        return facts, ending, sum(len(run.ids) for runs in ([self._start], *facts, ending) for run in runs)

    def _value(self, text: str) -> list[Run]:
        """A space that is a token of its own tells nothing, so it counts as filler."""
        ids = self._encode(text)
        spaces = int(np.array_equal(ids[:1], self._space))
        return [Run(ids[:spaces]), Run(ids[spaces:], Role.VALUE)]

    def _spread(
        self, problem: Problem, facts: list[list[Run]], ending: list[Run], room: int, rng: Generator
    ) -> Iterator[Run]:
        text = self._noise if problem.in_noise else self._text
        start, used = int(rng.integers(len(text))), 0
        for depth, runs in zip([*problem.depths, 1.0], [*facts, ending], strict=True):
            goal = round(depth * room)
            while used < goal:
                spacing = rng.integers(2 * problem.spacing) if problem.distractor else _RUN_TOKENS
                wanted = min(goal - used, int(spacing))
                at_goal = used + wanted == goal
                ids = _in_a_circle(text, start, wanted + 1)
                # The last stretch may end inside a word, which makes the sample's length exact.
                count = wanted if at_goal and runs is ending else self._whole_words(ids)
                yield Run(ids[:count])
                start, used = start + count, used + count
                if at_goal:
                    break
                if problem.distractor and len(extra := self._encode(problem.distractor(rng))) <= goal - used:
                    yield Run(extra)
                    used += len(extra)
            yield from runs

    def _whole_words(self, ids: np.ndarray) -> int:
        """How many tokens come before the last word's start; all but one, in text without spaces."""
        return len(ids) - 1 - int(self._starts_word[ids[: -_LONGEST_WORD - 1 : -1]].argmax())


def _in_a_circle(text: np.ndarray, start: int, count: int) -> np.ndarray:
    start %= len(text)
    if start + count <= len(text):
        return text[start : start + count]
    return text[np.arange(start, start + count) % len(text)]


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    return np.array(encode(tokenizer, text), np.int64)
