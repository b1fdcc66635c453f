"""One call's forward and backward passes: from tensors to the kernels' arrays, and back."""

from collections.abc import Sequence
from functools import lru_cache, partial
from threading import get_ident
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops._cpu import _backward, _forward, _pieces
from fastweights.ops._cpu._backward import Gradients, Tables, Work
from fastweights.ops._cpu._launch import array, launch
from fastweights.ops._cpu._pieces import PIECE, Kept, Layer, Options, Piece, Plan, Rows, Streams
from fastweights.ops._cpu._vectors import LANES, Array, round_up
from fastweights.ops._network import Update

_NO_FLAGS = np.zeros((0, 0), bool)


class Pass:
    """One call, on flat lists of tensors: `Tokens`, then each layer's W, each S, each anchor and each R."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        position: Tensor,
        mask: Tensor | None,
        reset: Tensor | None,
        update: Update,
    ) -> None:
        batch, time, self.heads, size = inputs[0].shape
        self.depth, self.dtype, self.padded = (len(inputs) - 6) // 4, inputs[6].dtype, mask is not None
        self.like = [(x.shape, x.dtype) for x in inputs]
        hidden = inputs[6].shape[-1] if self.depth == 2 else 0
        self.sizes = round_up(size), round_up(hidden), round_up(inputs[2].shape[-1])
        self.aligned = self.sizes == (size, hidden, inputs[2].shape[-1])
        self.options = Options(
            self.depth == 2,
            update.rule == "delta",
            update.objective == "squared_error",
            update.decay_to == "initial",
            update.reads,
            update.hidden_rate,
        )
        self.plan, self.end_position = make_plan(position, time, update.chunk_size, mask, reset)
        self.moves_anchor = reset is not None or bool(self.plan.pieces[:, :, _pieces.CLOSES].any())
        self.memories = batch * self.heads
        self.work = 8 * self.memories * time * (2 * hidden or size) * self.sizes[2]

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        """Without `keep`, there can be no backward pass, and an anchor that stands still is not copied."""
        tokens, state = self._widened(inputs)
        moving = (3 if keep or self.moves_anchor else 2) * self.depth
        end = [*map(_copy, state[:moving]), *state[moving:]]
        y, surprise = (self._result(x, zero=not self.options.reads) for x in tokens[2:4])
        kept = self._empty_kept(tokens[0].shape[1] if keep else 0)
        launch(
            _forward.forward,
            self.dtype,
            self.memories,
            self.work,
            self.plan,
            self.options,
            Streams(*map(array, tokens)),
            *self._layers(end),
            array(y),
            array(surprise),
            Kept(*map(array, kept)),
            scratch=partial(_thread_buffers, _piece, self.sizes, self.dtype),
        )
        y = _narrowed(y, self.like[2][0], self.like[0][1])
        last = [_narrowed(w, *like) for w, like in zip(end[: 3 * self.depth], self.like[6:], strict=False)]
        return [y, surprise, self.end_position, *last], (tokens, state[2 * self.depth :], kept)

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        tokens, anchors_and_initial, kept = saved
        dy, *dend = doutputs
        dtokens = [self._result(x) for x in tokens]
        dstate = [_copy(self._widen(d, 2)) for d in dend] + [
            _copy(w).zero_() for w in anchors_and_initial[self.depth :]
        ]
        launch(
            _backward.backward,
            self.dtype,
            self.memories,
            3 * self.work,
            self.plan,
            self.options,
            Streams(*map(array, tokens)),
            *self._layers(2 * anchors_and_initial),  # The kernel takes W and S from `kept`.
            Kept(*map(array, kept)),
            array(self._widen(dy, 1)),
            Streams(*map(array, dtokens)),
            *self._layers(dstate),
            scratch=partial(_thread_buffers, _gradients, self.sizes, self.dtype),
        )
        return [_narrowed(d, *like) for d, like in zip(dtokens + dstate, self.like, strict=True)]

    def _widened(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        tokens = [self._widen(x, x.ndim - 3) for x in inputs[:6]]
        return tokens, [self._widen(w, 2) for w in inputs[6:]]

    def _widen(self, x: Tensor, dimensions: int) -> Tensor:
        """`x` in the state's type, with its last `dimensions` padded to whole vectors. Zeros stay zeros."""
        x = x if x.dtype == self.dtype else x.to(self.dtype)
        if self.aligned or not dimensions:
            return x
        return F.pad(x, [side for i in range(1, dimensions + 1) for side in (0, -x.shape[-i] % LANES)])

    def _result(self, like: Tensor, zero: bool = False) -> Tensor:
        """The kernels never touch padding, so it must start at zero."""
        return like.new_zeros(like.shape) if zero or self.padded else like.new_empty(like.shape)

    def _layers(self, state: Sequence[Tensor]) -> tuple[Layer, Layer]:
        upper = Layer(*map(array, state[self.depth - 1 :: self.depth]))
        if self.depth == 1:
            return Layer(*[np.empty((*upper.W.shape[:2], 0, 0), upper.W.dtype)] * 4), upper
        return Layer(*map(array, state[::2])), upper

    def _empty_kept(self, time: int) -> list[Tensor]:
        size, hidden, out = self.sizes
        pieces = int(self.plan.counts.max(initial=0)) if time else 0
        shapes = (
            (pieces, 2, size if hidden else 0, hidden),
            (pieces, 2, hidden or size, out),
            (time, out),
            (time, hidden if self.options.reads else 0),
        )
        return [
            torch.empty(len(self.end_position), self.heads, *shape, dtype=self.dtype, device="cpu")
            for shape in shapes
        ]


