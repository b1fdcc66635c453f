"""`fastweights bench`: measures every layer at every length, and reports it as a table, a plot and JSON.

A case is one layer at one length. `run_bench` gathers the cases, with a record of the machine, in the
dictionary that becomes `bench.json` (see docs/formats.md). The table and the plot are drawn from that alone.
"""

import math
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fastweights.common.devices import OUT_OF_MEMORY
from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars, table_lines
from fastweights.lab.result_files import result_folder, write_result_files
from fastweights.lab.timing.layers import DEPTH_1, DEPTH_2, LAYERS, absent_peers, layer_step, on_this_machine
from fastweights.lab.timing.measure import measure
from fastweights.lab.timing.settings import BenchSettings


class _Metric(NamedTuple):
    field: str  # of a case in `bench.json`
    title: str
    unit: float  # what the field is divided by
    format: str


_METRICS = [
    _Metric("tokens_per_second", "Tokens a second", 1, ",.0f"),
    _Metric("peak_bytes", "Peak memory, MB", 1e6, ",.1f"),
]


def run_bench(out: Path, settings: BenchSettings) -> None:
    """Prints speed and memory by length, and writes `bench.png` and `bench.json` to `out`."""
    settings = on_this_machine(settings)
    absent = absent_peers(settings.device)
    cases: dict[str, list[dict[str, Any]]] = {name: [] for name in LAYERS if name not in absent}
    with result_folder(out), progress_bars(transient=True) as bars:
        task = bars.add_task("", total=len(cases) * sum(settings.lengths))
        for length in settings.lengths:
            for name, row in cases.items():
                bars.update(task, description=f"{name}, {length:,} tokens")
                build = partial(layer_step, name, length, settings)
                seconds, peak_bytes, failure = measure(build, settings.repeats)
                # A --backend that cannot run these sizes raises ValueError at the first length.
                if name in (DEPTH_1, DEPTH_2) and not row and failure and failure.startswith("ValueError: "):
                    raise InputError(failure.removeprefix("ValueError: "))
                speed = seconds and settings.batch_size * length / seconds
                row.append({"tokens_per_second": speed, "peak_bytes": peak_bytes, "failure": failure})
                bars.advance(task, length)

    results = {
        "format_version": 1,
        "settings": asdict(settings),
        "device": describe_device(settings.device),
        "versions": versions(),
        "absent": absent,
        "cases": cases,
    }
    print(_table(results), end="\n\n")
    write_result_files(out, "bench", results, _plot(results))


def describe_device(device: str) -> str:
    """The GPU's name, or the processor's with the number of threads."""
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


def _table(results: dict[str, Any]) -> str:
    rows = []
    for metric in _METRICS:
        header = [metric.title, *(f"{length:,} tokens" for length in results["settings"]["lengths"])]
        rows += [[""] * len(header), header]
        for name, row in results["cases"].items():
            cells = [
                _failure(case) or format(case[metric.field] / metric.unit, metric.format) for case in row
            ]
            rows.append([f"  {name}", *cells])
    lines = [_title(results), *table_lines(rows, right=range(1, len(header)))]

    notes = [
        f"{name} failed: {case['failure']}"
        for name, row in results["cases"].items()
        for case in row
        if _failure(case) == "failed"
    ]
    if absent := results["absent"]:
        notes.append("Left out: " + ", ".join(f"{name} ({reason})" for name, reason in absent.items()))
    return "\n".join([*lines, "", *dict.fromkeys(notes)]).rstrip()


def _plot(results: dict[str, Any]) -> Figure:
    lengths = results["settings"]["lengths"]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), _METRICS, strict=True):
        for name, row in results["cases"].items():
            gaps = [f"\n{_failure(c)} at {n:,}" for n, c in zip(lengths, row, strict=True) if c["failure"]]
            values = [math.nan if case["failure"] else case[metric.field] / metric.unit for case in row]
            color = f"C{list(LAYERS).index(name)}"  # the same whichever peers are installed
            axes.plot(lengths, values, marker="o", color=color, label=name + "".join(gaps[:1]))
        # If every case failed, a logarithmic axis would have no range.
        if any(case[metric.field] for row in results["cases"].values() for case in row):
            axes.set(xscale="log", yscale="log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set(title=metric.title, xlabel="length in tokens")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(LAYERS))
    figure.suptitle(_title(results), fontsize="medium")
    return figure


def _title(results: dict[str, Any]) -> str:
    settings = results["settings"]
    passes = "Forward only" if settings["forward_only"] else "Forward and backward"
    sizes = "batch {batch_size}, width {width}, {heads} heads, {dtype}, backend {backend}"
    return f"{passes} on {results['device']}\nOne layer: {sizes.format_map(settings)}"


def _failure(case: dict[str, Any]) -> str | None:
    """The case's failure, in few enough words for a cell."""
    return case["failure"] if case["failure"] in (None, OUT_OF_MEMORY) else "failed"
