"""A model with the memory that suits it, and reading a text with the guards on, apart from any folder.

`ModelWithMemory.attempt` reads a text from a given state, and judges the result. It rejects the read if a
loss or an update is not finite, or if this text has made the probe, a fixed text, too much harder to
predict. States are values, so a rejected read needs no undoing: the caller keeps the state that it had.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.common.checks import Size, check
from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.layers import writes_disabled
from fastweights.layers.base import has_writes
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter.attach import has_memory
from fastweights.pretrained.anatomy import chosen_blocks, learning_layers, position_limit, sliding_window
from fastweights.pretrained.context import planned_reading
from fastweights.pretrained.loading import start_token
from fastweights.pretrained.slots.memory import PLAIN_PROSE, Capacity, chunk_size
from fastweights.reader.continuum import MlpMemory
from fastweights.reader.frozen_model import FrozenModel
from fastweights.reader.log import ACCEPTED
from fastweights.reader.memory import CacheMemory, Memory, ReaderState, Tensors, is_deterministic
from fastweights.reader.settings import Kind, ReaderSettings
from fastweights.reader.sliding import SlidingWindow, allows_sliding
from fastweights.reader.slots import WithSlots, with_slots_from

_NOT_FINITE = "rejected: the loss or the update is not finite"
_MARGINS_IN_ALL = 3  # The limit on all reads together. It is above 2, so any two accepted texts fit.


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


class ModelWithMemory:
    """A base model and its `Memory`. What it has read is in the states that it is given."""

    def __init__(self, base: FrozenModel, settings: ReaderSettings) -> None:
        self.base, self.settings = base, settings
        self.blank = ReaderState({}, torch.tensor([start_token(base.tokenizer)]))
        model = base.view(frozen=bool(settings.layers))
        kind = CacheMemory if isinstance(model, CausalLM) else SlidingWindow if settings.slides else Memory
        with self.computing():
            memory = (MlpMemory if settings.layers else kind)(model, settings)
            self.memory = WithSlots(memory, base.tokenizer) if settings.slots else memory

    def stored_state(self, tensors: Tensors | None) -> ReaderState:
        """From a revision's tensors. Revision 0 has none."""
        with torch.inference_mode(False):
            return ReaderState.from_tensors(tensors, self.base.model.device) if tensors else self.blank

    def end_document(self, state: ReaderState) -> ReaderState:
        """The state from which another document starts.

        Slots keep documents apart, so that each can be forgotten. Weights that learn read all as one stream.
        """
        if self.settings.layers or not isinstance(self.memory, WithSlots):
            return state
        with self.computing(), planned_reading(self.base.model, 0):
            return self.memory.end_document(state)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Makes results repeat bit for bit, whatever autograd or autocast modes the caller is in."""
        device = self.base.model.device
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            nullcontext() if is_deterministic(device) else _deterministic_algorithms(),
        ):
            yield

    def run(
        self, state: ReaderState, ids: Tensor, write: bool, label: str | None = None
    ) -> tuple[Reading, ReaderState]:
        """Scores `ids` `[time]` after `state`, and learns them if `write` is set. A `label` shows a bar."""
        losses, done = torch.empty(len(ids)), 0
        # The CPU kernels are chosen by the text's size alone, so that a replay in any process does the same.
        plan = planned_reading(self.base.model, len(ids), piece=self.settings.chunk_size)
        with self.computing(), plan, progress_bars(hidden=label is None) as bars:
            bar = bars.add_task(label or "", total=len(ids))
            for piece, after in self.memory.feed(state, ids, write):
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
        """Scores `ids` after the tokens of `state`, with nothing learned, in a model's heads too."""
        window = {name: x for name, x in state.context.items() if ".memories." not in name}
        with writes_disabled(self.memory.model):
            return self.run(replace(state, learned={}, context=window), ids, False, label)[0]

    def attempt(
        self, state: ReaderState, ids: Tensor, new_document: bool, margin: float | None, label: str | None
    ) -> tuple[Reading, ReaderState, dict[str, float]]:
        """Reads `ids`, and applies the guards. `margin` is the probe's; None skips the probe.

        Returns the reading, the state if that was accepted, and the log's `change` and `probe` if known.
        """
        reading, after = self.run(self.end_document(state) if new_document else state, ids, True, label)
        if not reading.accepted:
            return reading, state, {}
        change = 0.0 if after.learned is state.learned else self.memory.change(state.learned, after.learned)
        if margin is None:
            return reading, after, {"change": change}
        harm = self._harm(after)
        if not math.isfinite(harm + change):
            return Reading(reading.losses, _NOT_FINITE), state, {}
        if harm > margin:
            reading = Reading(reading.losses, self._verdict(state, after, after.count - len(ids), margin))
        return reading, after, {"change": change, "probe": harm}

    def _verdict(self, before: ReaderState, after: ReaderState, start: int, margin: float) -> str:
        """Judges the text from the position `start` alone, and then all reads, as small harms add up."""
        total = self._harm(after, start)
        if (own := total - max(0.0, self._harm(before, start))) > margin:
            return f"rejected: the probe is {own:.3f} nats worse for it, over {margin:g}"
        if own > 0 and total > _MARGINS_IN_ALL * margin:
            return (
                f"rejected: the probe is {total:.3f} nats worse for it and earlier reads together, "
                f"over {_MARGINS_IN_ALL} times {margin:g}"
            )
        return ACCEPTED

    def _harm(self, state: ReaderState, start: int = 0) -> float:
        """How much worse than under the base model the probe will be, once all of `state` is learned.

        The slots from before the position `start` are left out. Junk in them may raise the probe's loss only
        once a good text is added, and that text would then be blamed.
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


# torch's switch is global. Each block that is open has its state from before on this stack, so the original
# comes back only when the last thread leaves.
_switch_states: list[tuple[bool, bool]] = []
_switch_lock = Lock()


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    with _switch_lock:
        was_on = torch.are_deterministic_algorithms_enabled()
        _switch_states.append((was_on, torch.is_deterministic_algorithms_warn_only_enabled()))
        if not was_on:
            # If an operation has no deterministic form, `verify` may fail, but reading still works.
            torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        with _switch_lock:
            was_on, warned_only = _switch_states.pop()
            torch.use_deterministic_algorithms(was_on, warn_only=warned_only)


# The settings, as far as they depend on the model.

_OF_MLPS = {"retention", "layers", "rate", "max_change", "optimizer"}


def new_settings(base: FrozenModel, given: dict[str, Any]) -> ReaderSettings:
    """For a new folder: `given`, checked and filled out with the defaults for `base`."""
    model, limit = base.model, position_limit(base.model)
    kind = "both" if given.keys() & {"periods", *_OF_MLPS} else "slots"
    given = applicable(model, given, kind)
    window = given.get("window", sliding_window(model) or min(ReaderSettings.window, limit or math.inf))
    check(Size, window=window)
    if limit and window > limit:
        raise InputError(f"the model has only {limit} positions; lower the window")
    chosen = {"kind": kind, "window": window, "periods": [chunk_size(window)], "probe": PLAIN_PROSE} | given
    if isinstance(model, CausalLM):
        if not (has_writes(model) and model.config._state_is_bounded()):
            raise InputError("this variant has no memory, or a cache that grows with the text; use another")
        chosen["kind"] = "mlps"
    elif chosen["kind"] == "slots":  # An MLP's step would make the kept keys and values stale.
        chosen["slides"] = allows_sliding(base.view(frozen=False))
    elif has_memory(model) and sliding_window(model):
        raise InputError(
            "MLPs that learn would switch off the memories in this model's heads; leave out their "
            "settings, or use the base model"
        )
    else:
        chosen.setdefault("layers", list(range(len(learning_layers(model)))))
    if chosen["kind"] == "mlps":
        chosen["slots"] = 0
    return ReaderSettings(**chosen)


def applicable(model: PreTrainedModel, given: dict[str, Any], kind: str) -> dict[str, Any]:
    """`given` as a folder stores it. Raises if the memory would ignore a setting. `kind` is the default."""
    given = dict(given)
    if isinstance(model, CausalLM) and (unused := given.keys() - {"periods", "probe", "passages"}):
        raise InputError(
            f"a Titans or Hope model writes by its own rule; leave out {', '.join(sorted(unused))}"
        )
    check(Kind, kind=(kind := given.get("kind", kind)))
    if unused := given.keys() & {"slots": _OF_MLPS, "mlps": {"slots"}, "both": set()}[kind]:
        raise InputError(
            f"a memory of the kind {kind!r} has no use for {', '.join(sorted(unused))}; leave that out, or "
            "make a new folder of the kind 'both'"
        )
    check(["whitened"], optimizer=given.pop("optimizer", "whitened"))
    check(Capacity, slots=given.get("slots", 1))
    if not isinstance(periods := given.get("periods", [0]), list) or len(periods) != 1:
        raise InputError(f"periods is {periods!r}; give a list of one period, the tokens in a chunk")
    if isinstance(retention := given.get("retention"), list) and len(retention) == 1:
        given["retention"] = retention[0]
    if "layers" in given:
        given["layers"] = chosen_blocks(given["layers"], len(learning_layers(model)))
    return given
