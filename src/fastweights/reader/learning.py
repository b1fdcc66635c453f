"""Reading a text with the guards on, apart from any folder.

`ModelWithMemory.attempt` reads a text from a given state, and judges the result. It rejects the read if a
loss or an update is not finite, or if this text has made the probe, a fixed text, too much harder to
predict. States are values, so a rejected read needs no undoing: the caller keeps the state that it had.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fastweights.common.terminal import progress_bars
from fastweights.layers import writes_disabled
from fastweights.models.base import CausalLM
from fastweights.ops import workload
from fastweights.reader.continuum import MlpMemory
from fastweights.reader.frozen_model import FrozenModel
from fastweights.reader.log import ACCEPTED
from fastweights.reader.memory import (
    DETERMINISTIC_ALGORITHMS,
    CacheMemory,
    FrozenWindow,
    Memory,
    ReaderState,
    Tensors,
    feed,
    is_deterministic,
)
from fastweights.reader.settings import ReaderSettings
from fastweights.reader.sliding import SlidingWindow, without_memories
from fastweights.reader.slots import WithSlots, with_slots_from

_NOT_FINITE = "rejected: the loss or the update is not finite"
_MARGINS_IN_ALL = 3  # More than 2, so that one accepted text never gets the next rejected.


@dataclass(frozen=True)
class Reading:
    """How well a `Reader` predicted a text, and whether it kept what it learned.

    Attributes:
        losses: `[tokens]`, each token's loss in nats, from before that token was learned. They end early
            if a read met a value that is not finite.
        verdict: "accepted", or in a `RejectedRead`, "rejected: " and the guard's reason.

    Example:
        >>> with fw.Reader.open("memory") as reader:
        ...     reading = reader.score([72, 105, 33])
        >>> reading.tokens, reading.losses.shape, reading.accepted
        (3, torch.Size([3]), True)
    """

    losses: Tensor
    verdict: str = ACCEPTED

    @property
    def accepted(self) -> bool:
        return self.verdict == ACCEPTED

    @property
    def tokens(self) -> int:
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The mean loss in nats. It is NaN for an empty text."""
        return self.losses.double().mean().item()

    @property
    def perplexity(self) -> float:
        return self.losses.double().mean().exp().item()

    def __repr__(self) -> str:
        return f"Reading(tokens={self.tokens}, perplexity={self.perplexity:.3f}, verdict={self.verdict!r})"


@dataclass(frozen=True)
class Attempt:
    """A read that is not yet a revision. `change` and `probe` are as in `LogEntry`."""

    reading: Reading
    state: ReaderState
    change: float | None = None
    probe: float | None = None


