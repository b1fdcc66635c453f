"""Adding a trainable Titans memory to a pretrained model, and saving and loading it apart from that model.

The model keeps its class and its code. Each chosen attention module gets a `MemoryBranch` as a submodule, and
a forward hook that adds the branch's output to its own. One more hook, `PrepareCall`, tells the branches of
each call's padding, documents and cache.
"""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.adapter.branch import BRANCH, MemoryBranch, add_memory, calibrate, check_passes_keywords
from fastweights.adapter.inputs import PrepareCall
from fastweights.adapter.peft import (
    base_is_trainable,
    base_modules,
    branch_in_use,
    share_with_adapters,
    unwrapped,
)
from fastweights.common.checks import check_sizes
from fastweights.common.errors import InputError, first_line
from fastweights.common.files import write_whole
from fastweights.common.terminal import escaped
from fastweights.models.offloading import weights_loaded
from fastweights.ops.state import state_dtype
from fastweights.pretrained.anatomy import (
    attention_implementation,
    attention_modules,
    chosen_blocks,
    has_recurrent_layers,
    loaded_parameters,
    position_limit,
    running_device,
)
from fastweights.pretrained.identity import tensors_digest, weights_digest

_FORMAT_VERSION = 1
_FILE = "memory_adapter.safetensors"
# The attribute of the base model that holds its `_AdapterSettings`, and so marks it as having a memory.
_SETTINGS = "_memory_settings"

Model = TypeVar("Model", bound=nn.Module)


class _AdapterSettings(TypedDict):
    """The arguments of `attach_memory`, as the file stores them."""

    layers: list[int]
    window: int | None
    dim: int
    memory: dict[str, int]  # further arguments of `NeuralMemory`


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
        model: a causal model laid out like Llama, Qwen3, Gemma 3 or GPT-2, or a `PeftModel` around one.
        layers: the indices of the blocks that get a memory; −1 is the last. By default, the last block and
            every fourth before it.
        window: cuts the text into segments of this many tokens. Attention stays within a segment, whose
            positions start at 0, and only the memory carries anything to the next. So a text of any length
            fits in a cache of fixed size.
        dim, heads, depth, chunk_size: as in `NeuralMemory`. Linear layers lead from the model's width to
            `dim` and back.
        freeze: freezes the base model's weights. What peft has made trainable stays so.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        >>> ids = torch.tensor([[72, 105, 33]])
        >>> before = model(ids).logits
        >>> torch.equal(fw.attach_memory(model)(ids).logits, before)
        True
        >>> all("memory_branch" in name for name, p in model.named_parameters() if p.requires_grad)
        True
    """
    base = unwrapped(model)
    blocks = range(len(attention_modules(base)))
    settings: _AdapterSettings = {
        "layers": chosen_blocks(blocks[::-4] if layers is None else layers, len(blocks)),
        "window": window,
        "dim": dim,
        "memory": {"heads": heads, "depth": depth, "chunk_size": chunk_size},
    }
    branches = _make_branches(base, settings)
    check_passes_keywords(base)
    calibrate(base, branches)
    return _attach(model, settings, branches, freeze)


def save_memory(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the memory that `attach_memory` added to one file in `folder`, without the base model."""
    if not hasattr(base := unwrapped(model), _SETTINGS):
        raise ValueError("this model has no attached memory; call attach_memory first")
    if base_is_trainable(base):
        warnings.warn("the base is not frozen; save it too, as this memory loads into no other", stacklevel=2)
    holders = (getattr(module, BRANCH, None) for module in attention_modules(base).values())
    tensors = _tensors([branch_in_use(holder) for holder in holders if holder is not None])
    about = {
        "format_version": _FORMAT_VERSION,
        "model": {"name": base.name_or_path, "weights": _base_digest(base)},
        "settings": getattr(base, _SETTINGS),
        "tensors": tensors_digest(tensors),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_whole(Path(folder) / _FILE, save(tensors, {"fastweights": json.dumps(about)}))


def load_memory(model: Model, folder: str | os.PathLike[str], *, freeze: bool = True) -> Model:
    """Attaches what `save_memory` wrote to the same base model, in place, and returns the model."""
    file, base = Path(folder) / _FILE, unwrapped(model)
    if not file.is_file():
        raise InputError(f"{escaped(folder)} holds no {_FILE}; give a folder that save_memory wrote")
    try:
        with safe_open(file, "pt") as stored:
            about = json.loads(stored.metadata()["fastweights"])
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        if about["format_version"] > _FORMAT_VERSION:
            raise InputError(f"{escaped(file)} has a newer format; upgrade fastweights")
        if about["tensors"] != tensors_digest(tensors):
            raise ValueError("its tensors do not match their hash")
        name, weights, settings = about["model"]["name"], about["model"]["weights"], about["settings"]
    except InputError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{escaped(file)} is damaged ({escaped(first_line(error))}); restore it from a copy"
        ) from None
    # In files from older releases, the base's hash covers peft's adapters too.
    if weights != _base_digest(base) and not (
        hasattr(base, "peft_config") and weights == _base_digest(base, with_adapters=True)
    ):
        raise InputError(
            f"{escaped(file)} belongs to another base model; load it into {escaped(name or 'its own')}, "
            "with the weights that it had when the memory was saved"
        )
    branches = _make_branches(base, settings)
    for branch in branches:
        branch.load_state_dict({name: tensors[f"{branch.block}.{name}"] for name in branch.state_dict()})
    return _attach(model, settings, branches, freeze)


