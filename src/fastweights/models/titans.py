"""Titans (arXiv 2501.00663): four ways to give a language model a long-term memory.

A block is a mixer and a feed-forward network, each on a residual path. The variants differ only in the mixer:

    "mac"   `MemoryAsContext`   attention sees its segment, and what the memory recalls for it
    "mag"   `MemoryAsGate`      window attention and memory run side by side, and a gate blends them
    "mal"   `MemoryAsLayer`     memory, and then window attention
    "lmm"   `MemoryAlone`       no attention

The controls "window" and "full" are `AttentionAlone`.

A mixer maps tokens x `[batch, time, dim]` and its state, which starts as None, to `(y, state, trace)`.
`prefix` holds the block's persistent tokens (equation 19). `normed`, `project` and `convolved` call the
module that they are given, or a kernel that computes the same. The paper leaves its ⊗ open. Ours is
a learned gate for each channel: a ⊗ b = lerp(a, b, σ(x W)).

The memory is in `layers/neural_memory.py`, and the settings are in `settings.py`.
"""

from collections.abc import Mapping
from functools import partial
from itertools import cycle, islice
from typing import Any

from torch import Tensor, nn

from fastweights.layers import NeuralMemory, PersistentMemory, WindowAttention
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.functional import convolved, normed, project
from fastweights.layers.norm import RMSNorm
from fastweights.memories import MEMORIES
from fastweights.models.base import Backbone, CausalLM, register
from fastweights.models.blocks import Block, Call, Mixed, remember
from fastweights.models.hope import HopeBlock
from fastweights.models.segments import SegmentState, by_segment
from fastweights.models.settings import HOPES, WITH_MEMORY, MakeMemory, TitansConfig
from fastweights.models.user_parts import MakeMixer, UserMixer, make_memory, with_parts_recorded


