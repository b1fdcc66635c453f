"""Texts as unit vectors, on one scale for all embedders.

A store must keep one embedder for life, so it records an `identity`: the vector of one fixed sentence.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], Any]
EmbedderSource = str | PathLike[str] | Embed

# An embedder is recognised by its vector for this text. A name would not do: functions can share one, and
# folders move.
_PROBE = "The keeper of the lighthouse ordered 12 barrels of oil on Monday."
# Texts in one call. A model divides its own further, among threads that all wait at the call's end.
_FUNCTION_BATCH, _MODEL_BATCH = 32, 512

_UNRELATED = (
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
# With a lower mean cosine on these texts, an embedder needs no correction. With a higher one, it hardly tells
# them apart, and the correction would divide by nearly 0.
_LEAST_FLOOR, _MOST_FLOOR = 0.2, 0.9999


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-12)[..., None]


@dataclass(frozen=True)
class Background:
    """The component that an embedder's vectors all share, whatever the text.

    Unrelated texts have a cosine near 0 under MiniLM, and near 0.8 under E5. The store's thresholds and
    weights assume the first scale, so it measures the shared component and subtracts it.

    Attributes:
        floor: the mean cosine of unrelated texts.
        centre: `[dim]`, the mean of their vectors.
    """

    floor: float
    centre: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Background":
        """From `[texts, dim]`, the unit vectors of unrelated texts."""
        floor = float((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean())
        is_shared = _LEAST_FLOOR < floor < _MOST_FLOOR
        return cls(floor, vectors.mean(0)) if is_shared else cls(0.0, np.zeros_like(vectors[0]))

    def similarity(self, cosine: Any) -> Any:
        """A cosine or an array of them, rescaled to be 0 for unrelated texts and 1 for equal ones."""
        return (cosine - self.floor) / (1 - self.floor)

    def removed(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors` `[..., dim]` minus the centre, scaled back to about unit length."""
        return (vectors - self.centre) / (1 - self.floor) ** 0.5


@dataclass(frozen=True)
class Embedder:
    """A function from texts to unit vectors, with its name.

    Attributes:
        is_model: whether it can be loaded by `name`. If not, the caller must pass it at each opening.
        for_items, for_queries: from texts to `[texts, dim]`. They differ if the model has prompts.
    """

    name: str
    is_model: bool
    for_items: Embed
    for_queries: Embed

    @classmethod
    def of(cls, source: EmbedderSource, stored: dict[str, Any] | None = None) -> "Embedder":
        """From a function, or from a model's name or folder.

        A model can be run in several ways (see `sentences.Recipe`). Given the identity that a store has
        `stored`, this picks the way that reproduces it, so that new vectors match the old ones.
        """
        if isinstance(source, Embedder):
            return source
        if callable(source):
            name = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
            return cls(str(name), False, source, source)
        # Imported here, as many commands embed nothing.
        from fastweights.store.embedding.sentences import Encoder

        name = str(Path(source).resolve()) if Path(source).is_dir() else fspath(source)
        if stored is None:
            return cls(name, True, *Encoder(name).own_functions())
        distances = {}
        for functions in Encoder(name).all_functions():
            embedder = cls(name, True, *functions)
            distances[embedder] = _distance(stored, embedder.identity)
            if distances[embedder] < 1e-3:
                break
        return min(distances, key=distances.__getitem__)

    def __call__(self, texts: list[str], query: bool = False) -> np.ndarray:
        """`[texts, dim]` in float32. Texts of like length go together, which saves padding."""
        order, size = np.argsort(list(map(len, texts))), _MODEL_BATCH if self.is_model else _FUNCTION_BATCH
        batches = ([texts[i] for i in order[start : start + size]] for start in range(0, len(texts), size))
        function = self.for_queries if query else self.for_items
        return np.vstack([self._batch(function, batch) for batch in batches])[np.argsort(order)]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "is_model": self.is_model, "probe": self([_PROBE])[0].tolist()}

    @cached_property
    def background(self) -> Background:
        return Background.of(self(list(_UNRELATED)))

    def _batch(self, function: Embed, texts: list[str]) -> np.ndarray:
        vectors = np.asarray(function(texts), np.float32)
        if vectors.shape[:-1] != (len(texts),) or not vectors.size or not np.isfinite(vectors).all():
            raise InputError(
                f"the embedder {printable(self.name)} gave shape {list(vectors.shape)} for {len(texts)} "
                "texts; it must give one row of finite numbers for each"
            )
        return unit(vectors)


def same_embedder(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two identities match. Another runtime or precision of the same model passes."""
    return _distance(one, other) < 0.1


def _distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    a, b = np.array(one["probe"]), np.array(other["probe"])
    return float(np.linalg.norm(a - b)) if a.shape == b.shape else math.inf
