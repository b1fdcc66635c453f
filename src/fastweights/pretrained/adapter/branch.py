"""The memory that sits beside one attention module.

    x ─┬─ attention ──────────────────────────────────────────┬─ + ─ y
       └─ norm ─ down ─ `NeuralMemory` ─ up ─ × scale · gate ─┘

`MemoryBranch` is the lower path, and the forward hook `add_memory` adds it to attention's output. Between
calls, the branches' states live in the model's own cache, as `MemoryStates`. `calibrate` sets `norm` and
`scale` to suit the pretrained model's activations.

With the source "embeddings", the lower path starts from the tokens' embeddings in place of x.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer

from fastweights.common.errors import InputError
from fastweights.layers import MemoryTrace, NeuralMemory
from fastweights.layers.neural_memory import NeuralMemoryState
from fastweights.models.offloading import weights_loaded
from fastweights.pretrained.anatomy import attention_modules, position_limit, running_device, vocabulary_size

# The keyword under which `MemoryInputs` travel from the model's call down to each attention module. Unlike
# an attribute, an argument is still there when gradient checkpointing runs a block again.
INPUTS_KEYWORD = "fastweights_stream"
# A branch's name in its attention module.
BRANCH = "memory_branch"
# What a memory reads: the input of its block's attention, or the tokens' embeddings.
Source = Literal["block", "embeddings"]

# The size of the batch of random tokens that `calibrate` measures.
_ROWS, _TOKENS = 8, 32
# `scale`, as a multiple of the residual stream's size. At 5, recall was learned before it had begun at 1.
_GAIN = 5.0


class MemoryStates(DummyLayer):
    """An extra layer at the end of a transformers cache, which holds each branch's state by block.

    A cache passes on every selection of rows to its layers, so the states follow a beam search.
    """

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, NeuralMemoryState] = {}

    @classmethod
    def of(cls, cache: Cache) -> "MemoryStates":
        """The states in `cache`. An empty cache gets the extra layer here."""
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
            self.batch_select_indices(torch.arange(len(state.memory.position)).repeat_interleave(repeats))


@dataclass(frozen=True, eq=False)
class BranchTrace(MemoryTrace):
    """`energy` `[batch, time, 1]` is the mean square of what the branch added, over the residual stream's."""

    energy: Tensor


@dataclass(frozen=True, eq=False)
class MemoryInputs:
    """What every branch needs from a call to the model, and where it leaves its results, by block.

    `before` and `after` are apart, so that a checkpointed block runs again from the same state. This is no
    tuple, as a `device_map` would hand each block a copy of its dicts.
    """

    before: Mapping[int, NeuralMemoryState]
    after: dict[int, NeuralMemoryState]
    traces: dict[int, MemoryTrace] | None = None  # None if nobody wants them
    mask: Tensor | None = None  # `[batch, time]`, False at padding
    reset: Tensor | None = None  # `[batch, time]`, True where a packed document starts
    embeddings: Tensor | None = None  # `[batch, time, width]`, if they are the source


class MemoryBranch(nn.Module):
    """scale · gate · up(memory(down(norm(x)))). The gate starts at zero, so a new branch adds nothing.

    `width` is the model's, and `dim` the memory's. `options` are further arguments of `NeuralMemory`.
    """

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
    if INPUTS_KEYWORD not in kwargs:
        raise ValueError("this call did not pass the memory's inputs on to attention; call the whole model")
    branch = attention.get_submodule(BRANCH)
    offloaded = next(branch.parameters()).is_meta
    if offloaded and branch.training and torch.is_grad_enabled():
        raise ValueError("an offloaded memory cannot train; attach it after the model has its device_map")
    with weights_loaded(branch) if offloaded else nullcontext():
        read = branch(_hidden_states(args, kwargs), kwargs[INPUTS_KEYWORD])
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

    with _trial(model, {model.base_model: send} | dict.fromkeys(attention, receive)):
        model(_random_ids(model, 1, 2), use_cache=False)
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
    with _trial(model, dict.fromkeys((*blocks, *attention.values()), record)):
        model.base_model(ids := _random_ids(model, _ROWS, _TOKENS), use_cache=False)
        inputs[embeddings] = embeddings(ids)

    for branch in branches:
        block = blocks[branch.block]
        x = F.layer_norm(rows(attention[block] if source == "block" else embeddings), branch.gate.shape)
        spread = x.std(0).clamp(min=0.01)
        branch.norm.weight.copy_(1 / spread)
        branch.norm.bias.copy_(-x.mean(0) / spread)
        branch.scale.copy_(_GAIN * rows(block).std(0).median())


@contextmanager
def _trial(model: PreTrainedModel, pre_hooks: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Evaluation mode without gradients, and a forward pre-hook on some modules. All is undone afterwards."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for module, hook in pre_hooks.items():
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        model.eval()
        yield


def _random_ids(model: PreTrainedModel, rows: int, time: int) -> Tensor:
    shape = (rows, min(time, position_limit(model) or time))
    ids = torch.randint(vocabulary_size(model), shape, generator=torch.Generator().manual_seed(0))
    return ids.to(running_device(model.get_input_embeddings()))
