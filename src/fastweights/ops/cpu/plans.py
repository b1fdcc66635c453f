"""A call's tokens, cut into pieces.

A piece is up to `PIECE` real tokens of one row, all in one chunk. A thread takes one memory through a whole
piece at a time, so all that a piece needs stays in that core's cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.cpu.elementwise import clear
from fastweights.ops.cpu.launch import flags, for_each_task
from fastweights.ops.cpu.vectors import LANES, Array, jit, load, round_up, store

PIECE = 64
GIVEN_ANCHOR = -1


class Plan(NamedTuple):
    """All pieces of a call. The last three are `[batch, pieces]`, and as in `Cut`."""

    tokens: Array  # [batch, time]: the times of the row's real tokens, in order
    counts: Array  # [batch]: the row's pieces
    starts: Array  # [batch, pieces + 1]: where each piece starts in `tokens`, and where the last one ends
    restarts: Array
    closes: Array
    anchors: Array


class Cut(NamedTuple):
    """One piece's place in its row."""

    number: int
    first: int  # among the row's real tokens
    times: Array
    restarts: bool  # it starts a document
    closes: bool  # it ends a chunk
    anchor: int  # the piece that started with this one's anchor as its W, or `GIVEN_ANCHOR`


def make_plan(
    positions: Sequence[Tensor], sizes: Sequence[int], time: int, mask: Tensor | None, reset: Tensor | None
) -> tuple[Plan, list[Tensor]]:
    """The pieces for chunks of `sizes[0]`, cut at the other sizes' too, and the positions after them."""
    batch, ends = len(positions[0]), np.array([position.numpy() for position in positions], np.int64)
    most = time if reset is not None else min(time, sum(time // size + 2 for size in (PIECE, *sizes)))
    shapes = (batch, time), batch, (batch, most + 1), *[(batch, most)] * 3
    plan = Plan(*(np.zeros(shape, np.int64) for shape in shapes))
    _plan_row(0, batch, plan, ends, np.array(sizes), flags(mask), flags(reset))
    return plan, [torch.from_numpy(end) for end in ends]


@for_each_task
def _plan_row(row: int, plan: Plan, positions: Array, sizes: Array, mask: Array, reset: Array) -> None:
    """Fills a plan of zeros, and moves `positions` `[sizes, batch]` on. Empty flags stand for None."""
    p, real, anchor, is_open = -1, 0, GIVEN_ANCHOR, False
    for t in range(plan.tokens.shape[1]):
        if mask.size and not mask[row, t]:
            continue
        restarts = reset.size > 0 and reset[row, t]
        if restarts or not is_open:
            p += 1
            anchor = p if restarts else anchor
            plan.restarts[row, p], plan.anchors[row, p] = restarts, anchor
        plan.tokens[row, real] = t
        plan.starts[row, p + 1] = real = real + 1
        is_open = real - plan.starts[row, p] < PIECE
        for level, size in enumerate(sizes):
            positions[level, row] = (1 if restarts else positions[level, row] + 1) % size
            is_open &= positions[level, row] != 0
        if positions[0, row] == 0:
            plan.closes[row, p], anchor = True, p + 1
    plan.counts[row] = p + 1


@jit
def cut_of(plan: Plan, row: int, p: int) -> Cut:
    first = plan.starts[row, p]
    times = plan.tokens[row, first : plan.starts[row, p + 1]]
    return Cut(p, first, times, plan.restarts[row, p] != 0, plan.closes[row, p] != 0, plan.anchors[row, p])


@jit
def rows_among(first: int, stop: int, heads: int) -> range:
    """The rows of heads `first` up to `stop`, which are numbered row by row."""
    return range(first // heads, (stop + heads - 1) // heads)


@jit
def heads_among(first: int, stop: int, heads: int, row: int) -> range:
    """Those heads in one row. They take a piece in turn, as their tokens lie side by side."""
    return range(max(first - row * heads, 0), min(stop - row * heads, heads))


@jit
def gather(target: Array, stream: Array, times: Array, head: int) -> None:
    """One head's vectors at `times`, from `[time, heads, dim]`. Zeros follow, up to a multiple of `LANES`."""
    for t, time in enumerate(times):
        for j in range(0, target.shape[1], LANES):
            store(target, t, j, load(stream, time, head, j))
    clear(target[len(times) : round_up(len(times))])


@jit
def scatter(stream: Array, source: Array, times: Array, head: int) -> None:
    """The inverse of `gather`."""
    for t, time in enumerate(times):
        for j in range(0, source.shape[1], LANES):
            store(stream, time, head, j, load(source, t, j))
