"""A `NeuralMemory`'s decoded token on a CPU: four projections and one kernel, for two hundred operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweights.layers._decoding import Array, array, can_fuse, kernels, parts, project
from fastweights.layers._gates import DEAD_ZONE, MAX_MOMENTUM
from fastweights.layers._memory_layer import NeuralMemoryState
from fastweights.layers._norm import EPSILON
from fastweights.ops import MemoryState, _host
from fastweights.ops._network import Update
from fastweights.ops._state import Weights, where_rows


def fused_step(
    layer: Any, update: Update, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, NeuralMemoryState] | None:
    """`layer.forward` for `x` `[batch, 1, dim]`, or None if the kernel does not fit.

    Hooks, adapters and quantisation on the layer's `nn.Linear` modules apply, as `project` calls such a
    module. Of the other submodules it takes the parameters alone, so it stands aside if one has a hook.
    """
    if torch.is_grad_enabled() or not x.is_cpu or update.structure is not None or callable(update.objective):
        return None
    part, memory = parts(layer), state.memory
    gates, norm, gate_part = part["gates"], part["norm"], parts(part["gates"])
    convolutions = part["convolution"], gate_part["convolution"]
    makers: list[Any] = [gate_part.get(name) for name in ("strength", "momentum", "forgetting")]
    if _host.has_hooks(norm, gates, *convolutions, *makers):
        return None
    streams: list[Any] = [
        convolutions[0].weight,
        state._qkv_history,
        convolutions[1].weight,
        state._gate_history,
    ]
    if any(each is None for each in streams):
        return None
    logits = [maker and (maker.weight, maker.bias) for maker in makers]
    matrices = [*memory.weights, *memory.momentum, *memory.anchor, *memory.initial_weights]
    scale = norm.weight
    if not can_fuse(
        layer.backend, x, scale, *streams, *matrices, *[p for pair in logits for p in pair or ()]
    ):
        return None
    kernel, token, arrays = kernels("_step"), array(x), [array(each) for each in streams]
    if not _fits(layer, len(token), kernel.LANES, matrices, arrays[::2], arrays[1::2]):
        return None
    if (mask is not None and not mask.all()) or (reset is not None and reset.any()):
        return None

    qkv_history, gate_history = np.empty_like(arrays[1]), np.empty_like(arrays[3])
    strength, *others = [pair and kernel.Logit(array(pair[0]), array(pair[1])) for pair in logits]
    off = kernel.Logit(strength.weight[:0], strength.bias)
    settings = gates.max_lr, MAX_MOMENTUM, DEAD_ZONE, bool(layer.writes)
    y = np.empty_like(token)
    written = kernel.run(
        update,
        kernel.Convolution(project(part["qkv"], token), *arrays[:2], qkv_history),
        kernel.Convolution(project(gate_part["features"], token), *arrays[2:], gate_history),
        kernel.Gates(strength, others[0] or off, others[1] or off, *settings),
        matrices,
        kernel.Output(array(scale), project(part["output_gate"], token), y, EPSILON),
    )
    depth = len(memory.weights)
    memory = _moved_on(memory, tuple(written[:depth]), tuple(written[depth:]), update.chunk_size)
    histories = torch.from_numpy(qkv_history), torch.from_numpy(gate_history)
    return torch.from_numpy(project(part["output"], y)), NeuralMemoryState(
        memory, (), *histories, state._owner
    )


def _fits(
    layer: Any, batch: int, lanes: int, matrices: list[Tensor], taps: list[Array], histories: list[Array]
) -> bool:
    """The kernel checks no index, so every shape must be as it expects."""
    size, hidden = layer.dim // layer.heads, matrices[0].shape[-1]
    layers = [(size, size)] if len(matrices) == 4 else [(size, hidden), (hidden, size)]
    return (
        size % lanes == hidden % lanes == 0
        and [w.shape for w in matrices] == 4 * [(batch, layer.heads, *each) for each in layers]
        and [h.shape for h in histories] == [(batch, w.shape[0] - 1, w.shape[1]) for w in taps]
    )


def _moved_on(memory: MemoryState, weights: Weights, momentum: Weights, chunk_size: int) -> MemoryState:
    ends = [(start + 1) % chunk_size for start in memory.position.tolist()]
    position = torch.from_numpy(np.array(ends, np.int64))
    anchor = memory.anchor if all(ends) else where_rows(position == 0, weights, memory.anchor)
    return MemoryState(weights, momentum, anchor, memory.initial_weights, position)
