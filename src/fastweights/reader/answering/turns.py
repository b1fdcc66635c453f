"""What a user's turn is: small talk, a statement or a question.

These are rules of thumb for English, as a small model cannot be trusted to decide. A turn that fits no rule
counts as a question, which is the safe mistake: a question is only ever answered from a passage.
"""

import regex

from fastweights.store.texts.terms import sentences
from fastweights.store.texts.turns import asks

_SMALL_TALK = regex.compile(
    r"(?i)(?:\W*+(?:hi|hey|hello|howdy|greetings|good (?:morning|afternoon|evening|night|day)|(?:good)?bye"
    r"|there|see you(?: later)?|thanks?(?: you)?(?: a lot| (?:so|very) much)?|cheers|ok(?:ay)?|great|cool"
    r"|nice|(?:nice|pleased) to meet you|sorry|got it|i see|yes|no|again|how are you(?: doing)?(?: today)?"
    r"|who are you|what(?:['’]s| is) (?:up|your name)|what can you do|can you help(?: me)?)\b)+\W*"
)
_REQUEST = regex.compile(
    r"(?i)^(?:\W|(?:and|but|so|now|then|also|please|ok|okay)\b){0,20}+(?:tell|explain|describe|list|name|give"
    r"|show|find|define|compare|summari[sz]e|outline|quote|remind|say|write)\b"
    r"|\b(?:to know|wonder(?:ing)?|curious)\b"
)
_STATES = regex.compile(r"(?i)[.!。！][\"'”’)]?\s*+$|\b(?:i|my|we|our|remember)\b|\w (?:is|are|was|were)\b")


def is_small_talk(text: str) -> bool:
    return bool(_SMALL_TALK.fullmatch(text))


def is_statement(text: str) -> bool:
    """Whether it tells something, and asks nothing."""
    wants_answer = any(asks(sentence) or _REQUEST.search(sentence) for sentence in sentences(text))
    return bool(_STATES.search(text)) and not (wants_answer or is_small_talk(text))


def statements(text: str) -> str:
    """What it tells, without its questions."""
    return " ".join(filter(is_statement, sentences(text)))
