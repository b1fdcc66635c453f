"""Noticing, without a language model, that a later text changes what an earlier one says.

There are three kinds of sign. A *restatement* begins with the same words and ends otherwise, as "I live in
Lima." does after "I live in Oslo.". A few *life events* have set phrases, as "I moved to Lima." does.
For other changes a logistic model weighs the `Signs`. These are guesses, so the earlier item is only marked.
"""

from collections import Counter
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
import regex

from fastweights.store.items import PAUSE, TRUSTS, Record
from fastweights.store.mirror import UNNAMED_SOURCES
from fastweights.store.query import Query
from fastweights.store.scoring import Pool, Words
from fastweights.store.text import (
    COMMON,
    SPEAKER,
    TIMES,
    names_and_numbers,
    search_terms,
    share_most_words,
    term_set,
    terms,
    wording,
)
from fastweights.store.vectors import unit

_CHANGE = regex.compile(
    r"\b(now|nowadays|new|no longer|no more|any ?more|instead|actually|correction|from (here|today)|as of"
    r"|starting|these days|going forward|old|previous|used to|t(ook|akes) over|handed|left|quit"
    r"|retired|stopped|dropped|joined|settled|traded|sold|closed|ended|pushed|gave up|started"
    r"|(switch|swap|mov|relocat|chang|replac|rais|lower|increas|reduc|bump|upgrad|downgrad|migrat|renam|updat"
    r"|postpon|reschedul|cancel|revert|deprecat|promot|extend)\w+)\b",
    regex.IGNORECASE,
)
_PAST = regex.compile(
    r"\b(before|previous(ly)?|former(ly)?|original(ly)?|earlier|used? to|at first|old(?<!how old))\b",
    regex.IGNORECASE,
)
# Whom a sentence is about, where its start shows that: "I", "My sister" or "Bo" before a verb.
_SUBJECT = regex.compile(
    r"(I|We|(?:The u|U)ser)\b(?!['’]s)"
    r"|(?:My |Our |(?:The u|U)ser['’]s )?(?<=^|[yrs] )(\p{L}+(?: \p{Lu}\p{L}+)?)"
    r" (?:is|has|was|now|just|left|\p{Ll}+ed|\p{Ll}+s)\b"
)
_SELF, _ROLES = term_set("i me we us user"), term_set("home address employer manager boss supervisor")
# Pairs of a fact, and of what changes it. An embedder sees mostly the names in these, which differ.
_LIFE_EVENTS = [
    (regex.compile(fact), regex.compile(event))
    for fact, event in (
        (
            r"\b(?:liv(?:e|es|ing)|based|home is|address is)\b",
            r"\b(?i:moved|relocated|settled) (?:back )?(?:to|into|in) [\p{Lu}\d]",
        ),
        (
            r"\b(?:work(?:s|ing)? (?:at|for)|employe[rd])\b",
            r"\b(?i:(?:new job|started working|started a job) (?:at|with|for)) \p{Lu}",
        ),
        (r"\b(?:manager|boss|supervisor) is\b", r"\breport(?:s|ing)? to \p{Lu}"),
    )
]
# A second liking, possession or deed does not replace the first.
_MANY_VALUED = regex.compile(
    r"(?:\S+ ){1,3}(?:(?:like|love|enjoy|hate|dislike|own|speak|play|know|need|want)s?|have|has|allergic"
    r"|went|had|bought|met|saw|ate|ran|(?<!(?:is|are|am) )\w+ed)\b"
)
# Words that a restatement may add, as in "I now live in Lima.".
_ASIDES = term_set("now just recently finally currently actually update correction")
_COMPARED, _CROWDED = 6, 0.2
# A text that is less near than this to the old one and the query together needs a word of change.
_NEAR = 0.5


def tells_of_change(text: str) -> bool:
    return bool(_CHANGE.search(text))


def asks_for_the_past(query: Query) -> bool:
    return bool(query.periods or _PAST.search(query.topic))


def restates(old: str, new: str) -> bool:
    """Whether the two begin alike for half of the shorter one, and for a subject and a verb at least."""
    one, two = ([term for term in terms(text) if term not in _ASIDES] for text in (old, new))
    shared = [term for term, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, two, strict=False))]
    said = len(set(shared) - COMMON)
    return (said >= 2 or (said == 1 and len(shared) >= 3)) and 2 * len(shared) >= min(len(one), len(two))


def is_life_event(old: str, new: str) -> bool:
    """Whether `new` tells, in a set phrase, of a change in what `old` says of the same person."""
    has_phrases = any(fact.search(old) and event.search(new) for fact, event in _LIFE_EVENTS)
    return has_phrases and _subject(old) - _ROLES == _subject(new) - _ROLES


def _subject(text: str) -> frozenset[str]:
    """Its terms. There are none for the writer, or where the start of `text` does not show one."""
    return term_set(found[2] or "") - _ASIDES if (found := _SUBJECT.match(text)) else frozenset()


class Signs(NamedTuple):
    """That a later item changes an earlier one, which was found for a query. Cosines are centred."""

    alike: float  # the cosine of the two items
    on_topic: float  # the later one's cosine with the query
    tells_of_change: float  # whether the later one has a word such as "now" or "switched"
    shares: float  # the share of the earlier one's other terms, those not in the query, that it has
    drops_part: float  # whether it has some of the query's terms, but not all that the earlier one has
    same_kind: float  # whether both have a number or a time that the other lacks, or both such a name
    rank: float  # the earlier one's score, less the best score
    covered: float  # the share of the query's terms that the earlier one has, by rarity
    crowding: float  # the mean cosine of two items, where it is as high as in a chat
    constant: float = 1.0


