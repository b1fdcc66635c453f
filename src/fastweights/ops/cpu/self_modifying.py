"""Self-modifying Titans in one kernel each way. `layers/self_modifying.py` has the equations.

Each head has four memories. For a piece, the key, value and gate memories first make k, v and the gates from
their anchors. Then each of the four makes its own target from v, and takes the piece as any memory does.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops.cpu import backward, elementwise, forward, passes, pieces
from fastweights.ops.cpu.backward import Gradients, as_it_started, product_backward
from fastweights.ops.cpu.elementwise import add, clear, copy, sigmoid, softplus
from fastweights.ops.cpu.launch import Kernel, kept_buffers
from fastweights.ops.cpu.matrices import multiply
from fastweights.ops.cpu.pieces import Memories, Memory, Piece
from fastweights.ops.cpu.plans import PIECE, cut_of, gather, heads_among, make_plan, rows_among, scatter
from fastweights.ops.cpu.vectors import Array, jit, round_up
from fastweights.ops.network import End, Start, Update
from fastweights.ops.rules import DELTA

# A head's memories. The key and value memories share a state, in which the value memories come second.
_MAIN, _KEY, _VALUE, _GATE = range(4)
_STATE_OF = 0, 1, 1, 2
# The gates that a call reports.
_LOGIT, _STRENGTH, _LOG_RETENTION = range(3)
_GATE_COLUMNS = 2  # the logits of the strength and of forgetting


class Constants(NamedTuple):
    write: float  # 1, or 0 to close the gates
    dead_zone: float
    gate_bound: float
    epsilon: float


class Streams(NamedTuple):
    """A call's tensors apart from the states, or their gradients."""

    sources: Sequence[Array]  # what each of the four memories reads, `[batch, time, heads, size]`
    gate_bias: Array  # [batch, heads, 2]
    shares: Array  # [batch, 4, heads]: each memory's share of the strength
    y: Array
    gates: Array  # [batch, heads, 3, time]


class Call(NamedTuple):
    states: tuple[Memories, ...]
    streams: Streams
    constants: Constants


class Read(NamedTuple):
    """A memory's output at its anchor, for a piece. Each has `PIECE` rows."""

    x: Array
    z: Array  # the hidden layer, before SiLU
    hidden: Array
    y: Array  # of unit length, if the memory is deep
    scales: Array
    dy: Array
    dx: Array


class Head(NamedTuple):
    """One thread's buffers. The first two have one for each memory."""

    made: tuple[Read, ...]  # of the sources: k, v and the gates' logits. The main memory's is not used.
    own: tuple[Read, ...]  # of v: the targets
    works: tuple[Any, ...]  # each state's `Piece`, or its `Gradients`


def _make_head(new: Any, make_work: Any, *sizes: tuple[int, int, int]) -> Head:
    def read(size: int, hidden: int, out: int) -> Read:
        x, z, activated, y, dy, dx = (new(PIECE, width) for width in (size, hidden, hidden, out, out, size))
        return Read(x, z, activated, y, new(PIECE), dy, dx)

    made = tuple(read(*sizes[state]) for state in _STATE_OF)
    own = tuple(read(*sizes[state])._replace(x=made[_VALUE].y, dx=made[_VALUE].dy) for state in _STATE_OF)
    return Head(made, own, tuple(make_work(new, *each) for each in sizes))


@Kernel
def _forward(first: int, stop: int, buffers: Head, call: Call, surprise: Array) -> None:
    """Takes heads `first` up to `stop` through their tokens."""
    (states, streams, constants), heads, main = call, surprise.shape[2], buffers.works[0]
    for row in rows_among(first, stop, heads):
        for p in range(states[0].plan.counts[row]):
            times = cut_of(states[0].plan, row, p).times
            for head in heads_among(first, stop, heads, row):
                for m in range(4):
                    memory = _memory(states, m, row, head, p)
                    forward.begin_piece(memory)
                    gather(buffers.made[m].x if m != _MAIN else main.q, streams.sources[m][row], times, head)
                    if m != _MAIN:
                        _read(buffers.made[m], memory, constants)
                gates = streams.gates[row, head]
                _make_gates(gates, buffers.made[_GATE].y, streams.gate_bias[row, head], times, constants)

                for m in range(4):
                    memory, piece = _memory(states, m, row, head, p), buffers.works[_STATE_OF[m]]
                    share = streams.shares[row, m, head]
                    _fill(piece, buffers.own[m], buffers.made[_KEY].y, memory, gates, share, constants)
                    forward.take_piece(piece, memory)
                scatter(streams.y[row], main.upper.y, times, head)
                forward.report_losses(surprise[row], main, times, head, states[0].options)


