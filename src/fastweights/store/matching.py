"""Finding the items that say what a new text says, or nearly."""

from collections import Counter

import numpy as np

from fastweights.store.background import Background
from fastweights.store.mirror import Mirror
from fastweights.store.ranking import best, bm25
from fastweights.store.records import Record, Records
from fastweights.store.repeats import differ_in_details, share_most_words, wording
from fastweights.store.values import Item
from fastweights.store.words import COMMON, LISTENER, SPEAKER, term_set, terms

_CANDIDATES, _MOST_CONFLICTS = 10, 5
_LOOKUP_TERMS = 6
# Only this many items, chosen by their sketches, have their vectors compared.
_SHORTLIST = 1000


def copies(records: Records, text: str, source: str) -> list[Record]:
    """The current and quarantined items that say the same. "I resign" is news from each new speaker."""
    found = records.saying(text, "state != 'superseded'")
    personal = found and term_set(text) & (SPEAKER | LISTENER)
    return [record for record in found if not personal or record.source == source]


def conflicts(
    records: Records,
    mirror: Mirror,
    slots: np.ndarray,
    text: str,
    vector: np.ndarray,
    background: Background,
    corrected: str | None,
) -> tuple[Item, ...]:
    """The items in `slots` that nearly repeat `text`, one for each wording, but for the `corrected` text."""
    if not len(slots):
        return ()
    near = mirror.near(vector, slots, _SHORTLIST)
    # An embedder may miss what differs by one word, so the index is asked too.
    counts = Counter(terms(text))
    words = sorted(counts.keys() - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    candidates = np.union1d(
        near[best(mirror.cosines(vector, near) + 1, _CANDIDATES)],
        slots[best(bm25(records, mirror, slots, words), _CANDIDATES)],
    )
    seen, found = {wording(text), wording(corrected or text)}, []
    for cosine, slot in sorted(
        zip(mirror.cosines(vector, candidates), candidates, strict=True), reverse=True
    ):
        record = records.at(mirror["number"][slot])
        other = record.text or ""
        similarity = background.similarity(cosine)
        nearly = share_most_words(counts, Counter(terms(other))) or differ_in_details(text, other, similarity)
        if nearly and wording(other) not in seen:
            seen.add(wording(other))
            found.append(records.item(record))
        if len(found) == _MOST_CONFLICTS:
            break
    return tuple(found)
