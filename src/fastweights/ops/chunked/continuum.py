"""A continuum level, a period at a time. Inside a period the weights stand still, so tokens go in parallel.

The first half of this file is one period's arithmetic. The second half, from `scan`, cuts a call into
periods.

The MLP is y = SiLU(x U) D. With x′ the input one token earlier, and h′ = SiLU(x′ U), a period takes

    error = lr (h′ D − target)
    delta = (error Dᵀ) ∘ SiLU′(x′ U)
    sums  = x′ᵀ delta for U, and h′ᵀ error for D

That is five matrix products, and ten for their gradients. The backward pass is written by hand, as autograd
takes a tenth longer, and half as much memory again.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops import continuum
from fastweights.ops.continuum import LevelState, Schedule, Waiting
from fastweights.ops.layout import Blocks, free_to_read, join_time, known, note_position, noted_position, take
from fastweights.ops.matrices import plus_product, product
from fastweights.ops.state import Weights, map_tensors, where_rows

# Some rows, `[batch]`; or a bool, where Python knows that they are all or none.
_Rows = Tensor | bool
# Enough tokens for their products to be efficient. A limit keeps the state's size free of the period.
_MOST_WAITING = 64


class Period(NamedTuple):
    """At most one period of each row. Slots after a row's tokens hold zeros."""

    x: Tensor  # [batch, width, dim]
    target: Tensor  # [batch, width, dim]
    lr: Tensor  # [batch, width, 1]
    counts: Tensor | None = None  # [batch]: each row's tokens; None if every slot holds one


def learn(stream: Tensor, period: Period, weights: Weights, pending: Weights) -> tuple[Tensor, Weights]:
    """A period's outputs `[batch, width, dim]`, and `pending` plus its steps. An empty `pending` is zero.

    `stream` `[batch, 1 + width, dim]` is the input before the period, and then the period's.
    """
    inputs = stream, period.target, period.lr, *weights, *pending
    y, *sums = _learn(*inputs)[0] if _is_plain() else _Learn.apply(*inputs)
    return y, tuple(sums)


def _is_plain() -> bool:
    # The compiler does better from the plain operations: it fuses them, and drops those that nobody uses.
    return not torch.is_grad_enabled() or torch.compiler.is_compiling()


