"""Adding a trainable Titans memory to a pretrained model, and saving and loading it.

The model keeps its class and its code. Each chosen attention module gets a `Branch` as a submodule, which
hooks call. One more hook, `PrepareCall`, tells the branches of each call's padding, documents and cache.
"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from fastweights.common.checks import check_choice, check_flags, check_sizes
from fastweights.common.errors import InputError
from fastweights.common.integrity import ADAPTER_FILE
from fastweights.common.terminal import escaped
from fastweights.memories import MEMORIES
from fastweights.models.offloading import weights_loaded
from fastweights.ops.state import state_dtype
from fastweights.pretrained.adapter.attention import HeadBranch, can_slide, inspect_heads, slide
from fastweights.pretrained.adapter.branch import MemoryBranch, add_memory, calibrate, check_passes_keywords
from fastweights.pretrained.adapter.calls import BRANCH, Branch, Source, random_ids
from fastweights.pretrained.adapter.file import (
    AdapterSettings,
    BaseIdentity,
    StoredMemory,
    WholeConfig,
    save_whole,
)
from fastweights.pretrained.adapter.inputs import PrepareCall
from fastweights.pretrained.adapter.peft import (
    base_is_trainable,
    base_modules,
    branch_in_use,
    share_with_adapters,
    unwrapped,
)
from fastweights.pretrained.adapter.prompts import forward_in_pieces
from fastweights.pretrained.adapter.slots import (
    SLOTS,
    WHITENING_FILE,
    ModelSlots,
    forward_with_slots,
    make_slots,
    record_pass,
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

DEFAULT_WINDOW = 256
_ALIGNING_ROWS, _ALIGNING_TOKENS = 8, 128
# The attribute of the base model that holds its `AdapterSettings`, and so marks it as having a memory.
_SETTINGS = "_memory_settings"
# The one that holds the folder or Hugging Face name that the memory was loaded from, if any.
ORIGIN = "_memory_origin"
_DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")

Model = TypeVar("Model", bound=nn.Module)


def attach_memory(
    model: Model,
    layers: Sequence[int] | None = None,
    *,
    window: int | None = None,
    source: Source | None = None,
    key_size: int | None = None,
    rule: str | None = None,
    momentum: bool | None = None,
    decay: bool | None = None,
    depth: int = 1,
    chunk_size: int = 64,
    dim: int | None = None,
    heads: int | None = None,
    convolution_size: int | None = None,
    slots: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    freeze: bool = True,
) -> Model:
    """Adds an untrained memory to attention, in place, and returns the model.

    Within the window, the logits stay as they were. `convert` also chooses the heads and trains them.

    Args:
        model: a causal model laid out like Llama, Qwen3, Gemma 3 or GPT-2, or a `PeftModel` around one.
        layers: the indices of the blocks that get a memory; −1 is the last. By default the upper half with
            the source "attention", and otherwise the last block and every fourth before it.
        window: the tokens that attention sees, so that any text fits in a cache of fixed size. With the
            source "attention" it slides, and is 256 by default. With the others, it cuts the text into
            segments, and by default there is none.
        source: what each memory reads. With "attention", each head learns its own keys and values as they
            leave the window. Otherwise a `NeuralMemory` reads the input of its "block"'s attention, or the
            tokens' "embeddings". The default is "attention", unless the model's attention cannot slide or
            you name a setting of the other two; then it is "block".
        key_size, rule, momentum, decay: for "attention". By default, keys have a head's size, and the rule
            is "delta", without momentum and with decay. The rule may also be "minibatch", or one of
            `fw.memories` by name, such as "gated-deltanet". Those have their momentum by default.
        depth, chunk_size: as in `NeuralMemory`.
        dim, heads, convolution_size: for the other sources, as in `NeuralMemory`; by default 128, 4 and 4.
            Linear layers lead from the model's width to `dim` and back.
        slots: for "attention", adds a slot memory of this many tokens, at 588 bytes each in each row of the
            cache. It needs no training, and recalls exact words from beyond the window.
        tokenizer: for the slots. By default, the one saved with the model.
        freeze: freezes the base model's weights. What peft has made trainable stays so.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        >>> ids = torch.tensor([[72, 105, 33]])
        >>> before = model(ids).logits
        >>> torch.allclose(fw.attach_memory(model)(ids).logits, before, atol=1e-4)
        True
        >>> all("memory_branch" in name for name, p in model.named_parameters() if p.requires_grad)
        True
    """
    base = unwrapped(model)
    _check_has_no_memory(base)
    of_heads = _named(key_size=key_size, rule=rule, momentum=momentum, decay=decay)
    of_block = _named(dim=dim, heads=heads, convolution_size=convolution_size)
    if source is None:
        source = "attention" if of_heads or (not of_block and can_slide(base)) else "block"
    check_choice("source", source, Source)
    if unused := of_block if source == "attention" else of_heads:
        raise ValueError(f"the source {source!r} has no use for {', '.join(unused)}; leave that out")
    blocks = range(len(attention_modules(base)))
    if layers is None:
        layers = blocks[len(blocks) // 2 :] if source == "attention" else blocks[::-4]
    layers, shared = chosen_blocks(layers, len(blocks)), dict(depth=depth, chunk_size=chunk_size)

    if source == "attention":
        # In a text that repeats, even random tokens show which keys a head looks for.
        seen = inspect_heads(base, random_ids(base, _ALIGNING_ROWS, _ALIGNING_TOKENS, repeated=True))
        query_heads, _, size = seen[0].shape
        check_sizes(key_size=(key_size := of_heads.pop("key_size", size)))
        key_sizes = {block: [key_size] * query_heads for block in layers}
        settings = head_settings(base, seen[0].shape, key_sizes, window, shared | of_heads)
        branches = make_branches(base, settings)
        for branch in branches:
            branch.align(seen[branch.block].far_attention(1, _ALIGNING_TOKENS).drawn_pairs())
    else:
        memory = dict(heads=4, convolution_size=4) | shared | of_block
        settings = dict(
            layers=layers, window=window, dim=memory.pop("dim", 128), memory=memory, source=source
        )
        branches = make_branches(base, settings)
        check_passes_keywords(base)
        calibrate(base, branches, source)
    added = make_slots(base, settings, slots, tokenizer)
    return with_slots(attach(model, settings, branches, freeze), added)


def head_settings(
    model: PreTrainedModel,
    shape: Sequence[int],
    key_sizes: Mapping[int, list[int]],
    window: int | None,
    memory: Mapping[str, Any],
) -> AdapterSettings:
    """For the source "attention". `key_sizes` has a list for each block with a memory; see `HeadBranch`."""
    check_flags(**{name: memory[name] for name in ("momentum", "decay") if name in memory})
    is_of_family = memory.get("rule") in MEMORIES  # Momentum is part of what some of those are.
    return {
        "layers": sorted(key_sizes),
        "window": min(DEFAULT_WINDOW, position_limit(model) or DEFAULT_WINDOW) if window is None else window,
        "shape": list(shape),
        "key_sizes": [key_sizes[block] for block in sorted(key_sizes)],
        "memory": dict(rule="delta", depth=1, chunk_size=64, momentum=is_of_family, decay=True)
        | dict(memory),
        "source": "attention",
    }


def _named(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def save_memory(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the memory that `attach_memory` added to one file in `folder`, without the base model."""
    if not has_memory(base := unwrapped(model)):
        raise ValueError("this model has no attached memory; call attach_memory first")
    if base_is_trainable(base):
        warnings.warn("the base is not frozen; save it too, as this memory loads into no other", stacklevel=2)
    stored_form(base, BaseIdentity(base.name_or_path, base_digest(base))).write(Path(folder))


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
    # In files from older releases, the base's hash covers peft's adapters too.
    if not (
        stored.base.weights == base_digest(base)
        or (hasattr(base, "peft_config") and stored.base.weights == base_digest(base, with_adapters=True))
        or _is_rounded_from(base, stored.base.weights)
    ):
        raise InputError(
            f"{escaped(Path(folder, ADAPTER_FILE))} belongs to another base model; load it into "
            f"{escaped(stored.base.name or 'its own')}, "
            "with the weights that it had when the memory was saved"
        )
    added = make_slots(base, stored.settings, slots, tokenizer)
    attach_stored(model, stored, freeze)
    setattr(base, ORIGIN, str(Path(folder).resolve()))
    return with_slots(model, added)


