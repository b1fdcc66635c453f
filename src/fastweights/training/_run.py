"""A training run from start to end, new or resumed."""

from pathlib import Path
from typing import Any

from fastweights._errors import InputError
from fastweights.training._folder import RunFolder
from fastweights.training._settings import Settings, option
from fastweights.training._split import Split


def train(out: Path, options: dict[str, Any], resume: bool = False) -> dict[str, Any]:
    """Trains a model into `out` and returns its metrics. `options` are the `Settings` given."""
    folder, split = RunFolder(out), None
    if resume and folder.plan_file.exists():
        _check_unchanged(folder, options)
        if not (folder.metrics_file.exists() or folder.work.exists()):
            raise InputError(
                f"{folder.work} is missing, so the run cannot go on; start anew in another --out"
            )
    elif "texts" in options:
        folder.check_free()
        split = Split.plan(Settings(**options), out)
    elif resume:
        raise InputError(f"{out} holds no run to resume; check --out, or give TEXT to start one")
    else:
        raise InputError("there is no text to train on; give one or more files or folders")

    with folder.claim():
        if not folder.metrics_file.exists():
            # Importing torch takes seconds, so bad files are reported before it.
            from fastweights.training._fit import fit, prepare

            if split is not None:
                prepare(split, folder)
            try:
                fit(folder)
            except InputError as error:
                if split is None:
                    raise
                if any(folder.work.glob("checkpoint-*")):
                    raise InputError(f"{error}, in another --out ({out} keeps its checkpoints)") from None
                # Resuming would fail alike, and there is nothing to keep. Without a plan, `claim` clears up.
                folder.plan_file.unlink()
                raise
    return folder.read_metrics()


def _check_unchanged(folder: RunFolder, options: dict[str, Any]) -> None:
    stored = folder.read_plan().settings
    for name, value in options.items():
        if value != (before := getattr(stored, name)):
            raise InputError(
                f"the run in {folder.path} began with {option(name)} {before}, not {value}; "
                f"leave {option(name)} out to resume it, or choose another --out"
            )
