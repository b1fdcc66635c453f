"""Calls to hold the kernels to, and every result of one. The check and the tests share them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.ops import MemoryState, memory_scan
from fastweights.ops._backends import Backend
from fastweights.ops._gpu._fit import Sizes
from fastweights.ops._state import Weights

Call = dict[str, Any]  # the arguments of `memory_scan`
# "ragged" has padding that holds NaN, resets, and a state from the middle of a chunk.
Kind = Literal["random", "ragged", "repeated token", "constant", "extreme gates"]
GATES = ["lr", "log_momentum", "log_retention"]
TOKENS = ["q", "k", "v", *GATES]
_PARTS = ["weights", "momentum", "anchor", "initial_weights"]


def draw_call(
    sizes: Sizes,
    dtype: torch.dtype,
    time: int,
    kind: Kind = "random",
    batch: int = 1,
    heads: int = 1,
    chunk_size: int = 64,
    *,
    device: torch.device | str,
    **options: Any,
) -> Call:
    """The arguments of a scan, with gates in the layer's ranges."""
    shape = batch, time, heads
    q, k, v = F.normalize(torch.randn(3, *shape, sizes[0]), dim=-1)
    strength, momentum, forgetting = 1 - torch.rand(3, *shape)
    # max(1, ‖k‖²) has a kink at unit length, where rounding would choose the gradient.
    k = k * torch.where(torch.rand(*shape, 1) < 0.5, 0.9, 1.1)
    if kind in ("repeated token", "constant"):
        # The gates' gradients are then multiples of the one q·k, so it must not be near zero.
        q, k, v = (x[:, :1].repeat(1, time, 1, 1) for x in (F.normalize(q + k, dim=-1), k, v))
    if kind == "constant":
        strength, momentum, forgetting = torch.ones(3, *shape)
    gates = [0.2 * strength, torch.log(0.8 * momentum), -0.02 * strength * forgetting]
    if kind == "extreme gates":
        dice = torch.rand(3, *shape)
        gates = [
            gate.masked_fill(die < 0.2, low).masked_fill(die > 0.8, high)
            for gate, die, low, high in zip(
                gates, dice, (0, -torch.inf, -torch.inf), (0.2, 0, 0), strict=True
            )
        ]
    call = dict(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype), **dict(zip(GATES, gates, strict=True)))

    state = MemoryState.initial(_draw_weights(sizes, batch, heads))
    if kind == "ragged":
        call |= dict(mask=torch.rand(batch, time) < 0.8, reset=torch.rand(batch, time) < 1.5 / max(time, 3))
        for name in TOKENS:
            call[name][~call["mask"]] = torch.nan
        W, S, anchor, initial = (_draw_weights(sizes, batch, heads, scale) for scale in (1, 0.05, 1, 1))
        state = MemoryState(W, S, anchor, initial, torch.randint(1, max(2, chunk_size), (batch,)))
    call = {name: x.to(device) for name, x in call.items()}
    return dict(call, state=state.to(device), rule="delta", chunk_size=chunk_size) | options


def with_leaves(
    call: Call, dtype: torch.dtype | None = None, gradients: bool = True
) -> tuple[Call, dict[str, Tensor]]:
    """The call on new leaves of autograd's graph, and those by name. `dtype` converts them."""

    def leaf(x: Tensor) -> Tensor:
        return x.detach().to(dtype or x.dtype).requires_grad_(gradients) if x.is_floating_point() else x

    tokens, start = {name: leaf(call[name]) for name in TOKENS}, call["state"]._map(leaf)
    return call | tokens | dict(state=start), tokens | _named(start, _PARTS)


def results(
    call: Call, backend: Backend, dtype: torch.dtype | None = None, gradients: bool = True, first_row: int = 0
) -> dict[str, Tensor]:
    """Outputs, last state and gradients, by name. `dtype` converts the inputs first.

    Each row's loss depends only on its number, so part of a batch, from `first_row` on, can be run alone.
    """
    call, leaves = with_leaves(call, dtype, gradients)
    y, end, surprise = memory_scan(**call, backend=backend, return_surprise=True)
    found = dict(y=y) | _named(end, _PARTS[:3])
    if gradients:
        rows = [torch.Generator().manual_seed(1 + first_row + i) for i in range(len(y))]
        weights = [
            torch.stack([torch.randn(x.shape[1:], generator=row) for row in rows]).bfloat16().to(x)
            for x in found.values()
        ]
        slopes = torch.autograd.grad(
            list(found.values()), list(leaves.values()), weights, materialize_grads=True
        )
        found |= {f"d {name}": slope for name, slope in zip(leaves, slopes, strict=True)}
    return {name: x.detach() for name, x in found.items()} | dict(surprise=surprise, position=end.position)


def _draw_weights(sizes: Sizes, batch: int, heads: int, scale: float = 1.0) -> Weights:
    return tuple(scale * size**-0.5 * torch.randn(batch, heads, rows, size) for rows, size in pairwise(sizes))


def _named(state: MemoryState, parts: Sequence[str]) -> dict[str, Tensor]:
    return {f"{part} {i}": w for part in parts for i, w in enumerate(getattr(state, part))}