def _is_rounded_from(model: PreTrainedModel, digest: str) -> bool:
    """Whether `model` was loaded in half precision from the weights that have this `digest`."""
    if model.dtype.itemsize >= 4 or not model.name_or_path:
        return False
    try:
        saved = as_saved(model.name_or_path)
    except (OSError, ValueError):
        return False
    return base_digest(saved) == digest and base_digest(saved.to(model.dtype)) == base_digest(model)


def as_saved(name: str) -> Any:
    """A base in the type that it was saved in. Loading it in a narrower one would round it to another."""
    return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True)


def with_slots(model: Model, slots: ModelSlots | None) -> Model:
    if slots is not None:
        unwrapped(model).add_module(SLOTS, slots.train(model.training))
    return model


def attach_stored(model: Model, stored: StoredMemory, freeze: bool = True) -> Model:
    """`load_memory`, for a caller that has checked that `model` is the right base."""
    base = unwrapped(model)
    # `from_pretrained` has rebuilt the branches of a model that was saved whole.
    has_branches = getattr(base, _SETTINGS, None) == stored.settings
    if not has_branches:
        _check_has_no_memory(base)
    branches = branches_of(base) if has_branches else make_branches(base, stored.settings)
    for branch in branches:
        names = branch.state_dict()
        branch.load_state_dict({name: stored.tensors[f"{branch.block}.{name}"] for name in names})
    return model if has_branches else attach(model, stored.settings, branches, freeze)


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


def branches_of(model: PreTrainedModel) -> list[Branch]:
    """The branches that run, from the first block to the last."""
    holders = (getattr(module, BRANCH, None) for module in attention_modules(model).values())
    return [branch_in_use(holder) for holder in holders if holder is not None]


