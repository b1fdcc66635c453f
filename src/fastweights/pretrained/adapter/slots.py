"""The slot memory inside a model whose attention slides: `slots=` of `attach_memory` and `load_memory`.

The slots come after the model's head. `forward_with_slots` stands in for the model's `forward`, and moves
each document's `Stream` on. The streams are kept with the other states, so they follow the cache's rows.

A document is cut into chunks, counted from its start, so the division among calls does not matter. A chunk is
written as soon as its last forecast has met its token. It is at most half a window, so a token has its slot
while the words that led up to it are still in view.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.checks import check
from fastweights.layers.base import Writer, without_autocast
from fastweights.ops.state import State, map_tensors, state_dtype
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, MemoryInputs, by_name
from fastweights.pretrained.anatomy import running_device, trial
from fastweights.pretrained.loading import tokenizer_for
from fastweights.pretrained.slots.memory import Capacity, SlotMemory, calibrated, chunk_size, new_slots
from fastweights.pretrained.slots.search import Queries, surprises
from fastweights.pretrained.slots.table import BEFORE, Slots, Vocabulary, Whitening

# Among the states by block, the key of the rows' `Streams`.
_STREAMS = -2
_PASS_KEYWORD = "fastweights_pass"


@dataclass(frozen=True, eq=False)
class Stream(State):
    """What a document has left after `count` tokens. It is never changed, so beams share it for free."""

    count: int
    slots: Slots | None
    text: Tensor  # `[time]`, the latest tokens
    keys: Tensor  # `[time, key size]`, of the unfinished chunk's places
    losses: Tensor  # `[time − 1, 2]`, as in `Slots`, for all of those places but the last
    forecast: Tensor  # `[1, vocabulary]`, the logits at the last, whose token is yet to come


@dataclass(frozen=True, eq=False)
class Streams(State):
    """Each row's stream. They are not stacked, as their tables fill at different times."""

    rows: tuple[Stream, ...]

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        index = torch.arange(len(self.rows))[torch.as_tensor(rows).reshape(-1).cpu()]
        return type(self)(tuple(self.rows[row] for row in index.tolist()))


class ModelSlots(Writer):
    """The slots of a model that sees `window` tokens. It is a submodule, so that `writes_disabled` finds it.

    Its tensors are neither parameters nor buffers. So they are not trained, saved, or rounded with the model.
    """

    def __init__(
        self, capacity: int, tokenizer: PreTrainedTokenizerBase, window: int, whitening: Whitening
    ) -> None:
        super().__init__()
        self.capacity, self.tokenizer, self.window, self.whitening = capacity, tokenizer, window, whitening
        self.writes, self._chunk_size = True, chunk_size(window)
        self._fitted_to: tuple[int, torch.device] | None = None

    def extra_repr(self) -> str:
        return f"slots={self.capacity}"

    def forward(self, ids: Tensor, hidden: Tensor, logits: Tensor, inputs: MemoryInputs, keep: int) -> Tensor:
        """The logits with the slots at the last `keep` places, `[batch, keep, vocabulary]`.

        `ids` is `[batch, time]`, `hidden` is `[batch, time, width]` and `logits` `[batch, time, vocabulary]`.
        """
        (batch, time, vocabulary), device = logits.shape, logits.device
        if self._fitted_to != (vocabulary, device):  # The model may have been moved, or given more tokens.
            with torch.inference_mode(False):
                self._memory = SlotMemory(Vocabulary.of(self.tokenizer, vocabulary, device), self.capacity)
                self.whitening = map_tensors(lambda x: x.to(device), self.whitening)
            self._fitted_to = vocabulary, device
        given, matrix = (ids.to(device), hidden.detach().to(device), logits.detach()), self.whitening.matrix
        new = matrix.new_zeros
        empty = Stream(0, None, new(0).long(), matrix[:0].char(), new(0, 2), new(0, vocabulary))
        streams = list(inputs.before[_STREAMS].rows) if _STREAMS in inputs.before else [empty] * batch
        real = torch.ones(batch, time, dtype=torch.bool) if inputs.mask is None else inputs.mask.cpu()
        starts = torch.zeros_like(real) if inputs.reset is None else inputs.reset.cpu()
        skipped = time - keep
        result = logits[:, skipped:].to(state_dtype(logits.dtype), copy=True)
        # Each run is all padding, or all real tokens of one document.
        run_starts = starts | real.diff(prepend=~real[:, :1])
        for row, stream in enumerate(streams):
            for start, end in pairwise([*run_starts[row].nonzero()[:, 0].tolist(), time]):
                stream = empty if starts[row, start] else stream
                while start < end and real[row, start]:
                    stop = min(end, start + self._chunk_size - stream.count % self._chunk_size)
                    stream = self._read(stream, *(x[row, start:stop] for x in given))
                    # While the whole document is still in view, the model speaks alone.
                    first = max(start, skipped, stop - (stream.count - self.window - 1))
                    if stream.slots and first < stop:
                        mixed = self._mixed(stream.slots, stream, logits[row, first:stop])
                        result[row, first - skipped : stop - skipped] = mixed
                    start = stop
            streams[row] = stream
        inputs.after[_STREAMS] = Streams(tuple(streams))
        return result

    def _read(self, stream: Stream, ids: Tensor, hidden: Tensor, logits: Tensor) -> Stream:
        """`stream` after `ids` `[time]`, which end within one chunk, and the model's outputs for them."""
        slots, keys, losses, now = stream.slots, stream.keys, stream.losses, stream.count + 1
        if stream.count:  # The last forecast meets its token, which may finish a chunk.
            losses = torch.cat([losses, surprises(stream.forecast, ids[:1])])
        if len(keys) == self._chunk_size:
            if self.writes:
                text = torch.cat([stream.text, ids[:1]])
                offered = new_slots(keys, losses, text, now, self._memory.vocabulary)
                # The gate gets the model's own losses for those with the memory, so a prompt needs no search.
                slots = self._memory.written(slots, offered, losses[:, 0], text, now)
            keys, losses = keys[:0], losses[:0]
        text = torch.cat([stream.text, ids])[-max(self.window, BEFORE) - self._chunk_size :].clone()
        keys = torch.cat([keys, self.whitening.keys(hidden)])
        losses = torch.cat([losses, surprises(logits[:-1], ids[1:])])
        return Stream(stream.count + len(ids), slots, text, keys, losses, logits[-1:].clone())

    def _mixed(self, slots: Slots, stream: Stream, logits: Tensor) -> Tensor:
        """`logits` `[time, vocabulary]`, which are of the stream's last places, with the slots."""
        queries = Queries.of(stream.keys[-len(logits) :], logits, stream.text, self.window)
        # A repetition penalty depends on the logits' level, so they keep the model's own.
        level = (logits.amax(1, keepdim=True) - queries.log_probs.amax(1, keepdim=True)).detach()
        return self._memory.mixed(slots, queries).add_(level)


