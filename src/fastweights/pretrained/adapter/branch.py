"""A `NeuralMemory` that sits beside one attention module: the sources "block" and "embeddings".

    x ─┬─ attention ──────────────────────────────────────────┬─ + ─ y
       └─ norm ─ down ─ `NeuralMemory` ─ up ─ × scale · gate ─┘

`MemoryBranch` is the lower path, and the forward hook `add_memory` adds it to attention's output.
`calibrate` sets `norm` and `scale` to suit the pretrained model's activations.

With the source "embeddings", the lower path starts from the tokens' embeddings in place of x.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.layers import NeuralMemory
from fastweights.pretrained.adapter.calls import (
    INPUTS_KEYWORD,
    Branch,
    BranchTrace,
    MemoryInputs,
    Source,
    call_branch,
    inputs_of,
    random_ids,
    trial,
)
from fastweights.pretrained.anatomy import attention_modules

# The size of the batch of random tokens that `calibrate` measures.
_ROWS, _TOKENS = 8, 32
# `scale`, as a multiple of the residual stream's size. At 5, recall was learned before it had begun at 1.
_GAIN = 5.0


class MemoryBranch(Branch):
    """scale · gate · up(memory(down(norm(x)))). The gate starts at zero, so a new branch adds nothing.

    `width` is the model's, and `dim` the memory's. `options` are further arguments of `NeuralMemory`.
    """

    scale: Tensor

    def __init__(self, block: int, width: int, dim: int, options: dict[str, Any]) -> None:
        super().__init__(block)
        self.norm = nn.LayerNorm(width)
        self.down = nn.Linear(width, dim, bias=False)
        self.memory = NeuralMemory(dim, **options)
        self.up = nn.Linear(dim, width, bias=False)
        self.gate = nn.Parameter(torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        nn.init.normal_(self.down.weight, std=width**-0.5)
        nn.init.normal_(self.up.weight, std=dim**-0.5)

    def forward(self, x: Tensor, inputs: MemoryInputs) -> Tensor:
        """`x` and the result are `[batch, time, width]`. The new state and the trace are left in `inputs`."""
        # A forward hook sees its input from before a device_map moved it.
        device, source = self.gate.device, x if inputs.embeddings is None else inputs.embeddings
        mask, reset = (None if flags is None else flags.to(device) for flags in (inputs.mask, inputs.reset))
        read, inputs.after[self.block], *trace = self.memory(
            self.down(self.norm(source.to(device, self.gate.dtype))),
            inputs.before.get(self.block),
            mask,
            reset,
            return_trace=inputs.traces is not None,
        )
        added = self.scale * self.gate * self.up(read)
        if inputs.traces is not None:
            energy = (added * (_GAIN / self.scale)).square().mean(-1, keepdim=True)
            inputs.traces[self.block] = BranchTrace(**vars(trace[0]), energy=energy)
        return added.to(x.dtype)


def add_memory(attention: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """A forward hook on attention. It looks the branch up at each call, as peft may have wrapped it."""
    read = call_branch(attention, _hidden_states(args, kwargs), inputs_of(kwargs))
    return output + read if isinstance(output, Tensor) else (output[0] + read, *output[1:])


def _hidden_states(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


# Trial runs of the base model, before it is changed.


def check_passes_keywords(model: PreTrainedModel) -> None:
    """Raises unless a keyword that a hook adds at `model.base_model` arrives at each attention module.

    OPT's head calls its decoder directly, and so skips the hook. GPT-Neo's blocks drop unknown keywords.
    """
    attention, reached = list(attention_modules(model).values()), set()

    def send(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, {**kwargs, INPUTS_KEYWORD: MemoryInputs({}, {})}

    def receive(module: nn.Module, args: Any, kwargs: Any) -> None:
        if INPUTS_KEYWORD in kwargs:
            reached.add(module)

    with trial(model, {model.base_model: send} | dict.fromkeys(attention, receive)):
        model(random_ids(model, 1, 2), use_cache=False)
    if len(reached) < len(attention):
        raise InputError(
            f"this {model.config.model_type} model does not pass keywords on to its attention, which the "
            "memory needs; use one that is laid out like Llama, Qwen3, Gemma 3 or GPT-2"
        )


@torch.no_grad()
def calibrate(model: PreTrainedModel, branches: list[MemoryBranch], source: Source) -> None:
    """Sets each branch's `norm` and `scale` from one pass of `model` over random tokens.

    `norm` gives each feature zero mean and unit variance over tokens. A pretrained model's activations share
    a large common part, which would otherwise make all the memory's keys alike.

    `scale` follows the size of the residual stream at the branch's block. The stream grows with depth, so
    that an unscaled gate would need thousands of steps to matter.
    """
    attention, inputs = attention_modules(model), {}
    blocks, embeddings = list(attention), model.get_input_embeddings()

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[module] = _hidden_states(args, kwargs)

    def rows(module: nn.Module) -> Tensor:
        """`[tokens, width]`, without the first position, whose activations are far above the others'."""
        return inputs[module][:, 1:].flatten(0, 1).float()

    # `output_hidden_states` would leave hooks on the model for good, which cannot be pickled.
    with trial(model, dict.fromkeys((*blocks, *attention.values()), record)):
        model.base_model(ids := random_ids(model, _ROWS, _TOKENS), use_cache=False)
        inputs[embeddings] = embeddings(ids)

    for branch in branches:
        block = blocks[branch.block]
        x = F.layer_norm(rows(attention[block] if source == "block" else embeddings), branch.gate.shape)
        spread = x.std(0).clamp(min=0.01)
        branch.norm.weight.copy_(1 / spread)
        branch.norm.bias.copy_(-x.mean(0) / spread)
        branch.scale.copy_(_GAIN * rows(block).std(0).median())
