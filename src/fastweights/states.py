"""Any layer's state, or any model's cache, as one safetensors file.

A state is a tree. Its tensors are the file's tensors, and the rest is JSON in the file's metadata, where a
node that is no plain value is `[kind, content]`. Loading builds only the classes that `_CLASSES` lists.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from dataclasses import fields, is_dataclass
from importlib import import_module
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils import _pytree as pytree

from fastweights.common.checks import check_format
from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import UNREADABLE, Damaged
from fastweights.ops.state import State
from fastweights.pretrained.identity import tensors_digest

FORMAT_VERSION = 1
_KEY = "fastweights_state"
# Files hold these names and their fields' names. So a class may move, but a new field needs a default.
_CLASSES = {
    "fastweights.ops.state": ["MemoryState"],
    "fastweights.ops.continuum": ["LevelState"],
    "fastweights.ops.error_scan": ["ErrorState"],
    "fastweights.layers.attention": ["AttentionState"],
    "fastweights.layers.continuum": ["ContinuumState"],
    "fastweights.layers.error_memory": ["ErrorMemoryState"],
    "fastweights.layers.least_squares": ["LeastSquaresState"],
    "fastweights.layers.memory_state": ["NeuralMemoryState"],
    "fastweights.models.cache": ["CacheContent", "MemoryCache"],
    "fastweights.models.provenance": ["Provenance"],
    "fastweights.models.segments": ["SegmentState"],
    "fastweights.models.user_parts": ["UserState"],
    "fastweights.pretrained.adapter.attention": ["BlockState"],
    "fastweights.pretrained.adapter.calls": ["MemoryStates"],
    "fastweights.pretrained.adapter.slots": ["Stream", "Streams"],
    "fastweights.pretrained.kept": ["Table"],
    "fastweights.pretrained.sliding": ["Ages", "Window"],
    "fastweights.pretrained.slots.table": ["Slots"],
    "transformers.cache_utils": [
        "DynamicCache",
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
    ],
}
_MODULES = {name: module for module, names in _CLASSES.items() for name in names}


def save_state(state: Any, file: str | PathLike[str]) -> None:
    """Saves a layer's state or a model's cache, or tuples, lists and dicts of them and of plain values.

    The file is replaced whole or not at all. A new one is its owner's alone, as it holds what was read.
    """
    tensors: dict[str, Tensor] = {}
    names: dict[Tensor, str] = {}  # by identity, so a tensor that several fields share is stored once

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value not in names:
                names[value] = name = str(len(names))
                tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return ["tensor", names[value]]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return ["array", encode(torch.from_numpy(value.copy()))]
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in (tuple, list):
            return [type(value).__name__, list(map(encode, value))]
        if type(value) in (dict, OrderedDict, defaultdict, Counter):
            return ["dict", list(map(encode, value.items()))]
        if isinstance(value, torch.dtype | torch.device):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if isinstance(value, pytree.TreeSpec):
            return ["tree", encode(pytree.tree_unflatten([0] * value.num_leaves, value))]
        if isinstance(value, type):
            return ["class", _name(value)]
        return [_name(type(value)), {name: encode(part) for name, part in _parts(value).items()}]

    tree = json.dumps(encode(state))
    about = {"format_version": FORMAT_VERSION, "tree": tree, "checksum": _checksum(tree, tensors)}
    write_whole(Path(file), save(tensors, {_KEY: json.dumps(about)}), private=True)


def load_state(file: str | PathLike[str], device: torch.device | str = "cpu") -> Any:
    """What `save_state` saved, on `device`, and without its autograd graph."""
    tree, tensors = _read(Path(file))

    def decode(node: Any, device: torch.device) -> Any:
        match node:
            case ["tensor", name]:
                return tensors[name].to(device)
            case ["array", tensor]:
                return decode(tensor, torch.device("cpu")).numpy()
            case ["tuple" | "list" | "dict" as kind, items]:
                return {"tuple": tuple, "list": list, "dict": dict}[kind](decode(x, device) for x in items)
            case ["dtype", name] if isinstance(dtype := vars(torch)[name], torch.dtype):
                return dtype
            case ["device", _]:
                return device
            case ["tree", example]:
                return pytree.tree_structure(decode(example, device))
            case ["class", name]:
                return _class(name)
            case [name, parts]:
                moves_itself = issubclass(cls := _class(name), State)  # and may leave parts on the CPU
                place = torch.device("cpu") if moves_itself else device
                built = _build(cls, {key: decode(part, place) for key, part in parts.items()})
                return built.to(device) if place != device else built
        return node

    try:
        return decode(json.loads(tree), torch.device(device))
    except UNREADABLE as error:
        raise InputError(f"this release cannot build the state in {file}; upgrade fastweights") from error


def _read(file: Path) -> tuple[str, dict[str, Tensor]]:
    file.open("rb").close()  # safetensors' own errors name neither the file nor the cause.
    try:
        with safe_open(file, "pt") as stored:
            if _KEY not in (stored.metadata() or {}):
                raise InputError(f"{file} holds no state; give a file that save_state wrote")
            about = json.loads(stored.metadata()[_KEY])
            check_format(about["format_version"], FORMAT_VERSION, str(file))
            # A copy is aligned like a computed tensor, so it gives the same bits. It also outlives the file.
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
        if about["checksum"] != _checksum(about["tree"], tensors):
            raise ValueError("the checksum differs")
    except InputError:
        raise
    except UNREADABLE:
        raise Damaged(file, "restore it from a copy") from None
    return about["tree"], tensors


def _checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    return tensors_digest({tree: torch.empty(0, dtype=torch.uint8), **tensors})


def _class(name: str) -> Any:
    return getattr(import_module(_MODULES[name]), name)


def _name(cls: type) -> str:
    if cls.__name__ not in _MODULES or _class(cls.__name__) is not cls:
        raise ValueError(
            f"a {cls.__name__} cannot be saved; give states, caches, tensors, numeric arrays and plain "
            "values, alone or in tuples, lists and dicts"
        )
    return cls.__name__


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, State):
        value = value._map(lambda x: x)  # This settles any tokens or pairs that wait in it.
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else vars(value)


def _build(cls: Any, parts: dict[str, Any]) -> Any:
    if is_dataclass(cls) or issubclass(cls, tuple):
        return cls(**parts)
    # A cache's constructor runs, so an attribute that a later transformers adds gets its first value.
    built = cls(**{name: parts[name] for name in signature(cls).parameters if name in parts})
    vars(built).update(parts)
    return built
