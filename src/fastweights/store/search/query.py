"""A query, taken apart: the times and the speakers that it names, its topic, and the vector of that."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date

import numpy as np
import regex

from fastweights.store.search.pool import Pool
from fastweights.store.texts.periods import Period, asked_periods, mentions
from fastweights.store.texts.terms import COMMON, LISTENER, SPEAKER, search_terms, term_set, terms

_WORD = regex.compile(r"([\p{L}\p{M}\p{N}]+)(?:['’]s\b)?")
_LONGEST_SOURCE = 3  # A query can name a source of up to this many words.
_MOST_WORDS = 32  # that are tested for being names
# Fewer items than this make no name common, and no label a speaker's.
_FEWEST_NAMESAKES, _FEWEST_TURNS = 9, 3
# Words of a question that say nothing of its topic, as in "Did I tell you anything?".
_FILLER = (
    COMMON
    | SPEAKER
    | LISTENER
    | term_set(
        "us am can could should there any anything something happen tell told note mention record save go get"
    )
)
# A query with no other words asks about a person as a whole, as "Summarise all that you remember of me" does.
_KNOWING = term_set(
    "know known knew remember recall learn learnt stored memory memories summarise summarize summary "
    "describe introduce list show give share shared say said everything all so far already now else please "
    "profile facts things details information info personal background bio overview kind sort person "
    "u ve d m hi hey myself user"
)
_ABOUT_SELF = regex.compile(
    r"\b(?:(?:about|of|on|describe|know) (?:me|myself|(?:the|this) user\b(?! \w))|am i|i am|is the user"
    r"|i(?:['’]ve| have)? told|my (?:profile|bio))\b",
    regex.IGNORECASE,
)
# This "you" is only polite.
_POLITE = regex.compile(r"^(?:can|could|do) (?:you|u) (?:tell me|know|remember|recall)\b", regex.IGNORECASE)
_OWN_NAME = regex.compile(r"\b(?:my (?:first |full )?name|am i called)(?: is| again)?\W*$", regex.IGNORECASE)
_ASKED = regex.compile(r"\b(?:ask(?:ed)?|questions?)\b", regex.IGNORECASE)


@dataclass(frozen=True)
class Parsed:
    """A query's words.

    Attributes:
        topic: the query without its times.
        in_year: for each of its times that has no year, the period in any year.
        terms: the topic's terms that are worth seeking.
        sources, labels: the speakers that it names, as sources and as terms of `turns.label_terms`.
        left_out: the terms of the names that `gist` lacks. A speaker's name, or any that many events have,
            would draw the query's vector to all of those items, and the rest of it would hardly count.
        gist: what is embedded.
        of_self: whether it speaks of "I", and not of "you".
        seeks_questions: as "What did I ask about tea?" does.
        wants_profile: whether it asks for all that is known of a person.
        wants_name: whether it asks for its writer's name.
    """

    topic: str
    periods: list[Period]
    in_year: list[Callable[[int], Period]]
    terms: frozenset[str]
    sources: list[str]
    labels: list[str]
    left_out: frozenset[str]
    gist: str
    of_self: bool
    seeks_questions: bool
    wants_profile: bool
    wants_name: bool

    @classmethod
    def of(cls, text: str, today: date, pool: Pool, common_share: float) -> "Parsed":
        """A name is common if events that make up `common_share` of the pool have it."""
        topic, periods = asked_periods(text, today)
        found = list(_WORD.finditer(topic))
        stems = [tuple(terms(word[1])) for word in found]
        sources, labels, speakers, common = list[str](), list[str](), set[int](), set[int]()
        known = pool.mirror.sources_by_terms
        spans = (range(i, i + n) for n in range(1, _LONGEST_SOURCE + 1) for i in range(len(found) - n + 1))
        for span in spans if known else ():
            if named := known.get(sum(stems[span.start : span.stop], ())):
                sources += named
                speakers.update(span if len(known) > 1 else ())
        telling = [i for i, own in enumerate(stems) if not _FILLER.issuperset(own)]
        for i in telling[:_MOST_WORDS]:
            turns, is_name = len(pool.events_with(label := f"{stems[i][0]}:")), found[i][0][0].isupper()
            count = len(pool.events_with(stems[i][0])) if turns or is_name else 0
            if turns >= max(_FEWEST_TURNS, count / 2):
                labels.append(label)
                speakers.add(i)
            elif count >= max(_FEWEST_NAMESAKES, common_share * len(pool)):
                common.add(i)
        # "What is my email?" needs its last word, even if that is also a source.
        speakers = {i for i in speakers if found[i][0][0].isupper()}
        if speakers and not (pool.spoken(sources, labels) & pool.events).any():
            speakers = set()  # A file's name is a source too, but has no turns.
        matter = {i for i in telling if not _KNOWING.issuperset(stems[i])} - speakers
        # "Who is Ada?" has nothing but the name.
        names = speakers | (common if matter - common else set())
        starts = {found[i].start() for i in names}
        gist = _WORD.sub(lambda word: "" if word.start() in starts else word[0], topic)
        every = frozenset(search_terms(topic))
        persons = term_set(_POLITE.sub("", topic))
        is_personal = bool(speakers or _ABOUT_SELF.search(topic))
        wants_profile = is_personal and not matter and not periods and len(found) > 1
        return cls(
            topic=topic,
            periods=periods,
            in_year=[each.in_year for each in (mentions(text, today) if periods else ()) if each.in_year],
            # "To be or not to be" is sought by its common words, but "What happened yesterday?" by none.
            terms=every - _FILLER or (frozenset() if periods else every - COMMON or every),
            sources=sources,
            labels=labels,
            left_out=frozenset(term for i in names for term in stems[i]),
            gist=gist if _WORD.search(gist) else text,
            of_self=wants_profile or bool(persons & SPEAKER and not persons & LISTENER),
            seeks_questions=bool(_ASKED.search(topic)),
            wants_profile=wants_profile,
            wants_name=len(matter) <= 2 and bool(_OWN_NAME.search(topic)),
        )


@dataclass(frozen=True)
class Query(Parsed):
    """What recall works from.

    Attributes:
        vector: `[dim]`, of the gist.
        embed_phrases: gives `[phrases, dim]` for recall's own fixed phrases.
    """

    vector: np.ndarray
    embed_phrases: Callable[[tuple[str, ...]], np.ndarray]
