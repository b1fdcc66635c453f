"""Scoring items against a query's topic: by meaning, by words, by the turns around them and by who speaks.

    parts   = 0.6 · max(0, cosine),  and for each term 0.4 · its share of BM25
    own     = Σ parts
    context = Σ over the parts of the most that a turn within 6 has, times 0.9 for each step to it
    score   = (own + 0.5 · (context − own) + 0.4 · max(0, own of a question just before − own))
              · 0.6 for another speaker's words

benchmarks/agent_recall.py shows what each part is worth.
"""

import numpy as np
import regex

from fastweights.store.embedding.embedder import unit
from fastweights.store.index.mirror import CURRENT
from fastweights.store.index.ranks import Scores, distinct
from fastweights.store.items import PAUSE
from fastweights.store.search.pool import Pool, Words
from fastweights.store.search.query import Query
from fastweights.store.texts.terms import search_terms
from fastweights.store.texts.turns import ASKS, ASKS_SOMEONE, OF_SELF, OF_YOU, ONLY_ASKS, questions

# The weights of the formula above.
MEANING, CONTEXT, REPLY, OTHER_SPEAKERS = 0.6, 0.5, 0.4, 0.6
# Only this many of the best events lift the turns around them.
_LIFTING, _REACH, _DECAY = 50, 6, 0.9
# Events are a conversation if someone is asked something within this many. Notes only happen to be adjacent.
_NEAR_A_QUESTION = 16


def topic_scores(pool: Pool, query: Query, allowed: np.ndarray) -> Scores:
    """`[slots]`, from 0 to 1. Only a profile depends on which items are `allowed` as hits."""
    others = _of_others(pool, query)
    if query.wants_profile:
        for name in query.left_out:  # "Ada is a nurse" is of her, whoever said it.
            slots = pool.events_with(name)
            others[slots[pool["marks"][slots] & (OF_SELF | OF_YOU) == 0]] = False
        return _profile_scores(pool, query, allowed & ~others & (pool["marks"] & ONLY_ASKS == 0))
    words = Words(pool, query.terms)
    scores = pool.mirror.cosines(query.vector).then(
        lambda x, words: MEANING * pool.background.similarity(x).clip(0, 1) + (1 - MEANING) * words,
        words.scores,
    )
    _lift_in_context(pool, query, scores, words)
    if query.wants_name and len(named := np.array(_introductions(pool, scores))):
        scores[named] = (scores[named] + scores[scores.best(1)]).clip(max=1)
    if not others.any():
        return scores
    if (pool.events & ~others).any():
        others &= pool.events  # A query about a speaker may as well be answered by a document.
    return scores.then(lambda x, others: np.where(others, OTHER_SPEAKERS * x, x), others)


def _lift_in_context(pool: Pool, query: Query, own: Scores, words: Words) -> None:
    """In a conversation, the query's words are often spread over the turns around the answer."""
    among = pool.events & (pool["state"] == CURRENT)
    if len(events := np.flatnonzero(among)) < 2:
        return
    leading = (own if among.all() else own.then(np.multiply, among)).best(_LIFTING)
    places = distinct(events.searchsorted(leading)[:, None] + np.arange(-_REACH, _REACH + 1))
    places = places[(places >= 0) & (places < len(events))]
    if not (links := _links(pool, events, places)).any():
        return
    slots = events[places]
    before, terms, marks = own[slots], (1 - MEANING) * words.by_term(slots), pool["marks"][slots]
    parts = np.vstack([before - terms.sum(0), terms])
    # Whatever followed "Where do I live?" when it was last asked, it knew no more than the memory does.
    lifts = ~(query.of_self & (marks & (ONLY_ASKS | OF_SELF) == ONLY_ASKS | OF_SELF))
    spread, steps = parts * lifts, _DECAY * links
    for _ in range(_REACH):
        forward, backward = steps * spread[:, :-1], steps * spread[:, 1:]
        np.maximum(spread[:, 1:], forward, out=spread[:, 1:])
        np.maximum(spread[:, :-1], backward, out=spread[:, :-1])
    lifted = before + CONTEXT * (np.maximum(spread, parts).sum(0) - before)
    asked = links & (lifts & (marks & ASKS > 0))[:-1]
    lifted[1:] += REPLY * asked * np.maximum(before[:-1] - before[1:], 0)
    # "Seven." after "What a lovely name. How old is he?" answers the question, and says nothing of a name.
    for i in np.flatnonzero(asked & terms[:, :-1].any(0) & (pool["length"][slots[1:]] <= _BARE_REPLY)):
        if query.terms.isdisjoint(search_terms(questions(pool.text(slots[i])))):
            lifted[i + 1] = before[i + 1]
    own[slots] = lifted.clip(max=1)


