"""Attention that slides: each token sees the latest `window` tokens, and its document's first.

Pretrained models park unused attention on the first token, the *sink*, and break down without it. Here it is
never seen from further than the window's edge. Keys are kept unrotated, and positions count from the oldest
key in reach. So no angle grows with the text, and a stream can be endless.

`attend` is the arithmetic for one block. `adapter/attention.py` puts it into a transformers model.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers.decoding import can_fuse
from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.fusing import kernels
from fastweights.ops.layout import Lookback, join_time, take, token_ages
from fastweights.ops.matrices import widened
from fastweights.ops.state import State, map_tensors

# A long call goes in spans of this many tokens, each with positions of its own.
SPAN = 1024
# This many queries share one list of keys. Fewer would copy more, and more would score more that is masked.
_QUERIES = 64
# Fused attention needs a head's size to be a multiple of 8, so the sink's one channel takes as many.
_SINK_CHANNELS = 8
# A share of attention is raised to this before its log is taken.
LEAST_SHARE = 1e-20


class Scoring(NamedTuple):
    """How one block scores its keys."""

    cos: Tensor  # `[positions, size]`, the model's own table of rotary positions
    sin: Tensor
    scale: float
    window: int
    own_window: int | None = None  # the base's, in this block. If it is no wider, it stays, without a sink.

    @property
    def keeps_sink(self) -> bool:
        return self.own_window is None or self.own_window > self.window

    def rotate(self, x: Tensor, positions: slice | Tensor) -> Tensor:
        """`x` `[batch, time, heads, size]` at `positions`: a slice, `[time]` or `[batch, time]`."""
        if isinstance(positions, slice):
            cos, sin = self.cos[positions], self.sin[positions]
        else:
            cos, sin = F.embedding(positions, self.cos), F.embedding(positions, self.sin)
        first, second = x.chunk(2, -1)
        return x * cos[..., None, :] + torch.cat([-second, first], -1) * sin[..., None, :]


@dataclass(frozen=True, eq=False)
class Ages(State):
    """`[batch]`, the tokens of each row's document so far."""

    tokens: Tensor

    def _rows(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, eq=False)
class Window(State):
    """One block's keys and values, unrotated. The heads of the keys come first, then those of the values."""

    latest: Tensor  # `[batch, window, 2 × heads, size]`, the oldest first
    sink: Tensor  # `[batch, 1, 2 × heads, size]`


class Places:
    """Where a call's tokens stand in their documents, which had `ages` `[batch]` tokens. All blocks share it.

    It stays on the CPU, so that no block has to wait for a GPU to learn which path it takes.
    """

    def __init__(self, ages: Tensor, time: int, mask: Tensor | None = None, reset: Tensor | None = None):
        self.ages, self.time, self.is_plain = ages.cpu(), time, mask is None and reset is None
        self._mask, self._reset = (None if x is None else x.cpu() for x in (mask, reset))
        self.after = Ages(token_ages(self.ages, time, self._mask, self._reset)[1])
        # Bounds on how many tokens of its document come before any of the call's.
        self.youngest = int(self.ages.min()) if self.is_plain else 0
        self.oldest = int(self.ages.max()) + time - 1
        self._lookbacks: dict[torch.device, Lookback] = {}

    def lookback(self, device: torch.device) -> Lookback:
        if device not in self._lookbacks:
            mask, reset = (None if x is None else x.to(device) for x in (self._mask, self._reset))
            self._lookbacks[device] = Lookback(self.ages.to(device), self.time, mask, reset)
        return self._lookbacks[device]

    def marked(self, x: HeadInputs, window: int) -> HeadInputs:
        """`x` with its `mask` and `reset`, which say where a token leaves the window. The sink never does."""
        if self.youngest > window + 1:
            return x
        lookback = self.lookback(x.q.device)
        pushes = lookback.ages > window
        if self._mask is not None:
            pushes &= lookback.compact(self._mask.to(x.q.device))
        return x._replace(mask=pushes, reset=pushes & (lookback.ages == window + 1))


