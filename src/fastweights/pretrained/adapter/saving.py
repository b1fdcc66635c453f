"""Saving a memory, and loading one: into a given base, into the base that it names, or with its model."""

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
from fastweights.common.integrity import ADAPTER_FILE, UNREADABLE, Damaged
from fastweights.common.terminal import escaped
from fastweights.models.offloading import weights_loaded
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.pretrained.adapter.attach import (
    Model,
    add_branches,
    attach,
    branches_of,
    check_has_no_memory,
    has_memory,
    make_branches,
    settings_of,
)
from fastweights.pretrained.adapter.file import (
    WHITENING_FILE,
    BaseIdentity,
    StoredMemory,
    WholeConfig,
    holds_adapter,
)
from fastweights.pretrained.adapter.peft import base_modules, unwrapped
from fastweights.pretrained.adapter.slots import ModelSlots, add_slots, make_slots
from fastweights.pretrained.anatomy import loaded_parameters
from fastweights.pretrained.identity import at_commit, commit_of, weights_digest
from fastweights.pretrained.loading import load_named, load_pretrained, tokenizer_for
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
    stored, base = StoredMemory.read(Path(folder)), unwrapped(model)
    if not _has_weights(base, stored.base.weights):
        raise InputError(
            f"{escaped(Path(folder, ADAPTER_FILE))} belongs to another base model; load it into "
            f"{escaped(stored.base.name or 'its own')}, "
            "with the weights that it had when the memory was saved"
        )
    added = make_slots(base, stored.settings, slots, tokenizer)
    attach_stored(model, stored, freeze, str(Path(folder).resolve()))
    add_slots(base, added)
    return model


def attach_stored(model: Model, stored: StoredMemory, freeze: bool = True, origin: str = "") -> Model:
    """`attach` for a stored memory. The caller has checked that `model` is the right base."""
    base = unwrapped(model)
    # A model that was saved whole has its branches already.
    if has_branches := has_memory(base) and settings_of(base) == stored.settings:
        branches, base._memory_origin = branches_of(base), origin
    else:
        check_has_no_memory(base)
        branches = make_branches(base, stored.settings)
    for branch in branches:
        branch.load_state_dict(
            {name: stored.tensors[f"{branch.block}.{name}"] for name in branch.state_dict()}
        )
    return model if has_branches else attach(model, stored.settings, branches, freeze, origin)


def load_adapted(
    folder: Path, name: str | None, device: str, dtype: str, code: UserCode, flag: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, BaseIdentity]:
    """The memory in `folder` on its base, and the base's tokenizer.

    The base is where the file says, unless it is given a `name`. `flag` is the option for that, if any.
    """
    code.arguments_for(None)  # refuses any
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds a peft adapter too; load both in Python, with load_memory")
    stored = StoredMemory.read(folder)
    identity = stored.base if name is None else stored.base._replace(name=name)
    remedy = f"give its base with {flag}" if flag else "put its base back"
    if not identity.name or (Path(identity.name).is_absolute() and not Path(identity.name).is_dir()):
        raise InputError(f"the base of {folder} is not at {identity.name!r}; {remedy}")
    base, tokenizer = load_named(at_commit(identity.name, identity.commit), device, dtype)
    if not _has_weights(base, identity.weights, is_unchanged=True):
        raise InputError(f"the memory in {folder} is not for the weights of {identity.name}; {remedy}")
    try:
        return attach_stored(base, stored, origin=str(folder.resolve())), tokenizer, identity
    except (*UNREADABLE, RuntimeError):  # No hash covers the settings.
        raise Damaged(folder / ADAPTER_FILE, "restore it from a copy") from None


def load_with_any_memory(
    name: str, tokenizer: PreTrainedTokenizerBase | None, device: str, dtype: str, code: UserCode = NO_CODE
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`load_pretrained`, where `name` may also be a memory's folder."""
    if not (Path(name, ADAPTER_FILE).is_file() and holds_adapter(Path(name))):
        return load_pretrained(name, tokenizer, device, dtype, code)
    model, own, _ = load_adapted(Path(name), None, device, dtype, code, flag=None)
    return model, own if tokenizer is None else tokenizer_for(model, tokenizer)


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
            add_branches(model, make_branches(model, settings))

        # With the branches in place, transformers loads, shards and places their weights like any others.
        members = {"__init__": build, "__module__": base_class.__module__}
        loading: Any = type(base_class.__name__, (base_class,), members)
        kwargs.pop("trust_remote_code", None)
        loaded = loading.from_pretrained(folder, *args, config=base_config, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.__class__ = base_class
        attach(model, settings, branches_of(model), freeze=True, origin=model.name_or_path)
        if slots:
            download = {name: kwargs[name] for name in _DOWNLOAD_OPTIONS if name in kwargs}
            tokenizer = tokenizer_for(model, None, **download)
            whitening = Whitening(**load_file(str(cached_file(folder, WHITENING_FILE, **download))))
            add_slots(model, ModelSlots(slots, tokenizer, settings["window"], whitening))
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, like `WholeConfig.register_for_auto_class`."""


AutoModelForCausalLM.register(WholeConfig, ModelWithMemoryLoader)


def identify_base(name: str, model: PreTrainedModel) -> BaseIdentity:
    """Of a `model` that was loaded from `name`, in any type."""
    return BaseIdentity(name, _digest(_as_saved(name)), commit_of(name, model))


def _has_weights(model: PreTrainedModel, digest: str, is_unchanged: bool = False) -> bool:
    """Whether `model` has the weights of this `digest`, or those rounded to half precision.

    `is_unchanged` promises that it is as it was loaded.
    """
    if (own := _digest(model)) == digest:
        return True
    # In files from older releases, the digest covers peft's adapters too.
    if hasattr(model, "peft_config") and weights_digest(loaded_parameters(model.modules())) == digest:
        return True
    if model.dtype.itemsize >= 4 or not model.name_or_path:
        return False
    try:
        saved = _as_saved(model.name_or_path)
    except (OSError, ValueError):
        return False
    return _digest(saved) == digest and (is_unchanged or _digest(saved.to(model.dtype)) == own)


def _as_saved(name: str) -> Any:
    """A base in the type that it was saved in."""
    return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True)


def _digest(model: PreTrainedModel) -> str:
    return weights_digest(loaded_parameters(base_modules(model)))
