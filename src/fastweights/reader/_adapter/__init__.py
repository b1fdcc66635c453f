"""A trainable Titans memory beside the attention of a pretrained model."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel

from fastweights._errors import InputError, first_line
from fastweights._files import write_whole
from fastweights.models._pretrained import position_limit
from fastweights.ops._scan import check_sizes
from fastweights.ops._state import state_dtype
from fastweights.reader._adapter._branch import MemoryBranch
from fastweights.reader._adapter._calibration import calibrate
from fastweights.reader._adapter._inputs import PrepareCall
from fastweights.reader._anatomy import attention_modules, chosen_blocks
from fastweights.reader._identity import tensors_digest, weights_digest

_FORMAT_VERSION = 1
_FILE = "memory_adapter.safetensors"
_BRANCH = "memory_branch"
_SETTINGS = "_memory_settings"

Model = TypeVar("Model", bound=PreTrainedModel)


def attach_memory(
    model: Model,
    layers: Sequence[int] | None = None,
    *,
    window: int | None = None,
    dim: int = 128,
    heads: int = 4,
    depth: int = 1,
    chunk_size: int = 64,
    freeze: bool = True,
) -> Model:
    """Adds a `NeuralMemory` beside attention, in place, and returns the model. Its logits stay as they were.

    Args:
        model: a causal model of the Llama, Qwen or GPT-2 kind.
        layers: the blocks that get a memory, from 0, or from −1 at the top. None is every fourth.
        window: holds attention to segments of this many tokens, each with positions from 0. Only the memory
            crosses from one to the next, so a text of any length fits, in a cache of fixed size.
        dim, heads, depth, chunk_size: as in `NeuralMemory`. Projections lead to `dim` and back.
        freeze: leaves only the memory trainable.
    """
    blocks = range(len(attention_modules(model)))
    settings = {
        "layers": chosen_blocks(blocks[::-4] if layers is None else layers, len(blocks)),
        "window": window,
        "dim": dim,
        "memory": {"heads": heads, "depth": depth, "chunk_size": chunk_size},
    }
    calibrate(model, branches := _make_branches(model, settings))
    return _attach(model, settings, branches, freeze)


def save_memory(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Writes the memory that `attach_memory` added to one file in `folder`, without the base model."""
    if not hasattr(model, _SETTINGS):
        raise ValueError("this model has no attached memory; call attach_memory first")
    if any(parameter.requires_grad for parameter in _base_parameters(model)):
        warnings.warn("the base is not frozen; save it too, as this memory loads into no other", stacklevel=2)
    tensors = _tensors([module for module in model.modules() if isinstance(module, MemoryBranch)])
    about = {
        "format_version": _FORMAT_VERSION,
        "model": {"name": model.name_or_path, "weights": weights_digest(_base_parameters(model))},
        "settings": getattr(model, _SETTINGS),
        "tensors": tensors_digest(tensors),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_whole(Path(folder) / _FILE, save(tensors, {"fastweights": json.dumps(about)}))


def load_memory(model: Model, folder: str | os.PathLike[str], *, freeze: bool = True) -> Model:
    """Attaches what `save_memory` wrote to the same base model, in place, and returns the model."""
    file = Path(folder) / _FILE
    if not file.is_file():
        raise InputError(f"{folder} holds no {_FILE}; give a folder that save_memory wrote")
    try:
        with safe_open(file, "pt") as stored:
            about = json.loads(stored.metadata()["fastweights"])
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        if about["format_version"] > _FORMAT_VERSION:
            raise InputError(f"{file} has a newer format; upgrade fastweights")
        if about["tensors"] != tensors_digest(tensors):
            raise ValueError("its tensors do not match their hash")
        base, settings = about["model"], about["settings"]
    except InputError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({first_line(error)}); restore it from a copy") from None
    if base["weights"] != weights_digest(_base_parameters(model)):
        raise InputError(
            f"{file} belongs to another base model; load it into {base['name'] or 'its own'}, "
            "with the weights that it had when the memory was saved"
        )
    branches = _make_branches(model, settings)
    for branch in branches:
        branch.load_state_dict({name: tensors[f"{branch.block}.{name}"] for name in branch.state_dict()})
    return _attach(model, settings, branches, freeze)


def _make_branches(model: PreTrainedModel, settings: dict[str, Any]) -> list[MemoryBranch]:
    """All that can be refused is refused here, before the model is changed."""
    if hasattr(model, _SETTINGS):
        raise ValueError("this model already has an attached memory; start from a fresh copy of the base")
    check_sizes(dim=settings["dim"])
    if (window := settings["window"]) is not None:
        check_sizes(2, window=window)
        limits = [n for n in (position_limit(model), getattr(model.config, "sliding_window", None)) if n]
        if limits and window > min(limits):
            raise ValueError(f"window must be at most the {min(limits)} tokens that this model sees")
        if model.config._attn_implementation not in ("sdpa", "eager"):
            raise ValueError('a window needs the model loaded with attn_implementation="sdpa" or "eager"')
    attention, width = attention_modules(model), model.config.get_text_config().hidden_size
    return [
        MemoryBranch(block, width, settings["dim"], settings["memory"])
        # Small steps vanish in half precision.
        .to(next(attention[block].parameters()).device, state_dtype(model.dtype))
        .train(model.training)
        for block in settings["layers"]
    ]


def _attach(model: Model, settings: dict[str, Any], branches: list[MemoryBranch], freeze: bool) -> Model:
    if freeze:
        model.requires_grad_(False)
    attention = attention_modules(model)
    for branch in branches:
        attention[branch.block].add_module(_BRANCH, branch)
        attention[branch.block].register_forward_hook(branch.after_attention, with_kwargs=True)
    model.base_model.register_forward_pre_hook(PrepareCall(settings["window"]), with_kwargs=True)
    setattr(model, _SETTINGS, settings)
    return model


def _tensors(branches: list[MemoryBranch]) -> dict[str, Tensor]:
    return {
        f"{branch.block}.{name}": tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for branch in branches
        for name, tensor in branch.state_dict().items()
    }


def _base_parameters(model: PreTrainedModel) -> list[Tensor]:
    return [p for name, p in model.named_parameters() if f".{_BRANCH}." not in name]
