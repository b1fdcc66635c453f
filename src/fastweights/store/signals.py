"""How surprising a text is, beside a tenant's latest items. Each signal is from 0 to 1."""

import math
from collections import Counter
from numbers import Real

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.checks import check_number, check_text
from fastweights.store.repeats import wording
from fastweights.store.shared import Shared
from fastweights.store.words import COMMON, LISTENER, SPEAKER, TIMES, names_and_numbers, sentences, term_set

Outcome = str | float

# A text with this many unseen words has all the surprisal that counts.
_MANY_WORDS = 25
_MEMORY_RATE = 0.5


def asks(text: str) -> bool:
    return "?" in text or "？" in text


def text_signals(text: str, history: list[set[str]], answers: bool) -> dict[str, float]:
    """`history` holds each recent item's terms. `answers` is whether the text before this one asked."""
    own = term_set(text)
    seen = Counter(term for item in history for term in own & item)

    def surprisal(words: frozenset[str]) -> float:
        """In unseen words."""
        return math.fsum(1 - math.log(seen[word] + 1, len(history) + 2) for word in words)

    statements = [term_set(part) for part in sentences(text) if not asks(part)]
    # What is said to the listener about the listener is mostly courtesy.
    stated = frozenset().union(*(words for words in statements if not words & LISTENER))
    details = (
        0.3 * any(words & TIMES for words in statements)
        + 0.2 * min(2, surprisal(names_and_numbers(text)))
        + 0.15 * bool(own & SPEAKER)
        + 0.15 * answers
    )
    return {"words": min(1, surprisal(stated - COMMON) / _MANY_WORDS), "details": details}


def memory_error(vector: np.ndarray, history: np.ndarray) -> float:
    """‖M(x) − x‖ for `vector` `[dim]`, once a linear memory M has learned `history` `[items, dim]`."""
    if not len(history):
        return 1.0
    import torch

    from fastweights.ops import MemoryState, memory_read, memory_scan

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        # In a basis of their own span, the memory's size does not depend on the embedder's.
        rows = torch.linalg.qr(torch.from_numpy(np.vstack([history, vector])).T, mode="r").R.T[None, :, None]
        past, new = rows[:, :-1], rows[:, -1:]
        gate = rows.new_zeros(past.shape[:3])
        _, state = memory_scan(
            *(past, past, past, MemoryState.initial([rows.new_zeros(1, 1, *rows.shape[-1:] * 2)])),
            lr=gate + _MEMORY_RATE,
            log_momentum=gate - math.inf,
            log_retention=gate,
            rule="delta",
            backend="chunked",  # The scan is too short to repay loading or compiling a kernel.
        )
        return min(1.0, (memory_read(new, state) - new).norm().item())


def caller_signals(
    prediction: Outcome | None,
    outcome: Outcome | None,
    uncertainty: float | None,
    shared: Shared,
) -> dict[str, float]:
    signals = {}
    if uncertainty is not None:
        check_number("uncertainty", uncertainty)
        signals["uncertainty"] = float(uncertainty)
    if prediction is not None or outcome is not None:
        signals["prediction"] = _prediction_error(prediction, outcome, shared)
    return signals


def _prediction_error(prediction: Outcome | None, outcome: Outcome | None, shared: Shared) -> float:
    if isinstance(prediction, str) and isinstance(outcome, str):
        check_text("prediction", prediction)
        check_text("outcome", outcome)
        if wording(prediction) == wording(outcome):
            return 0.0
        cosine = np.dot(*shared.embed([prediction, outcome]))
        return float(np.clip(1 - shared.background().similarity(cosine), 0, 1))
    if isinstance(prediction, Real) and isinstance(outcome, Real):
        one, two = float(prediction), float(outcome)
        if math.isfinite(one - two):
            return min(1.0, abs(one - two) / max(1, abs(one), abs(two)))
    raise InputError("prediction and outcome go together; give two texts, or two finite numbers")
