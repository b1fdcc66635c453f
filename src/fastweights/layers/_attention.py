"""Short-term memory: sliding-window attention, and the persistent tokens that it always sees."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.layers._history import Lookback
from fastweights.layers._inputs import check_heads, check_input, check_state
from fastweights.layers._level import Level
from fastweights.ops._layout import checked_flags, zero_padding
from fastweights.ops._scan import check_sizes
from fastweights.ops._state import State, state_dtype

_ROTARY_BASE = 10_000.0


class PersistentMemory(nn.Module):
    """Learned, input-independent tokens. Calling it gives them, `[tokens, dim]`, for `prefix=`."""

    def __init__(self, dim: int, tokens: int) -> None:
        super().__init__()
        check_sizes(dim=dim, tokens=tokens)
        self.tokens = nn.Parameter(torch.empty(tokens, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.tokens)

    def forward(self) -> Tensor:
        return self.tokens


@dataclass(frozen=True, eq=False)
class AttentionState(State):
    """What `WindowAttention` carries between calls."""

    _history: Tensor  # [batch, tokens, sources, key and value, heads, head_dim], before rotation
    _age: Tensor  # [batch]: tokens of the current document so far
    _owner: str

    def _rows(self) -> int:
        return len(self._age)


class WindowAttention(nn.Module):
    """Causal attention with rotary positions, at a cost of O(time × window).

    Args:
        dim: the size of the input and the output.
        heads: attention heads, each of size `dim / heads`.
        window_size: tokens that each token sees, itself included. None is the whole document.
    """

    def __init__(self, dim: int, heads: int, window_size: int | None) -> None:
        super().__init__()
        check_heads(dim, heads)
        if window_size is not None:
            check_sizes(window_size=window_size)
        self.dim, self.heads, self.window_size = dim, heads, window_size
        self.query = nn.Linear(dim, dim, bias=False)
        self.key_value = nn.Linear(dim, 2 * dim, bias=False)
        self.output = nn.Linear(dim, dim, bias=False)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, window_size={self.window_size}"

    def memory_levels(self) -> list[Level]:
        """Attention is the level that keeps its pairs whole. See `describe_levels`."""
        reach = "every token" if self.window_size is None else f"the last {self.window_size} tokens"
        return [
            Level(
                name="keys and values",
                parameters=0,
                compresses=f"nothing: it keeps {reach}",
                objective="kernel regression",
                period=1,
                unit="token",
            )
        ]

    def forward(
        self,
        x: Tensor,
        state: AttentionState | None = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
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
        check_input(x, self.dim)
        mask, reset = checked_flags(x, mask, reset)
        batch, time, _ = x.shape
        if state is not None:
            check_state(state, self.extra_repr(), batch)
        age = torch.zeros(batch, dtype=torch.long, device=x.device) if state is None else state._age
        lookback = Lookback(age, time, mask, reset)

        sources = x[:, :, None] if context is None else torch.stack([x, context], 2)
        sources = lookback.compact(zero_padding(sources, mask))
        q = self.query(sources[:, :, 0]).unflatten(-1, (self.heads, -1))
        stream = self._keys_and_values(sources)
        if state is not None:
            stream = torch.cat([state._history.to(stream.dtype), stream], 1)
        persistent = self._keys_and_values(x.new_empty(0, self.dim) if prefix is None else prefix)

        window = self.window_size or stream.shape[1]
        plainly_causal = state is None and reset is None and context is None and time <= window
        y = _attend(q, stream, persistent, None if plainly_causal else lookback.ages, window) if time else q
        y = zero_padding(lookback.restore(self.output(y.flatten(2))), mask)
        history = lookback.tail(stream, window).to(state_dtype(stream.dtype))
        return y, AttentionState(history, lookback.end_age, self.extra_repr())

    def _keys_and_values(self, x: Tensor) -> Tensor:
        return self.key_value(x).unflatten(-1, (2, self.heads, self.dim // self.heads))


def _attend(q: Tensor, stream: Tensor, persistent: Tensor, ages: Tensor | None, window: int) -> Tensor:
    """Attention in blocks of queries, each with only the keys that it can reach.

    Args:
        q: `[batch, time, heads, dim]`.
        stream: `[batch, history + time, sources, 2, heads, dim]`.
        persistent: `[tokens, 2, heads, dim]`.
        ages: `[batch, time]`, how far back each query may look. None is to the start of `q`.
    """
    batch, time = q.shape[:2]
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
    q, k = _rotate(q, query_positions), _rotate(k, key_positions)

    # Persistent keys have no position, so they use only the channels that do not rotate.
    rotating = 2 * _rotary_pairs(q)
    persistent_k, persistent_v = persistent.expand(len(q), *persistent.shape).unbind(2)
    k = torch.cat([F.pad(persistent_k[..., rotating:], (rotating, 0)), k], 1)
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


def _pad_time(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 2) + (before, after)) if before or after else x


def _rotary_pairs(x: Tensor) -> int:
    """Half of a head's channels rotate."""
    return x.shape[-1] // 4


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions for `x` `[batch, time, heads, dim]`."""
    pairs = _rotary_pairs(x)
    frequencies = _ROTARY_BASE ** -(torch.arange(pairs, device=x.device, dtype=state_dtype(x.dtype)) / pairs)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b, still = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, still], -1)
