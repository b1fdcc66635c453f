"""The Triton backend, for rule "delta" at depths 1 and 2.

It has the chunked backend's three stages: tables, writes and reads. Only the writes go a chunk at a
time, and they do no more than the next chunk needs. No kernel uses atomics, so results repeat.
"""

from fastweights.ops._triton._passes import backward, forward
from fastweights.ops._triton._step import step

__all__ = ["backward", "forward", "step"]
