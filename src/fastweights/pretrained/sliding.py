"""Attention that slides: each token sees the latest `window` tokens, and its document's first.

Pretrained models park unused attention on the first token, the *sink*, and break down without it. Here it is
never seen from further than the window's edge. Keys are kept unrotated, and positions count from the oldest
key in reach. So no angle grows with the text, and a stream can be endless.

`attend` is the arithmetic for one block. `adapter/attention.py` puts it into a transformers model.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers.decoding import can_fuse
from fastweights.ops.fusing import kernels
from fastweights.ops.layout import Lookback, join_time, take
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


class Rotation:
    """Llama's rotary positions, from a model's own table: `cos` and `sin`, `[positions, size]`."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.cos, self.sin = cos, sin

    def __call__(self, x: Tensor, positions: slice | Tensor) -> Tensor:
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
    """Where the tokens of one call stand in their documents. All blocks share it.

    It stays on the CPU, so that no block has to wait for a GPU to learn which path it takes.
    """

    def __init__(self, before: Ages, time: int, mask: Tensor | None, reset: Tensor | None) -> None:
        self.ages = before.tokens.cpu()
        self._mask, self._reset = (None if x is None else x.cpu() for x in (mask, reset))
        self.time, self.is_plain = time, mask is None and reset is None
        self._lookbacks: dict[torch.device, Lookback] = {}

    @classmethod
    def of_first(cls, batch: int, time: int) -> "Places":
        """For rows that each start a document, without padding."""
        return cls(Ages(torch.zeros(batch, dtype=torch.long)), time, None, None)

    def lookback(self, device: torch.device) -> Lookback:
        if device not in self._lookbacks:
            mask, reset = (None if x is None else x.to(device) for x in (self._mask, self._reset))
            self._lookbacks[device] = Lookback(self.ages.to(device), self.time, mask, reset)
        return self._lookbacks[device]

    @cached_property
    def after(self) -> Ages:
        return Ages(self.ages + self.time if self.is_plain else self.lookback(_CPU).end_age)

    @cached_property
    def youngest(self) -> int:
        """No token has fewer tokens of its document before it."""
        return int(self.ages.min()) if self.is_plain else 0

    @cached_property
    def oldest(self) -> int:
        """No token has more."""
        return int(self.ages.max()) + self.time - 1

    @cached_property
    def is_first(self) -> bool:
        """Whether each row is the start of one document, without padding."""
        return self.is_plain and not self.ages.any()

    def beyond(self, window: int, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """The compacted tokens that push one out of the window, and each document's first such token.

        Both are `[batch, time]`, or None for all and for none. The sink never leaves.
        """
        if self.youngest > window + 1:
            return None, None
        lookback, mask = self.lookback(device), self._mask
        pushes = lookback.ages > window
        if mask is not None:
            pushes &= lookback.compact(mask.to(device))
        return pushes, pushes & (lookback.ages == window + 1)


_CPU = torch.device("cpu")


class Attended(NamedTuple):
    """The results of `attend`. Each row's real tokens come first, as `Lookback.compact` leaves them."""

    output: Tensor  # `[batch, time, query heads, size]`
    sink_share: Tensor  # `[batch, time, query heads]`, the log of the sink's share of the attention
    leaving: Tensor  # `[batch, time, 2 × heads, size]`, the pair that each token pushes out of the window
    sinks: Tensor  # `[batch, time or 1, 2 × heads, size]`, each token's
    window: Window


def attend(
    q: Tensor,
    pairs: Tensor,
    before: Window | None,
    places: Places,
    rotate: Rotation,
    *,
    window: int,
    scale: float,
    keeps_sink: bool = True,
) -> Attended:
    """Attends from each token to its window and to the sink.

    Args:
        q: `[batch, time, query heads, size]`, unrotated and compacted.
        pairs: `[batch, time, 2 × heads, size]`, the keys and then the values, likewise.
        rotate: takes positions below `window + min(time, SPAN)`.
        keeps_sink: if False, the first token leaves the window like any other.
    """
    batch, time = q.shape[:2]
    if before is None:
        before = Window(pairs.new_zeros(batch, window, *pairs.shape[2:]), pairs[:, :1])
    stream = torch.cat([before.latest.to(pairs.dtype), pairs], 1)
    ages, sinks = None, before.sink.to(pairs.dtype)
    if time == 1 and places.youngest and kernel_fits(q, stream, sinks, rotate, stream.shape[1] - 1):
        x, table = (q, stream, sinks), (rotate.cos, rotate.sin)
        if q.dtype == torch.float16:
            x, table = map_tensors(widened, (x, (rotate.cos[: window + 1], rotate.sin[: window + 1])))
        output, share = kernels("heads").run_attention(*x, places.ages, table, scale, keeps_sink, LEAST_SHARE)
        after = Window(stream[:, 1:], sinks)
        return Attended(output.to(q.dtype), share, stream[:, :1], sinks, after)
    if places.youngest < window:
        ages = places.lookback(q.device).ages
        starts = torch.arange(1, time + 1, device=q.device) - ages
        sinks = take(torch.cat([sinks, pairs], 1), starts.clamp(0, time))
    after = _moved_on(stream, before, sinks, places)

    if places.is_first and time <= window:
        output = _as_the_base(q, pairs, rotate, scale)
        return Attended(output, q.new_zeros(q.shape[:3]), stream[:, :time], sinks, after)
    outputs = []
    for start in range(0, time, SPAN):
        span = slice(start, start + SPAN)
        own_sinks, own_ages = (sinks, None) if ages is None else (sinks[:, span], ages[:, span])
        keys = stream[:, start : start + window + SPAN]
        outputs.append(_attend_span(q[:, span], keys, own_sinks, own_ages, rotate, scale, keeps_sink))
    output, share = (join_time(list(parts)) for parts in zip(*outputs, strict=True))
    return Attended(output, share, stream[:, :time], sinks, after)


def kernel_fits(q: Tensor, pairs: Tensor, sink: Tensor, rotate: Rotation, furthest: int) -> bool:
    """Whether the CPU's kernels take this decoded token, and positions to `furthest`. They check no index."""
    (batch, _, query_heads, size), lines = q.shape, pairs.shape[2]
    return (
        can_fuse("auto", widened(q))
        and q.dtype == pairs.dtype == sink.dtype == rotate.cos.dtype == rotate.sin.dtype
        and size % (2 * kernels("vectors").LANES) == 0 == 2 * query_heads % lines
        and sink.shape == (batch, 1, lines, size) == (pairs.shape[0], 1, lines, pairs.shape[3])
        and rotate.cos.shape == rotate.sin.shape
        and rotate.cos.shape[1] == size
        and rotate.cos.shape[0] > furthest
    )


def _logarithm(share: Tensor) -> Tensor:
    return widened(share).clamp(min=1e-7 if share.dtype == torch.float16 else LEAST_SHARE).log()


def _moved_on(stream: Tensor, before: Window, sinks: Tensor, places: Places) -> Window:
    """The state after the call. It is copied, as a view would keep the whole call's keys alive."""
    window = before.latest.shape[1]
    if places.is_plain:
        latest = stream[:, -window:]
        return Window(latest if places.time == 1 else latest.clone(), sinks[:, -1:].clone())
    # Padding follows a row's last real token, and has no sink of its own.
    lookback = places.lookback(stream.device)
    sinks = torch.cat([before.sink.to(sinks.dtype), sinks], 1)
    return Window(lookback.tail(stream, window), lookback.tail(sinks, 1))


def _as_the_base(q: Tensor, pairs: Tensor, rotate: Rotation, scale: float) -> Tensor:
    """Plain causal attention, for a text that fits in the window."""
    (k, v), positions = pairs.chunk(2, 2), slice(q.shape[1])
    q, k, v = (x.transpose(1, 2) for x in (rotate(q, positions), rotate(k, positions), v))
    output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)


