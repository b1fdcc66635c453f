"""Keeping a NaN or an infinity from the tokens before it.

A matrix product hides later tokens behind zeros, and 0 × NaN is NaN. So such a token is replaced before the
products, and whatever depends on it is made NaN afterwards. On a CPU, a clean call only pays for looking.
Another device always takes both steps, as looking would wait for it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fastweights.ops.fusing import wrapper_misfit
from fastweights.ops.layout import known, zero_padding
from fastweights.ops.network import Call, Scan, Scanned
from fastweights.ops.state import state_dtype
from fastweights.ops.stepping import filler


def causal_scan(scan: Scan, call: Call) -> Scanned:
    """`scan`, in which a write that is not finite spoils its head from that token to the document's end."""
    tokens, _, _, mask, reset, extra = call
    if tokens.q.shape[1] == 1:
        return scan(call)
    with torch.no_grad():  # A log gate may be −inf, and a logit may be either infinity.
        gates = tokens.lr + (tokens.log_momentum + tokens.log_retention).exp() + sum(map(torch.tanh, extra))
        bad = ~zero_padding(lengths(tokens.k) + lengths(tokens.v) + gates, mask).isfinite()
    if none_of(bad):
        return scan(call)

    k, v = (torch.where(bad[..., None], sign * filler(x), x) for x, sign in ((tokens.k, 1), (tokens.v, -1)))
    closed = [gate.masked_fill(bad, 0) for gate in (*tokens.gates, *extra)]
    y, state, surprise = scan(call.with_inputs([tokens.q, k, v, *closed]))

    spoiled = latest(bad) >= (0 if reset is None else latest(reset).clamp(min=0)[..., None])
    state = replace(state, weights=tuple(spoil(W, spoiled[:, -1]) for W in state.weights))
    spoiled = spoiled if mask is None else spoiled & mask[..., None]
    return spoil(y, spoiled), state, spoil(surprise, spoiled)


def lengths(x: Tensor) -> Tensor:
    """Along the last dimension. They are finite only if `x` is, and its products with itself too."""
    return torch.linalg.vector_norm(x.detach(), dim=-1, dtype=state_dtype(x.dtype))


def none_of(flags: Tensor) -> bool:
    """True only if no flag is set, and that is free to see."""
    return not wrapper_misfit(flags) and known(~flags.any())


def latest(flags: Tensor) -> Tensor:
    """For each token of `flags` `[batch, time, ...]`, the time of the last one so far that is set, or −1."""
    times = torch.arange(flags.shape[1], device=flags.device).view(-1, *[1] * (flags.ndim - 2))
    return torch.where(flags, times, -1).cummax(1).values


def spoil(x: Tensor, flags: Tensor) -> Tensor:
    """`x` with NaN where `flags`, which covers its leading dimensions, is set."""
    flags = flags.view(*flags.shape, *[1] * (x.ndim - flags.ndim))
    return x + torch.where(flags, torch.nan, 0).to(x.dtype)
