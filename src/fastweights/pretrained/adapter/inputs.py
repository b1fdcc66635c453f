"""Preparing each call to a model that has an attached memory.

The base model knows nothing of the memory. So before each forward pass, the hook `PrepareCall`

1. makes the cache if the model would make one, so that the branches' states can be kept in it;
2. finds the padding and the starts of packed documents, and sends both to the branches as `MemoryInputs`;
3. rewrites the positions and the attention mask, so that attention stays within a document and a window.

With segments of 4, a text's positions become 0 1 2 3 0 1 2 3 0 1, and a token attends back to the latest 0.
Attention that slides does its own masking and rotating. There the model is given no mask to build, and
positions from 0 up, of which it makes the table of rotations that each block needs.
"""

import inspect
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from fastweights.models.packing import packed_starts
from fastweights.models.provenance import Identity, Provenance
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, STREAM, MemoryInputs, MemoryStates, Source
from fastweights.pretrained.anatomy import attention_implementation, has_recurrent_layers
from fastweights.pretrained.sliding import SPAN, Ages, Places


@dataclass(frozen=True)
class PrepareCall:
    """A forward pre-hook on `base_model`, the part under the head. Unlike a closure, it can be pickled.

    A caller that keeps the branches' states itself passes `MemoryInputs` of its own, which are filled in.
    """

    window: int | None
    source: Source = "block"
    reach: int = 0  # of `KeptPairs`
    identity: Identity = field(default_factory=Identity)

    def __call__(self, model: Any, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
        accepted = inspect.signature(model.forward).parameters
        call = {**dict(zip(accepted, args, strict=False)), **kwargs}
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if tokens is None:
            return (), call  # The model raises its own error for this.
        if tokens.ndim < 2 or not tokens.numel():
            raise ValueError(f"the input has shape {list(tokens.shape)}; give [batch, time], each at least 1")
        time = tokens.shape[1]

        cache = self._cache(model, call, tokens.device)
        seen = 0 if cache is None else int(cache.get_seq_length())
        history = _real_tokens(call.get("attention_mask"), tokens, seen)
        real, positions = history[:, -time:], _text_positions(call.get("position_ids"), tokens)
        reset = _later_starts(call, history, time, positions)
        if self.source == "attention":
            if call.get("pixel_values") is not None:
                raise ValueError('sliding attention takes text alone; for images, use the source "block"')
            inputs = _with_cache(call, cache, accepted)
            return (), call | self._sliding(inputs, cache, real, reset)
        if positions is None:
            positions = (history.cumsum(1)[:, -time:] - 1).clamp(min=0)

        if packed := bool(reset.any()):
            if has_recurrent_layers(model):
                raise ValueError(
                    f"the recurrent layers of a {model.config.model_type} model do not keep packed documents "
                    "apart; give each document a row"
                )
            positions = _positions_from(reset, real, positions)
            if not self.window or call.get("position_ids") is None:
                _forgo_cache(call)
                cache = None
        inputs = _with_cache(call, cache, accepted)
        embeddings = None
        if self.source == "embeddings":
            embeddings = tokens if tokens.is_floating_point() else model.get_input_embeddings()(tokens)
        call[INPUTS_KEYWORD] = replace(
            inputs,
            mask=None if real.all() else real,
            reset=reset if packed else None,
            embeddings=embeddings,
        )

        if self.window:
            call["position_ids"] = positions = positions % self.window
            keys = time if cache is None else cache.get_mask_sizes(time, 0)[0]
            visible = _same_segment(positions, history[:, -keys:])[:, None]
            call["attention_mask"] = torch.zeros_like(visible, dtype=model.dtype).masked_fill_(
                ~visible, torch.finfo(model.dtype).min
            )
        elif packed:
            call |= _documents_apart(model, reset, real)
        return (), call

    def _sliding(
        self, inputs: MemoryInputs, cache: Cache | None, real: Tensor, reset: Tensor
    ) -> dict[str, Any]:
        """The arguments that change where attention slides."""
        (batch, time), window = real.shape, inputs.window or self.window
        assert window is not None
        before = inputs.before.get(STREAM) or Ages(torch.zeros(batch, dtype=torch.long))
        if before._rows() != batch:
            raise ValueError(
                f"the cache has {before._rows()} rows but the input has {batch}; start a new one"
            )
        mask, starts = None if real.all() else real, reset if reset.any() else None
        places = Places(before, time, mask, starts)
        inputs.after[STREAM] = places.after
        if cache is not None:
            MemoryStates.of(cache).columns += time
        return {
            INPUTS_KEYWORD: replace(inputs, mask=mask, reset=starts, places=places, window=window),
            "position_ids": torch.arange(max(window, self.reach) + min(time, SPAN), device=real.device)[None],
            "attention_mask": real.new_ones(1, 1, 1, 1),  # transformers passes on any mask of 4 dimensions.
        }

    def _cache(self, model: Any, call: dict[str, Any], device: torch.device) -> Cache | None:
        """The call's cache, made here if the model would make one, and with all its layers in place."""
        if model.training and model.is_activation_checkpointing and torch.is_grad_enabled():
            return None  # Checkpointed blocks run twice, and would write to a cache twice.
        cache = call.get("cache", call.get("past_key_values"))
        if cache is None:
            use_cache = call.get("use_cache")
            if not (model.config.get_text_config().use_cache if use_cache is None else use_cache):
                return None
            cache = DynamicCache()
        if not isinstance(cache, DynamicCache):
            raise ValueError(f"the memory needs a DynamicCache, not a {type(cache).__name__}")
        if not cache.get_seq_length() and self.source == "attention":
            cache.layers = [MemoryStates()]
        elif not cache.get_seq_length():
            cache.layers = DynamicCache(config=model.config).layers
            if self.window:
                cache.layers = [DynamicSlidingWindowLayer(self.window) for _ in cache.layers]
        states = MemoryStates.of(cache)
        if states.provenance is None or states.provenance.maker != self.identity.name:
            own = Provenance.of(self.identity, model.parameters(), device)
            if states.provenance and not own.has_weights_of(states.provenance):
                raise ValueError("the cache is from a model with other weights; read the text again")
            states.provenance = own
        return cache


def _with_cache(call: dict[str, Any], cache: Cache | None, accepted: Container[str]) -> MemoryInputs:
    """Puts `cache` into `call`. Returns the caller's own `MemoryInputs`, or else new ones on the cache."""
    if cache is not None:
        call.pop("past_key_values", None)
        call["cache" if "cache" in accepted else "past_key_values"] = cache
    states = {} if cache is None else MemoryStates.of(cache).states
    return call.get(INPUTS_KEYWORD, MemoryInputs(dict(states), states))


def _real_tokens(mask: Any, tokens: Tensor, seen: int) -> Tensor:
    """`[batch, seen + time]`, False at padding. `seen` tokens are already in the cache."""
    shape = (len(tokens), seen + tokens.shape[1])
    if mask is None:
        return tokens.new_ones(shape, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise ValueError(
            f"the memory needs an attention_mask of shape {list(shape)}, or none, and a dynamic cache"
        )
    return mask.to(tokens.device, torch.bool)


def _text_positions(positions: Tensor | None, tokens: Tensor) -> Tensor | None:
    """The call's `position_ids` as `[batch, time]`, if it has any for the text.

    Qwen3.5 takes `[4, batch, time]`: the text's positions, then three axes for images. It also takes
    `[3, batch, time]`, without the text's.
    """
    if positions is not None and positions.ndim == 3:
        positions = positions[0] if len(positions) == 4 else None
    return None if positions is None else positions.to(tokens.device).expand(len(tokens), -1)


def _same_segment(positions: Tensor, real: Tensor) -> Tensor:
    """`[batch, time, keys]`, True where a token may attend to a key.

    A token at position p of its segment sees itself and the p real tokens before it. `positions` is
    `[batch, time]`. `real` is `[batch, keys]`, and its last `time` columns are those same tokens.
    """
    time, count = positions.shape[1], real.cumsum(1)
    back = count[:, -time:, None] - count[:, None, :]
    return real[:, None, :] & (back >= 0) & (back <= positions[:, :, None])


# Packed documents: several in one row, which must not see each other.


def _later_starts(call: dict[str, Any], history: Tensor, time: int, positions: Tensor | None) -> Tensor:
    """`[batch, time]`, True at the first token of each document but a row's first.

    Args:
        call: the model's arguments.
        history: `[batch, seen + time]`, False at padding.
        positions: `[batch, time]`, if the call has them.
    """
    real, continues = history[:, -time:], history.shape[1] > time
    mask = call.get("attention_mask")
    marks = packed_starts(real, None if mask is None else mask.to(real.device), call, continues)
    starts = torch.zeros_like(real)
    if marks is not None:
        # A mark on padding passes to the next real token.
        documents = marks.cumsum(1)
        starts |= (documents != _at_last_real(documents, real)) & _after_first(real)
    if positions is not None:
        # A position that does not rise starts a document, as does a 0 after tokens in the cache.
        starts |= (positions <= _at_last_real(positions, real)) & _after_first(real)
        if continues:
            starts |= (positions == 0) & _after_first(history)[:, -time:]
    return starts


def _positions_from(starts: Tensor, real: Tensor, otherwise: Tensor) -> Tensor:
    """`[batch, time]`, each token's position in its document. Before any of `starts`, it is `otherwise`."""
    count = real.cumsum(1)
    at_start = (count * starts).cummax(1).values
    return torch.where(at_start > 0, count - at_start, otherwise)


def _documents_apart(model: Any, starts: Tensor, real: Tensor) -> dict[str, Any]:
    """The `position_ids` and `attention_mask` with which the base model keeps documents apart.

    transformers starts a new document wherever the positions start again, but only in a call that has
    neither a mask nor a cache.
    """
    implementation = attention_implementation(model)
    if len(real) > 1 and "flash" in implementation:
        raise ValueError(f"{implementation} keeps packed documents apart only in a batch of one row")
    starts = starts | (real & ~_after_first(real))
    if (real[:, 1:] & ~real[:, :-1] & ~starts[:, 1:]).any():
        raise ValueError("a packed document has padding inside it; pad only before or after a document")
    # Each token of padding becomes a document of its own.
    positions = _positions_from(starts, real, torch.zeros_like(real, dtype=torch.long)) * real
    return {"position_ids": positions, "attention_mask": None}


def _forgo_cache(call: dict[str, Any]) -> None:
    """Turns the cache off, as a later call could not tell where its documents end, and would see all."""
    if call.get("use_cache") or any(call.get(name) is not None for name in ("cache", "past_key_values")):
        raise ValueError(
            "a cache would let packed documents see each other; give use_cache=False, or a row to each"
        )
    call["use_cache"] = False


def _after_first(real: Tensor) -> Tensor:
    """`real` without each row's first real token."""
    return real & (real.cumsum(1) > 1)


def _at_last_real(values: Tensor, real: Tensor) -> Tensor:
    """For each token, the value at the nearest real token before it."""
    last = (torch.arange(real.shape[1], device=real.device) * real).cummax(1).values
    return values.gather(1, F.pad(last, (1, -1)))
