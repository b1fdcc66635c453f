"""The check's calls on the device that the tests have, and their distance from a float64 scan."""

from functools import partial

import torch

from fastweights.ops.triton import check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
draw_call = partial(check.draw_call, device=DEVICE)


def relative_errors(call, exact_backend="reference", gradients=True):
    """‖ours − exact‖ / ‖exact‖ for each result."""
    ours = check.results(call, "triton", gradients=gradients)
    exact = check.results(call, exact_backend, torch.float64, gradients)
    return {
        name: float((ours[name] - x).double().norm() / x.double().norm().clamp(min=1e-30))
        for name, x in exact.items()
    }
