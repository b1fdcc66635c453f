"""A recall problem as text, before it is hidden in a haystack."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.random import Generator


class Fact(NamedTuple):
    """A sentence, cut around the `value` that is worth remembering. The value starts with a space."""

    before: str
    value: str
    after: str

    @classmethod
    def of(cls, wording: str, value: str, **fields: str) -> "Fact":
        """`wording` has `{value}` after a space, and any of `fields`."""
        before, after = (part.format(**fields) for part in wording.split(" {value}"))
        return cls(f" {before}", f" {value}", after)


class Problem(NamedTuple):
    """Facts in their order, and a question that the text `answer` completes.

    Attributes:
        depths: where each fact stands in the haystack, from 0 to 1.
        in_noise: the haystack is a few sentences over and over, not real text.
        distractor: makes a sentence that resembles a fact, to be strewn through the haystack.
        spacing: the mean number of tokens between distractors.
    """

    facts: list[Fact]
    depths: list[float]
    question: str
    answer: str
    in_noise: bool = False
    distractor: Callable[[Generator], str] | None = None
    spacing: int = 150


# Makes a problem whose deciding fact is at the given depth, if the task has such a fact.
Task = Callable[[Generator, float], Problem]


def pick(rng: Generator, choices: Sequence[str]) -> str:
    return choices[int(rng.integers(len(choices)))]
