"""Adding a trainable Titans memory to a pretrained model.

The model keeps its class and its code. Each chosen attention module gets a `Branch` as a submodule, which
hooks call. Hooks and stand-ins for methods are never closures, so that the model can be pickled.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Annotated, Any, TypeVar

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.checks import Size, Within, check
from fastweights.memories import MEMORIES
from fastweights.models.provenance import Identity
from fastweights.ops.state import state_dtype
from fastweights.pretrained import anatomy
from fastweights.pretrained.adapter import attention as in_heads
from fastweights.pretrained.adapter.branch import MemoryBranch, add_memory, calibrate, prepare_segments
from fastweights.pretrained.adapter.calls import BRANCH, Branch
from fastweights.pretrained.adapter.file import AdapterSettings, Source, save_whole
from fastweights.pretrained.adapter.peft import branch_in_use, share_with_adapters, unwrapped
from fastweights.pretrained.adapter.slots import add_slots, forward_with_slots, record_pass
from fastweights.pretrained.kept import PATIENCE

DEFAULT_WINDOW = 256
_ALIGNING_ROWS, _ALIGNING_TOKENS = 8, 128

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
    check_has_no_memory(base)
    check(Source | None, source=source)
    check(Size | None, key_size=key_size)
    check(bool | None, momentum=momentum, decay=decay)
    of_heads = _named(key_size=key_size, rule=rule, momentum=momentum, decay=decay)
    of_block = _named(dim=dim, heads=heads, convolution_size=convolution_size)
    source = source or ("attention" if of_heads else "block" if of_block else None)
    if unused := of_block if source == "attention" else of_heads:
        raise ValueError(f"the source {source!r} has no use for {', '.join(unused)}; leave that out")
    blocks, seen = range(len(anatomy.attention_modules(base))), []
    if source in (None, "attention"):
        # In a text that repeats, even random tokens show which keys a head looks for.
        ids = anatomy.random_ids(base, _ALIGNING_ROWS, _ALIGNING_TOKENS, repeated=True)
        seen = in_heads.inspect_heads(base, ids, required=source is not None)
    if layers is None:
        layers = blocks[len(blocks) // 2 :] if seen else blocks[::-4]
    layers, memory = anatomy.chosen_blocks(layers, len(blocks)), dict(depth=depth, chunk_size=chunk_size)

    if seen:
        query_heads, _, size = seen[0].shape
        key_sizes = dict.fromkeys(layers, [of_heads.pop("key_size", size)] * query_heads)
        if window is None:
            window = min(DEFAULT_WINDOW, anatomy.position_limit(base) or DEFAULT_WINDOW)
        settings = head_settings(seen[0].shape, key_sizes, window, memory | of_heads)
        branches = make_branches(base, settings)
        for branch in branches:
            branch.align(in_heads.FarAttention(seen[branch.block], 1, _ALIGNING_TOKENS).drawn_pairs())
    else:
        source, dim = source or "block", of_block.pop("dim", 128)
        memory = dict(heads=4, convolution_size=4) | memory | of_block
        settings = AdapterSettings(source=source, layers=layers, window=window, dim=dim, memory=memory)
        branches = make_branches(base, settings)
        calibrate(base, branches, source == "embeddings")
    add_slots(base, settings, slots, tokenizer)
    return attach(model, settings, branches, freeze)


def _named(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def head_settings(
    shape: Sequence[int], key_sizes: Mapping[int, list[int]], window: int, memory: dict[str, Any]
) -> AdapterSettings:
    """For the source "attention", without kept pairs. `key_sizes` has a list for each block with a branch."""
    momentum = memory.get("rule") in MEMORIES  # Some of those are defined with it.
    return AdapterSettings(
        source="attention",
        layers=sorted(key_sizes),
        window=window,
        memory=dict(rule="delta", depth=1, chunk_size=64, momentum=momentum, decay=True) | memory,
        shape=list(shape),
        key_sizes=[key_sizes[block] for block in sorted(key_sizes)],
        capacities=[[]] * len(key_sizes),
        reach=0,
        patience=PATIENCE,
    )


def make_branches(model: PreTrainedModel, settings: AdapterSettings) -> list[Any]:
    """New branches, not yet attached. The settings are checked here, before the model is changed."""
    attention, config = list(anatomy.attention_modules(model).values()), model.config.get_text_config()
    layers, window, options = settings["layers"], settings["window"], settings["memory"]
    check(Source, source=settings["source"])
    slides = settings["source"] == "attention"
    if window is not None:
        check(Annotated[int, Within(2)], window=window)
        if anatomy.has_recurrent_layers(model):
            raise ValueError("a window cannot hold the recurrent layers of this model; leave it out")
        limits = [anatomy.position_limit(model), None if slides else getattr(config, "sliding_window", None)]
        if window > (most := min(filter(None, limits), default=window)):
            raise ValueError(f"window must be at most the {most} tokens that this model sees")
        if not slides and anatomy.attention_implementation(model) not in ("sdpa", "eager"):
            raise ValueError('a window needs the model loaded with attn_implementation="sdpa" or "eager"')
    branches: list[Branch]
    if slides:
        branches = [in_heads.HeadBranch(block, settings) for block in layers]
    else:
        check(Size, dim=settings["dim"])
        branches = [MemoryBranch(block, config.hidden_size, settings["dim"], options) for block in layers]
    for branch in branches:
        # A branch is float32 even in a half-precision model, where small training steps would vanish.
        branch.to(state_dtype(model.dtype)).train(model.training)
        if not next(branch.parameters()).is_meta:  # `from_pretrained` builds there, and places all later.
            branch.to(anatomy.running_device(attention[branch.block]))
    return branches


def attach(model: Model, settings: AdapterSettings, branches: Sequence[Branch], freeze: bool) -> Model:
    """Puts `branches` into `model`, with the hooks that call them."""
    base, has_adapters = unwrapped(model), hasattr(model, "peft_config")
    if freeze and not has_adapters:  # peft has frozen the base already.
        base.requires_grad_(False)
    holders = add_branches(base, branches)
    if has_adapters:
        share_with_adapters(model, holders)
    source, window = settings["source"], settings["window"]
    if source == "attention":
        assert window is not None
        in_heads.slide(base, window, reach=settings["reach"])
        base.base_model.register_forward_hook(record_pass, with_kwargs=True)
        _stand_in(base, "forward", forward_with_slots)
        _stand_in(base, "forward", in_heads.forward_in_pieces)
    else:
        for attention in holders:
            attention.register_forward_hook(add_memory, with_kwargs=True)
        prepare = partial(prepare_segments, window, source == "embeddings", Identity())
        base.base_model.register_forward_pre_hook(prepare, with_kwargs=True)
    _stand_in(base, "save_pretrained", partial(save_whole, settings))
    base._memory_settings = settings
    return model


def add_branches(model: PreTrainedModel, branches: Sequence[Branch]) -> list[nn.Module]:
    """Makes each branch a submodule of its block's attention, and returns those modules."""
    attention = list(anatomy.attention_modules(model).values())
    for branch in branches:
        attention[branch.block].add_module(BRANCH, branch.requires_grad_())
    return [attention[branch.block] for branch in branches]


def _stand_in(model: PreTrainedModel, name: str, function: Callable[..., Any]) -> None:
    """Calls `function(model, the method, ...)` in place of a method."""
    method = getattr(model, name)
    setattr(model, name, update_wrapper(partial(function, model, method), method))


def has_memory(model: nn.Module) -> bool:
    return hasattr(model, "_memory_settings")


def check_has_no_memory(model: PreTrainedModel) -> None:
    if has_memory(model):
        raise ValueError("this model already has an attached memory; start from a fresh copy of the base")


def settings_of(model: Any) -> AdapterSettings:
    return model._memory_settings


def origin_of(model: nn.Module) -> str:
    """The folder or Hugging Face name that the model's memory was loaded from, or "" for a new memory."""
    return getattr(model, "_memory_origin", "")


def branches_of(model: PreTrainedModel) -> list[Branch]:
    """The branches that run, from the first block to the last."""
    holders = (getattr(module, BRANCH, None) for module in anatomy.attention_modules(model).values())
    return [branch_in_use(holder) for holder in holders if holder is not None]
