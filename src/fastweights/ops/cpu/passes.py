"""One call's forward and backward passes: from tensors to the kernels' arguments, and back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops.cpu.backward import backward, make_gradients
from fastweights.ops.cpu.forward import forward
from fastweights.ops.cpu.launch import kept_buffers
from fastweights.ops.cpu.pieces import Kept, Layer, Memories, Options, make_piece
from fastweights.ops.cpu.plans import Plan, make_plan
from fastweights.ops.cpu.vectors import LANES, round_up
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
        plan, (self.end_position,) = make_plan(
            [position], [update.chunk_size], tokens.q.shape[1], mask, reset
        )
        self.state = StatePass(start, plan, update)
        self.tokens = Padding(tokens, self.state.dtype)
        self.result_like = partial(result_like, is_masked=mask is not None)

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        """Without `keep`, there can be no backward pass."""
        given, start = unflatten_inputs(inputs)
        state, tokens = self.state, Tokens(*self.tokens.widen(given))
        memories, end, saved = state.start(start, keep)
        y, surprise = self.result_like(tokens.v), self.result_like(tokens.lr)
        scratch = kept_buffers(make_piece, state.dtype, *state.sizes)
        forward.run_on_tensors(state.count, state.work, memories, tokens, y, surprise, scratch=scratch)
        y = narrowed(y, given.v.shape, given.q.dtype)
        return [y, surprise, self.end_position, *state.padding.narrow(end)], (tokens, saved)

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        state, (tokens, saved), (dy, *dend) = self.state, saved, doutputs
        memories, dmemories, dstate = state.start_backward(saved, dend)
        dtokens = Tokens(*map(self.result_like, tokens))
        arguments = memories, dmemories, tokens, widened(dy, 1, state.dtype), dtokens
        scratch = kept_buffers(make_gradients, state.dtype, *state.sizes)
        backward.run_on_tensors(state.count, 3 * state.work, *arguments, scratch=scratch)
        return [*self.tokens.narrow(dtokens), *state.padding.narrow(dstate)]


class StatePass:
    """One state's part in a call. Its matrices are `[batch, heads, in, out]`."""

    def __init__(self, state: Start, plan: Plan, update: Update, less_anchor: bool = False) -> None:
        depth, (batch, heads, size, width) = len(state.weights), state.weights[0].shape
        hidden, out = (width, size) if depth == 2 else (0, width)
        layers = [(size, hidden), (hidden, out)] if depth == 2 else [(size, out)]
        shapes = [(len(plan.counts), heads, *layer) for layer in layers]
        if any([w.shape for w in matrices] != shapes for matrices in state):  # The kernels check no index.
            raise ValueError(
                f"the state's tensors do not fit each other: {len(plan.counts)} positions, and shapes "
                f"{[list(w.shape) for w in flat(state)]}; use MemoryState.initial"
            )
        self.plan, self.options, self.dtype = (
            plan,
            Options.of(update, depth, less_anchor),
            state.weights[0].dtype,
        )
        self.padding = Padding(flat(state), self.dtype, matrices=True)
        self.sizes = round_up(size), round_up(hidden), round_up(out)
        self.count, self.work = batch * heads, 8 * heads * plan.tokens.size * (2 * hidden or size) * out

    def start(self, state: Start, keep: bool) -> tuple[Memories, list[Tensor], Any]:
        """Returns the kernel's argument, the flat `End` that it will write to, and what `backward` needs."""
        W, S, anchor, initial = Start.from_flat(self.padding.widen(flat(state)))
        # An anchor that stands still is shared with the last state, unless autograd needs its own.
        moves_anchor = keep or self.plan.restarts.any() or self.plan.closes.any()
        end = End(copies(W), copies(S), copies(anchor) if moves_anchor else anchor)
        size, hidden, out = self.sizes
        pieces, time = (int(self.plan.counts.max(initial=0)), self.plan.tokens.shape[1]) if keep else (0, 0)
        layers = (pieces, 2, size if hidden else 0, hidden), (pieces, 2, hidden or size, out)
        shapes = *layers, (time, out), (time, hidden if self.options.reads else 0)
        kept = Kept(*(W[0].new_empty(*W[0].shape[:2], *shape) for shape in shapes))
        return self._memories(Start(*end, initial), kept), flat(end), (anchor, initial, kept)

    def start_backward(self, saved: Any, dend: Sequence[Tensor]) -> tuple[Memories, Memories, list[Tensor]]:
        """Returns the kernel's argument, and the gradients that it will write to: in that form, and flat."""
        anchor, initial, kept = saved
        dstate = Start(
            *End.from_flat(copies(self.padding.widen(dend))), tuple(map(torch.zeros_like, initial))
        )
        # The kernel takes W and S from `kept`, so anything of their shape can stand in their places.
        state = Start(weights=anchor, momentum=anchor, anchor=anchor, initial=initial)
        return self._memories(state, kept), self._memories(dstate, kept), flat(dstate)

    def _memories(self, state: Start, kept: Kept) -> Memories:
        *lower, upper = map(Layer, *state)
        empty = Layer(*[upper.W.new_empty(*upper.W.shape[:2], 0, 0).numpy()] * 4)
        return Memories(self.plan, self.options, lower[0] if lower else empty, upper, kept)


class Padding:
    """Takes tensors to the kernels' type and to whole vectors, and results like them back."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype, matrices: bool = False) -> None:
        self.like, self.dtype, self.matrices = [(x.shape, x.dtype) for x in tensors], dtype, matrices

    def widen(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each is `[..., in, out]` if `matrices`, and otherwise `[batch, time, heads(, dim)]`."""
        return [widened(x, 2 if self.matrices else x.ndim - 3, self.dtype) for x in tensors]

    def narrow(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [narrowed(x, *like) for x, like in zip(tensors, self.like, strict=False)]


def widened(x: Tensor, dimensions: int, dtype: torch.dtype) -> Tensor:
    """`x`, contiguous, with its last `dimensions` padded to whole vectors. Kernels leave those zeros at 0."""
    x = x if x.dtype == dtype else x.to(dtype)
    sides = [side for i in range(1, dimensions + 1) for side in (0, -x.shape[-i] % LANES)]
    return (F.pad(x, sides) if any(sides) else x).contiguous()


def narrowed(x: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if x.shape != shape:
        (x,) = copies([x[tuple(map(slice, shape))]])
    return x if x.dtype == dtype else x.to(dtype)


def result_like(x: Tensor, is_masked: bool) -> Tensor:
    """The kernels never touch a masked token, so it must start at zero."""
    return x.new_zeros(x.shape) if is_masked else x.new_empty(x.shape)


def copies(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)
