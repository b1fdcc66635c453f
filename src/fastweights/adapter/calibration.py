"""Fitting a new branch to the sizes of a pretrained model's activations."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.adapter.branch import MemoryBranch, attention_input
from fastweights.pretrained.anatomy import attention_modules
from fastweights.pretrained.devices import running_device
from fastweights.pretrained.loading import position_limit, vocabulary_size

_ROWS, _TOKENS = 8, 32
# The branch's scale over the residual stream's. At 1, recall had not begun where at 5 it was learned.
_GAIN = 5.0


@torch.no_grad()
def calibrate(model: PreTrainedModel, branches: list[MemoryBranch]) -> None:
    """Centres and scales each branch's input, and scales its output, by one pass over random tokens.

    Activations share a large common part, which would make all keys alike. And the residual stream grows
    with depth, so that a gate would need thousands of steps to matter.
    """
    shape = (_ROWS, min(_TOKENS, position_limit(model) or _TOKENS))
    ids = torch.randint(vocabulary_size(model), shape, generator=torch.Generator().manual_seed(0))
    attention, inputs = attention_modules(model), {}
    blocks = list(attention)

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[module] = attention_input(args, kwargs)

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        # `output_hidden_states` would leave hooks on the model for good, which cannot be pickled.
        for module in (*blocks, *attention.values()):
            undo.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        model.eval().base_model(ids.to(running_device(model.get_input_embeddings())), use_cache=False)

    for branch in branches:
        block = blocks[branch.block]
        x = F.layer_norm(_rows(inputs[attention[block]]), branch.gate.shape)
        spread = x.std(0).clamp(min=0.01)
        branch.norm.weight.copy_(1 / spread)
        branch.norm.bias.copy_(-x.mean(0) / spread)
        branch.scale.copy_(_GAIN * _rows(inputs[block]).std(0).median())


def _rows(activations: Tensor) -> Tensor:
    """Without the first position, whose activations are far larger than the others'."""
    return activations[:, 1:].flatten(0, 1).float()
