"""The parts of a recall task, from which users build their own."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy.random import Generator


class Fact(NamedTuple):
    """A sentence, cut around the `value` that is worth remembering. The value starts with a space."""

    before: str
    value: str
    after: str

    @classmethod
    def of(cls, wording: str, value: str, **fields: str) -> "Fact":
        """Fills in a `wording` such as "The code for {key} is {value}." A space must precede `{value}`."""
        before, after = (part.format(**fields) for part in wording.split(" {value}"))
        return cls(f" {before}", f" {value}", after)


class Problem(NamedTuple):
    """Facts in their order, and a question that the text `answer` completes.

    Attributes:
        depths: where each fact stands in the haystack, rising from 0 to 1.
        in_noise: whether the haystack is a few sentences over and over, instead of real text.
        distractor: makes a sentence that resembles a fact, to be strewn through the haystack.
        spacing: the mean number of tokens between distractors.
        expected: values that may come in any order. If there are any, the score is the share of them in the
            model's reply, and `answer` is only trained on. Otherwise the reply must be `answer` exactly.

    Example:
        >>> def locker(rng, depth):
        ...     fact = fw.data.Fact.of("My locker is number {value}.", str(rng.integers(100, 1000)))
        ...     return fw.data.Problem([fact], [depth], "\\nMy locker is number", fact.value)
    """

    facts: list[Fact]
    depths: list[float]
    question: str
    answer: str
    in_noise: bool = False
    distractor: Callable[["Generator"], str] | None = None
    spacing: int = 150
    expected: Sequence[str] = ()


# Draws a problem, with the fact that answers it at the given depth.
Task = Callable[["Generator", float], Problem]
