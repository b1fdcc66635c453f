"""A `NeuralMemory` that sits beside one attention module: the sources "block" and "embeddings".

    x ─┬─ attention ──────────────────────────────────────────┬─ + ─ y
       └─ norm ─ down ─ `NeuralMemory` ─ up ─ × scale · gate ─┘

`MemoryBranch` is the lower path. With the source "embeddings", it starts from the tokens' embeddings in place
of x. Those are the same in any context and at any place, so exact recall is quicker to learn from them.

A window cuts the text into segments, between which only the memory carries anything. With segments of 4, a
text's positions become 0 1 2 3 0 1 2 3 0 1, and a token attends back to the latest 0.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

from fastweights.common.errors import InputError
from fastweights.layers import NeuralMemory
from fastweights.models.provenance import Identity
from fastweights.ops.layout import token_ages
from fastweights.pretrained import anatomy
from fastweights.pretrained.adapter import calls
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, Branch, BranchTrace, Call, MemoryInputs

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
    """A forward hook on attention, which adds its branch's output."""
    read = calls.call_branch(attention, _hidden_states(args, kwargs), calls.inputs_of(kwargs))
    return output + read if isinstance(output, Tensor) else (output[0] + read, *output[1:])


def _hidden_states(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def prepare_segments(
    window: int | None, reads_embeddings: bool, identity: Identity, model: Any, args: Any, kwargs: Any
) -> tuple[tuple[()], dict[str, Any]]:
    """The forward pre-hook. It keeps attention within a document and a segment, by its positions and mask."""

    def new_layers() -> list[Any]:
        layers = DynamicCache(config=model.config).layers
        return [DynamicSlidingWindowLayer(window) for _ in layers] if window else layers

    arguments = calls.by_name(model.forward, args, kwargs)
    call = Call(model, arguments, identity, new_layers)
    is_packed = bool(call.starts.any())
    if is_packed and anatomy.has_recurrent_layers(model):
        raise ValueError("recurrent layers do not keep packed documents apart; give each document a row")
    # Only with both of these can a later call tell where the cache's documents end.
    if is_packed and not (window and arguments.get("position_ids") is not None):
        if arguments.get("use_cache") or call.given_cache is not None:
            raise ValueError("a cache would mix the packed documents; give use_cache=False, or a row to each")
        arguments["use_cache"], call.cache = False, None

    inputs, tokens = call.memory_inputs(), call.tokens
    if reads_embeddings:
        embeddings = tokens if tokens.is_floating_point() else model.get_input_embeddings()(tokens)
        inputs = replace(inputs, embeddings=embeddings)
    if window:
        arguments |= _within_segments(call, window, model.dtype)
    elif is_packed:
        arguments |= _within_documents(call, anatomy.attention_implementation(model))
    return (), arguments | {INPUTS_KEYWORD: inputs}


def _within_segments(call: Call, window: int, dtype: torch.dtype) -> dict[str, Any]:
    """A token at position p of its segment sees itself and the p real tokens before it."""
    time, positions = call.real.shape[1], call.positions
    if positions is None:
        positions = (call.history.cumsum(1)[:, -time:] - 1).clamp(min=0)
    if call.starts.any():
        positions = torch.where(call.starts.cumsum(1) > 0, _places_in_documents(call), positions)
    positions = positions % window

    keys = call.history[:, -(time if call.cache is None else call.cache.get_mask_sizes(time, 0)[0]) :]
    count = keys.cumsum(1)
    back = count[:, -time:, None] - count[:, None, :]  # `[batch, time, keys]`
    visible = keys[:, None, :] & (back >= 0) & (back <= positions[:, :, None])
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    return {"position_ids": positions, "attention_mask": mask[:, None]}


def _within_documents(call: Call, implementation: str) -> dict[str, Any]:
    """transformers starts a document where the positions start again, if a call has no mask and no cache."""
    real = call.real
    if len(real) > 1 and "flash" in implementation:
        raise ValueError(f"{implementation} keeps packed documents apart only in a batch of one row")
    positions = _places_in_documents(call) * real  # Each token of padding becomes a document of its own.
    if ((positions[:, 1:] > 0) & ~real[:, :-1]).any():
        raise ValueError("a packed document has padding inside it; pad only before or after a document")
    return {"position_ids": positions, "attention_mask": None}


def _places_in_documents(call: Call) -> Tensor:
    """`[batch, time]`, counted from 0 at each row's first real token, and again at each of `starts`."""
    batch, time = call.real.shape
    return token_ages(call.real.new_zeros(batch, dtype=torch.long), time, call.real, call.starts)[0]


@torch.no_grad()
def calibrate(model: PreTrainedModel, branches: list[MemoryBranch], reads_embeddings: bool) -> None:
    """Checks that `model` can take the branches, and sets their `norm` and `scale` from random tokens.

    `norm` gives each feature zero mean and unit variance over tokens. A pretrained model's activations share
    a large common part, which would otherwise make all the memory's keys alike.

    `scale` follows the size of the residual stream at the branch's block. The stream grows with depth, so
    that an unscaled gate would need thousands of steps to matter.
    """
    attention, inputs, reached = anatomy.attention_modules(model), {}, set()
    blocks, embeddings = list(attention), model.get_input_embeddings()

    def send(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs | {INPUTS_KEYWORD: None}

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[module] = _hidden_states(args, kwargs)
        if INPUTS_KEYWORD in kwargs:
            reached.add(module)

    def rows(module: nn.Module) -> Tensor:
        """`[tokens, width]`, without the first position, whose activations are far above the others'."""
        return inputs[module][:, 1:].flatten(0, 1).float()

    # `output_hidden_states` would leave hooks on the model for good, which cannot be pickled.
    hooks = {model.base_model: send} | dict.fromkeys((*blocks, *attention.values()), record)
    with anatomy.trial(model, hooks):
        ids = anatomy.random_ids(model, _ROWS, _TOKENS)
        model(ids[:1, :2], use_cache=False)
        # OPT's head calls its decoder directly, and skips the hook. GPT-Neo's blocks drop unknown keywords.
        if not reached.issuperset(attention.values()):
            cause = f"this {model.config.model_type} model does not pass keywords on to its attention"
            raise InputError(f"{cause}, which the memory needs; {anatomy.USE_KNOWN}")
        model.base_model(ids, use_cache=False)
        inputs[embeddings] = embeddings(ids)

    for branch in branches:
        block = blocks[branch.block]
        x = F.layer_norm(rows(embeddings if reads_embeddings else attention[block]), branch.gate.shape)
        spread = x.std(0).clamp(min=0.01)
        branch.norm.weight.copy_(1 / spread)
        branch.norm.bias.copy_(-x.mean(0) / spread)
        branch.scale.copy_(_GAIN * rows(block).std(0).median())