def _links(pool: Pool, events: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`[places − 1]`: whether each of `events[places]` and the next are successive turns of a chat."""
    first, second = events[places[:-1]], events[places[1:]]
    together = (np.diff(places) == 1) & (pool["session"][first] == pool["session"][second])
    together &= np.abs(pool["created"][second] - pool["created"][first]) <= PAUSE
    # An agent also stores questions that were put to nobody, and then whatever comes next.
    asking = np.flatnonzero(pool["marks"][events[:-1]] & ASKS > 0)
    is_answered = pool["source"][events[asking]] != pool["source"][events[asking + 1]]
    asking = asking[is_answered | (pool["marks"][events[asking]] & ASKS_SOMEONE > 0)]
    start, end = asking.searchsorted([places[:-1] - _NEAR_A_QUESTION, places[:-1] + _NEAR_A_QUESTION + 1])
    return np.asarray(together & (start < end))


def _of_others(pool: Pool, query: Query) -> np.ndarray:
    """A mask of the items that are not by the person whom the query is about."""
    if (query.sources or query.labels) and (named := pool.spoken(query.sources, query.labels)).any():
        return ~named
    if not query.of_self:
        return np.zeros_like(pool.members)
    # What "I" did or have is in the user's turns, and a turn that speaks only of "you" repeats it at best.
    others = pool.events & (pool["marks"] & (OF_SELF | OF_YOU) == OF_YOU)
    return others | pool.spoken(["assistant"], ["assist:"])


# "What do you know about me?" has no topic to match. It asks for a *profile*, and is taken as one query for
# each side of a life, among which the hits take turns.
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
_ASIDE, _BARE_REPLY = 0.05, 2
_INTRODUCES = regex.compile(r"\b(?i:i['’]m|i am|call me|my name(?: is|['’]s)) \p{Lu}\p{Ll}++(?!['’]s)")
# Any statement about oneself is a part of a profile, however far it is from every side.
_LEAST_SIMILARITY = 0.15


def _profile_scores(pool: Pool, query: Query, among: np.ndarray) -> Scores:
    """`[slots]`, from 0 to 1. It is 0 outside the mask `among`."""
    sides = unit(pool.background.removed(query.sides))
    # Among many items, those with an "I" are the likelier ones.
    likely = among * np.where(pool["marks"] & OF_SELF, 1, 0.9)
    nearness = pool.mirror.cosines(unit(sides.sum(0))).then(lambda x, weight: (x + 1.001) * weight, likely)
    pool.fetch(slots := nearness.best(_CANDIDATES))
    similarities = np.einsum("nd,sd->ns", unit(pool.background.removed(pool.vectors(slots))), sides)
    own = similarities.max(1).clip(_LEAST_SIMILARITY, 1)
    is_aside = [pool["length"][slot] <= _BARE_REPLY or pool.is_passage(slot) for slot in slots]
    own *= np.where([is_personal(pool, slot) for slot in slots], 1, np.where(is_aside, _ASIDE, _IMPERSONAL))
    result, turns = np.zeros(len(among)), np.zeros(len(sides))
    for place in np.argsort(-own, kind="stable"):
        side = similarities[place].argmax()
        result[slots[place]] = own[place] * _SAME_SIDE ** turns[side]
        turns[side] += 1
    return Scores(result)


def _introductions(pool: Pool, own: Scores) -> list[int]:
    """The best items that give their writer's name. "I'm Ada" has no word of "What is my name?"."""
    pool.fetch(slots := own.then(np.multiply, pool["marks"] & OF_SELF > 0).best(_CANDIDATES))
    return [slot for slot in slots if _INTRODUCES.search(pool.text(slot)) and not pool.is_passage(slot)]


def is_personal(pool: Pool, slot: int) -> bool:
    """Whether the item speaks of its writer, or of "the user". A document's "we" is someone else."""
    return bool(_OF_SELF.search(pool.text(slot))) and not pool.is_passage(slot)
