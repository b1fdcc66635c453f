"""One call's forward and backward passes: from tensors to the kernels' arrays, and back."""

from collections.abc import Sequence
from functools import lru_cache, partial
from threading import get_ident
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.cpu import backward, forward, pieces
from fastweights.ops.cpu.backward import Gradients, Tables, Work
from fastweights.ops.cpu.launch import array, flags, launch, quick_array
from fastweights.ops.cpu.pieces import PIECE, Kept, Layer, Memories, Options, Piece, Plan, Rows, Streams
from fastweights.ops.cpu.vectors import LANES, Array, round_up
from fastweights.ops.network import End, Start, Tokens, Update, flat, unflatten_inputs


class Pass:
    """One call, as `ops.autograd.run_pass` takes it. Its inputs are those of `flatten_inputs`."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        position: Tensor,
        mask: Tensor | None,
        reset: Tensor | None,
        update: Update,
    ) -> None:
        tokens, start = unflatten_inputs(inputs)
        time = tokens.q.shape[1]
        plan, (self.end_position,) = make_plan([position], [update.chunk_size], time, mask, reset)
        self.state = StatePass(start, plan, update)
        self.streams = Padding(tokens, self.state.dtype)
        self.skips_tokens = mask is not None

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        """Without `keep`, there can be no backward pass."""
        given, start = unflatten_inputs(inputs)
        state, tokens = self.state, Tokens(*self.streams.widen(given))
        memories, end, saved = state.start(start, keep)
        y, surprise = (result_like(x, self.skips_tokens) for x in (tokens.v, tokens.lr))
        arrays = Streams(*map(array, tokens)), array(y), array(surprise)
        scratch = partial(thread_buffers, make_piece, state.sizes, state.dtype)
        launch(forward.forward, state.dtype, state.count, state.work, memories, *arrays, scratch=scratch)
        y = narrowed(y, given.v.shape, given.q.dtype)
        return [y, surprise, self.end_position, *state.padding.narrow(end)], (tokens, saved)

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        state, (tokens, saved), (dy, *dend) = self.state, saved, doutputs
        memories, dlayers, dstate = state.start_backward(saved, dend)
        dtokens = [result_like(x, self.skips_tokens) for x in tokens]
        launch(
            backward.backward,
            state.dtype,
            state.count,
            3 * state.work,
            memories,
            dlayers,
            Streams(*map(array, tokens)),
            array(widened(dy, 1, state.dtype)),
            Streams(*map(array, dtokens)),
            scratch=partial(thread_buffers, make_gradients, state.sizes, state.dtype),
        )
        return [*self.streams.narrow(dtokens), *state.padding.narrow(dstate)]


class StatePass:
    """One state's part in a call. Its matrices are `[batch, heads, in, out]`."""

    def __init__(self, state: Start, plan: Plan, update: Update, less_anchor: bool = False) -> None:
        self.plan, self.depth, self.dtype = plan, len(state.weights), state.weights[0].dtype
        self.padding = Padding(flat(state), self.dtype, matrices=True)
        batch, heads, size, width = state.weights[0].shape
        hidden, out = (width, size) if self.depth == 2 else (0, width)
        # The kernels check no index.
        layers = [(size, hidden), (hidden, out)] if self.depth == 2 else [(size, out)]
        shapes = [(len(plan.counts), heads, *layer) for layer in layers]
        if any([w.shape for w in matrices] != shapes for matrices in state):
            raise ValueError(
                f"the state's tensors do not fit each other: {len(plan.counts)} positions, and shapes "
                f"{[list(w.shape) for w in flat(state)]}; use MemoryState.initial"
            )
        self.sizes = round_up(size), round_up(hidden), round_up(out)
        self.options = options_of(update, self.depth, less_anchor)
        self.count = batch * heads
        self.work = 8 * heads * plan.tokens.size * (2 * hidden or size) * out

    def start(self, state: Start, keep: bool) -> tuple[Memories, list[Tensor], Any]:
        """Returns the kernel's argument, the flat `End` that it will write to, and what `backward` needs."""
        state = Start.from_flat(self.padding.widen(flat(state)))
        # An anchor that stands still is shared with the last state, unless autograd needs its own.
        moves_anchor = keep or self.plan.pieces[:, :, [pieces.RESTARTS, pieces.CLOSES]].any()
        anchor = _copies(state.anchor) if moves_anchor else state.anchor
        end = End(_copies(state.weights), _copies(state.momentum), anchor)
        kept = self._empty_kept(state.weights[0].shape[:2], keep)
        return (
            self._memories(Start(*end, state.initial), kept),
            flat(end),
            (state.anchor, state.initial, kept),
        )

    def start_backward(
        self, saved: Any, dend: Sequence[Tensor]
    ) -> tuple[Memories, tuple[Layer, Layer], list[Tensor]]:
        """Returns the kernel's argument, and the state's gradients that it writes to: as arrays, and flat."""
        anchor, initial, kept = saved
        dinitial = tuple(w.new_zeros(w.shape) for w in initial)
        dstate = Start(*End.from_flat(_copies(self.padding.widen(dend))), dinitial)
        # The kernel takes W and S from `kept`, so anything of their shape can stand in their places.
        state = Start(weights=anchor, momentum=anchor, anchor=anchor, initial=initial)
        return self._memories(state, kept), layers_of(dstate), flat(dstate)

    def _memories(self, state: Start, kept: Sequence[Tensor]) -> Memories:
        return Memories(self.plan, self.options, *layers_of(state), Kept(*map(quick_array, kept)))

    def _empty_kept(self, memories: Sequence[int], keep: bool) -> list[Tensor]:
        size, hidden, out = self.sizes
        count, time = (int(self.plan.counts.max(initial=0)), self.plan.tokens.shape[1]) if keep else (0, 0)
        shapes = (
            (count, 2, size if hidden else 0, hidden),
            (count, 2, hidden or size, out),
            (time, out),
            (time, hidden if self.options.reads else 0),
        )
        return [torch.empty(*memories, *shape, dtype=self.dtype, device="cpu") for shape in shapes]


