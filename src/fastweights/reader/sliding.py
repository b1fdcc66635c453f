"""Reading each token once, through attention that slides. See `pretrained.adapter.attention`.

What the model carries from chunk to chunk is `ReaderState.context`: each block's keys and values and, in a
converted model, its heads' memories. It belongs to one document and ends with it, so `forget` can erase it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.pretrained.adapter.attach import has_memory
from fastweights.pretrained.adapter.attention import BlockState, inspect_heads, slide
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, STREAM, MemoryInputs
from fastweights.pretrained.anatomy import sliding_window
from fastweights.reader.memory import Memory, ReaderState, Tensors, named_tensors, with_tensors
from fastweights.reader.settings import ReaderSettings

_States = dict[int, Any]


def allows_sliding(model: PreTrainedModel) -> bool:
    """Give it a `FrozenModel.view`, as the trial changes the model for a moment."""
    try:
        return bool(sliding_window(model) if has_memory(model) else inspect_heads(model))
    except InputError:  # Also for a model without attention.
        return False


class SlidingWindow(Memory):
    """It changes `model`, which must be a `FrozenModel.view`."""

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        super().__init__(model, settings)
        self.reach = self.window
        if not sliding_window(model):
            slide(model, self.window)
        # The states' structure, which stored tensors are put back into. A memory has a state only once a
        # token has left the window, so this call has a tiny one.
        self._blank = self._call(torch.zeros(4, dtype=torch.long), 1, {}, window=2)[1]

    def resume(self, state: ReaderState) -> tuple[Tensor, Any]:
        return state.tokens[-(state.count % self.chunk_size) - 1 :], self._states(state.context)

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        return self._call(inputs, keep, cache or {}, self.window)

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        size, tokens = self.chunk_size, state.tokens
        logits, states = self.predict({}, tokens[-size - 1 : -1], size, self._states(state.context))
        context = {
            name: _as_stored(name, x)
            for block, own in states.items()
            for name, x in named_tensors(own, _prefix(block))
        }
        # The model needs only the last of these tokens. The slots look at the others.
        tokens = self._engine.cut(tokens[None], self.window + 1, has_sink=True)[0]
        return logits, replace(state, tokens=tokens, context=context)

    def _states(self, context: Tensors) -> _States:
        states: _States = {}
        for block, blank in self._blank.items() if context else ():
            name = _prefix(block)
            if isinstance(blank, BlockState) and f"{name}.memories.0.position" not in context:
                blank = replace(blank, memories=())
            states[block] = with_tensors(blank, (context[own] for own, _ in named_tensors(blank, name)))
        return states

    def _call(self, ids: Tensor, keep: int, before: _States, window: int) -> tuple[Tensor, _States]:
        inputs = MemoryInputs(before, {}, window=window)
        return self._engine.read_once(ids[None], keep, **{INPUTS_KEYWORD: inputs})[0], inputs.after


def _prefix(block: int) -> str:
    return "ages" if block == STREAM else str(block)


def _as_stored(name: str, x: Tensor) -> Tensor:
    """`x` as it would be if loaded from a revision, so that both give the same bits from here.

    Keys and values take 16 bits, which halves their part of a revision.
    """
    dtype = torch.bfloat16 if ".window." in name and x.itemsize > 2 else x.dtype
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
