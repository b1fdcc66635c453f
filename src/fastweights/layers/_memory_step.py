"""A `NeuralMemory`'s decoded token on a CPU: four projections and one kernel, for two hundred operations."""

from typing import Any

import torch
from torch import Tensor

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

    It calls the layer's `nn.Linear` modules, so their hooks, adapters and quantisation apply. Of the other
    submodules it takes the parameters alone, so it stands aside if one has a hook.
    """
    if torch.is_grad_enabled() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    if update.structure is not None or callable(update.objective):
        return None
    gates, memory = layer.gates, state.memory
    taps = layer.convolution.weight, gates.convolution.weight
    histories: tuple[Any, Any] = state._qkv_history, state._gate_history
    if any(each is None for each in (*taps, *histories)):
        return None
    makers = gates.strength, gates.momentum, gates.forgetting
    if _host.has_hooks(layer.convolution, layer.norm, gates, gates.convolution, *makers):
        return None
    logits = [maker and (maker.weight, maker.bias) for maker in makers]
    matrices = [*memory.weights, *memory.momentum, *memory.anchor, *memory.initial_weights]
    norm = layer.norm.weight
    tensors = [x, *taps, *histories, norm, *matrices, *(each for pair in logits if pair for each in pair)]
    cpu = _host.kernels(layer.backend, *tensors)
    if not cpu or x.dtype.itemsize < 4 or any(each.dtype != x.dtype for each in tensors):
        return None
    if not _fits(layer, len(x), cpu.LANES, matrices, taps, histories):
        return None
    if (mask is not None and not mask.all()) or (reset is not None and reset.any()):
        return None

    kernel, convolutions = cpu.step, []
    new_histories = [history.new_empty(history.shape) for history in histories]
    for each in zip((layer.qkv(x), gates.features(x)), taps, histories, new_histories, strict=True):
        convolutions.append(kernel.Convolution(*map(_array, each)))
    strength, *others = (pair and kernel.Logit(*map(_array, pair)) for pair in logits)
    off = kernel.Logit(strength.weight[:0], strength.bias)
    settings = gates.max_lr, MAX_MOMENTUM, DEAD_ZONE, bool(layer.writes)
    y = x.new_empty(x.shape)
    written = kernel.run(
        update,
        *convolutions,
        kernel.Gates(strength, *(logit or off for logit in others), *settings),
        matrices,
        kernel.Output(_array(norm), _array(layer.output_gate(x)), y.numpy(), EPSILON),
    )
    depth = len(memory.weights)
    memory = _moved_on(memory, tuple(written[:depth]), tuple(written[depth:]), update.chunk_size)
    return layer.output(y), NeuralMemoryState(memory, (), new_histories[0], new_histories[1], state._owner)


def _fits(layer: Any, batch: int, lanes: int, matrices: list[Tensor], taps: Any, histories: Any) -> bool:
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
    position = memory.position.new_tensor(ends)
    anchor = memory.anchor if all(ends) else where_rows(position == 0, weights, memory.anchor)
    return MemoryState(weights, momentum, anchor, memory.initial_weights, position)


def _array(x: Tensor) -> Any:
    return x.contiguous().numpy()
