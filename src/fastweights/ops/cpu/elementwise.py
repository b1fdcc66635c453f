"""Sums, activations and lengths of arrays of any shape, which fill whole vectors.

Of two arrays, the second says how many numbers take part. The first may be longer.
"""

import math
from typing import Any

import numpy as np

from fastweights.ops.cpu.vectors import Array, every, exp, jit, load, store, total, zeros


@jit
def clear(target: Array) -> None:
    for at in every(target):
        store(target, at, zeros(target))


@jit
def copy(target: Array, source: Array) -> None:
    for at in every(source):
        store(target, at, load(source, at))


@jit
def add(target: Array, source: Array, factor: float) -> None:
    """target += factor × source."""
    for at in every(source):
        store(target, at, load(target, at) + factor * load(source, at))


@jit
def scale(target: Array, source: Array, factor: float) -> None:
    """target = factor × source."""
    for at in every(source):
        store(target, at, factor * load(source, at))


@jit
def dot(a: Array, b: Array) -> float:
    sums = zeros(b)
    for at in every(b):
        sums += load(a, at) * load(b, at)
    return total(sums)


@jit
def normalize(x: Array, epsilon: float) -> float:
    """Scales `x` to unit length. Returns the factor."""
    factor = 1 / math.sqrt(dot(x, x) + epsilon)
    scale(x, x, factor)
    return factor


@jit
def normalize_backward(d: Array, normalized: Array, factor: float) -> None:
    """Turns the result's gradient into the input's, in place."""
    along = dot(d, normalized)
    for at in every(normalized):
        store(d, at, factor * (load(d, at) - along * load(normalized, at)))


@jit
def silu(z: Any) -> tuple[Any, Any, Any]:
    """A vector's SiLU, and its first two derivatives. The compiler drops those that go unused."""
    sigmoid = 1 / (1 + exp(0 - z))
    value = z * sigmoid
    slope = sigmoid + (1 - sigmoid) * value
    return value, slope, (1 - sigmoid) * (2 * slope - value)


@jit
def activate(target: Array, z: Array) -> None:
    """target = SiLU(z)."""
    for at in every(z):
        store(target, at, silu(load(z, at))[0])


@jit
def times_slope(target: Array, source: Array, z: Array) -> None:
    """target = source ∘ SiLU′(z)."""
    for at in every(z):
        store(target, at, load(source, at) * silu(load(z, at))[1])


# These three take single numbers.


@jit
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@jit
def softplus(x: float) -> float:
    return x if x > 20 else math.log1p(math.exp(x))  # as torch's does


@jit
def write_strength(logit: float, dead_zone: float) -> float:
    return np.maximum(sigmoid(logit) - dead_zone, 0) / (1 - dead_zone)  # NaN stays NaN
