"""Titans as transformers models. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModelForCausalLM

from fastweights.models._cache import TitansCache
from fastweights.models._config import TitansConfig
from fastweights.models._presets import preset
from fastweights.models._titans import TitansForCausalLM

__all__ = ["TitansCache", "TitansConfig", "TitansForCausalLM", "preset"]

AutoConfig.register(TitansConfig.model_type, TitansConfig)
AutoModelForCausalLM.register(TitansConfig, TitansForCausalLM)
