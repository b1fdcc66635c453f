"""Self-modifying Titans on the CPU kernels: a whole call in one launch."""

import torch
from torch import Tensor

from fastweights.layers._gates import DEAD_ZONE, GateValues
from fastweights.layers._norm import EPSILON
from fastweights.layers._self_modifying._terms import GATE_BOUND, Inputs, Memories, Settings
from fastweights.ops import MemoryState, _autograd, _host


def fits(inputs: Inputs, memories: Memories, settings: Settings) -> bool:
    """Whether `scan` takes this call. Raises if the backend is "cpu", and no CPU kernel can."""
    tensors, depth = (*inputs, memories.main.weights[0], settings.gate_bias), len(memories.main.weights)
    if settings.backend == "cpu":
        reason = _host.misfit(*tensors) if depth == 2 else f"has kernels for depth 2, not {depth}"
        if reason:
            raise ValueError(f'the cpu backend {reason}; use backend="auto" or "chunked"')
    same_type = len({memory.weights[0].dtype for memory in memories}) == 1
    return depth == 2 and same_type and _host.kernels(settings.backend, *tensors) is not None


def scan(
    inputs: Inputs, memories: Memories, settings: Settings, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    kernel = _host.kernels(settings.backend).self_modifying
    shares = torch.cat([torch.ones_like(settings.gate_share), settings.key_value_share, settings.gate_share])
    states = [w for m in memories for w in (*m.weights, *m.momentum, *m.anchor, *m.initial_weights)]
    y, surprise, positions, gates, *last = _autograd.run_pass(
        kernel.Pass,
        [*inputs, settings.gate_bias, shares.view(4, -1), *states],
        (memories.main.position, memories.gates.position),
        (settings.chunk_size, settings.projection_chunk_size),
        mask,
        reset,
        settings.objective == "squared_error",
        kernel.Constants(float(settings.write), DEAD_ZONE, GATE_BOUND, EPSILON),
    )
    written = []
    for memory, position in zip(memories, (positions[0], positions[1], positions[1]), strict=True):
        count = 3 * len(memory.weights)
        weights, momentum, anchor = _autograd.groups(last[:count], 3)
        written.append(MemoryState(weights, momentum, anchor, memory.initial_weights, position))
        last = last[count:]
    logit, strength, log_retention = gates.unbind()
    values = GateValues(logit, strength, strength, None, log_retention)
    return y, Memories(*written), values, surprise.detach()