def add_slots(
    model: PreTrainedModel,
    settings: Any,
    slots: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    whitening: Whitening | None = None,
) -> None:
    """Gives `model` this many `slots`, for a memory with these `AdapterSettings`. All is checked first."""
    check(Capacity | None, slots=slots)
    if slots is None:
        if tokenizer is not None:
            raise ValueError("only slots have a use for tokenizer; give slots= too, or leave it out")
        return
    if settings["source"] != "attention":
        raise ValueError('slots need attention that slides; use the source "attention", or a Reader')
    tokenizer, device = tokenizer_for(model, tokenizer), running_device(model.get_input_embeddings())

    def hidden(ids: Tensor) -> Tensor:
        return model.base_model(ids[None].to(device), use_cache=False)[0][0]

    with trial(model, {}):
        whitening = whitening or calibrated(hidden, tokenizer, settings["window"])
    model.memory_slots = ModelSlots(slots, tokenizer, settings["window"], whitening).train(model.training)


def slots_of(model: PreTrainedModel) -> ModelSlots | None:
    return getattr(model, "memory_slots", None)


def record_pass(base_model: Any, args: Any, kwargs: Any, output: Any) -> None:
    """A forward hook on the part under the head. Each call has its record, so threads can share a model."""
    if (record := kwargs.get(_PASS_KEYWORD)) is not None:
        record.inputs, record.hidden = kwargs[INPUTS_KEYWORD], output[0]


def forward_with_slots(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `forward`, the model's own.

    A training step leaves the slots out. They have nothing to learn, and their mixer was fitted to a model
    that does not lean on them.
    """
    if (slots := slots_of(model)) is None or (model.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    call, record = by_name(forward, args, kwargs), SimpleNamespace()
    if (ids := call.get("input_ids")) is None:
        raise ValueError("slots hold tokens, so they need input_ids; give those, or load without slots")
    labels, keep, as_dict = (call.pop(name, None) for name in ("labels", "logits_to_keep", "return_dict"))
    # A slot needs the model's surprise at its token, so the head runs at every place.
    output = forward(**call, **{_PASS_KEYWORD: record}, return_dict=True)
    time, are_places = ids.shape[1], isinstance(keep, Tensor)
    with without_autocast(output.logits.device):
        count = time if are_places else min(keep or time, time)
        logits = slots(ids, record.hidden, output.logits, record.inputs, count)
    logits, loss = logits[:, keep] if are_places else logits, None
    if labels is not None:
        loss = model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **call)
    output = type(output)(**{**output, "loss": loss, "logits": logits})
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
