"""Saving a run part of the way through, and going on from there.

A checkpoint is a folder `checkpoint-STEP`, which holds the weights, the optimizer's state, the `Progress` and
their checksums. Its tensors are whole even if the model is sharded, so a run can resume on another number of
processes. `torch.distributed.checkpoint.state_dict` gathers and shards them, and safetensors stores them.

With a base, the weights are only the memory's. There is no random state to keep: each step is seeded anew,
and a sample depends only on its number.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as sharding
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from fastweights.common.errors import InputError
from fastweights.common.integrity import UNREADABLE, Damaged, checksums, first_changed
from fastweights.lab.training.folder import RunFolder, saving

_PARTS = _WEIGHTS, _PROGRESS, _OPTIMIZER = "model.safetensors", "trainer_state.json", "optimizer.safetensors"
_CHECKSUMS = "checksums.json"
_KEPT = 2
# The first process gets whole tensors on its CPU, and the others get an empty dict.
_GATHER = sharding.StateDictOptions(full_state_dict=True, cpu_offload=True)


@dataclass
class Progress:
    """The content of `trainer_state.json`."""

    global_step: int = 0
    # Each logged `step`, with the mean `loss` on text and `answer_loss` since the last, where there were any.
    log_history: list[dict[str, float]] = field(default_factory=list)
    streams: list[Any] = field(default_factory=list)  # where each process stands in a streamed dataset
    validations: list[dict[str, float]] = field(default_factory=list)  # each `step` with its scores


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in `folder`, by step. The newest two are kept."""

    folder: Path

    def latest(self) -> int:
        """The newest checkpoint's step, or 0 if there is none. Raises if that checkpoint is damaged."""
        for step in reversed(self.steps()):
            if not any((path := self.path(step)).iterdir()):
                path.rmdir()
            elif changed := _changed(path, _PARTS):
                raise _damaged(changed)
            else:
                return step
        return 0

    def save(self, progress: Progress, model: nn.Module, optimizer: Optimizer, writing: bool) -> None:
        """Every process must call this, to give its shards. Only the first is `writing`."""
        weights = gather_weights(model)
        optimizer_state = sharding.get_optimizer_state_dict(model, optimizer, options=_GATHER)
        if not writing:
            return
        with saving(self.path(progress.global_step)) as draft:
            # A tied weight has two names in a state dict, and is stored under the first.
            tensors = chain(model.named_parameters(), model.named_buffers())
            distinct = {name: weights[name].contiguous() for name, _ in tensors if name in weights}
            save_file(distinct, draft / _WEIGHTS)
            _write_rest(draft, progress, optimizer_state, _parameter_names(model, optimizer))
        for step in self.steps()[:-_KEPT]:
            shutil.rmtree(self.path(step))

    def keep(self, step: int, kept: Path) -> None:
        """Copies that checkpoint, without its weights, to the new folder `kept`, for an extension."""
        kept.mkdir()
        _copy_without_weights(self.path(step), kept)

    def reopen(self, run: RunFolder, step: int, recovered: Progress | None) -> None:
        """Makes a checkpoint of the `run` that finished at `step`, from its model and what `keep` copied.

        If that is gone, the progress is `recovered`, and the optimizer has no state.
        """
        with saving(self.path(step)) as draft:
            shutil.copyfile(run.weights_file(), draft / _WEIGHTS)
            if recovered:
                _write_rest(draft, recovered, {"state": {}, "param_groups": []}, [])
                return
            changed = _changed(kept := run.last_step, (_PROGRESS, _OPTIMIZER))
            if changed or json.loads((kept / _PROGRESS).read_bytes())["global_step"] != step:
                raise Damaged(changed or kept, f"remove {kept} to extend the run with a new optimizer state")
            _copy_without_weights(kept, draft)

    def restore(self, step: int, model: nn.Module, optimizer: Optimizer) -> Progress:
        """Loads the checkpoint of `step` into `model` and `optimizer`. Every process must call this."""
        path = self.path(step)
        weights: dict[str, Any] = load_file(path / _WEIGHTS)
        if any(name not in weights or weights[name].shape != x.shape for name, x in model.named_parameters()):
            raise _damaged(path / _WEIGHTS)
        # `full_state_dict` shards whole tensors, and fails on an optimizer without state, such as DeltaGD.
        # `strict` would ask for a tied weight's second name.
        options = sharding.StateDictOptions(full_state_dict=isinstance(model, FSDPModule), strict=False)
        sharding.set_model_state_dict(model, weights, options=options)
        del weights
        optimizer_state = _read_optimizer(path / _OPTIMIZER, _parameter_names(model, optimizer))
        if not optimizer_state["param_groups"]:  # from `reopen`
            return self.progress(step)
        # While it shards, torch raises a KeyError for a stored setting that the optimizer lacks, such as the
        # scheduler's `initial_lr`. So the groups get their settings first.
        for group, stored in zip(optimizer.param_groups, optimizer_state["param_groups"], strict=True):
            group.update({key: value for key, value in stored.items() if key != "params"})
        sharding.set_optimizer_state_dict(model, optimizer, optimizer_state, options=options)
        return self.progress(step)

    def progress(self, step: int | None = None) -> Progress:
        """By default the newest. This reads one small file and changes nothing, so the run may be going."""
        step = max(self.steps(), default=0) if step is None else step
        with reading(file := self.path(step) / _PROGRESS):
            stored = json.loads(file.read_bytes())
            if stored["global_step"] != step or any(entry["step"] > step for entry in stored["log_history"]):
                raise ValueError
            return Progress(**{each.name: stored.get(each.name, []) for each in fields(Progress)})

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        endings = (path.name.removeprefix("checkpoint-") for path in self.folder.glob("checkpoint-*"))
        return sorted(int(ending) for ending in endings if ending.isdecimal())


