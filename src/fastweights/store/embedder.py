"""Texts as unit vectors, and knowing one embedder from another."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.background import UNRELATED, Background

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], Any]
EmbedderSource = str | PathLike[str] | Embed

# A name says little: functions share them, and folders move. So a store keeps this text's vector.
_PROBE = "The keeper of the lighthouse ordered 12 barrels of oil on Monday."
_BATCH = 32


@dataclass(frozen=True)
class Embedder:
    """`is_model` says that transformers can load it by `name`."""

    name: str
    is_model: bool
    for_items: Embed
    for_queries: Embed

    @classmethod
    def of(cls, source: EmbedderSource, stored: dict[str, Any] | None = None) -> "Embedder":
        """With the identity that a store has `stored`, a model is run in the way that gave those vectors."""
        if isinstance(source, Embedder):
            return source
        if callable(source):
            name = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
            return cls(str(name), False, source, source)
        # Importing torch takes seconds.
        from fastweights.store.encoder import Encoder
        from fastweights.store.recipe import FIRST_RECIPE

        name = str(Path(source).resolve()) if Path(source).is_dir() else fspath(source)
        encoder, ways = Encoder(name), []
        if stored is None:
            return cls(name, True, *encoder.functions(encoder.own_recipe()))
        with suppress(InputError):
            own = encoder.own_recipe()
            # A folder may have lost the name that told us its prompts.
            ways = [encoder.functions(recipe) for recipe in (own, own.with_e5_prompts())]
        distances = {}
        for functions in (*ways, encoder.functions(FIRST_RECIPE)):
            embedder = cls(name, True, *functions)
            distances[embedder] = _distance(stored, embedder.identity)
            if distances[embedder] < 1e-3:
                break
        return min(distances, key=distances.__getitem__)

    def __call__(self, texts: list[str], query: bool = False) -> np.ndarray:
        """`[texts, dim]` in float32. Texts of like length go together, which saves padding."""
        order = np.argsort([len(text) for text in texts])
        batches = (
            [texts[i] for i in order[start : start + _BATCH]] for start in range(0, len(texts), _BATCH)
        )
        function = self.for_queries if query else self.for_items
        return np.vstack([self._batch(function, batch) for batch in batches])[np.argsort(order)]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "is_model": self.is_model, "probe": self([_PROBE])[0].tolist()}

    @cached_property
    def background(self) -> Background:
        return Background.of(self(list(UNRELATED)))

    def _batch(self, function: Embed, texts: list[str]) -> np.ndarray:
        vectors = np.asarray(function(texts), np.float32)
        if (
            vectors.ndim != 2
            or len(vectors) != len(texts)
            or not vectors.size
            or not np.isfinite(vectors).all()
        ):
            raise InputError(
                f"the embedder {printable(self.name)} gave shape {list(vectors.shape)} for {len(texts)} "
                "texts; it must give one row of finite numbers for each"
            )
        return unit(vectors)


def same_embedder(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two identities. Another runtime or precision of the same model passes."""
    return _distance(one, other) < 0.1


def _distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    a, b = np.array(one["probe"]), np.array(other["probe"])
    return float(np.linalg.norm(a - b)) if a.shape == b.shape else math.inf


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
