"""The slot memory inside a model whose attention slides: `slots=` of `attach_memory` and `load_memory`.

The slots come after the model's head. `forward_with_slots` stands in for the model's `forward`, and passes
each document's tokens, last hidden states and logits through a `Stream`. The streams are kept with the other
states, so they are in the cache, and follow its rows.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.errors import InputError, first_line
from fastweights.layers.base import FastWeightLayer, without_autocast
from fastweights.ops.state import State, state_dtype
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, MemoryInputs, trial
from fastweights.pretrained.anatomy import running_device
from fastweights.pretrained.loading import check_tokenizer, pretrained_tokenizer, standard_tokenizer
from fastweights.pretrained.slots.memory import SlotMemory, calibrated, check_capacity
from fastweights.pretrained.slots.stream import Stream, StreamReader
from fastweights.pretrained.slots.table import Vocabulary, Whitening

# The name of `ModelSlots` in the model.
SLOTS = "memory_slots"
# Among the states by block, the key of the rows' `Streams`.
_STREAMS = -2
WHITENING_FILE = "memory_slots.safetensors"
_PASS_KEYWORD = "fastweights_pass"


@dataclass(frozen=True, eq=False)
class Streams(State):
    """Each row's stream. They are not stacked, as their tables fill at different times."""

    rows: tuple[Stream, ...]

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        index = torch.arange(len(self.rows))[torch.as_tensor(rows).reshape(-1).cpu()]
        return type(self)(tuple(self.rows[row] for row in index.tolist()))


@dataclass
class _Pass:
    """Goes down with one call, and is filled in by `record_pass`. So threads can share a model."""

    inputs: MemoryInputs | None = None
    hidden: Tensor | None = None


def record_pass(base_model: Any, args: Any, kwargs: Any, output: Any) -> None:
    """A forward hook on the part under the head."""
    if (made := kwargs.get(_PASS_KEYWORD)) is not None:
        made.inputs, made.hidden = kwargs[INPUTS_KEYWORD], output[0]


class ModelSlots(FastWeightLayer):
    """A submodule, so that `writes_disabled` finds it.

    Its tensors are neither parameters nor buffers. So they are not trained, saved, or rounded with the model.
    """

    def __init__(
        self, model: PreTrainedModel, capacity: int, tokenizer: PreTrainedTokenizerBase, window: int
    ) -> None:
        super().__init__()
        self.capacity, self.tokenizer, self.writes = capacity, tokenizer, True
        self._description = f"slots={capacity}"
        device = running_device(model.get_input_embeddings())
        with trial(model, {}):
            self._whitening = calibrated(
                lambda ids: model.base_model(ids[None].to(device), use_cache=False)[0][0], tokenizer, window
            )
        self._memory: SlotMemory | None = None

    def stored_whitening(self) -> bytes:
        return save({name: x.cpu() for name, x in self._whitening._asdict().items()})

    def load_whitening(self, file: str) -> None:
        self._whitening = Whitening(**load_file(file))

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(())

    def forward(self, ids: Tensor, hidden: Tensor, logits: Tensor, inputs: MemoryInputs, keep: int) -> Tensor:
        """The logits with the slots at the last `keep` places, `[batch, keep, vocabulary]`.

        `ids` is `[batch, time]`, `hidden` is `[batch, time, width]` and `logits` `[batch, time, vocabulary]`.
        """
        (batch, time, vocabulary), device = logits.shape, logits.device
        reader = self._reader(vocabulary, device, inputs)
        ids, hidden, empty = ids.to(device), hidden.to(device), Stream.empty(reader.whitening, vocabulary)
        streams = list(inputs.before[_STREAMS].rows) if _STREAMS in inputs.before else [empty] * batch
        real = torch.ones(batch, time, dtype=torch.bool) if inputs.mask is None else inputs.mask.cpu()
        starts = torch.zeros_like(real) if inputs.reset is None else inputs.reset.cpu()
        result = logits[:, time - keep :].to(state_dtype(logits.dtype), copy=True)
        for row in range(batch):
            places = real[row].nonzero()[:, 0]
            for number, document in enumerate(places.tensor_split(starts[row, places].nonzero()[:, 0])):
                stream = empty if number else streams[row]
                while len(document):
                    piece, document = document.tensor_split([reader.room(stream)])
                    at, wanted = _as_slice(piece), piece[piece >= time - keep] - (time - keep)
                    mixed, stream = reader.read(
                        stream, ids[row, at], hidden[row, at], logits[row, at], len(wanted)
                    )
                    if len(wanted):
                        result[row, _as_slice(wanted)] = mixed.to(result.dtype)
                streams[row] = stream
        inputs.after[_STREAMS] = Streams(tuple(streams))
        return result

    def _reader(self, vocabulary: int, device: torch.device, inputs: MemoryInputs) -> StreamReader:
        """For the logits' device and size, as the model may have been moved, or given more tokens."""
        memory = self._memory
        if memory is None or (memory.vocabulary.terms.device, memory.vocabulary.nothing) != (
            device,
            vocabulary,
        ):
            with torch.inference_mode(False):
                memory = SlotMemory(Vocabulary.of(self.tokenizer, vocabulary, device), self.capacity)
            self._memory = memory
        assert inputs.window is not None
        whitening = Whitening(*(x.to(device) for x in self._whitening))
        return StreamReader(memory, whitening, inputs.window, self.writes)


