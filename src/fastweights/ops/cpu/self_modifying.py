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

from fastweights.ops.cpu.backward import (
    Gradients,
    as_it_started,
    begin_piece_backward,
    take_piece_backward,
    times_slope,
)
from fastweights.ops.cpu.forward import begin_piece, report_losses, take_piece
from fastweights.ops.cpu.launch import array, flush_subnormals, launch, restore_subnormals
from fastweights.ops.cpu.matrices import (
    add,
    add_outer_products,
    add_product,
    clear,
    copy,
    multiply,
    normalize_rows,
    normalize_rows_backward,
    transpose,
)
from fastweights.ops.cpu.passes import (
    Padding,
    StatePass,
    make_gradients,
    make_piece,
    make_plan,
    narrowed,
    result_like,
    thread_buffers,
    widened,
)
from fastweights.ops.cpu.pieces import (
    MOMENTUM,
    PIECE,
    RATE,
    RETENTION,
    Layer,
    Memories,
    Piece,
    activate,
    gather,
    heads_among,
    rows_among,
    scatter,
    times_of,
)
from fastweights.ops.cpu.vectors import Array, jit, round_up, sigmoid, softplus, write_strength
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


class Inputs(NamedTuple):
    """The layer's inputs, or their gradients."""

    sources: tuple[Array, ...]  # what each of the four memories reads, `[batch, time, heads, size]`
    gate_bias: Array  # [batch, heads, 2]
    shares: Array  # [batch, 4, heads]: each memory's share of the strength


class Read(NamedTuple):
    """A memory's output at its anchor, for a piece. Each has `PIECE` rows."""

    x: Array
    z: Array  # the hidden layer, before SiLU
    hidden: Array
    y: Array  # of unit length, if the memory is deep
    scales: Array
    dy: Array


class Head(NamedTuple):
    """One thread's buffers, apart from those of `take_piece`. Each tuple has one for each memory."""

    made: tuple[Read, ...]  # of the sources: k, v and the gates' logits. The main memory's is not used.
    own: tuple[Read, ...]  # of v: the targets
    gates: Array  # [3, PIECE], or their gradients
    dgates: Array
    dsource: Array


def forward(
    first: int,
    stop: int,
    scratch: tuple[Head, tuple[Piece, ...]],
    states: tuple[Memories, ...],
    inputs: Inputs,
    constants: Constants,
    y: Array,
    surprise: Array,
    gates: Array,
) -> None:
    """Takes heads `first` up to `stop` through their tokens. `gates` is `[3, batch, time, heads]`."""
    mode, heads, (buffers, pieces) = flush_subnormals(), y.shape[2], scratch
    for row in rows_among(first, stop, heads):
        for p in range(states[0].plan.counts[row]):
            times = times_of(states[0].plan, row, p)
            for head in heads_among(first, stop, heads, row):
                for memory in range(4):
                    state, index = states[_STATE_OF[memory]], _index(memory, head, heads)
                    begin_piece(state, row, index, p)
                    if memory != _MAIN:
                        gather(buffers.made[memory].x, inputs.sources[memory][row], times, head)
                        anchors = state.lower.anchor[row, index], state.upper.anchor[row, index]
                        _read(buffers.made[memory], anchors, constants, len(times))
                _make_gates(buffers, inputs.gate_bias[row, head], constants, len(times))

                gather(pieces[0].q, inputs.sources[_MAIN][row], times, head)
                for memory in range(4):
                    state, index = states[_STATE_OF[memory]], _index(memory, head, heads)
                    piece, share = pieces[_STATE_OF[memory]], inputs.shares[row, memory, head]
                    anchors = state.lower.anchor[row, index], state.upper.anchor[row, index]
                    _fill(piece, buffers, memory, anchors, share, constants, len(times))
                    take_piece(piece, state, row, index, p)

                scatter(y[row], pieces[0].upper.y, times, head)
                report_losses(surprise[row], pieces[0], times, head, states[0].options)
                for gate in range(len(gates)):
                    for t in range(len(times)):
                        gates[gate, row, times[t], head] = buffers.gates[gate, t]
    restore_subnormals(mode)


