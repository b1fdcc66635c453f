"""Texts as unit vectors, by a Hugging Face encoder or a caller's function. Only `automodel` needs torch."""

from fastweights.store.embedding.embedder import (
    DEFAULT_EMBEDDER,
    Background,
    Embed,
    Embedder,
    EmbedderSource,
    same_embedder,
    unit,
)

__all__ = ["DEFAULT_EMBEDDER", "Background", "Embed", "Embedder", "EmbedderSource", "same_embedder", "unit"]
