"""The demo's task: a random key hidden in real text, among other numbers, and asked for at the end."""

from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import torch
from torch import Tensor

DIGITS = 5
_LABEL = b"key: "
_STATEMENT = " The secret key: {}. "
_QUESTION = b"\nThe secret key: "
_DISTRACTORS = (
    " The page: {}. ",
    " The secret code: {}. ",
    " Ticket {} is open. ",
    " The total is {}. ",
    " {} ",
)

Part = Literal["train", "validation", "test"]
_PARTS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}


def filler_text(part: Part) -> bytes:
    """One of three disjoint parts of Python's built-in help."""
    # Topics quote one another, so a line is kept only where it first appears.
    lines = dict.fromkeys(
        " ".join(line.split()) for name in sorted(topics) for line in topics[name].splitlines()
    )
    text = " ".join(lines).encode()
    start, end = (int(share * len(text)) for share in _PARTS[part])
    return text[start:end]


@dataclass(frozen=True)
class RecallTask:
    """Samples in which at least `gap` bytes stand between the key and the question.

    With `near_misses`, half of the distractors follow a damaged copy of the key's own label. A long
    text holds a few such places by chance, and short ones too seldom for a model to learn from.
    """

    filler: bytes
    gap: int
    near_misses: bool = False

    def sample(self, rng: np.random.Generator, length: int, depth: float) -> Tensor:
        """`length` byte ids that end with the answer's digits. Depth 0 hides the key first, and 1 last."""
        key = _number(rng)
        statement, ending = _STATEMENT.format(key).encode(), _QUESTION + key.encode()
        room = length - len(statement) - len(ending)
        if room < self.gap:
            raise ValueError(f"length {length} is too short; use at least {length - room + self.gap}")
        before = round(depth * (room - self.gap))
        text = self._haystack(rng, before) + statement + self._haystack(rng, room - before) + ending
        return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()

    def _haystack(self, rng: np.random.Generator, length: int) -> bytes:
        text = bytearray()
        while len(text) < length:
            if self.near_misses:
                text += self._excerpt(rng, 40) + self._near_miss(rng) + self._excerpt(rng, 40)
            else:
                text += self._excerpt(rng, 200)
            text += _DISTRACTORS[rng.integers(len(_DISTRACTORS))].format(_number(rng)).encode()
        return bytes(text[:length])

    def _excerpt(self, rng: np.random.Generator, limit: int) -> bytes:
        """Fewer than `limit` bytes, from anywhere in the filler."""
        length = rng.integers(limit)
        start = rng.integers(len(self.filler) - length)
        return self.filler[start : start + length]

    def _near_miss(self, rng: np.random.Generator) -> bytes:
        while True:
            start, end = sorted(rng.integers(len(_LABEL) + 1, size=2))
            label = _LABEL[:start] + self._excerpt(rng, 3) + _LABEL[end:]
            if not label.endswith(_LABEL):
                return label + _number(rng).encode() + b" "


def _number(rng: np.random.Generator) -> str:
    return f"{rng.integers(10**DIGITS):0{DIGITS}}"
