"""Kept pairs: in the heads that copy, a fixed number of keys and values stay when they leave the window.

A neural memory recalls what a text is about, but blurs its exact words. So these heads attend, in one
softmax, to the sink, the window, and the pairs of highest priority among all that have left it:

    worth    = [k, v] · w                                k and v are those of all the block's heads
    priority = worth − age / (8 · capacity)              age is in tokens
    score    = q · R(min(age, reach)) k · scale + b      R is the base's rotation

`convert` fits w so that worth is the log of how sharply later queries will attend to the pair.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import check_sizes
from fastweights.layers.base import FastWeightLayer, Level, without_autocast
from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.layout import join_time, known, take
from fastweights.ops.matrices import widened
from fastweights.ops.state import State
from fastweights.pretrained.sliding import Rotation

# A pair loses one unit of priority in this many times the capacity.
_PATIENCE = 8
# This many queries share one list of pairs. Their scores should fit a CPU's cache.
_QUERIES = 128


class Scoring(NamedTuple):
    """How a block scores its keys."""

    rotate: Rotation  # takes positions below `max(reach, window) + min(time, SPAN)`
    scale: float
    window: int
    sinks: Tensor  # as in `Attended`

    def of_sink(self, q: Tensor) -> Tensor:
        """The sink's score `[batch, time, query heads]`, as seen from the edge of a full window."""
        keys = self.rotate(self.sinks.chunk(2, 2)[0], slice(1))
        q = self.rotate(q, slice(self.window, self.window + 1)).unflatten(2, (keys.shape[2], -1))
        return self.scale * (widened(q) * keys[:, :, :, None]).sum(-1).flatten(2)


@dataclass(frozen=True, eq=False)
class Table(State):
    """Each is `[batch, heads, at most the capacity, ...]`, the highest priority first."""

    pairs: Tensor  # `[..., 2, size]`, unrotated, in 16 bits
    worth: Tensor  # −∞ for an empty place
    position: Tensor  # −1 for the last pair to leave the window


