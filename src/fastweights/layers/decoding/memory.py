"""The memory layers for one decoded token: four projections and a kernel, in place of 200 operations or more.

Hooks, adapters and quantisation on a layer's `nn.Linear` modules apply, as `project` calls such a module. Of
the other submodules a kernel takes the parameters alone, so it stands aside unless they are plain. The
kernels check no index, so every shape is checked here.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastweights.layers.decoding import Array, address, array, can_fuse, is_plain, parameters, parts
from fastweights.layers.decoding.rows import begin_convolution, convolution_at, project
from fastweights.layers.gates import DEAD_ZONE, FEATURES, GATE_BOUND, MAX_MOMENTUM
from fastweights.layers.memory_state import NeuralMemoryState
from fastweights.layers.norm import EPSILON, RMSNorm
from fastweights.ops.backends import Backend
from fastweights.ops.fusing import kernels
from fastweights.ops.state import MemoryState, Weights, where_rows

# y, the state after it, and the fields of a `MemoryTrace` as `[6, batch, 1, heads]`.
Stepped = tuple[Tensor, NeuralMemoryState, Array]


def neural_step(
    layer: Any, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
) -> Stepped | None:
    """`NeuralMemory.forward`."""
    if not (can_fuse(layer.backend, x) and layer._update.is_built_in and _is_ordinary(mask, reset)):
        return None
    kernel, gates, heads, size = kernels("step"), parts(layer)["gates"], layer.heads, layer.head_size
    logits = [
        _logit_at(parts(gates).get(name), x.dtype, heads) for name in ("strength", "momentum", "forgetting")
    ]
    if None in logits or (memory := _open(state.memory, x, heads, size, size)) is None:
        return None
    if (around := _begin(layer, x, state, FEATURES)) is None:
        return None
    rates = kernel.Gates(*logits, gates.max_lr, MAX_MOMENTUM, DEAD_ZONE, bool(layer.writes))
    options = kernel.Options.of(layer._update, len(memory.weights))
    kernel.step.run(len(x) * heads, memory.work, around, options, rates, memory.network)
    return _finish(layer, state, around, _moved_on(state.memory, memory, layer.chunk_size))


def self_modifying_step(
    layer: Any, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
) -> Stepped | None:
    """`SelfModifyingMemory.forward`."""
    before, heads, size = (state.memory, *state._feeders), layer.heads, layer.head_size
    if not (can_fuse(layer.backend, x) and _is_ordinary(mask, reset)):
        return None
    kernel, own = kernels("step"), layer._parameters
    bias_at = address(own.get("gate_bias"), x.dtype, (heads, 2))
    share_bias_at = address(own.get("share_bias"), x.dtype, (3 * heads,))
    if not (bias_at and share_bias_at) or [len(memory.weights) for memory in before] != [2, 2, 1]:
        return None
    main = _open(before[0], x, heads, size, size, carries=False)
    key_value = _open(before[1], x, 2 * heads, size, size, carries=False)
    gates = _open(before[2], x, heads, size, 2, carries=False)
    if not (main and key_value and gates) or (around := _begin(layer, x, state, heads * size)) is None:
        return None

    chunk_sizes = layer.chunk_size, layer.projection_chunk_size, layer.projection_chunk_size
    gating = bias_at, share_bias_at, float(layer.rate), DEAD_ZONE, GATE_BOUND, bool(layer.writes)
    settings = kernel.OwnSettings(*gating, chunk_sizes[:2], layer.objective == "squared_error")
    states = main.network, key_value.network, gates.network
    kernel.self_modifying_step.run(len(x) * heads, main.work + key_value.work, around, settings, states)
    return _finish(layer, state, around, *map(_moved_on, before, (main, key_value, gates), chunk_sizes))


def recall(q: Tensor, weights: Weights, backend: Backend) -> Tensor | None:
    """`ops.memory_read`, for `q` `[batch, 1, heads, size]`."""
    if not can_fuse(backend, q):
        return None
    rows, _, heads, size = q.shape
    if not (layers := _layers(weights, size, size)):
        return None
    at = [address(w, q.dtype, (rows, heads, *shape)) for w, shape in zip(weights, layers, strict=True)]
    if not all(at):
        return None
    token, hidden = array(q), layers[0][1] if len(layers) == 2 else 0
    y, work = np.empty_like(token), kernels("rows").STREAMED * token.size * (2 * hidden or size)
    kernels("step").recall.run(rows * heads, work, token, at[0], at[-1], hidden, y)
    return torch.from_numpy(y)


def _is_ordinary(mask: Tensor | None, reset: Tensor | None) -> bool:
    """Whether every row's token is real, and starts no document."""
    return (mask is None or bool(mask.all())) and (reset is None or not reset.any())