class MemoryAsContext(nn.Module):
    """MAC, equations 21–25. For each segment x in turn, with M as it stood before that segment:

        h = M(x W_Q)                      recall
        y = attention(prefix ‖ h ‖ x)
        M learns y
        o = y ⊗ M(y)

    Taken over whole segments, these would show a token its future. So a token attends only to the h of
    itself and of earlier tokens, and the last line reads M as it stands after that token.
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

    def forward(self, x: Tensor, state: SegmentState | None, prefix: Tensor | None, call: Call) -> Mixed:
        if state is None:
            state = SegmentState.first(self.memory._initial_state(len(x), prefix))
        q = project(self.query, x, call.backend)
        q, history = convolved(
            self.query_convolution, q, state.query_history, call.mask, call.reset, call.backend, self.heads
        )
        return by_segment(partial(self._segment, prefix), self.segment_size, x, q, history, state, call)

    def _segment(
        self,
        prefix: Tensor | None,
        x: Tensor,
        q: Tensor,
        state: SegmentState,
        opens: Tensor | None,
        call: Call,
    ) -> Mixed:
        h = self.memory._read(q, state.memory.memory, state.first_weights).flatten(2)
        if self.recall_projection is not None:
            h = project(self.recall_projection, h.to(x.dtype), call.backend)
        h = normed(self.recall_norm, h, call.backend).to(x.dtype)

        y, attention_state = self.attention(x, state.attention, call.mask, opens, prefix=prefix, context=h)

        # With x in it, the token itself reaches the memory from the first step of training.
        written = normed(self.write_norm, x + y, call.backend)
        read, memory_state, trace = remember(self.memory, written, state.memory, None, call)

        o = y.lerp(read, project(self.gate, written, call.backend).sigmoid())
        return o, (attention_state, memory_state), trace


class MemoryAsGate(nn.Module):
    """MAG, equations 26–28: o = attention(prefix ‖ x) ⊗ M(prefix ‖ x), with both sides normalised."""

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        # Normalising undoes small initial weights, so the scales start small in their place.
        self.attention_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.memory_norm = RMSNorm(config.hidden_size, initial_scale=0.1)
        self.gate = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, state: Any, prefix: Tensor | None, call: Call) -> Mixed:
        attention_state, memory_state = state or (None, None)
        near, attention_state = self.attention(x, attention_state, call.mask, call.reset, prefix=prefix)
        far, memory_state, trace = remember(self.memory, x, memory_state, prefix, call)
        near = normed(self.attention_norm, near, call.backend)
        far = normed(self.memory_norm, far, call.backend)
        o = near.lerp(far, project(self.gate, x, call.backend).sigmoid())
        return o, (attention_state, memory_state), trace


class MemoryAsLayer(nn.Module):
    """MAL, equations 29–31: y = M(prefix ‖ x), and then o = attention(prefix ‖ y).

    Each is on a residual path, so attention sees the token as well as what the memory returned.
    """

    def __init__(self, config: TitansConfig, attention: WindowAttention, memory: NeuralMemory) -> None:
        super().__init__()
        self.attention, self.memory = attention, memory
        self.norm = RMSNorm(config.hidden_size)

    def forward(self, x: Tensor, state: Any, prefix: Tensor | None, call: Call) -> Mixed:
        attention_state, memory_state = state or (None, None)
        far, memory_state, trace = remember(self.memory, x, memory_state, prefix, call)
        y = normed(self.norm, x + far, call.backend)
        near, attention_state = self.attention(y, attention_state, call.mask, call.reset, prefix=prefix)
        return far + near, (attention_state, memory_state), trace


class MemoryAlone(nn.Module):
    """LMM: o = M(prefix ‖ x)."""

    def __init__(self, memory: NeuralMemory) -> None:
        super().__init__()
        self.memory = memory

    def forward(self, x: Tensor, state: Any, prefix: Tensor | None, call: Call) -> Mixed:
        return remember(self.memory, x, state, prefix, call)


class AttentionAlone(nn.Module):
    """The controls, which have no memory: o = attention(prefix ‖ x)."""

    def __init__(self, attention: WindowAttention) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor, state: Any, prefix: Tensor | None, call: Call) -> Mixed:
        o, state = self.attention(x, state, call.mask, call.reset, prefix=prefix)
        return o, state, None


def _mixer(config: TitansConfig, variant: str, memory: MakeMemory) -> nn.Module:
    if variant == "lmm":
        return MemoryAlone(make_memory(config, memory))
    window = None if variant == "full" else config.window_size
    attention = WindowAttention(config.hidden_size, config.num_attention_heads, window)
    if variant in ("window", "full"):
        return AttentionAlone(attention)
    kind = {"mac": MemoryAsContext, "mag": MemoryAsGate, "mal": MemoryAsLayer}[variant]
    return kind(config, attention, make_memory(config, memory))


class TitansBlock(Block):
    """x + mixer(x), and then x + feed_forward(x). Each block has persistent tokens of its own."""

    def __init__(self, config: TitansConfig, name: str, memory: MakeMemory, own: MakeMixer | None) -> None:
        super().__init__()
        dim, tokens = config.hidden_size, config.persistent_tokens
        self.persistent = PersistentMemory(dim, tokens) if tokens and own is None else None
        self.mixer_norm = RMSNorm(dim)
        self.mixer = _mixer(config, name, memory) if own is None else UserMixer(config, name, own)
        self.has_trace = self.mixer.has_trace if isinstance(self.mixer, UserMixer) else name in WITH_MEMORY
        self.add_feed_forward(dim, config._feed_forward_size())

    def forward(self, x: Tensor, state: Any, embeddings: Tensor, call: Call) -> Mixed:
        prefix = None if self.persistent is None else self.persistent()
        mixed, state, trace = self.mixer(normed(self.mixer_norm, x, call.backend), state, prefix, call)
        x = x + mixed
        return x + self.feed_forward(x, call.backend), state, trace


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
        own_mixers = mixers or {}
        config = with_parts_recorded(config, memory, own_mixers)

        def block(name: str, shipped: str | None) -> Block:
            if name in HOPES:
                return HopeBlock(config._hope(name))
            make = MEMORIES[shipped] if shipped else memory or NeuralMemory
            return TitansBlock(config, name, make, own_mixers.get(name))

        pattern = islice(cycle(config._pattern()), config.num_hidden_layers)
        super().__init__(config, (block(name, shipped or config.memory_type) for name, shipped in pattern))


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
