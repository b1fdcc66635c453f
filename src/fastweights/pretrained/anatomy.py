"""Where the parts of a transformers model are."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    PreTrainedModel,
)
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.pytorch_utils import Conv1D

from fastweights.common.errors import InputError
from fastweights.models.base import CausalLM

_ATTENTION = ("self_attn", "attn", "attention", "linear_attn")
_MLP_OUTPUT = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2")
_ATTENTION_OUTPUT = ("self_attn.o_proj", "linear_attn.out_proj")

Parts = dict[str, nn.Module]


def attention_modules(model: PreTrainedModel) -> dict[nn.Module, nn.Module]:
    """Each block, in order, and its attention, which may be linear attention."""
    return _in_each_block(model, lambda parts: _ATTENTION, "attention")


def learning_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The linear layer that a reader writes to in each block: the last of its MLP.

    An expert sees only a few of a chunk's tokens, so a block of experts learns in the last of its attention.
    """

    def paths(parts: Parts) -> tuple[str, ...]:
        return _ATTENTION_OUTPUT if "mlp.experts" in parts else _MLP_OUTPUT

    return list(_in_each_block(model, paths, "a dense MLP or experts").values())


def has_recurrent_layers(model: PreTrainedModel) -> bool:
    """Whether some layers carry a state from token to token, which no attention mask can cut."""
    layers = DynamicCache(config=model.config).layers
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)


def chosen_blocks(layers: Sequence[int], count: int) -> list[int]:
    """`layers`, checked and in order. They count from 0, or from −1 at the top."""
    if not isinstance(layers, Sequence) or not layers or not all(i in range(-count, count) for i in layers):
        raise InputError(f"layers is {layers!r}; list some of the blocks 0 to {count - 1}")
    return sorted({int(i) % count for i in layers})


def sizes(linear: Any) -> tuple[int, int]:
    """The widths of a linear layer's input and output."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def _in_each_block(
    model: PreTrainedModel, paths: Callable[[Parts], tuple[str, ...]], part: str
) -> dict[nn.Module, nn.Module]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")

    def find(block: nn.Module) -> nn.Module | None:
        parts = dict(block.named_modules())
        return next((parts[path] for path in paths(parts) if path in parts), None)

    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    # The decoder comes first, as a vision tower may have as many blocks.
    for blocks in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(blocks, nn.ModuleList) and len(blocks) == count:
            found = {block: module for block in blocks if (module := find(block)) is not None}
            if len(found) == count:
                return found
    raise InputError(
        f"cannot find {part} in each block of this {model.config.model_type} model; "
        "use one that is laid out like Llama, Qwen3, Gemma 3 or GPT-2"
    )


def vocabulary_size(model: PreTrainedModel) -> int:
    embeddings: Any = model.get_input_embeddings()
    return len(embeddings.weight)


def position_limit(model: PreTrainedModel) -> int | None:
    """The most tokens that `model` is made to see at once. Ours have no limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def cache_name(model: PreTrainedModel) -> str | None:
    """The argument that carries a cache from one piece of a text to the next, if there is one."""
    if isinstance(model, CausalLM):
        return "cache"
    # Some recurrent layers go on by single tokens only, and drop their state in silence when given more.
    if not getattr(model, "_supports_default_dynamic_cache", bool)() or any(
        isinstance(layer, LinearAttentionCacheLayerMixin)
        for layer in DynamicCache(config=model.config).layers
    ):
        return None
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


# MERGED: Where a model's weights are, and arithmetic that repeats bit for bit on a GPU.


def running_device(module: nn.Module) -> torch.device:
    """Where `module` computes. The weights of an offloaded one are there only during a call."""
    return next(loaded_parameters(module.modules())).device


def loaded_parameters(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Each module's own parameters. Offloaded ones are fetched, a module at a time."""
    for module in modules:
        with align_module_device(module):
            parameters = list(module.parameters(recurse=False))
        _check_loaded(parameters)
        yield from parameters


def check_resident(model: PreTrainedModel) -> None:
    if any(map(has_offloaded_params, model.modules())):
        raise InputError(
            "a reader cannot use an offloaded model, as its backward pass holds all the weights at once; "
            "load it with a device_map that offloads nothing to the disk or the CPU"
        )
    _check_loaded(model.parameters())


def _check_loaded(parameters: Iterable[Tensor]) -> None:
    if any(parameter.is_meta for parameter in parameters):
        raise InputError("some of the model's weights are on the meta device; load them first")
