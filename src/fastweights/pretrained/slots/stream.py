"""One document's slots between the calls to a model whose attention slides.

The document is cut into chunks, counted from its start, so the division among calls does not matter. A chunk
is written as soon as its last forecast has met its token. It is at most half a window, so a token has its
slot while the words that led up to it are still in view.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fastweights.ops.state import State
from fastweights.pretrained.slots.memory import SlotMemory, chunk_size, new_slots
from fastweights.pretrained.slots.search import Queries, surprises
from fastweights.pretrained.slots.table import BEFORE, Slots, Whitening


@dataclass(frozen=True, eq=False)
class Stream(State):
    """What a document has left after `count` tokens. It is never changed, so beams share it for free."""

    count: int
    slots: Slots | None
    text: Tensor  # `[time]`, the latest tokens
    keys: Tensor  # `[time, key size]`, of the unfinished chunk's places
    losses: Tensor  # `[time − 1, 2]`, as in `Slots`, for all of those places but the last
    forecast: Tensor  # `[1, vocabulary]`, the logits at the last, whose token is yet to come

    @classmethod
    def empty(cls, whitening: Whitening, vocabulary: int) -> Self:
        none = whitening.matrix[:0]
        return cls(
            0, None, none[:, 0].long(), none.char(), none.new_zeros(0, 2), none.new_zeros(0, vocabulary)
        )

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        slots = self.slots and Slots(*map(function, self.slots))
        return type(self)(
            self.count, slots, *map(function, (self.text, self.keys, self.losses, self.forecast))
        )


@dataclass(frozen=True)
class StreamReader:
    """Moves a `Stream` on, for a model that sees `window` tokens."""

    memory: SlotMemory
    whitening: Whitening
    window: int
    writes: bool

    def room(self, stream: Stream) -> int:
        """The most tokens that `read` can take next."""
        size = chunk_size(self.window)
        return size - stream.count % size

    def read(
        self, stream: Stream, ids: Tensor, hidden: Tensor, logits: Tensor, keep: int
    ) -> tuple[Tensor, Stream]:
        """The logits `[keep, vocabulary]` with the slots after the last `keep` of `ids`, and the new stream.

        `ids` is `[time]`. `hidden` `[time, width]` and `logits` `[time, vocabulary]` are the model's own.
        """
        text, own = torch.cat([stream.text, ids]), logits.detach()
        if stream.count:
            stream = self._met(stream, text[: len(stream.text) + 1])
        keys, count = self.whitening.keys(hidden.detach()), stream.count + len(ids)
        after = Stream(
            count,
            stream.slots,
            text[-max(self.window, BEFORE + chunk_size(self.window)) :].clone(),
            torch.cat([stream.keys, keys]),
            torch.cat([stream.losses, surprises(own[:-1], ids[1:])]),
            own[-1:].clone(),
        )
        # The sink and a window are all in view, and there the model speaks alone.
        mixed = min(keep, count - self.window - 1) if stream.slots else 0
        if mixed <= 0:
            return logits[len(ids) - keep :], after
        assert stream.slots is not None
        alone, last = logits[len(ids) - keep : -mixed], logits[-mixed:]
        queries = Queries.of(keys[-mixed:], last, text, self.window)
        # A repetition penalty depends on the logits' level, so they keep the model's own.
        level = (last.amax(1, keepdim=True) - queries.log_probs.amax(1, keepdim=True)).detach()
        with_slots = self.memory.mixed(stream.slots, queries).add_(level)
        return torch.cat([alone, with_slots]) if len(alone) else with_slots, after

    def _met(self, stream: Stream, text: Tensor) -> Stream:
        """`stream` once its forecast has met the last token of `text`. That may finish a chunk."""
        losses = torch.cat([stream.losses, surprises(stream.forecast, text[-1:])])
        if stream.count % chunk_size(self.window):
            return replace(stream, losses=losses)
        slots, now = stream.slots, stream.count + 1
        if self.writes:
            offered = new_slots(stream.keys, losses, text, now, self.memory.vocabulary)
            # The gate gets the model's own losses for those with the memory, so a prompt needs no search.
            slots = self.memory.written(slots, offered, losses[:, 0], text, now)
        return replace(stream, slots=slots, keys=stream.keys[:0], losses=losses[:0])