def base_digest(model: PreTrainedModel, with_adapters: bool = False) -> str:
    return weights_digest(loaded_parameters(base_modules(model, with_adapters)))


def has_memory(model: nn.Module) -> bool:
    return hasattr(model, _SETTINGS)


def _check_has_no_memory(model: PreTrainedModel) -> None:
    if has_memory(model):
        raise ValueError("this model already has an attached memory; start from a fresh copy of the base")


def make_branches(model: PreTrainedModel, settings: AdapterSettings) -> list[Any]:
    """New branches, not yet attached. The settings are checked here, before the model is changed."""
    check_choice("source", settings["source"], Source)
    attention, config = list(attention_modules(model).values()), model.config.get_text_config()
    slides, options = settings["source"] == "attention", settings["memory"]
    if (window := settings["window"]) is not None:
        check_sizes(2, window=window)
        if has_recurrent_layers(model):
            raise ValueError(
                f"a window cannot hold the recurrent layers of this {config.model_type} model; leave it out"
            )
        limits = [position_limit(model), None if slides else getattr(config, "sliding_window", None)]
        if window > (most := min(filter(None, limits), default=window)):
            raise ValueError(f"window must be at most the {most} tokens that this model sees")
        if not slides and attention_implementation(model) not in ("sdpa", "eager"):
            raise ValueError('a window needs the model loaded with attn_implementation="sdpa" or "eager"')
    branches: list[Branch]
    if slides:
        capacities = settings.get("capacities") or [[]] * len(settings["layers"])
        branches = [
            HeadBranch(block, settings["shape"], sizes, options, kept, settings.get("reach", 0))
            for block, sizes, kept in zip(settings["layers"], settings["key_sizes"], capacities, strict=True)
        ]
    else:
        check_sizes(dim=settings["dim"])
        branches = [MemoryBranch(n, config.hidden_size, settings["dim"], options) for n in settings["layers"]]
    for branch in branches:
        # A branch is float32 even in a half-precision model, where small training steps would vanish.
        branch.to(state_dtype(model.dtype)).train(model.training)
        if not next(branch.parameters()).is_meta:  # `from_pretrained` builds there, and places all later.
            branch.to(running_device(attention[branch.block]))
    return branches


def attach(model: Model, settings: AdapterSettings, branches: Sequence[Branch], freeze: bool) -> Model:
    base, has_adapters = unwrapped(model), hasattr(model, "peft_config")
    if freeze and not has_adapters:  # peft has frozen the base already.
        base.requires_grad_(False)
    attention = list(attention_modules(base).values())
    for branch in branches:
        attention[branch.block].add_module(BRANCH, branch)
    if has_adapters:
        share_with_adapters(model, [attention[branch.block] for branch in branches])
    if settings["source"] == "attention":
        assert settings["window"] is not None
        slide(base, settings["window"], reach=settings.get("reach", 0))
        base.base_model.register_forward_hook(record_pass, with_kwargs=True)
        _stand_in(base, "forward", forward_with_slots)
        _stand_in(base, "forward", forward_in_pieces)
    else:
        for branch in branches:
            attention[branch.block].register_forward_hook(add_memory, with_kwargs=True)
        prepare = PrepareCall(settings["window"], settings["source"])
        base.base_model.register_forward_pre_hook(prepare, with_kwargs=True)
    setattr(base, _SETTINGS, settings)
    _stand_in(base, "save_pretrained", partial(save_whole, settings))
    return model


def _stand_in(model: PreTrainedModel, name: str, function: Callable[..., Any]) -> None:
    """Calls `function(model, the method, ...)` in place of a method. Unlike a closure, it can be pickled."""
    method = getattr(model, name)
    setattr(model, name, update_wrapper(partial(function, model, method), method))


class ModelWithMemoryLoader:
    """What the Auto classes take for the class of a model that was saved whole, with its memory."""

    config_class = WholeConfig

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, config: WholeConfig, **kwargs: Any) -> Any:
        """The model in its base's own class, with the memory attached."""
        base_config, settings, slots = config.parts()
        base_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(base_config)]

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            base_class.__init__(model, *args, **kwargs)
            attention = list(attention_modules(model).values())
            for branch in make_branches(model, settings):
                attention[branch.block].add_module(BRANCH, branch)

        # With the branches in place, transformers loads, shards and places their weights like any others.
        members = {"__init__": build, "__module__": base_class.__module__}
        loading: Any = type(base_class.__name__, (base_class,), members)
        kwargs.pop("trust_remote_code", None)
        loaded = loading.from_pretrained(folder, *args, config=base_config, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.__class__ = base_class
        branches = branches_of(model)
        download = {name: kwargs[name] for name in _DOWNLOAD_OPTIONS if name in kwargs}
        attach(model, settings, branches, freeze=True)
        setattr(model, ORIGIN, model.name_or_path)
        if added := make_slots(model, settings, slots, None, **download):
            added.load_whitening(str(cached_file(folder, WHITENING_FILE, **download)))
        with_slots(model, added)
        for branch in branches:
            branch.requires_grad_()
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, like `WholeConfig.register_for_auto_class`."""


AutoModelForCausalLM.register(WholeConfig, ModelWithMemoryLoader)