def make_plan(
    position: Tensor, time: int, chunk_size: int, mask: Tensor | None, reset: Tensor | None
) -> tuple[Plan, Tensor]:
    """The call's pieces, and each row's position after them."""
    batch, end = len(position), np.array(position.numpy(), np.int64)
    most = time if reset is not None else min(time, time // chunk_size + time // PIECE + 2)
    plan = Plan(*(np.zeros(shape, np.int64) for shape in ((batch, time), (batch, most, 5), batch)))
    flags = (_NO_FLAGS if x is None else array(x) for x in (mask, reset))
    launch(_pieces.plan, torch.int64, batch, 0, plan, end, chunk_size, *flags)
    return plan, torch.from_numpy(end)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _narrowed(x: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if x.shape != shape:
        x = _copy(x[tuple(map(slice, shape))])
    return x if x.dtype == dtype else x.to(dtype)


def _thread_buffers(make: Any, sizes: tuple[int, ...], dtype: torch.dtype) -> Any:
    return _buffers(get_ident(), make, sizes, dtype)


@lru_cache(4 * (torch.get_num_threads() + 8))
def _buffers(thread: int, make: Any, sizes: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Kept from call to call, as fresh pages cost more than a short call's work."""
    # torch starts each buffer on a cache line, where NumPy does not.
    return make(lambda *shape: torch.zeros(shape, dtype=dtype, device="cpu").numpy(), *sizes)


def _rows(new: Any, inputs: int, outputs: int) -> Rows:
    return Rows(new(PIECE, inputs), new(PIECE, outputs), new(PIECE, inputs), new(PIECE, outputs))


def _piece(new: Any, size: int, hidden: int, out: int) -> Piece:
    lower, upper = _rows(new, size if hidden else 0, hidden), _rows(new, hidden or size, out)
    first: Rows = lower if hidden else upper
    return Piece(
        lower,
        upper,
        k=first.x,
        q=first.h,
        v=new(PIECE, out),
        gates=new(4, PIECE),
        z=new(PIECE, hidden),
        back=new(PIECE, hidden),
        prediction=new(PIECE, out),
        flipped_anchor=new(out, hidden),
        strip=new(max(size, hidden), _forward.STRIP_WIDTH),
    )


def _work(new: Any, inputs: int, outputs: int) -> Work:
    flipped: list[Array] = [new(outputs, inputs) for _ in range(4)]
    return Work._make(
        [
            _rows(new, inputs, outputs),
            new(inputs, PIECE),
            new(outputs, PIECE),
            *flipped,
            new(inputs, outputs),
            new(PIECE, inputs),
            new(PIECE, outputs),
        ]
    )


def _gradients(new: Any, size: int, hidden: int, out: int) -> Gradients:
    lower, upper = _work(new, size if hidden else 0, hidden), _work(new, hidden or size, out)
    tables = Tables(*(new(*_backward.TABLE_SHAPE) for _ in range(4)), *(new(PIECE, PIECE) for _ in range(3)))
    first = lower.d if hidden else upper.d
    return Gradients(_piece(new, size, hidden, out), lower, upper, tables, first.x, first.h, new(3, PIECE))
