"""Hope and Hope-Attention, equations 94–97 of Nested Learning."""

from typing import Any

from torch import Tensor, nn

from fastweights.layers import ContinuumMemory, NeuralMemory, SelfModifyingMemory, WindowAttention
from fastweights.layers._norm import RMSNorm
from fastweights.models._backbone import Backbone
from fastweights.models._block import Block, Mixed, remember
from fastweights.models._causal_lm import CausalLM
from fastweights.models._hope_config import HopeConfig


class HopeBlock(Block):
    """A sequence mixer, then a continuum memory, each on a residual path."""

    def __init__(self, config: HopeConfig) -> None:
        super().__init__()
        dim, periods = config.hidden_size, config.continuum_periods
        inner = config.intermediate_size or 3 * dim
        self.mixer_norm = RMSNorm(dim)
        self.mixer = _make_mixer(config)
        self.continuum = None
        if periods:
            self.continuum = ContinuumMemory(
                dim,
                -(-inner // len(periods)),
                periods,
                form=config.continuum_form,
                writes=config.memory_writes,
            )
        else:
            self.add_feed_forward(dim, inner)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        reset: Tensor | None,
        embeddings: Tensor,
        traced: bool = False,
    ) -> Mixed:
        mixer_state, continuum_state = state or (None, None)
        inputs = self._normed(self.mixer_norm, x), mixer_state, mask, reset
        if isinstance(self.mixer, WindowAttention):
            (mixed, mixer_state), trace = self.mixer(*inputs), None
        else:
            mixed, mixer_state, trace = remember(self.mixer, *inputs, None, traced)
        x = x + mixed
        if self.continuum is None:
            added = self.feed_forward(x)
        else:
            added, continuum_state = self.continuum(x, continuum_state, mask, reset, target=embeddings)
        return x + added, (mixer_state, continuum_state), trace


class HopeModel(Backbone):
    """A `HopeForCausalLM` without its head. `AutoModel` loads it."""

    config: HopeConfig
    _no_split_modules = ["HopeBlock"]  # noqa: RUF012

    def __init__(self, config: HopeConfig) -> None:
        super().__init__(config, lambda: HopeBlock(config))


class HopeForCausalLM(CausalLM, HopeModel):
    """A stack of Hope blocks with a language-model head. It is called like `TitansForCausalLM`."""

    config: HopeConfig
    _backbone_class = HopeModel


def _make_mixer(config: HopeConfig) -> nn.Module:
    dim, heads = config.hidden_size, config.num_attention_heads
    if config.variant == "attention":
        return WindowAttention(dim, heads, window_size=None)
    sizes = dim, heads, config.memory_depth, config.memory_expansion, config.chunk_size
    shared: dict[str, Any] = {"convolution_size": config.convolution_size, "writes": config.memory_writes}
    if not config.self_modifying:
        return NeuralMemory(*sizes, momentum=False, **shared)
    return SelfModifyingMemory(
        *sizes,
        projection_chunk_size=config.projection_chunk_size,
        objective=config.self_modifying_objective,
        **shared,
    )
