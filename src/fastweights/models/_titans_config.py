"""The settings of a Titans model, and their checks."""

from typing import Any, Literal

from fastweights.models._config import Config
from fastweights.ops._network import DecayTo, NamedObjective, Rule
from fastweights.ops._scan import check_choice, check_sizes

Variant = Literal["mac", "mag", "mal", "lmm", "window", "full"]


class TitansConfig(Config):
    """The architecture of a `TitansForCausalLM`.

    Args:
        variant: memory as a context ("mac"), as a gate ("mag"), as a layer ("mal") or alone ("lmm");
            or a control without memory, with "window" or "full" attention.
        hidden_size, num_hidden_layers: the width and the number of blocks.
        num_attention_heads: heads of both attention and memory.
        intermediate_size: the feed-forward width; three times `hidden_size` if None.
        window_size: tokens that attention sees. For "mac" it is the segment, a multiple of `chunk_size`.
        persistent_tokens: learned prefix tokens in each block; 0 is none.
        chunk_size, convolution_size, memory_*: as in `NeuralMemory`. `memory_backend` is not saved.
        custom_memory: describes the `memory` that the model was given. It cannot be built with another.
    """

    _family = "Titans"
    _full_attention = "full"
    model_type = "fastweights_titans"

    variant: Variant = "mag"
    window_size: int = 128
    persistent_tokens: int = 4
    memory_objective: NamedObjective = "squared_error"
    memory_rule: Rule = "delta"
    memory_decay_to: DecayTo = "initial"
    memory_momentum: bool = True
    memory_decay: bool = True
    custom_memory: dict[str, Any] | None = None

    def _check(self) -> None:
        check_choice("variant", self.variant, Variant)
        check_choice("memory_objective", self.memory_objective, NamedObjective)
        check_choice("memory_rule", self.memory_rule, Rule)
        check_choice("memory_decay_to", self.memory_decay_to, DecayTo)
        super()._check()
        check_sizes(1, window_size=self.window_size)
        check_sizes(0, persistent_tokens=self.persistent_tokens)
        if self.variant == "mac" and self.window_size % self.chunk_size:
            raise ValueError(
                f"mac's window_size {self.window_size} does not divide into chunks of {self.chunk_size}; "
                f"use a multiple of {self.chunk_size}"
            )
