"""The fields that every evaluation's `TASK.json` has, beside its own. docs/formats.md lists them all."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fastweights.common.terminal import escaped
from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.result_files import write_result_files

FORMAT_VERSION = 1
# Every interval in a result is at 95%, which is this many standard errors to each side.
Z_95 = 1.959964


def write_results(
    out: Path,
    task: str,
    content: dict[str, Any],
    figure: Figure,
    *,
    evaluated: EvaluatedModel | None = None,
    page: str | None = None,
) -> None:
    """Writes `content` as `TASK.json`, `figure` as `TASK.png` and any `page` as `TASK.html`, all in `out`.

    If a model was `evaluated`, the JSON describes it, and its name is the figure's title.
    """
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("fastweights", "torch", "transformers")},
    }
    if evaluated is not None:
        figure.suptitle(escaped(evaluated.name), parse_math=False)
        results |= {"model": evaluated.describe(), "device": evaluated.model.device.type}
    write_result_files(out, task, results | content, figure, page)
