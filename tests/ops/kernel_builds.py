"""Prints each build of a kernel that some call needs, and that the check never runs. It compiles nothing."""

from itertools import product

import torch
import triton
from kernel_resources import compiling_for

from fastweights.ops.network import Tokens
from fastweights.ops.triton.check import Check, draw_call, results
from fastweights.ops.triton.trust import setup_of

CPU = torch.device("cpu")


def builds_of(work, *arguments):
    builds = set()
    # A hook that returns True stops the compilation.
    triton.knobs.runtime.jit_cache_hook = lambda fn, key, **_: builds.add((fn.name, key)) or True
    with compiling_for("sm_90"):
        work(*arguments)
    assert builds
    return builds


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def awkward_calls(sizes, dtype):
    """Triton would tell counts of 1 and of 16 from the rest, and so it would pointers and types."""
    for time, count, kind in product((1, 16), (1, 16), ("random", "ragged")):
        call = draw_call(sizes, dtype, time, kind, heads=count, chunk_size=count, device=CPU)
        narrow_gates = {name: misaligned(call[name].to(dtype)) for name in Tokens._fields}
        for changes, gradients in product((narrow_gates, dict(decay_to="zero")), (True, False)):
            results(call | changes, "triton", gradients=gradients)


if __name__ == "__main__":
    for sizes, dtype in ((32, 32), "float32"), ((32, 64, 32), "bfloat16"):
        check = Check(CPU, setup_of(CPU, sizes, dtype), 1, time=20, heads=3, chunk_size=7)
        for build in builds_of(awkward_calls, sizes, getattr(torch, dtype)) - builds_of(check.errors):
            print(*build)
