"""The check's calls on the device that the tests have, and their distance from a float64 scan."""

import math

import torch

from fastweights.ops.triton import check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GATES = ["lr", "log_momentum", "log_retention"]


def draw_call(sizes, dtype, time, kind="random", *, device=DEVICE, decay_to="initial", rule="delta", **shape):
    """The check's kinds of call, and two harder ones."""
    base = {"constant": "repeated token", "extreme gates": "random"}.get(kind, kind)
    call = check.draw_call(sizes, dtype, time, base, device=device, **shape)
    if kind == "constant":
        for name, value in zip(GATES, (0.2, math.log(0.8), -0.02), strict=True):
            call[name] = torch.full_like(call[name], value)
    if kind == "extreme gates":
        for name, low, high in zip(GATES, (0, -torch.inf, -torch.inf), (0.2, 0, 0), strict=True):
            die = torch.rand_like(call[name])
            call[name] = call[name].masked_fill(die < 0.2, low).masked_fill(die > 0.8, high)
    return call | dict(decay_to=decay_to, rule=rule)


def relative_errors(call, exact_backend="reference", gradients=True):
    """‖ours − exact‖ / ‖exact‖ for each result."""
    ours = check.results(call, "triton", gradients=gradients)
    exact = check.results(call, exact_backend, torch.float64, gradients)
    return {
        name: float((ours[name] - x).double().norm() / x.double().norm().clamp(min=1e-30))
        for name, x in exact.items()
    }
