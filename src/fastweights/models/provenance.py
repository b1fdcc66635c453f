"""Which weights a cache was made with.

A model takes back its own caches, also after an optimizer's step, as training on a stream needs that. Another
model, or the same one after `load_state_dict`, takes them only if a sample of its weights is the same.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

_FROM_EACH = 4


class Identity:
    """One model object. A copy of the model gets a new one."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.name = uuid4().hex

    def __reduce__(self) -> Any:
        return Identity, ()


@dataclass(frozen=True, eq=False)
class Provenance:
    """The `Identity` of the model that made a cache, and the first few numbers of each of its parameters."""

    maker: str
    sample: Tensor

    @classmethod
    def of(
        cls,
        identity: Identity,
        parameters: Iterable[Tensor],
        device: torch.device,
        earlier: "Provenance | None" = None,
    ) -> "Provenance":
        """For a cache that this model makes now. Raises if the `earlier` cache was made by other weights."""
        unknown = torch.full((_FROM_EACH,), torch.nan, dtype=torch.float32, device=device)
        with torch.no_grad():
            parts = [
                # The values of a sharded or an offloaded parameter are not at hand.
                p.flatten()[:_FROM_EACH].to(unknown)
                if type(p) in (Tensor, nn.Parameter) and not p.is_meta
                else unknown[: p.numel()]
                for p in parameters
            ]
        now = cls(identity.name, torch.cat(parts))
        # A graph cannot branch on the weights.
        is_foreign = earlier is not None and earlier.maker != now.maker and not torch.compiler.is_compiling()
        if earlier is not None and is_foreign and not now.has_weights_of(earlier):
            raise ValueError("the cache is from another model (it had other weights); read the text again")
        return now

    def has_weights_of(self, other: "Provenance") -> bool:
        """Whether the samples agree, also after either model was rounded to a narrower type."""
        a, b = self.sample.cpu(), other.sample.cpu()
        if a.shape != b.shape:
            return False
        same = a.isnan() | b.isnan()
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            same |= (a.to(dtype) == b) | (a == b.to(dtype))
        return bool(same.all())
