"""Named model sizes."""

from dataclasses import fields
from typing import Any

import torch

from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.hope import HopeConfig, HopeForCausalLM
from fastweights.models.titans import TitansConfig, TitansForCausalLM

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


CONFIGS: dict[str, type[Config]] = {"titans": TitansConfig, "hope": HopeConfig}


def preset(name: str, *, model: str = "titans", **changes: Any) -> Any:
    """The config of a named size: tiny, small, base, 170m, 340m, 400m or 760m. `changes` override it.

    `model` is "titans", for a `TitansConfig`, or "hope", for a `HopeConfig`. Every variant of both gets as
    many parameters as "mag", so that comparisons are fair: the feed-forward width makes up the difference,
    unless `changes` sets `intermediate_size`.
    """
    if name.lower() not in _PRESETS:
        raise ValueError(f"preset must be one of {', '.join(_PRESETS)}, got {name!r}")
    if model not in CONFIGS:
        raise ValueError(f"model must be one of {', '.join(CONFIGS)}, got {model!r}")
    sizes = dict(zip(_FIELDS, _PRESETS[name.lower()], strict=True))
    kind = CONFIGS[model]
    settings = {**_taken_by(kind, sizes), **changes}
    config = kind(**settings)
    # A config stores any other name as a note. One set of sizes may serve both families, window and all.
    known = {field.name for field in fields(kind)} | {"window_size"}
    if unknown := sorted(changes.keys() - known):
        raise ValueError(kind._no_such_setting(unknown[0]))
    if "intermediate_size" in changes:
        return config

    def count(width: int) -> int:
        return _count_parameters(kind(**{**settings, "intermediate_size": width}))

    mag = TitansConfig(**{**sizes, **_taken_by(TitansConfig, changes), "variant": "mag"})
    # Multiples of 8, in each level of a continuum, keep matrix products on their fast kernels.
    unit = 8 * max(1, len(getattr(config, "continuum_periods", ())))
    width = unit * round(sizes["intermediate_size"] / unit)
    ours = count(width)
    config.intermediate_size = width + unit * round(
        (_count_parameters(mag) - ours) / (count(width + unit) - ours)
    )
    if config.intermediate_size < 1:
        raise ValueError(
            f"at width {config.hidden_size}, {config.variant} has more parameters than preset {name}'s "
            "mag even without a feed-forward network; set intermediate_size too"
        )
    return config


def build(config: Config) -> CausalLM:
    """An untrained model."""
    if isinstance(config, HopeConfig):
        return HopeForCausalLM(config)
    assert isinstance(config, TitansConfig)
    return TitansForCausalLM(config)


def _taken_by(kind: type[Config], settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in kind._settings()}


def _count_parameters(config: Config) -> int:
    with torch.device("meta"):
        return build(config).num_parameters()
