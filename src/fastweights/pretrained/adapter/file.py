"""How a trained memory is stored: in a file of its own that names its base, or within the whole model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from fastweights.common.errors import InputError, first_line
from fastweights.common.files import write_whole
from fastweights.common.integrity import ADAPTER_FILE, check_finished
from fastweights.common.terminal import escaped
from fastweights.pretrained.adapter.calls import Source
from fastweights.pretrained.adapter.slots import WHITENING_FILE, slots_of
from fastweights.pretrained.identity import tensors_digest

_FORMAT_VERSION = 3
_SHIM_MODULE = "modeling_fastweights"
_SHIM = '''"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""

from fastweights.pretrained.adapter import ModelWithMemoryLoader, WholeConfig

__all__ = ["ModelWithMemoryLoader", "WholeConfig"]
'''


class AdapterSettings(TypedDict):
    """The arguments of `attach_memory`, as the file stores them."""

    layers: list[int]
    window: int | None
    dim: NotRequired[int]
    shape: NotRequired[list[int]]  # This and the next are for the source "attention"; see `HeadBranch`.
    key_sizes: NotRequired[list[list[int]]]  # for each of `layers`
    capacities: NotRequired[list[list[int]]]  # likewise, if `convert` has let heads keep pairs
    reach: NotRequired[int]
    memory: dict[str, Any]  # further arguments of the memory's layer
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
        tensors = {name: _smallest(x) for name, x in self.tensors.items()}
        about = {
            "format_version": _FORMAT_VERSION,
            "model": self.base._asdict(),
            "settings": self.settings,
            "tensors": tensors_digest(tensors),
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / ADAPTER_FILE, save(tensors, {"fastweights": json.dumps(about)}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (file := folder / ADAPTER_FILE).is_file():
            check_finished(folder)
            remedy = (
                "load it with AutoModelForCausalLM"
                if holds_whole(folder)
                else "give a folder that convert or save_memory wrote"
            )
            raise InputError(f"{escaped(folder)} holds no {ADAPTER_FILE}; {remedy}")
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


def _smallest(x: Tensor) -> Tensor:
    """`x` in bfloat16 if that loses nothing, as after `convert`."""
    return narrow if x.dtype == torch.float32 and torch.equal(narrow := x.bfloat16(), x) else x


class WholeConfig(PreTrainedConfig):
    """The `config.json` of a model that was saved with its memory: the base's own, with one more field.

    Its type is not the base's. Otherwise a program without this package would load the base alone, silently.
    """

    model_type = "fastweights_memory"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """The base's own class reads its fields, and the changes that a caller asks for."""
        fields = {name: value for name, value in config_dict.items() if name != "auto_map"}
        about = fields.pop(cls.model_type)
        if about["format_version"] > _FORMAT_VERSION:
            raise InputError("this model's memory has a newer format; upgrade fastweights")
        base_class: Any = CONFIG_MAPPING[about["base_type"]]
        read = base_class.from_dict(fields | {"model_type": about["base_type"]}, **kwargs)
        base = read[0] if isinstance(read, tuple) else read
        shown: dict[str, Any] = dict(auto_map=config_dict.get("auto_map", {}), name_or_path=base.name_or_path)
        # trl loads the class of this name if transformers has it. The base's would leave the memory out.
        config = cls(dtype=base.dtype, architectures=["ModelWithMemoryLoader"], **shown)
        config._parts = base, about["settings"], about.get("slots")
        return (config, read[1]) if isinstance(read, tuple) else config

    def parts(self) -> tuple[PreTrainedConfig, AdapterSettings, int | None]:
        """The base's config, the memory's settings, and the number of slots."""
        return self._parts

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. Loading through the shim calls this, and saving would then copy our source."""


AutoConfig.register(WholeConfig.model_type, WholeConfig)


def holds_whole(folder: Path) -> bool:
    """Whether `save_pretrained` wrote a model with a memory there."""
    config = folder / "config.json"
    return config.is_file() and f'"{WholeConfig.model_type}"'.encode() in config.read_bytes()


def save_whole(
    settings: AdapterSettings,
    model: PreTrainedModel,
    save: Callable[..., Any],
    save_directory: Any,
    **options: Any,
) -> None:
    """Stands in for `save`, the model's `save_pretrained`, which writes the branches among the weights."""
    if options.get("push_to_hub"):
        raise ValueError("save the model first, and then upload its folder; or call its push_to_hub")
    save(save_directory, **options)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return
    file = Path(save_directory, "config.json")
    if not file.exists():  # After `add_adapter`, transformers saves that adapter alone.
        return
    config = json.loads(file.read_bytes())
    about = {"format_version": _FORMAT_VERSION, "base_type": config["model_type"], "settings": settings}
    if slots := slots_of(model):
        about["slots"] = slots.capacity
        # It is from the weights that the base had when the slots were added.
        write_whole(file.with_name(WHITENING_FILE), slots.stored_whitening())
        if not file.with_name("tokenizer_config.json").exists():  # The caller may have saved its own.
            slots.tokenizer.save_pretrained(save_directory)
    classes = {"AutoConfig": "WholeConfig", "AutoModelForCausalLM": "ModelWithMemoryLoader"}
    config |= {
        "model_type": WholeConfig.model_type,
        WholeConfig.model_type: about,
        "auto_map": {auto: f"{_SHIM_MODULE}.{name}" for auto, name in classes.items()},
    }
    write_whole(file.with_name(f"{_SHIM_MODULE}.py"), _SHIM.encode())
    write_whole(file, json.dumps(config, indent=2).encode())
