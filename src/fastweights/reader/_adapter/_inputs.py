"""What the memories need from a call to the base model, and the window that attention is held to."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from fastweights.reader._adapter._branch import STREAM, MemoryStates


@dataclass(frozen=True)
class PrepareCall:
    """A forward pre-hook on the model under the language-model head."""

    window: int | None

    def __call__(self, model: Any, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
        accepted = inspect.signature(model.forward).parameters
        call = {**dict(zip(accepted, args, strict=False)), **kwargs}
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if tokens is None:
            return (), call  # The model says what is missing.
        batch, time = tokens.shape[:2]

        cache = self._cache(model, call)
        if cache is not None:
            call.pop("past_key_values", None)
            call["cache" if "cache" in accepted else "past_key_values"] = cache
        seen = 0 if cache is None else int(cache.get_seq_length())
        real, positions = call.get("attention_mask"), call.get("position_ids")
        if real is not None and (not isinstance(real, Tensor) or real.shape != (batch, seen + time)):
            raise ValueError(
                f"the memory needs an attention_mask of shape [{batch}, {seen + time}], or none, and a "
                "dynamic cache"
            )
        mask = None if real is None or real[:, -time:].all() else real[:, -time:].bool()
        starts = None if positions is None else (positions == 0).expand(batch, -1)
        reset = starts if starts is not None and starts[:, 0 if seen else 1 :].any() else None
        call[STREAM] = (mask, reset, None if cache is None else MemoryStates.of(cache))

        if self.window:
            real = tokens.new_ones(batch, seen + time, dtype=torch.bool) if real is None else real.bool()
            if positions is None:
                positions = (real.cumsum(1)[:, -time:] - 1).clamp(min=0)
            call["position_ids"] = positions = (positions % self.window).expand(batch, -1)
            keys = time if cache is None else cache.get_mask_sizes(time, 0)[0]
            visible = _same_segment(positions, real[:, -keys:])[:, None]
            call["attention_mask"] = torch.zeros_like(visible, dtype=model.dtype).masked_fill_(
                ~visible, torch.finfo(model.dtype).min
            )
        return (), call

    def _cache(self, model: Any, call: dict[str, Any]) -> Cache | None:
        """The call's cache, made here if the model would make one, and with all its layers in place."""
        if model.training and model.is_activation_checkpointing and torch.is_grad_enabled():
            return None  # Blocks run twice, so they must not write to one.
        cache = call.get("cache", call.get("past_key_values"))
        if cache is None:
            use_cache = call.get("use_cache")
            if not (model.config.use_cache if use_cache is None else use_cache):
                return None
            cache = DynamicCache()
        if not isinstance(cache, DynamicCache):
            raise ValueError(f"the memory needs a DynamicCache, not a {type(cache).__name__}")
        if not cache.get_seq_length():
            cache.layers = DynamicCache(config=model.config).layers
            if self.window:
                cache.layers = [DynamicSlidingWindowLayer(self.window) for _ in cache.layers]
        return cache


def _same_segment(positions: Tensor, real: Tensor) -> Tensor:
    """`[batch, time, keys]`: a token at position p of its segment sees itself and the p real tokens before.

    `positions` is `[batch, time]`, and `real` `[batch, keys]` ends with those tokens.
    """
    time, count = positions.shape[1], real.cumsum(1)
    back = count[:, -time:, None] - count[:, None, :]
    return real[:, None, :] & (back >= 0) & (back <= positions[:, :, None])
