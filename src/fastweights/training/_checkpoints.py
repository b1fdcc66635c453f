"""Checkpoints. They hold whole tensors, so a run can resume on another number of processes.

The optimizer's file is written last and renamed into place, which marks a checkpoint as whole. There is no
random state to keep: the models have no dropout, and samples depend on their number alone.
"""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from fastweights._errors import InputError
from fastweights.training._processes import sharded_like, whole

_WEIGHTS, _PROGRESS, _OPTIMIZER = "model.safetensors", "trainer_state.json", "optimizer.safetensors"
_KEPT = 2


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        log_history: at some steps, `step`, and the mean `loss` on text and `answer_loss` where there is any.
        streams: where each process stands in a streamed dataset.
    """

    global_step: int = 0
    log_history: list[dict[str, float]] = field(default_factory=list)
    streams: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in `folder`, by step."""

    folder: Path

    def latest(self) -> int:
        """The newest whole checkpoint's step, or 0. Any that a kill cut short is removed."""
        for step in self._steps():
            if not (self._path(step) / _OPTIMIZER).exists():
                shutil.rmtree(self._path(step))
        if step := max(self._steps(), default=0):
            self._check_readable(step)
        return step

    def save(self, progress: Progress, model: nn.Module, optimizer: Optimizer, writing: bool) -> None:
        """Every process calls this, and one of them is `writing`."""
        weights, state = whole_weights(model, writing), optimizer.state_dict()
        slots = {f"{i}.{name}": x for i, theirs in state["state"].items() for name, x in theirs.items()}
        slots = _gathered(slots, writing)
        if not writing:
            return
        (path := self._path(progress.global_step)).mkdir()
        save_file(weights, path / _WEIGHTS)
        (path / _PROGRESS).write_text(json.dumps(asdict(progress)), "utf-8")
        save_file(slots, path / "optimizer.partial", metadata={"groups": json.dumps(state["param_groups"])})
        (path / "optimizer.partial").replace(path / _OPTIMIZER)
        for step in self._steps()[:-_KEPT]:
            (self._path(step) / _OPTIMIZER).unlink()
            shutil.rmtree(self._path(step))

    def restore(self, step: int, model: nn.Module, optimizer: Optimizer) -> Progress:
        """Loads the checkpoint of `step` into `model` and `optimizer`."""
        path = self._path(step)
        load_weights(model, load_file(path / _WEIGHTS))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        slots: dict[int, dict[str, Tensor]] = {}
        with safe_open(path / _OPTIMIZER, "pt") as file:
            groups = json.loads(file.metadata()["groups"])
            for key in file.keys():  # noqa: SIM118
                index, name = key.split(".", 1)
                slot = sharded_like(parameters[int(index)], file.get_tensor(key).clone())
                slots.setdefault(int(index), {})[name] = slot
        optimizer.load_state_dict({"state": slots, "param_groups": groups})
        return self.progress(step)

    def progress(self, step: int) -> Progress:
        stored = json.loads((self._path(step) / _PROGRESS).read_bytes())
        return Progress(step, stored["log_history"], stored.get("streams", []))

    def _path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def _steps(self) -> list[int]:
        endings = (path.name.removeprefix("checkpoint-") for path in self.folder.glob("checkpoint-*"))
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def _check_readable(self, step: int) -> None:
        """A power cut or an interrupted copy can truncate the files of a checkpoint that was whole."""
        path = self._path(step)
        try:
            self.progress(step)
            for name in (_WEIGHTS, _OPTIMIZER):
                with safe_open(path / name, "pt"):
                    pass
        except (FileNotFoundError, ValueError, KeyError, SafetensorError):
            raise InputError(f"{path} is damaged; remove it to resume from an earlier step") from None


def whole_weights(model: nn.Module, wanted: bool) -> dict[str, Tensor]:
    """Each parameter once, on the CPU, in the process where they are `wanted`. Every process must call it."""
    return _gathered(dict(model.named_parameters()), wanted)


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(sharded_like(parameter, weights[name]))


def _gathered(tensors: dict[str, Tensor], wanted: bool) -> dict[str, Tensor]:
    # One at a time, so that no device has to hold them all.
    wholes = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in wholes if wanted}
