"""Finding the items that a new text repeats, nearly repeats or seems to change."""

from collections.abc import Iterator

import numpy as np

from fastweights.store.index.mirror import SUPERSEDED, Mirror
from fastweights.store.index.ranks import best
from fastweights.store.items import DAY, PAUSE, TIERS, Item, Record
from fastweights.store.labels import label_key, labels_of
from fastweights.store.lifecycle import Records
from fastweights.store.search.changes import replaces, tells_of_change
from fastweights.store.search.pool import Pool, Words
from fastweights.store.texts.terms import (
    COMMON,
    LISTENER,
    SPEAKER,
    differ_in_details,
    sentences,
    share_most_words,
    template,
    term_counts,
    term_set,
    without_codes,
    wording,
)

# Near-repeats are sought among the 10 best matches by meaning, and the 10 best by the 6 longest terms.
_CANDIDATES, _LOOKUP_TERMS = 10, 6
_MOST_POSTINGS = 500  # A more frequent term does little to find one item.
_MOST_CONFLICTS = 5
# A short text that tells of a change is taken to change the nearest item, if they are this alike.
_SAME_MATTER, _SHORT = 0.42, 2
# This many lines in a day that differ only in their digits are a log. With codes, one line is enough.
_SERIES = 3


def copies(records: Records, of: Record, near: float | None = None) -> Iterator[Record]:
    """The current and quarantined items that have the wording and all the labels of `of`.

    A text with "I" or "you" matches only its own source's items: "I resign" is news from each new speaker.
    With `near`, episodic items that were said over a pause away from that time are left out.
    """
    mirror, text = records.mirror(), of.text or ""
    slots = mirror.like([of])
    slots = slots[mirror["state"][slots] != SUPERSEDED]
    if len(slots) and term_set(text) & (SPEAKER | LISTENER):
        slots = slots[mirror["source"][slots] == mirror.sources.get(of.source, -1)]
    if len(slots) and near is not None:
        is_event = mirror["tier"][slots] == TIERS.index("episodic")
        slots = slots[~is_event | (np.abs(mirror["created"][slots] - near) <= PAUSE)]
    return (each for each in map(records.at, mirror["number"][slots]) if _saying(each) == _saying(of))


def _saying(record: Record) -> tuple[str, str]:
    return wording(record.text or ""), label_key(**labels_of(record))


def conflicts(
    pool: Pool, new: Record, vector: np.ndarray, corrected: str | None
) -> tuple[list[Item], list[Item]]:
    """The items that nearly repeat `new`, closest first, and the one that it may change in other words.

    There is one item for each wording. Exact copies are left out, and so is the `corrected` text, which the
    caller already knows of.
    """
    if not len(pool):
        return [], []
    mirror, text = pool.mirror, new.text or ""
    cosines = mirror.cosines(vector)
    # An embedder may miss a text that differs by one word, so the word index gives candidates too.
    counts = term_counts(text)
    words = sorted(counts.keys() - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    candidates = {
        *cosines.then(lambda cosine, member: (cosine + 1) * member, pool.members).best(_CANDIDATES),
        *best(Words(pool, words, _MOST_POSTINGS).scores, _CANDIDATES),
    }
    pool.fetch(candidates)
    seen, found, reworded = {wording(text), wording(corrected or text)}, list[int](), list[int]()
    may_reword = len(sentences(text)) <= _SHORT and tells_of_change(text)
    for cosine, slot in sorted(
        zip(cosines[np.fromiter(candidates, int)], candidates, strict=True), reverse=True
    ):
        other, similarity = pool.text(slot), pool.background.similarity(cosine)
        if share_most_words(counts, term_counts(other)) or differ_in_details(text, other, similarity):
            found += [slot] * (wording(other) not in seen)
            seen.add(wording(other))
        elif corrected is None and not reworded:
            apart = new.created - mirror["created"][slot] > PAUSE
            if replaces(other, text) or (may_reword and apart and similarity >= _SAME_MATTER):
                reworded.append(slot)

    def items(slots: list[int]) -> list[Item]:
        return [pool.records.item(pool.records.at(number)) for number in mirror["number"][slots]]

    return items(found[:_MOST_CONFLICTS]), items([] if found else reworded)


def is_routine(records: Records, mirror: Mirror, window: np.ndarray, new: Record) -> bool:
    """Whether `new` is one more line of a log, going by the last day's items among the slots `window`."""
    text = new.text or ""
    if not any(map(str.isdigit, text)):
        return False
    recent = mirror["number"][window[np.abs(new.created - mirror["created"][window]) <= DAY]]
    own = template(text)
    alike = sum(template(other) == own for other in records.texts_of(recent).values())
    return alike >= (_SERIES if without_codes(text) == text else 1)
