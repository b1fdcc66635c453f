"""The signals of a text's surprise, which the write gate weighs. Each is from 0 to 1."""

import math
from collections import Counter
from collections.abc import Callable
from numbers import Real

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.inputs import check_number, check_text
from fastweights.store.texts.terms import (
    COMMON,
    LISTENER,
    SPEAKER,
    TIMES,
    asks,
    names_and_numbers,
    sentences,
    term_set,
    without_codes,
    wording,
)

Outcome = str | float

# The `words` signal reaches 1 at this many unseen words.
_MANY_WORDS = 25
_MEMORY_RATE = 0.5


def text_signals(
    text: str, count_having: Callable[[frozenset[str]], dict[str, int]], recent: int, answers: bool
) -> dict[str, float]:
    """The signals `words` and `details`, which need no embedding.

    `count_having` gives, for each of some terms, how many of the `recent` items have it. `answers` is whether
    the previous text was a question.
    """
    own = term_set(text := without_codes(text))
    seen = Counter(count_having(own))

    def surprisal(words: frozenset[str]) -> float:
        """Σ −log p(word), scaled so that a word which no recent item has counts 1."""
        return math.fsum(1 - math.log(seen[word] + 1, recent + 2) for word in words)

    statements = [term_set(part) for part in sentences(text) if not asks(part)]
    # Sentences with "you" are mostly courtesy ("You must be proud!"), and state little.
    stated = frozenset().union(*(words for words in statements if not words & LISTENER))
    details = (
        0.3 * any(words & TIMES for words in statements)
        + 0.2 * min(2, surprisal(names_and_numbers(text)))
        + 0.15 * bool(own & SPEAKER)
        + 0.15 * answers
    )
    return {"words": min(1, surprisal(stated - COMMON) / _MANY_WORDS), "details": details}


def memory_error(vector: np.ndarray, history: np.ndarray) -> float:
    """The signal `memory`: how badly a linear memory of the recent items reconstructs a new one.

    M starts at 0, and learns each row x of `history` `[items, dim]` by the delta rule, M += ½ xᵀ(x − xM).
    The result is min(1, ‖vM − v‖), for v = `vector` `[dim]`.
    """
    # I − M is the product of the factors I − ½ xᵀx, the latest first. So v(I − M) needs no matrix.
    error = vector.copy()
    for x, step in zip(history[::-1], _MEMORY_RATE * history[::-1], strict=True):
        error -= error.dot(x) * step
    return min(1.0, float(np.linalg.norm(error)))


def caller_signals(
    prediction: Outcome | None,
    outcome: Outcome | None,
    uncertainty: float | None,
    similarity: Callable[[str, str], float],
) -> dict[str, float]:
    """The signals `uncertainty` and `prediction`, for those of the arguments that the caller gave."""
    signals = {}
    if uncertainty is not None:
        check_number("uncertainty", uncertainty)
        signals["uncertainty"] = float(uncertainty)
    if prediction is not None or outcome is not None:
        signals["prediction"] = _prediction_error(prediction, outcome, similarity)
    return signals


def _prediction_error(
    prediction: Outcome | None, outcome: Outcome | None, similarity: Callable[[str, str], float]
) -> float:
    """For texts, 1 − similarity. For numbers, |a − b| / max(1, |a|, |b|). Both are clipped to 1."""
    if isinstance(prediction, str) and isinstance(outcome, str):
        check_text("prediction", prediction)
        check_text("outcome", outcome)
        if wording(prediction) == wording(outcome):
            return 0.0
        return float(np.clip(1 - similarity(prediction, outcome), 0, 1))
    if isinstance(prediction, Real) and isinstance(outcome, Real):
        one, two = float(prediction), float(outcome)
        if math.isfinite(one - two):
            return min(1.0, abs(one - two) / max(1, abs(one), abs(two)))
    raise InputError("prediction and outcome go together; give two texts, or two finite numbers")
