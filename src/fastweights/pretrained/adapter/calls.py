"""A call to a model that has a memory: what it tells the branches, and their states between calls.

The base model knows nothing of the memory. So a forward pre-hook on `base_model`, the part under the head,
reads each `Call`. It makes the cache, in which the branches' states are kept, and finds the padding and the
packed documents. It sends all that down to the branches as `MemoryInputs`.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer

from fastweights.layers import MemoryTrace
from fastweights.models.offloading import weights_loaded
from fastweights.models.packing import packed_starts
from fastweights.models.provenance import Identity, Provenance
from fastweights.pretrained.sliding import Places

# The keyword under which `MemoryInputs` travel from the model's call down to each attention module. Unlike
# an attribute, an argument is still there when gradient checkpointing runs a block again.
INPUTS_KEYWORD = "fastweights_stream"
# A branch's name in its attention module.
BRANCH = "memory_branch"
# Among the states by block, the key of the rows' `Ages`.
STREAM = -1


class MemoryStates(DummyLayer):
    """An extra layer at the end of a transformers cache, which holds each branch's state by block.

    Where attention slides it is the only layer, and each block's state holds that block's window too.

    A cache passes on every selection of rows to its layers, so the states follow a beam search.
    """

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, Any] = {}
        self.columns = 0  # counted only where this is the cache's one layer
        self.provenance: Provenance | None = None

    def reset(self) -> None:
        self.states, self.columns, self.provenance = {}, 0, None

    def get_seq_length(self) -> int:
        return self.columns

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a memory cannot unlearn tokens; copy the cache earlier and go on from the copy")

    def batch_select_indices(self, indices: Tensor) -> None:
        self.states = {block: state.select(indices) for block, state in self.states.items()}

    reorder_cache = batch_select_indices  # type: ignore[assignment]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if state := self.states.get(STREAM) or next(iter(self.states.values()), None):
            self.batch_select_indices(torch.arange(state._rows()).repeat_interleave(repeats))


@dataclass(frozen=True, eq=False)
class BranchTrace(MemoryTrace):
    """`energy` `[batch, time, 1]` is the mean square of what the branch added, over the residual stream's."""

    energy: Tensor


@dataclass(frozen=True, eq=False)
class MemoryInputs:
    """What every branch needs from a call to the model, and where it leaves its results, by block.

    `before` and `after` are apart, so that a checkpointed block runs again from the same state. This is no
    tuple, as a `device_map` would hand each block a copy of its dicts.
    """

    before: Mapping[int, Any]
    after: dict[int, Any]
    traces: dict[int, MemoryTrace] | None = None  # None if nobody wants them
    mask: Tensor | None = None  # `[batch, time]`, False at padding
    reset: Tensor | None = None  # `[batch, time]`, True where a packed document starts
    embeddings: Tensor | None = None  # `[batch, time, width]`, if they are the source
    places: Places | None = None  # where attention slides
    window: int | None = None  # where attention slides; a caller may override the model's own
    observe: Callable[..., None] | None = None  # is shown each block's `attention.Seen`


