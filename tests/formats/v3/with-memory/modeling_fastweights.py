"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""

from fastweights.pretrained.adapter import ModelWithMemoryLoader, WholeConfig

__all__ = ["ModelWithMemoryLoader", "WholeConfig"]
