"""What every evaluation's files have in common."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fastweights.common.terminal import escaped
from fastweights.evals.result_files import write_result_files
from fastweights.evals.subject import Subject

FORMAT_VERSION = 1
Z_95 = 1.959964


def write_results(
    out: Path, task: str, subject: Subject, content: dict[str, Any], figure: Figure, page: str | None = None
) -> None:
    figure.suptitle(escaped(subject.name), parse_math=False)
    about = {"model": subject.describe(), "device": subject.model.device.type}
    save_results(out, task, about | content, figure, page)


def save_results(
    out: Path, task: str, content: dict[str, Any], figure: Figure, page: str | None = None
) -> None:
    """Writes `task.json`, `task.png` and any `task.html` to the folder `out`."""
    results = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("fastweights", "torch", "transformers")},
        **content,
    }
    write_result_files(out, task, results, figure, page)
