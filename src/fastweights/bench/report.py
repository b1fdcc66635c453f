"""The content of `bench.json` as a table and as a plot."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fastweights.bench.layers import LAYERS
from fastweights.common.devices import OUT_OF_MEMORY

# A case's field, its title, the divisor that gives its unit, and its format in the table.
_FIGURES = [
    ("tokens_per_second", "Tokens a second", 1, ",.0f"),
    ("peak_bytes", "Peak memory, MB", 1e6, ",.1f"),
]


def bench_table(results: dict[str, Any]) -> str:
    def line(label: str, cells: list[str]) -> str:
        return f"{label:21}" + "".join(f"{cell:>15}" for cell in cells)

    lines = [_title(results)]
    for field, title, unit, style in _FIGURES:
        lines += ["", line(title, [f"{length:,} tokens" for length in results["settings"]["lengths"]])]
        for name, row in results["cases"].items():
            cells = [_failure(case) or format(case[field] / unit, style) for case in row]
            lines.append(line(f"  {name}", cells))

    notes = [
        f"{name} failed: {case['failure']}"
        for name, row in results["cases"].items()
        for case in row
        if _failure(case) == "failed"
    ]
    if absent := results["absent"]:
        notes.append("Left out: " + ", ".join(f"{name} ({reason})" for name, reason in absent.items()))
    return "\n".join([*lines, "", *dict.fromkeys(notes)]).rstrip()


def plot_bench(results: dict[str, Any]) -> Figure:
    lengths = results["settings"]["lengths"]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (field, title, unit, _) in zip(figure.subplots(1, 2), _FIGURES, strict=True):
        for name, row in results["cases"].items():
            gaps = [f"\n{_failure(c)} at {n:,}" for n, c in zip(lengths, row, strict=True) if c["failure"]]
            values = [math.nan if case["failure"] else case[field] / unit for case in row]
            color = f"C{list(LAYERS).index(name)}"  # the same whichever peers are installed
            axes.plot(lengths, values, marker="o", color=color, label=name + "".join(gaps[:1]))
        # Without a single figure, a logarithmic axis has no range.
        if any(case[field] for row in results["cases"].values() for case in row):
            axes.set(xscale="log", yscale="log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set(title=title, xlabel="length in tokens")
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
