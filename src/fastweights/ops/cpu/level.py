"""A continuum level over many tokens, forward and backward. `ops/chunked/continuum.py` has the equations.

A period is many small operations, which PyTorch shares out badly among threads. Here a thread takes a whole
row, a piece at a time. Pairs hold the MLP's two matrices, U and D.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.ops.autograd import run_pass
from fastweights.ops.continuum import MAX_CHANGE, LevelState, Schedule
from fastweights.ops.cpu.launch import array, flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.matrices import (
    add,
    add_outer_products,
    add_product,
    clear,
    copy,
    multiply,
    row_dot,
    transpose,
)
from fastweights.ops.cpu.passes import Padding, copied, make_plan, result_like, thread_buffers, widened
from fastweights.ops.cpu.pieces import (
    CLOSES,
    FIRST,
    PIECE,
    RESTARTS,
    Plan,
    activate,
    gather,
    scatter,
    times_of,
)
from fastweights.ops.cpu.vectors import LANES, Array, jit, load, maximum, round_up, silu, store, total, zeros

Pair = tuple[Array, Array]


class Level(NamedTuple):
    """A call's inputs, or their gradients. Each starts with `[batch]`."""

    x: Array  # [time, 1, dim]
    target: Array
    lr: Array  # [time, 1]
    previous: Array  # [1, 1, dim]
    weights: Pair
    pending: Pair
    initial: Pair


class Course(NamedTuple):
    """How the call goes. The forward pass fills the last four."""

    plan: Plan
    retention: float
    longest_squares: tuple[float, float]  # of each matrix's step
    gated: bool
    kept: Pair  # [batch, versions, in, out]: the weights as pieces met them. Without versions, none is kept.
    products: tuple[Array, ...]  # [batch, time + pieces, width]: each piece's z, output and back
    versions: Array  # [batch, pieces]: which of those each piece met
    scales: Array  # [batch, pieces, 2]: of the step after each piece. Without a step, they are −1.


class Buffers(NamedTuple):
    """One thread's. Row 0 of the tokens is the one before the piece, so row t predicts the target t."""

    stream: Array
    z: Array
    hidden: Array
    output: Array
    miss: Array
    error: Array
    back: Array
    delta: Array
    doutput: Array
    dstream: Array
    dback: Array
    dz: Array
    flipped: Pair  # the weights, transposed
    dflipped: Pair  # the same for the gradient of the sums


def scan(
    x: Tensor,
    target: Tensor,
    lr: Tensor,
    state: LevelState,
    schedule: Schedule,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, LevelState]:
    """As `chunked.continuum.scan`, for a level that writes and is not nested."""
    state = state._settled()
    tokens = x[:, :, None], target[:, :, None], lr, state._previous[:, None, None]
    inputs = *tokens, *state.weights, *state._pending, *state._initial, schedule.retention
    y, _, position, last, *ends = run_pass(Pass, inputs, state._position, schedule, mask, reset)
    moved: dict[str, Any] = dict(
        weights=tuple(ends[:2]), _pending=tuple(ends[2:]), _previous=last[:, 0, 0], _position=position
    )
    return y[:, :, 0], replace(state, **moved)


