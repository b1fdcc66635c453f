"""Texts as unit vectors, and knowing one embedder from another."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from fastweights._errors import InputError

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EmbedderSource = str | PathLike[str] | Callable[[list[str]], Any]

# A name says little: functions share them, and folders move. So a store keeps this text's vector.
_PROBE = "The keeper of the lighthouse ordered 12 barrels of oil on Monday."
_BATCH = 32


@dataclass(frozen=True)
class Embedder:
    """`is_model` says that transformers can load it by `name`."""

    name: str
    is_model: bool
    function: Callable[[list[str]], Any]

    @classmethod
    def of(cls, source: EmbedderSource) -> "Embedder":
        if callable(source):
            name = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
            return cls(str(name), False, source)
        from fastweights.store._encoder import mean_pooled  # Importing torch takes seconds.

        name = str(Path(source).resolve()) if Path(source).is_dir() else fspath(source)
        return cls(name, True, mean_pooled(name))

    def __call__(self, texts: list[str]) -> np.ndarray:
        """`[texts, dim]` in float32. Texts of like length go together, which saves padding."""
        order = np.argsort([len(text) for text in texts])
        batches = (order[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        return np.vstack([self._batch([texts[i] for i in batch]) for batch in batches])[np.argsort(order)]

    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "is_model": self.is_model, "probe": self([_PROBE])[0].tolist()}

    def _batch(self, texts: list[str]) -> np.ndarray:
        vectors = np.asarray(self.function(texts), np.float32)
        if (
            vectors.ndim != 2
            or len(vectors) != len(texts)
            or not vectors.size
            or not np.isfinite(vectors).all()
        ):
            raise InputError(
                f"the embedder {self.name} gave shape {list(vectors.shape)} for {len(texts)} texts; it must "
                "give one row of finite numbers for each"
            )
        return unit(vectors)


def same_embedder(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two identities. Another runtime or precision of the same model passes."""
    a, b = np.array(one["probe"]), np.array(other["probe"])
    return a.shape == b.shape and bool(np.linalg.norm(a - b) < 0.1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
