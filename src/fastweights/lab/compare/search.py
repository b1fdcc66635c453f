"""The search for one model's learning rate on one task, and for any other setting that has several values.

Seed 0 trains at every point of the grid, and the lowest validation loss wins. While that point is at an edge,
the grid may widen by a step. The other seeds then train at the winning point.
"""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from fastweights.lab.compare.settings import RATE
from fastweights.lab.compare.trial import Result

Point = tuple[tuple[str, Any], ...]  # each setting's name and value
Key = tuple[Point, int]  # and a seed


class Search:
    def __init__(self, axes: Mapping[str, Iterable[Any]], widen: int, seeds: int) -> None:
        self.axes = {name: sorted({_plain(name, x) for x in values}) for name, values in axes.items()}
        self.widen, self.seeds = dict.fromkeys(axes, widen), seeds
        self.results: dict[Key, Result] = {}

    @property
    def points(self) -> list[Point]:
        return list(product(*([(name, x) for x in values] for name, values in self.axes.items())))

    def missing(self) -> list[Key]:
        """The trials that can start now. There are none once the search is over."""
        if untried := [(point, 0) for point in self.points if (point, 0) not in self.results]:
            return untried
        for name, edge in self.edges.items():
            last, neighbour = self.axes[name][:: 1 if edge == "lowest" else -1][:2]
            if self.widen[name] and not isinstance(last, str | bool) and min(last, neighbour) > 0:
                further = _plain(name, float(f"{last**2 / neighbour:.3g}"))
                self.axes[name] = sorted({*self.axes[name], further})
                self.widen[name] -= 1
                return self.missing()
        return [(self.best, seed) for seed in range(self.seeds) if (self.best, seed) not in self.results]

    def validation_loss(self, point: Point) -> float | None:
        """None if seed 0 diverged at `point`."""
        scores = self.results[point, 0].validation
        return None if scores is None else scores.loss

    @property
    def best(self) -> Point:
        """If every point diverged, this is the lowest."""
        losses = {point: x for point in self.points if (x := self.validation_loss(point)) is not None}
        return min(losses, key=losses.__getitem__, default=self.points[0])

    @property
    def edges(self) -> dict[str, str]:
        """The settings whose best value is the "lowest" or the "highest" of several."""
        ends = {name: {x[0]: "lowest", x[-1]: "highest"} for name, x in self.axes.items() if x[1:]}
        return {name: ends[name][value] for name, value in self.best if value in ends.get(name, ())}


def _plain(name: str, value: Any) -> Any:
    """A trial is found by its JSON, so 100 and 1e2 must be spelled alike. A rate has always been a float."""
    return int(value) if name != RATE and isinstance(value, float) and value.is_integer() else value
