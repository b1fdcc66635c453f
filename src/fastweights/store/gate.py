"""The write gate: one surprise from the signals, with momentum, and a budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# The gate knows a tenant by this many of its latest items, so it forgets what the tenant forgets.
WINDOW = 128
# A longer pause than this, in seconds, ends an episode.
PAUSE = 1800.0

_WEIGHTS = {"words": 0.15, "memory": 0.45, "details": 0.4}
_RECENT_SCORES = 100
_MOST_EXCESS = 10


@dataclass(frozen=True)
class Gate:
    budget: float | None = None
    weights: Mapping[str, float] = field(default_factory=lambda: _WEIGHTS)
    momentum: float = 0.5

    def surprise(self, own: dict[str, float], callers: dict[str, float], before: float) -> float:
        """Any of the caller's signals can make a text surprising alone, and so can the surprise `before`."""
        score = sum(weight * own[name] for name, weight in self.weights.items())
        expected = (1 - score) * math.prod(1 - signal for signal in callers.values())
        return min(1.0, max(1 - expected, self.momentum * before))


@dataclass
class GateState:
    """What the gate carries from one write to the next. It holds no words, and an erasure resets it.

    Attributes:
        time, surprise, asked: of the last text that was offered.
        scores: the latest surprises under a budget.
        excess: how many more texts were kept than the budget allows.
    """

    time: float = 0.0
    surprise: float = 0.0
    asked: bool = False
    scores: list[float] = field(default_factory=list)
    excess: float = 0.0

    def resume(self, now: float) -> None:
        if abs(now - self.time) > PAUSE:
            self.surprise, self.asked = 0.0, False
        self.time = now

    def admits(self, surprise: float, budget: float, needed: bool) -> bool:
        """Whether `surprise` is in the top `budget` of recent ones. What is `needed` is kept, and counts."""
        self.scores = [*self.scores, surprise][-_RECENT_SCORES:]
        # The floor keeps a run of needed texts from shutting out all that is new.
        share = np.clip(budget * (1 - self.excess / _MOST_EXCESS), budget / 4, 1)
        ranks = share > 0 and surprise >= np.quantile(self.scores, 1 - share)
        kept = bool(needed or ranks or budget == 1)
        self.excess = float(np.clip(self.excess + kept - budget, -_MOST_EXCESS, _MOST_EXCESS))
        return kept
