"""Texts as unit vectors, by a Hugging Face encoder or a caller's function. Only `automodel` needs torch."""

from fastweights.store.embedding.embedder import DEFAULT_EMBEDDER, Embedder, EmbedderSource, same_embedder

__all__ = ["DEFAULT_EMBEDDER", "Embedder", "EmbedderSource", "same_embedder"]
