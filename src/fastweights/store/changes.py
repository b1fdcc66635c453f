"""Noticing, without a language model, that a later text changes what an earlier one says.

There are two kinds of sign. A *restatement* begins with the same words and ends otherwise, as "I live in
Lima." does after "I live in Oslo.". Most changes are reworded, though, and for those a logistic model weighs
the `Signs`. Both are guesses, so the earlier item stays in the results, and is only marked.
"""

from itertools import takewhile
from typing import NamedTuple

import numpy as np
import regex

from fastweights.store.items import PAUSE, TRUSTS, Record
from fastweights.store.mirror import UNNAMED_SOURCES
from fastweights.store.query import Query
from fastweights.store.scoring import Pool, Words
from fastweights.store.text import COMMON, SPEAKER, names_and_numbers, search_terms, term_set, terms, wording
from fastweights.store.vectors import unit

_CHANGE = regex.compile(
    r"\b(now|nowadays|new|no longer|no more|any ?more|instead|actually|correction|from (here|today)|as of"
    r"|starting|these days|going forward|old|previous|used to|t(ook|akes) over|handed|left|quit|retired|stopped"
    r"|dropped|joined|settled|traded|sold|closed|ended|pushed|gave up"
    r"|(switch|swap|mov|relocat|chang|replac|rais|lower|increas|reduc|bump|upgrad|downgrad|migrat|renam|updat"
    r"|postpon|reschedul|cancel|revert|deprecat|promot)\w+)\b",
    regex.IGNORECASE,
)
_PAST = regex.compile(
    r"\b(before|previous(ly)?|former(ly)?|original(ly)?|earlier|used? to|at first|old(?<!how old))\b",
    regex.IGNORECASE,
)
# Words that a restatement may add, as in "I now live in Lima.".
_ASIDES = term_set("now currently actually update correction")
_COMPARED = 12


def tells_of_change(text: str) -> bool:
    return bool(_CHANGE.search(text))


def asks_for_the_past(query: Query) -> bool:
    return bool(query.periods or _PAST.search(query.topic))


def restates(old: str, new: str) -> bool:
    """Whether the two differ, but begin alike for half of the shorter one's terms, and for two at least."""
    one, two = ([term for term in terms(text) if term not in COMMON | _ASIDES] for text in (old, new))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, two, strict=False))))
    return shared >= 2 and 2 * shared >= min(len(one), len(two)) and wording(old) != wording(new)


class Signs(NamedTuple):
    """That a later item changes an earlier one, which was found for a query. Cosines are centred."""

    alike: float  # the cosine of the two items
    on_topic: float  # the later one's cosine with the query
    lead: float  # the sum of those two, less the highest such sum among the later items
    tells_of_change: float  # whether the later one has a word such as "now" or "switched"
    length: float  # the logarithm of its number of terms, as a long text has such a word by chance
    loses_name: float  # whether it lacks a name that the query and the earlier one have
    rank: float  # the earlier one's score, less the best score
    covered: float  # the share of the query's terms that the earlier one has, by rarity
    constant: float = 1.0


# benchmarks/fit_recall.py fits these.
WEIGHTS = Signs(5.3, 4.9, 1.0, 2.8, 0.0, -1.0, 5.7, 3.5, -9.0)


def signs_against(
    pool: Pool, query: Query, words: Words, scores: np.ndarray, old: int, others: np.ndarray
) -> dict[int, Signs]:
    """By place, for those of `others` that were written after `old` and are nearest to it and to the query."""
    created = pool["created"]
    later = others[(created[others] > created[old]) | ((created[others] == created[old]) & (others > old))]
    vectors = unit(pool.vectors(later) - pool.centre)
    alike, on_topic = (
        np.einsum("nd,d->n", vectors, unit(x - pool.centre)) for x in (pool.vectors(old), query.vector)
    )
    near, has = alike + on_topic, set(search_terms(pool.text(old)))
    names, covered = names_and_numbers(query.topic) & has, sum(words.rarities.get(term, 0) for term in has)
    return {
        int(later[i]): Signs(
            alike=alike[i],
            on_topic=on_topic[i],
            lead=near[i] - near.max(),
            tells_of_change=tells_of_change(text := pool.text(later[i])),
            length=np.log1p(pool["length"][later[i]]),
            loses_name=bool(names - term_set(text)),
            rank=scores[old] - scores[others].max(),
            covered=covered,
        )
        for i in np.argsort(-near)[:_COMPARED]
        if _can_change(pool.record(old), pool.record(later[i]))
    }


def changes_of(
    pool: Pool, query: Query, words: Words, scores: np.ndarray, old: int, others: np.ndarray
) -> list[int]:
    """The places among `others` of the items that seem to change the one at `old`, the earliest first."""
    found, asked = [], query.terms & set(search_terms(pool.text(old)))
    for place, signs in signs_against(pool, query, words, scores, old, others).items():
        if restates(pool.text(old), pool.text(place)):
            # "When did I live in Oslo?" is not answered by Lima.
            changes = asked <= set(search_terms(pool.text(place)))
        else:
            changes = pool["created"][place] - pool["created"][old] > PAUSE and np.dot(signs, WEIGHTS) > 0
        found += [place] * bool(changes)
    return sorted(found, key=lambda place: (pool["created"][place], place))


def _can_change(old: Record, new: Record) -> bool:
    # Or a planted text could push a trusted one down. Rules are not overruled from below either.
    if TRUSTS.index(new.trust) < TRUSTS.index(old.trust) and (
        new.trust == "untrusted" or old.tier == "procedural"
    ):
        return False
    # Items whose metadata disagree are about different things, and so are two speakers' words about themselves.
    if any(old.metadata[key] != new.metadata[key] for key in old.metadata.keys() & new.metadata.keys()):
        return False
    speakers = {record.source for record in (old, new)} - set(UNNAMED_SOURCES)
    personal = any(term_set(record.text or "") & SPEAKER for record in (old, new))
    return wording(old.text or "") != wording(new.text or "") and not (personal and len(speakers) > 1)
