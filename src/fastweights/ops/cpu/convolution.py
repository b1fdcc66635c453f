"""A causal depthwise convolution, SiLU, and each head scaled to unit length, in one pass over memory.

Channels come in groups, one for each head of each part: the queries, keys and values, say. A token is a
matrix `[groups, size]`, and the result is `[parts, batch, time, heads, size]`, so each part is contiguous.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.cpu.elementwise import (
    activate,
    add,
    clear,
    copy,
    normalize,
    normalize_backward,
    times_slope,
)
from fastweights.ops.cpu.launch import Kernel, flags, new_buffer
from fastweights.ops.cpu.passes import result_like
from fastweights.ops.cpu.plans import heads_among, rows_among
from fastweights.ops.cpu.vectors import Array, every, inlined, inlined_early, jit, load, store

# A token's place is its time, or −1 for the history's last, −2 for the one before, and so on.
_NOWHERE = -(2**62)
_WORK_FOR_A_NUMBER = 40  # SiLU is most of it


class Stream(NamedTuple):
    """The convolution's inputs, or their gradients."""

    x: Array  # [batch, time, groups, size]
    history: Array  # [batch, taps − 1, groups, size]
    weight: Array  # [1, taps, groups, size]; its gradient has one for each row


class Scratch(NamedTuple):
    previous: Array  # [time + 1]: the place of the document's last real token before each time
    z: Array  # [groups, size]: one token, before SiLU
    y: Array  # the same after it
    dz: Array
    scales: Array  # [groups]


class Call(NamedTuple):
    mask: Array
    reset: Array
    unit: bool  # scale each head to unit length
    epsilon: float


