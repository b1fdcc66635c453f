"""Self-modifying Titans token by token. The faster forms are held to this."""

import torch
from torch import Tensor

from fastweights.layers._gates import GateValues
from fastweights.layers._self_modifying import _terms as terms
from fastweights.layers._self_modifying._terms import Inputs, Memories, Settings, Write
from fastweights.ops import MemoryState, memory_read
from fastweights.ops._layout import zero_padding
from fastweights.ops._network import Update
from fastweights.ops._reference import choose_rows, write


def scan(
    inputs: Inputs, memories: Memories, settings: Settings, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    results = []
    for t in range(inputs.q.shape[1]):
        if reset is not None:
            fresh = Memories(*(MemoryState.initial(memory.initial_weights) for memory in memories))
            memories = _choose(reset[:, t], fresh, memories)
        q, for_key, for_value, context = (x[:, t : t + 1] for x in inputs)

        k, v, gates = terms.generate(for_key, for_value, context, memories, settings)  # 86
        assert gates.log_retention is not None
        for_main = Write(
            k, terms.main_value(k, v, memories.main, settings), gates.lr, gates.log_retention
        )  # 87
        for_key_value, for_gates = terms.projection_writes(k, v, gates, memories, settings)
        main, surprise = _write(for_main, memories.main, settings.chunk_size)  # 90
        written = Memories(
            main,
            _write(for_key_value, memories.key_value, settings.projection_chunk_size)[0],
            _write(for_gates, memories.gates, settings.projection_chunk_size)[0],
        )

        memories = written if mask is None else _choose(mask[:, t], written, memories)
        y = memory_read(q, memories.main)
        results.append((y, gates.strength_logit, gates.lr, gates.log_retention, surprise[:, None]))
    y, logit, lr, log_retention, surprise = (
        zero_padding(torch.cat(x, 1), mask) for x in zip(*results, strict=True)
    )
    return y, memories, GateValues(logit, lr, lr, None, log_retention), surprise


def _write(pair: Write, memory: MemoryState, chunk_size: int) -> tuple[MemoryState, Tensor]:
    k, value = pair.k.transpose(1, 2), pair.value.transpose(1, 2)
    eta, alpha = pair.lr[:, 0, :, None, None], pair.log_retention[:, 0, :, None, None].exp()
    with torch.autocast(k.device.type, enabled=False):
        return write(
            k, value, eta, torch.zeros_like(eta), alpha, memory, Update("delta", "initial", chunk_size)
        )


def _choose(rows: Tensor, chosen: Memories, others: Memories) -> Memories:
    return Memories(*(choose_rows(rows, a, b) for a, b in zip(chosen, others, strict=True)))
