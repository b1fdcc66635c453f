"""Running a frozen model over a text of any length, a piece at a time. `eval` and `generate` read so.

With a window, the model's cache grows until the window is full. It is then dropped, and built again from
the later half of the tokens. So each token is computed about twice, and sees between half a window and a
whole one.

A `Reader` has a window too (see `reader/memory.py`), but cannot work this way. Its weights change after
every chunk, which makes cached keys and values stale, so it computes its whole window for each chunk. It
also reads one row only, and keeps its place as a value that can be saved.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.models.base import CausalLM
from fastweights.pretrained.anatomy import cache_argument, has_recurrent_layers, takes_logits_to_keep

PIECE_TOKENS = 512


class SkimmingModel(nn.Module, ABC):
    """A model that is called as Titans is. If it `skims`, tokens that need no logits cost it far less."""

    config: Any
    generation_config: Any
    device: torch.device
    dtype: torch.dtype
    skims: bool

    @abstractmethod
    def skim(self, ids: Tensor, cache: Any) -> tuple[Any, int]:
        """Skims as many of the first `ids` `[rows, time]` as it can. Gives the cache, and that count."""

    def get_output_embeddings(self) -> None:
        """Its head is frozen, and is not among its submodules."""


LanguageModel = PreTrainedModel | SkimmingModel


class CachedContext:
    """What `model` has read so far of some rows of text, of which it sees at most `window` tokens.

    Give `read` the text in pieces of at most `piece_tokens`.
    """

    def __init__(self, model: LanguageModel, window: int | None = None) -> None:
        self.model, self.window = model, window
        self.piece_tokens = min(PIECE_TOKENS, window // 2) if window else PIECE_TOKENS
        # Without a cache, the whole context is read again for each piece.
        self._cache_argument = "cache" if isinstance(model, SkimmingModel) else cache_argument(model)
        if self._cache_argument and not isinstance(model, CausalLM) and has_recurrent_layers(model):
            # Some go on from a cache by single tokens only, and silently drop their state when given more.
            self._cache_argument = None
        self._takes_logits_to_keep = takes_logits_to_keep(model)
        self._skim = model.skim if isinstance(model, SkimmingModel) and model.skims else None
        self._cache: Any = None
        self._context: Tensor | None = None  # `[rows, time]`, the tokens that may have to be read (again)
        self._cached = 0  # how many of those are in the cache

    @torch.inference_mode()
    def read(self, ids: Tensor, keep: int) -> Tensor | None:
        """Reads `ids` `[rows, time]`, and gives the last `keep` tokens' logits `[rows, keep, vocabulary]`.

        With `keep=0` it gives None, and puts off the work where it can.
        """
        ids = ids.to(self.model.device)
        context = ids if self._context is None else torch.cat([self._context, ids], 1)
        if self.window and context.shape[1] > self.window:
            # If no logits were asked for since the last cut, nothing is computed twice: keep a whole window.
            size = self.window // 2 + ids.shape[1] if self._cached else self.window
            # Many models use their start token as an attention sink, so it stays.
            start = int(context[0, 0].item() == getattr(self.model.config, "bos_token_id", None))
            context = torch.cat([context[:, :start], context[:, start - size :]], 1)
            self._cache, self._cached = None, 0
        if self._skim:
            self._cache, count = self._skim(context[:, : context.shape[1] - keep], self._cache)
            context = ids = context[:, count:]
        self._context = context
        if not keep and (self._skim or self.window or not self._cache_argument):
            return None  # These tokens may be skimmed, or leave the window, before any logits depend on them.
        if not self._cache_argument:
            return self._call(context, keep, use_cache=False).logits[:, -keep:].float()

        put_off = context[:, self._cached : -ids.shape[1]]
        for piece in (*(put_off.split(PIECE_TOKENS, 1) if put_off.numel() else ()), ids):
            wanted = keep if piece is ids else 0
            output = self._call(piece, wanted, use_cache=True, **{self._cache_argument: self._cache})
            self._cache = output[self._cache_argument]
        self._context, self._cached = (context, context.shape[1]) if self.window else (None, 0)
        return output.logits[:, -keep:].float() if keep else None

    def _call(self, ids: Tensor, keep: int, **options: Any) -> Any:
        if self._takes_logits_to_keep:
            options["logits_to_keep"] = max(keep, 1)  # To transformers, 0 means all.
        return self.model(ids, **options)
