"""Titans: each block is a mixer and a feed-forward network, each on a residual path."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastweights.layers import NeuralMemory, PersistentMemory, WindowAttention
from fastweights.layers._norm import RMSNorm
from fastweights.models._backbone import Backbone
from fastweights.models._block import Block, Mixed
from fastweights.models._causal_lm import CausalLM
from fastweights.models._mac import MemoryAsContext
from fastweights.models._mixers import AttentionAlone, MemoryAlone, MemoryAsGate, MemoryAsLayer
from fastweights.models._titans_config import TitansConfig

MakeMemory = Callable[..., NeuralMemory]

_HYBRIDS = {"mac": MemoryAsContext, "mag": MemoryAsGate, "mal": MemoryAsLayer}


class TitansBlock(Block):
    def __init__(self, config: TitansConfig, memory: MakeMemory) -> None:
        super().__init__()
        dim, tokens, variant = config.hidden_size, config.persistent_tokens, config.variant
        self.persistent = PersistentMemory(dim, tokens) if tokens else None
        self.mixer_norm = RMSNorm(dim)
        window_size = None if variant == "full" else config.window_size
        attention = partial(WindowAttention, dim, config.num_attention_heads, window_size)
        if variant in _HYBRIDS:
            self.mixer = _HYBRIDS[variant](config, attention(), _make_memory(config, memory))
        else:
            self.mixer = (
                MemoryAlone(_make_memory(config, memory)) if variant == "lmm" else AttentionAlone(attention())
            )
        self.add_feed_forward(dim, config.intermediate_size or 3 * dim)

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
        mixed, state, trace = self.mixer(self._normed(self.mixer_norm, x), state, mask, reset, prefix, traced)
        x = x + mixed
        return x + self.feed_forward(x), state, trace


class TitansModel(Backbone):
    """A `TitansForCausalLM` without its head, made from the same arguments. `AutoModel` loads it."""

    config: TitansConfig
    _no_split_modules = ["TitansBlock"]  # noqa: RUF012

    def __init__(self, config: TitansConfig, *, memory: MakeMemory | None = None) -> None:
        stored = config.custom_memory
        if memory is None and stored:
            raise ValueError(f"this model has a memory of its author's making, {stored}; pass it as memory=")
        if memory is not None:
            config = copy.deepcopy(config)
            config.custom_memory = given = _make_memory(config, memory)._parts
            for name, value in (stored or {}).items():
                if given[name] != value:
                    raise ValueError(
                        f"this model's memory has {name} {value!r}, not {given[name]!r}; pass the same "
                        "memory, or set custom_memory=None to change it"
                    )
        super().__init__(config, lambda: TitansBlock(config, memory or NeuralMemory))

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable = checkpoint,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # A user's parts need `torch.func`, which runs only inside the reentrant kind.
        if self.config.custom_memory:
            gradient_checkpointing_func = partial(gradient_checkpointing_func, use_reentrant=True)
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func, *args, **kwargs)


class TitansForCausalLM(CausalLM, TitansModel):
    """A stack of Titans blocks with a language-model head. `TitansConfig.variant` chooses the block.

    Args:
        memory: makes each block's memory from `NeuralMemory`'s arguments, as
            `functools.partial(NeuralMemory, structure=...)` does. A checkpoint holds no code, so give
            it to `from_pretrained` again.
    """

    config: TitansConfig
    _backbone_class = TitansModel


def _make_memory(config: TitansConfig, make: MakeMemory) -> NeuralMemory:
    settings = {
        "depth": config.memory_depth,
        "expansion": config.memory_expansion,
        "chunk_size": config.chunk_size,
        "objective": config.memory_objective,
        "rule": config.memory_rule,
        "decay_to": config.memory_decay_to,
        "momentum": config.memory_momentum,
        "decay": config.memory_decay,
        "convolution_size": config.convolution_size,
        "writes": config.memory_writes,
    }
    # A call's keywords would override those that a partial has bound.
    bound = make.keywords if isinstance(make, partial) else {}
    return make(config.hidden_size, config.num_attention_heads, **{**settings, **bound})
