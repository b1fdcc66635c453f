"""A query, taken apart: the times and the sources that it names, its topic, and the vectors of that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np
import regex

from fastweights.store.periods import Period, asked_periods
from fastweights.store.text import COMMON, LISTENER, SPEAKER, search_terms, term_set, terms

_WORD = regex.compile(r"([\p{L}\p{M}\p{N}]+)(?:['’]s\b)?")
_LONGEST_SOURCE = 3  # A query can name a source of up to this many words.
_MOST_WORDS = 8
# Words of a question that say nothing of its topic, as in "Did I tell you anything?".
_FILLER = (
    COMMON
    | SPEAKER
    | LISTENER
    | term_set(
        "us am can could should there any anything something happen tell told note mention record save go get"
    )
)


@dataclass(frozen=True)
class Query:
    """What recall works from.

    Attributes:
        topic: the query without its times.
        terms: the topic's terms that are worth seeking.
        sources: the sources that it names.
        speaker_terms: the terms of a speaker's name that `vector` leaves out. Each turn of that speaker
            would match the name, and the rest of the query would hardly count.
        words: the terms of each of its longest words, which `word_vectors()` `[words, dim]` embeds alone.
    """

    topic: str
    periods: list[Period]
    terms: frozenset[str]
    sources: list[str]
    speaker_terms: frozenset[str]
    vector: np.ndarray
    words: list[frozenset[str]]
    word_vectors: Callable[[], np.ndarray]

    @classmethod
    def of(
        cls,
        text: str,
        today: date,
        sources: Mapping[tuple[str, ...], list[str]],
        embed: Callable[[str, list[str]], tuple[np.ndarray, Callable[[], np.ndarray]]],
    ) -> "Query":
        """`sources` has the tenant's sources, by the terms of their names."""
        topic, periods = asked_periods(text, today)
        found = list(_WORD.finditer(topic))
        mentioned, speaker = list[str](), list[regex.Match]()
        stems = [tuple(terms(word[1])) for word in found]
        spans = (slice(i, i + n) for i in range(len(found)) for n in range(1, _LONGEST_SOURCE + 1))
        for span in spans if sources else ():
            if named := sources.get(sum(stems[span], ())):
                mentioned += named
                # "What is my email?" needs its last word, even if that is also a source.
                speaker += found[span] if found[span.start][0][0].isupper() and len(sources) > 1 else []
        starts = {word.start() for word in speaker}
        rest = _WORD.sub(lambda word: "" if word.start() in starts else word[0], topic)
        words = [
            word[1].lower()
            for word, own in zip(found, stems, strict=True)
            if word.start() not in starts and not _FILLER.issuperset(own)
        ]
        words = sorted(dict.fromkeys(words), key=len, reverse=True)[:_MOST_WORDS]
        vector, word_vectors = embed(rest if _WORD.search(rest) else text, words)
        every = frozenset(search_terms(topic))
        return cls(
            topic=topic,
            periods=periods,
            # "To be or not to be" is sought by its common words, but "What happened yesterday?" by none.
            terms=every - _FILLER or (frozenset() if periods else every - COMMON or every),
            sources=mentioned,
            speaker_terms=term_set(" ".join(word[1] for word in speaker)),
            vector=vector,
            words=list(map(term_set, words)),
            word_vectors=word_vectors,
        )
