"""What every kind of branch shares: the inputs that a call hands it, and its state between calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer

from fastweights.layers import MemoryTrace
from fastweights.models.offloading import weights_loaded
from fastweights.models.provenance import Provenance
from fastweights.pretrained.anatomy import running_device, short_text_limit, vocabulary_size
from fastweights.pretrained.sliding import Places

# The keyword under which `MemoryInputs` travel from the model's call down to each attention module. Unlike
# an attribute, an argument is still there when gradient checkpointing runs a block again.
INPUTS_KEYWORD = "fastweights_stream"
# A branch's name in its attention module.
BRANCH = "memory_branch"
# What a memory reads: its heads' own keys and values, the input of its block's attention, or the embeddings.
Source = Literal["attention", "block", "embeddings"]
# Among the states by block, the key of the rows' `Ages`.
STREAM = -1


class MemoryStates(DummyLayer):
    """An extra layer at the end of a transformers cache, which holds each branch's state by block.

    Where attention slides it is the only layer, and each block's state holds that block's window too.

    A cache passes on every selection of rows to its layers, so the states follow a beam search.
    """

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, Any] = {}
        self.columns = 0  # counted only where this is the cache's one layer
        self.provenance: Provenance | None = None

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
        self.states, self.columns, self.provenance = {}, 0, None

    def get_seq_length(self) -> int:
        return self.columns

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a memory cannot unlearn tokens; copy the cache earlier and go on from the copy")

    def batch_select_indices(self, indices: Tensor) -> None:
        self.states = {block: state.select(indices) for block, state in self.states.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if state := self.states.get(STREAM) or next(iter(self.states.values()), None):
            self.batch_select_indices(torch.arange(state._rows()).repeat_interleave(repeats))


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

    before: Mapping[int, Any]
    after: dict[int, Any]
    traces: dict[int, MemoryTrace] | None = None  # None if nobody wants them
    mask: Tensor | None = None  # `[batch, time]`, False at padding
    reset: Tensor | None = None  # `[batch, time]`, True where a packed document starts
    embeddings: Tensor | None = None  # `[batch, time, width]`, if they are the source
    places: Places | None = None  # where attention slides
    window: int | None = None  # the same; a caller may give another than the model's own
    observe: Callable[..., None] | None = None  # is shown each block's `attention.Seen`


class Branch(nn.Module):
    """The trainable part of one block. It is the submodule `BRANCH` of the block's attention."""

    def __init__(self, block: int) -> None:
        super().__init__()
        self.block = block

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.to(torch.bfloat16)` moves a branch, but does not round it."""

        def unless_narrower(x: Tensor) -> Tensor:
            y = fn(x)
            return x.to(y.device) if y.dtype.itemsize < 4 <= x.dtype.itemsize else y

        return super()._apply(unless_narrower, recurse)


def inputs_of(kwargs: Mapping[str, Any]) -> MemoryInputs:
    if INPUTS_KEYWORD not in kwargs:
        raise ValueError("this call did not pass the memory's inputs on to attention; call the whole model")
    return kwargs[INPUTS_KEYWORD]


def call_branch(attention: nn.Module, *arguments: Any) -> Any:
    """Calls the module's branch. It is looked up each time, as peft may have wrapped it."""
    branch = attention.get_submodule(BRANCH)
    offloaded = next(branch.parameters()).is_meta
    if offloaded and branch.training and torch.is_grad_enabled():
        raise ValueError("an offloaded memory cannot train; attach it after the model has its device_map")
    with weights_loaded(branch) if offloaded else nullcontext():
        return branch(*arguments)


# Trial runs of the base model.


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
