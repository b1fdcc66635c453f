"""A query, taken apart: the times and the speakers that it names, its topic, and the vector of that."""

from datetime import date

import numpy as np
import regex

from fastweights.store.search.pool import Pool
from fastweights.store.texts.periods import asked_periods
from fastweights.store.texts.terms import COMMON, LISTENER, SPEAKER, search_terms, term_set, terms

_WORD = regex.compile(r"([\p{L}\p{M}\p{N}]+)(?:['’]s\b)?")
_LONGEST_SOURCE = 3  # A query can name a source of up to this many words.
_MOST_WORDS = 32  # that are tested for being names
COMMON_SHARE = 0.05  # A name is common if so large a share of the items are events that have it.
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


class Query:
    """A query's words. Which of them are names depends on the items, which is why it needs the `pool`.

    Attributes:
        topic: the query without its times, which are `periods` and `in_year`. See `asked_periods`.
        terms: the topic's terms that are worth seeking.
        sources, labels: the speakers that it names, as sources and as terms of `turns.label_terms`.
        left_out: the terms of the names that `gist` lacks. A speaker's name, or any that many events have,
            would draw the query's vector to all of those items, and the rest of it would hardly count.
        gist: what is embedded.
        of_self: whether it speaks of "I", and not of "you".
        seeks_questions: as "What did I ask about tea?" does.
        wants_profile: whether it asks for all that is known of a person.
        wants_name: whether it asks for its writer's name.
        vector, sides: `[dim]` of the gist, and for a profile `[sides, dim]`. Embedding sets them later.
    """

    vector: np.ndarray
    sides: np.ndarray

    def __init__(self, text: str, today: date, pool: Pool) -> None:
        topic, self.periods, self.in_year = asked_periods(text, today)
        self.topic, self.sources, self.labels = topic, list[str](), list[str]()
        words = list(_WORD.finditer(topic))
        stems = [tuple(terms(word[1])) for word in words]
        # These sets hold places in `words`.
        telling = [i for i, own in enumerate(stems) if not _FILLER.issuperset(own)]
        speakers, common = self._find_names(pool, stems, telling, [word[0][0].isupper() for word in words])
        matter = {i for i in telling if not _KNOWING.issuperset(stems[i])} - speakers
        # "Who is Ada?" has nothing but the name.
        names = speakers | (common if matter - common else set())
        self.left_out = frozenset(term for i in names for term in stems[i])
        starts = {words[i].start() for i in names}
        gist = _WORD.sub(lambda word: "" if word.start() in starts else word[0], topic)
        self.gist = gist if _WORD.search(gist) else text

        # "To be or not to be" is sought by its common words, but "What happened yesterday?" by none.
        every = frozenset(search_terms(topic))
        self.terms = every - _FILLER or (frozenset() if self.periods else every - COMMON or every)
        is_personal = bool(speakers or _ABOUT_SELF.search(topic))
        self.wants_profile = is_personal and not matter and not self.periods and len(words) > 1
        self.wants_name = len(matter) <= 2 and bool(_OWN_NAME.search(topic))
        persons = term_set(_POLITE.sub("", topic))
        self.of_self = self.wants_profile or bool(persons & SPEAKER and not persons & LISTENER)
        self.seeks_questions = bool(_ASKED.search(topic))

    def _find_names(
        self, pool: Pool, stems: list[tuple[str, ...]], telling: list[int], has_capital: list[bool]
    ) -> tuple[set[int], set[int]]:
        """Fills `sources` and `labels`. Returns the places of the speakers' names, and of common names."""
        known, speakers, common = pool.mirror.sources_by_terms, set[int](), set[int]()
        for length in range(1, _LONGEST_SOURCE + 1) if known else ():
            for start in range(len(stems) - length + 1):
                if named := known.get(sum(stems[start : start + length], ())):
                    self.sources += named
                    speakers.update(range(start, start + length) if len(known) > 1 else ())
        for i in telling[:_MOST_WORDS]:
            turns = len(pool.events_with(label := f"{stems[i][0]}:"))
            count = len(pool.events_with(stems[i][0])) if turns or has_capital[i] else 0
            if turns >= max(_FEWEST_TURNS, count / 2):
                self.labels.append(label)
                speakers.add(i)
            elif count >= max(_FEWEST_NAMESAKES, COMMON_SHARE * len(pool)):
                common.add(i)
        # "What is my email?" needs its last word, even if that is also a source.
        speakers = {i for i in speakers if has_capital[i]}
        if speakers and not (pool.spoken(self.sources, self.labels) & pool.events).any():
            return set(), common  # A file's name is a source too, but has no turns.
        return speakers, common
