"""What a learning system says about one of its memories."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Level:
    """One memory of a nested system. A module or an optimizer lists its own in `memory_levels()`.

    Attributes:
        name: its place in the model or the optimizer.
        parameters: the numbers that it holds; for a memory in a model, those of one row.
        compresses: the stream that it learns from.
        objective: what an update improves.
        period: the tokens, or the optimizer steps, from one update to the next.
    """

    name: str
    parameters: int
    compresses: str
    objective: str
    period: int
    unit: Literal["token", "step"]
