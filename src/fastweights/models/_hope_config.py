"""The settings of a Hope model, and their checks."""

from typing import Literal

from fastweights.layers._continuum import Form, check_periods
from fastweights.layers._self_modifying import check_self_modifying
from fastweights.models._config import Config
from fastweights.ops._network import NamedObjective
from fastweights.ops._scan import check_choice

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
        self_modifying: False puts a `NeuralMemory` without momentum in the self-modifying memory's place.
        self_modifying_objective: the `objective` of `SelfModifyingMemory`.
        chunk_size, projection_chunk_size, convolution_size, memory_*: as in `SelfModifyingMemory`.
            `memory_writes` and `memory_backend` cover the continuum too. The second is not saved.
    """

    _family = "Hope"
    _full_attention = "attention"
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

    def _check(self) -> None:
        check_choice("variant", self.variant, Variant)
        super()._check()
        check_choice("continuum_form", self.continuum_form, Form)
        if self.continuum_periods != []:
            check_periods("continuum_periods", self.continuum_periods, self.continuum_form)
        if self.variant == "hope" and self.self_modifying:
            check_self_modifying(self.memory_depth, self.projection_chunk_size, self.self_modifying_objective)
