"""Hope, equations 94–97 of Nested Learning (arXiv 2512.24695).

Where a transformer has attention, Hope has a `SelfModifyingMemory`. Where it has a feed-forward network, Hope
has a `ContinuumMemory`. The variant "attention" keeps the attention. The settings are in `settings.py`.
"""

from typing import Any

from torch import Tensor, nn

from fastweights.layers import ContinuumMemory, NeuralMemory, SelfModifyingMemory, WindowAttention
from fastweights.layers.functional import normed
from fastweights.layers.gates import write_strength
from fastweights.layers.norm import RMSNorm
from fastweights.models.base import Backbone, CausalLM, register
from fastweights.models.blocks import Block, Call, Mixed, remember
from fastweights.models.settings import HopeConfig


class HopeBlock(Block):
    """x + memory(x), and then x + continuum(x). The continuum learns to predict each next embedding.

    The paper's continuum learns from every token. Over a long text it then drifts to weights that short
    training texts never gave it, and recall fades. A `gated` one learns only as hard as the memory writes.
    """

    def __init__(self, config: HopeConfig) -> None:
        super().__init__()
        dim, hidden_size, periods = config.hidden_size, config._feed_forward_size(), config.continuum_periods
        self.mixer_norm = RMSNorm(dim)
        self.mixer = _mixer(config)
        self.has_trace = config.variant == "hope"
        self.continuum, self.gated = None, bool(config.continuum_gated and periods)
        if periods:
            each = -(-hidden_size // len(periods))
            self.continuum = ContinuumMemory(
                dim, each, periods, form=config.continuum_form, writes=config.memory_writes
            )
        else:
            self.add_feed_forward(dim, hidden_size)

    def forward(self, x: Tensor, state: Any, embeddings: Tensor, call: Call) -> Mixed:
        mixer_state, continuum_state = state or (None, None)
        mixed, mixer_state, trace = self._mix(normed(self.mixer_norm, x, call.backend), mixer_state, call)
        x = x + mixed
        if self.continuum is None:
            return x + self.feed_forward(x, call.backend), (mixer_state, None), trace

        added, continuum_state, *levels = self.continuum(
            x,
            continuum_state,
            call.mask,
            call.reset,
            target=embeddings,
            strength=self._strength(trace) if self.gated and self.has_trace else None,
            return_trace=call.traced == "levels",
        )
        trace = levels[0] if levels else trace
        return x + added, (mixer_state, continuum_state), trace if call.traced else None

    def _mix(self, x: Tensor, state: Any, call: Call) -> Mixed:
        if not self.has_trace:
            y, state = self.mixer(x, state, call.mask, call.reset)
            return y, state, None
        return remember(self.mixer, x, state, None, call._replace(traced=True) if self.gated else call)

    def _strength(self, trace: Any) -> Tensor:
        """The continuum's gate, `[batch, time]`: the memory's write strength, as a mean over its heads."""
        # From the gate's logit if the memory is frozen, so that the continuum goes on learning.
        return (trace.strength if self.mixer.writes else write_strength(trace.strength_logit)).mean(2)


def _mixer(config: HopeConfig) -> nn.Module:
    dim, heads = config.hidden_size, config.num_attention_heads
    if config.variant == "attention":
        return WindowAttention(dim, heads, window_size=None)
    sizes = dim, heads, config.memory_depth, config.memory_expansion, config.chunk_size
    shared: dict[str, Any] = dict(
        rate=config.memory_rate or 1.0, convolution_size=config.convolution_size, writes=config.memory_writes
    )
    if not config.self_modifying:
        return NeuralMemory(*sizes, momentum=False, **shared)
    period, objective = config.projection_chunk_size, config.self_modifying_objective
    return SelfModifyingMemory(*sizes, projection_chunk_size=period, objective=objective, **shared)


class HopeModel(Backbone):
    """A `HopeForCausalLM` without its head. `AutoModel` loads it."""

    config: HopeConfig
    _no_split_modules = ["HopeBlock", "ErrorMemory"]  # noqa: RUF012

    def __init__(self, config: HopeConfig) -> None:
        config._check()
        super().__init__(config, (HopeBlock(config) for _ in range(config.num_hidden_layers)))


class HopeForCausalLM(CausalLM, HopeModel):
    """A stack of Hope blocks with a language-model head. It is called like `TitansForCausalLM`."""

    config: HopeConfig
    _backbone_class = HopeModel


register(HopeConfig, HopeForCausalLM)
