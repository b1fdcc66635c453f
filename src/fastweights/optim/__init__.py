"""The optimizers of Nested Learning, and the levels of a model with its optimizer. They need torch alone."""

from fastweights.optim._deep_momentum import DeepMomentum
from fastweights.optim._delta_gd import DeltaGD
from fastweights.optim._delta_momentum import DeltaMomentum
from fastweights.optim._levels import describe_levels
from fastweights.optim._m3 import M3

__all__ = ["M3", "DeepMomentum", "DeltaGD", "DeltaMomentum", "describe_levels"]
