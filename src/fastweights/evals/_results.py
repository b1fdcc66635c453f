"""What every evaluation's files have in common."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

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
    """Writes `task.json` and `task.png` to the folder `out`."""
    header = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "model": subject.describe(),
        "device": subject.model.device.type,
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("fastweights", "torch", "transformers")},
    }
    figure.suptitle(subject.name, parse_math=False)
    figure.savefig(out / f"{task}.png", dpi=130)
    # Whole or absent, so that a script can take the file as the mark of a finished run.
    (draft := out / f"{task}.partial").write_text(json.dumps(header | content, indent=1) + "\n", "utf-8")
    draft.replace(out / f"{task}.json")
    print(f"Results: {out / task}.json and {out / task}.png")
