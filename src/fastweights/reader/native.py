"""One of our own models as a reader's memory: its cache is all that it has learned."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from fastweights.layers import writes_disabled
from fastweights.models.base import CausalLM
from fastweights.models.cache import MemoryCache
from fastweights.ops.state import State
from fastweights.reader.stream import ReaderState, Tensors, token_losses


class Native:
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
