"""What a user's turn is: small talk, a statement or a question, and what a follow-up question is about.

These are rules of thumb for English, as a small model cannot be trusted to decide. A turn that fits no rule
counts as a question, which is the safe mistake: a question is only ever answered from a passage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse

import regex

from fastweights.common.passages import sentences
from fastweights.store.text import COMMON, LISTENER, SPEAKER, TIMES, term_set


def _pattern(text: str) -> regex.Pattern:
    return regex.compile(text, regex.IGNORECASE)


_SMALL_TALK = _pattern(
    r"(?:\W*+(?:hi|hey|hello|howdy|greetings|good (?:morning|afternoon|evening|night|day)|(?:good)?bye|there"
    r"|see you(?: later)?|thanks?(?: you)?(?: a lot| (?:so|very) much)?|cheers|ok(?:ay)?|great|cool|nice"
    r"|(?:nice|pleased) to meet you|sorry|got it|i see|yes|no|again|how are you(?: doing)?(?: today)?"
    r"|who are you|what(?:['’]s| is) (?:up|your name)|what can you do|can you help(?: me)?)\b)+\W*"
)
_QUESTION_WORDS = "who|whom|whose|what|when|where|which|why|how"
_ASKS = _pattern(
    rf"[?？؟]|^(?:\W|(?:and|but|so|now|then|also|please|ok|okay)\b)*+(?:{_QUESTION_WORDS}|is|are|was|were|do|does"
    r"|did|can|could|should|would|has|have|tell|explain|describe|list|name|give|show|find|define|compare"
    r"|summari[sz]e|outline|quote|remind|say|write)\b|\b(?:to know|wonder(?:ing)?|curious)\b"
)
_STATES = _pattern(r"[.!。！][\"'”’)]*$|\b(?:i|my|we|our|is|are|was|were|remember)\b")
_POINTS_BACK = _pattern(r"\b(?:he|him|his|she|her|it|its|they|them|their|this|that|these|those|there|then)\b")
_LEAVES_OUT = _pattern(rf"^\W*(?:(?:and )?(?:what|how) about|and(?! (?:{_QUESTION_WORDS})\b))\b")
_ASKS_FOR_A_NAME = _pattern(r"\b(?:who|whom|whose|which)\b")
_CAPITALISED = regex.compile(r"\b\p{Lu}[\w-]+")
# Words that say how something is asked, and not what about.
_FILLERS = COMMON | term_set(
    "please tell me you can could explain describe know more so but also else him them these those there then"
)
# A question with more words of its own than this stands alone, even if it has a pronoun.
_FOLLOW_UP_TERMS = 4
_MOST_NAMES = 4
_NOT_NAMES = TIMES | SPEAKER | LISTENER


@dataclass(frozen=True)
class Query:
    """What to search for. A passage must have the `needed` terms to count."""

    text: str
    follows_up: bool = False
    needed: frozenset[str] = frozenset()


def topic_terms(text: str) -> frozenset[str]:
    """The stems of the words that say what `text` is about."""
    return term_set(text) - _FILLERS


def is_small_talk(text: str) -> bool:
    return bool(_SMALL_TALK.fullmatch(text))


def is_statement(text: str) -> bool:
    """Whether it tells something, and asks nothing."""
    return all(map(_states, _substance(text)))


def statements(text: str) -> str:
    """Those of its sentences that tell something."""
    return " ".join(filter(_states, _substance(text)))


def asked_in(turn: str) -> str:
    """Its sentences that are neither statements nor small talk."""
    return " ".join(filterfalse(_states, _substance(turn)))


def query_for(turn: str, earlier: Sequence[tuple[str, str]]) -> Query:
    """What a turn asks. A follow-up is completed from the `earlier` pairs of a turn and its answer."""
    told, question = statements(turn), asked_in(turn)
    if not question:
        return Query(turn)
    earlier = [*earlier, (told, "")]  # "I am reading about Tesla. When was he born?"
    standalone = (pair for pair in reversed(earlier) if not (is_small_talk(pair[0]) or _follows_up(pair[0])))
    if not _follows_up(question) or not (last := next(standalone, None)):
        return Query(question)
    asked, answered = last
    if _LEAVES_OUT.match(question) or not topic_terms(question):
        # "What about Sundays?" asks the same again. Without `needed`, the old passage would always do.
        return Query(f"{question} {asked}", True, topic_terms(question))
    names = _names(asked)
    if _ASKS_FOR_A_NAME.search(asked) or not names:
        names = [name for name in _names(answered) if name not in names] or names
    subject = names[:_MOST_NAMES] or [word for word in regex.findall(r"\w+", asked) if topic_terms(word)]
    return Query(f"{question} {' '.join(subject)}", True)


def _substance(text: str) -> list[str]:
    return [sentence for sentence in sentences(text) if not is_small_talk(sentence)]


def _states(sentence: str) -> bool:
    return bool(_STATES.search(sentence)) and not _ASKS.search(sentence)


def _follows_up(question: str) -> bool:
    if len(own := topic_terms(question)) > _FOLLOW_UP_TERMS:
        return False
    return bool(
        not own or _LEAVES_OUT.match(question) or (_POINTS_BACK.search(question) and not _names(question))
    )


def _names(text: str) -> list[str]:
    """Its capitalised words, other than dates and words such as "The"."""
    return [word for word in dict.fromkeys(_CAPITALISED.findall(text)) if topic_terms(word) - _NOT_NAMES]
