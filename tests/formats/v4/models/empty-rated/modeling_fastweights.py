"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""

from fastweights.models import TitansConfig, TitansForCausalLM, TitansModel

__all__ = ["TitansConfig", "TitansForCausalLM", "TitansModel"]
