"""A continuum level a period at a time. Inside a period the weights stand still, so tokens go in parallel."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers._continuum._passes import Decay, Period, last_input, learn, step_rows
from fastweights.layers._continuum._period import LevelState, Schedule, Waiting, next_restart
from fastweights.ops._layout import Blocks, free_to_read, join_time, known, note_position, noted_position
from fastweights.ops._state import Weights, where_rows

# Some rows, `[batch]`; or a bool, where Python knows that they are all or none.
_Rows = Tensor | bool
# Enough tokens for their products to be efficient. A limit keeps the state's size free of the period.
_MOST_WAITING = 64


def scan(
    x: Tensor,
    target: Tensor,
    lr: Tensor,
    state: LevelState,
    schedule: Schedule,
    mask: Tensor | None,
    reset: Tensor | None,
    *,
    fresh: bool,
) -> tuple[Tensor, LevelState]:
    """Outputs and the last state. `x` and `target` are `[batch, time, dim]`, and `lr` `[batch, time, 1]`.

    `fresh` says that `state` has read nothing, which off the CPU cannot be seen without waiting for it.
    """
    level, whole = _Level(state._settled(), schedule, fresh), Period(x, target, lr)
    start = 0 if fresh else _shared_position(level.position)
    if mask is None and reset is None and start is not None:
        y = _in_step(level, whole, start)
    elif x.shape[1] == 1:
        y = _one_token(level, whole, mask, reset)
    else:
        y = _row_by_row(level, whole, start, mask, reset)
    return y, level.state()


def can_wait(state: LevelState, period: int) -> bool:
    """Whether one more token is known to end no row's period, and there is room for it to wait."""
    if free_to_read(state._position):
        furthest = max([position % period for position in state._position.tolist()], default=0)
    elif (start := noted_position(state._position)) is not None:
        furthest = start % period
    else:
        return False
    return len(state._waiting) < min(period - 1 - furthest, _MOST_WAITING)


def read_and_wait(token: Waiting, state: LevelState) -> tuple[Tensor, LevelState]:
    """`scan` for one token that `can_wait`, without gradient.

    No read depends on its step until the period ends. Adding that step now would copy both matrices of
    sums, and cost more than the read. So it waits, to be added with others in one product.
    """
    return _read(token.x, state.weights), state._with_waiting(token)


class _Level:
    """A level on its way through one call. It replaces its tensors, and never writes to them."""

    def __init__(self, state: LevelState, schedule: Schedule, fresh: bool) -> None:
        self.schedule, self.initial = schedule, state._initial
        self.weights, self.restart = state.weights, state._restart
        self.pending = None if fresh else state._pending  # None is zero.
        self.previous, self.position = state._previous, state._position
        self._fresh = fresh
        self._known_decay: Decay | None = None

    def state(self) -> LevelState:
        # Rows share their first weights. What moves gets one layout, so that a step compiles only once.
        weights = _dense(self.weights)
        restart = self.restart if self.schedule.transfer is None else _dense(self.restart)
        pending = self.pending or tuple(map(torch.zeros_like, weights))
        return LevelState(weights, pending, restart, self.initial, self.previous, self.position)

    def start_documents(self, rows: Tensor) -> None:
        self.weights = where_rows(rows, self.initial, self.weights)
        if self.schedule.transfer is not None:
            self.restart = where_rows(rows, self.initial, self.restart)
        if self.pending is not None:
            self.pending = tuple(torch.where(rows[:, None, None], 0, total) for total in self.pending)
        self.previous = torch.where(rows[:, None], 0, self.previous)
        self.position = torch.where(rows, 0, self.position)

    def advance(self, period: Period, goes_on: bool = False) -> Tensor:
        """`read`, for rows that may each be at a position of their own.

        `goes_on` says that every row has more tokens in this call. Then each has ended its period, or is
        about to start a document and lose its weights, so all can step.
        """
        tokens = period.x.shape[1] if period.counts is None else period.counts
        self.position = (self.position + tokens) % self.schedule.cycle

        def at_end_of(size: int) -> _Rows:
            rows = self.position % size == 0
            return _all_or_none(rows if period.counts is None else rows & (period.counts > 0))

        nested = self.schedule.transfer is not None
        return self.read(
            period, goes_on or at_end_of(self.schedule.period), nested and at_end_of(self.schedule.cycle)
        )

    def read(self, period: Period, period_ends: _Rows, cycle_ends: _Rows) -> Tensor:
        """The outputs `[batch, width, dim]`. The level steps in the rows whose period ends."""
        if not self.schedule.write:
            self.previous = last_input(torch.cat([self.previous[:, None], period.x], 1), period.counts)
            return _read(period.x, self.weights)

        inputs = period, self.previous, self.weights, self.pending
        if period_ends is True:
            y, self.previous, self.weights = learn(*inputs, self._decay())
            self.pending = None
        else:
            y, self.previous, self.pending = learn(*inputs, None)
            if period_ends is not False:
                self._step_in_rows(period_ends, self.pending)
        if cycle_ends is not False and (transfer := self.schedule.transfer) is not None:
            moved = next_restart(self.restart, self.weights, transfer)
            self.restart = _where(cycle_ends, moved, self.restart)
            self.weights = _where(cycle_ends, self.restart, self.weights)
        return y

    def _decay(self) -> Decay:
        if self._known_decay is None:
            retention = self.schedule.retention.to(self.initial[0].dtype)
            initial = (R[:1] if self._fresh else R for R in self.initial)  # Fresh rows are all alike.
            self._known_decay = Decay(retention, tuple(R * (1 - retention) for R in initial))
        return self._known_decay

    def _step_in_rows(self, rows: Tensor, pending: Weights) -> None:
        rows = rows.view(-1, 1, 1)
        self.weights = step_rows(rows, self.weights, pending, self.initial, self.schedule.retention)
        self.pending = tuple(torch.where(rows, 0, total) for total in pending)


