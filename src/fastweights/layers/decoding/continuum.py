"""`ContinuumMemory` for one decoded token: one kernel reads all of its levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastweights.layers.decoding import can_fuse, parameters, parts
from fastweights.layers.decoding.rows import project, rms_normed
from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops.arrays import address, array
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
    levels, max_lr = [], []
    for mlp, state in zip(parts(layer)["levels"], states, strict=True):
        rate = parameters(parts(mlp)["rate"], nn.Linear)
        levels.append(
            (
                address(parameters(parts(mlp)["norm"], RMSNorm).get("weight"), dtype, (dim,)),
                address(rate.get("weight"), dtype, (1, dim)),
                address(rate.get("bias"), dtype, (1,)),
                address(state.weights[0], dtype, (rows, dim, hidden)),
                address(state.weights[1], dtype, (rows, hidden, dim)),
            )
        )
        max_lr.append(mlp.max_lr)
    independent = layer.form == "independent"
    shares_at = address(layer._parameters.get("shares"), dtype, (len(levels),))
    if not all(map(all, levels)) or (independent and not shares_at):
        return None

    value = torch.from_numpy(project(parts(layer)["target"], rms_normed(array(target), 0)))
    token = array(x)
    scale = np.ones((rows, 1), token.dtype) if strength is None else array(strength)
    y, keys, lr = kernels("continuum").run(token, levels, max_lr, hidden, shares_at, scale, EPSILON)
    waiting = [Waiting(torch.from_numpy(keys[i]), value, torch.from_numpy(lr[i])) for i in range(len(levels))]
    return torch.from_numpy(y), waiting
