"""`ContinuumMemory` for one decoded token: one kernel reads all of its levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastweights.layers.decoding import address, array, can_fuse, parameters, parts
from fastweights.layers.decoding.rows import project, rms_normed
from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops.continuum import LevelState, Waiting
from fastweights.ops.fusing import kernels

# The kernel gives a row to one thread. For a larger matrix, it pays to let torch share that row out.
_MOST_WEIGHTS = 2**19


def read_levels(
    layer: Any, x: Tensor, states: Sequence[LevelState], target: Tensor, strength: Tensor | None
) -> tuple[Tensor, list[Waiting]] | None:
    """For a real token that starts no document: what the levels add, and what each one has yet to learn."""
    if not can_fuse(layer.backend, x, target, *([] if strength is None else [strength])):
        return None
    (rows, _, dim), dtype, hidden = x.shape, x.dtype, states[0].weights[0].shape[-1]
    if dim * hidden > _MOST_WEIGHTS and rows < torch.get_num_threads():
        return None
    levels, token, mlps = [], array(x), parts(layer)["levels"]
    shapes = (dim,), (1, dim), (1,), (rows, dim, hidden), (rows, hidden, dim)
    for mlp, state in zip(mlps, states, strict=True):
        rate, norm = parameters(parts(mlp)["rate"], nn.Linear), parameters(parts(mlp)["norm"], RMSNorm)
        tensors = norm.get("weight"), rate.get("weight"), rate.get("bias"), *state.weights
        levels.append([address(each, dtype, shape) for each, shape in zip(tensors, shapes, strict=True)])
    independent = layer.form == "independent"
    shares_at = address(layer._parameters.get("shares"), dtype, (len(levels),))
    if not all(map(all, levels)) or (independent and not shares_at):
        return None

    value = torch.from_numpy(project(parts(layer)["target"], rms_normed(array(target), 0)))
    y, keys = np.zeros(token.shape, token.dtype), np.empty((len(levels), *token.shape), token.dtype)
    lr = np.array([[[[mlp.max_lr]]] * rows for mlp in mlps], token.dtype)
    if strength is not None:
        lr *= array(strength)[..., None]
    work = kernels("rows").STREAMED * 2 * keys.size * hidden
    arguments = token, np.array(levels, np.int64), hidden, shares_at, EPSILON, y, keys, lr
    kernels("continuum").read_levels.run(rows, work, *arguments)
    waiting = [Waiting(torch.from_numpy(keys[i]), value, torch.from_numpy(lr[i])) for i in range(len(levels))]
    return torch.from_numpy(y), waiting
