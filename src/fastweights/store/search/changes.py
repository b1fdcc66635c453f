"""Noticing, without a language model, that a later text ends what an earlier one says.

Most facts can hold side by side, however alike they sound: a second allergy, a second job, a second server.
So a text makes a `Claim` only if it is one short clause, with nothing else in it that may still hold, and of
a form that seldom errs. For all other changes, recall returns both notes with their dates.
"""

from collections.abc import Iterator
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import regex

from fastweights.store.index.mirror import UNNAMED_SOURCES
from fastweights.store.items import GRAPH_SOURCE, TRUSTS, Record
from fastweights.store.search.pool import Pool
from fastweights.store.search.query import Query
from fastweights.store.texts.terms import LISTENER, SPEAKER, term_set

_PAST = regex.compile(
    r"\b(before|previous(ly)?|former(ly)?|original(ly)?|earlier|used? to|at first|old(?<!how old))\b",
    regex.IGNORECASE,
)
_LONGEST_CLAIM = 120  # characters
# A second clause, a doubt, or a subject that may be anyone.
_UNSURE = regex.compile(
    r"[,;?\n]|[.!] |^(?:he|she|they|his|her|their|its?|this|that|there|a|an|one|some|another)\b"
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
# These read a text in small letters.
_SETTING = regex.compile(
    r"(?:the |my |our )?(?P<subject>.+?) (?:(?:is|are)(?P<changed> now)?"
    r"|(?:(?:has |have )(?:been )?|was |were )?(?P<changed>changed|moved|rescheduled|raised|lowered) to)"
    r" (?:at |on )?(?P<value>.+?)"
)
_SET_TO = regex.compile(r"^(?:i |we )?(?:changed|moved|rescheduled|raised|lowered) ((?:the|my|our) .+?) to ")
_OWNER_LAST = regex.compile(r"^(.+?) (?:of|for) (?:the |my |our )?(.+)")
_QUANTITY = regex.compile(r"\d+|\b(?:mon|tues|wednes|thurs|fri|satur|sun)(?=days?\b)")
_ENDED = regex.compile(r"(.+?) (?|no longer (.+)|(?:do not|don['’]t|not) (.+) any ?more)")


class Claim(NamedTuple):
    """That a `matter` has an `answer`. If it `replaces`, no other answer holds any longer."""

    matter: tuple[str, ...]
    answer: str
    replaces: bool


@lru_cache(1024)
def claims(text: str) -> tuple[Claim, ...]:
    text = text.strip().rstrip(".!")
    return () if len(text) > _LONGEST_CLAIM or _UNSURE.search(text) else tuple(_claims(text))


def _claims(text: str) -> Iterator[Claim]:
    # "I no longer drink coffee" ends "I drink coffee". Stems would take "worked" for "work".
    ended = _ENDED.fullmatch(lower := text.lower())
    yield Claim(("holds", ended.expand(r"\1 \2") if ended else lower), "no" if ended else "", bool(ended))
    if home := _HOME.fullmatch(text):
        yield Claim(("home", home["name"] or ""), home["place"], replaces=True)
    # "The code is now 9071" ends "The code is 1234". Without the "now", there may be two codes. Values may
    # differ only in numbers and weekdays: "My son is now Canadian" does not end "My son is Tom".
    elif setting := _SETTING.fullmatch(_SET_TO.sub(r"\1 changed to ", lower)):
        form, quantities = _QUANTITY.subn("#", setting["value"])
        subject = _OWNER_LAST.sub(r"\2 \1", setting["subject"])  # "Code for our shed" is "shed code".
        if quantities:
            yield Claim(("is", subject, form), setting["value"], replaces=bool(setting["changed"]))


def replaces(old: str, new: str) -> bool:
    """Going by the two texts alone."""
    return any(
        later.replaces and later.matter == earlier.matter and later.answer != earlier.answer
        for earlier in claims(old)
        for later in claims(new)
    )


def asks_for_the_past(query: Query, old: str) -> bool:
    """As "When did I live in Oslo?" does too, by naming the old value."""
    named = any(claim.answer and term_set(claim.answer) <= query.terms for claim in claims(old))
    return bool(named or query.periods or _PAST.search(query.topic))


def replacement(pool: Pool, old: int, others: np.ndarray) -> int | None:
    """The slot among `others` of the latest word on a matter of `old`, if that has ended what `old` says."""
    now = pool.records.now
    for own in claims(pool.text(old)):
        said = {
            slot: claim
            for slot in others.tolist()
            for claim in claims(pool.text(slot))
            if claim.matter == own.matter and _may_overrule(pool.record(old), pool.record(slot), own)
        }
        # Those that were said after it and not in the future, in order.
        times = sorted((pool["created"][slot], slot) for slot in said)
        later = [slot for time, slot in times if (time, slot) > (pool["created"][old], old) and time <= now]
        if not any(said[slot].replaces for slot in later) or (last := said[later[-1]]).answer == own.answer:
            continue
        if own.matter[0] == "home":
            return later[-1] if _are_apart(own.answer, last.answer) else None
        # Of two classes, on Monday and on Thursday, there is no telling which one has moved to Friday.
        return later[-1] if len({each.answer for each in said.values() if not each.replaces}) < 2 else None
    return None


def _are_apart(one: str, other: str) -> bool:
    """Whether both are known to be places, and neither to lie in the other, as Camden does in London.

    The time zones' cities are such a list, and every machine has it. A zone begins with its city's own solar
    time, which two names for one place share. An embedder cannot tell: Bondi is farther from Sydney than
    Melbourne is.
    """
    zones = [zone for place in (one, other) if (zone := _zones().get(place))]
    return len({ZoneInfo(zone).utcoffset(datetime.min) for zone in zones}) == 2


@cache
def _zones() -> dict[str, str]:
    """By place. The other areas have states, and names such as "West" that mostly mean something else."""
    city = regex.compile(r"(?:Africa|America|Asia|Europe)/(?!Virgin)(\w+)")
    return {zone[1].replace("_", " "): zone[0] for zone in map(city.fullmatch, available_timezones()) if zone}


def _may_overrule(old: Record, new: Record, claim: Claim) -> bool:
    # Or a planted text could push a trusted one down. Only a trusted source overrules a procedure.
    is_less_trusted = TRUSTS.index(new.trust) < TRUSTS.index(old.trust)
    if is_less_trusted and (new.trust == "untrusted" or old.tier == "procedural"):
        return False
    # Items whose labels disagree are about different things. So are two speakers' words on themselves.
    # Of a graph's labels, all but the namespace only hold its key and its value.
    in_graph = old.source == new.source == GRAPH_SOURCE
    keys = {"namespace"} if in_graph else old.metadata.keys() & new.metadata.keys()
    if any(old.metadata.get(key) != new.metadata.get(key) for key in keys):
        return False
    if old.tags and new.tags and old.tags != new.tags and not in_graph:
        return False
    is_personal = claim.matter == ("home", "") or term_set(f"{old.text} {new.text}") & (SPEAKER | LISTENER)
    if is_personal and len({old.source, new.source} - set(UNNAMED_SOURCES)) > 1:
        return False
    # A person's home is the same in each session, but "the status" and "my order" are not.
    return claim.matter[0] == "home" or old.session == new.session