def convolve(
    x: Tensor,
    history: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    parts: int,
    epsilon: float | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the new history. With an `epsilon` for its square, each head gets unit length.

    The three tensors are as in `Stream`, in one type, with a `size` that is a multiple of `LANES`.
    """
    call = Call(flags(mask), flags(reset), epsilon is not None, epsilon or 0.0)
    if torch.is_grad_enabled():
        return _Convolve.apply(x, history, weight, parts, call)
    return _run_forward(x, history, weight, parts, call)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, history: Tensor, weight: Tensor, parts: int, call: Call) -> Any:
        ctx.save_for_backward(x, history, weight)
        # The caller may change its flags before the backward pass.
        ctx.call = call._replace(mask=call.mask.copy(), reset=call.reset.copy())
        return _run_forward(x, history, weight, parts, call)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dtail: Tensor) -> tuple[Tensor | None, ...]:
        x, history, weight = inputs = ctx.saved_tensors
        dx = result_like(x, ctx.call.mask.size > 0)
        d = Stream(dx, history.new_zeros(history.shape), weight.new_zeros(len(x), *weight.shape[1:]))
        # This is how autograd lays out the parts' gradients when it joins them, so nothing is copied.
        _launch(backward, Stream(*inputs), ctx.call, dy.movedim(0, 2).flatten(2, 3), dtail, d)
        return dx, d.history, d.weight.sum(0, keepdim=True), None, None


def _run_forward(x: Tensor, history: Tensor, weight: Tensor, parts: int, call: Call) -> tuple[Tensor, Tensor]:
    batch, time, groups, size = x.shape
    y = (x.new_zeros if call.mask.size else x.new_empty)(parts, batch, time, groups // parts, size)
    tail = history.new_zeros(history.shape)
    _launch(forward, Stream(x, history, weight), call, y, tail)
    return y, tail


def _launch(kernel: Kernel, stream: Stream, *arguments: Any) -> None:
    (batch, time, groups, size), dtype = stream.x.shape, stream.x.dtype

    def scratch() -> Scratch:
        z, y, dz = new_buffer(dtype, 3, groups, size)
        return Scratch(np.empty(time + 1, np.int64), z, y, dz, np.empty(groups, z.dtype))

    work = _WORK_FOR_A_NUMBER * stream.x.numel()
    kernel.run_on_tensors(batch * groups, work, stream, *arguments, scratch=scratch)


@Kernel
def forward(
    first: int, stop: int, scratch: Scratch, stream: Stream, call: Call, y: Array, tail: Array
) -> None:
    """For groups `first` up to `stop`, numbered row by row. `tail` starts at zero."""
    _, time, groups, _ = stream.x.shape
    for row in rows_among(first, stop, groups):
        ours = heads_among(first, stop, groups, row)
        _link(scratch.previous, call, row)
        for t in range(time):
            if call.mask.size and not call.mask[row, t]:
                continue
            _one_token(scratch, stream, call, row, t, ours)
            part, head = divmod(ours.start, y.shape[3])
            for group in range(len(ours)):
                copy(y[part, row, t, head], scratch.y[group])
                part, head = (part + 1, 0) if head + 1 == y.shape[3] else (part, head + 1)

        place = scratch.previous[time]
        for slot in range(tail.shape[1] - 1, -1, -1):
            if place == _NOWHERE:
                break
            copy(tail[row, slot, ours.start :], _token(stream, row, place, ours))
            place = _before(scratch.previous, place)


@Kernel
def backward(
    first: int, stop: int, scratch: Scratch, stream: Stream, call: Call, dy: Array, dtail: Array, d: Stream
) -> None:
    """`dy` is laid out like x. The gradients of the history and the weight start at zero."""
    _, time, groups, _ = stream.x.shape
    for row in rows_among(first, stop, groups):
        ours = heads_among(first, stop, groups, row)
        dz = scratch.dz[: len(ours)]
        _link(scratch.previous, call, row)
        for t in range(time):
            if call.mask.size and not call.mask[row, t]:
                continue
            _one_token(scratch, stream, call, row, t, ours)
            copy(dz, dy[row, t, ours.start : ours.stop])
            for group in range(len(ours) if call.unit else 0):
                normalize_backward(dz[group], scratch.y[group], scratch.scales[group])
            times_slope(dz, dz, scratch.z[: len(ours)])
            clear(d.x[row, t, ours.start : ours.stop])
            place = t
            for lag in range(stream.weight.shape[1]):
                if place == _NOWHERE:
                    break
                _add_products(_token(d, row, place, ours), dz, stream.weight[0, lag, ours.start :])
                _add_products(d.weight[row, lag, ours.start :], dz, _token(stream, row, place, ours))
                place = _before(scratch.previous, place)

        place = scratch.previous[time]
        for slot in range(dtail.shape[1] - 1, -1, -1):
            if place == _NOWHERE:
                break
            add(_token(d, row, place, ours), dtail[row, slot, ours.start : ours.stop], 1.0)
            place = _before(scratch.previous, place)


@jit
def _link(previous: Array, call: Call, row: int) -> None:
    last = -1
    for t in range(len(previous) - 1):
        previous[t] = _NOWHERE if call.reset.size and call.reset[row, t] else last
        if not call.mask.size or call.mask[row, t]:
            last = t
    previous[-1] = last


@inlined
def _before(previous: Array, place: int) -> int:
    return previous[place] if place >= 0 else place - 1


@inlined_early
def _token(stream: Stream, row: int, place: int, groups: range) -> Array:
    return (stream.x if place >= 0 else stream.history)[row, place, groups.start : groups.stop]


@inlined
def _one_token(scratch: Scratch, stream: Stream, call: Call, row: int, t: int, groups: range) -> None:
    """Fills the first rows of the scratch's z, y and scales."""
    z, place = scratch.z[: len(groups)], t
    clear(z)
    for lag in range(stream.weight.shape[1]):
        if place == _NOWHERE:
            break
        _add_products(z, _token(stream, row, place, groups), stream.weight[0, lag, groups.start :])
        place = _before(scratch.previous, place)
    activate(scratch.y, z)
    for group in range(len(groups) if call.unit else 0):
        scratch.scales[group] = normalize(scratch.y[group], call.epsilon)


@inlined
def _add_products(target: Array, a: Array, b: Array) -> None:
    """target += a ∘ b, for as many numbers as `a` has."""
    for at in every(a):
        store(target, at, load(target, at) + load(a, at) * load(b, at))
