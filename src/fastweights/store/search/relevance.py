"""How likely a hit is to answer the query, by which recall can say that nothing is relevant.

A logistic model gives each hit a chance, by its `Signs`. The strongest of the best few hits gives the chance
that the hits hold an answer, and each hit has a share in that, as an answer can take several notes and the
second may have none of the question's words:

    relevance = own + 0.95 · (best − own) · min(1, 1.5 · score / the best score)    the min is 1 if own > best
"""

import math
import operator
from typing import NamedTuple

from fastweights.store.search.pool import Pool
from fastweights.store.search.query import Query
from fastweights.store.search.scoring import is_personal
from fastweights.store.texts.terms import names_and_numbers, search_terms

# Under it, the MCP server marks a hit as weak.
USUAL_THRESHOLD = 0.55
# A hit shares fully in the best chance from two thirds of the best score.
_SHARED, _CLOSE = 0.95, 1.5
# A paraphrase earns nothing by its words, so its similarity counts for more here than in its score.
_PARAPHRASE = 0.75
# The least match of an item with every word of the query, as an embedder makes little of a booking's code.
# A statement about oneself has it for a profile.
_GOOD_MATCH = 0.4


class Signs(NamedTuple):
    """That an item answers a query."""

    match: float  # the higher of its score for the topic, and 0.75 times the two vectors' similarity
    lacks_name: float = 0  # whether the query has a name or a number that the item lacks
    # Whether it is of a time that the query names, divided by 1 + the query's other terms. A time alone
    # answers "What happened yesterday?", but not "What did the vet say yesterday?".
    in_time: float = 0
    constant: float = 1


# benchmarks/fit_recall.py fits these.
WEIGHTS = Signs(match=9.0, lacks_name=-1.6, in_time=5.0, constant=-3.2)


def signs_of(pool: Pool, query: Query, slot: int, score: float, in_time: bool) -> Signs:
    if query.wants_profile:
        return Signs(_GOOD_MATCH * bool(score and is_personal(pool, slot)))
    has = set(search_terms(pool.text(slot)))
    similarity = pool.background.similarity(float(pool.vectors(slot) @ query.vector))
    # A passage was written when its file was read, which says nothing of its matter.
    in_time = in_time and not pool.is_passage(slot)
    return Signs(
        match=max(score, _PARAPHRASE * similarity, _GOOD_MATCH * bool(query.terms and query.terms <= has)),
        lacks_name=bool(names_and_numbers(query.topic) & query.terms - query.left_out - has),
        in_time=in_time / (1 + len(query.terms)),
    )


def chance_of_answer(signs: list[Signs]) -> float:
    logits = [math.fsum(map(operator.mul, each, WEIGHTS)) for each in signs]
    return (1 + math.tanh(max(logits) / 2)) / 2 if signs else 0.0  # The logistic function.


def relevance(of_hits: float, own: float, share: float) -> float:
    """A hit's `own` chance, moved toward that of the hits. It rises only by its `share` of the best score."""
    return float(own + _SHARED * (of_hits - own) * (min(1, _CLOSE * share) if own < of_hits else 1))
