"""How a trained memory is stored: in a file of its own that names its base, or within the whole model."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from fastweights.common.checks import check_format
from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import ADAPTER_FILE, UNREADABLE, Damaged, check_finished
from fastweights.common.terminal import escaped
from fastweights.models.config import write_shim
from fastweights.pretrained.adapter.slots import slots_of
from fastweights.pretrained.identity import tensors_digest

# What a memory reads: its heads' own keys and values, the input of its block's attention, or the embeddings.
Source = Literal["attention", "block", "embeddings"]
WHITENING_FILE = "memory_slots.safetensors"
_FORMAT_VERSION = 3


class AdapterSettings(TypedDict):
    """The arguments of `attach_memory`, as the file stores them."""

    source: Source
    layers: list[int]
    window: int | None
    memory: dict[str, Any]  # further arguments of `NeuralMemory` or `HeadMemory`
    dim: NotRequired[int]  # for the sources "block" and "embeddings"
    # The rest are for the source "attention". A head whose size or capacity is 0 has no memory or no pairs.
    shape: NotRequired[list[int]]  # the query heads, the key heads, and a head's size
    key_sizes: NotRequired[list[list[int]]]  # for each of `layers`, of each query head's memory
    capacities: NotRequired[list[list[int]]]  # for each of `layers`, of each key head's `KeptPairs`
    reach: NotRequired[int]
    patience: NotRequired[int]


def _settings(about: dict[str, Any], owner: str) -> AdapterSettings:
    """Today's settings, from the record that any release wrote in either format."""
    check_format(about["format_version"], _FORMAT_VERSION, owner)
    settings = about["settings"]
    if "source" not in settings:  # Version 1.
        return settings | {"source": "block", "memory": {"convolution_size": 4} | settings["memory"]}
    if settings["source"] == "attention":
        return {"capacities": [[]] * len(settings["layers"]), "reach": 0, "patience": 8} | settings
    return settings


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
        about = {"format_version": _FORMAT_VERSION, "model": self.base._asdict(), "settings": self.settings}
        about["tensors"] = tensors_digest(tensors)
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / ADAPTER_FILE, save(tensors, {"fastweights": json.dumps(about, default=int)}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (file := folder / ADAPTER_FILE).is_file():
            if not folder.exists():
                raise InputError(f"{escaped(folder)} does not exist; check the path")
            check_finished(folder)
            remedy = "give a folder that convert or save_memory wrote"
            remedy = "load it with AutoModelForCausalLM" if holds_whole(folder) else remedy
            raise InputError(f"{escaped(folder)} holds no {ADAPTER_FILE}; {remedy}")
        try:
            with safe_open(file, "pt") as stored:
                about = json.loads(stored.metadata()["fastweights"])
                tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            settings = _settings(about, escaped(file))
            if about["tensors"] != tensors_digest(tensors):
                raise ValueError("its tensors do not match their hash")
            base = BaseIdentity(**{name: str(x) for name, x in about["model"].items()})
            return cls(base, settings, tensors)
        except InputError:
            raise
        except UNREADABLE:
            raise Damaged(file, "restore it from a copy") from None


def holds_adapter(folder: Path) -> bool:
    """Whether `folder` has a memory's file, and no whole model. A run that has not finished is refused."""
    check_finished(folder)
    return (folder / ADAPTER_FILE).is_file() and not (folder / "config.json").exists()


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
        settings = _settings(about, "this model's memory")
        base_class: Any = CONFIG_MAPPING[about["base_type"]]
        read = base_class.from_dict(fields | {"model_type": about["base_type"]}, **kwargs)
        base = read[0] if isinstance(read, tuple) else read
        shown: dict[str, Any] = dict(auto_map=config_dict.get("auto_map", {}), name_or_path=base.name_or_path)
        # trl loads the class of this name if transformers has it. The base's would leave the memory out.
        config = cls(dtype=base.dtype, architectures=["ModelWithMemoryLoader"], **shown)
        config.parts = base, settings, about.get("slots")
        return (config, read[1]) if isinstance(read, tuple) else config

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. Loading through the shim calls this, and saving would then copy our source."""


AutoConfig.register(WholeConfig.model_type, WholeConfig)


def holds_whole(folder: Path) -> bool:
    """Whether `save_pretrained` wrote a model with a memory there."""
    try:
        return json.loads((folder / "config.json").read_bytes())["model_type"] == WholeConfig.model_type
    except (*UNREADABLE, NotADirectoryError):
        return False


def save_whole(
    settings: AdapterSettings, model: PreTrainedModel, method: Any, save_directory: Any, **options: Any
) -> None:
    """Stands in for `method`, the model's `save_pretrained`, which writes the branches among the weights."""
    if options.get("push_to_hub"):
        raise ValueError("save the model first, and then upload its folder; or call its push_to_hub")
    method(save_directory, **options)
    file = Path(save_directory, "config.json")  # There is none after `add_adapter`, as that is saved alone.
    if not (model.should_save_on_this_rank(options.get("is_main_process", True)) and file.exists()):
        return
    config = json.loads(file.read_bytes())
    about = {"format_version": _FORMAT_VERSION, "base_type": config["model_type"], "settings": settings}
    if slots := slots_of(model):
        about["slots"] = slots.capacity
        # It is from the weights that the base had when the slots were added.
        whitening = {name: x.cpu() for name, x in slots.whitening._asdict().items()}
        write_whole(file.with_name(WHITENING_FILE), save(whitening))
        if not file.with_name("tokenizer_config.json").exists():  # The caller may have saved its own.
            slots.tokenizer.save_pretrained(save_directory)
    classes = {"AutoConfig": "WholeConfig", "AutoModelForCausalLM": "ModelWithMemoryLoader"}
    auto_map = write_shim(save_directory, "fastweights.pretrained.adapter", classes)
    config |= {"model_type": WholeConfig.model_type, WholeConfig.model_type: about, "auto_map": auto_map}
    write_whole(file, json.dumps(config, indent=2, default=int).encode())
