"""What an embedder gives to every text.

Unrelated texts have a cosine near 0 under MiniLM, and near 0.8 under E5. The store's thresholds and weights
are for the first scale, so it measures the difference and takes it out.
"""

from dataclasses import dataclass

import numpy as np

UNRELATED = (
    "Marta repainted her kitchen last spring.",
    "The ferry to the island leaves at 7:40.",
    "Our database is backed up every night.",
    "I have never liked the taste of liquorice.",
    "Tom's daughter plays the trombone.",
    "The contract with the supplier ends in October.",
    "Glaciers carve wide valleys.",
    "The user wants answers in French.",
    "We lost the match by two goals.",
    "The vet gave the rabbit an injection.",
    "Priya is studying for her law exam.",
    "Parking costs 4 euros an hour.",
)
# Outside this range of mean cosines, an embedder needs no correction, or tells these texts apart too little
# to be measured on them.
_LEAST, _MOST = 0.2, 0.9999


@dataclass(frozen=True)
class Background:
    """`floor` is the mean cosine of unrelated texts, and `centre` `[dim]` is the mean of their vectors."""

    floor: float
    centre: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Background":
        """From `[texts, dim]`, the unit vectors of unrelated texts."""
        floor = float((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean())
        return cls(floor, vectors.mean(0)) if _LEAST < floor < _MOST else cls(0.0, np.zeros_like(vectors[0]))

    def similarity(self, cosine: float) -> float:
        """0 for unrelated texts, and 1 for equal ones."""
        return (cosine - self.floor) / (1 - self.floor)

    def removed(self, vectors: np.ndarray) -> np.ndarray:
        """`[..., dim]`, without the centre, and again of about unit length."""
        return (vectors - self.centre) / (1 - self.floor) ** 0.5

    def products(self, products: np.ndarray, other: np.ndarray) -> np.ndarray:
        """What vectors' `products` `[items]` with `other` `[dim]` become once the centre is `removed`."""
        return (products - float(self.centre @ other)) / (1 - self.floor) ** 0.5
