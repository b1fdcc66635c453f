"""Short-term memory: sliding-window attention, and the persistent tokens that it always sees."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check
from fastweights.layers.base import Flags, Level, checked_call, head_size_of
from fastweights.layers.decoding import attention as decoding
from fastweights.layers.functional import FollowsBackend, project
from fastweights.layers.rotary import Turns, rotate, still_channels, table, turns
from fastweights.ops import fusing
from fastweights.ops.layout import Lookback, latest, lengths, none_of, spoil, zero_padding
from fastweights.ops.state import State, state_dtype


class PersistentMemory(nn.Module):
    """Learned, input-independent tokens. Calling it gives them, `[tokens, dim]`, for `prefix=`."""

    def __init__(self, dim: int, tokens: int) -> None:
        super().__init__()
        check(Size, dim=dim, tokens=tokens)
        self.tokens = nn.Parameter(torch.empty(tokens, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.tokens)

    def forward(self) -> Tensor:
        return self.tokens


@dataclass(frozen=True, eq=False)
class AttentionState(State):
    """What `WindowAttention` carries between calls."""

    # [batch, tokens, sources, key and value, heads, head_dim], zero before the document. A window's keys
    # are not rotated, as their angles would grow without bound. Without a window, each is rotated by its age.
    _history: Tensor
    _age: Tensor  # [batch]: tokens of the current document so far
    _owner: str

    def _rows(self) -> int:
        return self._age.shape[0]


class WindowAttention(FollowsBackend):
    """Causal attention with rotary positions, at a cost of O(time × window).

    Args:
        dim: the size of the input and the output.
        heads: attention heads, each of size `dim / heads`.
        window_size: tokens that each token sees, itself included. None is the whole document.
    """

    def __init__(self, dim: int, heads: int, window_size: int | None) -> None:
        super().__init__()
        self.head_size = head_size_of(dim, heads)
        check(Size | None, window_size=window_size)
        self.dim, self.heads, self.window_size = dim, heads, window_size
        self.query = nn.Linear(dim, dim, bias=False)
        self.key_value = nn.Linear(dim, 2 * dim, bias=False)
        self.output = nn.Linear(dim, dim, bias=False)
        self._description = f"{dim=}, {heads=}, {window_size=}"

    def extra_repr(self) -> str:
        return self._description

    def memory_levels(self) -> list[Level]:
        """Attention is the level that keeps its pairs whole. See `describe_levels`."""
        reach = "every token" if self.window_size is None else f"the last {self.window_size} tokens"
        return [Level("keys and values", 0, f"nothing: it keeps {reach}", "kernel regression")]

    def forward(
        self,
        x: Tensor,
        state: AttentionState | None = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        prefix: Tensor | None = None,
        context: Tensor | None = None,
    ) -> tuple[Tensor, AttentionState]:
        """Attends from each token to its window.

        Args:
            x: `[batch, time, dim]`.
            state, mask, reset: as in `NeuralMemory`.
            prefix: `[tokens, dim]`, seen by every token of this call, wherever it stands.
            context: `[batch, time, dim]`, a companion for each token, seen whenever that token is.

        Returns:
            y `[batch, time, dim]`, and the state after the last token.
        """
        mask, reset = checked_call(self, x, state, mask, reset)
        batch, time, _ = x.shape
        if state is not None and time == 1 and batch:
            if mask is reset is None and (
                stepped := decoding.attend(self, x, state._history, state._age, prefix, context)
            ):
                return stepped[0], AttentionState(*stepped[1:], self._description)
            return self._step(x, state, mask, reset, prefix, context)
        age = torch.zeros(batch, dtype=torch.long, device=x.device) if state is None else state._age
        lookback = Lookback(age, time, mask, reset)

        sources = x[:, :, None] if context is None else torch.stack([x, context], 2)
        sources = lookback.compact(zero_padding(sources, mask))
        q = project(self.query, sources[:, :, 0], self._backend).unflatten(-1, (self.heads, -1))
        stream = self._split(project(self.key_value, sources, self._backend))
        afresh = state is None and reset is None
        if self.window_size is None:
            positions = torch.arange(time, device=x.device) if afresh else lookback.ages
            q, stream = _rotate_by_age(q, stream, positions)
        if state is not None:
            stream = torch.cat([state._history.to(stream.dtype), stream], 1)
        persistent = self._split(self.key_value(x.new_empty(0, self.dim) if prefix is None else prefix))

        window = self.window_size or stream.shape[1]
        ages = None if afresh and context is None and time <= window else lookback.ages
        bad = ~lengths(stream.flatten(2)).isfinite()
        attend = _attend_by_kernel if self._fits_kernel(q, stream, persistent) else _attend
        if not time:
            y = q
        elif none_of(bad):
            y = attend(q, stream, persistent, ages, self.window_size)
        else:
            y = attend(q, zero_padding(stream, ~bad), persistent, ages, self.window_size)
            times = torch.arange(stream.shape[1] - time, stream.shape[1], device=x.device)
            y = spoil(y, latest(bad)[:, -time:] >= times - lookback.ages.clamp(max=window - 1))
        y = zero_padding(lookback.restore(project(self.output, y.flatten(2), self._backend)), mask)
        return y, self._state(lookback.tail(stream, window), lookback.end_age)

    def _step(
        self, x: Tensor, state: Any, mask: Flags, reset: Flags, prefix: Tensor | None, context: Tensor | None
    ) -> tuple[Tensor, AttentionState]:
        """`forward` for one token, in few operations."""
        x = zero_padding(x, mask)
        q = self.query(x)
        new = self.key_value(x if context is None else torch.cat([x, zero_padding(context, mask)], 1))
        persistent = None if prefix is None else self.key_value(prefix)
        history, age = state._history.to(q.dtype), state._age
        if reset is not None:
            goes_on = ~reset[:, 0]
            history, age = zero_padding(history, goes_on), age * goes_on

        y, after = _attend_once(q, new, persistent, history, age, self.window_size)
        y = self.output(y)
        if mask is None:
            return y, self._state(after, age + 1)
        before = _pad_time(history, after.shape[1] - history.shape[1], 0)
        after = torch.where(mask.view(-1, 1, 1, 1, 1, 1), after, before)
        return zero_padding(y, mask), self._state(after, age + mask[:, 0])

    def _split(self, keys_and_values: Tensor) -> Tensor:
        return keys_and_values.unflatten(-1, (2, self.heads, self.head_size))

    def _fits_kernel(self, q: Tensor, *others: Tensor) -> bool:
        return (
            q.dtype in (torch.float32, torch.float64)
            and q.numel() > 0
            and all(other.dtype == q.dtype for other in others)
            and fusing.may_fuse(self._backend, q, *others)
            and q.shape[-1] % fusing.kernels("vectors").LANES == 0
        )

    def _state(self, history: Tensor, age: Tensor) -> AttentionState:
        # Widening a history that grows with the text would only double the cost of each token.
        if self.window_size is not None:
            history = history.to(state_dtype(history.dtype))
        return AttentionState(history, age, self._description)


def _attend_once(
    q: Tensor, new: Tensor, persistent: Tensor | None, history: Tensor, age: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    """One token's attention, shaped like `q`, and the next history. One copy makes both that and the keys.

    Args:
        q: `[batch, 1, dim]`.
        new: `[batch, sources, 2 × dim]`, the token's keys and values.
        persistent: `[tokens, 2 × dim]`.
        history, age: as in `AttentionState`.
    """
    batch, tokens, sources, _, heads, size = history.shape
    earlier = history.reshape(batch, tokens * sources, 2 * heads * size)
    count = 0 if persistent is None else persistent.shape[0]
    if window is None:
        q, new = _rotate_by_age(
            q.view(batch, 1, heads, size), new.view(batch, 1, sources, 2, heads, size), age[:, None]
        )
        pieces = [earlier, new.view(batch, sources, -1)]
        if persistent is not None:
            persistent = _without_position(persistent.view(count, 2, heads, size)).flatten(1)
        tokens += 1
        lags = _lags(tokens, sources, count, q.device)
    else:
        pieces = [earlier[:, sources:], new]
        lags, turn = _window_positions(q, window, sources, count, size)
    if persistent is not None:
        pieces.append(persistent.expand(batch, -1, -1))
    stream = torch.cat(pieces, 1)

    k, v = stream.view(batch, -1, 2, heads, size).permute(2, 0, 3, 1, 4).unbind()
    y = F.scaled_dot_product_attention(
        q.view(batch, heads, 1, size), k if window is None else turn(k), v, lags <= age.view(batch, 1, 1, 1)
    )
    after = stream[:, : tokens * sources].view(batch, tokens, sources, 2, heads, size)
    return y.reshape(batch, 1, heads * size), after


def _lags(tokens: int, sources: int, persistent: int, device: torch.device) -> Tensor:
    """How far back each of a step's keys stands. The persistent ones come last, and get less than 0."""
    lags = torch.arange(tokens * sources - 1, -persistent - 1, -1, device=device)
    return lags if sources == 1 else lags // sources