def _learn(
    stream: Tensor, target: Tensor, lr: Tensor, up: Tensor, down: Tensor, *pending: Tensor
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The outputs and the two sums; and the activations that the backward pass needs."""
    # One pass serves both purposes, as the output that a token reads is the next token's prediction.
    z = product(stream, up)
    gate = torch.sigmoid(z)
    hidden = z * gate if torch.is_grad_enabled() else z.mul_(gate)
    outputs = product(hidden, down)

    miss = outputs[:, :-1] - target
    error = lr * miss
    back = product(error, down.mT)
    delta = _slope(gate[:, :-1], hidden[:, :-1]).mul_(back)
    lefts, rights = (stream[:, :-1].mT, hidden[:, :-1].mT), (delta, error)
    sums = map(_plus_product, pending, lefts, rights) if pending else map(product, lefts, rights)
    return (outputs[:, 1:], *sums), (gate, hidden, miss, back)


def _slope(gate: Tensor, hidden: Tensor) -> Tensor:
    """SiLU′ = σ + SiLU (1 − σ), in one pass and without another exponential."""
    return torch.lerp(gate, gate.new_ones(()), hidden)


def _plus_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # For one token, this passes over `total` once, where `baddbmm` copies it first.
    return torch.addcmul(total, a, b) if b.shape[1] == 1 else plus_product(total, a, b)


class _Learn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, target: Tensor, lr: Tensor, *matrices: Tensor) -> Any:
        results, activations = _learn(stream, target, lr, *matrices)
        # Training seldom uses the state after the last period. Its gradient then comes as None, not zeros.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stream, lr, *matrices[:2], *activations)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, *dsums: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.autocast(saved[0].device.type, enabled=False):
            # `pending` has the gradients of the sums, if it was given.
            return (*_learn_backward(dy, dsums, saved), *dsums)[: len(ctx.needs_input_grad)]


def _learn_backward(dy: Tensor | None, given: tuple[Tensor | None, ...], saved: Weights) -> tuple[Any, ...]:
    """The gradients of the stream, the target, the rate, U and D, from those of the outputs and the sums."""
    stream, lr, up, down, gate, hidden, miss, back = saved
    slope = _slope(gate, hidden)
    doutputs = torch.zeros_like(stream) if dy is None else F.pad(dy, (0, 0, 1, 0))
    if all(d is None for d in given):
        dz = product(doutputs, down.mT).mul_(slope)
        return product(dz, up.mT), None, None, product(stream.mT, dz), product(hidden.mT, doutputs)

    dsums = [torch.zeros_like(W) if d is None else d for d, W in zip(given, (up, down), strict=True)]
    error, delta = lr * miss, back * slope[:, :-1]
    ddelta = product(stream[:, :-1], dsums[0])
    dback = ddelta * slope[:, :-1]
    derror = _add_product(product(dback, down), hidden[:, :-1], dsums[1])
    dlr = torch.linalg.vecdot(derror, miss)[..., None]
    dtarget = derror.mul_(-lr)
    doutputs[:, :-1].sub_(dtarget)
    ddown = _add_product(product(hidden.mT, doutputs), dback.mT, error)

    dhidden = product(doutputs, down.mT)
    _add_product(dhidden[:, :-1], error, dsums[1].mT)
    dz = dhidden.mul_(slope)
    # SiLU″ = SiLU′ + σ (1 − 2 SiLU′), and `delta` is `back` SiLU′.
    bend = torch.sub(back, delta, alpha=2, out=dback)
    dz[:, :-1].addcmul_(ddelta, torch.addcmul(delta, gate[:, :-1], bend, out=bend))

    dstream = product(dz, up.mT)
    _add_product(dstream[:, :-1], delta, dsums[0].mT)
    return dstream, dtarget, dlr, product(stream.mT, dz), ddown


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return plus_product(total, a, b, in_place=True)


def _step(W: Tensor, total: Tensor, R: Tensor, kept: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """One matrix after its step on the sum `total`, and the scale `[batch, 1, 1]` that caps that step."""
    # In two stages, as one long norm in float32 loses digits.
    squares = torch.linalg.vector_norm(total, dim=2, keepdim=True).square().sum(1, keepdim=True)
    scale = torch.rsqrt(1 + squares / _longest_square(W))
    scale = scale if rows is None else scale * rows
    return torch.lerp(R, W, kept).addcmul_(total, scale, value=-1), scale


def _longest_square(W: Tensor) -> float:
    """The squared norm that no step of a matrix like `W` exceeds."""
    return continuum.MAX_CHANGE**2 * W.shape[2]


class _Step(torch.autograd.Function):
    """`_step`. It keeps no sum, as the step can be found again from the weights around it."""

    @staticmethod
    def forward(ctx: Any, W: Tensor, total: Tensor, R: Tensor, kept: Tensor, rows: Tensor | None) -> Any:
        moved, scale = _step(W, total, R, kept, rows)
        ctx.save_for_backward(W, R, kept, moved, scale)
        return moved, scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        W, R, kept, moved, scale = ctx.saved_tensors
        with torch.autocast(W.device.type, enabled=False):
            change = W - R
            dkept = _dots(d, change).sum_to_size(kept.shape)
            step = torch.addcmul(R, change, kept).sub_(moved)
            # A longer sum gets a smaller scale, which takes back some of the gradient that lies along it.
            along = _dots(d, step) * scale / _longest_square(W)
            dW = d * kept
            return dW, (d * -scale).addcmul_(step, along), d - dW, dkept, None


def _dots(a: Tensor, b: Tensor) -> Tensor:
    """`[batch, 1, 1]`: the inner product of each row's two matrices."""
    if len(a) == 1:  # This makes no tensor of their size.
        return torch.dot(a.flatten(), b.flatten()).view(1, 1, 1)
    return (a * b).sum((1, 2), keepdim=True)


# A whole call.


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
    state, whole = state._settled(), Period(x, target, lr)
    level = _Level(state, schedule, fresh)
    start = 0 if fresh else _shared(level.position)
    if mask is None and reset is None and start is not None:
        y = _in_step(level, whole, start)
    elif x.shape[1] == 1:
        y = _one_token(level, whole, mask, reset)
    else:
        y = _row_by_row(level, whole, start, mask, reset)
    return y, level.state()


def can_wait(state: LevelState, period: int) -> bool:
    """Whether one more token is known to end no row's period, and there is room for it to wait."""
    starts, count = _values(state._position), len(state._waiting) + 1
    return bool(starts) and count <= _MOST_WAITING and all((start + count) % period for start in starts)


def read_and_wait(token: Waiting, state: LevelState) -> tuple[Tensor, LevelState]:
    """`scan` for one token that `can_wait`, without gradient.

    No read depends on its step until the period ends. Adding that step now would copy both matrices of
    sums, and cost more than the read. So it waits, to be added with others in one product.
    """
    return continuum.read(token.x, state.weights), state._with_waiting(token)


def learn_token(token: Waiting, state: LevelState, schedule: Schedule) -> LevelState:
    """The state after a token that was read without gradient, and that cannot wait."""
    if not schedule.write:
        state = state._settled()
        return replace(state, _previous=token.x[:, 0], _position=(state._position + 1) % schedule.cycle)
    state = state._with_waiting(token)
    ending = ((state._position + len(state._waiting)) % schedule.period == 0).nonzero()[:, 0]
    if len(ending) < len(state._position) and len(state._waiting) <= _MOST_WAITING:
        return _catch_up_in(ending, state, schedule)
    return _catch_up(state, schedule)


def _catch_up(state: LevelState, schedule: Schedule) -> LevelState:
    """Learns the waiting tokens, and steps in the rows whose period the last one ends."""
    level = _Level(state._settled(), schedule, fresh=False)
    level.close(*level.move_on(0))
    return level.state()


def _catch_up_in(rows: Tensor, state: LevelState, schedule: Schedule) -> LevelState:
    """The same in the rows with these indices. In a padded batch, periods end at different tokens."""
    x, target, lr = (torch.cat(part, 1) for part in zip(*state._waiting, strict=True))
    tokens = map(Waiting, *(part[rows].split(1, 1) for part in (x, target, lr)))
    before = replace(state, _waiting=())._map(lambda tensor: tensor[rows])
    after = _catch_up(replace(before, _waiting=tuple(tokens)), schedule)

    def put(everyone: Weights, theirs: Weights) -> Weights:
        return tuple(old.index_copy(0, rows, new) for old, new in zip(everyone, theirs, strict=True))

    # The tokens go on waiting for the other rows. These rows will count them again, at a rate of zero.
    rates = lr.index_fill(0, rows, 0).split(1, 1)
    return replace(
        state,
        weights=put(state.weights, after.weights),
        _pending=put(state._pending, after._pending),
        _restart=state._restart if schedule.transfer is None else put(state._restart, after._restart),
        _position=state._position.index_copy(0, rows, after._position - len(rates)),
        _waiting=tuple(token._replace(lr=rate) for token, rate in zip(state._waiting, rates, strict=True)),
    )


class _Level:
    """A level on its way through one call. It replaces its tensors, and never writes to them."""

    def __init__(self, state: LevelState, schedule: Schedule, fresh: bool) -> None:
        self.schedule, self.initial = schedule, state._initial
        self.weights, self.restart = state.weights, state._restart
        self.pending = () if fresh else state._pending  # Empty is zero.
        self.previous, self.position = state._previous, state._position

    def state(self) -> LevelState:
        # Rows share their first weights. What moves gets one layout, so that a step compiles only once.
        weights = map_tensors(Tensor.contiguous, self.weights)
        nested = self.schedule.transfer is not None
        restart = map_tensors(Tensor.contiguous, self.restart) if nested else self.restart
        pending = self.pending or tuple(map(torch.zeros_like, weights))
        return LevelState(weights, pending, restart, self.initial, self.previous, self.position)

    def start_documents(self, rows: Tensor) -> None:
        self.weights = where_rows(rows, self.initial, self.weights)
        if self.schedule.transfer is not None:
            self.restart = where_rows(rows, self.initial, self.restart)
        self.pending = tuple(torch.where(rows[:, None, None], 0, total) for total in self.pending)
        self.previous = torch.where(rows[:, None], 0, self.previous)
        self.position = torch.where(rows, 0, self.position)

    def advance(self, period: Period, goes_on: bool = False) -> Tensor:
        """`read`, for rows that may each be at a position of their own.

        `goes_on` says that every row has more tokens in this call. Then each has ended its period, or is
        about to start a document and lose its weights, so all can step.
        """
        period_ends, cycle_ends = self.move_on(period.x.shape[1] if period.counts is None else period.counts)
        return self.read(period, goes_on or period_ends, cycle_ends)

    def move_on(self, tokens: Tensor | int) -> tuple[_Rows, _Rows]:
        """Counts each row's `tokens`. Returns the rows whose period ends, and those whose cycle does."""
        self.position = (self.position + tokens) % self.schedule.cycle

        def at_end_of(size: int) -> _Rows:
            rows = self.position % size == 0
            return _all_or_none(rows & (tokens > 0) if isinstance(tokens, Tensor) else rows)

        nested = self.schedule.transfer is not None
        return at_end_of(self.schedule.period), nested and at_end_of(self.schedule.cycle)

    def read(self, period: Period, period_ends: _Rows, cycle_ends: _Rows) -> Tensor:
        """The outputs `[batch, width, dim]`. The level steps in the rows whose period ends."""
        previous, weights, counts = self.previous, self.weights, period.counts
        stream = torch.cat([previous[:, None], period.x], 1)
        # It is a copy, so that a state does not keep the whole of `stream` alive.
        self.previous = stream[:, -1].clone() if counts is None else take(stream, counts[:, None])[:, 0]
        if self.schedule.write:
            y, self.pending = learn(stream, period, weights, self.pending)
            self.close(period_ends, cycle_ends)
        else:
            y = continuum.read(period.x, weights)
        return continuum.with_surprise(y, previous, period.target, weights) if self.schedule.traced else y

    def close(self, period_ends: _Rows, cycle_ends: _Rows) -> None:
        """Steps and restarts, just after the sums were added to."""
        if period_ends is not False and self.schedule.gated:
            period_ends = _all_or_none(continuum.was_taught(self.pending) & period_ends)
        if period_ends is not False:
            self._step(period_ends.view(-1, 1, 1) if isinstance(period_ends, Tensor) else None)
        if cycle_ends is not False and (transfer := self.schedule.transfer) is not None:
            moved = continuum.next_restart(self.restart, self.weights, transfer)
            both = moved, moved
            if isinstance(cycle_ends, Tensor):
                both = where_rows(cycle_ends, both, (self.restart, self.weights))
            self.restart, self.weights = both

    def _step(self, rows: Tensor | None) -> None:
        """`ops.continuum.step` in `rows` `[batch, 1, 1]`, or in all. Other rows stay, bit for bit."""
        # The other rows get a retention of 1 and a step of 0, which spares a pass to choose afterwards.
        kept = self.schedule.retention.to(self.weights[0].dtype)
        kept = kept if rows is None else torch.where(rows, kept, 1)
        step = _step if _is_plain() else _Step.apply
        each = zip(self.weights, self.pending, self.initial, strict=True)
        self.weights = tuple(step(*matrices, kept, rows)[0] for matrices in each)
        self.pending = () if rows is None else tuple(torch.where(rows, 0, total) for total in self.pending)


def _in_step(level: _Level, whole: Period, position: int) -> Tensor:
    """Rows that are all at `position`, with no padding or reset. Python knows where each period ends."""
    size, cycle, time = level.schedule.period, level.schedule.cycle, whole.x.shape[1]
    first, outputs = size - position % size, []
    sizes = [first, *(min(size, time - start) for start in range(first, time, size))]
    # Splitting into one piece would copy every gradient.
    for period in [whole] if time <= first else map(Period, *(x.split(sizes, 1) for x in whole[:3])):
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


def _values(x: Tensor) -> list[int]:
    """The values in `x` `[batch]`; or none, if Python cannot know them without waiting for a device."""
    if free_to_read(x):
        return x.tolist()
    noted = noted_position(x)
    return [] if noted is None else [noted]


def _shared(x: Tensor) -> int | None:
    """The value that every row of `x` is known to have, if there is one."""
    found = set(_values(x))
    return found.pop() if len(found) == 1 else None


def _all_or_none(rows: Tensor) -> _Rows:
    """`rows`, or a bool if they are known to be all or none."""
    found = _shared(rows)
    return rows if found is None else bool(found)
