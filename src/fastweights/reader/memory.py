"""A stream of tokens going through a memory. Chunks count from the stream's start, however it is cut."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from threading import Lock
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.layers import writes_disabled
from fastweights.models.base import CausalLM
from fastweights.models.cache import MemoryCache
from fastweights.ops.state import State

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class ReaderState:
    """All that a revision holds. Nothing changes one in place.

    Attributes:
        learned: what the memory made of the finished chunks. It is empty before the first.
        tokens: `[time]`, the window's tokens from finished chunks, then those of the unfinished chunk.
        count: the tokens read in all.
    """

    learned: Tensors
    tokens: Tensor
    count: int = 0

    def tensors(self) -> Tensors:
        learned = {f"learned.{name}": x.cpu() for name, x in self.learned.items()}
        return {**learned, "tokens": self.tokens, "count": torch.tensor(self.count)}

    @classmethod
    def of(cls, tensors: Tensors, device: torch.device) -> "ReaderState":
        # A copy is aligned as a computed tensor is, on which the last bits of a product can depend.
        learned = {
            name.removeprefix("learned."): x.to(device, copy=True)
            for name, x in tensors.items()
            if name.startswith("learned.")
        }
        return cls(learned, tensors["tokens"], int(tensors["count"]))


class Memory(Protocol):
    """What a reader reads with. Nothing here changes `learned` in place."""

    chunk_size: int

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        """Logits `[keep, vocabulary]` for the last `inputs`, and a cache to go on from within the chunk."""

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        """The losses of the whole chunk that ends `state.tokens`, and the state that the next starts from."""

    def change(self, before: Tensors, after: Tensors) -> float:
        """The norm of a change, as a share of the norm of the weights that it changes."""


def token_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """`logits` `[keep, vocabulary]` predict the last `keep` of `tokens`."""
    return F.cross_entropy(logits.float(), tokens[-len(logits) :].to(logits.device), reduction="none")


def feed(
    memory: Memory, state: ReaderState, ids: Tensor, write: bool
) -> Iterator[tuple[Tensor, ReaderState]]:
    """The losses of `ids` `[time]`, at most a chunk at a time, each with the state after it."""
    while len(ids):
        piece, ids = ids.tensor_split([memory.chunk_size - state.count % memory.chunk_size])
        state = _extended(state, piece)
        if state.count % memory.chunk_size:
            logits, _ = memory.predict(state.learned, state.tokens[:-1], len(piece))
            losses = token_losses(logits, state.tokens)
        else:
            losses, state = memory.finish_chunk(state, write)
        yield losses[-len(piece) :].cpu(), state


def sample(
    memory: Memory, state: ReaderState, prompt: Tensor, temperature: float, generator: torch.Generator | None
) -> Iterator[int]:
    """Tokens that follow the stream and `prompt`, without end. Each sees the window that `feed` gives it."""
    for _, after in feed(memory, state, prompt, write=False):
        state = after
    cache = None
    while True:
        logits, cache = memory.predict(state.learned, state.tokens[0 if cache is None else -1 :], 1, cache)
        scores = logits[0].cpu().double()
        if temperature:
            token = torch.multinomial(((scores - scores.max()) / temperature).exp(), 1, generator=generator)
        else:
            token = scores.argmax()[None]
        yield int(token)
        state = _extended(state, token)
        if not state.count % memory.chunk_size:
            (_, state), cache = memory.finish_chunk(state, write=False), None


def _extended(state: ReaderState, ids: Tensor) -> ReaderState:
    return ReaderState(state.learned, torch.cat([state.tokens, ids]), state.count + len(ids))


def repeats_itself(device: torch.device) -> bool:
    """Whether the default kernels add in a fixed order. A GPU's add in the order in which threads finish."""
    return device.type == "cpu"


class _DeterministicAlgorithms:
    """torch's switch is one for the process, so it stays on until the last thread is done with it."""

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._was_on = self._warned_only = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_on = torch.are_deterministic_algorithms_enabled()
                self._warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
                if not self._was_on:
                    # An operation with no such form should cost `verify`, and not the read.
                    torch.use_deterministic_algorithms(True, warn_only=True)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.use_deterministic_algorithms(self._was_on, warn_only=self._warned_only)


DETERMINISTIC_ALGORITHMS = _DeterministicAlgorithms()


# MERGED: One of our own models as a reader's memory: its cache is all that it has learned.


class CacheMemory:
    """A `Memory`. The model always writes as it reads; a reader that only scores drops the result."""

    def __init__(self, model: CausalLM, chunk_size: int) -> None:
        self._model, self.chunk_size = model, chunk_size
        with torch.no_grad(), writes_disabled(model):
            _, cache = self.predict({}, torch.zeros(1, dtype=torch.long), 1)
        self._blank = cache._content

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        if cache is None and learned:
            tensors = (learned[name] for name, _ in _named(self._blank.blocks))
            # `rows` comes last, and is the same for every reader.
            cache = MemoryCache._holding(self._blank._map(lambda own: next(tensors, own)))
        ids = inputs[None].to(self._model.device)
        output = self._model(ids, cache=cache, use_cache=True, logits_to_keep=keep)
        return output.logits[0], output.cache

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, cache = self.predict(state.learned, state.tokens[:-1], self.chunk_size)
        # Laid out as they will be when a revision is loaded, so that both go on alike.
        learned = {
            name: x.clone(memory_format=torch.contiguous_format) for name, x in _named(cache._content.blocks)
        }
        return token_losses(logits, state.tokens), ReaderState(learned, state.tokens[-1:], state.count)

    def change(self, before: Tensors, after: Tensors) -> float:
        blank = {name: x for name, x in _named(self._blank.blocks) if ".weights." in name}
        moved = sum((after.get(n, x) - before.get(n, x)).norm().item() ** 2 for n, x in blank.items())
        return moved and (moved / sum(x.norm().item() ** 2 for x in blank.values())) ** 0.5


def _named(value: Any, path: str = "blocks") -> Iterator[tuple[str, Tensor]]:
    """The tensors of a state, in the order in which `State._map` visits them."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _named(item, f"{path}.{index}")
    elif isinstance(value, State):
        for field in fields(value):
            yield from _named(getattr(value, field.name), f"{path}.{field.name.lstrip('_')}")
