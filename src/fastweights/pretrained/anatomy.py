"""What we need to know about a transformers model of any family: its parts, its limits and its devices.

transformers has no common interface to a model's blocks. They are found as the `ModuleList` that has
`num_hidden_layers` entries, and their parts by the names that the well-known families use.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fastweights.common.errors import InputError
from fastweights.models.base import CausalLM
from fastweights.models.offloading import own_weights_loaded

# Paths within a block. The first that exists is taken.
_ATTENTION = ("self_attn", "attn", "attention", "linear_attn")
_MLP_OUTPUT = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2")
_ATTENTION_OUTPUT = ("self_attn.o_proj", "linear_attn.out_proj")
USE_KNOWN = "use one that is laid out like Llama, Qwen3, Gemma 3 or GPT-2"


# The blocks and their parts.


def attention_modules(model: PreTrainedModel) -> dict[nn.Module, nn.Module]:
    """Maps each block, in order, to its attention module, which may be linear attention."""
    return _in_each_block(model, "attention", _ATTENTION, _ATTENTION)


def learning_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The linear layer that a reader writes to in each block: the last layer of its MLP.

    In a mixture of experts, each expert sees only a few of a chunk's tokens. Such a block learns in its
    attention's output projection instead.
    """
    return list(_in_each_block(model, "a dense MLP or experts", _MLP_OUTPUT, _ATTENTION_OUTPUT).values())


def _in_each_block(
    model: PreTrainedModel, part: str, paths: Sequence[str], paths_with_experts: Sequence[str]
) -> dict[nn.Module, nn.Module]:
    """Maps each block to its submodule at the first of `paths` that it has. `part` names it in an error."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")

    def find(block: nn.Module) -> nn.Module | None:
        parts = dict(block.named_modules())
        own = paths_with_experts if "mlp.experts" in parts else paths
        return next((parts[path] for path in own if path in parts), None)

    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    # The decoder is searched first, as a vision tower may have the same number of blocks.
    for blocks in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(blocks, nn.ModuleList) and len(blocks) == count:
            found = {block: module for block in blocks if (module := find(block)) is not None}
            if len(found) == count:
                return found
    raise InputError(f"cannot find {part} in each block of this {model.config.model_type} model; {USE_KNOWN}")


def chosen_blocks(layers: Sequence[int], count: int) -> list[int]:
    """A caller's `layers` as sorted indices into `count` blocks. As in a list, −1 is the last block."""
    if not isinstance(layers, Sequence) or not layers or not all(i in range(-count, count) for i in layers):
        raise InputError(f"layers is {layers!r}; list some of the blocks 0 to {count - 1}")
    return sorted({int(i) % count for i in layers})


# Sizes and limits.


def vocabulary_size(model: PreTrainedModel) -> int:
    """The number of token embeddings, which may differ from the tokenizer's length."""
    embeddings: Any = model.get_input_embeddings()
    return len(embeddings.weight)


def position_limit(model: PreTrainedModel) -> int | None:
    """The most tokens that `model` can see at once. Titans, Hope and sliding models have no limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 and not sliding_window(model) else None


def short_text_limit(model: PreTrainedModel) -> int | None:
    """`position_limit`, or less for "longrope", which rotates a longer text in another way."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return (is_long and rope.get("original_max_position_embeddings")) or position_limit(model)


def sliding_window(model: nn.Module) -> int | None:
    """The window, if `adapter.attention.slide` has made the model's attention slide."""
    return getattr(model, "_sliding_window", None)


# How a model is called.


def cache_argument(model: PreTrainedModel) -> str | None:
    """The name under which `model` takes and returns a standard cache, or None if it has none."""
    if isinstance(model, CausalLM):
        return "cache"
    # transformers has no public way to tell which families, such as xLSTM, have a cache of their own kind.
    if not getattr(model, "_supports_default_dynamic_cache", lambda: False)():
        return None
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def takes_logits_to_keep(model: nn.Module) -> bool:
    """Whether `model` can be told to compute the logits of its last few positions only."""
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def has_recurrent_layers(model: Any) -> bool:
    """Whether some layers carry a state from token to token, as Mamba's do. No attention mask cuts it."""
    # `Cache.is_linear` would miss the layers that hold both a recurrent state and attention's keys.
    layers = DynamicCache(config=model.config).layers
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)


def attention_implementation(model: PreTrainedModel) -> str:
    """The language model's attention: "sdpa", "eager" and so on. transformers has only a public setter."""
    return model.config.get_text_config()._attn_implementation


# Where the weights are. A `device_map` may have offloaded some, which are then on the meta device.


def running_device(module: nn.Module) -> torch.device:
    """Where `module` computes. The weights of an offloaded module are there only during a call."""
    return next(loaded_parameters(module.modules())).device


def loaded_parameters(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Each module's own parameters, with their values. Offloaded ones are fetched, a module at a time."""
    for module in modules:
        with own_weights_loaded(module):
            parameters = list(module.parameters(recurse=False))
        check_loaded(parameters)
        yield from parameters


def weight_sharing_copy(model: PreTrainedModel, frozen: bool = True, without: nn.Module | None = None) -> Any:
    """A copy of the model's modules that shares its tensors, in evaluation mode and `without` one of them.

    It takes almost no memory, and hooks or modes that are set on it do not reach the original. If it is
    `frozen`, a backward pass computes nothing for its weights.
    """
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for own in model.parameters():
        # A quantized weight is of a class of its own, so it is shared as it is.
        replaced = frozen and own.requires_grad
        shared[id(own)] = nn.Parameter(own.detach(), requires_grad=False) if replaced else own
    return copy.deepcopy(model, shared | {id(without): None}).eval()


def check_loaded(parameters: Iterable[Tensor]) -> None:
    if any(parameter.is_meta for parameter in parameters):
        raise InputError("some of the model's weights are on the meta device; load them first")


# Trial runs.


@contextmanager
def trial(model: PreTrainedModel, pre_hooks: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Evaluation mode without gradients, and a forward pre-hook on some modules. All is undone afterwards."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for module, hook in pre_hooks.items():
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        model.eval()
        yield


def random_ids(model: PreTrainedModel, rows: int, time: int, repeated: bool = False) -> Tensor:
    """`[rows, time]`, or fewer if the model has fewer positions. If `repeated`, the two halves are alike."""
    shape = (rows, min(time, short_text_limit(model) or time) // (1 + repeated))
    ids = torch.randint(vocabulary_size(model), shape, generator=torch.Generator().manual_seed(0))
    return ids.repeat(1, 1 + repeated).to(running_device(model.get_input_embeddings()))
