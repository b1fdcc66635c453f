"""What every evaluation's files have in common."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fastweights._files import write_whole
from fastweights.evals._subject import Subject

FORMAT_VERSION = 1
Z_95 = 1.959964


@contextmanager
def result_folder(out: Path) -> Iterator[None]:
    """Makes `out` before the work, so that a bad path costs no time, and takes it back if the work fails."""
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise


def write_results(out: Path, task: str, subject: Subject, content: dict[str, Any], figure: Figure) -> None:
    figure.suptitle(subject.name, parse_math=False)
    save_results(
        out, task, {"model": subject.describe(), "device": subject.model.device.type} | content, figure
    )


def save_results(out: Path, task: str, content: dict[str, Any], figure: Figure) -> None:
    """Writes `task.json` and `task.png` to the folder `out`."""
    results = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("fastweights", "torch", "transformers")},
        **content,
    }
    figure.savefig(out / f"{task}.png", dpi=130)
    # Whole or absent, so that a script can take the file as the mark of a finished run.
    write_whole(out / f"{task}.json", (json.dumps(results, indent=1) + "\n").encode())
    print(f"Results: {out / task}.json and {out / task}.png")
