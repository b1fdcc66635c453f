"""Titans and Hope as transformers models. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModelForCausalLM

from fastweights.models._cache import MemoryCache
from fastweights.models._hope import HopeForCausalLM
from fastweights.models._hope_config import HopeConfig
from fastweights.models._presets import preset
from fastweights.models._titans import TitansForCausalLM
from fastweights.models._titans_config import TitansConfig

__all__ = ["HopeConfig", "HopeForCausalLM", "MemoryCache", "TitansConfig", "TitansForCausalLM", "preset"]

for _config, _model in ((TitansConfig, TitansForCausalLM), (HopeConfig, HopeForCausalLM)):
    AutoConfig.register(_config.model_type, _config)
    AutoModelForCausalLM.register(_config, _model)
