"""Finding the items that a new text repeats, nearly repeats or seems to change."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fastweights.store.changes import replaces, tells_of_change
from fastweights.store.items import DAY, PAUSE, Item, Record
from fastweights.store.lifecycle import Records
from fastweights.store.mirror import Mirror
from fastweights.store.scoring import Pool, Words, best
from fastweights.store.text import (
    COMMON,
    LISTENER,
    SPEAKER,
    differ_in_details,
    sentences,
    share_most_words,
    template,
    term_set,
    terms,
    without_codes,
    wording,
)

# Near-repeats are sought among the 10 best matches by meaning, and the 10 best by the 6 longest terms.
_CANDIDATES, _LOOKUP_TERMS = 10, 6
_MOST_POSTINGS = 500  # A more frequent term does little to find one item.
_MOST_CONFLICTS = 5
# Only this many items, chosen by their sketches, have their vectors compared.
_SHORTLIST = 500
# A short text that tells of a change is taken to change the nearest item, if they are this alike.
_SAME_MATTER, _SHORT = 0.42, 2
# This many lines in a day that differ only in their digits are a log. With codes, one line is enough.
_SERIES = 3


def copies(records: Records, of: Record, near: float | None = None) -> Iterator[Record]:
    """The current and quarantined items that have the wording and all the labels of `of`.

    A text with "I" or "you" matches only its own source's items: "I resign" is news from each new speaker.
    With `near`, episodic items that were said over a pause away from that time are left out.
    """
    text = of.text or ""
    alike = records.like(of, of.source if term_set(text) & (SPEAKER | LISTENER) else None, near)
    return (record for record in alike if wording(record.text or "") == wording(text))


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
    near = mirror.near(vector, pool.slots, _SHORTLIST)
    # An embedder may miss a text that differs by one word, so the word index gives candidates too.
    counts = Counter(terms(text))
    words = sorted(counts.keys() - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    candidates = np.union1d(
        near[best(mirror.cosines(vector, near) + 1, _CANDIDATES)],
        pool.slots[best(Words(pool, words, _MOST_POSTINGS).scores, _CANDIDATES)],
    )
    texts, cosines = pool.records.texts_of(mirror["number"][candidates]), mirror.cosines(vector, candidates)
    seen, found, reworded = {wording(text), wording(corrected or text)}, list[int](), list[int]()
    may_reword = len(sentences(text)) <= _SHORT and tells_of_change(text)
    for cosine, slot in sorted(zip(cosines, candidates, strict=True), reverse=True):
        other, similarity = texts[mirror["number"][slot]], pool.background.similarity(cosine)
        if share_most_words(counts, Counter(terms(other))) or differ_in_details(text, other, similarity):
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
