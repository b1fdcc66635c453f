"""Self-modifying Titans a chunk at a time: all that a chunk writes is known at its start.

The key, value and gate memories do not depend on the main one, so they go through the input first.
"""

from torch import Tensor

from fastweights.layers._gates import GateValues
from fastweights.layers._self_modifying import _terms as terms
from fastweights.layers._self_modifying._terms import Inputs, Memories, Settings, Write
from fastweights.ops import MemoryState, _autograd
from fastweights.ops._backends import choose
from fastweights.ops._layout import Blocks
from fastweights.ops._network import Tokens, Update
from fastweights.ops._reference import choose_rows


def scan(
    inputs: Inputs, memories: Memories, settings: Settings, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Memories, GateValues, Tensor]:
    """The reads, the memories after them, the gates, and the main memory's surprise."""
    time, size = inputs.q.shape[1], settings.projection_chunk_size
    chunks = Blocks.deal(memories.gates.position, time, size, mask, reset)
    generated = []
    for real, restarts, for_key, for_value, context in chunks.each(*inputs[1:]):
        memories = Memories(memories.main, *(_restart(restarts, memory) for memory in memories[1:]))
        k, v, gates = terms.generate(for_key, for_value, context, memories, settings)
        writes = terms.projection_writes(k, v, gates, memories, settings)
        written = (_write(*pair, settings, real) for pair in zip(writes, memories[1:], strict=True))
        memories = Memories(memories.main, *written)
        generated.append((k, v, gates.strength_logit, gates.lr, gates.log_retention))
    keys, values, logit, lr, log_retention = map(chunks.gather, zip(*generated, strict=True))

    main, results = memories.main, []
    chunks = Blocks.deal(main.position, time, settings.chunk_size, mask, reset)
    for real, restarts, q, k, v, *their_gates in chunks.each(inputs.q, keys, values, lr, log_retention):
        main = _restart(restarts, main)
        write = Write(k, terms.main_value(k, v, main, settings), *their_gates)
        y, main, surprise = _scan(q, write, main, settings, real)
        results.append((y, surprise))
    y, surprise = map(chunks.gather, zip(*results, strict=True))
    return y, memories._replace(main=main), GateValues(logit, lr, lr, None, log_retention), surprise


def _restart(rows: Tensor | None, memory: MemoryState) -> MemoryState:
    return memory if rows is None else choose_rows(rows, MemoryState.initial(memory.initial_weights), memory)


def _write(write: Write, memory: MemoryState, settings: Settings, mask: Tensor | None) -> MemoryState:
    """`_scan` without its reads, which are a third of its work."""
    tokens = Tokens.of(write.k, write.k, write.value, write.lr, None, write.log_retention)
    update = Update("delta", "initial", settings.projection_chunk_size, reads=False, one_chunk=True)
    return _autograd.scan(
        "cpu" if settings.backend == "cpu" else "chunked", tokens, memory, update, mask, None
    )[1]


def _scan(
    q: Tensor, write: Write, memory: MemoryState, settings: Settings, mask: Tensor | None
) -> tuple[Tensor, MemoryState, Tensor]:
    tokens = Tokens.of(q, write.k, write.value, write.lr, None, write.log_retention)
    update = Update("delta", "initial", settings.chunk_size, one_chunk=True)
    return choose(settings.backend, tokens, memory, update)(tokens, memory, update, mask, None)
