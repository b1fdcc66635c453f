"""Timing our layers beside their peers, for `fastweights bench`."""
