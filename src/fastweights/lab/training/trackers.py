"""Sending a run's figures to TensorBoard or Weights & Biases. Only the first process does.

A resumed run repeats the steps since its checkpoint, and each log must hold those once.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from fastweights.common.errors import Unavailable, first_line, require
from fastweights.common.files import write_whole
from fastweights.lab.training.folder import RunFolder

# Takes a step and its figures by name, at most once for each step. The final scores have the step None.
Track = Callable[[int | None, Mapping[str, Any]], None]


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        require(f"--tracker {name}", name, extra=name)


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder, start: int) -> Iterator[Track]:
    """Opens the logs with these `names`, for a run that goes on from the checkpoint of `start`."""
    check_installed(names)
    with ExitStack() as stack:
        tracks = [stack.enter_context(_TRACKERS[name](folder, start)) for name in dict.fromkeys(names)]

        def track(step: int | None, figures: Mapping[str, Any]) -> None:
            for each in tracks:
                each(step, _flattened(figures))

        yield track


def _flattened(figures: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Nested figures under names such as "held_out/recall/uuid", without those that are None."""
    flat: dict[str, float] = {}
    for name, value in figures.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            flat[prefix + name] = value
    return flat


@contextmanager
def _tensorboard(folder: RunFolder, start: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    last = folder.read_plan().settings.steps
    # With `purge_step`, TensorBoard hides what an earlier attempt logged after the checkpoint.
    with SummaryWriter(folder.path / "tensorboard", purge_step=start + 1) as writer:

        def track(step: int | None, figures: Mapping[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step or last)
            writer.flush()  # or a kill would lose steps that a checkpoint has passed

        yield track


@contextmanager
def _wandb(folder: RunFolder, start: int) -> Iterator[Track]:
    import wandb

    if not (id_file := folder.path / "wandb" / "id").exists():
        id_file.parent.mkdir(exist_ok=True)
        write_whole(id_file, uuid.uuid4().hex.encode())
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "fastweights"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            id=id_file.read_text("utf-8").strip(),
            resume="allow",
            dir=folder.path,
            config=asdict(folder.read_plan().settings),
            allow_val_change=True,  # An extension changes the steps.
            settings=wandb.Settings(console="off"),  # It would upload every redrawing of the progress bar.
        )
    except wandb.Error as error:
        remedy = "log in or set WANDB_MODE=offline, then use --resume"
        raise Unavailable(f"cannot start W&B ({first_line(error)}); {remedy}") from None

    def track(step: int | None, figures: Mapping[str, float]) -> None:
        if step is None:
            run.summary.update(dict(figures))
        elif step >= run.step:  # W&B cannot go back, and already has the steps before this one.
            run.log(dict(figures), step=step, commit=True)

    with run:
        yield track


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
