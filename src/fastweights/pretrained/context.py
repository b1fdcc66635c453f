"""Running a frozen model, whose attention does not slide, over a text of any length.

When the window is full, the model's cache is dropped, and built again from the later tokens. So each token is
computed about twice. `WindowEngine` calls the model and cuts the window, and keeps nothing itself. For `eval`
and `generate`, a `CachedContext` keeps the place in the text. A `Reader` keeps its own, which can be saved.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.models.base import CausalLM
from fastweights.ops import workload
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.anatomy import cache_argument, has_recurrent_layers, takes_logits_to_keep

PIECE_TOKENS = 512
LanguageModel = PreTrainedModel | AdaptedModel


def planned_reading(
    model: nn.Module, tokens: int, calls: int = 0, piece: int = PIECE_TOKENS
) -> AbstractContextManager[None]:
    """Chooses once whether `model` takes the CPU kernels, for `tokens` in pieces, and further `calls`."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    # A pass without gradients is a third of a training step.
    return workload.planned((calls + tokens / piece) / 3, tokens / 3, parameters)


class WindowEngine:
    """Calls a model of any family on some rows of text."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self._takes_logits_to_keep = model, takes_logits_to_keep(model)
        self._argument = "cache" if isinstance(model, AdaptedModel) else cache_argument(model)
        # Some recurrent layers go on by single tokens only, and silently drop their state when given more.
        self.rereads = not self._argument or (not isinstance(model, CausalLM) and has_recurrent_layers(model))

    def read(self, ids: Tensor, keep: int, cache: Any = None) -> tuple[Any, Any]:
        """The last `keep` logits `[rows, keep, vocabulary]` of `ids` `[rows, time]`, and the next `cache`.

        With `keep=0` the logits are None. A cache may be changed in place, so use it only once.
        """
        ids = ids.to(self.model.device)
        if not self.rereads:
            return self._call(ids, keep, cache)
        earlier, own = cache or (ids[:, :0], None)
        text = torch.cat([earlier, ids], 1)
        if not keep:
            return None, (text, None)
        goes_on = own is not None and ids.shape[1] == 1
        logits, own = self._call(ids, keep, own) if goes_on else self._call(text, keep, None)
        return logits, (text, own)

    def read_once(self, ids: Tensor, keep: int, **options: Any) -> Tensor:
        """The logits of `read`, for a whole window that nothing will follow."""
        return self._call(ids.to(self.model.device), keep, None, caches=False, **options)[0]

    @staticmethod
    def cut(ids: Tensor, size: int, has_sink: bool) -> Tensor:
        """The latest `size` of `ids` `[rows, time]`. With `has_sink`, the first token is among them."""
        start = int(has_sink)  # Many models park unused attention on their start token.
        return torch.cat([ids[:, :start], ids[:, start - size :]], 1) if ids.shape[1] > size else ids

    def _call(self, ids: Tensor, keep: int, cache: Any, caches: bool = True, **options: Any) -> Any:
        if argument := caches and self._argument:
            options[argument] = cache
        if self._takes_logits_to_keep:
            options["logits_to_keep"] = max(keep, 1)  # To transformers, 0 means all.
        output = self.model(ids, use_cache=bool(argument), **options)
        return output.logits[:, -keep:] if keep else None, output[argument] if argument else None


class CachedContext:
    """What `model` has read so far of some rows of text, of which it sees at most `window` tokens.

    Give `read` the text in pieces of at most `piece_tokens`.
    """

    def __init__(self, model: LanguageModel, window: int | None = None) -> None:
        self.model, self.window = model, window
        self.piece_tokens = min(PIECE_TOKENS, window // 2) if window else PIECE_TOKENS
        self._engine = WindowEngine(model)
        self._skim = model.skim if isinstance(model, AdaptedModel) and model.skims else None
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
            # Where a cache has saved no work since the last cut, a whole window costs no more than half.
            has_saved = self._cached and not self._engine.rereads
            size = self.window // 2 + ids.shape[1] if has_saved else self.window
            has_sink = context[0, 0].item() == getattr(self.model.config, "bos_token_id", None)
            context = self._engine.cut(context, size, has_sink)
            self._cache, self._cached = None, 0
        if self._skim:
            self._cache, count = self._skim(context[:, : context.shape[1] - keep], self._cache)
            context = ids = context[:, count:]
        self._context = context
        if not keep and (self._skim or self.window):
            return None  # These tokens may be skimmed, or leave the window, before any logits depend on them.

        put_off = context[:, self._cached : -ids.shape[1]]
        for piece in put_off.split(PIECE_TOKENS, 1) if put_off.numel() else ():
            self._cache = self._engine.read(piece, 0, self._cache)[1]
        logits, self._cache = self._engine.read(ids, keep, self._cache)
        self._context, self._cached = (context, context.shape[1]) if self.window else (None, 0)
        return logits.float() if keep else None