def backward(
    first: int,
    stop: int,
    scratch: tuple[Head, tuple[Gradients, ...]],
    states: tuple[Memories, ...],
    dstates: tuple[tuple[Layer, Layer], ...],
    inputs: Inputs,
    constants: Constants,
    dy: Array,
    dgates: Array,
    dinputs: Inputs,
) -> None:
    """Fills `dinputs`, whose last two start at zero, and takes `dstates` back to the call's start."""
    mode, heads, (buffers, works) = flush_subnormals(), dy.shape[2], scratch
    for row in rows_among(first, stop, heads):
        for p in range(states[0].plan.counts[row] - 1, -1, -1):
            times = times_of(states[0].plan, row, p)
            size, rows = len(times), round_up(len(times))
            for head in heads_among(first, stop, heads, row):
                for memory in range(_KEY, 4):
                    made, state = buffers.made[memory], states[_STATE_OF[memory]]
                    lower, upper = as_it_started(state, row, _index(memory, head, heads), p)
                    gather(made.x, inputs.sources[memory][row], times, head)
                    _read(made, (lower.anchor, upper.anchor), constants, size)
                    clear(made.dy, 0, rows)
                _make_gates(buffers, inputs.gate_bias[row, head], constants, size)
                for gate in range(len(dgates)):
                    for t in range(size):
                        buffers.dgates[gate, t] = dgates[gate, row, times[t], head]

                gather(works[0].piece.q, inputs.sources[_MAIN][row], times, head)
                gather(works[0].upper.d.y, dy[row], times, head)
                for memory in range(4):
                    kind, index = _STATE_OF[memory], _index(memory, head, heads)
                    work, state, dstate = works[kind], states[kind], dstates[kind]
                    lower, upper = as_it_started(state, row, index, p)
                    anchors, share = (lower.anchor, upper.anchor), inputs.shares[row, memory, head]
                    danchors = dstate[0].anchor[row, index], dstate[1].anchor[row, index]
                    _fill(work.piece, buffers, memory, anchors, share, constants, size)
                    take_piece_backward(work, state, dstate, row, index, p)
                    dshare = _fill_backward(work, buffers, memory, anchors, danchors, share, constants, size)
                    dinputs.shares[row, memory, head] += dshare
                scatter(dinputs.sources[_MAIN][row], works[0].dq, times, head)

                _make_gates_backward(buffers, inputs, dinputs, row, head, constants, size)
                for memory in range(4):
                    kind, index = _STATE_OF[memory], _index(memory, head, heads)
                    state, dstate = states[kind], dstates[kind]
                    if memory != _MAIN:
                        lower, upper = as_it_started(state, row, index, p)
                        danchors = dstate[0].anchor[row, index], dstate[1].anchor[row, index]
                        clear(buffers.dsource, 0, rows)
                        anchors, made = (lower.anchor, upper.anchor), buffers.made[memory]
                        _read_backward(made, buffers.dsource, works[kind], anchors, danchors, size)
                        scatter(dinputs.sources[memory][row], buffers.dsource, times, head)
                    begin_piece_backward(state, dstate, row, index, p)
    restore_subnormals(mode)


@jit
def _index(memory: int, head: int, heads: int) -> int:
    return head + heads if memory == _VALUE else head


@jit
def _read(read: Read, anchors: tuple[Array, Array], constants: Constants, size: int) -> None:
    (lower, upper), rows = anchors, round_up(size)
    if not lower.size:
        multiply(read.y, read.x, upper, rows)
        return
    multiply(read.z, read.x, lower, rows)
    activate(read.hidden, read.z, size)
    clear(read.hidden, size, rows)
    multiply(read.y, read.hidden, upper, rows)
    add(read.y, read.x, 1.0, size)
    normalize_rows(read.y, read.scales, constants.epsilon, size)


@jit
def _read_backward(
    read: Read,
    dx: Array,
    work: Gradients,
    anchors: tuple[Array, Array],
    danchors: tuple[Array, Array],
    size: int,
) -> None:
    """From `read.dy`, adds to `dx` and `danchors`."""
    (lower, upper), (dlower, dupper), rows = anchors, danchors, round_up(size)
    clear(read.dy, size, rows)
    transpose(work.upper.spareT, upper, len(upper))
    if not lower.size:
        add_product(dx, read.dy, work.upper.spareT, rows)
        add_outer_products(dupper, read.x, read.dy, rows)
        return
    dz = work.upper.inputs
    normalize_rows_backward(read.dy, read.y, read.scales, size)
    add(dx, read.dy, 1.0, size)
    add_outer_products(dupper, read.hidden, read.dy, rows)
    multiply(dz, read.dy, work.upper.spareT, rows)
    times_slope(dz, dz, read.z, size)
    add_outer_products(dlower, read.x, dz, rows)
    transpose(work.lower.spareT, lower, len(lower))
    add_product(dx, dz, work.lower.spareT, rows)


