"""Finding the items that say what a new text says, or nearly."""

import numpy as np

from fastweights.store._mirror import Mirror
from fastweights.store._ranking import best, bm25
from fastweights.store._records import Record, Records
from fastweights.store._repeats import fingerprint, nearly_repeats
from fastweights.store._values import Item
from fastweights.store._words import COMMON, LISTENER, SPEAKER, term_set

_CANDIDATES, _MOST_CONFLICTS = 10, 5
_LOOKUP_TERMS = 6


def copies(records: Records, text: str, source: str) -> list[Record]:
    """The current and quarantined items that say the same. "I resign" is news from each new speaker."""
    found = records.where("fingerprint = :print AND state != 'superseded'", print=fingerprint(text))
    personal = found and term_set(text) & (SPEAKER | LISTENER)
    return [record for record in found if not personal or record.source == source]


def conflicts(
    records: Records, mirror: Mirror, slots: np.ndarray, text: str, vector: np.ndarray, corrected: str | None
) -> tuple[Item, ...]:
    """The items in `slots` that nearly repeat `text`, but for the one whose id is `corrected`."""
    if not len(slots):
        return ()
    cosines = mirror.cosines(vector)[slots]
    # An embedder may miss what differs by one word, so the index is asked too.
    words = sorted(term_set(text) - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    places = {*best(cosines + 1, _CANDIDATES), *best(bm25(records, mirror, slots, words), _CANDIDATES)}
    own, found = fingerprint(text), []
    for place in sorted(places, key=lambda place: (-cosines[place], -place)):
        record = records.at(mirror["number"][slots[place]])
        other = record.text or ""
        if (
            record.id != corrected
            and fingerprint(other) != own
            and nearly_repeats(text, other, cosines[place])
        ):
            found.append(records.item(record))
        if len(found) == _MOST_CONFLICTS:
            break
    return tuple(found)
