"""Kept pairs: in the heads that copy, a fixed number of keys and values stay when they leave the window.

A neural memory recalls what a text is about, but blurs its exact words. So these heads attend, in one
softmax, to the sink, the window, and the pairs of highest priority among all that have left it:

    worth    = [k, v] · w                                k and v are those of all the block's heads
    priority = worth − age / (patience · capacity)       age is in tokens
    score    = q · R(min(age, reach)) k · scale + b      R is the base's rotation

`convert` fits w so that worth is the log of the squared attention that the pair later gets from the base, and
no later training changes it. This is our addition, and is not in the Titans paper.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check
from fastweights.layers.base import FastWeightLayer, Level, without_autocast
from fastweights.layers.decoding import array, is_sharded
from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.fusing import kernels
from fastweights.ops.layout import free_to_read, join_time, known, take
from fastweights.ops.matrices import widened
from fastweights.ops.state import State, state_dtype
from fastweights.pretrained.sliding import LEAST_SHARE, Scoring, kernel_fits

PATIENCE = 8
# This many queries share one list of pairs. Their scores should fit a CPU's cache.
_QUERIES = 128


@dataclass(frozen=True, eq=False)
class Table(State):
    """Each is `[batch, heads, at most the capacity, ...]`, the highest priority first."""

    pairs: Tensor  # `[..., 2, size]`, unrotated, in 16 bits
    worth: Tensor  # −∞ for an empty place
    position: Tensor  # −1 for the last pair to leave the window


class KeptPairs(FastWeightLayer):
    """The tables of the `chosen` key heads of one block, all of one capacity.

    `shape` is the block's query heads, its key heads, and a head's size. No pair is seen from further than
    `reach`, so that a stream can be endless.
    """

    chosen: Tensor
    gate: Tensor

    def __init__(
        self, chosen: list[int], shape: Sequence[int], capacity: int, reach: int, patience: int = PATIENCE
    ) -> None:
        super().__init__()
        check(Size, capacity=capacity, reach=reach, patience=patience)
        query_heads, key_heads, self.head_size = shape
        self.group, self.capacity, self.reach, self.writes = query_heads // key_heads, capacity, reach, True
        self.lifetime = patience * capacity  # the tokens in which a pair loses one unit of priority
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
        """`x` with the output and the sink's share that attention has with these pairs, and the new table.

        `scoring` must have `max(reach, window) + min(time, SPAN)` positions.
        """
        (batch, time), heads = x.q.shape[:2], len(self.chosen)

        def own(y: Tensor, of_pairs: bool = False) -> Tensor:
            """The chosen heads of `y`, as rows: `[batch × heads, time, group or 2, ...]`."""
            y = y.unflatten(2, (2, -1)).transpose(2, 3) if of_pairs else y.unflatten(2, (-1, self.group))
            return y.transpose(1, 2).index_select(1, self.chosen).flatten(0, 1)

        with without_autocast(x.q.device):
            worth = x.leaving.detach().flatten(2).to(self.gate.dtype) @ self.gate
        if table is not None and (stepped := self._fused_step(x, scoring, table, worth)):
            return stepped
        pairs = own(x.leaving, of_pairs=True)
        pairs = pairs.bfloat16() if pairs.dtype == torch.float32 else pairs
        leaves = x.q.new_ones(batch, time, dtype=torch.bool) if x.mask is None else x.mask
        leaves = leaves.repeat_interleave(heads, 0)
        worth = worth.mT.flatten(0, 1).where(leaves & self.writes, -torch.inf)
        # The sink's score, from the edge of a full window, and its share give the log of the denominator.
        q, share, edge = own(x.q), own(x.sink_share), slice(scoring.window, scoring.window + 1)
        sink = scoring.rotate(own(x.sinks, of_pairs=True)[:, :, :1], slice(1))
        sink_score = scoring.scale * (widened(scoring.rotate(q, edge)) * sink).sum(-1)
        mass = sink_score - share - self.bias.repeat(batch, 1)[:, None]

        held = Table(pairs[:, :0], worth[:, :0], worth[:, :0].int())
        held = held if table is None else table._map(lambda y: y.flatten(0, 1))
        starts = [] if x.reset is None else x.reset.any(0).nonzero()[:, 0].tolist()
        pieces, tokens = [], (q, mass, pairs, worth, leaves)
        for start, stop in pairwise(sorted({*range(0, time, _QUERIES), *starts, time})):
            if x.reset is not None:
                restarts = x.reset[:, start, None].repeat_interleave(heads, 0)
                held = Table(held.pairs, held.worth.masked_fill(restarts, -torch.inf), held.position)
            *piece, held = self._attend(held, scoring, [y[:, start:stop] for y in tokens])
            pieces.append(piece)
        far, near_share = map(join_time, zip(*pieces, strict=True))

        def put_back(y: Tensor, rows: Tensor) -> Tensor:
            rows = rows.unflatten(0, (batch, heads)).transpose(1, 2).to(y.dtype)
            return y.unflatten(2, (-1, self.group)).index_copy(2, self.chosen, rows).flatten(2, 3)

        output = put_back(x.output, torch.addcmul(far, near_share[..., None], own(x.output)))
        lower = near_share.to(x.sink_share.dtype).clamp(min=LEAST_SHARE).log()
        x = x._replace(output=output, sink_share=put_back(x.sink_share, share + lower))
        return x, held._map(lambda y: y.unflatten(0, (batch, heads)))

    def _fused_step(
        self, x: HeadInputs, scoring: Scoring, table: Table, worth: Tensor
    ) -> tuple[HeadInputs, Table] | None:
        """`forward` for one decoded token on a CPU, or None unless all fits: the kernel checks no index."""
        turns, scale, window = (scoring.cos, scoring.sin), float(scoring.scale), scoring.window
        if not (self.writes and x.mask is None and x.reset is None) or is_sharded(self):
            return None
        reach, wide = max(self.reach, window), state_dtype(x.q.dtype)
        if x.q.dtype == torch.float16 or not kernel_fits(x.q, x.leaving, x.sinks, scoring, reach):
            return None
        kernel, chosen, held = kernels("heads"), array(self.chosen), tuple(vars(table).values())
        (batch, _, query_heads, size), narrow = x.q.shape, wide if wide == torch.float64 else torch.bfloat16
        places = batch, len(chosen), table.worth.shape[-1]
        if (
            [y.dtype for y in (*held, worth, self.bias)] != [narrow, wide, torch.int32, wide, wide]
            or [y.shape for y in held] != [(*places, 2, size), places, places]
            or not 0 <= chosen.min() <= chosen.max() < x.leaving.shape[2] // 2 == query_heads // self.group
        ):
            return None
        keeping = kernel.Keeping(chosen, array(self.bias), self.lifetime, window, reach, scale, LEAST_SHARE)
        y, share, after = kernel.run_kept(keeping, self.capacity, (x.sinks, *x[:4]), turns, worth, held)
        return x._replace(output=y.to(x.output.dtype), sink_share=share.to(x.sink_share.dtype)), Table(*after)

    def _attend(self, held: Table, scoring: Scoring, tokens: list[Tensor]) -> tuple[Tensor, Tensor, Table]:
        """For one piece of `tokens`: the kept pairs' part of the output, the window's share, and the table.

        All pairs age alike, so one order of priority holds for the whole piece.
        """
        q, mass, pairs, worth, leaves = tokens
        now = leaves.cumsum(1, dtype=torch.int32) - 1
        worth, position = torch.cat([held.worth, worth], 1), torch.cat([held.position, now], 1)
        order = (worth + position / self.lifetime).argsort(dim=1, descending=True, stable=True)
        pairs = take(torch.cat([held.pairs.to(pairs.dtype), pairs], 1), order)
        worth, position = worth.gather(1, order), position.gather(1, order)
        stays = slice(self.capacity)
        held = Table(pairs[:, stays].clone(), worth[:, stays].clone(), position[:, stays] - now[:, -1:] - 1)

        # A query sees the first `capacity` of the pairs that have left by then.
        arrival = position.masked_fill(worth.isneginf(), _QUERIES)
        visible = arrival[:, None] <= now.masked_fill(~leaves, -(2**31))[..., None]
        visible &= visible.cumsum(2, dtype=torch.int32) <= self.capacity

        reach = max(self.reach, scoring.window)
        key_at = position + (reach - scoring.window)
        if not known((key_at.amin(1) >= now[:, -1]).all()):
            key_at, order = key_at.sort(1)
            pairs, visible = take(pairs, order), visible.gather(2, order[:, None].expand_as(visible))

        # One extra pair, which is all zeros, stands for the window. It goes last.
        k, v = F.pad(pairs, (0, 0, 0, 0, 0, 1)).to(q.dtype).split(1, 2)
        key_at = F.pad(key_at, (0, 1), value=_QUERIES)
        scores = _scores(q * scoring.scale, k, now, key_at, scoring, reach)
        hidden = F.pad(~visible, (0, 1)).to(scores.dtype)[:, :, None]
        scores.add_(hidden, alpha=torch.finfo(scores.dtype).min / 2)
        scores[..., -1] = mass
        shares = scores.softmax(3)
        return (shares.flatten(1, 2) @ v[:, :, 0]).view_as(q), shares[..., -1].clone(), held


def _scores(q: Tensor, k: Tensor, now: Tensor, key_at: Tensor, scoring: Scoring, reach: int) -> Tensor:
    """`_products`, with `q` at `now + reach`, and `k` at `key_at`, but no further back than `reach`.

    If any key is further, they must come oldest first. Then only those that cross that line are scored twice.
    """
    always, ever, rotate = 0, k.shape[1] - 1, scoring.rotate  # how many are that far for all queries, or any
    if free_to_read(key_at):
        always, ever = int((key_at < now[:, :1]).sum(1).min()), int((key_at < now[:, -1:]).sum(1).max())
    keys = rotate(k[:, always:], key_at[:, always:].clamp(0, reach + q.shape[1] - 1))
    near = _products(rotate(q, now + reach), keys)
    if not ever:
        return near
    # Position 0 turns nothing, but some models scale there.
    far = _products(rotate(q, slice(reach, reach + 1)) * scoring.cos[0], k[:, :ever])
    (far, if_far), (if_near, near) = far.tensor_split([always], 3), near.tensor_split([ever - always], 3)
    crossing = if_far.where(key_at[:, None, None, always:ever] < now[..., None, None], if_near)
    return torch.cat([far, crossing, near], 3)


def _products(q: Tensor, k: Tensor) -> Tensor:
    """`[rows, time, group, pairs]`, from `q` `[rows, time, group, size]` and `k` `[rows, pairs, 1, size]`."""
    return (q.flatten(1, 2) @ k[:, :, 0].mT).unflatten(1, q.shape[1:3])
