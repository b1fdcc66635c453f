"""Python's built-in help: real text that is on every machine."""

from pydoc_data.topics import topics
from typing import Literal

Part = Literal["train", "validation", "test"]
_PARTS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}


def help_text(part: Part) -> str:
    """One of three disjoint parts."""
    # Topics quote one another, so a line is kept only where it first appears.
    lines = dict.fromkeys(
        " ".join(line.split()) for name in sorted(topics) for line in topics[name].splitlines()
    )
    text = " ".join(lines)
    start, end = (int(share * len(text)) for share in _PARTS[part])
    return text[start:end]
