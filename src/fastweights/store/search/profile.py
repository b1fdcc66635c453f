"""Scoring items for a query such as "What do you know about me?", which has no topic to match.

It is taken as one query for each side of a life, and the hits take turns among those.
"""

import numpy as np
import regex

from fastweights.store.embedding import unit
from fastweights.store.index.ranks import Scores
from fastweights.store.search.pool import Pool
from fastweights.store.search.query import Query
from fastweights.store.texts.turns import OF_SELF

SIDES = (
    "My name is",
    "I live in a city",
    "I work as, my job",
    "my husband, wife, children and family",
    "I am allergic, my health",
    "I like and prefer",
    "my hobby, sport",
    "my pet dog or cat",
    "I am years old, my birthday",
    "I am vegetarian, my diet",
)
_CANDIDATES = 200
_OF_SELF = regex.compile(r"\b(?:I|[Mm]y|[Ww]e|[Oo]ur)\b|^(?:i|(?i:(?:the )?user))\b(?!:)")
# The factors for a text that does not speak of its writer, and for each better hit on the same side.
_IMPERSONAL, _SAME_SIDE = 0.5, 0.6
# The factor for a passage, or for a turn of so few terms, such as "ok".
_ASIDE, BARE_REPLY = 0.05, 2
_INTRODUCES = regex.compile(r"\b(?i:i['’]m|i am|call me|my name(?: is|['’]s)) \p{Lu}\p{Ll}++(?!['’]s)")
# Any statement about oneself is a part of a profile, however far it is from every side.
_LEAST_SIMILARITY = 0.15


def scores(pool: Pool, query: Query, among: np.ndarray) -> Scores:
    """`[slots]`, from 0 to 1. It is 0 outside the mask `among`."""
    sides = unit(pool.background.removed(query.sides))
    # Among many items, those with an "I" are the likelier ones.
    likely = among * np.where(pool["marks"] & OF_SELF, 1, 0.9)
    nearness = pool.mirror.cosines(unit(sides.sum(0))).then(lambda x, weight: (x + 1.001) * weight, likely)
    pool.fetch(slots := nearness.best(_CANDIDATES))
    similarities = np.einsum("nd,sd->ns", unit(pool.background.removed(pool.vectors(slots))), sides)
    own = similarities.max(1).clip(_LEAST_SIMILARITY, 1)
    is_aside = [pool["length"][slot] <= BARE_REPLY or pool.is_passage(slot) for slot in slots]
    own *= np.where([is_personal(pool, slot) for slot in slots], 1, np.where(is_aside, _ASIDE, _IMPERSONAL))
    result, turns = np.zeros(len(among)), np.zeros(len(sides))
    for place in np.argsort(-own, kind="stable"):
        side = similarities[place].argmax()
        result[slots[place]] = own[place] * _SAME_SIDE ** turns[side]
        turns[side] += 1
    return Scores(result)


def introductions(pool: Pool, own: Scores) -> list[int]:
    """The best items that give their writer's name. "I'm Ada" has no word of "What is my name?"."""
    pool.fetch(slots := own.then(np.multiply, pool["marks"] & OF_SELF > 0).best(_CANDIDATES))
    return [slot for slot in slots if _INTRODUCES.search(pool.text(slot)) and not pool.is_passage(slot)]


def is_personal(pool: Pool, slot: int) -> bool:
    """Whether the item speaks of its writer, or of "the user". A document's "we" is someone else."""
    return bool(_OF_SELF.search(pool.text(slot))) and not pool.is_passage(slot)
