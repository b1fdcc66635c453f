"""Hope, equations 94–97 of Nested Learning (arXiv 2512.24695): the config, the block and the model.

Where a transformer has attention, Hope has a `SelfModifyingMemory`. Where it has a feed-forward network, Hope
has a `ContinuumMemory`. The variant "attention" keeps the attention.
"""

from typing import Any, Literal

from torch import Tensor, nn

from fastweights.common.checks import check_choice
from fastweights.layers import (
    ContinuumMemory,
    MemoryTrace,
    NeuralMemory,
    SelfModifyingMemory,
    WindowAttention,
)
from fastweights.layers.continuum import Form, check_periods
from fastweights.layers.functional import normed
from fastweights.layers.gates import write_strength
from fastweights.layers.norm import RMSNorm
from fastweights.layers.self_modifying import check_self_modifying
from fastweights.models.base import Backbone, Block, CausalLM, Traced, register, remember
from fastweights.models.config import Config
from fastweights.ops.network import NamedObjective

Variant = Literal["hope", "attention"]


class HopeConfig(Config):
    """The architecture of a `HopeForCausalLM`.

    Args:
        variant: "hope" has self-modifying Titans before its continuum, and "attention" has full attention.
        hidden_size, num_hidden_layers: the width and the number of blocks.
        num_attention_heads: heads of the memory, or of attention.
        intermediate_size: the hidden width of all levels together; three times `hidden_size` if None.
        continuum_periods: each level's period. None is one, two and four times `chunk_size`.
            An empty list puts an ordinary feed-forward network in the continuum's place.
        continuum_form: as in `ContinuumMemory`.
        continuum_gated: True, the default where a block has both, lets the continuum learn from a token only
            as hard as the memory writes it. So filler that the memory ignores cannot move the continuum
            either. False is the paper's continuum, which learns from every token.
        error_memory_size: as in `TitansConfig`.
        self_modifying: False puts a `NeuralMemory` without momentum in the self-modifying memory's place.
        self_modifying_objective: the `objective` of `SelfModifyingMemory`.
        chunk_size, projection_chunk_size, convolution_size, memory_*: as in `SelfModifyingMemory`.
            `memory_writes` and `memory_backend` cover the continuum too. The second is not saved.

    Example:
        >>> fw.HopeConfig(chunk_size=16).continuum_periods
        [16, 32, 64]
    """

    _family = "Hope"
    model_type = "fastweights_hope"

    variant: Variant = "hope"
    continuum_periods: list[int] | None = None
    continuum_form: Form = "sequential"
    self_modifying: bool = True
    projection_chunk_size: int | None = None
    self_modifying_objective: NamedObjective = "dot_product"

    def _fill_defaults(self) -> None:
        super()._fill_defaults()
        if self.projection_chunk_size is None:
            self.projection_chunk_size = self.chunk_size
        if self.continuum_periods is None and isinstance(size := self.chunk_size, int):
            self.continuum_periods = [size, 2 * size, 4 * size]
        elif isinstance(self.continuum_periods, tuple):
            self.continuum_periods = list(self.continuum_periods)

    def _idle_settings(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        own = "projection_chunk_size", "self_modifying_objective"
        if self.variant == "attention":
            memory = (
                *own,
                "self_modifying",
                "memory_depth",
                "memory_expansion",
                "memory_rate",
                "continuum_gated",
            )
            idle |= dict.fromkeys(memory, "attention stands in the memory's place")
        elif not self.self_modifying:
            idle |= dict.fromkeys(own, "the memory does not modify itself")
        if self.continuum_periods in ([], ()):
            idle |= dict.fromkeys(("continuum_form", "continuum_gated"), "there is no continuum")
        return idle

    def _default(self, name: str) -> Any:
        return self.chunk_size if name == "projection_chunk_size" else super()._default(name)

    def _state_is_bounded(self) -> bool:
        return self.variant != "attention"

    def _check(self) -> None:
        check_choice("variant", self.variant, Variant)
        super()._check()
        check_choice("continuum_form", self.continuum_form, Form)
        if self.continuum_periods != []:
            check_periods("continuum_periods", self.continuum_periods, self.continuum_form)
        if self.variant == "hope" and self.self_modifying:
            check_self_modifying(self.memory_depth, self.projection_chunk_size, self.self_modifying_objective)


def periods_within(length: int, chunk_size: int) -> list[int]:
    """The default periods, halved until the longest ends inside a training sample of `length` tokens.

    A level whose period never ends in training cannot learn its rate.
    """
    while chunk_size > 1 and 4 * chunk_size >= length:
        chunk_size //= 2
    return [chunk_size, 2 * chunk_size, 4 * chunk_size]


class HopeBlock(Block):
    """A sequence mixer, then a continuum memory, each on a residual path."""

    def __init__(self, config: HopeConfig) -> None:
        super().__init__()
        dim, periods = config.hidden_size, config.continuum_periods
        inner = config._feed_forward_size()
        self.mixer_norm = RMSNorm(dim)
        self.mixer = _make_mixer(config)
        self.has_trace = not isinstance(self.mixer, WindowAttention)
        self.continuum, self.gated = None, bool(config.continuum_gated and periods)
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
        traced: Traced = False,
    ) -> tuple[Tensor, Any, Any]:
        mixer_state, continuum_state = state or (None, None)
        inputs = normed(self.mixer_norm, x, self._backend), mixer_state, mask, reset
        if isinstance(self.mixer, WindowAttention):
            (mixed, mixer_state), trace = self.mixer(*inputs), None
        else:
            mixed, mixer_state, trace = remember(self.mixer, *inputs, None, bool(traced) or self.gated)
        x = x + mixed
        if self.continuum is None:
            added = self.feed_forward(x)
        else:
            strength = self._strength(trace) if self.gated and trace else None
            added, continuum_state, *levels = self.continuum(
                x,
                continuum_state,
                mask,
                reset,
                target=embeddings,
                strength=strength,
                return_trace=traced == "levels",
            )
            trace = levels[0] if levels else trace
        return x + added, (mixer_state, continuum_state), trace if traced else None

    def _strength(self, trace: MemoryTrace) -> Tensor:
        """The continuum's gate, `[batch, time]`."""
        # From the gate's logit if the memory is frozen, so that the continuum goes on learning.
        return (trace.strength if self.mixer.writes else write_strength(trace.strength_logit)).mean(2)