class KeptPairs(FastWeightLayer):
    """The tables of some key heads of one block, all of one capacity.

    Args:
        chosen: the key heads.
        shape: the block's query heads, its key heads, and a head's size.
        reach: no pair is seen from further, so that a stream can be endless.
    """

    chosen: Tensor
    gate: Tensor

    def __init__(self, chosen: list[int], shape: tuple[int, int, int], capacity: int, reach: int) -> None:
        super().__init__()
        check_sizes(capacity=capacity, reach=reach)
        query_heads, key_heads, self.head_size = shape
        self.group, self.capacity, self.reach, self.writes = query_heads // key_heads, capacity, reach, True
        self.register_buffer("chosen", torch.tensor(chosen))
        self.register_buffer("gate", torch.zeros(2 * key_heads * self.head_size, len(chosen)))
        self.bias = nn.Parameter(torch.zeros(len(chosen), self.group))
        self._description = f"key_heads={chosen}, {capacity=}, {reach=}"

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield self.bias, torch.zeros_like(self.bias)

    def memory_levels(self) -> list[Level]:
        size = len(self.chosen) * self.capacity * 2 * self.head_size
        about = dict(compresses="keys and values that leave the window", objective="their later attention")
        return [Level(name="pairs", parameters=size, period=1, unit="token", **about)] * self.writes

    def forward(self, x: HeadInputs, scoring: Scoring, table: Table | None) -> tuple[HeadInputs, Table]:
        """`x` with the output and the sink's share that attention has with these pairs, and the new table."""
        (batch, time), heads = x.q.shape[:2], len(self.chosen)

        def own(y: Tensor, of_pairs: bool = False) -> Tensor:
            """The chosen heads of `y`, as rows: `[batch × heads, time, group or 2, ...]`."""
            y = y.unflatten(2, (2, -1)).transpose(2, 3) if of_pairs else y.unflatten(2, (-1, self.group))
            return y.transpose(1, 2).index_select(1, self.chosen).flatten(0, 1)

        with without_autocast(x.q.device):
            worth = (x.leaving.detach().flatten(2).to(self.gate.dtype) @ self.gate).mT.flatten(0, 1)
        pairs = own(x.leaving, of_pairs=True)
        pairs = pairs.bfloat16() if pairs.dtype == torch.float32 else pairs
        leaves = x.q.new_ones(batch, time, dtype=torch.bool) if x.mask is None else x.mask
        leaves = leaves.repeat_interleave(heads, 0)
        worth = worth.where(leaves & self.writes, -torch.inf)
        # The sink's score and its share give the log of the window's denominator.
        q, mass = own(x.q), own(scoring.of_sink(x.q) - x.sink_share) - self.bias.repeat(batch, 1)[:, None]

        held = Table(pairs[:, :0], worth[:, :0], worth[:, :0].int())
        held = held if table is None else table._map(lambda y: y.flatten(0, 1))
        starts = [] if x.reset is None else x.reset.any(0).nonzero()[:, 0].tolist()
        pieces, tokens = [], (q, mass, pairs, worth, leaves)
        for start, stop in pairwise(sorted({*range(0, time, _QUERIES), *starts, time})):
            if x.reset is not None:
                restarts = x.reset[:, start, None].repeat_interleave(heads, 0)
                held = Table(held.pairs, held.worth.masked_fill(restarts, -torch.inf), held.position)
            *piece, held = self._attend(held, scoring, *(y[:, start:stop] for y in tokens))
            pieces.append(piece)
        far, near_share = (join_time(list(parts)) for parts in zip(*pieces, strict=True))

        def put_back(y: Tensor, rows: Tensor) -> Tensor:
            rows = rows.unflatten(0, (batch, heads)).transpose(1, 2).to(y.dtype)
            return y.unflatten(2, (-1, self.group)).index_copy(2, self.chosen, rows).flatten(2, 3)

        output = put_back(x.output, torch.addcmul(far, near_share[..., None], own(x.output)))
        lower = near_share.to(x.sink_share.dtype).clamp(min=1e-20).log()
        x = x._replace(output=output, sink_share=put_back(x.sink_share, own(x.sink_share) + lower))
        return x, held._map(lambda y: y.unflatten(0, (batch, heads)))

    def _attend(
        self,
        held: Table,
        scoring: Scoring,
        q: Tensor,
        mass: Tensor,
        pairs: Tensor,
        worth: Tensor,
        leaves: Tensor,
    ) -> tuple[Tensor, Tensor, Table]:
        """For one piece: the kept pairs' part of the output, the window's share, and the new table.

        All age alike, so one order of priority holds for the whole piece.
        """
        now = leaves.cumsum(1, dtype=torch.int32) - 1
        worth, position = torch.cat([held.worth, worth], 1), torch.cat([held.position, now], 1)
        order = (worth + position / (_PATIENCE * self.capacity)).argsort(dim=1, descending=True, stable=True)
        pairs = take(torch.cat([held.pairs.to(pairs.dtype), pairs], 1), order)
        worth, position = worth.gather(1, order), position.gather(1, order)
        stays = slice(self.capacity)
        held = Table(pairs[:, stays].clone(), worth[:, stays].clone(), position[:, stays] - now[:, -1:] - 1)

        # A query sees the first `capacity` of the pairs that have left by then.
        arrival = position.masked_fill(worth.isneginf(), _QUERIES)
        visible = arrival[:, None] <= now.masked_fill(~leaves, -(2**31))[..., None]
        visible &= visible.cumsum(2, dtype=torch.int32) <= self.capacity

        # One extra pair, which is all zeros, stands for the window. It goes last.
        k, v = F.pad(pairs, (0, 0, 0, 0, 0, 1)).to(q.dtype).split(1, 2)
        rotate, reach = scoring.rotate, max(self.reach, scoring.window)
        q, key_at = q * scoring.scale, F.pad(position + (reach - scoring.window), (0, 1), value=_QUERIES)
        scores = _products(rotate(q, now + reach), rotate(k, key_at.clamp(0, reach + q.shape[1] - 1)))
        if not known((key_at.amin(1) >= now[:, -1]).all()):
            # Position 0 turns nothing, but some models scale there.
            at_reach = _products(rotate(q, slice(reach, reach + 1)) * rotate.cos[0], k)
            scores = at_reach.where(key_at[:, None, None] < now[..., None, None], scores)
        hidden = F.pad(~visible, (0, 1)).to(scores.dtype)[:, :, None]
        scores.add_(hidden, alpha=torch.finfo(scores.dtype).min / 2)
        scores[..., -1] = mass
        shares = scores.softmax(3)
        return (shares.flatten(1, 2) @ v[:, :, 0]).view_as(q), shares[..., -1].clone(), held


def _products(q: Tensor, k: Tensor) -> Tensor:
    """`[rows, time, group, pairs]`, from `q` `[rows, time, group, size]` and `k` `[rows, pairs, 1, size]`."""
    return (q.flatten(1, 2) @ k[:, :, 0].mT).unflatten(1, q.shape[1:3])