@jit
def _make_gates(buffers: Head, bias: Array, constants: Constants, size: int) -> None:
    logits, gates, dead_zone = buffers.made[_GATE].y, buffers.gates, constants.dead_zone
    for t in range(size):
        gates[_LOGIT, t] = logits[t, 0] + bias[0]
        gates[_STRENGTH, t] = constants.write * write_strength(gates[_LOGIT, t], dead_zone)
        gates[_LOG_RETENTION, t] = -gates[_STRENGTH, t] * softplus(logits[t, 1] + bias[1])


@jit
def _make_gates_backward(
    buffers: Head, inputs: Inputs, dinputs: Inputs, row: int, head: int, constants: Constants, size: int
) -> None:
    made, gates, dgates = buffers.made[_GATE], buffers.gates, buffers.dgates
    for t in range(size):
        forgetting, opening = made.y[t, 1] + inputs.gate_bias[row, head, 1], sigmoid(gates[_LOGIT, t])
        dstrength = dgates[_STRENGTH, t] - dgates[_LOG_RETENTION, t] * softplus(forgetting)
        slope = opening * (1 - opening) / (1 - constants.dead_zone) if gates[_STRENGTH, t] > 0 else 0.0
        made.dy[t, 0] = dgates[_LOGIT, t] + dstrength * slope
        made.dy[t, 1] = -dgates[_LOG_RETENTION, t] * gates[_STRENGTH, t] * sigmoid(forgetting)
        for column in range(_GATE_COLUMNS):
            dinputs.gate_bias[row, head, column] += made.dy[t, column]


@jit
def _fill(
    piece: Piece,
    buffers: Head,
    memory: int,
    anchors: tuple[Array, Array],
    share: float,
    constants: Constants,
    size: int,
) -> None:
    """Gives one memory its keys, its own targets and its gates."""
    own, bound = buffers.own[memory], constants.gate_bound
    _read(own, anchors, constants, size)
    copy(piece.k, buffers.made[_KEY].y, round_up(size))
    copy(piece.v, own.y, round_up(size))
    for t in range(size):
        piece.gates[RATE, t] = share * buffers.gates[_STRENGTH, t]
        piece.gates[MOMENTUM, t] = 0
        piece.gates[RETENTION, t] = math.exp(buffers.gates[_LOG_RETENTION, t])
        for column in range(_GATE_COLUMNS if memory == _GATE else 0):
            piece.v[t, column] = bound * math.tanh(own.y[t, column] / bound)


