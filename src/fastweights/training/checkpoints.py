"""Checkpoints. They hold whole tensors, so a run can resume on another number of processes.

There is no random state to keep: the models have no dropout, and samples depend on their number alone.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from fastweights.common.errors import InputError
from fastweights.common.integrity import UNREADABLE, checksums, first_changed
from fastweights.training.folder import saving
from fastweights.training.processes import sharded_like, whole

_PARTS = _WEIGHTS, _PROGRESS, _OPTIMIZER = "model.safetensors", "trainer_state.json", "optimizer.safetensors"
_CHECKSUMS = "checksums.json"  # Version 1 has none.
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
        """The newest checkpoint's step, or 0. Raises if it is damaged."""
        for step in reversed(self._steps()):
            if any((self._path(step) / name).exists() for name in (_OPTIMIZER, _CHECKSUMS)):
                self._check(step)
                return step
            # Version 1 wrote in place, with the optimizer's file last. A kill cut this one short.
            shutil.rmtree(self._path(step))
        return 0

    def save(self, progress: Progress, model: nn.Module, optimizer: Optimizer, writing: bool) -> None:
        """Every process calls this, and one of them is `writing`."""
        weights, state = whole_weights(model, writing), optimizer.state_dict()
        slots = {f"{i}.{name}": x for i, theirs in state["state"].items() for name, x in theirs.items()}
        slots = _gathered(slots, writing)
        if not writing:
            return
        with saving(self._path(progress.global_step)) as draft:
            save_file(weights, draft / _WEIGHTS)
            save_file(slots, draft / _OPTIMIZER, metadata={"groups": json.dumps(state["param_groups"])})
            (draft / _PROGRESS).write_text(json.dumps(asdict(progress)), "utf-8")
            listed = json.dumps(checksums(draft / name for name in _PARTS), indent=2)
            (draft / _CHECKSUMS).write_text(listed + "\n", "utf-8")
        for step in self._steps()[:-_KEPT]:
            shutil.rmtree(self._path(step))

    def restore(self, step: int, model: nn.Module, optimizer: Optimizer) -> Progress:
        """Loads the checkpoint of `step` into `model` and `optimizer`."""
        path = self._path(step)
        weights = load_file(path / _WEIGHTS)
        if any(name not in weights or weights[name].shape != x.shape for name, x in model.named_parameters()):
            raise _damaged(path / _WEIGHTS)
        load_weights(model, weights)
        del weights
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

    def _check(self, step: int) -> None:
        path = self._path(step)
        if (path / _CHECKSUMS).exists():
            with _reading(path / _CHECKSUMS):
                listed = json.loads((path / _CHECKSUMS).read_bytes())
                expected = {name: listed[name] for name in _PARTS}
            if changed := first_changed(path, expected):
                raise _damaged(changed)
        with _reading(path / _PROGRESS):
            stored = json.loads((path / _PROGRESS).read_bytes())
            if stored["global_step"] != step or any(entry["step"] > step for entry in stored["log_history"]):
                raise ValueError
        with _reading(path / _WEIGHTS), safe_open(path / _WEIGHTS, "pt"):
            pass
        with _reading(path / _OPTIMIZER), safe_open(path / _OPTIMIZER, "pt") as file:
            json.loads(file.metadata()["groups"])


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        raise _damaged(file) from None


def _damaged(file: Path) -> InputError:
    return InputError(
        f"{file.parent} is damaged ({file.name} is not as it was written); remove that folder to resume "
        "from an earlier step"
    )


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
