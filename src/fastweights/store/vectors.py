"""Unit vectors, and the short hashes of them that find near neighbours quickly."""

from functools import cache

import numpy as np

SKETCH_WORDS = 4  # of 64 bits each


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def sketches(vectors: np.ndarray) -> np.ndarray:
    """`[vectors, SKETCH_WORDS]`: a 256-bit SimHash of each of `vectors` `[vectors, dim]`.

    Each bit says on which side of a random hyperplane the vector lies. Two vectors at an angle θ differ in
    about θ/π of their bits, so sketches find near neighbours without reading every vector.
    """
    # `optimize` hands the product to BLAS, whose threads pay only for many rows.
    sides = np.einsum("nd,bd->nb", vectors, _planes(vectors.shape[1]), optimize=len(vectors) > 1000) > 0
    return np.ascontiguousarray(np.packbits(sides, axis=1)).view(np.uint64)


def sketch_distances(sketched: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """`[items]`: in how many bits each row of `sketched` differs from the sketch of `vector` `[dim]`."""
    total = np.zeros(len(sketched), np.int16)
    for column, word in zip(sketched.T, sketches(vector[None])[0], strict=True):
        total += np.bitwise_count(column ^ word)
    return total


@cache
def _planes(dim: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((64 * SKETCH_WORDS, dim), np.float32)
