"""How surprising a text is, and whether that is enough under a budget.

    surprise = 0.45 · memory + 0.4 · details + 0.15 · words

Each of these signals is from 0 to 1, and compares the text with the latest visible items. So the gate keeps
no model of its own, and an erased item leaves no trace in it. The weights suit English conversation.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastweights.common.checks import Amount
from fastweights.store.items import DAY, Record
from fastweights.store.search.pool import Pool
from fastweights.store.texts import terms
from fastweights.store.texts.terms import COMMON, LISTENER, SPEAKER, TIMES, sentences, template, term_set
from fastweights.store.texts.turns import asks

WEIGHTS = {"words": 0.15, "memory": 0.45, "details": 0.4}
_WINDOW = 128  # items
# The `words` signal reaches 1 at this many unseen words.
_MANY_WORDS = 25
_MEMORY_RATE = 0.5
# This many lines in a day that differ only in their digits are a log. With codes, one line is enough.
_SERIES = 3
_RECENT_SCORES, _MOST_EXCESS = 100, 10


def signals_of(pool: Pool, text: str, vector: np.ndarray, answers: bool) -> dict[str, float]:
    """`answers` is whether the previous text was a question."""
    window, own = pool.latest(_WINDOW), term_set(text := terms.without_codes(text))
    seen = Counter(pool.records.count_having(pool["number"][window], own))

    def surprisal(words: frozenset[str]) -> float:
        """Σ −log p(word), scaled so that a word which no recent item has counts 1."""
        return math.fsum(1 - math.log(seen[word] + 1, len(window) + 2) for word in words)

    statements = [term_set(part) for part in sentences(text) if not asks(part)]
    # Sentences with "you" are mostly courtesy ("You must be proud!"), and state little.
    stated = frozenset().union(*(words for words in statements if not words & LISTENER))
    details = (
        0.3 * any(words & TIMES for words in statements)
        + 0.2 * min(2, surprisal(terms.names_and_numbers(text)))
        + 0.15 * bool(own & SPEAKER)
        + 0.15 * answers
    )
    removed = pool.background.removed
    memory = memory_error(removed(vector), removed(pool.vectors(window))) if len(window) else 1.0
    return {"words": min(1, surprisal(stated - COMMON) / _MANY_WORDS), "details": details, "memory": memory}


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


def surprise_of(signals: dict[str, float]) -> float:
    return min(1.0, sum(weight * signals[name] for name, weight in WEIGHTS.items()))


def is_routine(pool: Pool, new: Record) -> bool:
    """Whether `new` is one more line of a log, going by the latest items that are within a day of it."""
    text = new.text or ""
    if not any(map(str.isdigit, text)):
        return False
    window, own = pool.latest(_WINDOW), template(text)
    recent = pool["number"][window[np.abs(new.created - pool["created"][window]) <= DAY]]
    alike = sum(template(other) == own for other in pool.records.texts_of(recent).values())
    return alike >= (_SERIES if terms.without_codes(text) == text else 1)


@dataclass
class GateState:
    """What the gate carries from one write to the next. It holds no words, and an erasure resets it.

    Attributes:
        time, asked: when the previous text came, and whether it was a question.
        scores: the latest surprises under a budget.
        excess: how many more texts were kept than the budget allows.
    """

    time: float = 0.0
    asked: bool = False
    scores: list[Amount] = field(default_factory=list)
    excess: float = 0.0

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "GateState":
        """A file keeps the `surprise` that served for momentum until the tenant's next write."""
        return cls(**{name: value for name, value in stored.items() if name != "surprise"})

    def admits(self, surprise: float, budget: float, needed: bool) -> bool:
        """Whether to keep a text under a budget. One that is `needed` is always kept, and counts against it.

        Another is kept if its surprise is in the top `share` of the latest 100, where

            share = clip(budget · (1 − excess / 10), budget / 4, 1)

        So the gate gets stricter while it is over its budget, and more lenient while it is under.
        """
        self.scores = [*self.scores, surprise][-_RECENT_SCORES:]
        # Without the lower limit, a run of needed texts would shut out every new one.
        share = np.clip(budget * (1 - self.excess / _MOST_EXCESS), budget / 4, 1)
        ranks = share > 0 and surprise > 0 and surprise >= np.quantile(self.scores, 1 - share)
        kept = bool(needed or ranks or budget == 1)
        self.excess = float(np.clip(self.excess + kept - budget, -_MOST_EXCESS, _MOST_EXCESS))
        return kept
