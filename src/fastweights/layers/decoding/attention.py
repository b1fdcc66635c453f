"""`WindowAttention` for one decoded token: its projections, around one kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweights.layers.decoding import can_fuse, is_sharded, parts
from fastweights.layers.decoding.rows import project
from fastweights.layers.rotary import frequencies, table, turns
from fastweights.ops.arrays import Array, array
from fastweights.ops.fusing import kernels


def attend(
    layer: Any, x: Tensor, history: Tensor, age: Tensor, prefix: Tensor | None, context: Tensor | None
) -> tuple[Tensor, Tensor, Tensor] | None:
    """For a real token that starts no document: y, and the state's next `history` and `age`."""
    given = [each for each in (prefix, context) if each is not None]
    size = layer.dim // layer.heads
    if (
        not can_fuse(layer._backend, x, history, *given)
        or size % kernels("vectors").LANES
        or is_sharded(layer)
    ):
        return None
    linear, token = parts(layer), array(x)
    sources = token if context is None else np.concatenate([token, array(context)], 1)
    y, history, age = kernels("attention").run(
        project(linear["query"], token),
        project(linear["key_value"], sources),
        None if prefix is None else project(linear["key_value"], array(prefix)),
        array(history),
        array(age),
        *_tables(x, layer.window_size or 0, sources.shape[1], size),
    )
    return torch.from_numpy(project(linear["output"], y)), history, age


@table
def _tables(
    dtype: torch.dtype, device: torch.device, window: int, sources: int, size: int
) -> tuple[Array, ...]:
    """The frequencies, and what turns a window's keys back by their lags. A `window` of 0 is none."""
    like = torch.empty(0, dtype=dtype, device=device)
    positions = torch.arange(1 - window, 1, device=device) if window else like.long()
    cos, sin = turns(like, positions.repeat_interleave(sources)[:, None], size)
    return array(frequencies(like, size)), array(cos), array(sin)
