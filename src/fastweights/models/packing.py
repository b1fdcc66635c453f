"""Where padding stands and documents start, in each of the ways that collators mark them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.models.cache import CacheContent
from fastweights.ops.layout import checked_flags, free_to_read

_OFFSETS = "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k"


def mask_and_reset(
    x: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    earlier: CacheContent,
    kwargs: dict[str, Any],
) -> tuple[Tensor | None, Tensor | None]:
    """The layers' `mask` and `reset`. Each is None where it is seen to change nothing, which is faster."""
    batch, time, _ = x.shape
    if attention_mask is not None and earlier.blocks:
        extra = attention_mask.shape[-1] - time
        # A graph cannot branch on the cache's columns, so it takes the mask's word for them.
        if extra > 0 and (torch.compiler.is_compiling() or extra == int(earlier.columns)):
            attention_mask = attention_mask[..., extra:]
    starts = None if position_ids is None else (position_ids == 0).expand(batch, -1)
    if (packed := packed_starts(x, attention_mask, kwargs, continues=bool(earlier.blocks))) is not None:
        starts = packed if starts is None else starts | packed
    mask, reset = checked_flags(x, attention_mask, starts)
    # Looking may wait for the device or break a graph. That pays for many tokens, but not for one.
    if torch.compiler.is_exporting() or (time == 1 and not free_to_read(x)):
        return mask, reset
    if reset is not None and not reset[:, 0 if earlier.blocks else 1 :].any():
        reset = None
    return None if mask is None or mask.all() else mask, reset


def packed_starts(
    x: Tensor, attention_mask: Tensor | None, arguments: Mapping[str, Any], continues: bool
) -> Tensor | None:
    """`[batch, time]`, True where a row's next document starts. None if nothing marks documents.

    Args:
        x: `[batch, time, ...]`.
        attention_mask: it may number the documents, as in 1, 1, 2, 2, 0.
        arguments: a model's other keyword arguments.
        continues: the call goes on from a cache.
    """
    batch, time = x.shape[:2]
    marks = []
    for name in (*_OFFSETS, "seq_idx"):
        if (given := arguments.get(name)) is None:
            continue
        if continues:
            raise ValueError(
                f"{name} does not say whether its first document goes on from the cache; "
                "mark each start with a 0 in position_ids"
            )
        given = torch.as_tensor(given, device=x.device)
        if name == "seq_idx" and given.shape != (batch, time):
            raise ValueError(f"seq_idx must be [batch, time] = {[batch, time]}, got {list(given.shape)}")
        marks.append(_changes(given) if name == "seq_idx" else _at_offsets(name, given, batch, time))
    if attention_mask is not None and time > 1 and _may_number_documents(attention_mask, batch, time):
        marks.append(_changes(attention_mask, attention_mask != 0))
    return torch.stack(marks).any(0) if marks else None


def _may_number_documents(mask: Tensor, batch: int, time: int) -> bool:
    # An exported graph takes a mask for 0 and 1, as the number of its chunks cannot depend on the data.
    return mask.dtype != torch.bool and not torch.compiler.is_exporting() and mask.shape == (batch, time)


def _changes(numbers: Tensor, real: Tensor | None = None) -> Tensor:
    """Where a token's number differs from that of the last real token before it."""
    steps = torch.arange(numbers.shape[1], device=numbers.device).expand_as(numbers)
    latest = steps if real is None else torch.where(real, steps, -1).cummax(1).values
    before = F.pad(latest[:, :-1], (1, 0), value=-1)
    return (before >= 0) & (numbers != numbers.gather(1, before.clamp(min=0)))


def _at_offsets(name: str, offsets: Tensor, batch: int, time: int) -> Tensor:
    """Offsets count through all rows, one after another."""
    total, offsets = batch * time, offsets.squeeze(0) if offsets.ndim == 2 else offsets
    whole = offsets.ndim == 1 and len(offsets) > 1 and not offsets.is_floating_point()
    if not whole or offsets[0] != 0 or offsets[-1] != total or (offsets.diff() < 0).any():
        raise ValueError(f"{name} must be whole numbers that rise from 0 to the input's {total} tokens")
    starts = torch.isin(torch.arange(total, device=offsets.device), offsets).view(batch, time)
    if not starts[:, 0].all():
        raise ValueError(f"in {name}, a document goes on from one row into the next; pack each into one row")
    return starts