class HopeModel(Backbone):
    """A `HopeForCausalLM` without its head. `AutoModel` loads it."""

    config: HopeConfig
    _no_split_modules = ["HopeBlock", "ErrorMemory"]  # noqa: RUF012

    def __init__(self, config: HopeConfig) -> None:
        super().__init__(config, (HopeBlock(config) for _ in range(config.num_hidden_layers)))


class HopeForCausalLM(CausalLM, HopeModel):
    """A stack of Hope blocks with a language-model head. It is called like `TitansForCausalLM`.

    Example:
        >>> model = fw.HopeForCausalLM(fw.models.preset("tiny", model="hope"))
        >>> model.generate(torch.tensor([list(b"Hello")]), max_new_tokens=3).shape
        torch.Size([1, 8])
    """

    config: HopeConfig
    _backbone_class = HopeModel


register(HopeConfig, HopeForCausalLM)


def _make_mixer(config: HopeConfig) -> nn.Module:
    dim, heads = config.hidden_size, config.num_attention_heads
    if config.variant == "attention":
        return WindowAttention(dim, heads, window_size=None)
    sizes = dim, heads, config.memory_depth, config.memory_expansion, config.chunk_size
    shared: dict[str, Any] = {"convolution_size": config.convolution_size, "writes": config.memory_writes}
    shared["rate"] = config.memory_rate or 1.0
    if not config.self_modifying:
        return NeuralMemory(*sizes, momentum=False, **shared)
    return SelfModifyingMemory(
        *sizes,
        projection_chunk_size=config.projection_chunk_size,
        objective=config.self_modifying_objective,
        **shared,
    )
