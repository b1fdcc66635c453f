"""Named model sizes."""

from typing import Any

import torch

from fastweights.models._config import TitansConfig
from fastweights.models._titans import TitansForCausalLM

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "window_size",
    "persistent_tokens",
)
# The paper gives only its parameter counts and vocabulary; the shapes are ours.
_PRESETS = {
    "tiny": (257, 128, 2, 4, 256, 64, 4),
    "small": (257, 256, 4, 4, 640, 128, 4),
    "base": (257, 512, 8, 8, 1280, 256, 8),
    "170m": (32_000, 768, 12, 12, 2560, 512, 16),
    "340m": (32_000, 1024, 16, 16, 2560, 512, 16),
    "400m": (32_000, 1024, 19, 16, 2560, 512, 16),
    "760m": (32_000, 1536, 16, 24, 4224, 512, 16),
}


def preset(name: str, **changes: Any) -> TitansConfig:
    """The config of a named size: tiny, small, base, 170m, 340m, 400m or 760m. `changes` override it.

    Every variant gets as many parameters as "mag", so that comparisons are fair: the feed-forward
    width makes up the difference, unless `changes` sets `intermediate_size`.
    """
    if name.lower() not in _PRESETS:
        raise ValueError(f"preset must be one of {', '.join(_PRESETS)}, got {name!r}")
    settings = {**dict(zip(_FIELDS, _PRESETS[name.lower()], strict=True)), **changes}
    config = TitansConfig(**settings)
    if "intermediate_size" not in changes:
        missing = _count_parameters(TitansConfig(**{**settings, "variant": "mag"})) - _count_parameters(
            config
        )
        per_channel = 3 * config.hidden_size * config.num_hidden_layers
        # Multiples of 8 keep matrix products on their fast kernels.
        config.intermediate_size = settings["intermediate_size"] + 8 * round(missing / per_channel / 8)
        if config.intermediate_size < 1:
            raise ValueError(
                f"at width {config.hidden_size}, {config.variant} has more parameters than preset {name}'s "
                "mag even without a feed-forward network; set intermediate_size too"
            )
    return config


def _count_parameters(config: TitansConfig) -> int:
    with torch.device("meta"):
        return TitansForCausalLM(config).num_parameters()