@table
def _window_positions(
    dtype: torch.dtype, device: torch.device, window: int, sources: int, persistent: int, size: int
) -> tuple[Tensor, Turns]:
    """A step's lags, and what turns its keys back by them. The query stands at 0, so it is not turned."""
    lags = _lags(window, sources, persistent, device)
    like = torch.empty(0, dtype=dtype, device=device)
    cos, sin = turns(like, -lags.clamp(min=0)[:, None], size)
    return lags, Turns(torch.where(lags[:, None] < 0, still_channels(like, size), cos), sin)


def _rotate_by_age(q: Tensor, stream: Tensor, ages: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `stream` as in `_attend`, at the positions `ages`, `[time]` or `[batch, time]`."""
    turn = turns(q, ages.view(*ages.shape, 1, 1, 1), q.shape[-1])
    k, v = stream.unbind(3)
    return turn(q[:, :, None])[:, :, 0], torch.stack([turn(k), v], 3)


def _without_position(persistent: Tensor) -> Tensor:
    k, v = persistent.unbind(1)
    return torch.stack([k * still_channels(k, k.shape[-1]), v], 1)


def _attend(
    q: Tensor, stream: Tensor, persistent: Tensor, ages: Tensor | None, window_size: int | None
) -> Tensor:
    """Attention in blocks of queries, each with only the keys that it can reach.

    Args:
        q: `[batch, time, heads, dim]`.
        stream: `[batch, history + time, sources, 2, heads, dim]`.
        persistent: `[tokens, 2, heads, dim]`.
        ages: `[batch, time]`, how far back each query may look. None is to the start of `q`.
        window_size: None if there is no window, and then `q` and the keys are already rotated.
    """
    batch, time = q.shape[:2]
    window = window_size or stream.shape[1]
    width = min(time, window)
    blocks = -(-time // width)
    history, spare = stream.shape[1] - time, blocks * width - time
    reach = history if blocks == 1 else window
    stream = _pad_time(stream, reach - history, spare)
    span = stream.unfold(1, reach + width, width).movedim(-1, 2).flatten(0, 1)
    q = _pad_time(q, 0, spare).reshape(batch * blocks, width, *q.shape[2:])

    # Positions count from the block's first key, so the angles stay exact however long the stream.
    key_positions = torch.arange(reach + width, device=q.device).repeat_interleave(span.shape[2])
    query_positions = torch.arange(reach, reach + width, device=q.device)
    k, v = span.flatten(1, 2).unbind(2)
    if window_size is not None:
        q, k = rotate(q, query_positions), rotate(k, key_positions)

    persistent_k, persistent_v = _without_position(persistent).expand(len(q), *persistent.shape).unbind(2)
    k = torch.cat([persistent_k, k], 1)
    v = torch.cat([persistent_v, v], 1)

    visible, skipped = None, 0
    if ages is None:
        # Dummy queries for the persistent keys make the mask a plain triangle, which has a fused kernel.
        skipped = len(persistent)
        q = _pad_time(q, skipped, 0)
    else:
        distance = query_positions[:, None] - key_positions
        limit = _pad_time(ages, 0, spare).clamp(max=window - 1).view(-1, 1, width, 1)
        visible = F.pad((distance >= 0) & (distance <= limit), (len(persistent), 0), value=True)
    y = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible, is_causal=ages is None
    )
    return y.transpose(1, 2)[:, skipped:].unflatten(0, (batch, blocks)).flatten(1, 2)[:, :time]


def _attend_by_kernel(
    q: Tensor, stream: Tensor, persistent: Tensor, ages: Tensor | None, window_size: int | None
) -> Tensor:
    """`_attend` on a CPU."""
    time, (_, tokens, sources, *_) = q.shape[1], stream.shape
    (k, v), places = stream.unbind(3), torch.arange(tokens, device=q.device)
    own = places[tokens - time :]
    reach = own if ages is None else ages
    if window_size is not None:
        # In float64, the angles stay exact however long the call.
        cos, sin = turns(q, places.double().view(-1, 1, 1), q.shape[-1])
        q, k = Turns(cos[-time:], sin[-time:])(q), Turns(cos[:, None], sin[:, None])(k)
        reach = reach.clamp(max=window_size - 1)
    persistent_k, persistent_v = _without_position(persistent).unbind(1)
    keys, values = [persistent_k, k.flatten(1, 2)], [persistent_v, v.flatten(1, 2)]
    return fusing.kernels("window").attend(q, keys, values, (own - reach) * sources, (own + 1) * sources)


def _pad_time(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 2) + (before, after)) if before or after else x
