"""The benchmark: each layer at each length, and a record of where it ran."""

import platform
import re
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, get_args

import torch

from fastweights.bench.layers import DEPTH_1, DEPTH_2, LAYERS, Settings, absent_peers, layer_step
from fastweights.bench.measure import measure
from fastweights.bench.report import bench_table, plot_bench
from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.evals.result_files import result_folder, write_result_files
from fastweights.ops.backends import Backend


def run_bench(out: Path, lengths: list[int], settings: Settings, repeats: int) -> None:
    """Prints speed and memory by length, and writes `bench.png` and `bench.json` to `out`."""
    if settings.backend not in get_args(Backend):
        raise InputError(f"--backend is {settings.backend!r}; use one of {', '.join(get_args(Backend))}")
    absent = absent_peers(settings.device)
    cases: dict[str, list[dict[str, Any]]] = {name: [] for name in LAYERS if name not in absent}
    with result_folder(out), progress_bars(transient=True) as bars:
        task = bars.add_task("", total=len(cases) * sum(lengths))
        for length in lengths:
            for name, row in cases.items():
                bars.update(task, description=f"{name}, {length:,} tokens")
                seconds, peak_bytes, failure = measure(partial(layer_step, name, length, settings), repeats)
                # Only a backend knows which calls fit it, and it says so on the first.
                if name in (DEPTH_1, DEPTH_2) and not row and failure and failure.startswith("ValueError: "):
                    raise InputError(failure.removeprefix("ValueError: "))
                speed = seconds and settings.batch_size * length / seconds
                row.append({"tokens_per_second": speed, "peak_bytes": peak_bytes, "failure": failure})
                bars.advance(task, length)

    results = {
        "format_version": 1,
        "settings": {"lengths": lengths, **asdict(settings), "repeats": repeats},
        "device": describe_device(settings.device),
        "versions": versions(),
        "absent": absent,
        "cases": cases,
    }
    print(bench_table(results), end="\n\n")
    write_result_files(out, "bench", results, plot_bench(results))


def describe_device(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def versions() -> dict[str, str]:
    """The versions of Python and of those packages that are installed and bear on speed."""
    found = {"python": platform.python_version()}
    for package in ("fastweights", "torch", "triton", "titans-pytorch", "fla-core"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
