"""Checking a folder against the texts that it claims to have read. This is `Reader.verify`.

The texts are read again from an empty memory, and each revision must come out bit for bit. After a `forget`
that cannot be: the forgotten text had a say in which slots were kept, and it is gone. The replay then keeps
the tokens that have a slot now, and each of those slots must come out bit for bit, but for its worth.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped
from fastweights.pretrained.identity import ids_digest, tensors_digest
from fastweights.reader.frozen_model import FrozenModel, Text
from fastweights.reader.learning import ModelWithMemory, Reading
from fastweights.reader.log import Log, LogEntry, span
from fastweights.reader.memory import ReaderState
from fastweights.reader.slots import moved_past, own_content


def replay(
    log: Log, current: ReaderState, with_memory: ModelWithMemory, texts: Iterable[Text], progress: bool
) -> int:
    """Raises unless `texts` make the `current` state of `log`. Returns the number of reads replayed."""
    base, held = with_memory.base, {read.revision: read for read in log.documents()}
    given = by_hash(base, texts, {read.text_hash for read in held.values()})
    for read in held.values():
        if read.text_hash not in given:
            raise InputError(
                f"revision {read.revision} read {read.source or 'a text'!r}, whose hash none of these "
                "texts has; give it, unchanged"
            )
    reads = [entry for entry in log.lineage() if entry.action == "read"]
    retracing = with_memory.slots_alone if len(held) < len(reads) else None
    state = with_memory.blank
    with retracing.retracing(current) if retracing else nullcontext():
        for previous, read in zip([None, *reads], reads, strict=False):
            with _threads(read.threads):
                if previous and previous.source != read.source:
                    state = with_memory.end_document(state)
                if retracing and read.revision not in held:
                    state = moved_past(state, span(read).stop, retracing.chunk_size)
                    continue
                label = f"Revision {read.revision}" if progress else None
                reading, state = with_memory.run(state, base.ids(given[read.text_hash]), True, label)
            if not retracing:
                _check_read(read, reading, state, base)
    content = own_content if retracing else ReaderState.tensors
    if tensors_digest(content(state)) != tensors_digest(content(current)):
        cause = _explanation(reads[-1], base) if reads else "it was altered"
        raise InputError(f"revision {log.revision} differs from a replay of the texts that it holds; {cause}")
    return len(held)


def _check_read(read: LogEntry, reading: Reading, state: ReaderState, base: FrozenModel) -> None:
    logged = reading.tokens == read.tokens and math.isclose(reading.loss, read.surprise or 0, rel_tol=1e-6)
    if not logged or tensors_digest(state.tensors()) != read.memory_hash:
        raise InputError(
            f"revision {read.revision} differs from a replay of its text (surprise "
            f"{read.surprise:.6f}, now {reading.loss:.6f}); {_explanation(read, base)}"
        )


def by_hash(base: FrozenModel, texts: Any, wanted: set[str | None]) -> dict[str | None, Text]:
    """`texts`, which may also be a single text, under the hashes that the log would have for them."""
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


def _explanation(entry: LogEntry, base: FrozenModel) -> str:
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
