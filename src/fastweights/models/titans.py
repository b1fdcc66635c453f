"""Titans (arXiv 2501.00663): the config, the four variants, and the model.

A block is a mixer and a feed-forward network, each on a residual path. The variants differ only in the mixer:

    "mac"   `MemoryAsContext`   attention sees its segment, and what the memory recalls for it
    "mag"   `MemoryAsGate`      window attention and memory run side by side, and a gate blends them
    "mal"   `MemoryAsLayer`     memory, and then window attention
    "lmm"   `MemoryAlone`       no attention

The controls "window" and "full" are `AttentionAlone`. A mixer maps `(x, state, mask, reset, prefix, traced)`
to `(y, state, trace)`. Its first state is None, and so is its trace unless `traced`.

In a hybrid, `layer_pattern` chooses each block: one of these, one of Hope's, or one with a user's mixer.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastweights.common.checks import check_choice, check_sizes
from fastweights.layers import MemoryTrace, NeuralMemory, PersistentMemory, WindowAttention
from fastweights.layers.attention import AttentionState
from fastweights.layers.base import check_heads, has_writes
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.functional import FollowsBackend, convolved, normed, project
from fastweights.layers.memory_state import NeuralMemoryState
from fastweights.layers.neural_memory import MemoryLayer, join_traces
from fastweights.layers.norm import RMSNorm
from fastweights.memories import MEMORIES
from fastweights.models.base import Backbone, Block, CausalLM, Mixed, register, remember
from fastweights.models.config import Config
from fastweights.models.hope import HopeBlock, HopeConfig
from fastweights.models.memory_settings import MakeMemory, check_followed, make_memory
from fastweights.models.records import record_memory, record_mixers
from fastweights.models.user_mixer import MakeMixer, UserMixer
from fastweights.ops.layout import Blocks, at_first_token, known, zero_padding
from fastweights.ops.network import NamedObjective
from fastweights.ops.rules import DecayTo, RuleName
from fastweights.ops.state import State, Weights, where_rows

Variant = Literal["mac", "mag", "mal", "lmm", "window", "full"]
MIXER_NAME = r"\w[\w-]*"

_WITH_MEMORY = ("mac", "mag", "mal", "lmm")
HOPES = {"hope": "hope", "hope-attention": "attention"}  # Hope's variants, by their names in a pattern
_BUILT_IN = (*get_args(Variant), *HOPES)
_GROWING = ("full", "hope-attention")


class Layer(NamedTuple):
    """One entry of a pattern. `memory` is a shipped memory's name, or None for the model's default memory."""

    mixer: str
    memory: str | None


class TitansConfig(Config):
    """The architecture of a `TitansForCausalLM`.

    Args:
        variant: memory as a context ("mac"), as a gate ("mag"), as a layer ("mal") or alone ("lmm");
            or a control without memory, with "window" or "full" attention.
        layer_pattern: each block's mixer, repeated over the blocks, in place of `variant`, which becomes
            "hybrid". An entry is a variant, a variant with a shipped memory as in "lmm:gated-deltanet",
            "hope", "hope-attention", or a name in the model's `mixers`. A list, or text with commas.
        memory_type: a name in `fastweights.memories.MEMORIES`, in place of Titans' own memory.
        hidden_size, num_hidden_layers: the width and the number of blocks.
        num_attention_heads: heads of attention, and by default of the memory.
        memory_heads, memory_head_size: the memory's own. By default, its heads share the width out.
        error_memory_size: the key size of an `ErrorMemory` before the head, or None for none.
        continuum_gated: as in `HopeConfig`, for the blocks "hope" of a pattern.
        intermediate_size: the feed-forward width; three times `hidden_size` if None.
        window_size: tokens that attention sees. For "mac" it is the segment, a multiple of `chunk_size`.
        persistent_tokens: learned prefix tokens in each block; 0 is none.
        chunk_size, convolution_size, memory_*: as in `NeuralMemory`. `memory_backend` is not saved.
            `memory_starts_empty` is on where Titans' own memory can follow it.
        custom_memory, custom_mixers: describe the `memory` and `mixers` that the model was given. It cannot
            be built with others.

    Example:
        >>> fw.TitansConfig(variant="mac", hidden_size=64).intermediate_size
        192
    """

    _family = "Titans"
    model_type = "fastweights_titans"

    variant: Variant | Literal["hybrid"] = "mag"
    window_size: int = 128
    persistent_tokens: int = 4
    memory_heads: int | None = None
    memory_head_size: int | None = None
    memory_objective: NamedObjective = "squared_error"
    memory_rule: RuleName = "delta"
    memory_decay_to: DecayTo = "initial"
    memory_momentum: bool = True
    memory_decay: bool = True
    memory_starts_empty: bool | None = None
    custom_memory: dict[str, Any] | None = None
    memory_type: str | None = None
    layer_pattern: list[str] | str | None = None
    custom_mixers: dict[str, dict[str, Any]] | None = None

    def _fill_defaults(self) -> None:
        super()._fill_defaults()
        if self.layer_pattern is not None:
            self.layer_pattern = _entries(self.layer_pattern)
            if self.variant == TitansConfig.variant:
                self.variant = "hybrid"

    def _pattern(self) -> list[Layer]:
        """The blocks that repeat. Without a `layer_pattern`, that is one."""
        entries = [str(self.variant)] if self.layer_pattern is None else _entries(self.layer_pattern)
        return [Layer(mixer, memory or None) for mixer, _, memory in (e.partition(":") for e in entries)]

    def _has_default_memory(self) -> bool:
        """Whether any block takes the memory that `memory_type` or the model's `memory` chooses."""
        return any(mixer in _WITH_MEMORY and memory is None for mixer, memory in self._pattern())

    def _state_is_bounded(self) -> bool:
        declared = [name for name, about in (self.custom_mixers or {}).items() if about["state_is_bounded"]]
        return all(mixer in (*_BUILT_IN, *declared) and mixer not in _GROWING for mixer, _ in self._pattern())

    def _hope(self, mixer: str) -> HopeConfig:
        """For a block of Hope's: the settings that both families have, and Hope's defaults for its own."""
        shared = {name: getattr(self, name) for name in Config._settings()}
        own: dict[str, Any] = {"variant": HOPES[mixer]}
        return HopeConfig(**HopeConfig._in_use(shared, own) | own)

    def _idle_settings(self) -> dict[str, str]:
        """A variant without attention, or without a memory, still takes that part's sizes.

        So one recipe serves a model and its controls. `check_followed` covers what a memory fixes.
        """
        mixers, idle = {mixer for mixer, _ in self._pattern()}, dict[str, str]()
        if mixers & {"full", *HOPES} and not mixers & {"mac", "mag", "mal", "window"}:
            idle["window_size"] = "no block's attention has a window"
        if not mixers & {*get_args(Variant)}:
            idle["persistent_tokens"] = "only Titans' own blocks have them"
        if not mixers & {*_WITH_MEMORY}:
            choices = "objective", "rule", "decay_to", "momentum", "decay"
            idle |= {f"memory_{name}": "no block has a memory of Titans' family" for name in choices}
        elif not self.memory_decay:
            idle["memory_decay_to"] = "the memory does not decay"
        if not mixers & {*_WITH_MEMORY, "hope"}:
            idle["memory_rate"] = "no block has a memory"
        shallow = 1 in (self.memory_depth, self.memory_expansion)
        if shallow or self.memory_rule != "delta" or self.memory_type or not self._has_default_memory():
            idle["memory_starts_empty"] = 'no block has Titans\' own deep and wide memory under "delta"'
        if "hope" not in mixers:
            idle["continuum_gated"] = 'no block is a "hope"'
        return idle

    def _format(self) -> int:
        return 4 if self.continuum_gated else super()._format()

    def _check(self) -> None:
        if self.layer_pattern is None:
            if self.variant == "hybrid":
                raise ValueError('the variant "hybrid" needs a layer_pattern; give one, as in "lmm,window"')
            check_choice("variant", self.variant, Variant)
        elif self.variant not in ("hybrid", TitansConfig.variant):
            raise ValueError(f"layer_pattern takes the place of variant {self.variant!r}; leave one out")
        check_choice("memory_objective", self.memory_objective, NamedObjective)
        check_choice("memory_rule", self.memory_rule, RuleName)
        check_choice("memory_decay_to", self.memory_decay_to, DecayTo)
        super()._check()
        check_sizes(1, window_size=self.window_size)
        check_sizes(0, persistent_tokens=self.persistent_tokens)
        self._check_pattern()
        self._check_memory_heads()
        self._check_memories()
        if any(mixer == "mac" for mixer, _ in self._pattern()) and self.window_size % self.chunk_size:
            raise ValueError(
                f"mac's window_size {self.window_size} does not divide into chunks of {self.chunk_size}; "
                f"use a multiple of {self.chunk_size}"
            )

    def _check_pattern(self) -> None:
        if len(pattern := self._pattern()) > self.num_hidden_layers:
            raise ValueError(
                f"layer_pattern has {len(pattern)} entries, but the model has {self.num_hidden_layers} "
                "blocks; raise num_hidden_layers"
            )
        for mixer, memory in pattern:
            if memory is not None:
                check_choice(f"in layer_pattern, the mixer before :{memory}", mixer, _WITH_MEMORY)
                check_choice(f"in layer_pattern, the memory after {mixer}:", memory, list(MEMORIES))
            if mixer in HOPES:
                self._hope(mixer)

    def _check_memory_heads(self) -> None:
        sizes = {"memory_heads": self.memory_heads, "memory_head_size": self.memory_head_size}
        given = {name: size for name, size in sizes.items() if size is not None}
        check_sizes(1, **given)
        if given and not any(mixer in _WITH_MEMORY for mixer, _ in self._pattern()):
            raise ValueError(f"no block has a memory of Titans' family; leave out {' and '.join(given)}")
        if self.memory_heads and not self.memory_head_size:
            check_heads(self.hidden_size, self.memory_heads)

    def _check_memories(self, own: MakeMemory | None = None) -> None:
        """Refuses settings that the shipped memories, or the user's `own`, would not follow."""
        if self.memory_type is not None:
            check_choice("memory_type", self.memory_type, list(MEMORIES))
            if own is not None:
                raise ValueError("there are both a memory_type and a memory of your own; leave one out")
        pattern = self._pattern()
        memories: dict[str, MakeMemory] = {name: MEMORIES[name] for _, name in pattern if name is not None}
        if not self._has_default_memory():
            if self.memory_type is not None or own is not None:
                raise ValueError(
                    f"no block would use {self.memory_type or 'your memory'}; leave it out, or choose a "
                    f"variant from {', '.join(_WITH_MEMORY)}"
                )
        elif self.memory_type is not None:
            memories[self.memory_type] = MEMORIES[self.memory_type]
        else:
            memories["your memory" if own else "Titans' memory"] = own or NeuralMemory
        if memories:
            hopes = any(mixer == "hope" for mixer, _ in pattern)
            check_followed(self, memories, also=Config._settings() if hopes else ())


