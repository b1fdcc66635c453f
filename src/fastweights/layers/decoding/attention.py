"""`WindowAttention` for one decoded token: its projections, around one kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastweights.layers.decoding import can_fuse, is_plain, is_sharded, parts
from fastweights.layers.decoding.rows import MOST_ROWS, project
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
        *_keys_and_values(linear["key_value"], sources, None if prefix is None else array(prefix)),
        array(history),
        array(age),
        *_tables(x, layer.window_size or 0, sources.shape[1], size),
    )
    return torch.from_numpy(project(linear["output"], y)), history, age


def _keys_and_values(linear: nn.Module, sources: Array, prefix: Array | None) -> tuple[Array, Array | None]:
    """Those of `sources` `[batch, sources, dim]`, and of `prefix` `[tokens, dim]`."""
    if prefix is None:
        return project(linear, sources), None
    batch, count, dim = sources.shape
    if (
        batch * count + len(prefix) > MOST_ROWS
        or prefix.shape[1:] != (dim,)
        or not is_plain(linear, nn.Linear)
    ):
        return project(linear, sources), project(linear, prefix)
    both = project(linear, np.concatenate([sources.reshape(-1, dim), prefix]))  # one pass over the weights
    return both[: batch * count].reshape(batch, count, both.shape[1]), both[batch * count :]


@table
def _tables(
    dtype: torch.dtype, device: torch.device, window: int, sources: int, size: int
) -> tuple[Array, ...]:
    """The frequencies, and what turns a window's keys back by their lags. A `window` of 0 is none."""
    like = torch.empty(0, dtype=dtype, device=device)
    positions = torch.arange(1 - window, 1, device=device) if window else like.long()
    cos, sin = turns(like, positions.repeat_interleave(sources)[:, None], size)
    return array(frequencies(like, size)), array(cos), array(sin)
