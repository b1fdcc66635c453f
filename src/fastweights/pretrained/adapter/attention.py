"""Sliding attention inside a transformers model, and the memories of its heads: the source "attention".

An attention module keeps its own projections and norms. A hook hands it a rotation that turns nothing, and no
cache. Its config names `_attend` as its implementation, which so receives unrotated queries and keys.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError
from fastweights.layers.head_memory import HeadInputs, HeadMemory
from fastweights.memories import MEMORIES
from fastweights.ops.layout import zero_padding
from fastweights.ops.state import State
from fastweights.pretrained import sliding
from fastweights.pretrained.adapter.calls import (
    BRANCH,
    INPUTS_KEYWORD,
    Branch,
    BranchTrace,
    MemoryInputs,
    call_branch,
    inputs_of,
    random_ids,
    trial,
)
from fastweights.pretrained.adapter.inputs import PrepareCall
from fastweights.pretrained.anatomy import attention_modules, has_recurrent_layers
from fastweights.pretrained.kept import KeptPairs, Scoring

RULES = ("delta", "minibatch", *MEMORIES)
_IMPLEMENTATION = _TURNS = "fastweights_sliding"
_TRIAL_TOKENS = 16
# A rough share of the residual stream's energy for what all of one block's heads add to it.
_BLOCK_ENERGY = 0.01
# The memories' gates see no lower share of the sink. float16 holds nothing smaller.
_LEAST_LOG_SHARE = math.log(1e-7)


@dataclass(frozen=True, eq=False)
class BlockState(State):
    window: sliding.Window
    memories: tuple[Any, ...]  # the states of the branch's `memories`, and then of its `kept`


@dataclass(frozen=True, eq=False)
class HeadTrace(BranchTrace):
    """It has a column for each head with a memory. Its `energy` is an estimate."""


class Seen(NamedTuple):
    """One block's attention, as `MemoryInputs.observe` is shown it. `attended.output` is without memories."""

    block: int
    q: Tensor
    pairs: Tensor
    rotate: sliding.Rotation
    scale: float
    own_window: int | None  # the base's, in this block
    attended: sliding.Attended

    @property
    def shape(self) -> tuple[int, int, int]:
        """The query heads, the key heads, and a head's size."""
        return self.q.shape[2], self.pairs.shape[2] // 2, self.q.shape[3]

    def far_attention(self, window: int, count: int) -> "FarAttention":
        """For about `count` queries of each row. The call must have had a window that spans its text."""
        (time, heads), device = self.q.shape[1:3], self.q.device
        k = self.pairs.chunk(2, 2)[0].repeat_interleave(2 * heads // self.pairs.shape[2], 2)
        places = torch.arange(window + 1, time, max(1, (time - window) // count), device=device)
        q, keys = self.rotate(self.q[:, places], places), torch.arange(time, device=device)
        scores = torch.einsum("bqhd,bkhd->bqhk", q, self.rotate(k, slice(time))).float()
        distance = places[:, None, None] - keys
        seen = (distance >= 0) & (distance < (self.own_window or time))
        is_far = seen & (distance >= window) & (keys > 0)
        shares = (scores * self.scale).masked_fill_(~seen, -torch.inf).softmax(-1).mul_(is_far)
        return FarAttention(self.q[:, places], self.pairs, places, shares, is_far)


class FarAttention(NamedTuple):
    """How some queries attend to the pairs beyond a window."""

    q: Tensor
    pairs: Tensor
    places: Tensor  # `[queries]`
    shares: Tensor  # `[batch, queries, heads, time]`, zero inside the window
    is_far: Tensor  # `[queries, 1, time]`

    def drawn_pairs(self) -> tuple[Tensor, ...]:
        """For `HeadMemory.align`: each query, with a pair that is drawn by its attention."""
        q, sums = self.q, self.shares.cumsum(-1)
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in self.pairs.chunk(2, 2))
        # An even spread of quantiles in place of random ones, so that the result repeats.
        quantiles = (self.places * 0.618034 % 1)[:, None, None]
        drawn = torch.searchsorted(sums, sums[..., -1:] * quantiles).expand_as(q)
        weight = sums[..., -1].clone()
        return tuple(x.flatten(0, 1) for x in (q, k.gather(1, drawn), v.gather(1, drawn), weight))

    def use(self) -> tuple[Tensor, Tensor, Tensor]:
        """For the gates of `KeptPairs`: how the queries use each pair.

        Returns the pairs `[tokens, 2 × heads × size]`, the sums of their squared attention
        `[tokens, query heads]`, and `[tokens]`, the attention that they would get if it were even.
        """
        even = (self.is_far[:, 0] / self.places[:, None]).sum(0).repeat(len(self.q))
        return self.pairs.flatten(2).flatten(0, 1), self.shares.square().sum(1).mT.flatten(0, 1), even


class HeadBranch(Branch):
    """One block's memories. `key_sizes` has a number for each query head, which is 0 if it has no memory.

    `options` are a `rule` from `RULES`, and further arguments of `HeadMemory`. `capacities` has a number for
    each key head: the pairs that it keeps, and sees from no further than `reach`.
    """

    def __init__(
        self,
        block: int,
        shape: Sequence[int],
        key_sizes: Sequence[int],
        options: Mapping[str, Any],
        capacities: Sequence[int] = (),
        reach: int = 0,
    ) -> None:
        super().__init__(block)
        check_choice("rule", rule := options["rule"], RULES)
        parts = {**options, **(MEMORIES[rule].keywords if rule in MEMORIES else {})}
        query_heads, key_heads, size = shape
        shape = query_heads, key_heads, size
        self.memories = nn.ModuleList(
            HeadMemory(heads, shape, key_size, **parts) for key_size, heads in _by_size(key_sizes)
        )
        self.kept = nn.ModuleList(
            KeptPairs(heads, shape, capacity, reach) for capacity, heads in _by_size(capacities)
        )

    def __iter__(self) -> Iterator[HeadMemory]:
        return (memory for memory in self.memories if isinstance(memory, HeadMemory))

    def align(self, samples: Sequence[Tensor]) -> None:
        """`samples` are from `FarAttention.drawn_pairs`."""
        for memory in self:
            memory.align(*samples)

    def with_kept(
        self, x: HeadInputs, scoring: Scoring, tables: Sequence[Any] = ()
    ) -> tuple[HeadInputs, list[Any]]:
        """What the memories get once attention has seen the kept pairs too, and the new tables."""
        after = []
        for kept, table in zip(self.kept, tables or [None] * len(self.kept), strict=True):
            x, table = kept(x, scoring, table)
            after.append(table)
        return x._replace(sink_share=x.sink_share.clamp(min=_LEAST_LOG_SHARE)), after

    def forward(
        self,
        x: HeadInputs,
        scoring: Scoring,
        states: tuple[Any, ...] = (),
        pairs: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Any, ...], BranchTrace | None]:
        """All heads' outputs, and the new states. Given the call's own `pairs`, it also makes a trace."""
        count = len(self.memories)
        x, tables = self.with_kept(x, scoring, states[count:])
        output, after, traces = x.output, [], []
        for memory, state in zip(self, states[:count] or [None] * count, strict=True):
            added, new = memory(x, state)
            output = output.index_add(2, memory.chosen, added.to(output.dtype))
            after.append(new)
            if pairs is not None:
                energy = (added / memory.value_scale).square().mean(-1) * _BLOCK_ENERGY / x.q.shape[2]
                traces.append((*vars(memory.trace(x, pairs, state)).values(), energy))
        fields = [torch.cat(parts, 2) for parts in zip(*traces, strict=True)]
        return output, (*after, *tables), HeadTrace(*fields) if fields else None


def _by_size(sizes: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each size but 0, with the heads that have it."""
    return [(size, [n for n, own in enumerate(sizes) if own == size]) for size in sorted(set(sizes) - {0})]


def slide(model: PreTrainedModel, window: int, undo: ExitStack | None = None, reach: int = 0) -> None:
    """Makes the attention of `model` slide, in place. `undo` is told how to take that back.

    `inspect_heads` says whether the model allows it. `reach` is that of its `KeptPairs`.
    """
    undo = undo or ExitStack()
    for block, attention in enumerate(attention_modules(model).values()):
        undo.callback(setattr, attention, "config", attention.config)
        config: Any = copy.copy(attention.config)
        # The public setter would also reach the sub-configs, which this copy shares.
        config._attn_implementation_internal = _IMPLEMENTATION
        attention.config = config
        undo.callback(attention.register_forward_pre_hook(_Unrotated(block), with_kwargs=True).remove)
    for module in model.get_decoder().modules():
        # These change their frequencies with a call's last position, which here says nothing of the text.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope") and hasattr(module, "inv_freq"):
            for name, fixed in (("rope_type", "default"), ("inv_freq", module.original_inv_freq)):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, fixed)
    prepare = PrepareCall(window, "attention", reach)
    undo.callback(model.base_model.register_forward_pre_hook(prepare, with_kwargs=True).remove)
    undo.callback(delattr, model, "_sliding_window")
    model._sliding_window = window  # type: ignore[assignment]


def inspect_heads(model: PreTrainedModel, ids: Tensor | None = None) -> list[Seen]:
    """What each block's attention sees of `ids`. Raises an `InputError` if the attention cannot slide.

    Families differ in how they rotate and score. So the model runs both ways, and must give one result.
    """
    seen: list[Seen] = []
    ids = random_ids(model, 1, _TRIAL_TOKENS) if ids is None else ids
    inputs = {INPUTS_KEYWORD: MemoryInputs({}, {}, observe=seen.append)}
    modules = attention_modules(model).values()
    if not has_recurrent_layers(model) and all(hasattr(module, "config") for module in modules):
        with trial(model, {}), ExitStack() as undo:
            expected = model.base_model(ids, use_cache=False)[0].float()
            slide(model, ids.shape[1], undo)
            try:
                error = (model.base_model(ids, use_cache=False, **inputs)[0] - expected).norm()
            except (ValueError, TypeError, RuntimeError, IndexError):  # Other families fail in many ways.
                error = torch.inf
        tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps)
        if len(seen) == len(modules) and error <= tolerance * expected.norm():
            return seen
    raise InputError(
        f"the attention of this {model.config.model_type} model cannot slide; "
        "use one that rotates its keys as Llama, Qwen3, Mistral and Gemma 3 do"
    )


def can_slide(model: PreTrainedModel) -> bool:
    try:
        return bool(inspect_heads(model))
    except InputError:
        return False


@dataclass(frozen=True)
class _Unrotated:
    """A forward pre-hook on attention. The table of rotations goes around the module, to `_attend`."""

    block: int

    def __call__(self, attention: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if kwargs.get("position_embeddings") is None:
            raise ValueError("this attention has no rotary positions")
        cos, sin = kwargs["position_embeddings"]
        still = torch.ones_like(cos[:, :1]), torch.zeros_like(cos[:, :1])
        kept = {name: None if name in ("cache", "past_key_values") else x for name, x in kwargs.items()}
        return args, kept | {"position_embeddings": still, _TURNS: (self.block, cos[0], sin[0])}


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' attention function. It takes `[batch, heads, time, size]`, and returns time first."""
    if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
        raise ValueError("sliding attention has neither a cap on its scores nor learned sinks")
    inputs, (block, cos, sin) = inputs_of(kwargs), kwargs[_TURNS]
    places, window, own_window = inputs.places, inputs.window, kwargs.get("sliding_window")
    assert places is not None and window is not None
    q, pairs = q.transpose(1, 2), torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 2)
    lookback = None if inputs.mask is None else places.lookback(q.device)
    if lookback:
        q, pairs = lookback.compact(q), lookback.compact(pairs)

    # A block whose own window is no wider keeps that, and has no sink.
    reach, keeps_sink = min(window, own_window or window), own_window is None or own_window > window
    before, rotate = inputs.before.get(block), sliding.Rotation(cos.to(q.device), sin.to(q.device))
    attended = sliding.attend(
        q, pairs, before and before.window, places, rotate, window=reach, scale=scaling, keeps_sink=keeps_sink
    )
    if inputs.observe:
        inputs.observe(Seen(block, q, pairs, rotate, scaling, own_window, attended))

    output, memories, trace = attended.output, before.memories if before else (), None
    # While nothing has left the window, the memories run only for autograd and for traces.
    is_idle = places.oldest <= window and not torch.is_grad_enabled() and inputs.traces is None
    if BRANCH in module._modules and not is_idle:
        x = HeadInputs(q, attended.leaving, output, attended.sink_share, *places.beyond(window, q.device))
        scoring = Scoring(rotate, scaling, window, attended.sinks)
        traced = None if inputs.traces is None else pairs
        output, memories, trace = call_branch(module, x, scoring, memories, traced)
    inputs.after[block] = BlockState(attended.window, memories)

    def restored(x: Tensor) -> Tensor:
        real = inputs.mask
        return x if lookback is None or real is None else zero_padding(lookback.restore(x), real.to(x.device))

    if trace is not None and inputs.traces is not None:
        inputs.traces[block] = trace._map(restored)
    return restored(output), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