def _entries(pattern: Any) -> list[str]:
    entries = pattern.split(",") if isinstance(pattern, str) else pattern
    if isinstance(entries, list | tuple) and entries and all(isinstance(entry, str) for entry in entries):
        entries = [entry.strip() for entry in entries]
        if all(re.fullmatch(f"{MIXER_NAME}(:{MIXER_NAME})?", entry) for entry in entries):
            return entries
    raise ValueError(f"layer_pattern is {pattern!r}; list names, as in lmm:gated-deltanet,window")


class AttentionAlone(nn.Module):
    """The controls, which have no memory."""

    def __init__(self, attention: WindowAttention) -> None:
        super().__init__()
        self.attention = attention

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        y, state = self.attention(x, state, mask, reset, prefix=prefix)
        return y, state, None


class MemoryAlone(nn.Module):
    """LMM: the long-term memory, without attention."""

    def __init__(self, memory: NeuralMemory) -> None:
        super().__init__()
        self.memory = memory

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        return remember(self.memory, x, state, mask, reset, prefix, traced)


class MemoryAsGate(FollowsBackend):
    """MAG, equations 26–28: the two side by side, each normalised, joined channel by channel by a gate."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        # Normalising undoes small initial weights, so the scales start small in their place.
        self.attention_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.memory_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.gate = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        near, attention_state = self.attention(x, attention_state, mask, reset, prefix=prefix)
        far, memory_state, trace = remember(self.memory, x, memory_state, mask, reset, prefix, traced)
        backend = self._backend
        near, far = normed(self.attention_norm, near, backend), normed(self.memory_norm, far, backend)
        y = near.lerp(far, project(self.gate, x, backend).sigmoid())
        return y, (attention_state, memory_state), trace


class MemoryAsLayer(FollowsBackend):
    """MAL, equations 29–31: memory, then attention over its result, each on a residual path."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        self.norm = RMSNorm(config.hidden_size)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        attention_state, memory_state = state or (None, None)
        far, memory_state, trace = remember(self.memory, x, memory_state, mask, reset, prefix, traced)
        near, attention_state = self.attention(
            normed(self.norm, x + far, self._backend), attention_state, mask, reset, prefix=prefix
        )
        return far + near, (attention_state, memory_state), trace


