"""ONNX Runtime, as the store uses it: silent, and on threads that end with each call."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any


class Workers(ThreadPoolExecutor):
    """A pool that falls back on the caller's thread. Python refuses new work once the main thread ends."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        try:
            return super().submit(function, *arguments, **options)
        except RuntimeError:
            done: Future = Future()
            done.set_result(function(*arguments, **options))
            return done


def session(model: Path | bytes) -> Any:
    # As it is imported, ONNX Runtime would store an id for this device, and start to report to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Some builds for Windows ignore the variable.
    options = onnxruntime.SessionOptions()
    # A forked child has none of the session's threads, and would wait for them for ever. So the session gets
    # none, and its callers use `Workers`.
    options.intra_op_num_threads = 1
    # Both keep buffers for each size of input that they have seen.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.log_severity_level = 4  # Its errors are raised too.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
