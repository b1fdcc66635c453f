"""Saving a memory, and loading one: into its base, or as part of a model that was saved whole."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from fastweights.common.errors import InputError
from fastweights.common.integrity import ADAPTER_FILE
from fastweights.common.terminal import escaped
from fastweights.models.offloading import weights_loaded
from fastweights.pretrained.adapter import attach
from fastweights.pretrained.adapter.attach import Model, branches_of, has_memory, make_branches, settings_of
from fastweights.pretrained.adapter.file import WHITENING_FILE, BaseIdentity, StoredMemory, WholeConfig
from fastweights.pretrained.adapter.peft import base_modules, unwrapped
from fastweights.pretrained.adapter.slots import add_slots
from fastweights.pretrained.anatomy import loaded_parameters
from fastweights.pretrained.identity import commit_of, weights_digest
from fastweights.pretrained.loading import safe_model, tokenizer_for
from fastweights.pretrained.slots.table import Whitening

_DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def save_memory(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the memory that `attach_memory` added to one file in `folder`, without the base model."""
    if not has_memory(base := unwrapped(model)):
        raise ValueError("this model has no attached memory; call attach_memory first")
    if any(p.requires_grad for module in base_modules(base) for p in module.parameters(recurse=False)):
        warnings.warn("the base is not frozen; save it too, as this memory loads into no other", stacklevel=2)
    stored_form(base, BaseIdentity(base.name_or_path, _digest(base))).write(Path(folder))


def stored_form(model: PreTrainedModel, identity: BaseIdentity) -> StoredMemory:
    """The attached memory, with copies of its weights on the CPU."""
    tensors = {}
    for branch in branches_of(model):
        with weights_loaded(branch):
            for name, x in branch.state_dict(prefix=f"{branch.block}.").items():
                tensors[name] = x.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return StoredMemory(identity, settings_of(model), tensors)


def load_memory(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    slots: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    freeze: bool = True,
) -> Model:
    """Attaches a saved memory to the same base model, in place, and returns the model.

    `folder` is from `fastweights convert`, `fastweights train --base` or `save_memory`. The other
    arguments are as in `attach_memory`.
    """
    stored = StoredMemory.read(folder := Path(folder))
    if not has_weights(unwrapped(model), stored.base.weights):
        raise InputError(
            f"{escaped(folder / ADAPTER_FILE)} belongs to another base model; load it into "
            f"{escaped(stored.base.name or 'its own')}, with the weights that it had when it was saved"
        )
    return attach_stored(model, stored, str(folder.resolve()), freeze, slots=slots, tokenizer=tokenizer)


def attach_stored(
    model: Model, stored: StoredMemory, origin: str = "", freeze: bool = True, **slots: Any
) -> Model:
    """`load_memory`, once the caller has checked the base. `slots` are the arguments of `add_slots`."""
    base = unwrapped(model)
    # A model that was saved whole has its branches already.
    if not (has_branches := has_memory(base) and settings_of(base) == stored.settings):
        attach.check_has_no_memory(base)
    branches = branches_of(base) if has_branches else make_branches(base, stored.settings)
    add_slots(base, stored.settings, **slots)
    for branch in branches:
        tensors = {name: stored.tensors[f"{branch.block}.{name}"] for name in branch.state_dict()}
        branch.load_state_dict(tensors)
    base._memory_origin = origin
    return model if has_branches else attach.attach(model, stored.settings, branches, freeze)


class ModelWithMemoryLoader:
    """What the Auto classes take for the class of a model that was saved whole, with its memory."""

    config_class = WholeConfig

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, config: WholeConfig, **kwargs: Any) -> Any:
        """The model in its base's own class, with the memory attached."""
        base_config, settings, slots = config.parts
        base_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(base_config)]

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            base_class.__init__(model, *args, **kwargs)
            attach.add_branches(model, make_branches(model, settings))

        # With the branches in place, transformers loads, shards and places their weights like any others.
        members = {"__init__": build, "__module__": base_class.__module__}
        loading: Any = type(base_class.__name__, (base_class,), members)
        kwargs.pop("trust_remote_code", None)
        loaded = loading.from_pretrained(folder, *args, config=base_config, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.__class__ = base_class
        attach.attach(model, settings, branches_of(model), freeze=True)
        model._memory_origin = model.name_or_path
        if slots:
            download = {name: kwargs[name] for name in _DOWNLOAD_OPTIONS if name in kwargs}
            whitening = Whitening(**load_file(str(cached_file(folder, WHITENING_FILE, **download))))
            add_slots(model, settings, slots, tokenizer_for(model, None, **download), whitening)
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, like `WholeConfig.register_for_auto_class`."""


AutoModelForCausalLM.register(WholeConfig, ModelWithMemoryLoader)


def identify_base(name: str, model: PreTrainedModel) -> BaseIdentity:
    """Of a `model` that was loaded from `name`. The digest is of its weights in their saved type."""
    return BaseIdentity(name, _digest(safe_model(name)), commit_of(name, model))


def has_weights(model: PreTrainedModel, digest: str, is_unchanged: bool = False) -> bool:
    """Whether `model` has these weights, or those in half precision. It `is_unchanged` if just loaded."""
    if (own := _digest(model)) == digest:
        return True
    # In files from older releases, the digest covers peft's adapters too.
    if hasattr(model, "peft_config") and weights_digest(loaded_parameters(model.modules())) == digest:
        return True
    if model.dtype.itemsize >= 4 or not model.name_or_path:
        return False
    try:
        saved = safe_model(model.name_or_path)
    except (OSError, ValueError):
        return False
    return _digest(saved) == digest and (is_unchanged or _digest(saved.to(model.dtype)) == own)


def _digest(model: PreTrainedModel) -> str:
    return weights_digest(loaded_parameters(base_modules(model)))