class ModelWithMemory:
    """A base model and the kind of `Memory` that suits it. What it has read is in the states it is given."""

    def __init__(self, base: FrozenModel, settings: ReaderSettings) -> None:
        self.base, self.settings, self._view = base, settings, base.view(frozen=bool(settings.layers))
        self.blank = ReaderState({}, torch.tensor([base.start_token()]))
        with self.computing():
            self.memory = self._chosen_memory()

    def _chosen_memory(self) -> Memory:
        model, settings, chunk_size = self._view, self.settings, self.settings.periods[0]
        if isinstance(model, CausalLM):
            return CacheMemory(model, chunk_size)
        kind = SlidingWindow if settings.slides else FrozenWindow
        inner = MlpMemory(model, settings) if settings.layers else kind(model, settings.window, chunk_size)
        return WithSlots(inner, self.base, settings.slots) if settings.slots else inner

    @property
    def slots_alone(self) -> WithSlots | None:
        """The memory, if it has only slots. It then keeps documents apart, so that each can be forgotten."""
        return self.memory if isinstance(self.memory, WithSlots) and not self.settings.layers else None

    def stored_state(self, tensors: Tensors | None) -> ReaderState:
        """From a revision's tensors. Revision 0 has none."""
        with torch.inference_mode(False):
            return ReaderState.from_tensors(tensors, self.base.model.device) if tensors else self.blank

    def end_document(self, state: ReaderState) -> ReaderState:
        """The state from which another document starts. Weights that learn read all as one stream."""
        with self.computing(), self._planned(0):
            return self.slots_alone.end_document(state) if self.slots_alone else state

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Makes results repeat bit for bit, whatever autograd or autocast modes the caller is in."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._view.device.type, enabled=False),
            nullcontext() if is_deterministic(self._view.device) else DETERMINISTIC_ALGORITHMS,
        ):
            yield

    def _planned(self, tokens: int) -> AbstractContextManager[None]:
        """Chooses the CPU kernels by a text's size alone, so that a replay in any process does the same."""
        # A pass without gradients is about a third of a training step.
        passes = tokens / self.memory.chunk_size
        return workload.planned(passes / 3, tokens / 3, self.base.model.num_parameters())

    def run(
        self, state: ReaderState, ids: Tensor, write: bool, label: str | None = None
    ) -> tuple[Reading, ReaderState]:
        """Scores `ids` `[time]` after `state`, and learns them if `write` is set.

        Returns the losses and the new state. A `label` shows a progress bar.
        """
        losses, done = torch.empty(len(ids)), 0
        with self.computing(), self._planned(len(ids)), progress_bars(hidden=label is None) as bars:
            bar = bars.add_task(label or "", total=len(ids))
            for piece, after in feed(self.memory, state, ids, write):
                losses[done : done + len(piece)] = piece
                done += len(piece)
                written = () if after.learned is state.learned else after.learned.values()
                # A sum is finite only if all its terms are, and is quicker than testing each.
                if write and not all(x.sum().isfinite() for x in (piece, *written) if x.is_floating_point()):
                    return Reading(losses[:done], _NOT_FINITE), state
                state = after
                bars.advance(bar, len(piece))
        return Reading(losses), state

    def run_without_memory(self, state: ReaderState, ids: Tensor, label: str | None) -> Reading:
        """Scores `ids` after the tokens of `state`, with nothing learned."""
        state = replace(state, learned={}, context=without_memories(state.context))
        with writes_disabled(self._view):
            return self.run(state, ids, False, label)[0]

    def attempt(
        self, state: ReaderState, ids: Tensor, new_document: bool, margin: float | None, label: str | None
    ) -> Attempt:
        """Reads `ids`, and applies the guards. `margin` is the probe's; None skips the probe."""
        reading, after = self.run(self.end_document(state) if new_document else state, ids, True, label)
        if not reading.accepted:
            return Attempt(reading, state)
        change = 0.0 if after.learned is state.learned else self.memory.change(state.learned, after.learned)
        if margin is None:
            return Attempt(reading, after, change)
        harm = self._harm(after)
        if not math.isfinite(harm + change):
            return Attempt(Reading(reading.losses, _NOT_FINITE), state)
        if harm > margin and (reason := self._objection(state, after, after.count - len(ids), margin)):
            return Attempt(Reading(reading.losses, f"rejected: {reason}"), state, change, harm)
        return Attempt(reading, after, change, harm)

    def _objection(self, before: ReaderState, after: ReaderState, start: int, margin: float) -> str | None:
        """Why to reject the text that begins at the position `start`.

        It is judged alone. But junk in small pieces adds up in learned weights, so their sum has a limit too.
        """
        total = self._harm(after, start)
        if (own := total - max(0.0, self._harm(before, start))) > margin:
            return f"the probe is {own:.3f} nats worse for it, over {margin:g}"
        if own > 0 and total > _MARGINS_IN_ALL * margin:
            limit = f"{_MARGINS_IN_ALL} times {margin:g}"
            return f"the probe is {total:.3f} nats worse for it and earlier reads together, over {limit}"
        return None

    def _harm(self, state: ReaderState, start: int = 0) -> float:
        """How much worse than under the base model the probe will be, once all of `state` is learned.

        The slots from before the position `start` are left out. Junk in them may do no harm until a good
        text joins it.
        """
        with self.computing():
            learned = with_slots_from(start, self.memory.settled(state))
        return self._probe_loss(learned) - self._base_probe_loss

    def _probe_loss(self, learned: Tensors) -> float:
        probe = self.base.ids(self.settings.probe)
        return self.run(ReaderState(learned, self.blank.tokens), probe, False)[0].loss

    @cached_property
    def _base_probe_loss(self) -> float:
        return self._probe_loss({})
