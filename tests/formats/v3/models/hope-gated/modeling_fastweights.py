"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""

from fastweights.models import HopeConfig, HopeForCausalLM, HopeModel

__all__ = ["HopeConfig", "HopeForCausalLM", "HopeModel"]
