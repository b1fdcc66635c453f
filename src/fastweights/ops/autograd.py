"""Joins a backend's hand-written forward and backward passes to autograd and to `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op
from torch.utils._pytree import tree_flatten, tree_unflatten  # torch has no public name for these.

from fastweights.ops.fusing import is_recorded
from fastweights.ops.layout import Blocks, zero_padding
from fastweights.ops.network import Call, End, Scanned, Update, flat, flatten_inputs, unflatten_inputs
from fastweights.ops.rules import as_rule
from fastweights.ops.state import MemoryState, map_tensors, where_rows


def scan(backend: str, call: Call) -> Scanned:
    """For the built-in parts, on "chunked", "cpu" or "triton"."""
    tokens, state, update, mask, reset, _ = call
    options = update.rule.name, update.decay_to, update.chunk_size, update.objective
    arguments = state.position, mask, reset, backend, *options, update.reads, update.one_chunk
    run = _opaque_scan if torch.compiler.is_compiling() else partial(run_pass, _make_pass)
    y, surprise, position, *end = run(flatten_inputs(tokens, state), *arguments)
    return y, MemoryState(*End.from_flat(end), state.initial_weights, position), surprise.detach()


def run_pass(make_pass: Callable[..., Any], inputs: Sequence[Tensor], *arguments: Any) -> Sequence[Tensor]:
    """Runs the pass that `make_pass(inputs, *arguments)` returns, under autograd if that is recording.

    A pass has a `forward` and a `backward` on flat lists of tensors. Its outputs are the reads, the surprise,
    the position and then the rest. The surprise and the position have no gradient.
    """
    if is_recorded(*inputs):
        return _Scan.apply(make_pass, arguments, *inputs)
    return make_pass(inputs, *arguments).forward(inputs, keep=False)[0]


def _make_pass(inputs: Sequence[Tensor], *arguments: Any) -> Any:
    position, mask, reset, backend, rule, decay_to, chunk_size, objective, reads, one_chunk = arguments
    update = Update(as_rule(rule), decay_to, chunk_size, objective, reads=reads, one_chunk=one_chunk)
    module = import_module(f"fastweights.ops.{backend}.passes")
    if backend == "cpu":
        return module.Pass(inputs, position, mask, reset, update)
    chunks = Blocks.deal(position, inputs[0].shape[1], update.chunk_size, mask, reset, one_chunk)
    return _BlockPass(module, inputs, chunks, update)


class _BlockPass:
    """A call to the chunked or the Triton backend, whose matrices are `[batch × heads, in, out]`."""

    def __init__(self, backend: Any, inputs: Sequence[Tensor], chunks: Blocks, update: Update) -> None:
        self.backend, self.chunks, self.update = backend, chunks, update
        batch, _, heads, _ = inputs[0].shape
        self.memories, self.dtypes = (batch, heads), [x.dtype for x in inputs]
        # A row that has just finished a chunk is anchored at its last weights.
        self.finished = chunks.filled[:, 0, 0] & (chunks.end_position == 0)

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        tokens, start = unflatten_inputs(inputs)
        start = map_tensors(lambda w: w.flatten(0, 1), start)
        with torch.autocast(tokens.q.device.type, enabled=False):
            y, surprise, end, saved = self.backend.forward(tokens, start, self.chunks, self.update)
        W, S, anchor = map_tensors(lambda w: w.unflatten(0, self.memories), end)
        end = *W, *S, *where_rows(self.finished, W, anchor)
        return [y.to(tokens.q.dtype), surprise, self.chunks.end_position, *end], saved if keep else None

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        dy, *dend = doutputs
        dW, dS, danchor = End.from_flat(dend)
        dW = tuple(w + zero_padding(a, self.finished) for w, a in zip(dW, danchor, strict=True))
        danchor = tuple(zero_padding(a, ~self.finished) for a in danchor)
        dlast = End.from_flat([w.flatten(0, 1).contiguous() for w in (*dW, *dS, *danchor)])
        with torch.autocast(dy.device.type, enabled=False):
            dtokens, dstart = self.backend.backward(saved, dy, dlast, self.chunks, self.update)
        dinputs = *dtokens, *(w.unflatten(0, self.memories) for w in flat(dstart))
        return [d.to(dtype) for d, dtype in zip(dinputs, self.dtypes, strict=True)]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make_pass: Any, arguments: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = make_pass(inputs, *arguments)
        outputs, saved = ctx.run.forward(inputs)
        if any(ctx.needs_input_grad):
            # Activation checkpointing can drop only what is saved this way.
            tensors, ctx.structure = tree_flatten(saved)
            ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: Tensor, __: Tensor, *dend: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run.backward(tree_unflatten(ctx.saved_tensors, ctx.structure), [dy, *dend])


# The compiler sees a scan as one operation. The number of chunks depends on the data, and a graph cannot
# hold tensors of such a size, so the backward operation repeats the forward pass.

_ARGUMENTS = (
    "Tensor[] inputs, Tensor position, Tensor? mask, Tensor? reset, str backend, "
    "str rule, str decay_to, SymInt chunk_size, str objective, bool reads, bool one_chunk"
)


@custom_op("fastweights::scan", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def _opaque_scan(inputs: list[Tensor], *arguments: Any) -> list[Tensor]:
    outputs = _make_pass(inputs, *arguments).forward(inputs, keep=False)[0]
    # An operation may not return one of its inputs.
    return [x.clone() if any(x is given for given in inputs) else x.contiguous() for x in outputs]


@_opaque_scan.register_fake
def _(inputs: list[Tensor], position: Tensor, *_: Any) -> list[Tensor]:
    tokens, start = unflatten_inputs(inputs)
    y, surprise = tokens.q.new_empty(tokens.v.shape), start.weights[0].new_empty(tokens.lr.shape)
    end = (w.new_empty(w.shape) for w in (*start.weights, *start.momentum, *start.anchor))
    return [y, surprise, position.new_empty(position.shape), *end]


@custom_op("fastweights::scan_backward", mutates_args=(), schema=f"(Tensor[] d, {_ARGUMENTS}) -> Tensor[]")
def _opaque_scan_backward(doutputs: list[Tensor], inputs: list[Tensor], *arguments: Any) -> list[Tensor]:
    run = _make_pass(inputs, *arguments)
    return [d.contiguous() for d in run.backward(run.forward(inputs)[1], doutputs)]


@_opaque_scan_backward.register_fake
def _(doutputs: list[Tensor], inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, position, mask, reset, *ctx.options = inputs
    ctx.save_for_backward(*tensors, position, mask, reset)


def _differentiate(ctx: Any, doutputs: list[Tensor]) -> tuple[Any, ...]:
    *inputs, position, mask, reset = ctx.saved_tensors
    dy, _, _, *dend = doutputs
    others = position, mask, reset, *ctx.options
    return _opaque_scan_backward([dy, *dend], inputs, *others), *[None] * len(others)


_opaque_scan.register_autograd(_differentiate, setup_context=_keep_arguments)