@dataclass(frozen=True, eq=False)
class SegmentState(State):
    memory: NeuralMemoryState
    first_weights: Weights  # the memory as it stood before the unfinished segment
    attention: AttentionState | None  # that segment's keys and values
    query_history: Tensor | None
    position: Tensor  # [batch]: its tokens so far


class MemoryAsContext(FollowsBackend):
    """MAC, equations 21–25: recall from memory, attend over that and the segment, write the result back.

    A segment's recall needs the writes of the one before, so this variant runs a segment at a time.
    """

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        dim, width = config.hidden_size, memory.heads * memory.head_size
        self.heads, self.segment_size = memory.heads, config.window_size
        self.attention, self.memory = attention, memory
        self.query = nn.Linear(dim, width, bias=False)
        self.query_convolution = CausalConvolution(width, config.convolution_size)
        self.recall_projection = None if width == dim else nn.Linear(width, dim, bias=False)
        self.recall_norm, self.write_norm = RMSNorm(dim), RMSNorm(dim)
        self.gate = nn.Linear(dim, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        prefix: Tensor | None,
        traced: bool,
    ) -> Mixed:
        if state is None:
            memory = self.memory._initial_state(len(x), prefix)
            state = SegmentState(memory, memory.memory.weights, None, None, memory.memory.position)
        queries = project(self.query, x, self._backend)
        queries, history = convolved(
            self.query_convolution, queries, state.query_history, mask, reset, self._backend, self.heads
        )
        if x.shape[1] == 1:  # One token lies in one segment, so there is nothing to deal.
            restarts = None if reset is None else reset[:, 0]
            y, state, trace = self._segment(x, queries, mask, restarts, state, history, prefix, traced)
            return zero_padding(y, mask), state, trace

        segments = Blocks.deal(state.position, x.shape[1], self.segment_size, mask, reset)
        outputs, traces = [], []
        for filled, restarts, tokens, asking in segments.each(x, queries):
            y, state, trace = self._segment(tokens, asking, filled, restarts, state, history, prefix, traced)
            outputs.append(y)
            if trace is not None:
                traces.append(trace)

        def to_tokens(slots: Tensor) -> Tensor:
            return segments.join(slots.unflatten(1, segments.filled.shape[1:]))

        return segments.gather(outputs), state, join_traces(traces)._map(to_tokens) if traced else None

    def _segment(
        self,
        x: Tensor,
        queries: Tensor,
        mask: Tensor | None,
        restarts: Tensor | None,
        state: SegmentState,
        query_history: Tensor,
        prefix: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, SegmentState, MemoryTrace | None]:
        """Reads at most one segment of each row, or what remains of one. Padding comes last in `mask`."""
        time, memory, backend = x.shape[1], state.memory.memory, self._backend
        first_weights, earlier, position = state.first_weights, state.attention, state.position
        opens = None  # the rows that begin a segment, if any may
        if restarts is not None or not known(position.all()):
            opens = position == 0 if mask is None else mask[:, 0] & (position == 0)
            first_weights = where_rows(opens, memory.weights, first_weights)
            if restarts is not None:
                opens = opens | restarts
                first_weights = where_rows(restarts, memory.initial_weights, first_weights)
                position = position * ~restarts
            if known(opens.all()):
                earlier = opens = None

        recalled = self.memory._read(queries, memory, first_weights).flatten(2)
        if self.recall_projection is not None:
            recalled = project(self.recall_projection, recalled.to(x.dtype), backend)
        context = normed(self.recall_norm, recalled, backend).to(x.dtype)
        y, attention = self.attention(
            x, earlier, mask, at_first_token(opens, time), prefix=prefix, context=context
        )
        written = normed(self.write_norm, x + y, backend)
        read, memory_state, trace = remember(
            self.memory, written, state.memory, mask, at_first_token(restarts, time), None, traced
        )
        output = y.lerp(read, project(self.gate, written, backend).sigmoid())

        position = (position + (time if mask is None else mask.sum(1))) % self.segment_size
        return output, SegmentState(memory_state, first_weights, attention, query_history, position), trace


