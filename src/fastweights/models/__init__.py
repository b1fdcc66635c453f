"""Titans and Hope as transformers models. Importing this package registers them with the Auto classes."""

from fastweights.models.cache import MemoryCache
from fastweights.models.hope import HopeForCausalLM, HopeModel
from fastweights.models.presets import matching_width, preset
from fastweights.models.settings import HopeConfig, TitansConfig
from fastweights.models.titans import TitansForCausalLM, TitansModel

__all__ = [
    "HopeConfig",
    "HopeForCausalLM",
    "HopeModel",
    "MemoryCache",
    "TitansConfig",
    "TitansForCausalLM",
    "TitansModel",
    "matching_width",
    "preset",
]
