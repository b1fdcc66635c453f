"""What a reader's memory is, and how a stream of tokens goes through one.

The stream is cut into chunks of equal size, counted from its start. Each chunk is first scored with what was
learned before it, and then learned. The tokens of an unfinished chunk wait in the state, so the result does
not depend on how the stream is divided among calls.

    `Memory`          learns nothing, and computes its whole window for each chunk; the others extend it
    `CacheMemory`     a Titans or Hope model, which learns in its forward pass
    `SlidingWindow`   keeps attention's keys and values (sliding.py)
    `MlpMemory`       a model whose MLPs learn (continuum.py)
    `WithSlots`       adds slots to a `Memory`, a `SlidingWindow` or an `MlpMemory` (slots.py)
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.layers import writes_disabled
from fastweights.models.cache import MemoryCache
from fastweights.ops.state import State
from fastweights.pretrained.context import WindowEngine
from fastweights.reader.settings import ReaderSettings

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

    def extended(self, ids: Tensor) -> Self:
        return replace(self, tokens=torch.cat([self.tokens, ids]), count=self.count + len(ids))

    def tensors(self) -> Tensors:
        """The content of a revision's file."""
        parts = {"learned": self.learned, "context": self.context}
        named = {f"{part}.{name}": x.cpu() for part, own in parts.items() for name, x in own.items()}
        return {**named, "tokens": self.tokens, "count": torch.tensor(self.count)}

    @classmethod
    def from_tensors(cls, tensors: Tensors, device: torch.device | str) -> Self:
        # The last bits of a matrix product can depend on its inputs' alignment in memory. A copy is aligned
        # like a computed tensor, so a loaded revision goes on exactly as the reader that saved it would.
        def part(prefix: str) -> Tensors:
            names = (name for name in tensors if name.startswith(prefix))
            return {name.removeprefix(prefix): tensors[name].to(device, copy=True) for name in names}

        return cls(part("learned."), tensors["tokens"], int(tensors["count"]), part("context."))


class Memory:
    """A model that sees the latest `window` tokens. What it has learned is passed in, and never changed."""

    # How many of a state's tokens the model sees from each place, if not all.
    reach: int | None = None

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        self.model, self.settings = model, settings
        self.window, self.chunk_size = settings.window, settings.chunk_size
        self._engine = WindowEngine(model)

    def feed(self, state: ReaderState, ids: Tensor, write: bool) -> Iterator[tuple[Tensor, ReaderState]]:
        """Reads `ids` `[time]` up to each chunk's end in turn, and yields those losses and the state then."""
        while len(ids):
            piece, ids = ids.tensor_split([self.chunk_size - state.count % self.chunk_size])
            before, state = state, state.extended(piece)
            if state.count % self.chunk_size:
                unread, cache = self.resume(before)
                logits, _ = self.predict(state.learned, torch.cat([unread, piece[:-1]]), len(piece), cache)
                losses = token_losses(logits, state.tokens)
            else:
                losses, state = self.finish_chunk(state, write)
            yield losses[-len(piece) :].cpu(), state

    def continuing(self, state: ReaderState) -> Callable[[Tensor], Tensor]:
        """A function that goes on from `state` without learning. Each token sees what it would in `feed`.

        It takes the next ids `[time]`, and returns the logits `[vocabulary]` of the token after them.
        """
        cache = None

        def read(ids: Tensor) -> Tensor:
            nonlocal state, cache
            if cache is not None and state.count % self.chunk_size + len(ids) < self.chunk_size:
                state = state.extended(ids)
            else:
                for _, after in self.feed(state, ids, write=False):
                    state = after
                ids, cache = self.resume(state)
            logits, cache = self.predict(state.learned, ids, 1, cache)
            return logits[0]

        return read

    # What a kind of memory overrides.

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        """The `inputs` and the `cache` with which `predict` gets to the end of `state`."""
        return state.tokens, None

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits `[keep, vocabulary]` of the last `keep` of `inputs` `[time]`, and a cache.

        With that cache, a later call in the same chunk needs to give only its new tokens.
        """
        logits, cache = self._engine.read(inputs[None], keep, cache)
        return logits[0], cache

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        """Predicts the chunk at the end of `state.tokens`, and learns it if `write` is set.

        Returns the logits `[chunk_size, vocabulary]`, and the state from which the next chunk starts.
        """
        return self._engine.read_once(state.tokens[None, :-1], self.chunk_size)[0], self._moved_on(state)

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        """`read_chunk`, with the losses `[chunk_size]` in place of the logits."""
        logits, after = self.read_chunk(state, write)
        return token_losses(logits, state.tokens), after

    def settled(self, state: ReaderState) -> Tensors:
        """What it would have learned if no token in `state` waited for its chunk to end."""
        return state.learned

    def change(self, before: Tensors, after: Tensors) -> float:
        """‖after − before‖ / ‖W‖, where W are the weights that the memory starts from."""
        return 0.0

    def _moved_on(self, state: ReaderState) -> ReaderState:
        """Makes room in the window for the next chunk, whose last token is only a target."""
        size = self.window - self.chunk_size + 1
        return replace(state, tokens=self._engine.cut(state.tokens[None], size, has_sink=True)[0])


def token_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """The losses `[keep]` of the last `keep` of `tokens`, which `logits` `[keep, vocabulary]` predict."""
    return F.cross_entropy(logits.float(), tokens[-len(logits) :].to(logits.device), reduction="none")


class CacheMemory(Memory):
    """What a Titans or Hope model has learned is its cache, as named tensors. That includes its window.

    Such a model always writes as it reads, so `write` has no effect. A reader that only scores throws the
    resulting state away.
    """

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        super().__init__(model, settings)
        # A cache's structure, which stored tensors are put back into, and the memories' initial weights.
        with writes_disabled(model):
            self._blank = self.predict({}, torch.zeros(1, dtype=torch.long), 1)[1]._content

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        if cache is None and learned:
            tensors = (learned[name] for name, _ in named_tensors(self._blank.blocks))
            # `rows` comes after the blocks' tensors. It is not stored, and keeps its value.
            cache = MemoryCache._holding(with_tensors(self._blank, tensors))
        return super().predict(learned, inputs, keep, cache)

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, cache = self.predict(state.learned, state.tokens[:-1], self.chunk_size)
        # Contiguous, as they would be if loaded from a revision, so that both give the same bits from here.
        tensors = named_tensors(cache._content.blocks)
        learned = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors}
        return logits, ReaderState(learned, state.tokens[-1:], state.count)

    def settled(self, state: ReaderState) -> Tensors:
        return self.read_chunk(state, True)[1].learned if len(state.tokens) > 1 else state.learned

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


def is_deterministic(device: torch.device) -> bool:
    """Whether torch's default kernels sum in a fixed order. On a GPU, some sum as their threads finish."""
    return device.type == "cpu"