_WITH_BOTH = {"mac": MemoryAsContext, "mag": MemoryAsGate, "mal": MemoryAsLayer}


class TitansBlock(Block):
    def __init__(
        self, config: TitansConfig, name: str, memory: MakeMemory, mixers: Mapping[str, MakeMixer]
    ) -> None:
        super().__init__()
        dim, heads, tokens = config.hidden_size, config.num_attention_heads, config.persistent_tokens
        # A user's mixer takes no prefix.
        self.persistent = PersistentMemory(dim, tokens) if tokens and name not in mixers else None
        self.mixer_norm = RMSNorm(dim)
        attention = partial(WindowAttention, dim, heads, None if name == "full" else config.window_size)
        self.has_trace = name in _WITH_MEMORY
        self.mixer: nn.Module
        if name in mixers:
            self.mixer = UserMixer(name, mixers[name], dim, heads)
            self.has_trace = isinstance(self.mixer.module, MemoryLayer)
            if not (config.memory_writes or config._is_saved) and has_writes(self.mixer):
                raise ValueError(f"memory_writes=False does not reach the mixer {name}; give it writes=False")
        elif name in _WITH_BOTH:
            self.mixer = _WITH_BOTH[name](config, attention(), make_memory(config, memory))
        elif name == "lmm":
            self.mixer = MemoryAlone(make_memory(config, memory))
        else:
            self.mixer = AttentionAlone(attention())
        self.add_feed_forward(dim, config._feed_forward_size())

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        embeddings: Tensor,
        traced: bool = False,
    ) -> Mixed:
        prefix = None if self.persistent is None else self.persistent()
        mixed, state, trace = self.mixer(
            normed(self.mixer_norm, x, self._backend), state, mask, reset, prefix, traced
        )
        x = x + mixed
        return x + self.feed_forward(x), state, trace


