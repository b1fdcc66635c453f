"""Checking a memory folder against the texts that it claims to have read."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastweights.common.errors import InputError
from fastweights.pretrained.identity import ids_digest, tensors_digest
from fastweights.pretrained.messages import shown
from fastweights.reader.base import Base, Text
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.learning import Learning
from fastweights.reader.log import LogEntry


def replay(folder: MemoryFolder, learning: Learning, texts: Iterable[Text], progress: bool) -> int:
    folder.check_kept()
    base, reads = learning.base, folder.log.lineage()
    by_hash = _by_hash(base, texts, {entry.text_hash for entry in reads})
    for entry in reads:
        if entry.text_hash not in by_hash:
            raise InputError(
                f"revision {entry.revision} read {entry.source or 'a text'!r}, whose hash none of these "
                "texts has; give it, unchanged"
            )
    state = learning.blank
    for entry in reads:
        label = f"Revision {entry.revision}" if progress else None
        with _threads(entry.threads):
            reading, state = learning.run(state, base.ids(by_hash[entry.text_hash]), True, label)
        logged = reading.tokens == entry.tokens and math.isclose(
            reading.loss, entry.surprise or 0, rel_tol=1e-6
        )
        if not logged or tensors_digest(state.tensors()) != entry.memory_hash:
            raise InputError(
                f"revision {entry.revision} differs from a replay of its text (surprise "
                f"{entry.surprise:.6f}, now {reading.loss:.6f}); {_explanation(entry, base)}"
            )
    return len(reads)


def _by_hash(base: Base, texts: Any, wanted: set[str | None]) -> dict[str | None, Text]:
    given = [texts] if isinstance(texts, str | Mapping) else list(texts)
    if given and not isinstance(given[0], str | Mapping) and not np.ndim(given[0]):
        given = [texts]  # One row of ids.
    found: dict[str | None, Text] = {base.digest(text): text for text in given}
    # A str that was read with its special tokens is logged by its ids.
    for text in given:
        if isinstance(text, str) and not wanted <= found.keys() and base.has_special_tokens(text):
            ids = base.marked_ids(text)
            found[ids_digest(ids)] = ids
    return found


def _explanation(entry: LogEntry, base: Base) -> str:
    then, now = (
        "on {device} in {dtype} with torch {torch}".format_map(facts)
        for facts in (vars(entry), base.arithmetic())
    )
    if then == now:
        return "it was altered, or read on another kind of processor"
    return f"it was read {shown(then)} and replayed {now}, so verify it as it was read"


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    """The order of a sum, and so its last bits, depend on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
