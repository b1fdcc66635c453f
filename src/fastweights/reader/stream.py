"""A stream of tokens going through a memory. Chunks count from the stream's start, however it is cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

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