@Kernel
def _backward(
    first: int, stop: int, buffers: Head, call: Call, dstates: tuple[Memories, ...], d: Streams
) -> None:
    """Fills the inputs' gradients in `d`, and takes `dstates` back to the start. It overwrites `d.gates`."""
    (states, streams, constants), heads, main = call, d.y.shape[2], buffers.works[0]
    for row in rows_among(first, stop, heads):
        for p in range(states[0].plan.counts[row] - 1, -1, -1):
            times = cut_of(states[0].plan, row, p).times
            for head in heads_among(first, stop, heads, row):
                gather(main.piece.q, streams.sources[_MAIN][row], times, head)
                gather(main.upper.d.y, d.y[row], times, head)
                for m in range(_KEY, 4):
                    gather(buffers.made[m].x, streams.sources[m][row], times, head)
                    _read(buffers.made[m], as_it_started(_memory(states, m, row, head, p)), constants)
                    clear(buffers.made[m].dy[: round_up(len(times))])
                    clear(buffers.made[m].dx[: round_up(len(times))])

                gates, dgates = streams.gates[row, head], d.gates[row, head]
                for m in range(4):
                    work, own, share = (
                        buffers.works[_STATE_OF[m]],
                        buffers.own[m],
                        streams.shares[row, m, head],
                    )
                    memory = as_it_started(_memory(states, m, row, head, p))
                    dmemory = _memory(dstates, m, row, head, p)
                    _fill(work.piece, own, buffers.made[_KEY].y, memory, gates, share, constants)
                    backward.take_piece_backward(work, memory, dmemory)
                    add(buffers.made[_KEY].dy, work.dk[: len(times)], 1.0)
                    d.shares[row, m, head] += _fill_backward(
                        work, own, memory, gates, dgates, share, constants
                    )
                    _read_backward(own, work, memory, dmemory)
                bias, dbias = streams.gate_bias[row, head], d.gate_bias[row, head]
                _make_gates_backward(gates, dgates, buffers.made[_GATE], bias, dbias, times, constants)

                for m in range(4):
                    made, dmemory = buffers.made[m], _memory(dstates, m, row, head, p)
                    if m != _MAIN:
                        memory = as_it_started(_memory(states, m, row, head, p))
                        _read_backward(made, buffers.works[_STATE_OF[m]], memory, dmemory)
                    scatter(d.sources[m][row], made.dx if m != _MAIN else main.dq, times, head)
                    backward.begin_piece_backward(dmemory)


@jit
def _memory(states: tuple[Memories, ...], m: int, row: int, head: int, p: int) -> Memory:
    heads = states[0].upper.W.shape[1]
    return pieces.one_memory(states[_STATE_OF[m]], row, head + heads if m == _VALUE else head, p)


@jit
def _read(read: Read, memory: Memory, constants: Constants) -> None:
    size = len(memory.cut.times)
    deep, rows = memory.options.deep, round_up(size)
    if deep:
        multiply(read.z, read.x, memory.lower.anchor, rows)
        elementwise.activate(read.hidden, read.z[:rows])
    multiply(read.y, read.hidden if deep else read.x, memory.upper.anchor, rows)
    if deep:
        add(read.y, read.x[:size], 1.0)
        for t in range(size):
            read.scales[t] = elementwise.normalize(read.y[t], constants.epsilon)


