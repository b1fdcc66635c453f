"""A reader's slots: the table of `pretrained.slots`, kept in a `ReaderState` across documents.

The learned tensors are "slots.*", the table's columns, and "whitening.*", which is fixed at the first write.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.pretrained.loading import start_token
from fastweights.pretrained.slots.memory import SlotMemory, calibrated, new_slots
from fastweights.pretrained.slots.search import Queries
from fastweights.pretrained.slots.table import Slots, Vocabulary, Whitening
from fastweights.reader.memory import Memory, ReaderState, Tensors


class WithSlots(Memory):
    """Adds slots to `inner`. It puts hooks on that one's model, which must be a `FrozenModel.view`."""

    def __init__(self, inner: Memory, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(inner.model, inner.settings)
        self._inner, self._tokenizer = inner, tokenizer
        # For a replay: if set, a write keeps the tokens at these positions, whatever their priority.
        self.staying: Tensor | None = None
        # The hooks leave the latest pass's last hidden states and logits here.
        self._hidden = self._logits = torch.empty(0)
        inner.model.get_output_embeddings().register_forward_pre_hook(self._record_hidden)
        inner.model.register_forward_hook(self._record_logits)
        inner.predict({}, torch.tensor([start_token(tokenizer)]), 1)
        if not self._hidden.numel():
            raise InputError(
                f"a {inner.model.config.model_type} model does not call its output layer, where slots get "
                "their keys; use another model"
            )
        vocabulary = Vocabulary.of(tokenizer, self._logits.shape[-1], inner.model.device)
        self._slots = SlotMemory(vocabulary, self.settings.slots)

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        unread, cache = self._inner.resume(state)
        return unread, (state.tokens[: -len(unread)], cache)

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        earlier, inner_cache = (inputs[:0], None) if cache is None else cache
        logits, inner_cache = self._inner.predict(learned, inputs, keep, inner_cache)
        window = torch.cat([earlier, inputs])
        if slots := stored_slots(learned):
            logits = self._slots.mixed(slots, self._queries(_stored(Whitening, learned), window, keep))
        return logits, (window, inner_cache)

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        slots = stored_slots(state.learned)
        if not (write or slots):
            return self._inner.finish_chunk(state, write)
        whitening = self._whitening(state.learned)  # Before the pass, as it may make one of its own.
        _, after = self._inner.read_chunk(state, write)
        losses, written = self._score(state, slots, whitening, self.chunk_size, write)
        return losses, replace(after, learned=after.learned | written) if write else after

    def settled(self, state: ReaderState) -> Tensors:
        return self.end_document(replace(state, learned=state.learned | self._inner.settled(state))).learned

    def change(self, before: Tensors, after: Tensors) -> float:
        """That of the MLPs if they learn, or else the share of the slots that were written."""
        old, new = (stored_slots(learned) for learned in (before, after))
        written = 0 if new is None else int((new.positions > (old.positions.max() if old else -1)).sum())
        return self._inner.change(before, after) or written / self._slots.capacity

    def end_document(self, state: ReaderState) -> ReaderState:
        """Writes the tokens of an unfinished chunk, and empties the window. The next chunk starts afresh."""
        learned, waiting = state.learned, state.count % self.chunk_size
        if waiting:
            whitening = self._whitening(learned)
            unread, cache = self._inner.resume(state)
            self._inner.predict(learned, unread[:-1], waiting, cache)
            learned = learned | self._score(state, stored_slots(learned), whitening, waiting, True)[1]
        return moved_past(replace(state, learned=learned), state.count, self.chunk_size)

    def _score(
        self, state: ReaderState, slots: Slots | None, whitening: Whitening, count: int, write: bool
    ) -> tuple[Tensor, Tensors]:
        """The losses of the last `count` tokens, which the latest pass predicted, and what to write."""
        queries = self._queries(whitening, state.tokens[:-1], count)
        text = state.tokens[1:].to(queries.keys.device)
        own = queries.losses(text[-count:])
        losses = self._slots.losses(slots, queries, text[-count:]) if slots else own[:, 0]
        if not write:
            return losses, {}
        offered = new_slots(queries.keys, own, text, state.count, self._slots.vocabulary)
        kept = self._slots.written(slots, offered, losses, text, state.count, self.staying)
        return losses, _named(kept) | _named(whitening)

    def _queries(self, whitening: Whitening, window: Tensor, count: int) -> Queries:
        """The last `count` places of the latest pass, which was over `window`."""
        device = whitening.centre.device  # A device_map may have put the head elsewhere.
        hidden, logits = (x.flatten(0, -2)[-count:].to(device) for x in (self._hidden, self._logits))
        return Queries.of(whitening.keys(hidden), logits, window[1:].to(device), self._inner.reach)

    def _whitening(self, learned: Tensors) -> Whitening:
        if "whitening.centre" in learned:
            return _stored(Whitening, learned)

        def hidden(ids: Tensor) -> Tensor:
            self._inner.predict({}, ids, len(ids) - 1)
            return self._hidden.flatten(0, -2).to(self.model.device)

        return calibrated(hidden, self._tokenizer, self.window)

    def _record_hidden(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._hidden = args[0].detach()

    def _record_logits(self, model: nn.Module, args: Any, output: Any) -> None:
        self._logits = output.logits.detach()


def stored_slots(learned: Tensors) -> Slots | None:
    """The table in `learned`, or None if it has no slot."""
    return _stored(Slots, learned) if len(learned.get("slots.values", ())) else None


def with_slots_from(start: int, learned: Tensors) -> Tensors:
    """`learned` less the slots from before the position `start`."""
    slots = stored_slots(learned) if start else None
    return learned | _named(slots.take(slots.positions >= start)) if slots else learned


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
    """The tensors of `state` less what depends on other documents: the slots' worth, and their order."""
    learned = {}
    if slots := stored_slots(state.learned):
        learned = state.learned | _named(slots.take(slots.positions.argsort()))
        del learned["slots.worth"]
    return replace(state, learned=learned).tensors()


def _named(table: Slots | Whitening) -> Tensors:
    return {f"{type(table).__name__.lower()}.{name}": x for name, x in table._asdict().items()}


def _stored(kind: Any, learned: Tensors) -> Any:
    return kind._make(learned[f"{kind.__name__.lower()}.{name}"] for name in kind._fields)
