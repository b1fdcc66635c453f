"""Sliding attention inside a transformers model, and the memories of its heads: the source "attention".

An attention module keeps its own projections and norms. A hook hands it a rotation that turns nothing, and no
cache. Its config names `_attend` as its implementation, which so receives unrotated queries and keys, and
does its own rotating and masking.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.layers.head_memory import HeadInputs, HeadMemory
from fastweights.memories import MEMORIES
from fastweights.models.provenance import Identity
from fastweights.ops.layout import zero_padding
from fastweights.ops.state import State
from fastweights.pretrained import sliding
from fastweights.pretrained.adapter import calls
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, STREAM, Branch, BranchTrace, MemoryInputs
from fastweights.pretrained.anatomy import attention_modules, has_recurrent_layers, random_ids, trial
from fastweights.pretrained.kept import KeptPairs
from fastweights.pretrained.sliding import Scoring

RULES = ("delta", "minibatch", *MEMORIES)
_IMPLEMENTATION, _ROTATION_KEYWORD = "fastweights_sliding", "fastweights_rotation"
_TRIAL_TOKENS, _PROMPT_PIECE = 16, sliding.SPAN
# Only a call with these arguments is cut into pieces. Another, such as `labels`, may need the whole text.
_DIVISIBLE = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep"}
_DIVISIBLE |= {"cache", "use_cache", "return_dict"}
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
    """One block's attention, as `MemoryInputs.observe` is shown it. `x.output` is without memories."""

    block: int
    x: HeadInputs
    pairs: Tensor
    scoring: Scoring

    @property
    def shape(self) -> tuple[int, int, int]:
        """The query heads, the key heads, and a head's size."""
        return self.x.q.shape[2], self.pairs.shape[2] // 2, self.x.q.shape[3]


