"""How likely a hit is to answer the query, by which recall can say that nothing is relevant.

A score only ranks. "What is Theo's blood type?" scores well against every note on Theo, so what matters is
whether a note has anything for the *rest* of the question. A logistic model weighs that and the other `Signs`
of a hit. The strongest of the best few hits gives the chance that the hits hold an answer, and each hit has a
share in that, as an answer can take several notes and the second may have none of the question's words.
"""

import math
import operator
from typing import NamedTuple

import numpy as np
import regex

from fastweights.store.query import Query
from fastweights.store.scoring import Pool
from fastweights.store.text import TIMES, asks, names_and_numbers, search_terms, sentences, term_set
from fastweights.store.vectors import unit

# Under it, the MCP server marks a hit as weak.
USUAL_THRESHOLD = 0.55
_SHARED = 0.95

_WANTS_NUMBER = regex.compile(
    r"\b(how (much|many|long|far|big|old|soon|often)|when|what time"
    r"|number|price|cost|fee|size|version|port)\b",
    regex.IGNORECASE,
)
_NUMBERS = TIMES | term_set(
    "one two three four five six seven eight nine ten twelve twenty thirty hundred noon"
)
# The value of `rest` for an item that has every word of the query. A good paraphrase reaches about this.
_NOTHING_LEFT = 0.4
# The least similarity of such an item. An embedder makes little of a code, such as a booking's.
_EVERY_WORD = 0.5


class Signs(NamedTuple):
    """That an item answers a query."""

    similarity: float  # of the two vectors
    rest: float  # the cosine of the query's words that the item lacks, with the item less those that it has
    lacks_name: float  # whether the query has a name or a number that the item lacks
    lacks_number: float  # whether the query asks how much or when, and the item has no number or time
    in_time: float  # whether it is of a time that the query names
    constant: float = 1.0


# benchmarks/fit_recall.py fits these.
WEIGHTS = Signs(similarity=8.8, rest=4.5, lacks_name=-1.4, lacks_number=-1.3, in_time=7.5, constant=-3.8)


def signs_of(pool: Pool, query: Query, slot: int, in_time: bool) -> Signs:
    text, vector = pool.text(slot), pool.vectors(slot)
    has = set(search_terms(text))
    held = np.array([bool(word & has) for word in query.words], bool)
    rest = _NOTHING_LEFT if query.words else 0.0
    if not held.all():
        item, words = unit(pool.background.removed(vector)), pool.background.removed(query.word_vectors())
        shared, lacked = unit(words[held].sum(0)), unit(words[~held].sum(0))
        rest = float(lacked @ unit(item - (item @ shared) * shared))
    similarity = pool.background.similarity(float(vector @ query.vector))
    if query.terms and query.terms <= has:
        similarity = max(similarity, _EVERY_WORD)
    lacks_number = bool(_WANTS_NUMBER.search(query.topic)) and not (
        has & _NUMBERS or any(map(str.isdigit, text))
    )
    return Signs(
        similarity=similarity,
        rest=rest,
        lacks_name=bool(names_and_numbers(query.topic) - query.speaker_terms - has),
        lacks_number=lacks_number,
        in_time=in_time,
    )


def is_open_question(pool: Pool, slot: int) -> bool:
    """Whether the item only asks, and no other speaker answers. It matches well, and says nothing."""
    text = pool.text(slot)
    if not asks(text) or not all(part.rstrip().endswith(("?", "？")) for part in sentences(text)):
        return False
    return (following := pool.following(slot)) is None or pool["source"][following] == pool["source"][slot]


def chance_of_answer(signs: list[Signs]) -> float:
    logits = [math.fsum(map(operator.mul, each, WEIGHTS)) for each in signs]
    return (1 + math.tanh(max(logits) / 2)) / 2 if signs else 0.0  # The logistic function.


def relevance(of_hits: float, own: float, share: float) -> float:
    """A hit's `own` chance, moved toward that of the hits. It rises only by its `share` of the best score."""
    return float(own + _SHARED * (of_hits - own) * (share if own < of_hits else 1))