def _as_slice(places: Tensor) -> slice | Tensor:
    """Rising `places` as a slice if they have no gap, which saves a copy of the logits."""
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first < len(places) else places


def make_slots(
    model: PreTrainedModel,
    settings: Any,
    capacity: int | None,
    tokenizer: PreTrainedTokenizerBase | None,
    **download: Any,
) -> ModelSlots | None:
    """New slots, not yet attached, for a memory with these `AdapterSettings`. All is checked here."""
    if capacity is None:
        if tokenizer is not None:
            raise ValueError("only slots have a use for tokenizer; give slots= too, or leave it out")
        return None
    check_capacity(capacity, "leave it out")
    if settings["source"] != "attention":
        raise ValueError(
            f"slots need attention that slides, which a memory with the source {settings['source']!r} lacks; "
            "leave slots out, or use a Reader"
        )
    if tokenizer is None and not model.name_or_path:
        raise InputError("this model has no folder or name to find a tokenizer by; give tokenizer=")
    if tokenizer is None:
        try:
            tokenizer = pretrained_tokenizer(str(model.name_or_path), config=model.config, **download)
            check_tokenizer(tokenizer, model)
        except (OSError, ValueError) as error:
            raise InputError(
                f"slots need the tokenizer of {model.name_or_path} ({first_line(error)}); give tokenizer="
            ) from None
    check_tokenizer(tokenizer := standard_tokenizer(tokenizer), model)
    return ModelSlots(model, capacity, tokenizer, settings["window"])


def slots_of(model: PreTrainedModel) -> ModelSlots | None:
    return getattr(model, SLOTS, None)


def forward_with_slots(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `forward`, the model's own.

    A training step leaves the slots out. They have nothing to learn, and their mixer was fitted to a model
    that does not lean on them.
    """
    if (slots := slots_of(model)) is None or (model.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    call = {**dict(zip(inspect.signature(forward).parameters, args, strict=False)), **kwargs}
    if (ids := call.get("input_ids")) is None:
        raise ValueError("slots hold tokens, so they need input_ids; give those, or load without slots")
    labels, keep, as_dict = (call.pop(name, None) for name in ("labels", "logits_to_keep", "return_dict"))
    # A slot needs the model's surprise at its token, so the head runs at every place.
    output = forward(**call, **{_PASS_KEYWORD: (made := _Pass())}, return_dict=True)
    time, is_count = ids.shape[1], not isinstance(keep, Tensor)
    with without_autocast(output.logits.device):
        logits = slots(
            ids, made.hidden, output.logits, made.inputs, min(keep or time, time) if is_count else time
        )
    logits, loss = logits if is_count else logits[:, keep], None
    if labels is not None:
        loss = model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **call)
    output = type(output)(**{**output, "loss": loss, "logits": logits})
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
