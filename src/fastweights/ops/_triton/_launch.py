"""One call's layout, with the buffers and launch grids that fit it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops._gpu._fit import chip_of
from fastweights.ops._layout import Blocks
from fastweights.ops._triton._tables import Ending, Shares
from fastweights.ops._triton._tiles import SLOTS, Layer, Layout, Places


class Launcher:
    def __init__(self, q: Tensor, chunks: Blocks) -> None:
        batch, time, heads, _ = q.shape
        _, count, width = chunks.filled.shape
        first = torch.arange(0, batch * time, time, device=q.device)[:, None]
        tokens = torch.where(chunks.filled, (chunks.token_of_slot + first).view(batch, count, width), -1)
        tokens = F.pad(tokens, (0, SLOTS.value - width), value=-1)
        restarts = chunks.filled.new_zeros(batch, count) if chunks.restarts is None else chunks.restarts
        self.layout = Layout(Places(*map(kernel_input, (tokens, restarts, chunks.last))), count, heads)
        self.q, self.memories, self.padded = q, batch * heads, chunks.mask is not None

    def per_token(self, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.q.new_empty(*self.q.shape[:3], size, dtype=dtype)

    def per_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.q.new_empty(self.memories, self.layout.chunks, *shape, dtype=dtype)

    def result(self, like: Tensor) -> Tensor:
        """A buffer that the caller will see. Kernels never touch padding, so it starts at zero."""
        return torch.zeros_like(like) if self.padded else torch.empty_like(like)

    def slots(self, dimensions: int) -> Tensor:
        """A number, a column or a table for each chunk. A repeated key magnifies any rounding in these."""
        return self.per_chunk(*[SLOTS.value] * dimensions, dtype=torch.float32)

    def shares(self) -> Shares:
        return Shares(*map(self.slots, (1, 1, 2)))

    def ending(self) -> Ending:
        return Ending(*map(self.slots, (0, 0, 0, 1, 1)))

    def over(self, grid: tuple[int, ...], kernel: Any, **options: int) -> Callable[..., None]:
        return partial(launch_beside, self.q, kernel, grid, *self.layout, **options)

    def each_chunk(self, kernel: Any, layers: Sequence[Layer] = ()) -> Callable[..., None]:
        wide = any(layer.IN.value * layer.OUT.value > 64 * 64 for layer in layers)
        grid = (self.memories * self.layout.chunks,)
        return self.over(grid, kernel, num_warps=8 if wide else 4, num_stages=1)

    def each_memory(self, kernel: Any, layers: Sequence[Layer]) -> Callable[..., None]:
        if len(layers) == 2:
            return self.over((self.memories,), kernel, num_warps=8, num_stages=1)
        size = layers[0].IN.value
        columns, stages = _linear_plan(chip_of(self.q.device).capability, size, self.q.dtype)
        parts = size // columns
        return self.over((self.memories, parts), kernel, PARTS=parts, num_warps=4, num_stages=stages)


def _linear_plan(capability: int | None, size: int, dtype: torch.dtype) -> tuple[int, int]:
    """The columns in each program at depth 1, and its stages. With two, it loads a chunk ahead."""
    if capability in range(100, 120):
        # Triton 3.7 cannot pipeline products in tensor memory that feed each other, as D's and S's do.
        # With 32 columns, the largest would take 608 of that memory's 512.
        return 16 if size == 128 and dtype == torch.float32 else 32, 1
    return 32, 2


def kernel_input(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x`, contiguous and aligned. Triton would make another build for a view that starts off 16 bytes."""
    x = x.to(dtype or x.dtype).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def launch_beside(x: Tensor, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs the kernel on x's GPU. Triton would take the current one, wherever the tensors are."""
    with torch.cuda.device_of(x):
        kernel[grid](*arguments, **options)
