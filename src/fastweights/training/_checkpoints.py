"""Checkpoints that resume without unpickling anything.

`Trainer` saves the model and its own counters. Its optimizer file would be a pickle, so we write
that state as safetensors. It is written last and renamed into place, which marks the checkpoint whole.
There is no random state to keep: the models have no dropout, and windows depend on the step alone.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import TrainerCallback

from fastweights._errors import InputError

_OPTIMIZER = "optimizer.safetensors"
_ARGUMENTS_PICKLE = "training_args.bin"


def latest_checkpoint(folder: Path) -> Path | None:
    """The newest whole checkpoint. Any that a kill cut short is removed."""
    whole = []
    for checkpoint in folder.glob("checkpoint-*"):
        if (checkpoint / _OPTIMIZER).exists():
            whole.append(checkpoint)
        else:
            shutil.rmtree(checkpoint)
    latest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    for file in latest.iterdir() if latest else ():
        # Trainer would unpickle these if it found them.
        if file.suffix in (".bin", ".pt", ".pth"):
            raise InputError(f"{file} is a pickle that fastweights did not write; remove it")
    if latest:
        _check_readable(latest)
    return latest


def _check_readable(checkpoint: Path) -> None:
    """A power cut or an interrupted copy can truncate the files of a checkpoint that was whole."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
        for file in checkpoint.glob("*.safetensors"):
            with safe_open(file, "pt"):
                pass
    except (FileNotFoundError, ValueError, SafetensorError):
        raise InputError(f"{checkpoint} is damaged; remove it to resume from an earlier step") from None


class OptimizerCheckpoints(TrainerCallback):
    """Saves the optimizer and its schedule with each checkpoint, and restores them from `resume_from`."""

    def __init__(self, resume_from: Path | None) -> None:
        self.resume_from = resume_from

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        (checkpoint / _ARGUMENTS_PICKLE).unlink(missing_ok=True)
        optimizer = kwargs["optimizer"].state_dict()
        tensors = {
            f"{index}.{name}": tensor
            for index, slots in optimizer["state"].items()
            for name, tensor in slots.items()
        }
        plain = {"groups": optimizer["param_groups"], "schedule": kwargs["lr_scheduler"].state_dict()}
        draft = checkpoint / "optimizer.partial"
        save_file(tensors, draft, metadata={name: json.dumps(value) for name, value in plain.items()})
        draft.replace(checkpoint / _OPTIMIZER)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.resume_from is None:
            return
        slots: dict[int, dict[str, Any]] = {}
        with safe_open(self.resume_from / _OPTIMIZER, "pt") as file:
            plain = {name: json.loads(value) for name, value in file.metadata().items()}
            for key in file.keys():  # noqa: SIM118
                index, name = key.split(".", 1)
                slots.setdefault(int(index), {})[name] = file.get_tensor(key).clone()
        kwargs["optimizer"].load_state_dict({"state": slots, "param_groups": plain["groups"]})
        kwargs["lr_scheduler"].load_state_dict(plain["schedule"])