def attend(
    q: Tensor, pairs: Tensor, before: Window | None, places: Places, scoring: Scoring
) -> tuple[HeadInputs, Window]:
    """Attends from each token to its window and to the sink. Returns the results, and the new state.

    `q` is `[batch, time, query heads, size]`, and `pairs` `[batch, time, 2 × heads, size]`. In those and in
    the results, each row's real tokens come first, as `Lookback.compact` leaves them. `scoring` must have
    `window + min(time, SPAN)` positions.
    """
    (batch, time), window = q.shape[:2], min(scoring.window, scoring.own_window or scoring.window)
    before = before or Window(pairs.new_zeros(batch, window, *pairs.shape[2:]), pairs[:, :1])
    if before.latest.shape[1] != window:
        raise ValueError("the cache is from a model with another window; read the text again")
    stream = torch.cat([before.latest.to(pairs.dtype), pairs], 1)
    ages, sinks = None, before.sink.to(pairs.dtype)
    if time == 1 and places.youngest and kernel_fits(q, stream, sinks, scoring, window):
        x, table = (q, stream, sinks), (scoring.cos[: window + 1], scoring.sin[: window + 1])
        x, table = map_tensors(widened, (x, table)) if q.dtype == torch.float16 else (x, table)
        settings = scoring.scale, scoring.keeps_sink, LEAST_SHARE
        output, share = kernels("heads").run_attention(*x, places.ages, table, *settings)
        return HeadInputs(q, stream[:, :1], output.to(q.dtype), share, sinks), Window(stream[:, 1:], sinks)
    if places.youngest < window:
        ages = places.lookback(q.device).ages
        starts = torch.arange(1, time + 1, device=q.device) - ages
        sinks = take(torch.cat([sinks, pairs], 1), starts.clamp(0, time))

    # The state is copied, as a view would keep the whole call's keys alive.
    if places.is_plain:
        after = Window(stream[:, time:] if time == 1 else stream[:, time:].clone(), sinks[:, -1:].clone())
    else:  # Padding follows a row's last real token, and has no sink of its own.
        tail, first = places.lookback(q.device).tail, before.sink.to(sinks.dtype)
        after = Window(tail(stream, window), tail(torch.cat([first, sinks], 1), 1))

    if places.is_plain and places.oldest < time <= window:  # A whole text that fits needs no window.
        (k, v), at = pairs.chunk(2, 2), slice(time)
        query, k, v = (y.transpose(1, 2) for y in (scoring.rotate(q, at), scoring.rotate(k, at), v))
        y = F.scaled_dot_product_attention(query, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)
        return HeadInputs(q, stream[:, :time], y.transpose(1, 2), q.new_zeros(q.shape[:3]), sinks), after
    outputs = []
    for start in range(0, time, SPAN):
        span = slice(start, start + SPAN)
        own_sinks, own_ages = (sinks, None) if ages is None else (sinks[:, span], ages[:, span])
        keys = stream[:, start : start + window + SPAN]
        outputs.append(_attend_span(q[:, span], keys, own_sinks, own_ages, scoring))
    output, share = map(join_time, zip(*outputs, strict=True))
    return HeadInputs(q, stream[:, :time], output, share, sinks), after


def kernel_fits(q: Tensor, pairs: Tensor, sink: Tensor, scoring: Scoring, furthest: int) -> bool:
    """Whether the CPU's kernels take this decoded token, and positions to `furthest`. They check no index."""
    (batch, _, query_heads, size), lines = q.shape, pairs.shape[2]
    return (
        can_fuse("auto", widened(q))
        and q.dtype == pairs.dtype == sink.dtype == scoring.cos.dtype
        and size % (2 * kernels("vectors").LANES) == 0 == 2 * query_heads % lines
        and sink.shape == (batch, 1, lines, size) == (pairs.shape[0], 1, lines, pairs.shape[3])
        and scoring.cos.shape[0] > furthest
        and scoring.cos.shape[1] == size
    )


def _attend_span(
    q: Tensor, stream: Tensor, sinks: Tensor, ages: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The output, and the sink's log share. `ages` is None if every token's window is full.

    The sink stands at another position for each query, so it cannot be an ordinary key. Its score goes into
    an extra channel of the query, which one extra key picks out. That key's value is 1 in the same channel,
    so the fused kernel also returns the sink's share.
    """
    (batch, time, _, size), rotate = q.shape, scoring.rotate
    window, heads = stream.shape[1] - time, stream.shape[2] // 2
    (k, v), (sink_k, sink_v) = stream.chunk(2, 2), sinks.chunk(2, 2)
    at = slice(time) if ages is None else torch.arange(time, device=q.device) + (window - ages).clamp(min=0)
    q = rotate(q, slice(window, window + time)).unflatten(2, (heads, -1))
    sink_score = torch.linalg.vecdot(q, rotate(sink_k.expand(-1, time, -1, -1), at)[:, :, :, None])

    width = min(time, _QUERIES)
    spare, wide = -time % width, size + _SINK_CHANNELS
    q = F.pad(torch.cat([q, sink_score[..., None]], -1), (0, _SINK_CHANNELS - 1, 0, 0, 0, 0, 0, spare))
    # The heads that share their keys are taken as further queries of one head.
    q = q.view(-1, width, *q.shape[2:]).permute(0, 2, 3, 1, 4).flatten(2, 3)
    # The oldest pair is in no query's window, so its row becomes the extra key, for every block.
    pairs = F.pad(torch.cat([rotate(k, slice(window + time)), v], 2)[:, 1:], (0, _SINK_CHANNELS, 0, 0, 1, 0))
    pairs[:, 0, :, size] = 1
    rows, distance = _blocks(time, width, window, q.device)
    k, v = pairs.index_select(1, rows).view(len(q), -1, 2 * heads, wide).transpose(1, 2).chunk(2, 1)

    reach = window if ages is None else F.pad(ages, (0, spare)).view(-1, 1, width, 1).clamp(max=window)
    visible = (distance >= 0) & (distance < reach)
    visible[..., :1] = scoring.keeps_sink or reach < window
    visible = visible.repeat(1, 1, q.shape[2] // width, 1)
    y = F.scaled_dot_product_attention(q, k, v, visible, scale=scoring.scale)

    y = y.unflatten(2, (-1, width)).permute(0, 3, 1, 2, 4).reshape(batch, time + spare, heads, -1, wide)
    y, share, _ = y[:, :time].split([size, 1, _SINK_CHANNELS - 1], -1)
    output = torch.addcmul(y, share, sink_v[:, :, :, None]).flatten(2, 3)
    least = 1e-7 if share.dtype == torch.float16 else LEAST_SHARE
    return output, widened(share.flatten(2)).clamp(min=least).log()


@lru_cache(16)
@torch.inference_mode(False)
def _blocks(time: int, width: int, window: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows of the stream that each block of queries takes, and their distances `[width, keys]`."""
    keys = torch.arange(window + width, device=device)
    rows = (torch.arange(0, time, width, device=device)[:, None] + keys).clamp(max=window + time - 1)
    rows[:, 0] = 0
    return rows.flatten(), keys[window:, None] - keys
