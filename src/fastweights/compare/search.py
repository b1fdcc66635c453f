"""The search for one model's learning rate on one task.

Seed 0 trains at every rate, and the lowest validation loss wins. While that rate is at an edge, the grid may
widen by a step. The other seeds then train at the winning rate.
"""

import math
from collections.abc import Iterable

from fastweights.compare.trial import Result

Key = tuple[float, int]  # a learning rate and a seed


class Search:
    def __init__(self, rates: Iterable[float], widen: int, seeds: int) -> None:
        self.rates, self.widen, self.seeds = sorted(set(rates)), widen, seeds
        self.results: dict[Key, Result] = {}

    def missing(self) -> list[Key]:
        """The trials that can start now. There are none once the search is over."""
        if untried := [(rate, 0) for rate in self.rates if (rate, 0) not in self.results]:
            return untried
        if self.widen and self.edge:
            neighbour = self.rates[1 if self.edge == "lowest" else -2]
            self.rates = sorted({*self.rates, float(f"{self.best**2 / neighbour:.3g}")})
            self.widen -= 1
            return self.missing()
        return [(self.best, seed) for seed in range(self.seeds) if (self.best, seed) not in self.results]

    def validation_loss(self, rate: float) -> float | None:
        """None if seed 0 diverged at `rate`."""
        scores = self.results[rate, 0].validation
        return None if scores is None else scores.loss

    @property
    def best(self) -> float:
        """If every rate diverged, this is the lowest."""
        return min(self.rates, key=lambda rate: math.inf if (x := self.validation_loss(rate)) is None else x)

    @property
    def edge(self) -> str | None:
        """Whether the best of several rates is the "lowest" or the "highest"."""
        return {self.rates[0]: "lowest", self.rates[-1]: "highest"}.get(self.best) if self.rates[1:] else None
