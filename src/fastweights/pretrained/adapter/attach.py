"""Adding a trainable Titans memory to a pretrained model, and saving and loading it apart from that model.

The model keeps its class and its code. Each chosen attention module gets a `MemoryBranch` as a submodule, and
a forward hook that adds the branch's output to its own. One more hook, `PrepareCall`, tells the branches of
each call's padding, documents and cache.
"""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from fastweights.common.checks import check_choice, check_sizes
from fastweights.common.errors import InputError
from fastweights.common.integrity import ADAPTER_FILE
from fastweights.common.terminal import escaped
from fastweights.models.offloading import weights_loaded
from fastweights.ops.state import state_dtype
from fastweights.pretrained.adapter.branch import (
    BRANCH,
    MemoryBranch,
    Source,
    add_memory,
    calibrate,
    check_passes_keywords,
)
from fastweights.pretrained.adapter.file import AdapterSettings, BaseIdentity, StoredMemory
from fastweights.pretrained.adapter.inputs import PrepareCall
from fastweights.pretrained.adapter.peft import (
    base_is_trainable,
    base_modules,
    branch_in_use,
    share_with_adapters,
    unwrapped,
)
from fastweights.pretrained.anatomy import (
    attention_implementation,
    attention_modules,
    chosen_blocks,
    has_recurrent_layers,
    loaded_parameters,
    position_limit,
    running_device,
)
from fastweights.pretrained.identity import weights_digest

# The attribute of the base model that holds its `AdapterSettings`, and so marks it as having a memory.
_SETTINGS = "_memory_settings"

Model = TypeVar("Model", bound=nn.Module)


def attach_memory(
    model: Model,
    layers: Sequence[int] | None = None,
    *,
    window: int | None = None,
    dim: int = 128,
    heads: int = 4,
    depth: int = 1,
    chunk_size: int = 64,
    convolution_size: int = 4,
    source: Source = "block",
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
        dim, heads, depth, chunk_size, convolution_size: as in `NeuralMemory`. Linear layers lead from the
            model's width to `dim` and back.
        source: what each memory reads: the input of its "block"'s attention, or the tokens' "embeddings".
            Those are the same at any place in a segment, which suits values that must come back exactly.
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
    settings: AdapterSettings = {
        "layers": chosen_blocks(blocks[::-4] if layers is None else layers, len(blocks)),
        "window": window,
        "dim": dim,
        "memory": dict(heads=heads, depth=depth, chunk_size=chunk_size, convolution_size=convolution_size),
        "source": source,
    }
    branches = _make_branches(base, settings)
    check_passes_keywords(base)
    calibrate(base, branches, source)
    return _attach(model, settings, branches, freeze)


def save_memory(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the memory that `attach_memory` added to one file in `folder`, without the base model."""
    if not hasattr(base := unwrapped(model), _SETTINGS):
        raise ValueError("this model has no attached memory; call attach_memory first")
    if base_is_trainable(base):
        warnings.warn("the base is not frozen; save it too, as this memory loads into no other", stacklevel=2)
    stored_form(base, BaseIdentity(base.name_or_path, base_digest(base))).write(Path(folder))


def load_memory(model: Model, folder: str | os.PathLike[str], *, freeze: bool = True) -> Model:
    """Attaches a saved memory to the same base model, in place, and returns the model.

    `folder` is from `save_memory`, or from `fastweights train --base`.
    """
    stored, base = StoredMemory.read(Path(folder)), unwrapped(model)
    # In files from older releases, the base's hash covers peft's adapters too.
    if stored.base.weights != base_digest(base) and not (
        hasattr(base, "peft_config") and stored.base.weights == base_digest(base, with_adapters=True)
    ):
        raise InputError(
            f"{escaped(Path(folder, ADAPTER_FILE))} belongs to another base model; load it into "
            f"{escaped(stored.base.name or 'its own')}, "
            "with the weights that it had when the memory was saved"
        )
    return attach_stored(model, stored, freeze)


def attach_stored(model: Model, stored: StoredMemory, freeze: bool = True) -> Model:
    """`load_memory`, for a caller that has checked that `model` is the right base."""
    branches = _make_branches(unwrapped(model), stored.settings)
    for branch in branches:
        names = branch.state_dict()
        branch.load_state_dict({name: stored.tensors[f"{branch.block}.{name}"] for name in names})
    return _attach(model, stored.settings, branches, freeze)


def stored_form(model: PreTrainedModel, identity: BaseIdentity) -> StoredMemory:
    """The attached memory, with copies of its weights on the CPU."""
    tensors = {}
    for branch in branches_of(model):
        with weights_loaded(branch):
            for name, x in branch.state_dict().items():
                tensors[f"{branch.block}.{name}"] = x.to(
                    "cpu", memory_format=torch.contiguous_format, copy=True
                )
    return StoredMemory(identity, settings_of(model), tensors)


def settings_of(model: PreTrainedModel) -> AdapterSettings:
    return getattr(model, _SETTINGS)


def branches_of(model: PreTrainedModel) -> list[MemoryBranch]:
    """The branches that run, from the first block to the last."""
    holders = (getattr(module, BRANCH, None) for module in attention_modules(model).values())
    return [branch_in_use(holder) for holder in holders if holder is not None]


def base_digest(model: PreTrainedModel, with_adapters: bool = False) -> str:
    return weights_digest(loaded_parameters(base_modules(model, with_adapters)))


def _make_branches(model: PreTrainedModel, settings: AdapterSettings) -> list[MemoryBranch]:
    """New branches, not yet attached. The settings are checked here, before the model is changed."""
    if hasattr(model, _SETTINGS):
        raise ValueError("this model already has an attached memory; start from a fresh copy of the base")
    check_sizes(dim=settings["dim"])
    check_choice("source", settings["source"], Source)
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


def _attach(model: Model, settings: AdapterSettings, branches: list[MemoryBranch], freeze: bool) -> Model:
    base, has_adapters = unwrapped(model), hasattr(model, "peft_config")
    if freeze and not has_adapters:  # peft has frozen the base already.
        base.requires_grad_(False)
    attention = list(attention_modules(base).values())
    for branch in branches:
        attention[branch.block].add_module(BRANCH, branch)
        attention[branch.block].register_forward_hook(add_memory, with_kwargs=True)
    if has_adapters:
        share_with_adapters(model, [attention[branch.block] for branch in branches])
    prepare = PrepareCall(settings["window"], settings["source"])
    base.base_model.register_forward_pre_hook(prepare, with_kwargs=True)
    setattr(base, _SETTINGS, settings)
    return model
