"""The memory beside one attention module, and its place in the model's cache."""

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer

from fastweights.layers import NeuralMemory
from fastweights.layers.neural_memory import NeuralMemoryState
from fastweights.models.offloading import weights_loaded
from fastweights.pretrained.anatomy import attention_modules, position_limit, running_device, vocabulary_size

# The keyword under which a call's mask, resets and states travel down to each attention module. As an
# argument, it is still there when gradient checkpointing runs a block again.
STREAM = "fastweights_stream"
# A branch's name in its attention module.
BRANCH = "memory_branch"


class MemoryStates(DummyLayer):
    """One more layer at the end of a cache. It holds each branch's state, and follows beams."""

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, NeuralMemoryState] = {}

    @classmethod
    def of(cls, cache: Cache) -> "MemoryStates":
        if not isinstance(cache.layers[-1], cls):
            if cache.get_seq_length():
                raise ValueError(
                    "this cache was filled without the memory, by another model or by prefix tuning; "
                    "start again with an empty one"
                )
            cache.layers.append(cls())
        last: Any = cache.layers[-1]
        return last

    def reset(self) -> None:
        self.states = {}

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a memory cannot unlearn tokens; copy the cache earlier and go on from the copy")

    def batch_select_indices(self, indices: Tensor) -> None:
        self.states = {block: state.select(indices) for block, state in self.states.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if state := next(iter(self.states.values()), None):
            self.batch_select_indices(torch.arange(state._rows()).repeat_interleave(repeats))


class MemoryBranch(nn.Module):
    """y = attention(x) + scale · gate · up(memory(down(norm(x)))), with a gate that starts at zero."""

    scale: Tensor

    def __init__(self, block: int, width: int, dim: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.block = block
        self.norm = nn.LayerNorm(width)
        self.down = nn.Linear(width, dim, bias=False)
        self.memory = NeuralMemory(dim, **options)
        self.up = nn.Linear(dim, width, bias=False)
        self.gate = nn.Parameter(torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        nn.init.normal_(self.down.weight, std=width**-0.5)
        nn.init.normal_(self.up.weight, std=dim**-0.5)

    def forward(
        self, x: Tensor, mask: Tensor | None, reset: Tensor | None, carried: MemoryStates | None
    ) -> Tensor:
        """`x` and the result are `[batch, time, width]`. `carried` is brought up to date."""
        states = {} if carried is None else carried.states
        # A forward hook sees its input from before a device_map moved it.
        device = self.gate.device
        mask, reset = (None if flags is None else flags.to(device) for flags in (mask, reset))
        inputs = self.down(self.norm(x.to(device, self.gate.dtype)))
        read, state = self.memory(inputs, states.get(self.block), mask, reset)
        states[self.block] = state
        return (self.scale * self.gate * self.up(read)).to(x.dtype)


def add_memory(attention: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """A forward hook. It looks the branch up at each call, as peft may have wrapped it."""
    if STREAM not in kwargs:
        raise ValueError("this model does not pass keywords on to its attention, which the memory needs")
    branch = attention.get_submodule(BRANCH)
    offloaded = next(branch.parameters()).is_meta
    if offloaded and branch.training and torch.is_grad_enabled():
        raise ValueError("an offloaded memory cannot train; attach it after the model has its device_map")
    with weights_loaded(branch) if offloaded else nullcontext():
        read = branch(attention_input(args, kwargs), *kwargs[STREAM])
    return output + read if isinstance(output, Tensor) else (output[0] + read, *output[1:])


def attention_input(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


# MERGED: Fitting a new branch to the sizes of a pretrained model's activations.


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
