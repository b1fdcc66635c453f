"""A document as items: the one way in which `sync`, `remember_document` and a reader's index cut a text."""

import math
from typing import Any

from fastweights.data.passages import split
from fastweights.store.texts.credentials import masked, masked_keys

# By `estimate_tokens`. Passages of 100 or of 240 were found less often.
PASSAGE = 160
LONGEST_DOCUMENT = 2_000_000  # characters, of a text that passes the gate


class NotSynced(UserWarning):
    """About a file that `sync` left as it was."""


def estimate_tokens(text: str) -> int:
    """A third of the UTF-8 bytes: an overestimate for English, and about right for Chinese."""
    return math.ceil(len(text.encode()) / 3)


def document_entries(text: str, name: str = "", keep_secrets: bool = False) -> list[dict[str, Any]]:
    """The `text` and `metadata` of an item for each passage, in order. Its `source` should be the `name`.

    A text's first line has the file's name and the headings above it, which `metadata["heading"]` has alone.
    """
    if not keep_secrets:
        # Before the text is cut, as the second half of a key no longer looks like one.
        text, name = masked(text), masked_keys(name)
    return [
        {"text": passage.headed(" ".join(name.split())), "metadata": {"heading": passage.heading}}
        for passage in split(text, PASSAGE, estimate_tokens, name)
    ]
