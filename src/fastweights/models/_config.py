"""The settings of a Titans model, and their checks."""

import difflib
import inspect
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedConfig

from fastweights.layers._inputs import check_heads
from fastweights.ops._network import DecayTo, Rule
from fastweights.ops._scan import check_choice, check_sizes

Variant = Literal["mac", "mag", "mal", "lmm", "window", "full"]

FORMAT_VERSION = 1

_SHIM_MODULE = "modeling_fastweights"
_SHIM = '''"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""

from fastweights.models import TitansConfig, TitansForCausalLM

__all__ = ["TitansConfig", "TitansForCausalLM"]
'''


class TitansConfig(PreTrainedConfig):
    """The architecture of a `TitansForCausalLM`.

    Args:
        variant: memory as a context ("mac"), as a gate ("mag"), as a layer ("mal") or alone ("lmm");
            or a control without memory, with "window" or "full" attention.
        hidden_size, num_hidden_layers: the width and the number of blocks.
        num_attention_heads: heads of both attention and memory.
        intermediate_size: the feed-forward width; three times `hidden_size` if None.
        window_size: tokens that attention sees. For "mac" it is the segment, a multiple of `chunk_size`.
        persistent_tokens: learned prefix tokens in each block; 0 is none.
        chunk_size, convolution_size, memory_*: as in `NeuralMemory`.
    """

    model_type = "fastweights_titans"
    keys_to_ignore_at_inference = ["cache", "traces"]  # noqa: RUF012

    variant: Variant = "mag"
    vocab_size: int = 257
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    intermediate_size: int | None = None
    window_size: int = 128
    persistent_tokens: int = 4
    chunk_size: int = 64
    convolution_size: int = 4
    memory_depth: int = 2
    memory_expansion: int = 2
    memory_rule: Rule = "delta"
    memory_decay_to: DecayTo = "initial"
    memory_momentum: bool = True
    memory_decay: bool = True
    memory_writes: bool = True
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format {self.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade fastweights"
            )
        _refuse_misspellings(kwargs)
        if self.intermediate_size is None:
            self.intermediate_size = 3 * self.hidden_size
        self._check()
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Writes `config.json`, and a shim for programs that load it without importing this package."""
        self.auto_map = {
            "AutoConfig": f"{_SHIM_MODULE}.TitansConfig",
            "AutoModelForCausalLM": f"{_SHIM_MODULE}.TitansForCausalLM",
        }
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{_SHIM_MODULE}.py").write_text(_SHIM, encoding="utf-8")
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. Loading through the shim calls this, and saving would then copy our source."""

    def _check(self) -> None:
        check_choice("variant", self.variant, Variant)
        check_choice("memory_rule", self.memory_rule, Rule)
        check_choice("memory_decay_to", self.memory_decay_to, DecayTo)
        positive = (
            "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size "
            "window_size chunk_size memory_depth memory_expansion"
        )
        check_sizes(1, **{name: getattr(self, name) for name in positive.split()})
        check_sizes(0, persistent_tokens=self.persistent_tokens, convolution_size=self.convolution_size)
        check_heads(self.hidden_size, self.num_attention_heads)
        for name in ("memory_momentum", "memory_decay", "memory_writes", "tie_word_embeddings"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, got {getattr(self, name)!r}")
        if self.variant == "mac" and self.window_size % self.chunk_size:
            raise ValueError(
                f"mac's window_size {self.window_size} does not divide into chunks of {self.chunk_size}; "
                f"use a multiple of {self.chunk_size}"
            )


def _refuse_misspellings(extras: dict[str, Any]) -> None:
    """transformers stores any unknown setting in silence. One that resembles ours is a mistake."""
    ours = list(inspect.get_annotations(TitansConfig))
    for name in extras:
        close = [known for known in ours if known == f"memory_{name}"]
        if close := close or difflib.get_close_matches(name, ours, n=1, cutoff=0.85):
            raise ValueError(f"TitansConfig has no setting {name!r}; did you mean {close[0]!r}?")