class FarAttention:
    """The attention that some `count` queries of each row give beyond `window`. `seen` is full attention."""

    def __init__(self, seen: Seen, window: int, count: int) -> None:
        (time, heads), device, scoring = seen.x.q.shape[1:3], seen.x.q.device, seen.scoring
        self.places = torch.arange(window + 1, time, max(1, (time - window) // count), device=device)
        self.q, self.pairs = seen.x.q[:, self.places], seen.pairs
        self.k, self.v = (x.repeat_interleave(heads // x.shape[2], 2) for x in seen.pairs.chunk(2, 2))
        q, k = scoring.rotate(self.q, self.places), scoring.rotate(self.k, slice(time))
        scores = torch.einsum("bqhd,bkhd->bqhk", q, k).float() * scoring.scale
        keys = torch.arange(time, device=device)
        distance = self.places[:, None, None] - keys
        visible = (distance >= 0) & (distance < (scoring.own_window or time))
        self.is_far = visible & (distance >= window) & (keys > 0)  # `[queries, 1, time]`
        # `[batch, queries, heads, time]`
        self.shares = scores.masked_fill_(~visible, -torch.inf).softmax(-1).mul_(self.is_far)

    def drawn_pairs(self) -> tuple[Tensor, ...]:
        """For `HeadMemory.align`: each query, with a pair that is drawn by its attention."""
        sums = self.shares.cumsum(-1)
        # An even spread of quantiles in place of random ones, so that the result repeats.
        quantiles = (self.places * 0.618034 % 1)[:, None, None]
        drawn = torch.searchsorted(sums, sums[..., -1:] * quantiles).expand_as(self.q)
        samples = self.q, self.k.gather(1, drawn), self.v.gather(1, drawn), sums[..., -1].clone()
        return tuple(x.flatten(0, 1) for x in samples)

    def use(self) -> tuple[Tensor, Tensor, Tensor]:
        """For the gates of `KeptPairs`: how the queries use each pair.

        Returns the pairs `[tokens, 2 × heads × size]`, the sums of their squared attention
        `[tokens, query heads]`, and `[tokens]`, the attention that they would get if it were even.
        """
        even = (self.is_far[:, 0] / self.places[:, None]).sum(0).repeat(len(self.q))
        return self.pairs.flatten(2).flatten(0, 1), self.shares.square().sum(1).mT.flatten(0, 1), even


class HeadBranch(Branch):
    """The memories and the kept pairs that these `AdapterSettings` give to one block."""

    def __init__(self, block: int, settings: Mapping[str, Any]) -> None:
        super().__init__(block)
        index, shape, options = settings["layers"].index(block), settings["shape"], settings["memory"]
        check(RULES, rule=(rule := options["rule"]))
        options = options | (MEMORIES[rule].keywords if rule in MEMORIES else {})
        self.memories: Any = nn.ModuleList()
        self.kept: Any = nn.ModuleList()
        for key_size, heads in _by_size(settings["key_sizes"][index]):
            self.memories.append(HeadMemory(heads, shape, key_size, **options))
        for capacity, heads in _by_size(settings["capacities"][index]):
            self.kept.append(KeptPairs(heads, shape, capacity, settings["reach"], settings["patience"]))

    def align(self, samples: Sequence[Tensor]) -> None:
        """`samples` are from `FarAttention.drawn_pairs`."""
        for memory in self.memories:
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
        self, x: HeadInputs, scoring: Scoring, states: tuple[Any, ...], pairs: Tensor | None
    ) -> tuple[Tensor, tuple[Any, ...], BranchTrace | None]:
        """All heads' outputs, and the new states. Given the call's own `pairs`, it also makes a trace."""
        count = len(self.memories)
        x, tables = self.with_kept(x, scoring, states[count:])
        output, after, traces = x.output, [], []
        for memory, state in zip(self.memories, states[:count] or [None] * count, strict=True):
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

    def change(module: nn.Module, name: str, value: Any) -> None:
        undo.callback(setattr, module, name, getattr(module, name, None))
        setattr(module, name, value)

    for block, attention in enumerate(attention_modules(model).values()):
        config: Any = copy.copy(attention.config)
        # The public setter would also reach the sub-configs, which this copy shares.
        config._attn_implementation_internal = _IMPLEMENTATION
        change(attention, "config", config)
        undo.enter_context(attention.register_forward_pre_hook(partial(_unrotated, block), with_kwargs=True))
    for module in model.get_decoder().modules():
        # These change their frequencies with a call's last position, which here says nothing of the text.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope") and hasattr(module, "inv_freq"):
            change(module, "rope_type", "default")
            change(module, "inv_freq", module.original_inv_freq)
    change(model, "_sliding_window", window)
    prepare = partial(_prepare, window, reach, Identity())
    undo.enter_context(model.base_model.register_forward_pre_hook(prepare, with_kwargs=True))


def inspect_heads(model: PreTrainedModel, ids: Tensor | None = None, required: bool = True) -> list[Seen]:
    """What each block's attention sees of `ids`. If it cannot slide, that is an error, or else [].

    Families differ in how they rotate and score. So the model runs both ways, and must give one result.
    """
    seen: list[Seen] = []
    ids = random_ids(model, 1, _TRIAL_TOKENS) if ids is None else ids
    inputs = {INPUTS_KEYWORD: MemoryInputs({}, {}, observe=seen.append)}
    modules = attention_modules(model).values()
    if not has_recurrent_layers(model) and all(hasattr(module, "config") for module in modules):
        with trial(model, {}), ExitStack() as undo:
            slide(model, ids.shape[1], undo)
            try:
                output = model.base_model(ids, use_cache=False, **inputs)[0]
            except (ValueError, TypeError, RuntimeError, IndexError):  # Other families fail in many ways.
                seen.clear()
            undo.close()
            if len(seen) == len(modules):
                expected = model.base_model(ids, use_cache=False)[0].float()
                tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps)
                if (output - expected).norm() <= tolerance * expected.norm():
                    return seen
    if required:
        raise InputError(
            f"the attention of this {model.config.model_type} model cannot slide; "
            "use one that rotates its keys as Llama, Qwen3, Mistral and Gemma 3 do"
        )
    return []


def _prepare(window: int, reach: int, identity: Identity, model: Any, args: Any, kwargs: Any) -> Any:
    """The forward pre-hook on `base_model`."""
    call = calls.Call(model, calls.by_name(model.forward, args, kwargs), identity, list)
    if call.arguments.get("pixel_values") is not None:
        raise ValueError('sliding attention takes text alone; for images, use the source "block"')
    inputs, (batch, time) = call.memory_inputs(), call.real.shape
    ages = inputs.before[STREAM].tokens if STREAM in inputs.before else torch.zeros(batch, dtype=torch.long)
    if len(ages) != batch:
        raise ValueError(f"the cache has {len(ages)} rows but the input has {batch}; start a new one")
    places, window = sliding.Places(ages, time, inputs.mask, inputs.reset), inputs.window or window
    inputs.after[STREAM] = places.after
    if call.cache is not None:
        call.cache.layers[-1].columns += time
    # Of these, the model makes the table of rotations that each block needs.
    positions = torch.arange(max(window, reach) + min(time, sliding.SPAN), device=call.real.device)
    return (), call.arguments | {
        INPUTS_KEYWORD: replace(inputs, places=places, window=window),
        "position_ids": positions[None],
        "attention_mask": call.real.new_ones(1, 1, 1, 1),  # Given four dimensions, the model builds none.
    }


def _unrotated(block: int, attention: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A forward pre-hook on attention. The table of rotations goes around the module, to `_attend`."""
    if kwargs.get("position_embeddings") is None:
        raise ValueError("this attention has no rotary positions")
    cos, sin = kwargs["position_embeddings"]
    still = torch.ones_like(cos[:, :1]), torch.zeros_like(cos[:, :1])
    kept = {name: None if name in ("cache", "past_key_values") else x for name, x in kwargs.items()}
    return args, kept | {"position_embeddings": still, _ROTATION_KEYWORD: (block, cos[0], sin[0])}


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' attention function. It takes `[batch, heads, time, size]`, and returns time first."""
    if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
        raise ValueError("sliding attention has neither a cap on its scores nor learned sinks")
    inputs, (block, cos, sin) = calls.inputs_of(kwargs), kwargs[_ROTATION_KEYWORD]
    places, window, before = inputs.places, inputs.window, inputs.before.get(block)
    assert places is not None and window is not None
    q, pairs = q.transpose(1, 2), torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 2)
    lookback = None if inputs.mask is None else places.lookback(q.device)
    if lookback:
        q, pairs = lookback.compact(q), lookback.compact(pairs)
    scoring = Scoring(cos.to(q.device), sin.to(q.device), scaling, window, kwargs.get("sliding_window"))
    x, after = sliding.attend(q, pairs, before and before.window, places, scoring)
    if inputs.observe:
        inputs.observe(Seen(block, x, pairs, scoring))

    output, memories, trace = x.output, before.memories if before else (), None
    # While nothing has left the window, the memories run only for autograd and for traces.
    is_idle = places.oldest <= window and not torch.is_grad_enabled() and inputs.traces is None
    if calls.BRANCH in module._modules and not is_idle:
        x, traced = places.marked(x, window), None if inputs.traces is None else pairs
        output, memories, trace = calls.call_branch(module, x, scoring, memories, traced)
    inputs.after[block] = BlockState(after, memories)

    def restored(x: Tensor) -> Tensor:
        real = inputs.mask
        return x if lookback is None or real is None else zero_padding(lookback.restore(x), real.to(x.device))

    if trace is not None and inputs.traces is not None:
        inputs.traces[block] = trace._map(restored)
    return restored(output), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def forward_in_pieces(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `forward`, the model's own, so that a prompt of any length is read in flat memory.

    `generate` hands a model its whole prompt at once, and wants only the last logits. The cache has a fixed
    size, but one pass would still hold activations for every token.
    """
    call = calls.by_name(forward, args, kwargs)
    given = {name: value for name, value in call.items() if value is not None and value is not False}
    name = "input_ids" if "input_ids" in given else "inputs_embeds"
    tokens, keep, mask = given.get(name), given.get("logits_to_keep"), given.get("attention_mask")
    if (
        tokens is None
        or not (isinstance(keep, int) and tokens.ndim > 1 and 0 < keep < tokens.shape[1] - _PROMPT_PIECE)
        or torch.is_grad_enabled()
        or not (calls.uses_cache(model, call) and given.keys() <= _DIVISIBLE)
        or (mask is not None and (mask.ndim != 2 or mask.max() > 1))
    ):
        return forward(*args, **kwargs)

    time = tokens.shape[1]
    starts = range(0, time - keep + 1, _PROMPT_PIECE)
    for start, stop in zip(starts, [*starts[1:], time], strict=True):
        piece = {name: tokens[:, start:stop]}
        if mask is not None:
            piece["attention_mask"] = mask[:, : mask.shape[1] - time + stop]
        if "position_ids" in given:
            piece["position_ids"] = given["position_ids"][..., start:stop]
        if stop < time:
            call["cache"] = forward(**call | piece | {"logits_to_keep": 1, "return_dict": True}).cache
    return forward(**call | piece)