def _make_branches(model: PreTrainedModel, settings: _AdapterSettings) -> list[MemoryBranch]:
    """New branches, not yet attached. The settings are checked here, before the model is changed."""
    if hasattr(model, _SETTINGS):
        raise ValueError("this model already has an attached memory; start from a fresh copy of the base")
    check_sizes(dim=settings["dim"])
    attention, config = list(attention_modules(model).values()), model.config.get_text_config()
    if (window := settings["window"]) is not None:
        check_sizes(2, window=window)
        if has_recurrent_layers(model):
            raise ValueError(
                f"a window cannot hold the recurrent layers of this {config.model_type} model; leave it out"
            )
        limits = [n for n in (position_limit(model), getattr(config, "sliding_window", None)) if n]
        if limits and window > min(limits):
            raise ValueError(f"window must be at most the {min(limits)} tokens that this model sees")
        if attention_implementation(model) not in ("sdpa", "eager"):
            raise ValueError('a window needs the model loaded with attn_implementation="sdpa" or "eager"')
    return [
        MemoryBranch(block, config.hidden_size, settings["dim"], settings["memory"])
        # A branch is float32 even in a half-precision model, where small training steps would vanish.
        .to(running_device(attention[block]), state_dtype(model.dtype))
        .train(model.training)
        for block in settings["layers"]
    ]


def _attach(model: Model, settings: _AdapterSettings, branches: list[MemoryBranch], freeze: bool) -> Model:
    base, has_adapters = unwrapped(model), hasattr(model, "peft_config")
    if freeze and not has_adapters:  # peft has frozen the base already.
        base.requires_grad_(False)
    attention = list(attention_modules(base).values())
    for branch in branches:
        attention[branch.block].add_module(BRANCH, branch)
        attention[branch.block].register_forward_hook(add_memory, with_kwargs=True)
    if has_adapters:
        share_with_adapters(model, [attention[branch.block] for branch in branches])
    base.base_model.register_forward_pre_hook(PrepareCall(settings["window"]), with_kwargs=True)
    setattr(base, _SETTINGS, settings)
    return model


def _tensors(branches: list[MemoryBranch]) -> dict[str, Tensor]:
    """Copies of the branches' weights on the CPU, named like "3.down.weight" for block 3."""
    tensors = {}
    for branch in branches:
        with weights_loaded(branch):
            for name, x in branch.state_dict().items():
                tensors[f"{branch.block}.{name}"] = x.to(
                    "cpu", memory_format=torch.contiguous_format, copy=True
                )
    return tensors


def _base_digest(model: PreTrainedModel, with_adapters: bool = False) -> str:
    return weights_digest(loaded_parameters(base_modules(model, with_adapters)))