@jit
def _read_backward(read: Read, work: Gradients, memory: Memory, d: Memory) -> None:
    """From `read.dy`, adds to `read.dx` and to the anchors' gradients."""
    size = len(memory.cut.times)
    dy, dz = read.dy[: round_up(size)], work.upper.inputs[: round_up(size)]
    clear(dy[size:])
    if not memory.options.deep:
        product_backward(read.dx, d.upper.anchor, dy, read.x, memory.upper.anchor, work.upper.spareT)
        return
    for t in range(size):
        elementwise.normalize_backward(dy[t], read.y[t], read.scales[t])
    add(read.dx, dy, 1.0)
    clear(dz)
    product_backward(dz, d.upper.anchor, dy, read.hidden, memory.upper.anchor, work.upper.spareT)
    elementwise.times_slope(dz, dz, read.z[:size])
    product_backward(read.dx, d.lower.anchor, dz, read.x, memory.lower.anchor, work.lower.spareT)


@jit
def _make_gates(gates: Array, logits: Array, bias: Array, times: Array, constants: Constants) -> None:
    for t, time in enumerate(times):
        gates[_LOGIT, time] = logit = logits[t, 0] + bias[0]
        gates[_STRENGTH, time] = constants.write * elementwise.write_strength(logit, constants.dead_zone)
        gates[_LOG_RETENTION, time] = -gates[_STRENGTH, time] * softplus(logits[t, 1] + bias[1])


@jit
def _make_gates_backward(
    gates: Array, dgates: Array, made: Read, bias: Array, dbias: Array, times: Array, constants: Constants
) -> None:
    for t, time in enumerate(times):
        forgetting, opening = made.y[t, 1] + bias[1], sigmoid(gates[_LOGIT, time])
        dstrength = dgates[_STRENGTH, time] - dgates[_LOG_RETENTION, time] * softplus(forgetting)
        slope = opening * (1 - opening) / (1 - constants.dead_zone) if gates[_STRENGTH, time] > 0 else 0.0
        made.dy[t, 0] = dgates[_LOGIT, time] + dstrength * slope
        made.dy[t, 1] = -dgates[_LOG_RETENTION, time] * gates[_STRENGTH, time] * sigmoid(forgetting)
        for column in range(_GATE_COLUMNS):
            dbias[column] += made.dy[t, column]


@jit
def _fill(
    piece: Piece, own: Read, keys: Array, memory: Memory, gates: Array, share: float, constants: Constants
) -> None:
    """Gives one memory its keys, its own targets and its gates."""
    bound, rows = constants.gate_bound, round_up(len(memory.cut.times))
    _read(own, memory, constants)
    copy(piece.k, keys[:rows])
    copy(piece.v, own.y[:rows])
    for t, time in enumerate(memory.cut.times):
        piece.gates.rate[t] = share * gates[_STRENGTH, time]
        piece.gates.retention[t] = math.exp(gates[_LOG_RETENTION, time])
        piece.gates.momentum[t] = 0
        for column in range(0 if memory.options.deep else _GATE_COLUMNS):
            piece.v[t, column] = bound * math.tanh(own.y[t, column] / bound)


@jit
def _fill_backward(
    work: Gradients,
    own: Read,
    memory: Memory,
    gates: Array,
    dgates: Array,
    share: float,
    constants: Constants,
) -> float:
    """Fills `own.dy`, and adds to `dgates`. Returns the share's gradient."""
    dshare = 0.0
    copy(own.dy, work.upper.d.delta[: len(memory.cut.times)])
    for t, time in enumerate(memory.cut.times):
        dshare += work.dgates.rate[t] * gates[_STRENGTH, time]
        dgates[_STRENGTH, time] += share * work.dgates.rate[t]
        dgates[_LOG_RETENTION, time] += work.dgates.retention[t]
        for column in range(0 if memory.options.deep else _GATE_COLUMNS):
            own.dy[t, column] *= 1 - (work.piece.v[t, column] / constants.gate_bound) ** 2
    return dshare


