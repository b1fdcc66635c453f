"""Titans and Hope as transformers models. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fastweights.models._cache import MemoryCache
from fastweights.models._hope import HopeForCausalLM, HopeModel
from fastweights.models._hope_config import HopeConfig
from fastweights.models._presets import preset
from fastweights.models._titans import TitansForCausalLM, TitansModel
from fastweights.models._titans_config import TitansConfig

__all__ = [
    "HopeConfig",
    "HopeForCausalLM",
    "HopeModel",
    "MemoryCache",
    "TitansConfig",
    "TitansForCausalLM",
    "TitansModel",
    "preset",
]

for _config, _model in ((TitansConfig, TitansForCausalLM), (HopeConfig, HopeForCausalLM)):
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _model._backbone_class)
    AutoModelForCausalLM.register(_config, _model)