def _read(x: Tensor, weights: Weights) -> Tensor:
    return torch.bmm(F.silu(torch.bmm(x, weights[0])), weights[1])


def _in_step(level: _Level, whole: Period, position: int) -> Tensor:
    """Rows that are all at `position`, with no padding or reset. Python knows where each period ends."""
    size, cycle = level.schedule.period, level.schedule.cycle
    outputs = []
    for period in _cut(whole, size - position % size, size):
        position = (position + period.x.shape[1]) % cycle
        outputs.append(level.read(period, position % size == 0, position == 0))
    level.position = note_position(torch.full_like(level.position, position), position)
    return join_time(outputs)


def _one_token(level: _Level, token: Period, mask: Tensor | None, reset: Tensor | None) -> Tensor:
    """It cannot cross the end of a period, so there is nothing to deal out."""
    if reset is not None and not known(~reset.any()):
        level.start_documents(reset[:, 0])
    if mask is not None:
        token = Period(token.x, token.target, token.lr * mask[..., None], mask[:, 0].long())
    return level.advance(token)


def _row_by_row(
    level: _Level, whole: Period, start: int | None, mask: Tensor | None, reset: Tensor | None
) -> Tensor:
    """Rows whose periods may end at different tokens. All are at `start` now, unless that is None."""
    size = level.schedule.period
    position = level.position % size
    if start is not None:
        note_position(position, start % size)
    blocks = Blocks.deal(position, whole.x.shape[1], size, mask, reset)
    # With resets, dealing has waited for the device already.
    readable = free_to_read(blocks.last) or (reset is not None and not torch.compiler.is_compiling())
    first_to_end, outputs = int(blocks.last.min()) if readable else 0, []
    for i, (filled, restarts, x, target, lr) in enumerate(blocks.each(whole.x, whole.target, whole.lr)):
        if restarts is not None:
            level.start_documents(restarts)
        period = Period(x, target, lr, None if filled is None else filled.sum(1))
        outputs.append(level.advance(period, goes_on=i < first_to_end))
    return blocks.gather(outputs)


def _cut(whole: Period, first: int, size: int) -> Iterator[Period]:
    """`whole` in pieces of `size` tokens, after one of `first`."""
    time = whole.x.shape[1]
    if time <= first:  # Splitting into one piece would copy every gradient.
        return iter([whole])
    sizes = [first, *(min(size, time - start) for start in range(first, time, size))]
    return map(Period, whole.x.split(sizes, 1), whole.target.split(sizes, 1), whole.lr.split(sizes, 1))


def _shared_position(position: Tensor) -> int | None:
    """The position of every row, if they have one, and Python knows it without waiting for a device."""
    return _shared(position) if free_to_read(position) else noted_position(position)


def _shared(values: Tensor) -> int | None:
    """The one value in `values` `[batch]`, if it is free to read and every row has it."""
    found = set(values.tolist()) if free_to_read(values) else set()
    return found.pop() if len(found) == 1 else None


def _all_or_none(rows: Tensor) -> _Rows:
    """`rows`, or a bool if they are known to be all or none."""
    found = _shared(rows)
    return rows if found is None else bool(found)


def _where(rows: _Rows, chosen: Weights, others: Weights) -> Weights:
    if isinstance(rows, Tensor):
        return where_rows(rows, chosen, others)
    return chosen if rows else others


def _dense(weights: Weights) -> Weights:
    return tuple(W.contiguous() for W in weights)