# benchmarks/fit_recall.py fits these.
WEIGHTS = Signs(
    alike=4.6,
    on_topic=5.8,
    tells_of_change=2.3,
    shares=1.5,
    drops_part=-0.6,
    same_kind=0.9,
    rank=5.9,
    covered=3.6,
    crowding=-24.6,
    constant=-9.8,
)
# The chance from which an item counts as changed. A lower one finds few more, and marks many wrongly.
LIKELY = 0.4
_REMOTE = 0.01


def signs_against(
    pool: Pool, query: Query, words: Words, scores: np.ndarray, old: int, others: np.ndarray
) -> dict[int, Signs]:
    """By place, for those of `others` that are later than `old`, and nearest to it and to the query."""
    created = pool["created"]
    later = others[(created[others] > created[old]) | ((created[others] == created[old]) & (others > old))]
    later = later[created[later] <= pool.records.now]  # What has yet to happen changes nothing.
    vectors = unit(pool.vectors(later) - pool.centre)
    alike, on_topic = (
        np.einsum("nd,d->n", vectors, unit(x - pool.centre)) for x in (pool.vectors(old), query.vector)
    )
    crowding = np.square(pool.centre - pool.background.centre).sum() / (1 - pool.background.floor)
    before, found = pool.text(old), {}
    had = frozenset(search_terms(before))
    asked, rest = had & query.terms, had - query.terms - COMMON - SPEAKER
    for i in np.argsort(-alike - on_topic)[:_COMPARED]:
        after = pool.text(place := int(later[i]))
        if alike[i] + on_topic[i] < _NEAR and not tells_of_change(after) and not is_life_event(before, after):
            continue
        has = frozenset(search_terms(after))
        found[place] = Signs(
            alike=alike[i],
            on_topic=on_topic[i],
            tells_of_change=tells_of_change(after),
            shares=len(rest & has) / max(1, len(rest)),
            drops_part=bool(asked & has and asked - has),
            same_kind=bool(_kinds(before, has) & _kinds(after, had)),
            rank=scores[old] - scores[others].max(),
            covered=sum(words.rarities.get(term, 0) for term in asked),
            crowding=max(0.0, crowding - _CROWDED),
        )
    return found


def chances_of_change(
    pool: Pool, query: Query, words: Words, scores: np.ndarray, old: int, others: np.ndarray
) -> dict[int, float]:
    """By place, the chance that an item among `others` changes the one at `old`."""
    found, asked = {}, query.terms & set(search_terms(pool.text(old)))
    for place, signs in signs_against(pool, query, words, scores, old, others).items():
        if restates(pool.text(old), pool.text(place)):
            # "When did I live in Oslo?" is not answered by Lima.
            adds = _MANY_VALUED.match(pool.text(place)) and not signs.tells_of_change
            found[place] = float(asked <= set(search_terms(pool.text(place))) and not adds)
        elif is_life_event(pool.text(old), pool.text(place)):
            found[place] = 1.0
        elif signs.tells_of_change or pool["created"][place] - pool["created"][old] > PAUSE:
            found[place] = float(1 / (1 + np.exp(-np.dot(signs, WEIGHTS))))
    return {
        new: chance for new, chance in found.items() if chance > _REMOTE and can_change(pool, query, old, new)
    }


def can_change(pool: Pool, query: Query, old: int, new: int) -> bool:
    """Whether nothing in the two items rules it out."""
    one, other = pool.record(old), pool.record(new)
    return _may_overrule(one, other) and not _is_about_another(query, pool.text(old), pool.text(new))


def _kinds(text: str, other: frozenset[str]) -> set[str]:
    """Which of "number", "time" and "name" `text` has, among the terms that are not in `other`."""
    details = names_and_numbers(text) | term_set(text) & TIMES
    return {"time" if term in TIMES else "number" if term.isdigit() else "name" for term in details - other}


def _is_about_another(query: Query, old: str, new: str) -> bool:
    """As "Bo moved to Lima." is, beside "Ada lives in Oslo." or "I live in Oslo.".

    So is a text on the production server, beside one on the staging server that the query asks about.
    """
    before, after = term_set(old), term_set(new)
    names = names_and_numbers(query.topic) & before
    if (names and not names & after) or any(map(str.isdigit, names - after)):
        return True
    # Two texts of one pattern, of which the later lacks what was asked for, are entries in a list.
    alike = share_most_words(Counter(before), Counter(after))
    if alike and before & query.terms - after and not tells_of_change(new):
        return True
    phrases = pairwise(term for term in terms(old) if term != "s")
    heads = {head for kind, head in phrases if {kind, head} <= query.terms and kind not in after}
    for kind, head in pairwise(new.split() if heads else ()):
        if (
            heads & term_set(head)
            and term_set(kind) - COMMON - SPEAKER - before
            and not tells_of_change(kind)
        ):
            return True
    about_writer, other = (found := _SUBJECT.match(old)) and found[1], _subject(new)
    return bool(about_writer and other and not (after & _SELF or other & (before | query.terms)))


def _may_overrule(old: Record, new: Record) -> bool:
    # Or a planted text could push a trusted one down. Rules are not overruled from below either.
    if TRUSTS.index(new.trust) < TRUSTS.index(old.trust) and (
        new.trust == "untrusted" or old.tier == "procedural"
    ):
        return False
    # Items whose metadata disagree are about different things. So are two speakers' words on themselves.
    if any(old.metadata[key] != new.metadata[key] for key in old.metadata.keys() & new.metadata.keys()):
        return False
    speakers = {record.source for record in (old, new)} - set(UNNAMED_SOURCES)
    personal = any(term_set(record.text or "") & SPEAKER for record in (old, new))
    return wording(old.text or "") != wording(new.text or "") and not (personal and len(speakers) > 1)