class Padding:
    """Takes tensors to the kernels' type and to whole vectors, and results like them back."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype, matrices: bool = False) -> None:
        self.like, self.dtype, self.matrices = [(x.shape, x.dtype) for x in tensors], dtype, matrices

    def widen(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each is `[batch, heads, in, out]` if `matrices`, and otherwise `[batch, time, heads(, dim)]`."""
        return [widened(x, 2 if self.matrices else x.ndim - 3, self.dtype) for x in tensors]

    def narrow(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [narrowed(x, *like) for x, like in zip(tensors, self.like, strict=False)]


def options_of(update: Update, depth: int, less_anchor: bool = False) -> Options:
    return Options(
        deep=depth == 2,
        delta=update.is_delta,
        squared=update.objective == "squared_error",
        to_initial=update.decay_to == "initial",
        reads=update.reads,
        hidden_rate=update.hidden_rate,
        less_anchor=less_anchor,
    )


def layers_of(state: Start) -> tuple[Layer, Layer]:
    """The lower and the upper layer of a state, or of its gradients. At depth 1, the lower one is empty."""
    *lower, upper = [Layer(*map(array, matrices)) for matrices in zip(*state, strict=True)]
    if lower:
        return lower[0], upper
    empty = np.empty((*upper.W.shape[:2], 0, 0), upper.W.dtype)
    return Layer(empty, empty, empty, empty), upper


def make_plan(
    positions: Sequence[Tensor], sizes: Sequence[int], time: int, mask: Tensor | None, reset: Tensor | None
) -> tuple[Plan, list[Tensor]]:
    """The pieces for chunks of `sizes[0]`, cut at the other sizes' too, and the positions after them."""
    batch, ends = len(positions[0]), np.array([position.numpy() for position in positions], np.int64)
    most = time if reset is not None else min(time, sum(time // size + 2 for size in (PIECE, *sizes)))
    plan = Plan(*(np.zeros(shape, np.int64) for shape in ((batch, time), (batch, most, 5), batch)))
    launch(pieces.plan, torch.int64, batch, 0, plan, ends, np.array(sizes), flags(mask), flags(reset))
    return plan, [torch.from_numpy(end) for end in ends]


def result_like(x: Tensor, skips_tokens: bool) -> Tensor:
    """The kernels never touch a masked token, so it must start at zero."""
    return x.new_zeros(x.shape) if skips_tokens else x.new_empty(x.shape)


def widened(x: Tensor, dimensions: int, dtype: torch.dtype) -> Tensor:
    """`x` with its last `dimensions` padded to whole vectors. The kernels leave those zeros at zero."""
    x = x if x.dtype == dtype else x.to(dtype)
    sides = [side for i in range(1, dimensions + 1) for side in (0, -x.shape[-i] % LANES)]
    return F.pad(x, sides) if any(sides) else x


def copied(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _copies(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(map(copied, tensors))


def narrowed(x: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if x.shape != shape:
        x = copied(x[tuple(map(slice, shape))])
    return x if x.dtype == dtype else x.to(dtype)


def thread_buffers(make: Any, sizes: tuple[Any, ...], dtype: torch.dtype) -> Any:
    return _buffers(get_ident(), make, sizes, dtype)


@lru_cache(4 * (torch.get_num_threads() + 8))
def _buffers(thread: int, make: Any, sizes: tuple[Any, ...], dtype: torch.dtype) -> Any:
    """Kept from call to call, as fresh pages cost more than a short call's work."""
    # torch starts each buffer on a cache line, where NumPy does not.
    return make(lambda *shape: torch.zeros(shape, dtype=dtype, device="cpu").numpy(), *sizes)


def _rows(new: Any, inputs: int, outputs: int) -> Rows:
    return Rows(new(PIECE, inputs), new(PIECE, outputs), new(PIECE, inputs), new(PIECE, outputs))


def make_piece(new: Any, size: int, hidden: int, out: int) -> Piece:
    lower, upper = _rows(new, size if hidden else 0, hidden), _rows(new, hidden or size, out)
    first: Rows = lower if hidden else upper
    return Piece(
        lower,
        upper,
        k=first.x,
        q=first.h,
        v=new(PIECE, out),
        gates=new(4, PIECE),
        slope=new(PIECE, hidden),
        bend=new(PIECE, hidden),
        back=new(PIECE, hidden),
        prediction=new(PIECE, out),
        flipped_anchor=new(out, hidden),
        strip=new(max(size, hidden), forward.STRIP_WIDTH),
        ahead=np.zeros((4, 2), np.intp),
    )


def _work(new: Any, inputs: int, outputs: int) -> Work:
    flipped: list[Array] = [new(outputs, inputs) for _ in range(5)]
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


def make_gradients(new: Any, size: int, hidden: int, out: int) -> Gradients:
    lower, upper = _work(new, size if hidden else 0, hidden), _work(new, hidden or size, out)
    tables = Tables(*(new(*backward.TABLE_SHAPE) for _ in range(4)), *(new(PIECE, PIECE) for _ in range(3)))
    first = lower.d if hidden else upper.d
    return Gradients(
        make_piece(new, size, hidden, out), lower, upper, tables, first.x, first.h, new(3, PIECE)
    )
