"""A few bits for each vector, which find its near neighbours without a pass over every vector.

A bit is the vector's side of a random plane. Two vectors at an angle θ differ in about θ/π of their bits.
"""

from functools import cache

import numpy as np

WORDS = 4  # of 64 bits


def sketches(vectors: np.ndarray) -> np.ndarray:
    """`[vectors, WORDS]` for `[vectors, dim]`."""
    # BLAS's threads would fight with torch's, so it only gets a whole tenant's vectors.
    sides = np.einsum("nd,bd->nb", vectors, _planes(vectors.shape[1]), optimize=len(vectors) > 1000) > 0
    return np.ascontiguousarray(np.packbits(sides, axis=1)).view(np.uint64)


def distances(sketched: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """`[items]`: in how many bits each row of `sketched` differs from the sketch of `vector` `[dim]`."""
    total = np.zeros(len(sketched), np.int16)
    for column, word in zip(sketched.T, sketches(vector[None])[0], strict=True):
        total += np.bitwise_count(column ^ word)
    return total


@cache
def _planes(dim: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((64 * WORDS, dim), np.float32)