def _logit_at(maker: nn.Module | None, dtype: torch.dtype, heads: int) -> tuple[int, int] | None:
    """The addresses of a gate's weight and bias, which are 0 if it is off. None if they do not fit."""
    if maker is None:
        return 0, 0
    own = parameters(maker)
    at = address(own.get("weight"), dtype, (heads, FEATURES)), address(own.get("bias"), dtype, (heads,))
    return at if all(at) else None


class _Opened(NamedTuple):
    """A memory's matrices as the kernel takes them, and the tensors that it will fill."""

    network: Any
    weights: Weights
    momentum: Weights
    work: int


def _open(
    memory: MemoryState, x: Tensor, heads: int, size: int, out: int, carries: bool = True
) -> _Opened | None:
    """None if `memory` does not fit the token `x`. Unless it `carries` momentum, S stays as it is."""
    dtype, layers = x.dtype, _layers(memory.weights, size, out)
    if not layers:
        return None
    stacks, weights, momentum = [kernels("step").NO_LAYER], [], []
    for i, layer in enumerate(layers):
        shape, W, S = (x.shape[0], heads, *layer), memory.weights[i], memory.momentum[i]
        W_at, anchor_at = address(W, dtype, shape), address(memory.anchor[i], dtype, shape)
        initial_at = address(memory.initial_weights[i], dtype, shape)
        S_at = address(S, dtype, shape) if carries else 0
        if not (W_at and anchor_at and initial_at and (S_at or not carries)):
            return None
        weights.append(torch.empty_like(W))
        momentum.append(torch.empty_like(W) if carries else S)
        new_at = weights[i].data_ptr(), momentum[i].data_ptr() if carries else 0
        stacks.append(((W_at, S_at, anchor_at, initial_at, *new_at), *layer))
    work = kernels("rows").STREAMED * 6 * len(layers) * W.numel()  # Each layer streams six matrices.
    return _Opened((stacks[-2], stacks[-1]), tuple(weights), tuple(momentum), work)


def _layers(weights: Weights, size: int, out: int) -> list[tuple[int, int]]:
    """The shape that each of a memory's matrices must have. There are none if the kernels lack its sizes."""
    hidden, lanes = weights[0].shape[-1], kernels("vectors").LANES
    if len(weights) == 1 and not size % lanes:
        return [(size, out)]
    return (
        [(size, hidden), (hidden, out)] if len(weights) == 2 and not (size % lanes or hidden % lanes) else []
    )


def _begin(layer: Any, x: Tensor, state: NeuralMemoryState, features: int) -> Any:
    """Projects `x` into the kernel's `Around`. If that would not fit, it calls no module and returns None."""
    part, dtype, rows, width = parts(layer), x.dtype, x.shape[0], layer.heads * layer.head_size
    gate_part = parts(part["gates"])
    qkv_at = convolution_at(part["convolution"], state._qkv_history, dtype, rows, 3 * width)
    context_at = convolution_at(gate_part["convolution"], state._gate_history, dtype, rows, features)
    norm_at = address(parameters(part["norm"], RMSNorm).get("weight"), dtype, (layer.head_size,))
    if not (qkv_at and context_at and norm_at and is_plain(part["gates"])):
        return None

    token = array(x)
    qkv, context = project(part["qkv"], token), project(gate_part["features"], token)
    gate = project(part["output_gate"], token)
    given = [qkv.shape, context.shape, gate.shape]
    needed = [(rows, 1, n) for n in (3 * width, features, width)]
    if given != needed:  # A hook could have changed them.
        raise ValueError(f"the memory's projections must give {needed}, got {given}")
    return kernels("step").Around(
        begin_convolution(part["convolution"], qkv, qkv_at),
        begin_convolution(gate_part["convolution"], context, context_at),
        norm_at,
        gate,
        np.empty_like(gate),
        np.empty((6, rows, 1, layer.heads), gate.dtype),
        EPSILON,
    )


def _finish(
    layer: Any, state: NeuralMemoryState, around: Any, memory: MemoryState, *feeders: MemoryState
) -> Stepped:
    histories = torch.from_numpy(around.qkv.new_history), torch.from_numpy(around.features.new_history)
    after = NeuralMemoryState(memory, feeders, *histories, state._owner)
    return torch.from_numpy(project(parts(layer)["output"], around.y)), after, around.trace


def _moved_on(memory: MemoryState, written: _Opened, chunk_size: int) -> MemoryState:
    ends = [(start + 1) % chunk_size for start in memory.position.tolist()]
    position, anchor = torch.from_numpy(np.array(ends, np.int64)), memory.anchor
    if not all(ends):
        anchor = where_rows(position == 0, written.weights, anchor) if any(ends) else written.weights
    return MemoryState(written.weights, written.momentum, anchor, memory.initial_weights, position)