class Pass:
    """One call, as `run_pass` takes it."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        position: Tensor,
        schedule: Schedule,
        mask: Tensor | None,
        reset: Tensor | None,
    ) -> None:
        (batch, time, *_), up = inputs[0].shape, inputs[4]
        dim, hidden = up.shape[1:]
        shapes = [(batch, time, 1, dim)] * 2 + [(batch, time, 1), (batch, 1, 1, dim)]
        if [x.shape for x in inputs[:-1]] != shapes + [(batch, dim, hidden), (batch, hidden, dim)] * 3:
            raise ValueError("the level's state does not fit its input")  # The kernels check no index.
        self.plan, (self.end_position,) = make_plan([position], [schedule.period], time, mask, reset)
        self.dtype, self.sizes, self.skips_tokens = (
            up.dtype,
            (round_up(dim), round_up(hidden)),
            mask is not None,
        )
        self.tokens, self.matrices = Padding(inputs[:4], up.dtype), Padding(inputs[4:-1], up.dtype, True)
        squares = MAX_CHANGE**2 * hidden, MAX_CHANGE**2 * dim
        self.constants, self.retention = (inputs[-1].item(), squares, schedule.gated), inputs[-1].detach()

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        tokens, matrices = self.tokens.widen(inputs[:4]), self.matrices.widen(inputs[4:-1])
        ends, initial = [copied(x) for x in matrices[:4]], matrices[4:]
        pieces, y, last = self.plan.pieces, result_like(tokens[0], self.skips_tokens), copied(tokens[3])
        count = 1 + int(pieces[:, :, [RESTARTS, CLOSES]].sum((1, 2)).max()) if keep else 0
        kept = [W.new_empty(len(W), count, *W.shape[1:]) for W in initial]
        rows, (dim, hidden) = y.shape[1] + int(self.plan.counts.max()) if keep else 0, self.sizes
        kept += [y.new_empty(len(y), rows, width) for width in (hidden, dim, hidden)]
        kept += [torch.zeros(pieces.shape[:2], dtype=torch.long), y.new_full((*pieces.shape[:2], 2), -1)]
        self._launch(forward, kept, _level(*tokens, *ends, *initial), array(y), array(last))
        y, _, _, last = self.tokens.narrow([y, y, tokens[2], last])
        outputs = [y, y.new_empty(0), self.end_position, last, *self.matrices.narrow(ends)]
        return outputs, (tokens, initial, kept)

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        (tokens, initial, kept), (dy, dlast, *dends) = saved, doutputs
        dtokens = [
            *(result_like(x, self.skips_tokens) for x in tokens[:3]),
            copied(widened(dlast, 1, self.dtype)),
        ]
        dmatrices = [*map(copied, self.matrices.widen(dends)), *(R.new_zeros(R.shape) for R in initial)]
        initial, dretention = [R.contiguous() for R in initial], np.zeros(len(dy))
        # The kernel takes the weights from `kept` and needs no sums, so anything of their shape stands in.
        level, d = _level(*tokens, *initial * 3), _level(*dtokens, *dmatrices)
        self._launch(backward, kept, level, array(widened(dy, 1, self.dtype)), d, dretention)
        dinputs = *self.tokens.narrow(dtokens), *self.matrices.narrow(dmatrices)
        return [*dinputs, torch.full_like(self.retention, dretention.sum())]

    def _launch(self, kernel: Any, kept: Sequence[Tensor], *arguments: Any) -> None:
        up, down, *products, versions, scales = map(array, kept)
        course = Course(self.plan, *self.constants, (up, down), tuple(products), versions, scales)
        work = 5 * self.plan.tokens.size * math.prod(self.sizes)
        scratch = partial(thread_buffers, _make_buffers, self.sizes, self.dtype)
        launch(kernel, self.dtype, len(up), work, course, *arguments, scratch=scratch)


def _level(*tensors: Tensor) -> Level:
    x, target, lr, previous, up, down, *others = map(array, tensors)
    return Level(x, target, lr, previous, (up, down), (others[0], others[1]), (others[2], others[3]))


def _make_buffers(new: Any, dim: int, hidden: int) -> Buffers:
    widths = dim, hidden, hidden, dim, dim, dim, hidden, hidden, dim, dim, hidden, hidden
    flipped = [(new(hidden, dim), new(dim, hidden)) for _ in range(2)]
    return Buffers._make([*(new(PIECE + LANES, width) for width in widths), *flipped])


def forward(first: int, stop: int, b: Buffers, course: Course, level: Level, y: Array, last: Array) -> None:
    """Takes rows `first` up to `stop` through their tokens. Their weights and sums change in place."""
    mode = flush_subnormals()
    for row in range(first, stop):
        weights, sums, initial = _of(level.weights, row), _of(level.pending, row), _of(level.initial, row)
        version = _keep(b, course, weights, row, 0)
        for p in range(course.plan.counts[row]):
            if course.plan.pieces[row, p, RESTARTS]:
                for m in range(2):
                    copy(weights[m], initial[m], len(weights[m]))
                    clear(sums[m], 0, len(sums[m]))
                version = _keep(b, course, weights, row, version + 1)
            course.versions[row, p] = version
            times = times_of(course.plan, row, p)
            _read(b, course, level, weights, row, p, False)
            scatter(y[row], b.output[1:], times, 0)
            copy(last[row, 0], b.stream[len(times) :], 1)
            add_outer_products(sums[0], b.stream, b.delta, len(times))
            add_outer_products(sums[1], b.hidden, b.error, len(times))
            if course.plan.pieces[row, p, CLOSES] and (not course.gated or _any(sums[1])):
                for m in range(2):
                    course.scales[row, p, m] = _step(weights[m], sums[m], initial[m], course, m)
                version = _keep(b, course, weights, row, version + 1)
    restore_subnormals(mode)


def backward(
    first: int, stop: int, b: Buffers, course: Course, level: Level, dy: Array, d: Level, dretention: Array
) -> None:
    """Fills the tokens' gradients in `d`, and turns the last state's into the first one's, in place."""
    mode = flush_subnormals()
    for row in range(first, stop):
        dweights, dsums, dinitial = _of(d.weights, row), _of(d.pending, row), _of(d.initial, row)
        flipped_version = -1
        for p in range(course.plan.counts[row] - 1, -1, -1):
            version, kept = course.versions[row, p], _of(course.kept, row)
            weights = _of(kept, version)
            for m in range(0 if course.scales[row, p, 0] == -1 else 2):
                around = weights[m], kept[m][version + 1], level.initial[m][row]
                gradients = dweights[m], dsums[m], dinitial[m]
                dretention[row] += _step_backward(around, gradients, course.scales[row, p, m], course, m)
            for m in range(0 if version == flipped_version else 2):
                transpose(b.flipped[m], weights[m], len(weights[m]))
                transpose(b.dflipped[m], dsums[m], len(dsums[m]))
            flipped_version = version

            _read(b, course, level, weights, row, p, True)
            _piece_backward(b, level.lr, dy, d, weights[1], row, times_of(course.plan, row, p))
            if course.plan.pieces[row, p, RESTARTS]:
                clear(d.previous[row, 0], 0, 1)
                for m in range(2):
                    add(dinitial[m], dweights[m], 1.0, len(dweights[m]))
                    clear(dweights[m], 0, len(dweights[m]))
                    clear(dsums[m], 0, len(dsums[m]))
    restore_subnormals(mode)