def _attend_span(
    q: Tensor,
    stream: Tensor,
    sinks: Tensor,
    ages: Tensor | None,
    rotate: Rotation,
    scale: float,
    keeps_sink: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the sink's log share. `ages` is None if every token's window is full.

    The sink stands at another position for each query, so it cannot be an ordinary key. Its score goes into
    an extra channel of the query, which one extra key picks out. That key's value is 1 in the same channel,
    so the fused kernel also returns the sink's share.
    """
    batch, time, _, size = q.shape
    window, heads = stream.shape[1] - time, stream.shape[2] // 2
    (k, v), (sink_k, sink_v) = stream.chunk(2, 2), sinks.chunk(2, 2)
    sink_at: slice | Tensor = slice(time)
    if ages is not None:
        sink_at = torch.arange(time, device=q.device) + (window - ages).clamp(min=0)
    q = rotate(q, slice(window, window + time)).unflatten(2, (heads, -1))
    sink_score = torch.linalg.vecdot(q, rotate(sink_k.expand(-1, time, -1, -1), sink_at)[:, :, :, None])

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
    visible[..., :1] = keeps_sink or reach < window
    visible = visible.repeat(1, 1, q.shape[2] // width, 1)
    y = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)

    y = y.unflatten(2, (-1, width)).permute(0, 3, 1, 2, 4).reshape(batch, time + spare, heads, -1, wide)
    y, share, _ = y[:, :time].split([size, 1, _SINK_CHANNELS - 1], -1)
    output = torch.addcmul(y, share, sink_v[:, :, :, None]).flatten(2, 3)
    return output, _logarithm(share.flatten(2))


@lru_cache(16)
@torch.inference_mode(False)
def _blocks(time: int, width: int, window: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows of the stream that each block of queries takes, and their distances `[width, keys]`."""
    keys = torch.arange(window + width, device=device)
    rows = (torch.arange(0, time, width, device=device)[:, None] + keys).clamp(max=window + time - 1)
    rows[:, 0] = 0
    return rows.flatten(), keys[window:, None] - keys
