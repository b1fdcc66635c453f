"""What a reader's memory is, and how a stream of tokens goes through one.

The stream is cut into chunks of equal size, counted from its start. Each chunk is first scored with what was
learned before it, and then learned. The tokens of an unfinished chunk wait in the state, so the result does
not depend on how the stream is divided among calls.

    `ReaderState`      all that has been read, as a value; a revision is one of these on disk
    `Memory`           what a kind of memory must do: predict, and learn a finished chunk
    `feed`, `Cursor`   the loops over chunks, for reading and for generating

`CacheMemory`, below, is for Titans and Hope models, which learn in their forward pass. Any other model is
read through a `SlidingWindow`, in sliding.py, or else a `FrozenWindow`, which computes its whole window for
each chunk. `MlpMemory`, in continuum.py, makes that one's MLPs learn. `WithSlots`, in slots.py, adds slots to
any of the three.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from threading import Lock
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.layers import writes_disabled
from fastweights.models.base import CausalLM
from fastweights.models.cache import MemoryCache
from fastweights.ops.state import State
from fastweights.pretrained.context import WindowEngine

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class ReaderState:
    """All that a reader has read, and that a revision stores. It is never changed in place.

    Attributes:
        learned: the memory's tensors after the last finished chunk. It is empty before the first.
        tokens: `[time]`, the earlier tokens that the next prediction sees, then the unfinished chunk's.
        count: the number of tokens read since the stream began.
        context: where attention slides, what the model holds of this document after the last finished chunk.
    """

    learned: Tensors
    tokens: Tensor
    count: int = 0
    context: Tensors = field(default_factory=dict)

    def tensors(self) -> Tensors:
        """The content of a revision's file."""
        parts = {"learned": self.learned, "context": self.context}
        named = {f"{part}.{name}": x.cpu() for part, own in parts.items() for name, x in own.items()}
        return {**named, "tokens": self.tokens, "count": torch.tensor(self.count)}

    @classmethod
    def from_tensors(cls, tensors: Tensors, device: torch.device) -> "ReaderState":
        # The last bits of a matrix product can depend on its inputs' alignment in memory. A copy is aligned
        # like a computed tensor, so a loaded revision goes on exactly as the reader that saved it would.
        learned, context = (
            {
                name.removeprefix(part): x.to(device, copy=True)
                for name, x in tensors.items()
                if name.startswith(part)
            }
            for part in ("learned.", "context.")
        )
        return cls(learned, tensors["tokens"], int(tensors["count"]), context)


class Memory(Protocol):
    """A model and a way for it to learn. What it has learned is passed in, and never changed in place."""

    chunk_size: int

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        """The `inputs` and the `cache` with which `predict` gets to the end of `state`."""

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits `[keep, vocabulary]` of the last `keep` of `inputs` `[time]`, and a cache.

        With that cache, a later call in the same chunk needs to give only its new tokens.
        """

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        """Scores the chunk at the end of `state.tokens`, and learns it if `write` is set.

        Returns the chunk's losses `[chunk_size]`, and the state from which the next chunk starts.
        """

    def settled(self, state: ReaderState) -> Tensors:
        """What it would have learned if nothing in `state` waited for a chunk or a period to end."""

    def change(self, before: Tensors, after: Tensors) -> float:
        """‖after − before‖ / ‖W‖, where W are the weights that the memory starts from."""


def token_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """The losses `[keep]` of the last `keep` of `tokens`, which `logits` `[keep, vocabulary]` predict."""
    return F.cross_entropy(logits.float(), tokens[-len(logits) :].to(logits.device), reduction="none")


def feed(
    memory: Memory, state: ReaderState, ids: Tensor, write: bool
) -> Iterator[tuple[Tensor, ReaderState]]:
    """Reads `ids` `[time]` up to each chunk's end in turn, and yields those losses and the state then."""
    while len(ids):
        piece, ids = ids.tensor_split([memory.chunk_size - state.count % memory.chunk_size])
        before, state = state, _extended(state, piece)
        if state.count % memory.chunk_size:
            unread, cache = memory.resume(before)
            logits, _ = memory.predict(state.learned, torch.cat([unread, piece[:-1]]), len(piece), cache)
            losses = token_losses(logits, state.tokens)
        else:
            losses, state = memory.finish_chunk(state, write)
        yield losses[-len(piece) :].cpu(), state


class Cursor:
    """A place in the stream that moves on without learning. Each token sees what it would in `feed`."""

    def __init__(self, memory: Memory, state: ReaderState) -> None:
        self._memory, self._state = memory, state
        self._cache: Any = None

    def read(self, ids: Tensor) -> Tensor:
        """The logits `[vocabulary]` of the token after `ids` `[time]`."""
        memory = self._memory
        if self._cache is not None and self._state.count % memory.chunk_size + len(ids) < memory.chunk_size:
            self._state = _extended(self._state, ids)
        else:
            for _, after in feed(memory, self._state, ids, write=False):
                self._state = after
            ids, self._cache = memory.resume(self._state)
        logits, self._cache = memory.predict(self._state.learned, ids, 1, self._cache)
        return logits[0]


