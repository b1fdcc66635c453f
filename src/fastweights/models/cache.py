"""The state of a whole model, in the shape that `generate` expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from fastweights.models.provenance import Provenance
from fastweights.ops.state import State, map_tensors


@dataclass(frozen=True, eq=False)
class CacheContent(State):
    blocks: tuple[Any, ...]  # each block's state, and then any error memory's
    rows: Tensor  # [batch], present for its length alone
    # One number, on the CPU. A compiled step would take an int for a constant, and compile for each value.
    columns: Tensor
    architecture: dict[str, Any]  # the settings of the model that made it
    provenance: Provenance | None = None

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """`columns` belongs to no row, and stays where reading it waits for no device."""
        blocks, rows = map_tensors(function, (self.blocks, self.rows))
        return type(self)(blocks, rows, self.columns, self.architecture, self.provenance)


NOTHING_READ = CacheContent((), torch.empty(0, device="cpu"), torch.tensor(0, device="cpu"), {})
_OWN_CACHE = "pass a cache that this model returned, or None to start afresh"


class MemoryCache(Cache):
    """All that a model has read. A forward pass returns a new cache and leaves the one it was given.

    `MemoryCache()` is an empty one, which `generate(prefill_chunk_size=...)` needs.
    """

    is_croppable = False
    is_compileable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._content = NOTHING_READ

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Columns read so far, padding included."""
        return int(self._content.columns)

    def detach(self) -> Self:
        """The same cache, cut from the autograd graph."""
        return self._holding(self._content.detach())

    def to(self, target: torch.device | str | torch.dtype) -> Self:
        """The cache on another device, or in another floating-point type."""
        return self._holding(self._content.to(target))

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """The given rows, in the given order. A row may repeat."""
        return self._holding(self._content.select(rows) if self._content.blocks else self._content)

    # transformers' own methods change a cache in place. Inherited, they would find no layers, and do nothing.

    def reset(self) -> None:
        """Forgets all that was read."""
        self._content = NOTHING_READ

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """`select` in place."""
        self._content = self.select(indices)._content

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row in place."""
        self.batch_select_indices(torch.arange(len(self._content.rows)).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        """Its rows, or −1 before it has read anything."""
        return len(self._content.rows) if self._content.blocks else -1

    @property
    def is_initialized(self) -> bool:
        return bool(self._content.blocks)

    def offload(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError('a memory\'s cache is not offloaded by layer; move all of it with cache.to("cpu")')

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("a memory cannot unlearn tokens; keep the earlier cache and go on from it")

    @classmethod
    def _holding(cls, content: CacheContent) -> Self:
        cache = cls()
        cache._content = content
        return cache


def open_cache(cache: MemoryCache | None, architecture: dict[str, Any], batch: int) -> CacheContent:
    """What `cache` holds, if it fits a model of this `architecture` and an input of `batch` rows."""
    if cache is None:
        return NOTHING_READ
    if not isinstance(cache, MemoryCache):
        raise ValueError(f"the cache is from another model (it is a {type(cache).__name__}); {_OWN_CACHE}")
    content = cache._content
    if not content.blocks:
        return content
    for name, ours in architecture.items():
        # A saved cache lacks the settings of later releases, which are off in its model.
        if (theirs := content.architecture.get(name)) != ours and (theirs or ours):
            raise ValueError(f"the cache is from another model ({name} {theirs}, not {ours}); {_OWN_CACHE}")
    if content.rows.shape[0] != batch:
        raise ValueError(
            f"the cache has {len(content.rows)} rows but the input has {batch}; "
            "choose rows with cache.select(rows), once for each beam"
        )
    return content
