"""The time and peak memory of one step, measured in a process of its own.

A case that the system kills for its memory, or that faults the GPU, then takes no other case with it.
"""

import math
import multiprocessing
import os
import signal
import statistics
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastweights.common.devices import OUT_OF_MEMORY, Step, failure_of, seconds_of
from fastweights.ops import workload


class Measurement(NamedTuple):
    """A step's median time and its `peak_bytes_of`, or else the `failure` that left it without figures."""

    seconds: float | None = None
    peak_bytes: int | None = None
    failure: str | None = None


def measure(build: Callable[[], Step], repeats: int, timeout: float | None = None) -> Measurement:
    """Measures the step that `build` returns. `build` runs in the new process, so it must pickle."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    # The fork server imports these once for all cases. A backward pass would import the slow second one.
    modules = ["torch", "torch.fx.experimental.symbolic_shapes"]
    if not torch.cuda.is_available():  # A fork fails if an import has touched the GPU.
        modules += ["torch._dynamo", "numba", "fastweights.lab.timing.layers"]
    context.set_forkserver_preload(modules)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure_in_child, args=(sender, build, repeats, torch.get_num_threads()))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else Measurement(failure="out of time")
    except (EOFError, BrokenPipeError):
        child.join()
        killed = child.exitcode == -9  # how Linux ends a process when memory runs out
        return Measurement(failure=OUT_OF_MEMORY if killed else f"crashed with status {child.exitcode}")
    finally:
        receiver.close()
        child.kill()
        child.join()


def _measure_in_child(sender: Connection, build: Callable[[], Step], repeats: int, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    with suppress(OSError):  # If memory runs out, Linux should end this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs each start and stop.
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    try:
        with workload.planned(math.inf):  # A few steps stand for a long job, which has the CPU kernels.
            step = build()
            step()  # compiles, tunes and fills caches
            seconds = statistics.median(seconds_of(step) for _ in range(repeats))
            sender.send(Measurement(seconds, peak_bytes_of(step)))
    except Exception as error:
        sender.send(Measurement(failure=failure_of(error)))


def peak_bytes_of(step: Step) -> int:
    """The most bytes that tensors hold at once during `step`, beyond what they held before it."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The CPU's allocator keeps no peak, but it tells the profiler of each allocation and release.
    # Resident size would also count library code, and freed pages that malloc has kept.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
