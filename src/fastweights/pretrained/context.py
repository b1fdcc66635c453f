"""Reading a long text a piece at a time, with one of our models or any other from transformers."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.pretrained.anatomy import cache_name

PIECE_TOKENS = 512


class CachedContext:
    """What `model` has read of some rows of text.

    With a `window`, it sees at most that many tokens: when they are full, it starts again on their later
    half. Pieces must be no longer than `piece_tokens`.
    """

    def __init__(self, model: PreTrainedModel, window: int | None = None) -> None:
        self.model, self.window = model, window
        self.piece_tokens = min(PIECE_TOKENS, window // 2) if window else PIECE_TOKENS
        self._cache_name = cache_name(model)  # Without one, the text is read again for each piece.
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache: Any = None
        self._context: Tensor | None = None  # the tokens that may yet be needed
        self._cached = 0  # how many of them the cache has read

    @torch.inference_mode()
    def read(self, ids: Tensor, keep: int) -> Tensor | None:
        """Takes `ids` `[rows, time]`, and gives the logits of the last `keep` of them, if any."""
        ids = ids.to(self.model.device)
        context = ids if self._context is None else torch.cat([self._context, ids], 1)
        if self.window and context.shape[1] > self.window:
            size = self.window // 2 + ids.shape[1] if self._cached else self.window
            # Some models lean on their start token, so it stays.
            start = int(context[0, 0].item() == getattr(self.model.config, "bos_token_id", None))
            context = torch.cat([context[:, :start], context[:, start - size :]], 1)
            self._cache, self._cached = None, 0
        self._context = context
        if not keep and (self.window or not self._cache_name):
            return None  # These tokens may yet fall out of the window, unread.
        if not self._cache_name:
            return self._call(context, keep, use_cache=False).logits[:, -keep:].float()

        earlier = context[:, self._cached : -ids.shape[1]]
        for piece in (*(earlier.split(PIECE_TOKENS, 1) if earlier.numel() else ()), ids):
            wanted = keep if piece is ids else 0
            output = self._call(piece, wanted, use_cache=True, **{self._cache_name: self._cache})
            self._cache = output[self._cache_name]
        self._context, self._cached = (context, context.shape[1]) if self.window else (None, 0)
        return output.logits[:, -keep:].float() if keep else None

    def _call(self, ids: Tensor, keep: int, **options: Any) -> Any:
        return self.model(ids, **options, **({"logits_to_keep": max(keep, 1)} if self._trims_logits else {}))
