"""Where the parts of a transformers model are."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fastweights._errors import InputError

_ATTENTION = ("self_attn", "attn", "attention")
_MLP_OUTPUT = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2")


def attention_modules(model: PreTrainedModel) -> list[nn.Module]:
    """Each block's attention."""
    return _in_each_block(model, _ATTENTION, "attention")


def mlp_outputs(model: PreTrainedModel) -> list[nn.Module]:
    """The last linear layer of each block's MLP."""
    return _in_each_block(model, _MLP_OUTPUT, "a dense MLP")


def chosen_blocks(layers: Sequence[int], count: int) -> list[int]:
    """`layers`, checked and in order. They count from 0, or from −1 at the top."""
    if not isinstance(layers, Sequence) or not layers or not all(i in range(-count, count) for i in layers):
        raise InputError(f"layers is {layers!r}; list some of the blocks 0 to {count - 1}")
    return sorted({int(i) % count for i in layers})


def sizes(linear: Any) -> tuple[int, int]:
    """The widths of a linear layer's input and output."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def _in_each_block(model: PreTrainedModel, paths: tuple[str, ...], part: str) -> list[nn.Module]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for blocks in model.modules():
        if isinstance(blocks, nn.ModuleList) and len(blocks) == count:
            inside = [dict(block.named_modules()) for block in blocks]
            for path in paths:
                if all(path in modules for modules in inside):
                    return [modules[path] for modules in inside]
    raise InputError(
        f"cannot find {part} in each block of this {model.config.model_type} model; "
        "use one that is laid out like Llama, Qwen or GPT-2"
    )
