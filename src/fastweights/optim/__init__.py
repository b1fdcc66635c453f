"""Nested Learning's optimizers, a loss against forgetting, and a model's levels. They need torch alone."""

from fastweights.optim.delta_gd import DeltaGD
from fastweights.optim.dreams import Dreams
from fastweights.optim.levels import describe_levels
from fastweights.optim.momentum import M3, DeepMomentum, DeltaMomentum

__all__ = ["M3", "DeepMomentum", "DeltaGD", "DeltaMomentum", "Dreams", "describe_levels"]
