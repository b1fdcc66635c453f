"""The slot memory: a fixed number of slots, written in the forward pass, whose tokens join the prediction.

It is a neural cache (Grave et al., 2017) that is searched as in kNN-LM (Khandelwal et al., 2020),
and written and erased by surprise, as in Titans. To predict a token:

    candidates = the slots that match best                     search.py
    shares     = Mixer(the evidence for each)                  networks.py
    p(token)   = share_model · p_model(token) + Σ share_slot · [the slot's value is the token]

After a chunk, each of its tokens is offered a slot (table.py), and the slots of highest priority stay:

    worth    = Gate(the token's surprise, with and without the memory, and its neighbours')
    priority = worth − ½ log(1 + age / capacity)               age is in tokens

The learned tensors are "slots.*", the table's columns, and "whitening.*", which is fixed at the first write.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastweights.common.errors import InputError
from fastweights.reader.frozen_model import FrozenModel
from fastweights.reader.memory import FrozenWindow, ReaderState, Tensors
from fastweights.reader.settings import PROBE
from fastweights.reader.slots.networks import SlotNetworks
from fastweights.reader.slots.search import Queries, Search, rarity
from fastweights.reader.slots.table import AFTER, BEFORE, Slots, Vocabulary, Whitening

_AGEING = 0.5
_CALIBRATION_WINDOWS = 4


class SlotMemory:
    """The `Memory` that adds slots to `inner`. It puts hooks on that one's model, a view of `base`."""

    def __init__(self, inner: FrozenWindow, base: FrozenModel, capacity: int) -> None:
        self.chunk_size, self.capacity = inner.chunk_size, capacity
        self._inner, self._base = inner, base
        self._networks = SlotNetworks.shipped().to(inner.model.device)
        self._retraced: Tensor | None = None
        # The hooks leave the latest pass's last hidden states and logits here.
        self._hidden = self._logits = torch.empty(0)
        inner.model.get_output_embeddings().register_forward_pre_hook(self._record_hidden)
        inner.model.register_forward_hook(self._record_logits)
        inner.predict({}, torch.tensor([base.start_token()]), 1)
        if not self._hidden.numel():
            raise InputError(
                f"a {inner.model.config.model_type} model does not call its output layer, where slots get "
                "their keys; use another model"
            )
        self._vocabulary = Vocabulary.of(base.tokenizer, self._logits.shape[-1], inner.model.device)

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        earlier, inner_cache = (inputs[:0], None) if cache is None else cache
        logits, inner_cache = self._inner.predict(learned, inputs, keep, inner_cache)
        window = torch.cat([earlier, inputs])
        if slots := stored_slots(learned):
            logits = self._mixed(slots, self._queries(_stored(Whitening, learned), window, keep))
        return logits, (window, inner_cache)

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        slots = stored_slots(state.learned)
        if not (write or slots):
            return self._inner.finish_chunk(state, write)
        whitening = self._whitening(state.learned)  # Before the pass, as it may make one of its own.
        _, after = self._inner.finish_chunk(state, write)
        losses, written = self._score(state, slots, whitening, self.chunk_size, write)
        return losses, replace(after, learned=after.learned | written) if write else after

    def change(self, before: Tensors, after: Tensors) -> float:
        """That of the MLPs if they learn, or else the share of the slots that were written."""
        old, new = (stored_slots(learned) for learned in (before, after))
        written = 0 if new is None else int((new.positions > (old.positions.max() if old else -1)).sum())
        return self._inner.change(before, after) or written / self.capacity

    def end_document(self, state: ReaderState) -> ReaderState:
        """Writes the tokens of an unfinished chunk, and empties the window. The next chunk starts afresh."""
        learned, waiting = state.learned, state.count % self.chunk_size
        if waiting:
            whitening = self._whitening(learned)
            self._inner.predict(learned, state.tokens[:-1], waiting)
            learned = learned | self._score(state, stored_slots(learned), whitening, waiting, True)[1]
        return moved_past(replace(state, learned=learned), state.count, self.chunk_size)

    @contextmanager
    def retracing(self, state: ReaderState) -> Iterator[None]:
        """In this block, a write keeps the tokens that have a slot in `state`, whatever their priority."""
        self._retraced = state.learned.get("slots.positions", torch.empty(0, dtype=torch.long))
        try:
            yield
        finally:
            self._retraced = None

    def _score(
        self, state: ReaderState, slots: Slots | None, whitening: Whitening, count: int, write: bool
    ) -> tuple[Tensor, Tensors]:
        """The losses of the last `count` tokens, which the latest pass predicted, and what to write."""
        queries = self._queries(whitening, state.tokens[:-1], count)
        log_probs = self._mixed(slots, queries) if slots else queries.log_probs
        text = state.tokens[1:].to(log_probs.device)
        losses = -log_probs.gather(1, text[-count:, None])[:, 0]
        if not write:
            return losses, {}
        offered = new_slots(queries, text, state.count, self._vocabulary)
        worth = self._networks.gate(gate_signals(offered, losses, slots, self._vocabulary))
        kept = self._kept(slots, offered._replace(worth=worth), text, state.count)
        return losses, _named(kept) | _named(whitening)

    def _kept(self, slots: Slots | None, offered: Slots, text: Tensor, now: int) -> Slots:
        """The table after a write. `text` is the window's tokens, which end at position `now`."""
        table = (slots or offered.take(slice(0))).joined(offered)  # A copy, which may be changed.
        # The last slots of the chunk before could not know the terms after them until now.
        known = text[-(offered.size + AFTER) :]
        places = table.positions - (now - len(known))
        recent = (places >= 0).nonzero()[:, 0]
        terms, closeness = (
            part[places[recent]] for part in self._vocabulary.context(self._vocabulary.after(known))
        )
        table.terms[recent, BEFORE:], table.closeness[recent, BEFORE:] = terms.int(), _as_bytes(closeness)
        if self._retraced is not None:
            return table.take(torch.isin(table.positions, self._retraced.to(text.device)))
        return self._evicted(table, now)

    def _evicted(self, table: Slots, now: int) -> Slots:
        """`table` less the slots of lowest priority that it has no room for. It is changed in place."""
        if (excess := table.size - self.capacity) <= 0:
            return table
        leaving = torch.zeros_like(table.worth, dtype=torch.bool)
        leaving[priority(table, now, self.capacity).topk(excess, largest=False).indices] = True
        # Moving the few rows beyond the capacity into the gaps is much quicker than closing the gaps up.
        gaps = leaving[: self.capacity].nonzero()[:, 0]
        moving = self.capacity + (~leaving[self.capacity :]).nonzero()[:, 0]
        for column in table:
            column[gaps] = column[moving]
        return table.take(slice(self.capacity))

    def _mixed(self, slots: Slots, queries: Queries) -> Tensor:
        """The log probabilities `[time, vocabulary]` with the memory."""
        search = Search(slots, queries, self._vocabulary)
        chosen = search.candidates()
        shares, values = self._networks.mixer(search.evidence(chosen)), slots.values[chosen].long()
        log_probs = queries.log_probs + shares[:, -1:]
        # Only the candidates' tokens gain. Several slots may hold the same one.
        gains = shares[:, None, :-1].where(values[:, :, None] == values[:, None, :], -torch.inf).logsumexp(2)
        return log_probs.scatter_(1, values, torch.logaddexp(log_probs.gather(1, values), gains))

    def _queries(self, whitening: Whitening, window: Tensor, count: int) -> Queries:
        """The last `count` places of the latest pass, which was over `window`."""
        device = whitening.centre.device  # A device_map may have put the head elsewhere.
        hidden, logits = (x.flatten(0, -2)[-count:].to(device) for x in (self._hidden, self._logits))
        return Queries(whitening.keys(hidden), logits.float().log_softmax(1), window[1:].to(device))

    def _whitening(self, learned: Tensors) -> Whitening:
        return _stored(Whitening, learned) if "whitening.centre" in learned else self._calibration()

    def _calibration(self) -> Whitening:
        """From a fixed text and not from the user's, which could then never be forgotten."""
        start, sample = torch.tensor([self._base.start_token()]), []
        for piece in self._base.ids(PROBE).split(self._inner.window - 1)[:_CALIBRATION_WINDOWS]:
            self._inner.predict({}, torch.cat([start, piece]), len(piece))
            sample.append(self._hidden.flatten(0, -2)[-len(piece) :])
        return Whitening.of(torch.cat(sample).to(self._inner.model.device))

    def _record_hidden(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._hidden = args[0].detach()

    def _record_logits(self, model: nn.Module, args: Any, output: Any) -> None:
        self._logits = output.logits.detach()


def new_slots(queries: Queries, text: Tensor, now: int, vocabulary: Vocabulary) -> Slots:
    """A slot of no worth for each token that `queries` predict. They end `text`, at position `now`."""
    count = len(queries.keys)
    values = text[-count:]
    sides = map(vocabulary.context, (vocabulary.before(text[:-1], count), vocabulary.after(values)))
    terms, closeness = (torch.cat(parts, 1) for parts in zip(*sides, strict=True))
    losses = torch.stack([-queries.log_probs.gather(1, values[:, None])[:, 0], queries.entropy], 1)
    positions = torch.arange(now - count, now, device=text.device)
    worth = losses.new_zeros(count)
    return Slots(queries.keys, values.int(), terms.int(), _as_bytes(closeness), losses, positions, worth)


def gate_signals(offered: Slots, losses: Tensor, slots: Slots | None, vocabulary: Vocabulary) -> Tensor:
    """What the gate sees of each token, `[time, features]`. `losses` are those with the memory of `slots`."""
    values = offered.values
    rarities = rarity(slots.terms if slots else offered.terms[:0], vocabulary)[vocabulary.terms[values]]
    signals = [
        losses / 5,
        offered.losses / 5,
        2 * rarities,
        vocabulary.traits[values],
        vocabulary.passes[values],
    ]
    # The ones tell a token from the padding beyond the chunk's ends.
    return torch.column_stack([*signals, torch.ones_like(losses)])


def priority(slots: Slots, now: int, capacity: int) -> Tensor:
    """`[slots]`. It falls ever more slowly with age, so a fact outlasts a great deal of ordinary text."""
    return slots.worth - _AGEING * ((now - slots.positions) / capacity).log1p()


# The table within a reader's state.


def stored_slots(learned: Tensors) -> Slots | None:
    """The table in `learned`, or None if it has no slot."""
    return _stored(Slots, learned) if len(learned.get("slots.values", ())) else None


def moved_past(state: ReaderState, position: int, chunk_size: int) -> ReaderState:
    """`state` with an empty window, at the first chunk's start that is not before `position`."""
    return ReaderState(state.learned, state.tokens[:1], position + -position % chunk_size)


def without_documents(state: ReaderState, spans: list[range], chunk_size: int) -> ReaderState:
    """`state` less the documents at these `spans` of positions: their slots, and their window."""
    learned = {}
    if slots := stored_slots(state.learned):
        stays = torch.ones_like(slots.worth, dtype=torch.bool)
        for span in spans:
            stays &= (slots.positions < span.start) | (slots.positions >= span.stop)
        learned = state.learned | _named(slots.take(stays)) if stays.any() else {}
    state = replace(state, learned=learned)
    return moved_past(state, state.count, chunk_size) if spans[-1].stop == state.count else state


def own_content(state: ReaderState) -> Tensors:
    """The tensors of `state` less what other documents had a say in: the slots' worth, and their order."""
    learned = {}
    if slots := stored_slots(state.learned):
        learned = state.learned | _named(slots.take(slots.positions.argsort()))
        del learned["slots.worth"]
    return replace(state, learned=learned).tensors()


def _named(table: Slots | Whitening) -> Tensors:
    return {f"{type(table).__name__.lower()}.{name}": x for name, x in table._asdict().items()}


def _stored(kind: Any, learned: Tensors) -> Any:
    return kind._make(learned[f"{kind.__name__.lower()}.{name}"] for name in kind._fields)


def _as_bytes(closeness: Tensor) -> Tensor:
    return (255 * closeness).round().byte()