@jit
def _of(pair: Pair, index: int) -> Pair:
    return pair[0][index], pair[1][index]


@jit
def _keep(b: Buffers, course: Course, weights: Pair, row: int, version: int) -> int:
    """Takes note of new weights. Returns `version`."""
    transpose(b.flipped[1], weights[1], len(weights[1]))
    for m in range(2 if course.kept[0].size else 0):
        copy(course.kept[m][row, version], weights[m], len(weights[m]))
    return version


@jit
def _read(b: Buffers, course: Course, level: Level, weights: Pair, row: int, p: int, again: bool) -> None:
    """Fills the buffers up to `delta`, for piece p. `again` takes the three products from the first time."""
    times, place = times_of(course.plan, row, p), course.plan.pieces[row, p]
    size, rows = len(times), round_up(len(times) + 1)
    before = level.x[row, course.plan.tokens[row, place[FIRST] - 1]] if p else level.previous[row, 0]
    copy(b.stream, before, 1)
    clear(b.stream, 0, 1 if place[RESTARTS] else 0)
    gather(b.stream[1:], level.x[row], times, 0)
    clear(b.stream, size + 1, rows)
    products, at = (b.z, b.output, b.back), place[FIRST] + p
    if again:
        for i, product in enumerate(products):
            copy(product, course.products[i][row, at:], size + 1)
            clear(product, size + 1, rows)
    else:
        multiply(b.z, b.stream, weights[0], rows)
    activate(b.hidden, b.z, rows)
    if not again:
        multiply(b.output, b.hidden, weights[1], rows)

    gather(b.miss, level.target[row], times, 0)
    for t in range(size):
        for j in range(0, b.miss.shape[1], LANES):
            miss = load(b.output, t, j) - load(b.miss, t, j)
            store(b.miss, t, j, miss)
            store(b.error, t, j, level.lr[row, times[t], 0] * miss)
    clear(b.error, size, rows)
    if not again:
        multiply(b.back, b.error, b.flipped[1], round_up(size))
        for i in range(len(products) if course.products[0].size else 0):
            copy(course.products[i][row, at:], products[i], size + 1)
    for t in range(size):
        for j in range(0, b.z.shape[1], LANES):
            store(b.delta, t, j, load(b.back, t, j) * silu(load(b.z, t, j))[1])
    clear(b.delta, size, rows)


