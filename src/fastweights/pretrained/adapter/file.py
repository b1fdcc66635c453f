"""The file that holds a trained memory, and says which base model it belongs to."""

import json
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fastweights.common.errors import InputError, first_line
from fastweights.common.files import write_whole
from fastweights.common.integrity import ADAPTER_FILE
from fastweights.common.terminal import escaped
from fastweights.pretrained.adapter.branch import Source
from fastweights.pretrained.identity import tensors_digest

_FORMAT_VERSION = 2


class AdapterSettings(TypedDict):
    """The arguments of `attach_memory`, as the file stores them."""

    layers: list[int]
    window: int | None
    dim: int
    memory: dict[str, int]  # further arguments of `NeuralMemory`
    source: Source  # Version 1 lacks it.


class BaseIdentity(NamedTuple):
    """A base model's folder or Hugging Face name, the digest of its weights, and its hub commit if known."""

    name: str
    weights: str
    commit: str = ""


class StoredMemory(NamedTuple):
    """The file's content. The tensors are named like "3.down.weight" for block 3."""

    base: BaseIdentity
    settings: AdapterSettings
    tensors: dict[str, Tensor]

    def write(self, folder: Path) -> None:
        about = {
            "format_version": _FORMAT_VERSION,
            "model": self.base._asdict(),
            "settings": self.settings,
            "tensors": tensors_digest(self.tensors),
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / ADAPTER_FILE, save(self.tensors, {"fastweights": json.dumps(about)}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (file := folder / ADAPTER_FILE).is_file():
            raise InputError(
                f"{escaped(folder)} holds no {ADAPTER_FILE}; give a folder that save_memory wrote"
            )
        try:
            with safe_open(file, "pt") as stored:
                about = json.loads(stored.metadata()["fastweights"])
                tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            if about["format_version"] > _FORMAT_VERSION:
                raise InputError(f"{escaped(file)} has a newer format; upgrade fastweights")
            if about["tensors"] != tensors_digest(tensors):
                raise ValueError("its tensors do not match their hash")
            base = BaseIdentity(**{name: str(value) for name, value in about["model"].items()})
            return cls(base, {"source": "block"} | about["settings"], tensors)
        except InputError:
            raise
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{escaped(file)} is damaged ({escaped(first_line(error))}); restore it from a copy"
            ) from None
