"""Checking a folder against the texts that it claims to have read. This is `Reader.verify`.

The texts are read again from an empty memory, and each revision must come out bit for bit. After a `forget`,
the `worth` of later slots cannot be computed again, as they were scored with the forgotten text in the
memory. The replay then keeps just the tokens that have a slot now, and compares all else of those slots.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.pretrained.identity import ids_digest, tensors_digest
from fastweights.reader.frozen_model import FrozenModel, Text
from fastweights.reader.learning import ModelWithMemory
from fastweights.reader.log import Log, LogEntry
from fastweights.reader.memory import ReaderState
from fastweights.reader.settings import used_removed_update
from fastweights.reader.slots import WithSlots, moved_past, own_content


def replay(log: Log, current: ReaderState, base: FrozenModel, texts: Iterable[Text], progress: bool) -> int:
    """Raises unless `texts` make the `current` state of `log`. Returns the number of reads replayed."""
    held = {read.revision: read for read in log.documents()}
    given = by_hash(base, texts, {read.text_hash for read in held.values()})
    for read in held.values():
        if read.text_hash not in given:
            raise InputError(
                f"revision {read.revision} read {read.source or 'a text'!r}, whose hash none of these "
                "texts has; give it, unchanged"
            )
    reads = [entry for entry in log.lineage() if entry.action == "read"]
    model, has_forgotten = ModelWithMemory(base, log.settings), len(held) < len(reads)
    if has_forgotten and isinstance(model.memory, WithSlots):
        model.memory.staying = current.learned.get("slots.positions", torch.empty(0, dtype=torch.long))
    state = model.blank
    for previous, read in zip([None, *reads], reads, strict=False):
        with _threads(read.threads):
            if previous and previous.source != read.source:
                state = model.end_document(state)
            if read.revision not in held:
                state = moved_past(state, read.span.stop, log.settings.chunk_size)
                continue
            label = f"Revision {read.revision}" if progress else None
            reading, state = model.run(state, base.ids(given[read.text_hash]), True, label)
        if has_forgotten:
            continue
        as_logged = reading.tokens == read.tokens and math.isclose(
            reading.loss, read.surprise or 0, rel_tol=1e-6
        )
        if not as_logged or tensors_digest(state.tensors()) != read.memory_hash:
            raise InputError(
                f"revision {read.revision} differs from a replay of its text (surprise "
                f"{read.surprise:.6f}, now {reading.loss:.6f}); {_explanation(log, read, base)}"
            )
    content = own_content if has_forgotten else ReaderState.tensors
    if tensors_digest(content(state)) != tensors_digest(content(current)):
        cause = _explanation(log, reads[-1], base) if reads else "it was altered"
        raise InputError(f"revision {log.revision} differs from a replay of the texts that it holds; {cause}")
    return len(held)


def by_hash(base: FrozenModel, texts: Any, wanted: set[str | None]) -> dict[str | None, Text]:
    """`texts`, which may also be a single text, under the hashes that the log would have for them."""
    given = [texts] if isinstance(texts, str | Mapping) else list(texts)
    if given and not isinstance(given[0], str | Mapping) and not np.ndim(given[0]):
        given = [texts]  # One row of ids.
    found: dict[str | None, Text] = {base.digest(text): text for text in given}
    # A str that was read with its special tokens is logged by its ids.
    for text in given:
        if not wanted <= found.keys() and (ids := base.marked(text)) is not text:
            found[ids_digest(ids)] = ids
    return found


def _explanation(log: Log, entry: LogEntry, base: FrozenModel) -> str:
    if used_removed_update(log.header["settings"]):
        return (
            "this folder was made with several periods or with delta_momentum, and what those learned cannot "
            "be replayed any more; its files do match their hashes, and an earlier release can replay it"
        )
    then, now = (
        "on {device} in {dtype} with torch {torch}".format_map(facts)
        for facts in (vars(entry), base.arithmetic())
    )
    if then == now:
        return "it was altered, or read on another kind of processor or by another release of fastweights"
    return f"it was read {escaped(then)} and replayed {now}, so verify it as it was read"


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    """Uses `count` threads. The order of a sum, and so its last bits, depend on their number."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