@jit
def _piece_backward(b: Buffers, lr: Array, dy: Array, d: Level, down: Array, row: int, times: Array) -> None:
    dweights, dsums = _of(d.weights, row), _of(d.pending, row)
    size, errors, rows = len(times), round_up(len(times)), round_up(len(times) + 1)
    multiply(b.dback, b.stream, dsums[0], errors)
    for t in range(size):
        for j in range(0, b.z.shape[1], LANES):
            (_, slope, bend), ddelta = silu(load(b.z, t, j)), load(b.dback, t, j)
            store(b.dback, t, j, ddelta * slope)
            store(b.back, t, j, ddelta * bend * load(b.back, t, j))  # from here on, a part of z's gradient
    clear(b.back, size, rows)
    derror = b.output
    multiply(derror, b.dback, down, errors)
    add_product(derror, b.hidden, dsums[1], errors)

    clear(b.doutput, 0, rows)
    gather(b.doutput[1:], dy[row], times, 0)
    for t in range(size):
        d.lr[row, times[t], 0] = row_dot(derror, b.miss, t)
        for j in range(0, derror.shape[1], LANES):
            dmiss = lr[row, times[t], 0] * load(derror, t, j)
            store(d.target[row, times[t]], 0, j, 0 - dmiss)
            store(b.doutput, t, j, load(b.doutput, t, j) + dmiss)
    add_outer_products(dweights[1], b.hidden, b.doutput, size + 1)
    add_outer_products(dweights[1], b.dback, b.error, size)

    multiply(b.dz, b.doutput, b.flipped[1], rows)
    add_product(b.dz, b.error, b.dflipped[1], errors)
    for t in range(size + 1):
        for j in range(0, b.z.shape[1], LANES):
            store(b.dz, t, j, load(b.dz, t, j) * silu(load(b.z, t, j))[1] + load(b.back, t, j))
    add_outer_products(dweights[0], b.stream, b.dz, size + 1)
    multiply(b.dstream, b.dz, b.flipped[0], rows)
    add_product(b.dstream, b.delta, b.dflipped[0], errors)
    add(b.dstream[size:], d.previous[row, 0], 1.0, 1)
    scatter(d.x[row], b.dstream[1:], times, 0)
    copy(d.previous[row, 0], b.dstream, 1)


@jit
def _any(matrix: Array) -> bool:
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            if total(maximum(load(matrix, i, j), 0 - load(matrix, i, j))) != 0:
                return True
    return False


@jit
def _step(W: Array, sums: Array, R: Array, course: Course, m: int) -> float:
    """Moves matrix m, and clears its sums. Returns the scale that capped the step."""
    squares = 0.0
    for i in range(len(W)):
        squares += row_dot(sums, sums, i)
    scale = 1 / math.sqrt(1 + squares / course.longest_squares[m])
    for i in range(len(W)):
        for j in range(0, W.shape[1], LANES):
            floor = load(R, i, j)
            store(W, i, j, floor + course.retention * (load(W, i, j) - floor) - scale * load(sums, i, j))
            store(sums, i, j, zeros(W))
    return scale


@jit
def _step_backward(around: Any, gradients: Any, scale: float, course: Course, m: int) -> float:
    """Returns the retention's gradient. The step is found again from the weights `around` it."""
    (W, moved, R), (dW, dsums, dR), retention = around, gradients, course.retention
    along = dretention = 0.0
    for i in range(len(W)):
        with_step = with_change = zeros(W)
        for j in range(0, W.shape[1], LANES):
            change = load(W, i, j) - load(R, i, j)
            step = load(R, i, j) + retention * change - load(moved, i, j)
            store(dsums, i, j, step)
            with_step += load(dW, i, j) * step
            with_change += load(dW, i, j) * change
        along, dretention = along + total(with_step), dretention + total(with_change)
    # A longer sum gets a smaller scale, which takes back some of the gradient that lies along it.
    along *= scale / course.longest_squares[m]
    for i in range(len(W)):
        for j in range(0, W.shape[1], LANES):
            dmoved = load(dW, i, j)
            store(dsums, i, j, along * load(dsums, i, j) - scale * dmoved)
            store(dR, i, j, load(dR, i, j) + (1 - retention) * dmoved)
            store(dW, i, j, retention * dmoved)
    return dretention