class TitansModel(Backbone):
    """A `TitansForCausalLM` without its head, made from the same arguments. `AutoModel` loads it."""

    config: TitansConfig
    _no_split_modules = ["TitansBlock", "HopeBlock", "ErrorMemory"]  # noqa: RUF012

    def __init__(
        self,
        config: TitansConfig,
        *,
        memory: MakeMemory | None = None,
        mixers: Mapping[str, MakeMixer] | None = None,
    ) -> None:
        config._check()
        own_mixers = dict(mixers or {})
        if memory is not None or own_mixers:
            config = copy.deepcopy(config)
        if memory is not None and not config._is_saved:
            config.memory_starts_empty = False  # A user's memory chooses for itself.
        if isinstance(memory, str):
            raise ValueError(f"memory= takes code; choose a shipped memory with memory_type={memory!r}")
        if memory is not None and not config.custom_memory:
            config._check_memories(memory)
        record_memory(config, memory)
        record_mixers(config, own_mixers, [mixer for mixer, _ in config._pattern()], _BUILT_IN)

        def block(layer: Layer) -> Block:
            if layer.mixer in HOPES:
                return HopeBlock(config._hope(layer.mixer))
            shipped = layer.memory or config.memory_type
            make = MEMORIES[shipped] if shipped else memory or NeuralMemory
            return TitansBlock(config, layer.mixer, make, own_mixers)

        super().__init__(config, map(block, islice(cycle(config._pattern()), config.num_hidden_layers)))

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable = checkpoint,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # A user's parts need `torch.func`, which runs only inside the reentrant kind.
        memories = (module for module in self.modules() if isinstance(module, NeuralMemory))
        if self.config.custom_memory or not all(memory._update.is_built_in for memory in memories):
            gradient_checkpointing_func = partial(_reentrant, gradient_checkpointing_func)
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func, *args, **kwargs)


class TitansForCausalLM(CausalLM, TitansModel):
    """A stack of Titans blocks with a language-model head. `TitansConfig.variant` chooses the block.

    Args:
        memory: makes each block's memory from `NeuralMemory`'s arguments, as
            `functools.partial(NeuralMemory, structure=...)` does. A checkpoint holds no code, so give
            it to `from_pretrained` again.
        mixers: for each name of your own in `layer_pattern`, what makes that mixer from `(dim, heads)`. It
            is called as `y, state = mixer(x, state, mask, reset)`. Give these to `from_pretrained` too.

    Example:
        >>> model = fw.TitansForCausalLM(fw.models.preset("tiny"))
        >>> output = model(torch.tensor([list(b"Call me")]))
        >>> model(torch.tensor([list(b" Ishmael")]), cache=output.cache).logits.shape
        torch.Size([1, 8, 257])
    """

    config: TitansConfig
    _backbone_class = TitansModel


register(TitansConfig, TitansForCausalLM)


def _reentrant(checkpointed: Callable, block: Callable, *inputs: Any) -> Mixed:
    """Reentrant checkpointing follows only the tensors that are returned as such, so a trace is unpacked."""

    def unpacked(*inputs: Any) -> tuple[Any, ...]:
        x, state, trace = block(*inputs)
        return x, state, type(trace), *(() if trace is None else vars(trace).values())

    x, state, kind, *fields = checkpointed(unpacked, *inputs, use_reentrant=True)
    return x, state, kind(fields[0].detach(), *fields[1:]) if fields else None