def _extended(state: ReaderState, ids: Tensor) -> ReaderState:
    return replace(state, tokens=torch.cat([state.tokens, ids]), count=state.count + len(ids))


class FrozenWindow:
    """The `Memory` that learns nothing: a model that sees the latest `window` tokens."""

    # How many of a state's tokens the model sees from each place, if not all.
    reach: int | None = None

    def __init__(self, model: PreTrainedModel, window: int, chunk_size: int) -> None:
        self.model, self.window, self.chunk_size = model, window, chunk_size
        self._engine = WindowEngine(model)

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        return state.tokens, None

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        logits, cache = self._engine.read(inputs[None], keep, cache)
        return logits[0], cache

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, after = self.read_chunk(state, write)
        return token_losses(logits, state.tokens), after

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        """`finish_chunk`, with the logits `[chunk_size, vocabulary]` in place of the losses."""
        logits = self._engine.read_once(state.tokens[None, :-1], self.chunk_size)[0]
        return logits, self._moved_on(state, state.learned)

    def settled(self, state: ReaderState) -> Tensors:
        return state.learned

    def change(self, before: Tensors, after: Tensors) -> float:
        return 0.0

    def _moved_on(self, state: ReaderState, learned: Tensors) -> ReaderState:
        """Makes room in the window for the next chunk, whose last token is only a target."""
        tokens = self._engine.cut(state.tokens[None], self.window - self.chunk_size + 1, has_sink=True)[0]
        return ReaderState(learned, tokens, state.count)


class CacheMemory:
    """The `Memory` of a Titans or Hope model: what it has learned is its cache, as named tensors.

    Such a model always writes as it reads, so `write` has no effect. A reader that only scores throws the
    resulting state away.
    """

    def __init__(self, model: CausalLM, chunk_size: int) -> None:
        self._model, self.chunk_size = model, chunk_size
        with torch.no_grad(), writes_disabled(model):
            _, cache = self.predict({}, torch.zeros(1, dtype=torch.long), 1)
        # A cache's structure, which stored tensors are put back into, and the memories' initial weights.
        self._blank = cache._content

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        return state.tokens, None

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        if cache is None and learned:
            tensors = (learned[name] for name, _ in named_tensors(self._blank.blocks))
            # `rows` comes after the blocks' tensors. It is not stored, and keeps its value.
            cache = MemoryCache._holding(with_tensors(self._blank, tensors))
        ids = inputs[None].to(self._model.device)
        output = self._model(ids, cache=cache, use_cache=True, logits_to_keep=keep)
        return output.logits[0], output.cache

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, cache = self.predict(state.learned, state.tokens[:-1], self.chunk_size)
        # Contiguous, as they would be if loaded from a revision, so that both give the same bits from here.
        learned = {
            name: x.clone(memory_format=torch.contiguous_format)
            for name, x in named_tensors(cache._content.blocks)
        }
        return token_losses(logits, state.tokens), ReaderState(learned, state.tokens[-1:], state.count)

    def settled(self, state: ReaderState) -> Tensors:
        if len(state.tokens) == 1:
            return state.learned
        return dict(named_tensors(self.predict(state.learned, state.tokens[:-1], 1)[1]._content.blocks))

    def change(self, before: Tensors, after: Tensors) -> float:
        blank = {name: x for name, x in named_tensors(self._blank.blocks) if ".weights." in name}
        moved = sum((after.get(n, x) - before.get(n, x)).norm().item() ** 2 for n, x in blank.items())
        return moved and (moved / sum(x.norm().item() ** 2 for x in blank.values())) ** 0.5


def named_tensors(value: Any, path: str = "blocks") -> Iterator[tuple[str, Tensor]]:
    """A state's tensors, named by their paths of fields and indices, in the order of `State._map`."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{path}.{index}")
    elif isinstance(value, State):
        for each in fields(value):
            yield from named_tensors(getattr(value, each.name), f"{path}.{each.name.lstrip('_')}")


def with_tensors(blank: State, tensors: Iterable[Tensor]) -> Any:
    """`blank` with its first tensors replaced by `tensors`, which are in the order of `named_tensors`."""
    given = iter(tensors)
    return blank._map(lambda own: next(given, own).to(own.device))


# Arithmetic that repeats bit for bit, which `Reader.verify` relies on.


def is_deterministic(device: torch.device) -> bool:
    """Whether torch's default kernels sum in a fixed order. On a GPU, some sum as their threads finish."""
    return device.type == "cpu"


class _DeterministicAlgorithms:
    """Turns on `torch.use_deterministic_algorithms` inside a `with` block.

    That switch is global, so it is turned back only when the last thread leaves its block.
    """

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._was_on = self._warned_only = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_on = torch.are_deterministic_algorithms_enabled()
                self._warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
                if not self._was_on:
                    # If an operation has no deterministic form, `verify` may fail, but reading still works.
                    torch.use_deterministic_algorithms(True, warn_only=True)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.use_deterministic_algorithms(self._was_on, warn_only=self._warned_only)


DETERMINISTIC_ALGORITHMS = _DeterministicAlgorithms()
