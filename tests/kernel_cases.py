"""Inputs for the kernels, and their distance from a float64 scan of the same inputs."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from fastweights.ops import MemoryState, memory_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GATES = ["lr", "log_momentum", "log_retention"]
PARTS = ["weights", "momentum", "anchor", "initial_weights"]


def draw_weights(sizes, batch, heads, scale=1.0):
    return tuple(scale * size**-0.5 * torch.randn(batch, heads, rows, size) for rows, size in pairwise(sizes))


def draw_call(sizes, dtype, time, kind="random", batch=1, heads=1, chunk_size=64, **options):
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

    state = MemoryState.initial(draw_weights(sizes, batch, heads))
    if kind == "ragged":
        call |= dict(mask=torch.rand(batch, time) < 0.8, reset=torch.rand(batch, time) < 1.5 / max(time, 3))
        for name in ["q", "k", "v", *GATES]:
            call[name][~call["mask"]] = torch.nan
        parts = (draw_weights(sizes, batch, heads, scale) for scale in (1, 0.05, 1, 1))
        state = MemoryState(*parts, torch.randint(1, max(2, chunk_size), (batch,)))
    call = {name: x.to(DEVICE) for name, x in call.items()}
    return dict(call, state=state.to(DEVICE), rule="delta", chunk_size=chunk_size) | options


def results(call, backend, dtype=None, gradients=True):
    """Outputs, last state and gradients, by name. `dtype` converts the inputs first."""

    def leaf(x):
        return x.detach().to(dtype or x.dtype).requires_grad_(gradients) if x.is_floating_point() else x

    tokens, start = {name: leaf(call[name]) for name in ["q", "k", "v", *GATES]}, call["state"]._map(leaf)
    y, end, surprise = memory_scan(**call | tokens | dict(state=start), backend=backend, return_surprise=True)
    found = dict(y=y) | _named(end, PARTS[:3])
    if gradients:
        generator = torch.Generator().manual_seed(1)
        loss = sum(
            (x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum() for x in found.values()
        )
        leaves = tokens | _named(start, PARTS)
        slopes = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        found |= {f"d {name}": slope for name, slope in zip(leaves, slopes, strict=True)}
    return {name: x.detach() for name, x in found.items()} | dict(surprise=surprise, position=end.position)


def relative_errors(call, exact_backend="reference", gradients=True):
    """‖ours − exact‖ / ‖exact‖ for each result."""
    ours = results(call, "triton", gradients=gradients)
    exact = results(call, exact_backend, torch.float64, gradients)
    return {
        name: float((ours[name] - x).double().norm() / x.double().norm().clamp(min=1e-30))
        for name, x in exact.items()
    }


def _named(state, parts):
    return {f"{part} {i}": w for part in parts for i, w in enumerate(getattr(state, part))}
