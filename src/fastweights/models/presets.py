"""Named model sizes, and how models of different kinds get equal numbers of parameters."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import torch
from torch import nn

from fastweights.common.checks import check
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.hope import HopeForCausalLM
from fastweights.models.settings import HOPES, HopeConfig, MakeMemory, TitansConfig
from fastweights.models.titans import TitansForCausalLM
from fastweights.models.user_parts import MakeMixer

_SHAPE = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_FIELDS = (*_SHAPE, "intermediate_size", "window_size", "persistent_tokens")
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
# The settings that move a preset's number of parameters. A change of any other is made up for.
_SIZES = (*_SHAPE, "tie_word_embeddings")
_WIDEST = 2**20

CONFIGS: dict[str, type[Config]] = {"titans": TitansConfig, "hope": HopeConfig}


def preset(
    name: str,
    *,
    model: str = "titans",
    memory: MakeMemory | None = None,
    mixers: Mapping[str, MakeMixer] | None = None,
    **changes: Any,
) -> Any:
    """The config of a named size: tiny, small, base, 170m, 340m, 400m or 760m. `changes` override it.

    `model` is "titans", for a `TitansConfig`, or "hope", for a `HopeConfig`. Every model gets as many
    parameters as the default "mag" of its width, blocks, heads and vocabulary, so that comparisons are fair:
    the feed-forward width makes up the difference, unless `changes` sets `intermediate_size`.

    `memory` and `mixers` are as in `TitansForCausalLM`. Give the model the same ones.
    """
    check(_PRESETS, preset=name.lower())
    check(CONFIGS, model=model)
    sizes: dict[str, Any] = dict(zip(_FIELDS, _PRESETS[name.lower()], strict=True))
    kind = CONFIGS[model]
    settings = kind._in_use(sizes, changes) | changes
    config = kind(**settings)
    # A config stores any other name as a note.
    if unknown := sorted(changes.keys() - {field.name for field in fields(kind)}):
        raise kind._no_such_setting(unknown[0])
    if memory is not None or mixers or getattr(config, "layer_pattern", None):
        with torch.device("meta"):
            config = build(config, memory, mixers).config
    if "intermediate_size" in changes:
        return config

    def with_width(width: int) -> CausalLM:
        return build(kind(**{**settings, "intermediate_size": width}), memory, mixers)

    mag = TitansConfig(**sizes | {size: changes[size] for size in _SIZES if size in changes})
    budget = _count_parameters(mag)
    if _count_parameters(config, memory, mixers) == budget:
        return config
    try:
        config.intermediate_size = matching_width(with_width, budget, width_multiple(config))
    except ValueError:
        raise ValueError(
            f"at width {config.hidden_size}, {config.variant} has more parameters than preset {name}'s "
            "mag even without a feed-forward network; set intermediate_size too"
        ) from None
    return config


def build(
    config: Config, memory: MakeMemory | None = None, mixers: Mapping[str, MakeMixer] | None = None
) -> CausalLM:
    """An untrained model. `memory` and `mixers` are as in `TitansForCausalLM`."""
    if isinstance(config, HopeConfig):
        if memory is not None or mixers:
            raise ValueError(
                'Hope takes no memory, rule or mixer of your own; put "hope" in the layer_pattern of Titans'
            )
        return HopeForCausalLM(config)
    assert isinstance(config, TitansConfig)
    return TitansForCausalLM(config, memory=memory, mixers=mixers)


def count_parameters(make: Callable[[], nn.Module]) -> int:
    """The parameters of the module that `make` builds. It runs on the meta device, and takes no memory."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in make().parameters())


def _count_parameters(config: Config, *code: Any) -> int:
    return count_parameters(lambda: build(config, *code))


def matching_width(make: Callable[[int], nn.Module], parameters: int, multiple: int = 8) -> int:
    """The width, a multiple of `multiple`, at which the module `make(width)` is nearest to `parameters`.

    The width may be any size with which the parameters never fall. Modules are built on the meta device.

    Example:
        >>> fw.models.matching_width(lambda width: torch.nn.Linear(width, width), 10_000)
        96
    """

    @cache
    def count(steps: int) -> int:
        return count_parameters(lambda: make(steps * multiple))

    if count(1) - parameters > (count(2) - count(1)) / 2:
        raise ValueError(
            f"at width {multiple} the model already has {count(1):,} parameters; ask for more than "
            f"{parameters:,}, or make it smaller in another way"
        )
    low, high = 1, 2
    while count(high) < parameters:
        if high * multiple >= _WIDEST:
            raise ValueError(
                f"the model does not reach {parameters:,} parameters; let it grow with the width"
            )
        # A feed-forward width adds parameters in proportion, so that one step along this line finds it.
        slope = (count(high) - count(low)) / (high - low)
        further = math.ceil((parameters - count(high)) / slope) if slope else high
        low, high = high, min(high + further, math.ceil(_WIDEST / multiple))
    if high > 2 and count(high - 1) >= parameters:
        high = bisect_left(range(high), parameters, low, key=count)
    return multiple * min(high - 1, high, key=lambda steps: abs(count(steps) - parameters))


def width_multiple(config: Config) -> int:
    """8 for each level of a continuum, which keeps matrix products on their fast kernels."""
    if isinstance(config, TitansConfig) and (hopes := [m for m, _ in config._pattern() if m in HOPES]):
        config = config._hope(hopes[0])
    return 8 * max(1, len(getattr(config, "continuum_periods", ())))