class Branch(nn.Module):
    """The trainable part of one block. It is the submodule `BRANCH` of the block's attention."""

    def __init__(self, block: int) -> None:
        super().__init__()
        self.block = block

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.to(torch.bfloat16)` moves a branch, but does not round it."""

        def unless_narrower(x: Tensor) -> Tensor:
            y = fn(x)
            return x.to(y.device) if y.dtype.itemsize < 4 <= x.dtype.itemsize else y

        return super()._apply(unless_narrower, recurse)


def inputs_of(kwargs: Mapping[str, Any]) -> MemoryInputs:
    if INPUTS_KEYWORD not in kwargs:
        raise ValueError("this call did not pass the memory's inputs on to attention; call the whole model")
    return kwargs[INPUTS_KEYWORD]


def call_branch(attention: nn.Module, *arguments: Any) -> Any:
    """Calls the module's branch. It is looked up each time, as peft may have wrapped it."""
    branch = attention.get_submodule(BRANCH)
    offloaded = next(branch.parameters()).is_meta
    if offloaded and branch.training and torch.is_grad_enabled():
        raise ValueError("an offloaded memory cannot train; attach it after the model has its device_map")
    with weights_loaded(branch) if offloaded else nullcontext():
        return branch(*arguments)


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call to `forward`, as keywords."""
    return dict(zip(inspect.signature(forward).parameters if args else (), args, strict=False)) | kwargs


def uses_cache(model: Any, arguments: Mapping[str, Any]) -> bool:
    given = arguments.get("use_cache")
    return model.config.get_text_config().use_cache if given is None else given


class Call:
    """One call to `model`, a `base_model`. `new_layers` makes the base's own layers of an empty cache.

    Attributes:
        arguments: the call's, by name. The hook changes them.
        tokens: its ids `[batch, time]`, or its embeddings.
        cache: the call's own, or a new one if the model would make one.
        history: `[batch, cached tokens + time]`, False at padding. `real` is its last `time` columns.
        positions: `[batch, time]`, if the call has any for its text.
        starts: `[batch, time]`, True at the first token of each document but a row's first.
    """

    def __init__(
        self, model: Any, arguments: dict[str, Any], identity: Identity, new_layers: Callable[[], list[Any]]
    ) -> None:
        self._model, self.arguments = model, arguments
        ids = arguments.get("input_ids")
        tokens: Any = arguments.get("inputs_embeds") if ids is None else ids
        if len(shape := list(getattr(tokens, "shape", ()))) < 2 or 0 in shape:
            raise ValueError(f"the input has shape {shape}; give [batch, time], each at least 1")
        self.tokens, (batch, time) = tokens, shape[:2]
        self.given_cache = arguments.get("cache", arguments.get("past_key_values"))
        self.cache = self._open_cache(identity, new_layers)

        mask = arguments.get("attention_mask")
        whole = [batch, time + (0 if self.cache is None else int(self.cache.get_seq_length()))]
        if mask is not None and (not isinstance(mask, Tensor) or list(mask.shape) != whole):
            raise ValueError(f"the memory needs a dynamic cache, and an attention_mask of {whole} or none")
        mask = None if mask is None else mask.to(tokens.device)
        self.history = tokens.new_ones(whole, dtype=torch.bool) if mask is None else mask.bool()
        self.real = self.history[:, -time:]

        positions = arguments.get("position_ids")
        if positions is not None and positions.ndim == 3:
            # Qwen3.5 takes three axes for images, which may follow one for the text.
            positions = positions[0] if len(positions) == 4 else None
        self.positions = None if positions is None else positions.to(tokens.device).expand(batch, -1)
        self.starts = self._find_starts(mask)

    def memory_inputs(self) -> MemoryInputs:
        """Puts the cache among the arguments, and returns what the branches need.

        A caller that keeps the branches' states itself passes `MemoryInputs` of its own, which are filled in.
        """
        states: dict[int, Any] = {}
        if self.cache is not None:
            self.arguments.pop("past_key_values", None)
            accepted = inspect.signature(self._model.forward).parameters
            self.arguments["cache" if "cache" in accepted else "past_key_values"] = self.cache
            states = self.cache.layers[-1].states
        return replace(
            self.arguments.get(INPUTS_KEYWORD, MemoryInputs(dict(states), states)),
            mask=None if self.real.all() else self.real,
            reset=self.starts if self.starts.any() else None,
        )

    def _open_cache(self, identity: Identity, new_layers: Callable[[], list[Any]]) -> Any:
        model, cache = self._model, self.given_cache
        if model.training and model.is_activation_checkpointing and torch.is_grad_enabled():
            return None  # Checkpointed blocks run twice, and would write to a cache twice.
        if cache is None and not uses_cache(model, self.arguments):
            return None
        cache = DynamicCache() if cache is None else cache
        if not isinstance(cache, DynamicCache):
            raise ValueError(f"the memory needs a DynamicCache, not a {type(cache).__name__}")
        if not cache.get_seq_length():
            cache.layers = [*new_layers(), MemoryStates()]
        if not isinstance(states := cache.layers[-1], MemoryStates):
            raise ValueError("this cache was filled without the memory, or by prefix tuning; give a new one")
        if (earlier := states.provenance) is None or earlier.maker != identity.name:
            states.provenance = Provenance.of(identity, model.parameters(), self.tokens.device, earlier)
        return cache

    def _find_starts(self, mask: Tensor | None) -> Tensor:
        real, positions, time = self.real, self.positions, self.real.shape[1]
        continues = self.history.shape[1] > time
        # The column of the nearest real token before each token.
        previous = F.pad((torch.arange(time, device=real.device) * real).cummax(1).values, (1, -1))
        starts = torch.zeros_like(real)
        if (marks := packed_starts(real, mask, self.arguments, continues)) is not None:
            documents = marks.cumsum(1)  # So a mark on padding passes to the next real token.
            starts |= documents != documents.gather(1, previous)
        # A position that does not rise starts a document, as does a 0 after tokens in the cache.
        if positions is not None:
            starts |= positions <= positions.gather(1, previous)
        starts &= _after_first(real)
        if positions is not None and continues:
            starts |= (positions == 0) & _after_first(self.history)[:, -time:]
        return starts


def _after_first(real: Tensor) -> Tensor:
    """`real` `[batch, time]` without each row's first real token."""
    return real & (real.cumsum(1) > 1)