def gather_weights(model: nn.Module) -> dict[str, Any]:
    """The model's whole state dict on the CPU. Every process must call this, and only the first gets it."""
    return sharding.get_model_state_dict(model, options=_GATHER)


def write_checksums(folder: Path) -> None:
    listed = checksums(folder / name for name in _PARTS if (folder / name).exists())
    (folder / _CHECKSUMS).write_text(json.dumps(listed, indent=2) + "\n", "utf-8")


def _changed(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of these files that differs from its checksum."""
    try:
        listed = json.loads((folder / _CHECKSUMS).read_bytes())
        return first_changed(folder, {name: listed[name] for name in names})
    except UNREADABLE:
        return folder / _CHECKSUMS


def _copy_without_weights(source: Path, target: Path) -> None:
    for name in (_PROGRESS, _OPTIMIZER):
        shutil.copyfile(source / name, target / name)
    write_checksums(target)


def _parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """In the optimizer's order. torch's state dicts name the parameters, and our file numbers them."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _write_rest(folder: Path, progress: Progress, state: dict[str, Any], names: list[str]) -> None:
    """All but the weights. An optimizer's tensor has a key such as "3.exp_avg", and its groups are JSON."""
    numbers = {name: number for number, name in enumerate(names)}
    tensors = {
        f"{numbers[name]}.{slot}": tensor.contiguous()
        for name, slots in state["state"].items()
        for slot, tensor in slots.items()
    }
    groups = [group | {"params": [numbers[x] for x in group["params"]]} for group in state["param_groups"]]
    save_file(tensors, folder / _OPTIMIZER, metadata={"groups": json.dumps(groups)})
    (folder / _PROGRESS).write_text(json.dumps(asdict(progress)), "utf-8")
    write_checksums(folder)


def _read_optimizer(file: Path, names: list[str]) -> dict[str, Any]:
    state: dict[str, dict[str, Tensor]] = {}
    with reading(file), safe_open(file, "pt") as stored:
        groups = json.loads(stored.metadata()["groups"])
        for key in stored.keys():  # noqa: SIM118
            number, slot = key.split(".", 1)
            # The optimizer keeps the tensor that it is given, which must not be a map of the file.
            state.setdefault(names[int(number)], {})[slot] = stored.get_tensor(key).clone()
    groups = [{**group, "params": [names[number] for number in group["params"]]} for group in groups]
    return {"state": state, "param_groups": groups}


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        raise _damaged(file) from None


def _damaged(file: Path) -> InputError:
    remedy = "remove that folder to resume from an earlier step"
    return InputError(f"{file.parent} is damaged ({file.name} is not as it was written); {remedy}")
