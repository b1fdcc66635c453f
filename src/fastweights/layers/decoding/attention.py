"""`WindowAttention` for one decoded token: its projections, around one kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastweights.layers.decoding import Array, array, can_fuse, is_plain, is_sharded, parts
from fastweights.layers.decoding.rows import MOST_ROWS, project
from fastweights.layers.rotary import frequencies, table, turns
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
    q = project(linear["query"], token)
    new, persistent = _keys_and_values(
        linear["key_value"], sources, None if prefix is None else array(prefix)
    )

    (batch, count, dim), heads, window = sources.shape, layer.heads, layer.window_size or 0
    tokens, line = window or history.shape[1], (2 * heads, size)
    shapes = q.shape, new.shape, persistent.shape[1:], age.shape, history.shape
    needed = (
        (batch, 1, dim),
        (batch, count, 2 * dim),
        (2 * dim,),
        (batch,),
        (batch, tokens, count, 2, heads, size),
    )
    if shapes != needed or dim != layer.dim:
        raise ValueError(  # The kernel checks no index.
            f"the state, {list(history.shape)}, does not fit this token's keys and values, "
            f"{list(new.shape)}; pass a context to every call of a stream, or to none"
        )
    kernel, ages, after = (
        kernels("attention"),
        array(age),
        history.new_empty(batch, window or tokens + 1, *history.shape[2:]),
    )
    lines = (
        new.reshape(batch, count, *line),
        persistent.reshape(-1, *line),
        array(history).reshape(batch, tokens * count, *line),
    )
    inputs = kernel.Token(q.reshape(batch, heads, size), *lines, ages, *_tables(x, window, count, size))
    y, stream = np.empty_like(inputs.q), after.numpy().reshape(batch, -1, *line)
    kernel.attend.run(batch * heads, 2 * stream.size, inputs, stream, y)
    return torch.from_numpy(project(linear["output"], y.reshape(q.shape))), after, torch.from_numpy(ages + 1)


def _keys_and_values(linear: nn.Module, sources: Array, prefix: Array | None) -> tuple[Array, Array]:
    """Those of `sources` `[batch, sources, dim]`, and of `prefix` `[tokens, dim]`."""
    if prefix is None:
        new = project(linear, sources)
        return new, new[0, :0]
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
