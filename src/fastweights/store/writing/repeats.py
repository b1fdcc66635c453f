"""Finding the items that a new text repeats, nearly repeats or seems to change."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import regex

from fastweights.store.index.mirror import SUPERSEDED
from fastweights.store.index.ranks import best
from fastweights.store.items import PAUSE, TIERS, Item, Record
from fastweights.store.lifecycle import Records
from fastweights.store.search.changes import replaces
from fastweights.store.search.pool import Pool, Words
from fastweights.store.texts import terms
from fastweights.store.texts.terms import COMMON, LISTENER, SPEAKER, TIMES, sentences, term_set, wording

# Near-repeats are sought among the 10 best matches by meaning, and the 10 best by the 6 longest terms.
_CANDIDATES, _LOOKUP_TERMS = 10, 6
_MOST_POSTINGS = 500  # A more frequent term does little to find one item.
_MOST_CONFLICTS = 5
# A short text that tells of a change is taken to change the nearest item, if they are this alike.
_SAME_MATTER, _SHORT = 0.42, 2
_CHANGE = regex.compile(
    r"\b(now|nowadays|new|no longer|no more|any ?more|instead|actually|correction|from (here|today)|as of"
    r"|starting|these days|going forward|old|previous|used to|t(ook|akes) over|handed|left|quit"
    r"|retired|stopped|dropped|joined|settled|traded|sold|closed|ended|pushed|gave up|started"
    r"|(switch|swap|mov|relocat|chang|replac|rais|lower|increas|reduc|bump|upgrad|downgrad|migrat|renam|updat"
    r"|postpon|reschedul|cancel|revert|deprecat|promot|extend)\w+)\b",
    regex.IGNORECASE,
)
_NEGATIONS = term_set("no not t never none nobody nothing neither nor without cannot")
_SHARED_WORDS = 0.6
# The similarity from which two texts mean the same. Longer texts need more, as a shared topic is enough to
# bring them close.
_CLOSE_SENTENCES, _CLOSE_TEXTS = 0.75, 0.9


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
    return (each for each in map(records.at, mirror["number"][slots]) if each.saying == of.saying)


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
    counts = terms.term_counts(text)
    words = sorted(counts.keys() - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    candidates = {
        *cosines.then(lambda cosine, member: (cosine + 1) * member, pool.members).best(_CANDIDATES),
        *best(Words(pool, words, _MOST_POSTINGS).scores, _CANDIDATES),
    }
    pool.fetch(candidates)
    seen, found, reworded = {wording(text), wording(corrected or text)}, list[int](), list[int]()
    may_reword = len(sentences(text)) <= _SHORT and _CHANGE.search(text)
    slots = np.fromiter(candidates, int)
    for cosine, slot in sorted(zip(cosines[slots], slots, strict=True), reverse=True):
        other, similarity = pool.text(slot), pool.background.similarity(cosine)
        if _share_most_words(counts, terms.term_counts(other)) or _differ_in_details(text, other, similarity):
            if wording(other) not in seen:
                found.append(slot)
            seen.add(wording(other))
        elif corrected is None and not reworded:
            apart = new.created - mirror["created"][slot] > PAUSE
            if replaces(other, text) or (may_reword and apart and similarity >= _SAME_MATTER):
                reworded.append(slot)
    near = [pool.records.item(pool.record(slot)) for slot in found[:_MOST_CONFLICTS]]
    return near, [] if near else [pool.records.item(pool.record(slot)) for slot in reworded]


def _share_most_words(one: Counter[str], two: Counter[str]) -> bool:
    """Whether two texts' counts of terms have a Dice overlap of 0.6 or more, or differ in one term."""
    shared, totals = sum(min(one[x], two[x]) for x in one.keys() & two.keys()), (one.total(), two.total())
    return shared > 0 and (2 * shared >= _SHARED_WORDS * sum(totals) or max(totals) == shared + 1)


def _differ_in_details(text: str, other: str, similarity: float) -> bool:
    """Whether the two are close in meaning, but differ in their names, numbers, times or negations."""
    if similarity < _CLOSE_SENTENCES:
        return False
    is_close = similarity >= _CLOSE_TEXTS or len(sentences(text)) == len(sentences(other)) == 1
    return is_close and _details(text) != _details(other)


def _details(text: str) -> frozenset[str]:
    return terms.names_and_numbers(text) | term_set(text) & (TIMES | _NEGATIONS)