@jit
def _fill_backward(
    work: Gradients,
    buffers: Head,
    memory: int,
    anchors: tuple[Array, Array],
    danchors: tuple[Array, Array],
    share: float,
    constants: Constants,
    size: int,
) -> float:
    """Adds to the gradients of k, v, the gates and the anchors. Returns the share's."""
    own, dshare = buffers.own[memory], 0.0
    add(buffers.made[_KEY].dy, work.dk, 1.0, size)
    copy(own.dy, work.upper.d.delta, size)
    for t in range(size):
        dshare += work.dgates[RATE, t] * buffers.gates[_STRENGTH, t]
        buffers.dgates[_STRENGTH, t] += share * work.dgates[RATE, t]
        buffers.dgates[_LOG_RETENTION, t] += work.dgates[RETENTION, t]
        for column in range(_GATE_COLUMNS if memory == _GATE else 0):
            own.dy[t, column] *= 1 - (work.piece.v[t, column] / constants.gate_bound) ** 2
    _read_backward(own, buffers.made[_VALUE].dy, work, anchors, danchors, size)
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
        sources, _, states = _unflatten(inputs)
        batch, time, heads, size = sources[0].shape
        main, ends = make_plan(positions, sizes, time, mask, reset)
        others, _ = make_plan(positions[::-1], sizes[::-1], time, mask, reset)
        updates = (
            Update(DELTA, "initial", sizes[0]),
            *[Update(DELTA, "initial", sizes[1], reads=False)] * 2,
        )
        self.states = [
            StatePass(*each, less_anchor)
            for each in zip(states, (main, others, others), updates, strict=True)
        ]
        self.dtype, self.end_positions, self.constants = self.states[0].dtype, torch.stack(ends), constants
        shapes = [state.weights[0].shape[1:3] for state in states]
        if shapes != [(heads, size), (2 * heads, size), (heads, size)] or len(positions[0]) != batch:
            raise ValueError("the state's tensors do not fit this layer; pass a state that it returned")
        self.sources, self.skips_tokens = Padding(sources, self.dtype), mask is not None
        self.count, self.work = batch * heads, sum(state.work for state in self.states)

    def forward(self, inputs: Sequence[Tensor], keep: bool = True) -> tuple[list[Tensor], Any]:
        """The reads, surprise, both positions, gates `[3, batch, time, heads]`, and the last states."""
        unpadded, parameters, states = _unflatten(inputs)
        sources = self.sources.widen(unpadded)
        by_row = [x.to(self.dtype).expand(len(sources[0]), *x.shape) for x in parameters]
        started = [run.start(state, keep) for run, state in zip(self.states, states, strict=True)]
        memories, ends, saved = zip(*started, strict=True)
        y = result_like(sources[0], self.skips_tokens)
        surprise, gates = y.new_zeros(y.shape[:3]), y.new_zeros(3, *y.shape[:3])
        arguments = (
            memories,
            _inputs(sources, by_row),
            self.constants,
            array(y),
            array(surprise),
            array(gates),
        )
        launch(forward, self.dtype, self.count, self.work, *arguments, scratch=self._scratch(make_piece))
        last = [w for run, end in zip(self.states, ends, strict=True) for w in run.padding.narrow(end)]
        y = narrowed(y, unpadded[0].shape, unpadded[0].dtype)
        return [y, surprise, self.end_positions, gates, *last], (sources, by_row, saved)

    def backward(self, saved: Any, doutputs: Sequence[Tensor]) -> list[Tensor]:
        (sources, by_row, saved), (dy, dgates, *dend) = saved, doutputs
        dends = split_states(dend, len(End._fields))
        started = [run.start_backward(*each) for run, *each in zip(self.states, saved, dends, strict=True)]
        memories, dlayers, dstates = zip(*started, strict=True)
        dsources = [result_like(x, self.skips_tokens) for x in sources]
        dby_row = [x.new_zeros(x.shape) for x in by_row]
        gradients = array(widened(dy, 1, self.dtype)), array(dgates), _inputs(dsources, dby_row)
        arguments = memories, dlayers, _inputs(sources, by_row), self.constants, *gradients
        launch(
            backward, self.dtype, self.count, 3 * self.work, *arguments, scratch=self._scratch(make_gradients)
        )
        dstart = [
            w for run, dstate in zip(self.states, dstates, strict=True) for w in run.padding.narrow(dstate)
        ]
        return [*self.sources.narrow(dsources), *(d.sum(0) for d in dby_row), *dstart]

    def _scratch(self, make: Any) -> Any:
        return partial(thread_buffers, _make_buffers, (make, *(run.sizes for run in self.states)), self.dtype)


def _unflatten(inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Start]]:
    """What the four memories read; the gates' bias `[heads, 2]` and the shares `[4, heads]`; the states."""
    q, for_key, for_value, context, gate_bias, shares, *matrices = inputs
    states = [Start.from_flat(state) for state in split_states(matrices, len(Start._fields))]
    return [q, for_key, for_value, context], [gate_bias, shares], states


def split_states(matrices: Sequence[Tensor], per_layer: int) -> list[Sequence[Tensor]]:
    """The main memory's matrices and the key and value memories', of depth 2; then the gates', of depth 1."""
    deep = 2 * per_layer
    return [matrices[:deep], matrices[deep : 2 * deep], matrices[2 * deep :]]


def _inputs(sources: Sequence[Tensor], parameters: Sequence[Tensor]) -> Inputs:
    return Inputs(tuple(map(array, sources)), *map(array, parameters))


def _make_buffers(new: Any, make: Any, *sizes: tuple[int, int, int]) -> tuple[Head, tuple[Any, ...]]:
    def read(size: int, hidden: int, out: int) -> Read:
        x, z, activated, y, dy = (new(PIECE, width) for width in (size, hidden, hidden, out, out))
        return Read(x, z, activated, y, new(PIECE), dy)

    made = tuple(read(*sizes[kind]) for kind in _STATE_OF)
    own = tuple(read(*sizes[kind])._replace(x=made[_VALUE].y) for kind in _STATE_OF)
    head = Head(made, own, new(3, PIECE), new(3, PIECE), new(PIECE, sizes[0][0]))
    return head, tuple(make(new, *each) for each in sizes)