class Pass:
    """One call, as `ops.autograd.run_pass` takes it. `_unflatten` names its inputs."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        positions: tuple[Tensor, Tensor],
        sizes: tuple[int, int],
        mask: Tensor | None,
        reset: Tensor | None,
        less_anchor: bool,
        constants: Constants,
    ) -> None:
        """`positions` and `sizes` are the main memory's, and then the others'."""
        sources, _, (main, *others) = _unflatten(inputs)
        batch, time, heads, size = sources[0].shape
        plan, ends = make_plan(positions, sizes, time, mask, reset)
        self.states = [passes.StatePass(main, plan, Update(DELTA, "initial", sizes[0]), less_anchor)]
        plan, _ = make_plan(positions[::-1], sizes[::-1], time, mask, reset)
        update = Update(DELTA, "initial", sizes[1], reads=False)
        self.states += [passes.StatePass(state, plan, update, less_anchor) for state in others]
        shapes = [state.weights[0].shape[:3] for state in (main, *others)]
        if shapes != [(batch, count * heads, size) for count in (1, 2, 1)]:
            raise ValueError("the state's tensors do not fit this layer; pass a state that it returned")
        self.dtype, self.end_positions, self.constants = self.states[0].dtype, torch.stack(ends), constants
        self.sources = passes.Padding(sources, self.dtype)
        self.result_like = partial(passes.result_like, is_masked=mask is not None)

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        """The reads, surprise, both positions, gates `[3, batch, time, heads]`, and the last states."""
        given, parameters, states = _unflatten(inputs)
        sources, (batch, time, heads, _) = self.sources.widen(given), given[0].shape
        bias, shares = (x.to(self.dtype).expand(batch, *x.shape) for x in parameters)
        y = self.result_like(sources[0])
        surprise, gates = y.new_zeros(batch, time, heads), y.new_zeros(batch, heads, 3, time)
        started = [run.start(state, keep) for run, state in zip(self.states, states, strict=True)]
        memories, ends, saved = zip(*started, strict=True)
        streams = Streams(sources, bias, shares, y, gates)
        self._run(_forward, pieces.make_piece, 1, Call(memories, streams, self.constants), surprise)
        y, gates = *self.sources.narrow([y]), *passes.copies([gates.permute(2, 0, 3, 1)])
        # The backward pass does not need the reads, so a tensor that it needs anyway stands in.
        return [y, surprise, self.end_positions, gates, *self._narrow(ends)], (
            streams._replace(y=sources[0]),
            saved,
        )

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        (streams, saved), (dy, dgates, *dend) = saved, doutputs
        dends = split_states(dend, len(End._fields))
        started = [run.start_backward(*each) for run, *each in zip(self.states, saved, dends, strict=True)]
        memories, dmemories, dstates = zip(*started, strict=True)
        dbias, dshares = (x.new_zeros(x.shape) for x in (streams.gate_bias, streams.shares))
        dy, dgates = *self.sources.widen([dy]), *passes.copies([dgates.permute(1, 3, 0, 2)])
        d = Streams([self.result_like(x) for x in streams.sources], dbias, dshares, dy, dgates)
        self._run(
            _backward, backward.make_gradients, 3, Call(memories, streams, self.constants), dmemories, d
        )
        return [*self.sources.narrow(d.sources), dbias.sum(0), dshares.sum(0), *self._narrow(dstates)]

    def _run(self, kernel: Kernel, make_work: Any, cost: int, *arguments: Any) -> None:
        scratch = kept_buffers(_make_head, self.dtype, make_work, *(run.sizes for run in self.states))
        work = cost * sum(run.work for run in self.states)
        kernel.run_on_tensors(self.states[0].count, work, *arguments, scratch=scratch)

    def _narrow(self, states: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [w for run, state in zip(self.states, states, strict=True) for w in run.padding.narrow(state)]


def _unflatten(inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Start]]:
    """What the four memories read; the gates' bias `[heads, 2]` and the shares `[4, heads]`; the states."""
    q, for_key, for_value, context, gate_bias, shares, *matrices = inputs
    states = [Start.from_flat(state) for state in split_states(matrices, len(Start._fields))]
    return [q, for_key, for_value, context], [gate_bias, shares], states


def split_states(matrices: Sequence[Tensor], per_layer: int) -> list[Sequence[Tensor]]:
    """The main memory's matrices and the key and value memories', of depth 2; then the gates', of depth 1."""
    deep = 2 * per_layer
    return [matrices[:deep], matrices[deep : 2 * deep], matrices[2 * deep :]]
