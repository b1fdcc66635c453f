"""Noticing, without a language model, that a later text ends what an earlier one says.

Most facts can hold side by side, however alike they sound: a second allergy, a second job, a second server.
So a text makes a `Claim` only if it is one short clause, with nothing else in it that may still hold, and of
a form that seldom errs. For all other changes, recall returns both notes with their dates.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import regex

from fastweights.store.items import TRUSTS, Record
from fastweights.store.mirror import UNNAMED_SOURCES
from fastweights.store.query import Query
from fastweights.store.scoring import Pool
from fastweights.store.text import SPEAKER, TIMES, term_set, terms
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
_LONGEST_CLAIM = 120  # characters
_NEAR = 0.5  # A sum of two cosines.
# The similarity of two texts on different homes under the default embedder, if they share neither, one or
# both of a name and a verb. Above it, one place may lie in the other, as Oslo does in Norway. Below it, a
# move may be to no place: "I moved to Linux".
_TWO_HOMES = ((0.33, 0.53), (0.45, 0.76), (0.45, 0.85))
# A second clause, a doubt, or a subject that may be anyone.
_UNSURE = regex.compile(
    r"[,;?\n]|[.!] |^(?:he|she|they|it|this|that|there|a|an|one|some|another)\b"
    r"|\b(?:and|but|or|if|also|too|maybe|perhaps|might|said|says|thinks?)\b",
    regex.IGNORECASE,
)
_NAME = r"\p{Lu}[\p{L}'’-]*(?: \p{Lu}[\p{L}'’-]*)*"
_HOME = regex.compile(
    rf"(?:(?:(?P<self>I|We)|(?P<user>The user|User))(?:['’]ve)? |(?!Just |Recently )(?P<name>{_NAME}) )?"
    r"(?i:(?:has |have )?(?:now |just |recently )?)"
    r"(?:(?(self)lives?|lives) in|(?P<moved>(?i:moved|relocated)) (?:back )?to) "
    rf"(?P<place>{_NAME})(?: now| today| yesterday| recently| (?:last|this) (?:week|month))?"
)
_SETTING = regex.compile(
    r"(?i:(?P<owned>the |my |our ))?(?P<subject>.+?) (?:(?:is|are)(?P<changed> now)?"
    r"|(?:(?:has |have )(?:been )?|was |were )?(?P<changed>changed|moved|rescheduled|raised|lowered) to)"
    r" (?:(?:at|on) (?=\d|\w+days?\b))?(?P<value>.+?)"
)
_SET_TO = regex.compile(r"^(?:I |We )?(?i:changed|moved|rescheduled|raised|lowered) ((?:the|my|our) .+?) to ")
_ENDED = regex.compile(r" no longer(?= )| (?:do(?:es)?(?: not|n['’]t)|not)(?= .+ any ?more$)| any ?more$")


class Claim(NamedTuple):
    """That a `matter` has an `answer`. If it `replaces`, no other answer holds any longer."""

    matter: tuple[str, ...]
    answer: tuple[str, ...]
    replaces: bool


@lru_cache(1024)
def claims(text: str) -> tuple[Claim, ...]:
    text = text.strip().rstrip(".!")
    return () if len(text) > _LONGEST_CLAIM or _UNSURE.search(text) else tuple(_claims(text))


def _claims(text: str) -> Iterator[Claim]:
    # "I no longer drink coffee" ends "I drink coffee".
    said, endings = _ENDED.subn("", text)
    yield Claim(("holds", *terms(said)), ("no",) * bool(endings), replaces=bool(endings))
    # A person has one home.
    if home := _HOME.fullmatch(text):
        yield Claim(("home", *terms(home["name"] or "")), tuple(terms(home["place"])), replaces=True)
    # "The code is now 9071" ends "The code is 1234". Without the "now", there may be two codes.
    elif setting := _SETTING.fullmatch(_SET_TO.sub(r"\1 changed to ", text)):
        value = terms(setting["value"])
        # Values must be of one form, such as a weekday at a number. A name needs a subject such as "my boss".
        form = regex.sub(r"0( 0)+", "0", " ".join(map(_kind, value)))
        is_name = setting["owned"] and regex.fullmatch(_NAME, setting["value"]) and not TIMES & {*value}
        if is_name or form != " ".join(value) or "0" in value:
            matter = ("is", *_subject(setting["subject"]), "=", "a name" if is_name else form)
            yield Claim(matter, tuple(value), replaces=bool(setting["changed"]))


def _subject(words: str) -> list[str]:
    """Its terms, which are the same for "code for our shed" and "shed code"."""
    return terms(regex.sub(r"^(.+?) (?:of|for) (?:the |my |our )?(.+)", r"\2 \1", words))


def _kind(term: str) -> str:
    return "0" if term.isdigit() else "a time" if term in TIMES else term


def replaces(old: str, new: str) -> bool:
    """Going by the two texts alone."""
    return any(
        later.replaces and later.matter == earlier.matter and later.answer != earlier.answer
        for earlier in claims(old)
        for later in claims(new)
    )


def tells_of_change(text: str) -> bool:
    return bool(_CHANGE.search(text))


def asks_for_the_past(query: Query, old: str) -> bool:
    """As "When did I live in Oslo?" does too, by naming the old value."""
    named = any(claim.answer and {*claim.answer} <= query.terms for claim in claims(old))
    return bool(named or query.periods or _PAST.search(query.topic))


def later_than(pool: Pool, old: int, others: np.ndarray) -> np.ndarray:
    """Those of the places `others` that were said after `old` and not in the future, in order."""
    created = pool["created"]
    later = others[(created[others] > created[old]) | ((created[others] == created[old]) & (others > old))]
    later = later[created[later] <= pool.records.now]
    return later[np.lexsort((later, created[later]))]


def replacement(pool: Pool, old: int, others: np.ndarray) -> int | None:
    """The place among `others` of the latest word on a matter of `old`, if that has ended what `old` says."""
    for own in claims(pool.text(old)):
        later = [
            (place, claim)
            for place in map(int, later_than(pool, old, others))
            for claim in claims(pool.text(place))
            if claim.matter == own.matter and _may_overrule(pool.record(old), pool.record(place))
        ]
        if any(claim.replaces for _, claim in later) and later[-1][1].answer != own.answer:
            new = later[-1][0]
            return new if own.matter[0] != "home" or _are_two_homes(pool, old, new) else None
    return None


def _are_two_homes(pool: Pool, old: int, new: int) -> bool:
    one, two = (_HOME.match(pool.text(place).strip()) for place in (old, new))
    is_named = bool(one["name"]) or bool(one["user"] and two["user"])
    least, most = _TWO_HOMES[is_named + (bool(one["moved"]) == bool(two["moved"]))]
    return least <= pool.background.similarity(float(pool.vectors(old) @ pool.vectors(new))) <= most


def _may_overrule(old: Record, new: Record) -> bool:
    # Or a planted text could push a trusted one down. Rules are not overruled from below either.
    if TRUSTS.index(new.trust) < TRUSTS.index(old.trust) and (
        new.trust == "untrusted" or old.tier == "procedural"
    ):
        return False
    # Items whose labels disagree are about different things. So are two speakers' words on themselves.
    if any(old.metadata[key] != new.metadata[key] for key in old.metadata.keys() & new.metadata.keys()):
        return False
    if old.tags and new.tags and old.tags != new.tags:
        return False
    homes = [home for record in (old, new) if (home := _HOME.match(record.text or ""))]
    if term_set(old.text or "") & SPEAKER or any(not home["name"] for home in homes):
        return len({old.source, new.source} - set(UNNAMED_SOURCES)) <= 1
    # A person is the same in each session, but "the status" is not.
    return bool(homes) or old.session == new.session


def sequel(pool: Pool, query: Query, old: int, others: np.ndarray) -> int | None:
    """The later place that is nearest to both `old` and the query, if it is near enough to be news of it."""
    later = later_than(pool, old, others)
    wanted = unit(pool.vectors(old) - pool.centre) + unit(query.vector - pool.centre)
    nearness = np.einsum("nd,d->n", unit(pool.vectors(later) - pool.centre), wanted)
    return int(later[nearness.argmax()]) if nearness.max(initial=0) >= _NEAR else None
