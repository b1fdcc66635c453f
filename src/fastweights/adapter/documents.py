"""Keeping packed documents apart, in a base model that finds them only by their positions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.models.packing import packed_starts


def later_starts(call: dict[str, Any], history: Tensor, time: int, positions: Tensor | None) -> Tensor:
    """`[batch, time]`, True where a document starts after a row's first.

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
        starts |= (positions <= _at_last_real(positions, real)) & _after_first(real)
        if continues:
            starts |= (positions == 0) & _after_first(history)[:, -time:]
    return starts


def positions_from(starts: Tensor, real: Tensor, otherwise: Tensor) -> Tensor:
    """`[batch, time]`, the real tokens since the last start, or `otherwise` before the first."""
    count = real.cumsum(1)
    at_start = (count * starts).cummax(1).values
    return torch.where(at_start > 0, count - at_start, otherwise)


def documents_apart(model: Any, starts: Tensor, real: Tensor) -> dict[str, Any]:
    """Arguments for attention. transformers finds documents by position, if it has no mask and no cache."""
    implementation = model.config._attn_implementation
    if len(real) > 1 and "flash" in implementation:
        raise ValueError(f"{implementation} keeps packed documents apart only in a batch of one row")
    starts = starts | (real & ~_after_first(real))
    if (real[:, 1:] & ~real[:, :-1] & ~starts[:, 1:]).any():
        raise ValueError("a packed document has padding inside it; pad only before or after a document")
    # Each token of padding becomes a document of its own.
    positions = positions_from(starts, real, torch.zeros_like(real, dtype=torch.long)) * real
    return {"position_ids": positions, "attention_mask": None}


def forgo_cache(call: dict[str, Any]) -> None:
    """A later call could not tell where the documents in a cache end, and would see them all."""
    if call.get("use_cache") or any(call.get(name) is not None for name in ("cache", "past_key_values")):
        raise ValueError(
            "a cache would let packed documents see each other; give use_cache=False, or a row to each"
        )
    call["use_cache"] = False


def _after_first(real: Tensor) -> Tensor:
    """The real tokens that have one before them."""
    return real & (real.cumsum(1) > 1)


def _at_last_real(values: Tensor, real: Tensor) -> Tensor:
    """For each token, the value at the nearest real token before it."""
    last = (torch.arange(real.shape[1], device=real.device) * real).cummax(1).values
    return values.gather(1, F.pad(last, (1, -1)))
