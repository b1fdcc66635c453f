"""A decoded token's small operations, on arrays.

A function that is given a module uses a kernel only if the module is a plain one. Otherwise it calls the
module, so hooks, adapters, quantisation and offloading apply.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.decoding import TYPES, Array, address, array, parameters
from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops.fusing import kernels

# torch's matrix product is the faster with more rows. With several threads, it is so for more weights too,
# and for more multiplications.
MOST_ROWS, _MOST_WEIGHTS, _MOST_MULTIPLICATIONS = 12, 2**17, 2**20


def project(linear: Any, x: Array) -> Array:
    """`linear(x)`."""
    own = parameters(linear, nn.Linear)
    if "bias" not in own:
        return _call(linear, x)
    weight, bias, dtype = own.get("weight"), own["bias"], TYPES[x.dtype]
    count, width = linear.out_features, x.shape[-1]
    weight_at, bias_at = address(weight, dtype, (count, width)), address(bias, dtype, (count,))
    if weight is None or not weight_at or not (bias_at or bias is None):
        return _call(linear, x)
    is_large = count * width > _MOST_WEIGHTS or count * x.size > _MOST_MULTIPLICATIONS
    if x.size > MOST_ROWS * width or (is_large and torch.get_num_threads() > 1):
        return F.linear(torch.from_numpy(x), weight, bias).numpy()
    y = np.empty((*x.shape[:-1], count), x.dtype)
    kernels("rows").project(y.reshape(-1, count), x.reshape(-1, width), weight_at, bias_at)
    return y


def normed(norm: nn.Module, x: Array) -> Array:
    """`norm(x)`."""
    weight_at = address(parameters(norm, RMSNorm).get("weight"), TYPES[x.dtype], x.shape[-1:])
    return rms_normed(x, weight_at) if weight_at else _call(norm, x)


def rms_normed(x: Array, weight_at: int) -> Array:
    """What `RMSNorm` gives with the weight at this address. 0 stands for a weight of ones."""
    y, width = np.empty(x.shape, x.dtype), x.shape[-1]
    kernels("rows").rms_norm(
        0, x.size // width, y.reshape(-1, width), x.reshape(-1, width), weight_at, EPSILON
    )
    return y


def swiglu(x: Array) -> Array:
    """SiLU of the first half of the last dimension, times the second."""
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty((len(rows), rows.shape[1] // 2), x.dtype)
    kernels("rows").swiglu(0, len(y), y, rows)
    return y.reshape(*x.shape[:-1], y.shape[1])


def convolution_at(
    convolution: Any, history: Tensor | None, dtype: torch.dtype, rows: int, channels: int
) -> tuple[int, int] | None:
    """The addresses of its weights and its `history`, if the kernels take them for a token of these sizes."""
    if not (own := parameters(convolution, CausalConvolution)) or channels % kernels("vectors").LANES:
        return None
    weight_at = address(own.get("weight"), dtype, (convolution.reach + 1, channels))
    history_at = address(history, dtype, (rows, convolution.reach, channels))
    return (weight_at, history_at) if weight_at and history_at else None


def begin_convolution(convolution: Any, x: Array, at: tuple[int, int]) -> Any:
    """The kernels' `Convolution`, with room for the next history."""
    rows, _, channels = x.shape
    return kernels("step").Convolution(x, *at, np.empty((rows, convolution.reach, channels), x.dtype))


def convolve(
    convolution: nn.Module, x: Tensor, history: Tensor | None, heads: int
) -> tuple[Tensor, Tensor] | None:
    """`functional.convolved`, or None if the kernel does not fit."""
    rows, _, channels = x.shape
    at = convolution_at(convolution, history, x.dtype, rows, channels)
    if at is None or channels % (heads * kernels("vectors").LANES):
        return None
    begun = begin_convolution(convolution, array(x), at)
    y = np.empty((rows, 1, heads, channels // heads), begun.x.dtype)
    kernels("step").convolve.run(rows * heads, 0, begun, EPSILON, y)
    return torch.from_numpy(y), torch.from_numpy(begun.new_history)


def _call(module: nn.Module, x: Array) -> Array:
    return array(module(torch.from_numpy(x)).to(TYPES[x.dtype]))
